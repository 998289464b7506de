"""Reading one rank's piece of a stored tensor, and no other byte of it."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from io import FileIO
from pathlib import Path

import torch
from torch import Tensor

from fshard.errors import CheckpointError
from fshard.layout import Coords, Layout, Shape, Spans
from fshard.weights.files import Stored

_BUFFER_BYTES = 1 << 22

Ranges = Iterable[tuple[int, int]]


def ranges_of(shape: Shape, layout: Layout, coords: Coords) -> Ranges:
    """The ranges of the flattened tensor that the rank at `coords` stores, in order."""
    ranges = box_ranges(shape, layout.spans(shape, coords))
    return (
        ranges if layout.slot is None else clip(ranges, *layout.slot.segment.piece(layout.slot.index, coords))
    )


def read(out: Tensor, stored: Stored, ranges: Ranges) -> None:
    """Fill the 1-D `out` with these ranges of elements, cast to its dtype, through one small buffer."""
    if not len(out):
        return
    itemsize = stored.dtype.itemsize
    buffer = memoryview(bytearray(min(_BUFFER_BYTES, len(out) * itemsize)))
    elements = torch.frombuffer(buffer, dtype=stored.dtype)
    extent_bytes = stored.nbytes // len(stored.extents)
    filled = done = 0
    with ExitStack() as stack:
        streams = {file: stack.enter_context(FileIO(file)) for file in {file for file, _ in stored.extents}}
        for start, stop in ranges:
            position, end = start * itemsize, stop * itemsize
            while position < end:
                extent, within = divmod(position, extent_bytes)
                file, offset = stored.extents[extent]
                count = min(end - position, extent_bytes - within, len(buffer) - filled)
                count = _read_at(streams[file], file, offset + within, buffer[filled : filled + count])
                position, filled = position + count, filled + count
                if filled == len(buffer):
                    out[done : done + len(elements)].copy_(elements)
                    filled, done = 0, done + len(elements)
    out[done:].copy_(elements[: filled // itemsize])


def _read_at(stream: FileIO, file: Path, offset: int, into: memoryview) -> int:
    stream.seek(offset)
    count = stream.readinto(into)
    if not count:
        raise CheckpointError(f"{file} became shorter while it was being read. Load it once it is complete.")
    return count


def box_ranges(shape: Shape, spans: Sequence[Spans]) -> Iterator[tuple[int, int]]:
    """The ranges of the flattened tensor that hold these indices of each dimension."""
    cut = [dim for dim, size in enumerate(shape) if spans[dim] != ((0, size),)]
    if not cut:
        yield 0, math.prod(shape)
        return
    last = cut[-1]
    strides = [math.prod(shape[dim + 1 :]) for dim in range(last + 1)]
    offsets = ([i * strides[dim] for span in spans[dim] for i in range(*span)] for dim in range(last))
    for base in map(sum, itertools.product(*offsets)):
        for start, stop in spans[last]:
            yield base + start * strides[last], base + stop * strides[last]


def clip(ranges: Ranges, first: int, last: int) -> Iterator[tuple[int, int]]:
    """Elements `first` to `last` of the ranges laid end to end."""
    seen = 0
    for start, stop in ranges:
        low, high = max(first - seen, 0), min(last - seen, stop - start)
        if low < high:
            yield start + low, start + high
        seen += stop - start
        if seen >= last:
            return
