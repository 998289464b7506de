"""Describes what a checkpoint holds: a tree's named leaves, and the boxes of each that a rank stores."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fshard.errors import CheckpointError
from fshard.ir import Shape, spell
from fshard.ir.cut import Spans
from fshard.runtime.tensors.donated import DonatedTensor
from fshard.runtime.tensors.flat_shard import FlatShard, TensorSpec
from fshard.runtime.tensors.values import local_held, spec_held
from fshard.trees import Path, Structure, flatten_parts, holds_tensor, one_level


@dataclass(frozen=True)
class Box:
    """A rectangular part of a tensor."""

    offsets: Shape
    sizes: Shape

    @staticmethod
    def whole(shape: Shape) -> "Box":
        return Box((0,) * len(shape), shape)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def overlap(self, other: "Box") -> "Box | None":
        """Returns the elements in both, if there are any.

        >>> Box((0, 0), (4, 4)).overlap(Box((2, 3), (4, 4)))
        Box(offsets=(2, 3), sizes=(2, 1))
        """
        offsets, sizes = [], []
        for a, m, b, n in zip(self.offsets, self.sizes, other.offsets, other.sizes, strict=True):
            start, stop = max(a, b), min(a + m, b + n)
            if start >= stop:
                return None
            offsets.append(start)
            sizes.append(stop - start)
        return Box(tuple(offsets), tuple(sizes))

    def select(self, data: Tensor, part: "Box") -> Tensor:
        """Returns the view of `part` in `data`, which holds this box."""
        for dim, (origin, start, size) in enumerate(zip(self.offsets, part.offsets, part.sizes, strict=True)):
            data = data.narrow(dim, start - origin, size)
        return data


@dataclass(frozen=True)
class Record:
    """One `torch.save` archive within a data file: a box of a tensor, or a Python value."""

    file: str
    offset: int
    length: int
    box: Box | None = None
    crc: int | None = None  # None if `dcp.save` wrote it
    elements: int | None = None  # where the box's row-major elements start in the archive, if known


@dataclass(frozen=True)
class Item:
    """One leaf of the saved tree. A Python value has no dtype, and one record."""

    path: tuple[str, ...]
    dtype: torch.dtype | None
    shape: Shape
    records: tuple[Record, ...] = ()


Index = Mapping[str, Item]
"""Every leaf, by name."""


def files_of(index: Index) -> dict[str, int]:
    """Returns the data files, and how long each must be."""
    sizes: dict[str, int] = {}
    for item in index.values():
        for record in item.records:
            sizes[record.file] = max(sizes.get(record.file, 0), record.offset + record.length)
    return sizes


def boxes_held(x: Tensor) -> list[tuple[Box, Tensor]]:
    """Returns the boxes that this rank holds, each with a view of its memory. None is empty."""
    spec, local = spec_held(x), local_held(x)
    if not local.numel():
        return []
    if spec is None:
        return [(Box.whole(tuple(x.shape)), local)]
    layout, coords = spec.layout, spec.comm.coords
    piece = layout.piece_shape(spec.shape, coords)
    if layout.slot is None:
        parts = [(Box.whole(piece), local)]
    else:
        boxes = list(range_boxes(piece, *layout.slot.segment.piece(layout.slot.index, coords)))
        ranges = local.split_with_sizes([box.numel for box in boxes])
        parts = [(box, data.view(box.sizes)) for box, data in zip(boxes, ranges, strict=True)]
    spans = layout.spans(spec.shape, coords)
    return [(found, part.select(data, own)) for part, data in parts for own, found in _spread(part, spans)]


def range_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yields the elements from `start` to `stop` of a row-major tensor, as boxes in that order.

    >>> [(box.offsets, box.sizes) for box in range_boxes((4, 4), 2, 13)]
    [((0, 2), (1, 2)), ((1, 0), (2, 4)), ((3, 0), (1, 1))]
    """
    if not shape:
        yield from [Box((), ())] * (stop - start)
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        if rows := 0 if column else (stop - start) // width:
            yield Box((row, *(0 for _ in shape[1:])), (rows, *shape[1:]))
            start += rows * width
        else:
            count = min(stop - start, width - column)
            for inner in range_boxes(shape[1:], column, column + count):
                yield Box((row, *inner.offsets), (1, *inner.sizes))
            start += count


def _spread(part: Box, spans: tuple[Spans, ...]) -> Iterator[tuple[Box, Box]]:
    """Cuts a box of the local piece wherever the piece skips. Yields each cut in local and global indices."""
    for cuts in itertools.product(*map(_cuts, part.offsets, part.sizes, spans)):
        own, found, sizes = (tuple(cut[field] for cut in cuts) for field in range(3))
        yield Box(own, sizes), Box(found, sizes)


def _cuts(offset: int, size: int, spans: Spans) -> Iterator[tuple[int, int, int]]:
    position = 0
    for start, stop in spans:
        first, last = max(offset, position), min(offset + size, position + stop - start)
        if first < last:
            yield first, start + first - position, last - first
        position += stop - start


@dataclass(frozen=True)
class NamedLeaf:
    """One leaf of a tree that is being saved or loaded."""

    path: Path
    value: Any
    spec: TensorSpec | None  # None for a plain tensor, or a Python value

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def item(self) -> Item:
        """Its entry in an index, with no records yet."""
        if isinstance(self.value, Tensor):
            return Item(self.path, self.value.dtype, tuple(self.value.shape))
        return Item(self.path, None, ())

    def __str__(self) -> str:
        return f"{self.name}: {self.spec or describe(self.item)}"


def describe(item: Item) -> str:
    """Spells an item's dtype and shape, for errors."""
    return "a Python value" if item.dtype is None else spell(item.shape, item.dtype)


def named_leaves(tree: object) -> tuple[list[NamedLeaf], Structure]:
    """Flattens a tree into leaves, with the names that `torch.distributed.checkpoint` would give them."""
    values, structure = flatten_parts(tree, _is_plain_sequence)
    leaves: dict[str, NamedLeaf] = {}
    for path, value in zip(structure.paths(), values, strict=True):
        name = ".".join(path)
        if name in leaves:
            raise CheckpointError(f"Two leaves of the tree are both named {name}. Rename one of their keys.")
        if not isinstance(value, Tensor) and holds_tensor(value):
            raise CheckpointError(
                f"{name or 'The tree'} is a {type(value).__name__} that holds tensors. "
                "Use its state_dict(), or a dict."
            )
        leaves[name] = NamedLeaf(
            path, value, _checked_spec(name, value) if isinstance(value, Tensor) else None
        )
    return list(leaves.values()), structure


def _is_plain_sequence(node: Any) -> bool:
    """Returns whether it is a list or tuple of Python values: one leaf, whose length may change."""
    return type(node) in (list, tuple) and all(
        type(child) in (int, float, str)
        or _is_plain_sequence(child)
        or not (isinstance(child, Tensor) or one_level(child))
        for child in node
    )


def _checked_spec(name: str, x: Tensor) -> TensorSpec | None:
    if not isinstance(x, FlatShard | DTensor | DonatedTensor) and type(x) not in (Tensor, torch.nn.Parameter):
        raise CheckpointError(f"{name} is a {type(x).__name__}. Convert it to a plain tensor.")
    if x.layout != torch.strided or x.is_quantized or x.is_nested:
        raise CheckpointError(f"{name} is sparse, quantized or nested. Convert it to a dense tensor.")
    spec = spec_held(x)
    if spec is not None and spec.layout.pending_axes:
        raise CheckpointError(f"{name} is {spec}, with a reduction pending. Redistribute it first.")
    return spec
