"""Finds, makes and splits the flat buffers in which a unit's leaves lie side by side.

A step takes and returns one buffer for each run of leaves. `BufferFinder` and `BufferSplitter` work on every
leaf of every call, so their loops are kept bare.
"""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fshard.compat.dtensors import like_dtensor
from fshard.compat.tensors import below_autograd, storage_id
from fshard.ir import Layout, Run
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.tensors.donated import note_views
from fshard.runtime.tensors.flat_shard import VIEWED, FlatBuffer, FlatShard, TensorSpec, member_of, members_of
from fshard.runtime.tensors.values import (
    congruent,
    dtensor_template,
    is_flat_shard,
    local_in,
    piece_of,
    public_shape,
    public_spec,
    spec_held,
    wrap_member,
)


def as_buffer(data: Tensor, run: Run, specs: Sequence[TensorSpec]) -> FlatBuffer:
    """Returns `data` as a buffer, and notes its run if users are going to hold plain views of it."""
    if not all(map(is_flat_shard, specs)) and data.nbytes == data.untyped_storage().nbytes():
        VIEWED[data.untyped_storage()] = run
    return FlatBuffer(data, run)


def zeroed_buffer(run: Run, specs: Sequence[TensorSpec]) -> FlatBuffer:
    """Returns a new buffer of zeros for a run whose members have these specs."""
    comm = specs[0].comm
    size = run.size(run.segment.rank(comm.coords))
    return as_buffer(torch.zeros(size, dtype=specs[0].dtype, device=comm.device), run, specs)


def packed_buffer(tensors: Sequence[Tensor], specs: Sequence[TensorSpec], run: Run) -> FlatBuffer:
    """Returns a new buffer with a copy of this rank's range of each tensor."""
    buffer = zeroed_buffer(run, specs)
    for x, spec in zip(tensors, specs, strict=True):
        member_of(buffer, spec).copy_(local_in(x, spec))
    return buffer


class BufferFinder:
    """Finds the buffer in which the members of a run, given with these specs, already lie side by side."""

    def __init__(self, run: Run, specs: Sequence[TensorSpec]) -> None:
        self.run, self.specs, self._comm = run, specs, specs[0].comm
        self.all_shards = all(map(is_flat_shard, specs))
        self._offsets = [] if self.all_shards else _offsets(run, self._comm)

    def find(self, members: Sequence[Any]) -> FlatBuffer | None:
        """Returns the buffer, or None if the members have to be packed into a new one."""
        if not self.all_shards:
            return self._find_views(pieces_of(members))
        buffers = {member.buffer for member in members}
        if len(buffers) > 1:
            return None if None in buffers else _rejoined(buffers, self.run, self._comm)
        buffer: FlatBuffer | None = buffers.pop()
        if buffer is None or buffer.run == self.run:
            return buffer
        data = _part_of(buffer, self.run, self._comm)
        return None if data is None else FlatBuffer(data, self.run)

    def _find_views(self, pieces: Sequence[Tensor]) -> FlatBuffer | None:
        first = pieces[0]
        whole = VIEWED.get(first.untyped_storage())
        if whole is None or first.device != self._comm.device:
            return None
        if first.is_complex() and any(piece.is_conj() for piece in pieces):
            return None
        data = torch.empty(0, dtype=first.dtype, device=first.device).set_(first.untyped_storage())
        part = _part_of(FlatBuffer(data, whole), self.run, self._comm)
        if part is None:
            return None
        start, itemsize = part.data_ptr(), part.itemsize
        for piece, offset in zip(pieces, self._offsets, strict=True):
            if (piece.data_ptr() != start + offset * itemsize or not piece.is_contiguous()) and piece.numel():
                return None
        return FlatBuffer(part if part is data else part.detach(), self.run)  # one tensor on the storage


