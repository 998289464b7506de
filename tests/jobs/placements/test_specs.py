import pytest
import torch
from torch.func import grad

import fshard
from fshard import MeshError, Place, PolicyError, Replicate, Shard, Wrap
from fshard.manual.linear import SPREAD
from jobs.placements.helpers import assert_matches, letters, unwrapped
from support import mesh


def project(params, x):
    return x @ params["w"]


def inputs():
    return {"w": torch.randn(4, 6, dtype=torch.float64)}, torch.randn(5, 4, dtype=torch.float64)


def result_placements(options):
    params, x = inputs()
    y = fshard.shard(project, mesh(dp=2, tp=2), unwrapped, **options)(params, x)
    assert_matches(y, project(params, x))
    if type(y) is torch.Tensor:
        return None
    torch.testing.assert_close(y.full_tensor(), project(params, x))
    return y.placements


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (Shard(0), Shard(0))),
        ({"data_axes": "tp"}, (Replicate(), Shard(0))),
        ({"data_axes": ()}, None),
        ({"in_specs": {"x": Place(dp=Shard(0), tp=Shard(1))}}, (Shard(0), Replicate())),
        ({"in_specs": {0: {"w": Place(tp=Shard(-1))}}, "data_axes": "dp"}, (Shard(0), Shard(1))),
        ({"out_specs": Place()}, None),
        ({"out_specs": Place(dp=Shard(1), tp=Shard(1))}, (Shard(1), Shard(1))),
    ],
)
def test_options_decide_where_a_result_lives(ranks, options, expected):
    assert ranks(4).run(result_placements, options) == [expected] * 4


def planned(fn=project, policy=unwrapped, **options):
    return fshard.shard(fn, fshard.abstract_mesh(dp=2, tp=2), policy, **options).plan(*inputs())


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [(0, 0, ""), (0, 1, "A"), (0, None, "G"), (None, 1, "")],
)
def test_constrain_costs_the_cheapest_move(before, after, expected):
    before, after = (Place(tp=Replicate() if dim is None else Shard(dim)) for dim in (before, after))
    plan = planned(lambda _, x: fshard.constrain(x.sin(), after), in_specs={1: before}, data_axes="dp")
    assert letters(plan, "tp") == expected


def test_a_constraint_turns_an_all_reduce_into_a_reduce_scatter():
    def fn(params, x):
        return fshard.constrain(project(params, x), Place(tp=Shard(1))).tanh()

    by_input = fshard.path_policy({"w": Place(tp=Shard(0))})
    assert letters(planned(project, by_input), "tp") == "R"
    assert letters(planned(fn, by_input), "tp") == "S"


def test_a_position_tables_gradient_is_reduced_only_with_its_unit():
    def loss(params, x):
        return (x[..., None] + torch.nn.functional.embedding(torch.arange(4)[None], params["w"])).sin().sum()

    assert letters(planned(grad(loss)), "dp") == "GS"


def test_a_narrow_gradient_is_widened_and_reshaped_before_it_is_reduced():
    def loss(params, x):
        return (x.bfloat16().repeat(1, 2) @ params["w"].view(8, 3).bfloat16()).sum()

    assert letters(planned(grad(loss)), "dp").removeprefix("G") == "S"


def spread_over_all_axes():
    x = torch.randn(5, 2, 2, dtype=torch.float64)
    y = fshard.shard(lambda _, x: SPREAD(x) @ x, mesh(dp=2, tp=2), unwrapped, data_axes=())({}, x)
    assert_matches(y, x @ x)
    return len(y.to_local())


def test_spread_deals_out_a_stack(ranks):
    assert ranks(4).run(spread_over_all_axes) == [2, 1, 1, 1]


MESH = r"\(dp=2, tp=2\)"


def pinned(place):
    return lambda params, x: fshard.constrain(x, place)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": fshard.path_policy({"w": Place(tp=Shard(2))})}, rf"w is f64\[4, 6\].*Shard\(1\).*{MESH}"),
        (
            {"policy": fshard.path_policy({"w": Place(mp=Shard(0))})},
            rf"w is f64\[4, 6\].*no axis 'mp'.*{MESH}",
        ),
        ({"policy": lambda node: node.shape is None and Wrap(over="mp")}, rf"mp.*{MESH}"),
        ({"data_axes": "mp"}, rf"mp.*{MESH}"),
        ({"in_specs": {1: Place(tp=Shard(-3))}}, rf"f64\[5, 4\].*2 dimension.*{MESH}"),
        ({"in_specs": {1: Place(mp=Shard(0))}}, rf"f64\[5, 4\].*no axis 'mp'.*{MESH}"),
        ({"in_specs": {"y": Place()}}, r"'y'.*takes \(params, x\)"),
        ({"in_specs": {0: {"v": Place()}}}, r"in_specs.*\bv\b"),
        ({"in_specs": {1: Shard(0)}}, r"in_specs.*Place"),
        ({"out_specs": Place(tp=Shard(2))}, rf"f64\[5, 6\].*2 dimension.*{MESH}"),
        ({"out_specs": (Place(), Place())}, r"out_specs"),
        ({"fn": pinned(Place(mp=Shard(0)))}, rf"test_specs.py:\d+ is f64\[5, 4\].*no axis 'mp'.*{MESH}"),
        ({"fn": pinned(Place(tp=Shard(2)))}, r"f64\[5, 4\].*2 dimension"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((PolicyError, MeshError), match=f"(?s){message}"):
        planned(**options)
