"""The forward walk's choices and decompositions, and the backward walk's refinement."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad

from fshard import Place, Shard, Strategy
from fshard.ir import MeshShape
from fshard.passes.propagate import Execution, propagate
from support.propagation import DP, GRID, TP, Propagated, name_of

aten = torch.ops.aten
ROWS, COLUMNS = Place(tp=Shard(0)), Place(tp=Shard(1))
X, W = torch.ones(8, 4), torch.ones(4, 6)
CONTRACTED = {0: COLUMNS, 1: ROWS}


@torch.library.custom_op("propagation::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


def test_each_axis_is_chosen_on_its_own():
    specs = {0: Place(dp=Shard(0), tp=Shard(1)), 1: ROWS}
    result = Propagated(torch.mm, X, W, mesh=GRID, specs=specs)
    assert result.lines() == ["mm [8@dp, 4@tp], [4@tp, 6] -> [8@dp, 6]+tp"]
    assert result.moves() == ["[8@dp, 6]+tp -> [8@dp, 6]"]


def test_an_axis_of_one_rank_splits_nothing():
    assert Propagated(torch.tanh, X, mesh=MeshShape(("dp",), (1,))).lines() == ["tanh [8, 4] -> [8, 4]"]


def test_a_split_passes_through_a_reshape():
    result = Propagated(lambda x: x.view(32).tanh().view(8, 4), X, mesh=TP, specs={0: COLUMNS})
    assert (result.lines("tanh"), result.moves()) == (["tanh [32@tp] -> [32@tp]"], [])


def test_pending_sums_are_added_and_scaled_before_one_reduction():
    def step(x, w, v):
        return ((x @ w + x @ v) * 3).tanh()

    result = Propagated(step, X, W, W, mesh=TP, specs=CONTRACTED | {2: ROWS})
    assert result.lines("add", "mul") == [
        "add [8, 6]+tp, [8, 6]+tp -> [8, 6]+tp",
        "mul [8, 6]+tp -> [8, 6]+tp",
    ]
    assert result.moves() == ["[8, 6]+tp -> [8, 6]"]


def test_a_pending_sum_with_two_readers_is_reduced_once():
    result = Propagated(lambda x, w: ((y := x @ w) * 3, y.tanh()), X, W, mesh=TP, specs=CONTRACTED)
    assert result.lines("mul") == ["mul [8, 6] -> [8, 6]"]
    assert result.moves() == ["[8, 6]+tp -> [8, 6]"]


@pytest.mark.parametrize(
    ("fn", "moved"),
    [
        (lambda y: y.sum(1), "[8]+tp -> [8]"),
        (lambda y: y.repeat(2, 1), "[8, 6]+tp -> [8, 6]"),
        (lambda y: y.bfloat16(), "[8, 6]+tp -> [8, 6]"),
    ],
    ids=["shrinks", "grows", "rounds"],
)
def test_a_sum_is_reduced_where_it_is_smallest_and_exact(fn, moved):
    assert Propagated(lambda x, w: fn(x @ w), X, W, mesh=TP, specs=CONTRACTED).moves() == [moved]


def test_activations_move_rather_than_a_placed_weight():
    def step(params, x):
        return x @ params["w"].t()

    args = {"w": torch.ones(6, 4)}, torch.ones(64, 4)
    placed = Propagated(step, *args, mesh=TP, policy={"w": ROWS}, specs={1: ROWS})
    assert placed.lines("mm") == ["mm [64, 4], [4, 6@tp] -> [64, 6@tp]"]
    plain = Propagated(step, *args, mesh=TP, specs={0: ROWS, 1: ROWS})
    assert plain.lines("mm") == ["mm [64@tp, 4], [4, 6] -> [64@tp, 6]"]


def test_readers_that_only_slice_turn_an_all_reduce_into_a_reduce_scatter():
    result = Propagated(lambda x, w: (x @ w).tanh().exp(), X, W, mesh=TP, specs=CONTRACTED, out=ROWS)
    assert result.lines("tanh", "exp") == ["tanh [8@tp, 6] -> [8@tp, 6]", "exp [8@tp, 6] -> [8@tp, 6]"]
    assert result.moves() == ["[8, 6]+tp -> [8@tp, 6]"]


def test_a_factory_makes_only_the_piece_that_is_read():
    result = Propagated(lambda x: x + torch.arange(8.0).exp()[:, None], X, mesh=DP)
    assert (result.lines("arange"), result.moves()) == (["arange -> [8@dp]"], [])


def test_a_value_that_one_reader_wants_whole_is_made_whole():
    result = Propagated(lambda x, y: (x + (z := y.exp()), z.cumsum(0)), X, X, mesh=DP, specs={1: Place()})
    assert (result.lines("exp"), result.moves()) == (["exp [8, 4] -> [8, 4]"], ["[8, 4] -> [8@dp, 4]"])


def test_a_view_of_a_gathered_value_takes_no_second_gather():
    result = Propagated(lambda x: (x.cumsum(0), x[None].cumsum(1)), torch.ones(8), mesh=DP)
    assert result.moves() == ["[8@dp] -> [8]"]


def test_a_mean_over_a_split_is_decomposed_and_one_beside_it_is_not():
    over = Propagated(lambda x: x.mean(0), X, mesh=DP)
    assert over.lines() == ["sum [8@dp, 4] -> [4]+dp", "div [4]+dp -> [4]+dp"]
    assert Propagated(lambda x: x.mean(1), X, mesh=DP).lines() == ["mean [8@dp, 4] -> [8@dp]"]


def test_a_decomposition_leaves_out_what_only_an_unused_result_needs():
    assert Propagated(lambda x: aten.max.dim(x, 0)[1], X, mesh=DP).ops("amin")
    assert not Propagated(lambda x: aten.max.dim(x, 0)[0], X, mesh=DP).ops("amin")


def test_an_op_without_a_rule_gets_torchs_decomposition():
    args = X, torch.ones(8), torch.ones(4)
    result = Propagated(torch.addr, *args, mesh=DP, specs={2: Place()})
    assert (result.ops("addr"), result.moves(), result.placed.fallbacks) == ([], [], ())
    assert Propagated(torch.addr, *args, mesh=TP).ops("addr")  # nothing is split


def test_the_ops_of_a_decomposition_keep_its_origin():
    result = Propagated(grad(lambda x: F.layer_norm(x, [4]).square().sum()), X, mesh=TP, specs={0: COLUMNS})
    traced, placed = result.trace.graph.ops, result.placed.graph.ops
    replaced = [op for op in traced if op not in placed]
    assert list(map(name_of, replaced)) == ["native_layer_norm", "native_layer_norm_backward"]
    assert [op.origin.backward for op in replaced] == [False, True]
    assert {op.origin for op in placed if op not in traced} == {op.origin for op in replaced}


def test_an_op_with_no_rule_and_no_decomposition_falls_back():
    result = Propagated(lambda x: opaque(opaque(x) + x), X, mesh=DP)
    assert result.lines("opaque") == ["opaque [8, 4] -> [8, 4]"] * 2
    (fallback,) = result.placed.fallbacks  # one for the line
    assert (fallback.op, fallback.source) == (result.ops()[0].target, result.ops()[0].origin.source)


def test_reducing_a_pending_input_is_no_fallback():
    result = Propagated(lambda x, w: opaque(x @ w), X, W, mesh=TP, specs=CONTRACTED)
    assert (result.moves(), result.placed.fallbacks) == (["[8, 6]+tp -> [8, 6]"], ())


def test_a_users_rule_comes_before_the_built_in_rule_and_decomposition():
    rules = {
        torch.ops.propagation.opaque.default: lambda info: [Strategy((Shard(0),), (Shard(0),))],
        aten.mean.dim: lambda info: [],
    }
    result = Propagated(lambda x: opaque(x).mean(1), X, mesh=DP, rules=rules)
    assert result.lines() == ["opaque [8@dp, 4] -> [8@dp, 4]", "mean [8, 4] -> [8]"]


def test_a_softmax_over_a_split_runs_its_handler():
    result = Propagated(lambda x: x.softmax(1), X, mesh=TP, specs={0: COLUMNS})
    (choice,) = result.choices()
    assert (choice.execution, choice.handled, result.moves()) == (Execution.RULE, True, [])


def test_the_traced_graph_is_left_alone():
    def step(params, x):
        grads = grad(lambda p: F.layer_norm(x @ p["w"], [6]).square().mean())(params)
        return {"w": params["w"] - grads["w"]}

    def contents(graph):
        values = [*graph.inputs, *(value for op in graph.ops for value in op.results)]
        ops = [(op, repr(op.args), dict(op.kwargs), op.inputs, op.outputs, op.origin) for op in graph.ops]
        return ops, list(map(repr, values)), graph.outputs

    result = Propagated(step, {"w": W}, X, mesh=DP, policy={})
    graph, before = result.trace.graph, contents(result.trace.graph)
    split = Propagated(step, {"w": W}, X, mesh=GRID, policy={"w": COLUMNS}).assignment
    assert set(propagate(result.trace.graph, split, GRID, {}).graph.ops) - set(graph.ops)
    assert contents(graph) == before
    lines, result.placed = result.lines(), propagate(result.trace.graph, result.assignment, DP, {})
    assert result.lines() == lines
