"""Reads safetensors files: their headers, and one rank's piece of a tensor and no other byte of it.

A file is eight bytes of length, then a JSON header, then the tensors' raw bytes.
"""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from fshard.errors import CheckpointError
from fshard.hf.weights import ENTRY_FILES
from fshard.ir import Coords, Layout, Shape, Spans

Ranges = Iterable[tuple[int, int]]


DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_LONGEST_HEADER = 100_000_000
_BUFFER_BYTES = 1 << 22
_ZIP = b"PK\x03\x04"


@dataclass(frozen=True)
class StoredTensor:
    """A tensor on disk. Its bytes are those at each `(file, offset)` in turn, an equal number from each."""

    shape: Shape
    dtype: torch.dtype
    extents: tuple[tuple[Path, int], ...]

    @classmethod
    def joined(cls, parts: Sequence[Self], shape: Shape) -> Self:
        """Returns the tensor whose bytes are those of these equal parts, laid end to end."""
        return cls(shape, parts[0].dtype, tuple(extent for part in parts for extent in part.extents))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of a safetensors file, of an index of such files, or of a Hugging Face folder."""
    if path.is_dir():
        path = _entry_of(path)
    if not path.exists():
        raise CheckpointError(
            f"weights={str(path)!r} doesn't exist. Give a safetensors file or a folder that every rank can "
            "read. For a model on the Hugging Face hub, pass huggingface_hub.snapshot_download(name)."
        )
    if path.suffix != ".json":
        return _header(path)
    try:
        homes = {
            name: path.parent / file for name, file in json.loads(path.read_bytes())["weight_map"].items()
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{path} is not an index of safetensors files: {error!r}.") from error
    headers = {file: _header(file) for file in dict.fromkeys(homes.values())}
    return {name: headers[file][name] for name, file in homes.items() if name in headers[file]}


def _entry_of(folder: Path) -> Path:
    for pattern in ENTRY_FILES:
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            names = ", ".join(file.name for file in found)
            raise CheckpointError(f"{folder} holds {names}, and no one index of them. Name the file to load.")
        if found:
            return found[0]
    if any(folder.glob("*.distcp")):
        raise CheckpointError(f"{folder} holds a checkpoint, not safetensors. Read it with fshard.load.")
    raise CheckpointError(f"{folder} holds no safetensors file. Convert the weights to that format first.")


def _header(file: Path) -> dict[str, StoredTensor]:
    try:
        size = file.stat().st_size
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            if length.to_bytes(8, "little").startswith(_ZIP):
                raise CheckpointError(
                    f"{file} was written by torch.save. Convert it to safetensors, or load it into the model."
                )
            if length > min(size - 8, _LONGEST_HEADER):
                raise ValueError("it has no header")
            entries = json.loads(stream.read(length))
        entries.pop("__metadata__", None)
        return {name: _stored(name, entry, file, 8 + length, size) for name, entry in entries.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{file} can't be read as a safetensors file: {error}. Copy or download it again."
        ) from error


def _stored(name: str, entry: dict[str, Any], file: Path, base: int, size: int) -> StoredTensor:
    if entry["dtype"] not in DTYPES:
        raise CheckpointError(f"{name} in {file} has the dtype {entry['dtype']}, which fshard can't load.")
    start, stop = entry["data_offsets"]
    stored = StoredTensor(tuple(entry["shape"]), DTYPES[entry["dtype"]], ((file, base + start),))
    if start < 0 or stop - start != stored.nbytes:
        raise ValueError(f"the bytes of {name} don't fit its shape")
    if base + stop > size:
        raise ValueError(f"it ends before {name} does")
    return stored


def read(out: Tensor, stored: StoredTensor, ranges: Ranges) -> None:
    """Fills the 1-D `out` with these ranges of elements, cast to its dtype, through one small buffer."""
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


def ranges_of(shape: Shape, layout: Layout, coords: Coords) -> Ranges:
    """Returns the ranges of the flattened tensor that the rank at `coords` stores, in order."""
    ranges = box_ranges(shape, layout.spans(shape, coords))
    return (
        ranges if layout.slot is None else clip(ranges, *layout.slot.segment.piece(layout.slot.index, coords))
    )


def box_ranges(shape: Shape, spans: Sequence[Spans]) -> Iterator[tuple[int, int]]:
    """Yields the ranges of the flattened tensor that hold these indices of each dimension."""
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
    """Yields elements `first` to `last` of the ranges laid end to end, as ranges."""
    seen = 0
    for start, stop in ranges:
        low, high = max(first - seen, 0), min(last - seen, stop - start)
        if low < high:
            yield start + low, start + high
        seen += stop - start
        if seen >= last:
            return
