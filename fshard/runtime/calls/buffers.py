"""Converts between a unit's flat buffers and users' tensors, and finds those that share memory."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.compat.tensors import below_autograd, like_dtensor, local_of, storage_id
from fshard.passes.schedule.bundles import Bundle
from fshard.runtime.tensors.buffers import VIEWED, as_buffer, part_of, rejoined
from fshard.runtime.tensors.flat_shard import FlatBuffer, FlatShard, TensorSpec, members_of
from fshard.runtime.tensors.values import (
    dtensor_template,
    is_flat_shard,
    local_held,
    public_shape,
    public_spec,
    spec_held,
    wrap_member,
)


class Edge:
    def __init__(
        self, bundle: Bundle, specs: Sequence[TensorSpec], labels: Sequence[bool] | None = None
    ) -> None:
        """`specs`, and the `requires_grad` flags of results, are indexed by the bundle's positions."""
        self.bundle, self.run, self.positions = bundle, bundle.run, bundle.positions
        self.specs = [specs[i] for i in bundle.positions]
        self._labels = [labels[i] for i in bundle.positions] if labels else []
        self._comm = comm = self.specs[0].comm
        flat = [is_flat_shard(spec) for spec in self.specs]
        self._flat, self._views = all(flat), not any(flat)
        if not self._flat:
            rank = self.run.segment.rank(comm.coords)
            self._offsets = [self.run.offset(index, rank) for index in self.run.indices]
        if self._views:
            self._shapes = [public_shape(spec) for spec in self.specs]
            self._strides = [torch.empty(shape, device="meta").stride() for shape in self._shapes]
            self._templates = [dtensor_template(spec) if public_spec(spec) else None for spec in self.specs]

    def find(self, members: Sequence[Any]) -> FlatBuffer | None:
        """The buffer in which `members`, which have the right forms, already lie side by side."""
        if not self._flat:
            return self._viewed([x if type(x) is Tensor else _local(x) for x in members])
        blocks = {member.buffer for member in members}
        if len(blocks) > 1:
            return None if None in blocks else rejoined(blocks, self.run, self._comm)
        buffer: FlatBuffer | None = blocks.pop()
        if buffer is None or buffer.run == self.run:
            return buffer
        data = part_of(buffer, self.run, self._comm)
        return None if data is None else FlatBuffer(data, self.run)

    def _viewed(self, pieces: Sequence[Tensor]) -> FlatBuffer | None:
        first = pieces[0]
        whole = VIEWED.get(first.untyped_storage())
        if whole is None or first.device != self._comm.device:
            return None
        if first.is_complex() and any(piece.is_conj() for piece in pieces):
            return None
        data = torch.empty(0, dtype=first.dtype, device=first.device).set_(first.untyped_storage())
        part = part_of(FlatBuffer(data, whole), self.run, self._comm)
        if part is None:
            return None
        start, itemsize = part.data_ptr(), part.itemsize
        for piece, offset in zip(pieces, self._offsets, strict=True):
            if (piece.data_ptr() != start + offset * itemsize or not piece.is_contiguous()) and piece.numel():
                return None
        return FlatBuffer(part, self.run)

    def members(self, data: Tensor) -> Sequence[Tensor]:
        """The results that a buffer holds."""
        if self._flat:
            return members_of(FlatBuffer(data, self.run), self.specs, self._labels)
        buffer = as_buffer(data, self.run, self.specs)
        if not self._views:
            return [
                wrap_member(buffer, spec, label) for spec, label in zip(self.specs, self._labels, strict=True)
            ]
        start, view = int(data.storage_offset()), data.as_strided
        with below_autograd():
            views = [
                view(shape, strides, start + offset)
                for shape, strides, offset in zip(self._shapes, self._strides, self._offsets, strict=True)
            ]
        return [
            like_dtensor(x, template, label) if template is not None else x.requires_grad_() if label else x
            for x, template, label in zip(views, self._templates, self._labels, strict=True)
        ]


def _local(x: Any) -> Tensor:
    return x.to_local() if isinstance(x, FlatShard) else local_of(x) if hasattr(x, "placements") else x


def _extent(x: Tensor) -> tuple[int, int]:
    """The addresses from its first element to just past its last."""
    start = x.data_ptr()
    if x.is_contiguous():
        return start, start + x.nbytes
    last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return start, start + x.itemsize * (last + 1)


class Claims:
    """Ranges of memory that a call reads, and those that it would overwrite."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int, int]] = []

    def add(self, local: Tensor, writer: int | None) -> None:
        start, stop = _extent(local)
        if start < stop:
            self._ranges.append((start, stop, -1 if writer is None else writer))

    def read(self, tensors: Iterable[Tensor]) -> None:
        for x in tensors:
            self.add(local_held(x), None)

    def overlaps(self) -> list[tuple[int, int]]:
        """Pairs of claims that overlap: at least one pair for each claim that overlaps any."""
        pairs, reach, owner = [], 0, -1
        for start, stop, writer in sorted(self._ranges):
            if start < reach:
                pairs.append((owner, writer))
            if stop > reach:
                reach, owner = stop, writer
        return pairs

    def contested(self) -> set[int]:
        """The writers whose memory something else claims too."""
        return {writer for pair in self.overlaps() for writer in pair if writer >= 0}


def shared_write(tensors: Sequence[Tensor], written: Sequence[int]) -> tuple[int, int] | None:
    """A written tensor and another that it overlaps. Sharded ones count if they are the same pieces."""
    claims, targets = Claims(), set(written)
    specs = [spec_held(x) for x in tensors]
    at_risk = {spec for i in written if (spec := specs[i])}
    seen: dict[Hashable, int] = {}
    pairs = []
    for i, (x, spec) in enumerate(zip(tensors, specs, strict=True)):
        key = _identity(x, spec) if spec and spec in at_risk else id(x)
        if seen.setdefault(key, i) != i:
            pairs.append((seen[key], i))
        elif spec is None:
            claims.add(local_held(x), i)
    both_ways = [pair for a, b in (*pairs, *claims.overlaps()) for pair in ((a, b), (b, a))]
    return next((pair for pair in both_ways if pair[0] in targets), None)


def _identity(x: Tensor, spec: TensorSpec) -> Hashable:
    """Equal for aliases, on every rank or on none. Only a slot tells empty pieces of one buffer apart."""
    last = tuple(size - 1 for size in spec.comm.shape.sizes)
    if spec.layout.slot is None and 0 in spec.layout.local_shape(spec.shape, last):
        return id(x)
    local = local_held(x)
    return storage_id(local), local.storage_offset(), spec
