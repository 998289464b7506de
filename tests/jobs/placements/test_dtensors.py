import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.func import functional_call, grad

import fshard
from fshard import Partial, Place, Replicate, Shard, Wrap
from jobs.placements.helpers import assert_matches, unwrapped
from support import gathers_the_batch, mesh

TP = {"0.weight": Place(tp=Shard(0)), "0.bias": Place(tp=Shard(0)), "2.weight": Place(tp=Shard(1))}


def mlp(hidden):
    return nn.Sequential(nn.Linear(3, hidden), nn.Tanh(), nn.Linear(hidden, 5)).double()


def descent(model):
    def step(params, x):
        grads = grad(lambda p: functional_call(model, p, x).square().mean())(params)
        return {name: p - 0.1 * grads[name] for name, p in params.items()}

    return step


def policy_of(layout, placed):
    return lambda node: Wrap(layout=layout) if node.path == "" else placed.get(node.path)


def from_torchs_wrappers(axes, fsdp, layout, hidden):
    grid, model, x = mesh(**axes), mlp(hidden), torch.randn(6, 3, dtype=torch.float64)
    theirs = copy.deepcopy(model)
    if "tp" in axes:
        parallelize_module(theirs, grid["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if fsdp:
        fully_shard(theirs, mesh=grid["dp"] if "tp" in axes else grid)
    params = dict(theirs.named_parameters())
    new = fshard.shard(descent(model), grid, policy_of(layout, TP if "tp" in axes else {}))(params, x)
    expected = descent(model)(dict(model.named_parameters()), x)
    assert_matches(new, expected)
    for name, p in fshard.as_dtensors(new).items():
        torch.testing.assert_close(p.full_tensor(), expected[name])
        if layout == "rows" and "replica" not in axes:
            assert p.placements == params[name].placements, name


@pytest.mark.parametrize("layout", ["flat", "rows"])
@pytest.mark.parametrize(
    ("size", "axes", "hidden"),
    [(3, {"dp": 3}, 7), (4, {"replica": 2, "dp": 2}, 7), (4, {"dp": 2, "tp": 2}, 8)],
)
def test_fsdp2s_parameters_go_in(ranks, size, axes, hidden, layout):
    ranks(size).run(from_torchs_wrappers, axes, True, layout, hidden)


def test_uneven_strided_shards_go_in(ranks):
    ranks(4).run(from_torchs_wrappers, {"dp": 2, "tp": 2}, True, "flat", 7)


def test_parameters_on_a_sub_mesh_go_in(ranks):
    ranks(4).run(from_torchs_wrappers, {"dp": 2, "tp": 2}, False, "flat", 7)


def every_placement():
    grid, x = mesh(dp=2, tp=2), torch.randn(5, 3, dtype=torch.float64)
    step = fshard.shard(lambda _, x: x.sin().cumsum(0), grid, unwrapped)
    each = (Replicate(), Shard(0), Shard(1))
    given = [distribute_tensor(x, grid, (first, second)) for first in each for second in each]
    given += [distribute_tensor(x, grid[axis], [placement]) for axis in ("dp", "tp") for placement in each]
    for dtensor in given:
        assert_matches((dtensor, step({}, dtensor)), (x, x.sin().cumsum(0)))


@gathers_the_batch
def test_any_dtensor_is_moved_to_where_the_step_wants_it(ranks):
    ranks(4).run(every_placement)


def pending_input(kind):
    grid, parts = mesh(dp=2), torch.randn(2, 5, 3, dtype=torch.float64)
    whole = {"sum": parts.sum(0), "avg": parts.mean(0), "max": parts.amax(0)}[kind]
    x = DTensor.from_local(parts[grid.get_local_rank()].clone(), grid, [Partial(kind)])
    step = fshard.shard(lambda p, x: (p["w"].exp(), x.exp(), x), grid, unwrapped)
    assert_matches(step({"w": x}, x), (whole.exp(), whole.exp(), whole))
    assert torch.equal(x.to_local(), parts[grid.get_local_rank()])


@pytest.mark.parametrize("kind", ["sum", "avg", "max"])
def test_a_partial_input_is_reduced_and_left_alone(ranks, kind):
    ranks(2).run(pending_input, kind)
