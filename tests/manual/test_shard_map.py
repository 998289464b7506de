"""`shard_map` against the same function on one device: alone, and inside a sharded step."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import fshard
from fshard import Place, all_gather, all_to_all, axis_index, pmax, pmean, ppermute, psum, psum_scatter
from fshard.manual.body import current_body
from support import gathers_the_batch, mesh

ROWS, COLUMNS, WHOLE = Place(i=Shard(0)), Place(i=Shard(1)), Place()
BOTH, GRID = Place(i=Shard(0), j=Shard(0)), Place(i=Shard(0), j=Shard(1))
IJ = ("i", "j")


def draw(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


# name: (body, in_specs, out_specs, the same on one device), for x of shape [4, 4]
ON_TWO = {
    "psum": (lambda x: psum(x.sin(), "i"), ROWS, WHOLE, lambda x: x[:2].sin() + x[2:].sin()),
    "psum of copies": (lambda x: psum(x, "i"), WHOLE, WHOLE, lambda x: 2 * x),
    "psum of a literal": (lambda x: x * psum(torch.tensor(1.5), "i"), ROWS, ROWS, lambda x: 3 * x),
    "pmean of a tree": (lambda x: pmean({"a": x.mean(0)}, "i")["a"], ROWS, WHOLE, lambda x: x.mean(0)),
    "pmax": (lambda x: pmax(x.amax(0), "i"), ROWS, WHOLE, lambda x: x.amax(0)),
    "gather": (lambda x: all_gather(x, "i", axis=-1), ROWS, WHOLE, lambda x: torch.stack(x.chunk(2), -1)),
    "gather tiled": (lambda x: x @ all_gather(x, "i", tiled=True), ROWS, ROWS, lambda x: x @ x),
    "scatter": (lambda x: psum_scatter(x, "i"), ROWS, ROWS, lambda x: (x[:2] + x[2:]).flatten()),
    "scatter tiled": (
        lambda x: psum_scatter(x.T @ x, "i", scatter_dimension=1, tiled=True),
        ROWS,
        COLUMNS,
        lambda x: x.T @ x,
    ),
    "exchange": (
        lambda x: all_to_all(x, "i", 0, 1),
        ROWS,
        ROWS,
        lambda x: x.view(2, 2, 4).permute(1, 2, 0).flatten(0, 1),
    ),
    "exchange tiled": (
        lambda x: all_to_all(x, "i", 1, 0, tiled=True).cumsum(0),
        ROWS,
        COLUMNS,
        lambda x: x.cumsum(0),
    ),
    "permute": (lambda x: ppermute(x, "i", [(0, 1)]), ROWS, ROWS, lambda x: torch.cat([0 * x[:2], x[:2]])),
    "index": (
        lambda x: x * (axis_index("i") + psum(1, "i")),
        WHOLE,
        ROWS,
        lambda x: torch.cat([2 * x, 3 * x]),
    ),
    "copies joined": (lambda x: x.cos(), WHOLE, COLUMNS, lambda x: x.cos().repeat(1, 2)),
}
ON_FOUR = {
    "psum": (lambda x: psum(x.sum(1), "j"), GRID, ROWS, lambda x: x.sum(1)),
    "gather": (lambda x: all_gather(x, IJ, tiled=True), BOTH, WHOLE, lambda x: x),
    "scatter": (lambda x: psum_scatter(x.T @ x, IJ, tiled=True), BOTH, BOTH, lambda x: x.T @ x),
    "exchange": (lambda x: all_to_all(x, IJ, 1, 0, tiled=True).T, BOTH, BOTH, lambda x: x.T),
    "permute": (
        lambda x: ppermute(x, IJ, [(n, (n + 1) % 4) for n in range(4)]),
        BOTH,
        BOTH,
        lambda x: x.roll(1, 0),
    ),
}


def transformed(fn):
    """`fn`'s value, gradient, second derivatives in both modes, and value under vmap."""

    def everything(x):
        slope = grad(lambda x: fn(x).sin().sum())
        return {
            "value": fn(x),
            "grad": slope(x),
            "grad of grad": grad(lambda x: slope(x).square().sum())(x),
            "jvp of grad": jvp(slope, (x,), (x.cos(),))[1],
            "grad of jvp": grad(lambda t: jvp(fn, (x,), (t,))[1].sin().sum())(x.cos()),
            "vmap of grad": vmap(slope, in_dims=1)(torch.stack([x, x.sin(), -x], 1)),
        }

    return everything


def check(fn, reference, on, traced):
    run = transformed(fn)
    if traced:
        run = fshard.shard(run, on, lambda node: None, params_argnums=())
    assert_close(fshard.gather(run(draw(4, 4))), transformed(reference)(draw(4, 4)))


def check_program(size, name, traced):
    body, in_specs, out_specs, reference = (ON_TWO if size == 2 else ON_FOUR)[name]
    on = mesh(i=2) if size == 2 else mesh(i=2, j=2)
    check(fshard.shard_map(body, on, in_specs, out_specs), reference, on, traced)


alone_and_traced = pytest.mark.parametrize("traced", [False, True], ids=["alone", "traced"])


@alone_and_traced
@pytest.mark.parametrize(("size", "name"), [(2, name) for name in ON_TWO] + [(4, name) for name in ON_FOUR])
def test_collectives_under_transforms(ranks, size, name, traced):
    ranks(size).run(check_program, size, name, traced)


