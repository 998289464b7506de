"""Reads safetensors files: their headers, and one rank's piece of a tensor and no other byte of it.

A file is eight bytes of length, then a JSON header, then the tensors' raw bytes.
"""

import bisect
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.errors import CheckpointError
from fshard.hf.adapters import ADAPTER_FILES
from fshard.hf.weights import ENTRY_FILES
from fshard.ir import Coords, Layout, Shape, Spans
from fshard.runtime.tensors.checksums import memory_of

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
_PICKLES = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # how `torch.save` starts a file, and did before torch 1.6
_LFS_POINTER = b"version https://git-lfs"

Source = Path | Callable[[], Tensor]
"""A file, or what returns a contiguous CPU tensor."""


class Extent(NamedTuple):
    """A run of bytes."""

    source: Source
    offset: int
    nbytes: int


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read. Its row-major bytes are those of its extents, laid end to end."""

    shape: Shape
    dtype: torch.dtype
    extents: tuple[Extent, ...]

    @staticmethod
    def lazy(like: Tensor, compute: Callable[[], Tensor]) -> "StoredTensor":
        """Returns the tensor that `compute` makes each time that it is read."""
        return StoredTensor(tuple(like.shape), like.dtype, (Extent(compute, 0, like.nbytes),))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(extent.nbytes for extent in self.extents)]

    def extents_of(self, ranges: Ranges) -> Iterator[Extent]:
        """Yields where these ranges of elements are."""
        for start, stop in ranges:
            position, end = start * self.dtype.itemsize, stop * self.dtype.itemsize
            while position < end:
                index = bisect.bisect_right(self._starts, position) - 1
                source, offset, _ = self.extents[index]
                count = min(end, self._starts[index + 1]) - position
                yield Extent(source, offset + position - self._starts[index], count)
                position += count

    def whole(self) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        read(out.view(-1), self, [(0, self.numel)])
        return out


def list_tensors(
    path: Path, read_file: Callable[[Path], dict[str, StoredTensor]] | None = None
) -> dict[str, StoredTensor]:
    """Returns the tensors of a file, of an index of files, or of a Hugging Face folder.

    `read_file` lists one file. By default that must be a safetensors file.
    """
    read_file = read_file or read_header
    if path.is_dir():
        path = _entry_of(path)
    if not path.exists():
        raise CheckpointError(
            f"weights={str(path)!r} doesn't exist. Give a file or a folder that every rank can "
            "read. For a model on the Hugging Face hub, pass huggingface_hub.snapshot_download(name)."
        )
    if path.suffix != ".json":
        return read_file(path)
    try:
        text = path.read_bytes()
        _refuse_pointer(path, text)
        homes = {name: path.parent / file for name, file in json.loads(text)["weight_map"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{path} is not an index of files of weights: {error!r}.") from error
    headers = {file: read_file(file) for file in dict.fromkeys(homes.values())}
    return {name: headers[file][name] for name, file in homes.items() if name in headers[file]}


def find_entry(folder: Path) -> Path | None:
    """Returns the file from which a folder's weights are found, leaving aside an adapter's."""
    for pattern in ENTRY_FILES:
        found = sorted(
            file
            for file in folder.glob(pattern)
            if file.name not in ADAPTER_FILES and not file.name.startswith("._")  # macOS's metadata
        )
        if len(found) > 1:
            names = ", ".join(file.name for file in found)
            raise CheckpointError(f"{folder} holds {names}, and no one index of them. Name the file to load.")
        if found:
            return found[0]
    return None


def _entry_of(folder: Path) -> Path:
    if entry := find_entry(folder):
        return entry
    if any(folder.glob("*.distcp")):
        raise CheckpointError(f"{folder} holds a checkpoint, not safetensors. Read it with fshard.load.")
    raise CheckpointError(f"{folder} holds no safetensors file or pytorch_model.bin. Name the file to load.")


def is_pickle(file: Path) -> bool:
    """Returns whether `torch.save` wrote the file."""
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(4) in _PICKLES
    return False


def _refuse_pointer(file: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(
            f"{file} is a Git LFS pointer: it has no header and no weights. Run `git lfs pull` in its "
            "repository, or fetch the model with huggingface_hub.snapshot_download."
        )


def read_header(file: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of one safetensors file."""
    try:
        size = file.stat().st_size
        with file.open("rb") as stream:
            start = stream.read(len(_LFS_POINTER))
            _refuse_pointer(file, start)
            if start.startswith(_PICKLES):
                raise CheckpointError(f"{file} is not a safetensors file: torch.save wrote it.")
            length = int.from_bytes(start[:8], "little")
            if length > min(size - 8, _LONGEST_HEADER):
                raise ValueError("it has no header")
            stream.seek(8)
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
    extent = Extent(file, base + start, stop - start)
    stored = StoredTensor(tuple(entry["shape"]), DTYPES[entry["dtype"]], (extent,))
    if start < 0 or extent.nbytes != stored.numel * stored.dtype.itemsize:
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
    filled = done = 0
    opened: dict[Source, FileIO | Tensor] = {}
    with ExitStack() as stack:
        for source, start, nbytes in stored.extents_of(ranges):
            if source not in opened:
                opened[source] = stack.enter_context(FileIO(source)) if isinstance(source, Path) else source()
            position, end = start, start + nbytes
            while position < end:
                count = _read_at(opened[source], position, buffer[filled : filled + end - position])
                position, filled = position + count, filled + count
                if filled == len(buffer):
                    out[done : done + len(elements)].copy_(elements)
                    filled, done = 0, done + len(elements)
    out[done:].copy_(elements[: filled // itemsize])


def _read_at(source: FileIO | Tensor, offset: int, into: memoryview) -> int:
    if isinstance(source, Tensor):
        into[:] = memory_of(source)[offset : offset + len(into)]
        return len(into)
    source.seek(offset)
    count = source.readinto(into)
    if not count:
        raise CheckpointError(
            f"{source.name} became shorter while it was being read. Load it once it is complete."
        )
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
