"""`save_safetensors`: whole weights in files that transformers and PEFT load, gathered a tensor at a time."""

import glob
import json
import os
import secrets
import struct
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor, nn

from fshard.errors import ArgumentError, CheckpointError, MeshError, listed, warn
from fshard.errors.arguments import checks_arguments
from fshard.hf.exports import Output, plan_export, with_buffers
from fshard.io.checkpoint.folder import make_folder, sync_folder
from fshard.io.checkpoint.index import NamedLeaf
from fshard.io.checkpoint.ranks import RankGroup
from fshard.io.checkpoint.saving import check_data
from fshard.io.safetensors import DTYPES
from fshard.runtime.ranks.signals import uninterrupted
from fshard.runtime.tensors.checksums import memory_of, on_host
from fshard.runtime.tensors.values import whole_of
from fshard.trees import flatten, is_packed

if sys.platform != "win32":
    import fcntl

_CODES = {dtype: code for code, dtype in DTYPES.items()}


@checks_arguments()
@uninterrupted(CheckpointError, nests=False)
def save_safetensors(path: str | os.PathLike[str], params: object, *, model: nn.Module | None = None) -> None:
    """Writes whole weights as `save_pretrained` would. Every rank must call it.

    `path` is a `.safetensors` file, or a folder for `model.safetensors` and a PEFT model's
    `adapter_model.safetensors`. Each file is replaced atomically, and is complete when any rank returns.
    Write the config beside it before this call, with `config.save_pretrained` on one rank.

    Args:
        model: The model that `params` are for. Its persistent buffers are written too. Without it, the keys
            come from the model that was given to `distribute`, or from the folder's config.

    >>> import tempfile, torch
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_safetensors(folder, {"w": torch.ones(2)})
    ...     os.listdir(folder)
    ['model.safetensors']
    """
    target = RankGroup.path(path)
    if not isinstance(model, nn.Module | None):
        raise ArgumentError(f"save_safetensors' model is an nn.Module, but got a {type(model).__name__}.")
    ranks = RankGroup.of(params, f"save_safetensors({os.fspath(path)!r})")
    ranks.each(lambda: _refuse_quantized(params))
    leaves, _ = ranks.leaves(params)
    ranks.check_one_step(leaves)
    tensors = ranks.each(lambda: _tensors(target, leaves, model))
    metas = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in tensors.items()}
    export = ranks.each(lambda: plan_export(target, metas, model) if ranks.leads else None)
    outputs = export.outputs if export else ()
    order = [name for output in outputs for step in output.conversions for name in step.sources]
    order, warnings = ranks.control.share((order, export.warnings if export else ()), ranks.what)[0]
    wholes = (whole_of(tensors[name]) for name in order if name in tensors)
    failure: Exception | None = None
    try:
        _write(outputs, wholes)
    except MeshError:
        raise
    except Exception as error:
        failure = error
    deque(wholes, maxlen=0)  # every rank joins every gather, whatever has happened to the file
    ranks.each(lambda: _raise(failure))
    for message in warnings:
        warn(message)


def _refuse_quantized(params: object) -> None:
    leaves, structure = flatten(params)
    if names := [".".join(path) for path, x in zip(structure.paths(), leaves, strict=True) if is_packed(x)]:
        raise CheckpointError(
            f"save_safetensors doesn't write quantized weights, such as {listed(names, 3)}. Pass only the "
            "adapters, which is all that training changes, or use fshard.save."
        )


def _raise(failure: Exception | None) -> None:
    if failure is not None:
        raise failure


def _tensors(target: Path, leaves: Sequence[NamedLeaf], model: nn.Module | None) -> dict[str, Tensor]:
    leaves = [leaf for leaf in leaves if leaf.value is not None]
    if not leaves:
        raise CheckpointError(f"There are no tensors to write to {target}. Pass the params by name.")
    tensors = {leaf.name: leaf.value for leaf in leaves}
    complete = tensors if model is None else with_buffers(tensors, model)
    leaves += [NamedLeaf((name,), x, None) for name, x in complete.items() if name not in tensors]
    for leaf in leaves:
        if not isinstance(leaf.value, Tensor) or leaf.value.dtype not in _CODES:
            raise CheckpointError(f"safetensors can't hold {leaf}. Drop it from params, or use save.")
        check_data(leaf)
    return complete


def _write(outputs: Sequence[Output], wholes: Iterator[Tensor]) -> None:
    """Writes a draft of each file, and only then puts them in place."""
    if not outputs:
        return
    file = outputs[0].file
    try:
        make_folder(file.parent)
        with ExitStack() as stack:
            drafts = {}
            for output in outputs:
                file = output.file
                drafts[file], stream = stack.enter_context(_draft(file))
                _fill(stream, output, wholes)
            if len(drafts) > 1:
                stack.enter_context(_turn_in(file.parent))
            for file, draft in drafts.items():
                draft.replace(file)
        sync_folder(file.parent)
    except OSError as error:
        raise CheckpointError(f"Writing {file} failed: {error.strerror or error}.") from error


def _fill(stream: BinaryIO, output: Output, wholes: Iterator[Tensor]) -> None:
    results = (step.run([on_host(next(wholes)) for _ in step.sources]) for step in output.conversions)
    shapes = output.shapes
    if shapes is None:
        shapes = {key: x for tensors in results for key, x in tensors.items()}
        results = (tensors for tensors in [shapes])
    header, offsets = _header(shapes)
    stream.write(header)
    for tensors in results:
        for key in tensors:
            x = on_host(tensors[key])
            stream.seek(len(header) + offsets[key])
            stream.write(memory_of(x))
            del x
        del tensors  # before the next is gathered
    stream.flush()
    os.fsync(stream.fileno())
    if sys.platform == "win32":
        stream.close()  # an open file can't be renamed


def _header(tensors: Mapping[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """Returns a file's header, and where each tensor starts: widest dtypes first, so that each is aligned."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets, start = {}, 0
    for key, x in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        offsets[key], stop = start, start + x.nbytes
        entries[key] = {"dtype": _CODES[x.dtype], "shape": list(x.shape), "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, offsets


@contextmanager
def _draft(file: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Gives a new file that no other job writes to. Its lock tells it from those that killed jobs left."""
    for other in file.parent.glob(f".{glob.escape(file.name)}.*.tmp"):
        with suppress(OSError), other.open("rb+") as found:
            if other.stat().st_size and _lock(found.fileno(), wait=False):  # an empty one may be just made
                other.unlink()
    draft = file.with_name(f".{file.name}.{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as stream:
            _lock(stream.fileno(), wait=False)
            yield draft, stream
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def _turn_in(folder: Path) -> Iterator[None]:
    """Keeps another job from putting its files in place between this one's."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            _lock(descriptor, wait=True)
        yield


def _lock(descriptor: int, *, wait: bool) -> bool:
    """Returns whether it locked the file, until that is closed. Some file systems have no locks."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False
