"""Writes and reads the `.metadata` file: a pickle for `dcp.load`, the same index as JSON, and a footer.

`pickle.load` stops where the pickle ends, so one atomic rename publishes both. See docs/checkpoints.md.
"""

import io
import json
import pickle
import re
import struct
import zlib
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp

from fshard.compat.distributed import DCP_VERSION, METADATA_GLOBALS, storage_info
from fshard.errors import CheckpointError
from fshard.io.checkpoint.index import Box, Index, Item, Record, files_of

METADATA = ".metadata"
VERSION = 1
OUR_FILE = re.compile(r"fshard-[0-9a-f]{16}(-\d+\.distcp|\.tmp)")

_MAGIC = b"\nFSHARD\n"
_FIELDS = struct.Struct("<QI")  # the JSON's length, and the format version
_SEAL = struct.Struct("<I8s")  # the CRC-32 of everything before it, and the magic


class NewerFormatError(CheckpointError):
    """The checkpoint is sound, but a later release wrote it."""


def encode(index: Index) -> bytes:
    """Returns the bytes of the `.metadata` file."""
    text = json.dumps({"items": [_to_json(item) for item in index.values()]}, separators=(",", ":")).encode()
    body = pickle.dumps(_for_dcp(index), protocol=4) + text + _FIELDS.pack(len(text), VERSION)
    return body + _SEAL.pack(zlib.crc32(body), _MAGIC)


def read_index(folder: Path) -> tuple[Index, int]:
    """Returns the index of our checkpoint or of `dcp.save`'s, and a number that tells it from any other."""
    file = folder / METADATA
    try:
        data = file.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        weights = folder.suffix == ".safetensors" or any(folder.glob("*.safetensors"))
        hint = " Read safetensors with distribute(..., weights=path)." * weights
        if any(folder.glob("*.distcp")):
            hint = (
                " Its data files are of a save that never finished, or were copied without that hidden file."
            )
        raise CheckpointError(f"There is no checkpoint at {folder}: {file} is missing.{hint}") from None
    try:
        index = _decode(data, file) if data.endswith(_MAGIC) else _decode_foreign(data)
        for name in files_of(index):
            if Path(name).name != name:
                raise ValueError(f"it names {name!r}, which is outside the checkpoint")
    except CheckpointError:
        raise
    except Exception as error:  # unpickling damaged data can raise anything
        raise CheckpointError(f"{file} is damaged, or is not a checkpoint's: {error}.") from error
    return index, zlib.crc32(data[: -_SEAL.size])


def _decode(data: bytes, file: Path) -> Index:
    body = data[: -_SEAL.size]
    if zlib.crc32(body) != _SEAL.unpack(data[-_SEAL.size :])[0]:
        raise ValueError("it doesn't match its checksum")
    length, version = _FIELDS.unpack(body[-_FIELDS.size :])
    if version > VERSION:
        raise NewerFormatError(
            f"{file} has format version {version}, but this release reads up to {VERSION}. Upgrade fshard."
        )
    items = map(_from_json, json.loads(body[-_FIELDS.size - length : -_FIELDS.size])["items"])
    return {".".join(item.path): item for item in items}


def _decode_foreign(data: bytes) -> Index:
    index = _unpickle_index(data)
    if any(map(OUR_FILE.fullmatch, files_of(index))):
        raise ValueError("its end, which holds the checksums, is missing")
    return index


def _to_json(item: Item) -> dict[str, object]:
    records = [
        {"file": r.file, "offset": r.offset, "length": r.length, "crc32": r.crc}
        | ({"start": r.box.offsets, "size": r.box.sizes, "elements": r.elements} if r.box else {})
        for r in item.records
    ]
    if item.dtype is None:
        return {"path": item.path, "records": records}
    dtype = str(item.dtype).removeprefix("torch.")
    return {"path": item.path, "dtype": dtype, "shape": item.shape, "records": records}


def _from_json(item: dict[str, Any]) -> Item:
    records = tuple(
        Record(
            r["file"],
            r["offset"],
            r["length"],
            Box(tuple(r["start"]), tuple(r["size"])) if "start" in r else None,
            r["crc32"],
            r.get("elements"),
        )
        for r in item["records"]
    )
    dtype = vars(torch).get(item["dtype"]) if "dtype" in item else None
    if "dtype" in item and not isinstance(dtype, torch.dtype):
        raise NewerFormatError(
            f"{'.'.join(item['path'])} has the dtype {item['dtype']}, which this torch lacks. Upgrade torch."
        )
    return Item(tuple(item["path"]), dtype, tuple(item.get("shape", ())), records)


def _for_dcp(index: Index) -> dcp.Metadata:
    entries: dict[str, dcp.TensorStorageMetadata | dcp.BytesStorageMetadata] = {}
    places = {}
    for name, item in index.items():
        chunks = []
        for record in item.records:
            key = dcp.MetadataIndex(name, record.box.offsets if record.box else None)
            places[key] = storage_info(record.file, record.offset, record.length)
            if box := record.box:
                chunks.append(dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)))
        entries[name] = (
            dcp.BytesStorageMetadata()
            if item.dtype is None
            else dcp.TensorStorageMetadata(dcp.TensorProperties(item.dtype), torch.Size(item.shape), chunks)
        )
    paths = {name: item.path for name, item in index.items()}
    return dcp.Metadata(entries, paths, places, dcp.StorageMeta(), DCP_VERSION)


def _unpickle_index(data: bytes) -> Index:
    """Reads the `.metadata` pickle of `dcp.save` without running anything that it names."""
    metadata = _Unpickler(io.BytesIO(data)).load().state
    places = {
        (key.state["fqn"], key.state.get("offset")): v.state for key, v in metadata["storage_data"].items()
    }

    def record(name: str, box: Box | None) -> Record:
        place = places[name, box.offsets if box else None]
        if transforms := place.get("transform_descriptors"):
            raise ValueError(f"{name} was written through {transforms}, which fshard can't undo")
        return Record(place["relative_path"], place["offset"], place["length"], box)

    index = {}
    for name, entry in metadata["state_dict_metadata"].items():
        if not entry.state:
            index[name] = Item((name,), None, (), (record(name, None),))
            continue
        properties = entry.state["properties"].state
        boxes = (Box(chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry.state["chunks"])
        records = tuple(record(name, box) for box in boxes if box.numel)
        index[name] = Item((name,), properties[0], entry.state["size"], records)
    return index


class _Unpickler(pickle.Unpickler):
    """Builds only inert objects, and refuses any name that `dcp.save` wouldn't write."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in METADATA_GLOBALS:
            return type(name, (_Inert,), {})  # a new class, since a pickle can set attributes on it
        if (module, name) == ("torch", "Size"):
            return tuple
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and loading never runs code from a file")


class _Inert:
    """Stands in for each class and function in the pickle. It keeps its state, and does nothing."""

    state: Any = None

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state
