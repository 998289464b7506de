"""A split result is a `DTensor` on which a read is right or refused."""

import io
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

import fshard
from fshard import FshardError, Place, RankMismatchError, Replicate, Shard
from support import mesh, on_ranks


def split(x):
    return fshard.shard(lambda p, x: x * 1, mesh(dp=-1), lambda node: None)({}, x)


READS = [
    lambda x: x.sum().item(),
    lambda x: float(x.max()),
    lambda x: int(x.detach().cpu().double().sum()),
    lambda x: bool(x.sum()),
    lambda x: f"{x.sum():.3f}",
    torch.inference_mode()(lambda x: x.sum().item()),
    lambda x: x.tolist(),
    lambda x: np.asarray(x).tolist(),
    lambda x: torch.full((), x.sum()).item(),
]


def read_on_the_last_rank(rows):
    x = torch.arange(float(rows))
    mapped = fshard.shard_map(lambda x: x, mesh(dp=-1), Place(dp=Shard(0)), Place(dp=Shard(0)))
    by_rows = fshard.distribute({"x": x}, mesh(dp=-1), fshard.path_policy({"": fshard.Wrap(layout="rows")}))
    results = [split(x), by_rows["x"], *([] if rows % dist.get_world_size() else [mapped(x)])]
    for result in results:
        for read in READS if dist.get_rank() == dist.get_world_size() - 1 else ():
            if dist.get_world_size() == 1:
                assert read(result) == read(x)
                continue
            assert type(result) is DTensor
            with pytest.raises(FshardError, match=r"fshard\.gather"):
                read(result)
    torch.testing.assert_close(fshard.gather(results), [x] * len(results))


@pytest.mark.parametrize(("size", "rows"), [(1, 3), (2, 4), (3, 7), (3, 1), (4, 8)])
def test_one_rank_alone_gets_the_whole_value_or_an_error(ranks, size, rows):
    ranks(size).run(read_on_the_last_rank, rows)


@pytest.mark.parametrize("rows", [6, 7, 2])
@on_ranks(3)
def test_metrics_are_right_once_gathered(rows):
    def metrics(x, y):
        extremes = x.max(), x.amin(0), x.argmax(0), x.argmin(-2), x.norm(float("inf"))
        losses = F.cross_entropy(x, y), F.mse_loss(x, x * 2)
        counts = (x > -1).any(), (x > -1).any().double(), (x > -1).any(0).sum(), x.norm(dim=0).sum()
        return x.mean(), x.mean(1), x.norm(), x.cumsum(-2), x / x.sum(), extremes, losses, counts

    x, y = torch.randn(rows, 4).double(), torch.tensor([-100, 1, 2, 3, 0, 1, 2][:rows])
    torch.testing.assert_close(fshard.gather(metrics(split(x), split(y))), metrics(x, y))


@on_ranks(3)
def test_what_every_rank_holds_can_be_read():
    x = torch.arange(6.0)
    rows = split(x)
    assert rows.redistribute(placements=[Replicate()]).tolist() == x.tolist()
    assert rows.mean() > 2 and not rows.mean() > 3 and f"{rows[5]:.1f}" == "5.0"
    assert rows.sum().full_tensor() == 15


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("rows", [6, 7, 2])
@on_ranks(3)
def test_any_and_all_can_be_branched_on(rows, dtype):
    x = torch.tensor([[0, 0, 1, 1]] * (rows - 1) + [[0, 1, 0, 1]], dtype=dtype)
    for value in (x, torch.zeros_like(x), torch.ones_like(x)):
        pieces = split(value)
        for op in (torch.any, torch.all):
            assert bool(op(pieces)) == bool(op(value))
            assert op(pieces, 0).tolist() == op(value, 0).tolist()
            assert op(pieces, (0, 1)).item() == op(value, (0, 1)).item()
            assert torch.equal(fshard.gather(op(pieces, 1)), op(value, 1))


@pytest.mark.parametrize("rows", [7, 2])
@on_ranks(3)
def test_a_mean_is_whole_if_the_pieces_are_uneven_and_is_otherwise_refused(rows):
    x = torch.randn(rows, 4)
    assert split(x).mean().item() == pytest.approx(x.mean().item(), abs=1e-6)
    assert F.l1_loss(split(x), split(x * 2)).item() == pytest.approx(x.abs().mean().item())
    with pytest.raises(FshardError, match=r"fshard\.gather"):
        split(torch.arange(6.0)).mean().item()


@on_ranks(3)
def test_an_op_that_communicates_on_one_rank_alone_raises_on_all():
    rows, uneven = split(torch.arange(6.0)), split(torch.arange(7.0))
    for op in (lambda: rows.mean() > 3, uneven.mean, lambda: F.mse_loss(uneven, uneven), rows.any, rows.all):
        with pytest.raises(RankMismatchError, match="other ranks' pieces"):
            fshard.gather(rows) if dist.get_rank() else op()
    assert fshard.gather(rows.sum()) == 15


@on_ranks(3)
def test_a_pickled_piece_loads_only_on_its_own_rank():
    values, file = {"w": torch.randn(5, 3), "v": torch.randn(4)}, io.BytesIO()
    params = fshard.distribute(values, mesh(dp=3), fshard.path_policy({"": fshard.Wrap(layout="rows")}))
    torch.save(params, file)
    torch.testing.assert_close(fshard.gather(torch.load(io.BytesIO(file.getvalue()))), values)
    first = [pickle.dumps(params)]
    dist.broadcast_object_list(first)
    if dist.get_rank():
        with pytest.raises(FshardError, match="rank 0 pickled"):
            pickle.loads(first[0])