# name: a function of a piece of x, and of a tensor w that the body closes over
CLOSURES = {
    "plain": lambda x, w: x @ w.T * w.shape[0] + w[0],
    "without a gradient": lambda x, w: x @ w.detach(),
    "under an inner vmap": lambda x, w: vmap(lambda row: (x * row).sum(1), out_dims=1)(w),
    "after an inner vmap": lambda x, w: vmap(torch.sin)(x) @ w,
    "under an inner grad": lambda x, w: x @ grad(lambda w: (x @ w).sin().sum())(w),
    "in a collective": lambda x, w: x @ (pmean(w, "i") if current_body() else w),
    "as the result": lambda x, w: w,
    "as an inner primal": lambda x, w: sum(jvp(lambda v: (x @ v).sin(), (w,), (x.T @ x,))),
    "as an inner tangent": lambda x, w: sum(jvp(lambda v: (x @ v).sin(), (x.T @ x,), (w,))),
}


def check_closure(name, traced):
    body = CLOSURES[name]

    def mapped(x):
        w = x.cos()
        return fshard.shard_map(lambda piece: body(piece, w), mesh(i=2), ROWS, ROWS)(x)

    check(mapped, lambda x: torch.cat([body(piece, x.cos()) for piece in x.chunk(2)]), mesh(i=2), traced)


@gathers_the_batch
@alone_and_traced
@pytest.mark.parametrize("name", CLOSURES)
def test_closed_over_tensors_get_whole_gradients(ranks, name, traced):
    ranks(2).run(check_closure, name, traced)


def check_dtensors():
    on, whole, w = mesh(i=2), draw(4, 4).requires_grad_(), draw(4, 4, seed=1).requires_grad_()
    x = DTensor.from_local(whole.detach().chunk(2, 1)[on.get_local_rank()], on, [Shard(1)]).requires_grad_()

    def body(x):
        y = x @ w
        return {"y": y, "total": psum(y.square().sum(), "i")}

    out = fshard.shard_map(body, on, ROWS, {"y": ROWS, "total": WHOLE})(x)
    assert (out["y"].placements, type(out["total"])) == ((Shard(0),), torch.Tensor)
    found = torch.autograd.grad(
        out["y"].redistribute(on, [Replicate()]).to_local().sum() + out["total"], (x, w)
    )
    y = whole @ w
    assert_close(fshard.gather(found), torch.autograd.grad(y.sum() + y.square().sum(), (whole, w)))


def test_dtensors_go_in_and_out_under_plain_autograd(ranks):
    ranks(2).run(check_dtensors)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * cotangent


def check_errors(traced):
    on = mesh(i=2)

    def refused(error, message, body, in_specs=ROWS, out_specs=ROWS, shape=(4, 3)):
        run = fshard.shard_map(body, on, in_specs, out_specs)
        with pytest.raises(error, match=message):
            (fshard.shard(run, on, lambda node: None, params_argnums=()) if traced else run)(draw(*shape))

    refused(fshard.PolicyError, "replicated", torch.sin, out_specs=WHOLE)
    refused(fshard.PolicyError, r"argument 0 is f64\[5, 3\].*multiple of 2.*\(i=2\)", torch.sin, shape=(5, 3))
    refused(fshard.PolicyError, "no axis 'k'", torch.sin, Place(k=Shard(0)))
    refused(fshard.PolicyError, r"result is f64\[\]", torch.sum)
    refused(fshard.PolicyError, "in_specs .* doesn't match", torch.sin, (ROWS, ROWS))
    refused(fshard.PolicyError, "out_specs holds", torch.sin, out_specs=Shard(0))
    refused(fshard.PolicyError, "at most once", lambda x: ppermute(x, "i", [(0, 1), (1, 1)]))
    refused(
        fshard.PolicyError, "multiple of 2", lambda x: psum_scatter(x, "i", scatter_dimension=1, tiled=True)
    )
    refused(fshard.MeshError, "names the axis 'k'", lambda x: psum(x, "k"))
    refused(fshard.TraceError, "inside another", fshard.shard_map(torch.sin, on, ROWS, ROWS))
    if not traced:
        w = draw(3).requires_grad_()
        refused(fshard.TraceError, "as an argument", lambda x: x * Double.apply(w))
        refused(fshard.RankMismatchError, "result", lambda x: x[: 1 + int(axis_index("i"))])
        for spec in (WHOLE, ROWS):
            message = "result 1 is a Python value .* 0 on rank 0, and 1 on rank 1"
            refused(fshard.PolicyError, message, lambda x: (x, int(axis_index("i"))), out_specs=(ROWS, spec))
        sizes = fshard.shard_map(lambda x: (len(x), "rows", torch.nn.ReLU()), on, ROWS, WHOLE)(draw(4))
        assert sizes[:2] == (2, "rows")
        with pytest.raises(fshard.RankMismatchError, match="from_local"):
            fshard.shard_map(torch.sin, on, ROWS, ROWS)(draw(4, seed=on.get_local_rank()))


@alone_and_traced
def test_errors_reach_every_rank(ranks, traced):
    ranks(2).run(check_errors, traced)


def test_collective_outside_shard_map():
    with pytest.raises(fshard.MeshError, match="outside shard_map"):
        psum(torch.ones(2), "i")
