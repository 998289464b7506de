"""Small steps that other sharding systems get wrong, against one device."""

import pytest
import torch

import fshard
from support import covering, gathers_the_batch, mesh
from support.cases import CASES

STRATEGIES = ("full_shard", "shard_grad_op", "no_shard")
PADDING = 32  # elements: each dtype has a buffer of its own, cut at multiples of 16 bytes


def run_case(name, size, strategy, unit_per_module):
    case, wrap = CASES[name](), fshard.Wrap(strategy)
    step = fshard.shard(
        case.step,
        mesh(dp=size),
        lambda node: wrap if node.shape is None and (unit_per_module or not node.path) else None,
        donate_argnums=(0,) if unit_per_module else (),
    )
    params = expected = case.params
    for _ in range(2):
        expected, expected_metrics = case.step(expected, case.batch)
        params, metrics = step(params, case.batch)
        torch.testing.assert_close(
            fshard.gather((params, metrics)), (expected, expected_metrics), rtol=1e-8, atol=1e-8
        )
    assert all(isinstance(x, fshard.FlatShard) != (strategy == "no_shard") for x in params.values())
    assert not step.plan(params, case.batch).fallbacks
    return sum(x.numel() for x in fshard.to_local(params).values())


# Each case meets each strategy in both kinds of unit, and on more than one rank in at least one of them.
@gathers_the_batch
@pytest.mark.parametrize(
    ("name", "size", "strategy", "unit_per_module"),
    covering(CASES, [1, 2, 3], STRATEGIES, [False, True], one_in=3),
)
def test_matches_one_device(ranks, name, size, strategy, unit_per_module):
    total = sum(x.numel() for x in CASES[name]().params.values())
    held = ranks(size).run(run_case, name, size, strategy, unit_per_module)
    if strategy == "no_shard":
        assert held == [total] * size
    else:
        assert sum(held) == total
        assert max(held) <= total / size + PADDING
