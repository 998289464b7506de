"""Which ops run on flat ranges of a unit's buffer."""

import pytest
import torch
from torch.func import grad

from fshard import Place, Shard, Wrap, accumulate, optim
from fshard.passes.propagate import Execution
from support.propagation import DP, GRID, Propagated, name_of

PARAMS, X = {"w": torch.ones(4, 6)}, torch.ones(8, 4)
GATHER, REDUCE = "[4, 6] flat@dp -> [4, 6]", "[4, 6]+dp -> [4, 6] flat@dp"

gradients = grad(lambda params, x: (x @ params["w"]).tanh().sum())


def flat_ops(result, execution=Execution.FLAT_MAP):
    return [name_of(op) for op in result.ops() if result.placed.choices[op].execution is execution]


def test_adamw_runs_flat_after_one_gather_and_one_reduction():
    optimizer = optim.adamw()

    def step(params, state, x):
        updates, state = optimizer.update(gradients(params, x), state, params)
        return optim.apply_updates(params, updates), state

    result = Propagated(step, PARAMS, optimizer.init(PARAMS), X, mesh=DP, policy={})
    assert result.moves() == [GATHER, REDUCE]
    assert {"lerp", "addcmul", "sqrt", "div"} <= set(flat_ops(result))
    assert not any(layout.slot for choice in result.choices("pow") for layout in choice.outputs)


def test_gradients_are_summed_before_they_are_reduced():
    def step(params, x, y):
        return {"w": params["w"] - (gradients(params, x)["w"] + gradients(params, y)["w"])}

    result = Propagated(step, PARAMS, X, X, mesh=DP, policy={})
    assert result.lines("add") == ["add [4, 6]+dp, [4, 6]+dp -> [4, 6]+dp"]
    assert (result.moves(), flat_ops(result)) == ([GATHER, REDUCE], ["sub"])


def test_clipping_reduces_each_ranks_range_and_then_one_number():
    def step(params, x):
        clipped, _ = optim.clip_by_global_norm(1.0).update(gradients(params, x), ())
        return optim.apply_updates(params, clipped)

    result = Propagated(step, PARAMS, X, mesh=DP, policy={})
    assert flat_ops(result, Execution.FLAT_REDUCE) == ["sum"]
    assert result.moves() == [GATHER, REDUCE, "[]+dp -> []"]


@pytest.mark.parametrize(
    ("reduce", "pending"),
    [
        (torch.sum, "+dp"),
        (torch.max, "+dp:max"),
        (torch.min, "+dp:min"),
        (torch.mean, "+dp"),
        (torch.norm, "+dp"),
    ],
)
def test_a_full_reduction_of_a_parameter_needs_no_gather(reduce, pending):
    result = Propagated(lambda params: reduce(params["w"]), PARAMS, mesh=DP, policy={})
    assert result.moves() == [f"[]{pending} -> []"]


def test_a_flat_reduction_is_pending_on_the_placed_axis_too():
    result = Propagated(lambda p: p["w"].sum(), PARAMS, mesh=GRID, policy={"w": Place(tp=Shard(1))})
    assert result.lines() == ["sum [4, 6@tp] flat@dp -> []+dp+tp"]


@pytest.mark.parametrize(
    "fn", [lambda w: w.sum(0), lambda w: w * torch.arange(6.0)], ids=["partial reduction", "broadcast"]
)
def test_an_op_that_needs_the_shape_gathers(fn):
    result = Propagated(lambda params: fn(params["w"]), PARAMS, mesh=DP, policy={})
    assert (result.moves(), flat_ops(result)) == ([GATHER], [])


def test_integer_division_stays_off_the_padding():
    def halve(params):
        return {"w": params["w"] // (params["w"] + 2)}

    assert flat_ops(Propagated(halve, PARAMS, mesh=DP, policy={})) == ["add", "floor_divide"]
    assert flat_ops(Propagated(halve, {"w": PARAMS["w"].long()}, mesh=DP, policy={})) == []


def test_noise_for_a_parameter_is_drawn_only_for_the_ranks_range():
    result = Propagated(lambda p: {"w": p["w"] + torch.rand(4, 6)}, PARAMS, mesh=DP, policy={})
    assert result.lines("positions") == ["positions -> i64[4, 6] flat@dp"]
    assert result.moves() == []


@pytest.mark.parametrize(("strategy", "reductions"), [("full_shard", 2), ("shard_grad_op", 1)])
def test_only_full_shard_reduces_each_microbatch(strategy, reductions):
    result = Propagated(accumulate(gradients, 2), PARAMS, X, mesh=DP, policy={"": Wrap(strategy)})
    assert result.moves().count(REDUCE) == reductions
