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
