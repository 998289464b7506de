"""Writes and reads the records of a data file, with their checksums."""

import ctypes
import io
import mmap
import os
import pickle
import re
import sys
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch
from torch import Tensor

from fshard.compat.distributed import elements_offset
from fshard.io.checkpoint.index import Box, Record
from fshard.runtime.tensors.checksums import crc32, memory_of, on_host

_MADV_POPULATE_WRITE = 23
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


Payload = tuple[Box, Tensor] | bytes
"""A box with its elements, or a Python value from `pack`."""

_ALSO_DATA = (bytes, frozenset, range)  # `weights_only` alone refuses these, and so b""
_CHUNK_BYTES = 1 << 18  # small enough to be still in cache when it is summed


class DamageError(Exception):
    """A record is not as it was written. The caller knows its file and name."""


def pack(value: object) -> bytes:
    """Returns a Python value as a `torch.save` archive."""
    archive = io.BytesIO()
    torch.save(value, archive)
    return archive.getvalue()


def unpack(archive: BinaryIO | io.RawIOBase, aliases: Sequence[tuple[Any, str]] = ()) -> Any:
    """Returns what `torch.save` wrote, provided that building it runs no code that the user hasn't allowed.

    A pickle names a class by its module, which for fshard's own may have changed since the save. So one
    that the user has allowed is also allowed under its old name, as one of the `aliases`.
    """
    allowed = torch.serialization.get_safe_globals()
    extra: list[Any] = [kind for kind in (*_ALSO_DATA, *aliases) if kind not in allowed]
    try:
        with torch.serialization.safe_globals(extra):
            return torch.load(cast(BinaryIO, archive), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        name = found[1] if (found := re.search(r"GLOBAL (\S+)", str(error))) else "code"
        moved = next((kind for kind in allowed if _may_have_moved_from(name, kind)), None)
        if moved is None or (moved, name) in aliases:
            raise DamageError(f"it needs {name} to be run, which load never does") from error
    archive.seek(0)
    return unpack(archive, [*aliases, (moved, name)])


def _may_have_moved_from(name: str, kind: object) -> bool:
    ours = name.startswith("fshard.") and getattr(kind, "__module__", "").startswith("fshard.")
    return ours and name.rpartition(".")[2] == getattr(kind, "__qualname__", None)


def write_file(file: Path, payloads: Iterable[Payload]) -> list[Record]:
    """Writes a new file, and syncs it to disk."""
    with file.open("xb+") as stream:
        records = [_write(stream, file.name, payload) for payload in payloads]
        stream.flush()
        os.fsync(stream.fileno())
    return records


def _write(stream: BinaryIO, file: str, payload: Payload) -> Record:
    offset = stream.tell()
    if isinstance(payload, bytes):
        stream.write(payload)
        return Record(file, offset, len(payload), None, crc32(payload))
    box, data = payload
    sink = _Sink(stream)
    torch.save(_alone(on_host(data)), cast(BinaryIO, sink))
    if sink.error is not None:
        raise sink.error
    length = stream.tell() - offset
    elements = elements_offset(_Window(stream, offset, length))
    stream.seek(offset + length)
    return Record(file, offset, length, box, sink.crc, elements)


def _alone(x: Tensor) -> Tensor:
    """Returns `x` on a storage of just its bytes, with no copy: `torch.save` writes a view's whole buffer."""
    if not x.numel():
        return x.new_empty(x.shape)
    start = int(x.storage_offset()) * x.itemsize
    return x.new_empty(0).set_(x.untyped_storage()[start : start + x.nbytes], 0, x.shape, x.stride())


class _Sink:
    """Sums what passes through it. It keeps an error for later, since `torch.save` would hide the cause."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.crc = stream, 0
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        if self.error is None:
            try:
                self._stream.write(data)
                self.crc = crc32(data, self.crc)
            except OSError as error:
                self.error = error
        return len(data)

    def flush(self) -> None:
        pass


class _Window(io.RawIOBase):
    """A range of a file, as a file."""

    def __init__(self, stream: BinaryIO, offset: int, length: int) -> None:
        self._stream, self._offset, self._length, self._at = stream, offset, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._length)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._stream.seek(self._offset + self._at)
        count = cast(io.BufferedIOBase, self._stream).readinto(
            memoryview(buffer)[: max(0, self._length - self._at)]
        )
        self._at += count
        return count


def read_value(stream: BinaryIO, record: Record) -> Any:
    """Returns whatever the record holds, once it has been verified."""
    window = _Window(stream, record.offset, record.length)
    if record.crc is not None:
        data = window.readall()
        _compare(crc32(data), record)
        return unpack(io.BytesIO(data))
    try:
        _verify_archive(window)
        window.seek(0)
        return unpack(window)
    except (DamageError, OSError, MemoryError):
        raise
    except Exception as error:  # a damaged archive can raise anything
        raise DamageError(str(error)) from error


def read_box(stream: BinaryIO, record: Record, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """Returns the record's box. Where it can, it reads straight into `out` and returns that."""
    assert record.box is not None
    if record.elements is None:
        found = read_value(stream, record)
        if not isinstance(found, Tensor) or (found.dtype, found.shape) != (dtype, record.box.sizes):
            raise DamageError("it is not the tensor that the index describes")
        return found.detach()
    if out is None or not (out.is_cpu and out.is_contiguous()):
        out = torch.empty(record.box.sizes, dtype=dtype, device="cpu")
    stream.seek(record.offset)
    crc, memory = crc32(stream.read(record.elements)), memory_of(out)
    for start in range(0, len(memory), _CHUNK_BYTES):
        chunk = memory[start : start + _CHUNK_BYTES]
        _prefault(out.data_ptr() + start, len(chunk))
        crc = crc32(chunk[: cast(io.BufferedIOBase, stream).readinto(chunk)], crc)
    _compare(crc32(stream.read(record.length - record.elements - len(memory)), crc), record)
    return out


def _compare(crc: int, record: Record) -> None:
    if crc != record.crc:
        raise DamageError("it doesn't match its checksum")


def _verify_archive(window: _Window) -> None:
    """Checks the CRCs that `torch.save` keeps, and `torch.load` ignores. They are 0 where turned off."""
    with zipfile.ZipFile(window) as archive:
        for member in archive.infolist():
            if member.CRC:
                with archive.open(member) as stream:
                    while stream.read(_CHUNK_BYTES):
                        pass


def _prefault(address: int, nbytes: int) -> None:
    """Maps new memory in bulk: one fault for each page would be most of the time that a load takes.

    It is only a hint, which changes no data, and which kernels before Linux 5.14 refuse.
    """
    if _madvise is not None:
        start = address - address % mmap.PAGESIZE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start), _MADV_POPULATE_WRITE)