def _part_of(buffer: FlatBuffer, run: Run, comm: Communicator) -> Tensor | None:
    """Returns the range of `buffer` that holds `run`, if it holds all of it."""
    if buffer.run == run:
        return buffer.data
    if (
        not congruent(buffer.run.segment, run.segment)
        or not buffer.run.start <= run.start <= run.stop <= buffer.run.stop
    ):
        return None
    rank = run.segment.rank(comm.coords)
    return buffer.data.narrow(0, buffer.run.offset(run.start, rank), run.size(rank))


def _rejoined(buffers: Collection[FlatBuffer], run: Run, comm: Communicator) -> FlatBuffer | None:
    """Returns the buffer of `run`, whose members lie in `buffers`, if those are ranges of one storage."""
    if not all(congruent(buffer.run.segment, run.segment) for buffer in buffers):
        return None
    rank, data = run.segment.rank(comm.coords), next(iter(buffers)).data
    origins = {
        (
            storage_id(buffer.data),
            int(buffer.data.storage_offset()) - run.segment.offset(buffer.run.start, rank),
        )
        for buffer in buffers
    }
    if len(origins) > 1:
        return None
    start = origins.pop()[1] + run.segment.offset(run.start, rank)
    return FlatBuffer(data.as_strided((run.size(rank),), (1,), start), run)


def pieces_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x if type(x) is Tensor else piece_of(x) for x in tensors]


def _offsets(run: Run, comm: Communicator) -> list[int]:
    rank = run.segment.rank(comm.coords)
    return [run.offset(index, rank) for index in run.indices]


class BufferSplitter:
    """Splits buffers that hold a run into the tensors that users get, which share their memory."""

    def __init__(self, run: Run, specs: Sequence[TensorSpec], requires_grad: Sequence[bool]) -> None:
        self._run, self._specs, self._requires_grad = run, specs, requires_grad
        shards = [is_flat_shard(spec) for spec in specs]
        self._all_shards, self._no_shards = all(shards), not any(shards)
        if self._no_shards:
            self._offsets = _offsets(run, specs[0].comm)
            self._shapes = [public_shape(spec) for spec in specs]
            self._strides = [torch.empty(shape, device="meta").stride() for shape in self._shapes]
            self._templates = [dtensor_template(spec) if public_spec(spec) else None for spec in specs]

    def split(self, data: Tensor) -> Sequence[Tensor]:
        """Returns what `wrap_member` would for each member, by a quicker way if all are of one kind."""
        if self._all_shards:
            return members_of(FlatBuffer(data, self._run), self._specs, self._requires_grad)
        buffer = as_buffer(data, self._run, self._specs)
        if not self._no_shards:
            return [wrap_member(buffer, *each) for each in zip(self._specs, self._requires_grad, strict=True)]
        start, view = int(data.storage_offset()), data.as_strided
        with below_autograd():
            views = [
                view(shape, strides, start + offset)
                for shape, strides, offset in zip(self._shapes, self._strides, self._offsets, strict=True)
            ]
        note_views(data, views)
        return [
            like_dtensor(x, template, flag) if template is not None else x.requires_grad_() if flag else x
            for x, template, flag in zip(views, self._templates, self._requires_grad, strict=True)
        ]


def layout_held(x: Tensor) -> Layout | None:
    """Returns how `x` is laid out, with the slot that it has if it is still a view of one of our buffers."""
    spec = spec_held(x)
    if isinstance(x, FlatShard) or x.is_meta or (run := VIEWED.get(piece_of(x).untyped_storage())) is None:
        return None if spec is None else spec.layout
    start, members = piece_of(x).storage_offset(), run.segment.members
    first = bisect.bisect_left(run.indices, start, key=lambda index: run.offset(index, 0))
    at_start = itertools.takewhile(lambda index: run.offset(index, 0) == start, run.indices[first:])
    index = next((index for index in at_start if members[index].shape == x.shape), None)
    return (None if spec is None else spec.layout) if index is None else Layout.stored(run.segment, index)


