import functools
from dataclasses import replace

import pytest
import torch

import fshard
from fshard import Place, Shard
from jobs.placements.helpers import example, letters
from support import covering

llama3 = example("llama3_2d")
STREAM = "f32[4@dp, 24, 64]"


@functools.cache
def plan_of(sequence_parallel=False, layers=2, tp=2, hook_blocks=False, **config):
    with torch.device("meta"):
        model = llama3.make_model(replace(llama3.CONFIG, layers=layers, **config), sequence_parallel)
        batch = tuple(torch.zeros(4, 24, dtype=torch.int64) for _ in range(2))
    for block in model.blocks if hook_blocks else ():
        block.register_forward_hook(lambda module, args, x: fshard.constrain(x, Place(tp=Shard(1))))
    params = dict(model.named_parameters())
    step = fshard.shard(llama3.make_step(model), fshard.abstract_mesh(dp=2, tp=tp), llama3.POLICY)
    plan = step.plan(params, llama3.OPTIMIZER.init(params), batch)
    assert not plan.fallbacks
    return plan


def large(plan):
    """The collectives on tp that carry at least a residual stream."""
    return [c for c in plan.collectives if "tp" in c.axes and c.nbytes >= 2 * 24 * 64 * 4]


@pytest.mark.parametrize(("layers", "tp"), [(1, 2), (3, 4)])
def test_two_all_reduces_a_block_each_way(layers, tp):
    plan = plan_of(layers=layers, tp=tp)
    forward = backward = 1 + 2 * layers  # with the embedding's going forward, and the head's going back
    assert len(large(plan)) == forward + backward
    assert all(str(c).startswith(f"all_reduce {STREAM}+tp -> {STREAM}") for c in large(plan))
    assert set(letters(plan, "tp")) == {"R"}


def test_cross_entropy_exchanges_three_numbers_a_token():
    plan = plan_of(False)
    small = [str(c) for c in plan.collectives if "tp" in c.axes and c not in large(plan)]
    assert [c for c in small if "f32[]" not in c] == ["all_reduce f32[48, 1]"] * 3


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_units_move_on_dp_alone(sequence_parallel):
    plan = plan_of(sequence_parallel)
    assert sorted(letters(plan, "dp")) == sorted("GGG" + "R" + "G" + "SSS")
    assert all(c.axes == ("dp",) for c in plan.collectives if "dp" in c.axes)


@pytest.mark.parametrize(("layers", "hook_blocks"), [(1, False), (3, False), (2, True)])
def test_sequence_parallel_halves_replace_the_all_reduces(layers, hook_blocks):
    plan = plan_of(True, layers, hook_blocks=hook_blocks)
    assert [c.kind for c in large(plan)] == ["reduce_scatter", "all_gather"] * 2 * (1 + 2 * layers)
    assert {c.nbytes for c in large(plan)} == {2 * 24 * 64 * 4}
    rest = [c for c in plan.collectives if "tp" in c.axes and c not in large(plan)]
    assert all(
        c.kind == "all_reduce" and c.nbytes <= 2 * 64 * 4 for c in rest
    )  # the norms' weights, the loss


def test_fewer_key_heads_than_ranks_gathers_no_weight():
    plan = plan_of(tp=4, kv_heads=2)
    assert set(letters(plan, "tp")) == {"R", "A"}


def train(*args):
    return example("llama3_2d").train(*args)


@pytest.mark.parametrize(("shape", "sequence_parallel"), covering([(2, 2), (1, 3)], [True, False]))
def test_training_matches_one_device(ranks, shape, sequence_parallel):
    dp, tp = shape
    assert "match one device" in ranks(dp * tp).run(train, dp, tp, sequence_parallel, 2)[0]
