"""`constrain`, `spread`, and the edges and body of `shard_map`."""

import pytest
import torch
from torch.func import grad

from fshard import Place, Shard, abstract_mesh, constrain, psum, psum_scatter, shard_map
from fshard.errors import MeshError, PolicyError
from fshard.manual.linear import SPREAD, mark
from fshard.passes.propagate import Execution
from support.propagation import DP, GRID, TP, Propagated

X = torch.ones(8, 4)
ROWS, COLUMNS = Place(tp=Shard(0)), Place(tp=Shard(1))


def mapped(body, in_specs=ROWS, out_specs=ROWS, tp=2):
    return shard_map(body, abstract_mesh(tp=tp), in_specs, out_specs)


@pytest.mark.parametrize(
    ("place", "layout"),
    [(COLUMNS, "[8@dp, 4@tp]"), (Place(), "[8@dp, 4]"), (Place(dp=Shard(1)), "[8, 4@dp]")],
    ids=str,
)
def test_constrain_keeps_only_the_data_axes_that_it_does_not_name(place, layout):
    specs = {0: Place(dp=Shard(0), tp=Shard(0))}
    result = Propagated(lambda x: constrain(x, place), X, mesh=GRID, specs=specs)
    assert result.lines() == [f"constrain {layout} -> {layout}"]
    assert result.choices()[0].execution is Execution.IDENTITY


def test_constrain_leaves_a_sum_over_the_batch_pending():
    result = Propagated(lambda x: constrain(x.sum(0), ROWS), X, mesh=GRID)
    assert result.lines("constrain") == ["constrain [4@tp]+dp -> [4@tp]+dp"]


def test_constrain_pins_the_gradient_too():
    result = Propagated(grad(lambda x: constrain(x, COLUMNS).square().sum()), X, mesh=TP)
    assert result.lines("constrain") == ["constrain [8, 4@tp] -> [8, 4@tp]"] * 2


def test_constrain_to_a_missing_axis_names_the_line():
    with pytest.raises(PolicyError, match=r"constrained at .*test_markers.py:\d+.*no axis 'tp'"):
        Propagated(lambda x: constrain(x, ROWS), X, mesh=DP)


def test_spread_deals_rows_out_over_every_axis():
    result = Propagated(lambda x: mark(SPREAD, x).tanh(), X, mesh=GRID, specs={0: Place()})
    assert result.lines("tanh") == ["tanh [8@dp@tp, 4] -> [8@dp@tp, 4]"]


def test_a_body_runs_as_traced_on_local_pieces():
    result = Propagated(mapped(lambda x: x.cumsum(0)), X, mesh=TP, specs={0: COLUMNS})
    assert result.lines() == [
        "enter [8@tp, 4] -> [4, 4]~tp",
        "cumsum [4, 4]~tp -> [4, 4]~tp",
        "leave [4, 4]~tp -> [8@tp, 4]",
    ]
    assert result.choices("cumsum")[0].execution is Execution.AS_TRACED
    assert result.moves() == ["[8, 4@tp] -> [8@tp, 4]"]


def test_a_collective_says_whether_its_result_varies():
    def body(x):
        return psum_scatter(psum(x, "tp"), "tp", tiled=True)

    assert Propagated(mapped(body), X, mesh=TP).lines("all_reduce", "reduce_scatter") == [
        "all_reduce [4, 4]~tp -> [4, 4]",
        "reduce_scatter [2, 2, 4] -> [2, 4]~tp",
    ]


def test_a_sum_of_replicas_is_a_multiplication():
    result = Propagated(mapped(lambda x: psum(x, "tp"), Place(), Place()), X, mesh=TP)
    (traced,) = (op for op in result.trace.graph.ops if "all_reduce" in repr(op))
    assert [(op.args[1], op.origin) for op in result.ops("mul")] == [(2, traced.origin)]
    assert not result.ops("all_reduce")


def test_a_replicated_arguments_gradient_leaves_as_a_pending_sum():
    product = mapped(torch.mul, (Place(), ROWS))
    result = Propagated(grad(lambda w, x: product(w, x).sum()), torch.ones(4), X, mesh=TP)
    assert result.lines("leave")[-1] == "leave [4]~tp -> [4]+tp"


def test_a_gradient_that_does_not_vary_is_scaled_on_its_way_out():
    tanh = mapped(torch.tanh, Place(), Place())
    result = Propagated(grad(lambda x: tanh(x).sum()), X, mesh=TP)
    *_, scale, leave = result.ops()
    assert (scale.target, scale.args[1], leave.inputs) == (torch.ops.aten.mul.Tensor, 2, scale.results)
    assert scale.origin == leave.origin == result.trace.graph.ops[-1].origin
    assert result.moves() == []


def test_a_varying_result_cannot_leave_as_replicated():
    with pytest.raises(PolicyError, match="varies along tp"):
        Propagated(mapped(torch.tanh, ROWS, Place()), X, mesh=TP)


def test_a_varying_value_cannot_bypass_out_specs():
    def step(x):
        kept = []
        mapped(lambda x: kept.append(x.tanh()) or x)(x)
        return kept

    with pytest.raises(PolicyError, match="without going through its out_specs"):
        Propagated(step, X, mesh=TP)


def test_a_shard_map_on_another_mesh_is_refused():
    with pytest.raises(MeshError, match=r"axis tp=4, but its step runs on \(tp=2\)"):
        Propagated(mapped(torch.tanh, tp=4), X, mesh=TP)
