"""The headers of safetensors files: eight bytes of length, then JSON, then the tensors' raw bytes."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fshard.errors import CheckpointError
from fshard.layout import Shape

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
_ZIP = b"PK\x03\x04"


@dataclass(frozen=True)
class Stored:
    """A tensor on disk. Its bytes are those at each `(file, offset)` in turn, an equal number from each."""

    shape: Shape
    dtype: torch.dtype
    extents: tuple[tuple[Path, int], ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def list_tensors(path: Path) -> dict[str, Stored]:
    """The tensors of a safetensors file, of an index of such files, or of a Hugging Face folder."""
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


def architectures(path: Path) -> list[str]:
    """The classes that a Hugging Face folder says it was saved from."""
    try:
        return list(json.loads((path / "config.json").read_bytes())["architectures"])
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _entry_of(folder: Path) -> Path:
    for pattern in (
        "model.safetensors",
        "model.safetensors.index.json",
        "*.safetensors.index.json",
        "*.safetensors",
    ):
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            names = ", ".join(file.name for file in found)
            raise CheckpointError(f"{folder} holds {names}, and no one index of them. Name the file to load.")
        if found:
            return found[0]
    if any(folder.glob("*.distcp")):
        raise CheckpointError(f"{folder} holds a checkpoint, not safetensors. Read it with fshard.load.")
    raise CheckpointError(f"{folder} holds no safetensors file. Convert the weights to that format first.")


def _header(file: Path) -> dict[str, Stored]:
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


def _stored(name: str, entry: dict[str, Any], file: Path, base: int, size: int) -> Stored:
    if entry["dtype"] not in DTYPES:
        raise CheckpointError(f"{name} in {file} has the dtype {entry['dtype']}, which fshard can't load.")
    start, stop = entry["data_offsets"]
    stored = Stored(tuple(entry["shape"]), DTYPES[entry["dtype"]], ((file, base + start),))
    if start < 0 or stop - start != stored.nbytes:
        raise ValueError(f"the bytes of {name} don't fit its shape")
    if base + stop > size:
        raise ValueError(f"it ends before {name} does")
    return stored
