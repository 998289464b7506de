"""`from_local(..., pad=, multiple=)`."""

import math
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fshard
from fshard import ArgumentError, MeshError, RankMismatchError
from fshard.runtime.ranks.control import ControlPlane
from fshard.runtime.tensors.padding import Padding, longest_lengths
from support import mesh, on_ranks
from tests.runtime.ranks.test_scaling import exchanges_in, on_threads


@dataclass
class Targets:
    labels: torch.Tensor
    mask: torch.Tensor | None


def joined(parts, fill, multiple=1):
    length = math.ceil(max(x.shape[1] for x in parts) / multiple) * multiple
    return torch.cat([F.pad(x, (0, 0) * (x.ndim - 2) + (0, length - x.shape[1]), value=fill) for x in parts])


def pad_each_leaf_to_its_own_longest():
    size, rank = dist.get_world_size(), dist.get_rank()
    for rows, sources, targets, multiple in [
        ((2, 2, 2, 2), (3, 5, 4, 1), (3, 5, 4, 1), 1),
        ((2, 2, 2, 2), (3, 5, 4, 9), (7, 2, 4, 1), 4),
        ((2, 2, 2, 2), (6, 5, 4, 4), (6, 2, 4, 4), 1),  # only one rank has two lengths
        ((1, 4, 0, 2), (2, 8, 0, 3), (1, 1, 0, 1), 8),
        ((1, 4, 0, 2), (9, 1, 5, 3), (0, 0, 0, 0), 2),
        ((0, 0, 0, 0), (1, 2, 3, 4), (4, 3, 2, 1), 1),
    ]:
        frames = [torch.randn(rows[r], 3, sources[r]).mT for r in range(size)]
        masks = [torch.ones(rows[r], sources[r], dtype=torch.bool) for r in range(size)]
        labels = [torch.randint(9, (rows[r], targets[r])) for r in range(size)]
        weights = [torch.randn(rows[r], 2) for r in range(size)]
        own = {
            "source": [{"frames": frames[rank].clone().requires_grad_(), "mask": masks[rank]}],
            "target": Targets(labels[rank], None),
            "weights": weights[rank],
        }
        pad = {"frames": -math.inf, "mask": False, "labels": -100}
        batch = fshard.from_local(own, mesh(dp=size), pad=pad, multiple=multiple)
        (source,), target = batch["source"], batch["target"]
        assert source["frames"].requires_grad and source["frames"].is_leaf and target.mask is None
        torch.testing.assert_close(
            fshard.gather([source["frames"], source["mask"], target.labels, batch["weights"]]),
            [
                joined(frames, -math.inf, multiple),
                joined(masks, False, multiple),
                joined(labels, -100, multiple),
                torch.cat(weights),
            ],
        )


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_each_leaf_is_padded_to_its_own_longest(ranks, size):
    ranks(size).run(pad_each_leaf_to_its_own_longest)


