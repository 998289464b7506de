"""The NCCL path, run over Gloo, must give what the pairwise path gives."""

import itertools
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from fshard.ir.groups import Sizes, transfer_of
from fshard.runtime.ranks.gloo import PairwiseGroup
from fshard.runtime.ranks.nccl import NativeGroup
from support.nccl import recorded

MOVED = (torch.float8_e4m3fn, torch.uint64, torch.bool)
SUMMED = (torch.float32, torch.bfloat16, torch.int16, torch.uint8, torch.int64, torch.complex64)


def values(count, dtype, rank):
    """A view at an odd offset, of small integers whose sums are exact."""
    return ((torch.arange(count + 1) * (rank + 1)) % 7).to(dtype)[1:]


def check(method, expected, x, *args):
    world = dist.group.WORLD
    for group in (NativeGroup(world), PairwiseGroup(world, range(world.size()), timedelta(minutes=2))):
        out, before = torch.empty_like(expected), x.clone()
        getattr(group, method)(out, x, *args, "a test")()
        assert str(out.tolist()) == str(expected.tolist()), (type(group), method, args, out, expected)
        assert str(x.tolist()) == str(before.tolist())


def collectives():
    rank, size = dist.get_rank(), dist.get_world_size()
    everyone = range(size)
    cuts = [[4] * size, [1] * size, [0] * size, [3, 0, 1][:size], [0, 5, 2][:size]]
    cuts += [[2, 4, 3][:size], [1, 2, 6][:size], [0, 3, 0][:size]]
    for dtype, sizes in itertools.product(MOVED + SUMMED, cuts):
        parts = [values(sizes[r], dtype, r) for r in everyone]
        check("all_gather", torch.cat(parts), parts[rank], sizes)
        sends = [sizes[r:] + sizes[:r] if r else [0, *sizes[1:]] for r in everyone]
        outboxes = [values(sum(sends[r]), dtype, r) for r in everyone]
        inbox = torch.cat([outboxes[r].split(sends[r])[rank] for r in everyone])
        check("all_to_all", inbox, outboxes[rank], [sends[r][rank] for r in everyone], sends[rank])
        if dtype in SUMMED:
            wholes = [values(sum(sizes), dtype, r) for r in everyone]
            check("reduce_scatter", sum(wholes).split(sizes)[rank], wholes[rank], sizes)
            check("all_reduce", sum(wholes), wholes[rank], "sum")
    odd = torch.tensor([-0.0, torch.nan, -torch.inf, 1e-45])
    sizes = [3, 0, 1] if size == 3 else [3, 1]
    check("all_gather", odd, odd.split(sizes)[rank], sizes)
    large = [values(20_001, torch.float32, r) for r in everyone]
    check("all_reduce", sum(large), large[rank], "sum")
    rows = torch.tensor([[r + 1.0, torch.nan if r == 1 else 2.0] for r in everyone])
    for kind, reduce in {
        "max": torch.amax,
        "min": torch.amin,
        "product": torch.prod,
        "avg": torch.mean,
    }.items():
        check("all_reduce", reduce(rows, 0), rows[rank], kind)


@pytest.mark.parametrize("size", [2, 3])
def test_both_backends_on_uneven_empty_and_odd_buffers(ranks, size):
    ranks(size).run(collectives)


@pytest.mark.parametrize(
    ("sizes", "gathered", "reduced"),
    [
        ([8] * 1024, ("all_gather", 8192), ("reduce_scatter", 8192)),
        ([0] * 100 + [3] + [8] * 900 + [1] + [0] * 22, ("all_gather", 8192), ("reduce_scatter", 8192)),
        ([0] * 1000 + [3] + [8] * 23, ("all_reduce", 187), ("all_reduce", 187)),
        ([1, 0, 2, 0] * 256, ("all_reduce", 768), ("all_reduce", 768)),
        ([0] * 1023 + [50], ("broadcast", 50), ("all_reduce", 50)),
    ],
)
def test_nccl_gets_one_collective_of_at_most_twice_the_bytes(sizes, gathered, reduced):
    group = NativeGroup(SimpleNamespace(size=lambda: 1024, rank=lambda: 1023))
    whole, part = torch.zeros(sum(sizes)), torch.zeros(sizes[-1])
    with recorded(run=False) as calls:
        group.all_gather(whole, part, sizes, "a test")()
        group.reduce_scatter(part, whole, sizes, "a test")()
    assert calls == [(kind, 4 * numel) for kind, numel in (gathered, reduced)]
    kinds = "all_gather", "reduce_scatter"
    assert calls == [transfer_of(kind, Sizes.of(sizes), whole.dtype, nccl=True)[:2] for kind in kinds]
