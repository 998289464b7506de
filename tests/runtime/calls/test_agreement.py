"""Ranks that disagree all raise, and can go on afterwards."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.func import grad

import fshard
from fshard import FshardError, MeshError, RankMismatchError, TraceError
from support import mesh, on_ranks


def sharded(fn=lambda p, x, *rest: (x @ p["w"]).sum(), policy=lambda node: None, **options):
    return fshard.shard(fn, mesh(dp=3), policy, **options)


def data():
    return {"w": torch.ones(4, 2)}, torch.ones(6, 4)


def odd():
    return int(dist.get_rank() == 2)


@on_ranks(3)
def test_signatures_are_compared_on_every_call():
    step, (p, x) = sharded(), data()
    step(p, x)
    step(p, x[:5])
    for args, message in [
        ((p, x[: 6 - odd()]), r"rank 0 has x = f32\[6, 4\], but rank 2 has x = f32\[5, 4\].*from_local"),
        ((p, x, odd()), r"args\[2\] = 0, but rank 2 has args\[2\] = 1"),
        ((p | {"extra": x} if odd() else p, x), "extra"),
        ((p, x + odd()), r"argument x differs between rank 0 and rank 2.*from_local"),
    ]:
        with pytest.raises(RankMismatchError, match=message):
            step(*args)
    assert step(p, x) == 48


@on_ranks(3)
def test_a_first_call_compares_values_and_plans():
    p, x = data()
    shift, rank = torch.tensor(float(odd())), odd()
    for step, args, message in [
        (sharded(), ({"w": p["w"] + odd()}, x), r"argument p\.w differs"),
        (sharded(lambda p, x: x.sum() + shift), (p, x), "closed-over tensor.*shift"),
        (sharded(lambda p, x: x.sum() * (rank + 2)), (p, x), "different plans"),
        (
            sharded(policy=lambda node: fshard.Wrap("no_shard" if rank else "full_shard")),
            (p, x),
            "different plans",
        ),
    ]:
        with pytest.raises(RankMismatchError, match=message):
            step(*args)


@on_ranks(3)
def test_small_tensors_are_compared_on_every_call():
    (p, x), one, scale = data(), torch.tensor(1.0), torch.ones(2)
    step = sharded(lambda p, x, lr: (x @ p["w"] * scale).sum() * lr)
    assert step(p, x, one) == 48
    with pytest.raises(RankMismatchError, match="argument lr differs between rank 0 and rank 2"):
        step(p, x, one + odd())
    scale[1] += odd()
    with pytest.raises(RankMismatchError, match=r"closed-over tensor.*scale"):
        step(p, x, one)
    scale.fill_(2)
    assert step(p, x, one) == 96


@on_ranks(3)
def test_shard_map_compares_scalars_on_every_call():
    mapped = fshard.shard_map(lambda lr: fshard.psum(lr, "dp"), mesh(dp=3), fshard.Place(), fshard.Place())
    assert mapped(torch.tensor(1.0)) == 3
    with pytest.raises(RankMismatchError, match="checksum"):
        mapped(torch.tensor(1.0 + odd()))


@on_ranks(3)
def test_one_rank_may_reset_a_running_total():
    (p, x), total = data(), torch.zeros(())
    step = sharded(lambda p, x: total.add_(x.sum()).new_zeros(()))
    for _ in range(2):
        step(p, x)
        if dist.get_rank() == 0:
            assert total == 24
            total.zero_()


@on_ranks(3)
def test_a_mode_that_differs_is_found_although_both_traces_are_cached():
    model, x = torch.nn.BatchNorm1d(4), torch.randn(6, 4)
    step = sharded(lambda p, x: torch.func.functional_call(model, {k: v.clone() for k, v in p.items()}, x))
    for training in (True, False):
        model.train(training)
        step(model.state_dict(), x)
    model.train(bool(odd()))
    with pytest.raises(RankMismatchError, match="different plans"):
        step(model.state_dict(), x)


@on_ranks(3)
def test_an_error_on_one_rank_reaches_the_others():
    p, x = data()
    divisor = 1 - odd()
    with pytest.raises(ZeroDivisionError if odd() else TraceError, match="division by zero"):
        sharded(lambda p, x: x * (1 / divisor))(p, x)
    with pytest.raises(TraceError if odd() else RankMismatchError, match="meta device"):
        sharded()(p, x.to("meta") if odd() else x)


@on_ranks(3)
def test_ranks_in_different_calls():
    p, x = data()
    shards = fshard.distribute(p, mesh(dp=3), lambda node: None)
    with pytest.raises(RankMismatchError, match=r"rank 2 is in gather\(\)"):
        fshard.gather(shards) if odd() else sharded()(p, x)


@on_ranks(3)
def test_check_ranks_can_be_turned_off():
    p, x = data()
    assert sharded(check_ranks=False)(p, x + odd()) == 64


@pytest.mark.parametrize("rows", [(2, 2, 2), (1, 4, 2), (0, 0, 1), (0, 0, 0)])
@on_ranks(3)
def test_from_local_joins_batches_of_any_sizes(rows):
    whole = torch.randn(sum(rows), 4)
    batch = fshard.from_local({"x": whole.split(rows)[dist.get_rank()], "name": "text"}, mesh(dp=3))
    assert batch["name"] == "text"
    assert torch.equal(batch["x"].full_tensor(), whole)
    torch.testing.assert_close(sharded(lambda p, x: x.sum(0))({}, batch["x"]), whole.sum(0))


@on_ranks(4)
def test_from_local_on_several_axes():
    grid, rank = mesh(dp=2, tp=2), dist.get_rank()
    mine = torch.full((1 + rank, 2), rank)
    assert fshard.gather(fshard.from_local(mine, grid, ("dp", "tp")))[:, 0].tolist() == [
        0,
        1,
        1,
        2,
        2,
        2,
        3,
        3,
        3,
        3,
    ]
    assert fshard.gather(fshard.from_local(torch.tensor([rank // 2]), grid, "dp")).tolist() == [0, 1]
    with pytest.raises(MeshError, match="needs axes="):
        fshard.from_local(mine, grid)
    with pytest.raises(RankMismatchError, match="differs between ranks 0 and 1"):
        fshard.from_local(torch.tensor([rank]), grid, "dp")
    with pytest.raises(RankMismatchError, match="Pad"):
        fshard.from_local(torch.ones(2, 3 + rank // 2), grid, "dp")


@pytest.mark.parametrize("strategy", ["full_shard", "no_shard"])
@on_ranks(3)
def test_an_op_that_fails_on_one_ranks_rows_raises_on_all(strategy):
    def fn(p, tokens):
        return grad(lambda p: (F.embedding(tokens, p["table"]) @ p["w"]).square().mean())(p)

    p, tokens = {"table": torch.randn(10, 200), "w": torch.randn(200, 100)}, torch.arange(6)
    step = sharded(fn, lambda node: fshard.Wrap(strategy))
    with pytest.raises(
        IndexError if odd() else FshardError, match=r"(?s)out of range.*test_agreement\.py:\d+"
    ):
        step(p, tokens * 2)
    torch.testing.assert_close(fshard.gather(step(p, tokens)), fn(p, tokens))
