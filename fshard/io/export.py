"""`save_safetensors`: whole weights in one file, gathered one tensor at a time."""

import json
import os
import struct
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from fshard.errors import CheckpointError, MeshError
from fshard.hf.adapters import ADAPTER_FILE, is_adapter_name, saved_adapter_name
from fshard.hf.weights import MODEL_FILE
from fshard.io.checkpoint.folder import as_path, make_folder, sync_folder
from fshard.io.checkpoint.index import NamedLeaf
from fshard.io.checkpoint.ranks import RankGroup
from fshard.io.checkpoint.saving import check_data
from fshard.io.safetensors import DTYPES
from fshard.runtime.ranks.signals import uninterrupted
from fshard.runtime.tensors.checksums import memory_of, on_host
from fshard.runtime.tensors.values import whole_of

_CODES = {dtype: code for code, dtype in DTYPES.items()}


@uninterrupted(CheckpointError, nests=False)
def save_safetensors(path: str | os.PathLike[str], params: object) -> None:
    """Writes whole weights that Hugging Face loads. Every rank must call it.

    `path` is a `.safetensors` file, or a folder for `model.safetensors`. A PEFT model's adapters
    alone go to `adapter_model.safetensors`, under the names that PEFT expects. The file is replaced
    atomically, and is complete when any rank returns. Write the config beside it before this call,
    with `config.save_pretrained` on one rank.

    >>> import tempfile, torch
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_safetensors(folder, {"w": torch.ones(2)})
    ...     os.listdir(folder)
    ['model.safetensors']
    """
    target = as_path(path)
    ranks = RankGroup.of(params, f"save_safetensors({os.fspath(path)!r})")
    leaves, _ = ranks.leaves(params)
    ranks.check_one_step(leaves)
    file, named = ranks.each(lambda: _plan(target, leaves))
    wholes = (whole_of(leaf.value) for leaf in named.values())
    failure: Exception | None = None
    try:
        if ranks.leads:
            _write(file, _header(named), wholes)
    except MeshError:
        raise
    except Exception as error:
        failure = error
    deque(wholes, maxlen=0)  # every rank joins every gather, whatever has happened to the file
    ranks.each(lambda: _raise(failure))


def _raise(failure: Exception | None) -> None:
    if failure is not None:
        raise failure


def _plan(target: Path, leaves: Sequence[NamedLeaf]) -> tuple[Path, dict[str, NamedLeaf]]:
    """Returns the file, and its tensors by name: widest dtypes first, so that each is aligned."""
    leaves = [leaf for leaf in leaves if leaf.value is not None]
    for leaf in leaves:
        if not isinstance(leaf.value, Tensor) or leaf.value.dtype not in _CODES:
            raise CheckpointError(f"safetensors can't hold {leaf}. Leave it out, or use fshard.save.")
        check_data(leaf)
    if not leaves:
        raise CheckpointError(f"There are no tensors to write to {target}. Pass the parameters by name.")
    if target.suffix != ".safetensors":
        target /= ADAPTER_FILE if all(is_adapter_name(leaf.name) for leaf in leaves) else MODEL_FILE
    named: dict[str, NamedLeaf] = {}
    for leaf in sorted(leaves, key=lambda leaf: -leaf.value.itemsize):
        name = saved_adapter_name(leaf.name) if target.name == ADAPTER_FILE else leaf.name
        if named.setdefault(name, leaf) is not leaf:
            raise CheckpointError(f"{named[name].name} and {leaf.name} are of two adapters. Save each alone.")
    return target, named


def _header(named: Mapping[str, NamedLeaf]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, leaf in named.items():
        x = leaf.value
        stop = start + x.numel() * x.itemsize
        entries[name] = {"dtype": _CODES[x.dtype], "shape": list(x.shape), "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _write(file: Path, header: bytes, wholes: Iterator[Tensor]) -> None:
    draft = file.with_name(f".{file.name}.tmp")
    try:
        make_folder(file.parent)
        with draft.open("wb") as stream:
            stream.write(header)
            for whole in map(on_host, wholes):
                stream.write(memory_of(whole))
                del whole
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
        sync_folder(file.parent)
    except OSError as error:
        raise CheckpointError(f"Writing {file} failed: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()
