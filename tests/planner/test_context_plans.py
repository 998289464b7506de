"""Plans for one long sequence, split over abstract GPUs."""

import pytest
import torch
import torch.nn.functional as F

import fshard
from benchmarks.context_plans import GIB, KINDS, largest_exchange, plan_of


def attention_flops(plan):
    return sum(task.flops for task in plan.tasks if any("attention" in c.reason for c in task.collectives))


@pytest.mark.slow
def test_llama_3_8b_on_65536_tokens():
    plans = {kind: plan_of(kind) for kind in KINDS}
    for kind, plan in plans.items():
        assert plan.peak_bytes < min(12 * GIB, 1.2 * plans["plain"].peak_bytes), kind
        assert largest_exchange(plan) < 0.6 * GIB, kind
        assert attention_flops(plan) == 2 * 7 * 32 * 128 * 65536**2 / 8, kind  # each is known to be causal


def test_each_rank_is_priced_its_share_of_attention():
    def flops(ranks):
        fn = torch.func.grad(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True).square().sum())
        specs = {1: fshard.Place(cp=fshard.Shard(2))}
        step = fshard.shard(
            lambda _, x: fn(x), fshard.abstract_mesh(cp=ranks), lambda node: None, in_specs=specs
        )
        return sum(task.flops for task in step.plan({}, torch.empty(1, 3, 256, 16, device="meta")).tasks)

    assert flops(4) == flops(1) / 4 > 0
