import copy
import pickle

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.func import grad

import fshard
from fshard import FlatShard, FshardError
from support import mesh, on_ranks


def root(node):
    return None


def tree():
    values = {"w": torch.randn(5, 3), "v": torch.randn(7), "gain": torch.randn(()), "none": torch.randn(0, 3)}
    return values, fshard.distribute(values, mesh(dp=3), root)


@on_ranks(3)
def test_leaves_keep_their_shapes_and_share_one_buffer():
    values, shards = tree()
    assert all(type(shards[k]) is FlatShard and shards[k].shape == v.shape for k, v in values.items())
    assert len({x.untyped_storage().data_ptr() for x in fshard.to_local(shards).values()}) == 1
    assert repr(shards["w"]).startswith("FlatShard(f32[5, 3] flat@dp")
    dtensors = fshard.as_dtensors(shards)
    assert all(isinstance(x, DTensor) for x in dtensors.values())
    torch.testing.assert_close({k: x.full_tensor() for k, x in dtensors.items()}, values)


@on_ranks(3)
def test_elementwise_ops():
    def fn(x):
        y = torch.where(x > 0, x.double() * torch.tensor(2.0), torch.zeros_like(x)) + torch.ones(x.shape[-1:])
        return copy.deepcopy(y).add_(x, alpha=3).clamp_(max=4)

    values, shards = tree()
    torch.testing.assert_close(
        fshard.gather({k: fn(x) for k, x in shards.items()}), {k: fn(x) for k, x in values.items()}
    )


@on_ranks(3)
def test_whatever_would_communicate_raises():
    _, shards = tree()
    w, other = shards["w"], fshard.distribute({"w": torch.ones(5, 3)}, mesh(dp=3), root)["w"]
    for use in (torch.sum, torch.t, pickle.dumps, FlatShard.tolist, other.add, torch.ones(5, 3).add_):
        with pytest.raises(FshardError, match=r"fshard\.gather"):
            use(w)
    with pytest.raises(FshardError, match=r"fshard\.gather"):
        shards["gain"].item()


@on_ranks(3)
def test_empty_unused_and_scalar_leaves_train():
    def fn(p, x):
        grads = grad(lambda p: (p["gain"] * x @ torch.cat([p["w"], p["none"]])).square().mean())(p)
        return {k: p[k] - grads[k] for k in p}

    (values, shards), x = tree(), torch.randn(4, 5)
    torch.testing.assert_close(fshard.gather(fshard.shard(fn, mesh(dp=3), root)(shards, x)), fn(values, x))


@on_ranks(3)
def test_shards_of_another_policy_are_moved():
    values, shards = tree()
    out = fshard.shard(lambda p: {k: v + 1 for k, v in p.items()}, mesh(dp=3), lambda node: True)(shards)
    assert out["w"].form.layout != shards["w"].form.layout
    torch.testing.assert_close(fshard.gather(out), {k: v + 1 for k, v in values.items()})


LAYOUTS = [fshard.Wrap(), fshard.Wrap(layout="rows"), fshard.Wrap("no_shard")]


def laid_out(wrap):
    values, policy = {"w": torch.randn(5, 3), "v": torch.randn(2)}, fshard.path_policy({"": wrap})
    step = fshard.shard(lambda p: {k: 2 * v for k, v in p.items()}, mesh(dp=3), policy, donate_argnums=0)
    return values, fshard.distribute(values, mesh(dp=3), policy), step


@pytest.mark.parametrize("wrap", LAYOUTS)
@on_ranks(3)
def test_assigning_data_rebinds(wrap):
    def edit(p):
        old = p["w"].data
        p["w"].data = torch.ones(5, 3)
        p["w"].data.mul_(3)
        p["w"].data = p["w"].data + old
        p["v"].data = p["v"].data.double()
        return p, old

    values, shards, step = laid_out(wrap)
    want, got = edit(copy.deepcopy(values)), edit(shards)
    torch.testing.assert_close(fshard.gather(got), want)
    torch.testing.assert_close(fshard.gather(step(shards)), {k: 2 * v for k, v in want[0].items()})


@on_ranks(3)
def test_data_of_another_shape_is_refused():
    with pytest.raises(FshardError, match="shape"):
        tree()[1]["w"].data = torch.ones(3)


@pytest.mark.parametrize("wrap", LAYOUTS)
@on_ranks(3)
def test_foreach_ops_and_the_optimizers_that_use_them(wrap):
    def run(p):
        tensors = list(p.values())
        ema = torch._foreach_mul(tensors, [2.0, 3.0])
        torch._foreach_lerp_(ema, tensors, 0.1)
        for x, grad_ in zip(tensors, torch._foreach_neg(ema), strict=True):
            x.grad = grad_
        torch.optim.AdamW(tensors, lr=0.1, foreach=True).step()
        return ema, tensors

    values, shards, _ = laid_out(wrap)
    torch.testing.assert_close(fshard.gather(run(shards)), run(values))


@on_ranks(3)
def test_foreach_mixes_in_plain_tensors_and_refuses_to_reduce():
    values, shards = tree()
    got = torch._foreach_add([shards["w"], values["v"]], [values["w"], values["v"]])
    torch.testing.assert_close(fshard.gather(got), [2 * values["w"], 2 * values["v"]])
    for use in (torch._foreach_norm, lambda x: torch._foreach_add_([torch.ones(5, 3)], x)):
        with pytest.raises(FshardError, match=r"fshard\.gather"):
            use([shards["w"]])


@pytest.mark.parametrize("wrap", LAYOUTS)
@on_ranks(3)
def test_a_deep_copy_outlives_its_original(wrap):
    values, shards, step = laid_out(wrap)
    shards["v"].requires_grad_().grad = shards["v"].detach() + 1
    best = copy.deepcopy(shards)
    step(shards)
    assert best["v"].requires_grad
    torch.testing.assert_close(fshard.gather((best, best["v"].grad)), (values, values["v"] + 1))
    torch.testing.assert_close(fshard.gather(step(best)), {k: 2 * v for k, v in values.items()})