def empty_like_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns tensors laid out as these, down to the buffers that a step takes without copying.

    Their values are unset. No two of them overlap, even where those given do.
    """
    shards = iter(_empty_shards([x for x in tensors if isinstance(x, FlatShard)]))
    views = _EmptyViews()
    made = [
        next(shards) if isinstance(x, FlatShard) else _wrapped_like(views.like(piece_of(x)), x)
        for x in tensors
    ]
    by_storage: defaultdict[int, list[Tensor]] = defaultdict(list)
    for piece in pieces_of([x for x in made if not isinstance(x, FlatShard)]):
        by_storage[storage_id(piece)].append(piece)
    for pieces in by_storage.values():
        note_views(pieces[0], pieces)
    return made


def _empty_shards(shards: Sequence[FlatShard]) -> list[FlatShard]:
    """Returns shards that share buffers as these do. A slot that comes again starts another buffer."""
    seen: Counter[Hashable] = Counter()
    groups: defaultdict[Hashable, dict[int, int]] = defaultdict(dict)
    for position, x in enumerate(shards):
        slot = x.spec.layout.slot
        assert slot is not None
        key = (x.buffer, slot.segment, x.dtype, x.spec.comm)
        seen[key, slot.index] += 1
        groups[key, seen[key, slot.index]][slot.index] = position
    made: dict[int, FlatShard] = {}
    for members in groups.values():
        specs = [shards[position].spec for position in members.values()]
        buffer = _empty_buffer(dict(zip(members, specs, strict=True)))
        for position, spec in zip(members.values(), specs, strict=True):
            made[position] = FlatShard.within(buffer, spec, shards[position].requires_grad)
    return [made[position] for position in range(len(shards))]


def _empty_buffer(members: Mapping[int, TensorSpec]) -> FlatBuffer:
    """Returns a buffer for these slots. Steps compute on the padding too, so that is zeroed."""
    first = members[min(members)]
    assert first.layout.slot is not None
    comm, run = first.comm, Run(first.layout.slot.segment, min(members), max(members) + 1)
    size = run.size(run.segment.rank(comm.coords))
    buffer, end = FlatBuffer(torch.empty(size, dtype=first.dtype, device=comm.device), run), 0
    for index in sorted(members):
        member = member_of(buffer, members[index])
        buffer.data[end : member.storage_offset()].zero_()
        end = int(member.storage_offset()) + len(member)
    buffer.data[end:].zero_()
    return buffer


class _EmptyViews:
    """Makes plain views of new buffers, for the leaves that are such views under `no_shard` and "rows"."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, tuple[Tensor, list[tuple[int, int]]]] = {}  # with the ranges taken

    def like(self, local: Tensor) -> Tensor:
        storage = local.untyped_storage()
        run = None if local.is_meta else VIEWED.get(storage)
        if run is None or not local.is_contiguous():
            return torch.empty_like(local, device="cpu" if local.is_meta else local.device)
        start, key = int(local.storage_offset()), (storage_id(local), local.dtype)
        stop = start + local.numel()
        if key not in self._buffers or _overlaps(self._buffers[key][1], start, stop):
            self._buffers[key] = local.new_zeros(storage.nbytes() // local.itemsize), []
            VIEWED[self._buffers[key][0].untyped_storage()] = run
        buffer, taken = self._buffers[key]
        bisect.insort(taken, (start, stop))
        return buffer[start:stop].view(local.shape).detach()


def _overlaps(taken: Sequence[tuple[int, int]], start: int, stop: int) -> bool:
    """Returns whether a range meets any of these, which are sorted and apart."""
    before = bisect.bisect_left(taken, (stop,))
    return before > 0 and start < taken[before - 1][1]


def _wrapped_like(local: Tensor, like: Tensor) -> Tensor:
    if isinstance(like, DTensor):
        return like_dtensor(local, like, like.requires_grad)
    if isinstance(like, torch.nn.Parameter):
        return torch.nn.Parameter(local, like.requires_grad)
    return local.detach().requires_grad_(like.requires_grad)