@on_ranks(4)
def test_replicas_are_padded_alike_and_must_match():
    rank, grid = dist.get_rank(), mesh(dp=2, tp=2)
    parts = [torch.randn(1, 2), torch.randn(2, 5)]
    (x,) = fshard.from_local((parts[rank // 2],), grid, "dp", pad={0: 0.5})
    assert torch.equal(x.full_tensor(), joined(parts, 0.5))
    with pytest.raises(RankMismatchError, match="x differs between ranks 2 and 3"):
        fshard.from_local({"x": torch.ones(1, 2 + (rank == 3))}, grid, "dp", pad={"x": 0})


def step_on_a_batch_encoding():
    from transformers import BatchEncoding

    parts, table = [torch.randint(1, 9, (2, 3 + r)) for r in range(3)], torch.randn(9, 4)
    own = BatchEncoding({"input_ids": parts[dist.get_rank()]})
    batch = fshard.from_local(own, mesh(dp=3), pad={"input_ids": 0})
    assert type(batch) is BatchEncoding and own.input_ids is parts[dist.get_rank()]
    step = fshard.shard(lambda p, batch: p[batch["input_ids"]].mean(), mesh(dp=3), lambda node: None)
    torch.testing.assert_close(fshard.gather(step(table, batch)), table[joined(parts, 0)].mean())


def test_a_padded_batch_encoding_feeds_a_step(ranks):
    pytest.importorskip("transformers")
    ranks(3).run(step_on_a_batch_encoding)


@pytest.mark.parametrize(
    ("dtype", "held", "refused"),
    [
        (torch.bool, [True, 0, 1.0], [2, -100, 0.5]),
        (torch.uint8, [255, False, np.int64(3)], [-100, 256]),
        (torch.int64, [2**63 - 1, -100.0, torch.tensor(4)], [2**63, 0.5, math.inf, math.nan]),
        (torch.float16, [0.1, -math.inf, math.nan, True], [-1e9, 10**400]),
        (torch.float8_e4m3fn, [2], [math.inf, 1000]),
        (torch.complex64, [1.5, math.inf], [1e300]),
    ],
)
def test_a_fill_must_fit_the_dtype(dtype, held, refused):
    grid, batch = fshard.make_mesh("cpu", dp=1), {"x": torch.zeros(1, 1, dtype=dtype)}
    for fill in held:
        x = fshard.to_local(fshard.from_local(batch, grid, pad={"x": fill}, multiple=2))["x"]
        assert x.dtype == dtype and str(x[0, 1].item()) == str(torch.as_tensor(fill, dtype=dtype).item())
    for fill in refused:
        with pytest.raises(ArgumentError, match=r"for x, which is .* can't hold"):
            fshard.from_local(batch, grid, pad={"x": fill})


@on_ranks(3)
def test_bad_input_raises_on_every_rank():
    rank, grid = dist.get_rank(), mesh(dp=3)
    batch, good = {"x": torch.ones(2, 1 + rank), "y": torch.ones(2)}, {"pad": {"x": 0}}
    for options, message in [
        ({"pad": {"x": 0, "z": 0}}, "names 'z'.*The batch has 'x', 'y'"),
        ({"pad": {"x": 0, "y": 0}}, r"y, which is f32\[2\] and so has no dim 1"),
        ({"pad": {"x": None}}, "a number for x, but it gives None"),
        ({"pad": 0}, "pad must map"),
        ({"multiple": 8}, "multiple=8 applies to the leaves that pad names"),
        (good | {"multiple": 0}, "multiple must be a positive integer"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            fshard.from_local(batch, grid, **options)
        with pytest.raises(ArgumentError if rank == 1 else RankMismatchError):
            fshard.from_local(batch, grid, **(options if rank == 1 else good))
    for other in ({}, {"pad": {"x": 1}}, good | {"multiple": 2}):
        with pytest.raises(RankMismatchError, match=r"rank 0 has x.*pad=0.0 and multiple=1, but rank 2"):
            fshard.from_local(batch, grid, **(other if rank == 2 else good))
    with pytest.raises(RankMismatchError, match=r"b\.z is f32\[2, 1\] on rank 0.*pad=\{'z': fill\}"):
        fshard.from_local(batch | {"b": {"z": batch["x"]}}, grid, **good)
    with pytest.raises(RankMismatchError, match="pad= lengthens only that"):
        fshard.from_local({"x": torch.ones(2, 1, 1 + rank)}, grid, **good)
    sharded = fshard.from_local(batch, grid, **good)
    with pytest.raises(MeshError, match="x is already sharded on rank 1"):
        fshard.from_local(sharded if rank == 1 else batch, grid, **good)


@on_ranks(3)
def test_a_rank_that_has_no_memory_to_pad_stops_all():
    failing = mock.Mock(side_effect=MemoryError("full")) if dist.get_rank() == 1 else Padding.apply
    with mock.patch.object(Padding, "apply", failing), pytest.raises(Exception, match="full"):
        fshard.from_local({"x": torch.ones(1, 1)}, mesh(dp=3), pad={"x": 0}, multiple=2)
    fshard.from_local(torch.ones(1), mesh(dp=3))


@on_ranks(4)
def test_new_lengths_never_pass_the_ranks_shapes_around():
    rank = dist.get_rank()
    for grid, place, rows in [(mesh(dp=4), rank, 2 - (rank == 3)), (mesh(dp=2, tp=2), rank // 2, 3)]:

        def call(first, second, grid=grid, rows=rows):
            batch = {"x": torch.ones(rows, first), "y": torch.ones(rows, second)}
            return exchanges_in(lambda: fshard.from_local(batch, grid, "dp", pad={"x": 0, "y": 0}))

        call(1, 1)
        with mock.patch.object(ControlPlane, "share", side_effect=AssertionError("shared")):
            for length in range(2 + place, 5 + place):
                assert call(length, length) == 2 and call(length, 9 - place) == 4


def test_the_messages_that_find_the_longest_stay_small():
    found, sent = on_threads(75, lambda host: longest_lengths([host.index, 80 - host.index], host, "", ()))
    assert found == [[74, 80]] * 75
    assert max(nbytes for messages in sent for _, nbytes in messages) == 72
