"""Opens what `weights` names, and says what each file holds for each leaf of a model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from zipfile import is_zipfile

import torch
from torch import Tensor, nn

from fshard.errors import CheckpointError, warn
from fshard.hf.adapter_files import check_base_is_loadable, load_adapter
from fshard.hf.adapters import (
    ADAPTER_FILES,
    adapter_prefixes,
    is_adapter_name,
    peft_model_in,
    saved_adapter_name,
    unwrapped_model,
    unwrapped_name,
)
from fshard.hf.conversions import from_file
from fshard.hf.lookup import find_models, parts_of_other_architectures
from fshard.hf.private import is_pretrained
from fshard.hf.weights import is_model_folder, matches, tolerated
from fshard.io.converting import translated
from fshard.io.safetensors import StoredTensor, find_entry, is_pickle, list_tensors, read_header
from fshard.ir import Shape
from fshard.runtime.tensors.checksums import on_host

Names = Sequence[tuple[str, ...]]
"""For each leaf, all its names."""


@dataclass(frozen=True)
class Contents:
    """What one file, or one index of files, holds for a model. Leaves are known by their positions."""

    path: Path
    found: Mapping[int, Sequence[StoredTensor]]  # a tied leaf may be stored under several names
    extra: Mapping[str, StoredTensor]
    may_lack: Collection[int] = ()
    adapter: Collection[int] | None = None  # for an adapter's file, the leaves that it should hold


def contents_of(
    path: Path, names: Names, shapes: Sequence[Shape], model: nn.Module | None, strict: bool
) -> Iterator[Contents]:
    """Yields what a file or a folder holds. A folder's base comes before its adapter."""
    folder = path if path.is_dir() else path.parent
    adapter = next((path / name for name in ADAPTER_FILES if (path / name).is_file()), None)
    files = [path] if adapter is None else [adapter] if find_entry(path) is None else [path, adapter]
    owner, given = model, model is not None
    if not given and is_model_folder(path):  # a tree may be a model's parameters
        by_name = {each[0]: shape for each, shape in zip(names, shapes, strict=True)}
        owner = next(iter(find_models(by_name, folder)), None)
    for file in files:
        tensors = list_tensors(file, read_file)
        is_adapter = _holds_adapter(file, names, tensors)
        if is_adapter and owner is not None and peft_model_in(owner) is not None:
            yield _adapter(file, names, tensors, owner, strict)
        elif not is_adapter or any(each[0] in tensors for each in names):
            yield (
                _by_key(file, names, tensors)
                if owner is None
                else _base(file, names, tensors, owner, given, strict)
            )
        elif len(files) > 1:
            if not any(is_adapter_name(each[0]) for each in names):  # which the base's file must then hold
                warn(f"{file} was not loaded, since the model has no adapter. Use peft.get_peft_model.")
        else:
            raise CheckpointError(
                f"{file} holds a PEFT adapter, but distribute was not given a PEFT model. Make one with "
                f"peft.get_peft_model(model, peft.PeftConfig.from_pretrained({str(folder)!r}))."
            )


def read_file(file: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of one file, whose values are read only when they are wanted."""
    return (
        {key: _in_memory(x) for key, x in _unpickled(file).items()} if is_pickle(file) else read_header(file)
    )


def _in_memory(x: Tensor) -> StoredTensor:
    return StoredTensor.lazy(x, partial(on_host, x.detach()))


def _unpickled(file: Path) -> dict[str, Tensor]:
    """Returns a state dict that is mapped from its file, so that only what is used of it is read."""
    try:
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=is_zipfile(file))
    except Exception as error:  # a damaged archive can raise anything
        raise CheckpointError(
            f"{file} was written by torch.save, but is damaged or holds more than tensors: {error}"
        ) from error
    entries = state if isinstance(state, Mapping) else {}
    tensors = {str(key): x for key, x in entries.items() if isinstance(x, Tensor)}
    for key, x in tensors.items():
        if type(x) not in (Tensor, nn.Parameter) or x.is_meta or x.is_quantized or x.layout != torch.strided:
            raise CheckpointError(f"{key} in {file} is not a plain, dense tensor with values.")
    if not tensors:
        held = f"the entries {', '.join(map(str, entries))}" if entries else f"a {type(state).__name__}"
        raise CheckpointError(f"{file} holds {held}, not tensors by name. Save the state dict by itself.")
    return tensors


def _holds_adapter(file: Path, names: Names, keys: Collection[str]) -> bool:
    """Returns whether the file is named as an adapter's, or has a key as PEFT writes it."""
    own = [each[0] for each in names if is_adapter_name(each[0]) and ".modules_to_save." not in each[0]]
    return file.name in ADAPTER_FILES or any(saved_adapter_name(name) in keys for name in own)


def _by_key(path: Path, keys: Names, tensors: Mapping[str, StoredTensor]) -> Contents:
    found = {index: [tensors[key] for key in each if key in tensors] for index, each in enumerate(keys)}
    expected = {key for each in keys for key in each}
    extra = {key: x for key, x in tensors.items() if key not in expected}
    return Contents(path, {index: copies for index, copies in found.items() if copies}, extra)


def _base(
    path: Path, names: Names, tensors: Mapping[str, StoredTensor], model: nn.Module, given: bool, strict: bool
) -> Contents:
    """Lines the leaves up with the tensors as `from_pretrained` would, looking through PEFT's wrappers."""
    adapters, (prefix, base) = adapter_prefixes(model), unwrapped_model(model)
    may_lack = {index for index, each in enumerate(names) if f"{each[0]}.".startswith(adapters)}
    keys, missing, extra, doubles = names, list[str](), list[str](), dict[str, StoredTensor]()
    # They may have been saved with PEFT's wrappers in place.
    if not any(name in tensors and name != unwrapped_name(name, prefix) for each in names for name in each):
        check_base_is_loadable(model, path)
        keys = [tuple(dict.fromkeys(unwrapped_name(name, prefix) for name in each)) for each in names]
        if is_pretrained(base):
            missing, extra = tolerated(base, tensors, path) if given else (missing, extra)
            known = {unwrapped_name(name, prefix) for name in model.state_dict(keep_vars=True)}
            if is_model_folder(path) or not known.issuperset(tensors):
                tensors, doubles = translated(tensors, from_file(base, tensors, known, note=given))
        # An adapter's copy of a tied layer starts as that layer, under whichever name it is stored.
        tied = {key: each for each in sorted(keys, key=len) for key in each}
        keys = [each if any(key in tensors for key in each) else tied[each[0]] for each in keys]
    plain = _by_key(path, keys, tensors)
    may_lack |= {index for index, each in enumerate(keys) if matches(missing, each[0])}
    unused = {key: x for key, x in (*plain.extra.items(), *doubles.items()) if not matches(extra, key)}
    if unused and given and strict and is_pretrained(base):
        others = parts_of_other_architectures(base, unused)
        unused = {key: x for key, x in unused.items() if key not in others}
    return Contents(path, plain.found, unused, may_lack if given else ())


def _adapter(
    file: Path, names: Names, tensors: Mapping[str, StoredTensor], model: nn.Module, strict: bool
) -> Contents:
    from safetensors.torch import load_file  # which maps the file

    adapter = load_adapter(model, _unpickled(file) if is_pickle(file) else load_file(file), file, strict)
    plain = _by_key(file, names, {name: _in_memory(x) for name, x in adapter.values.items()})
    wanted = {index for index, each in enumerate(names) if each[0] in adapter.expected}
    extra = {key: _in_memory(x) for key, x in adapter.unused.items()}
    return Contents(file, plain.found, {**plain.extra, **extra}, adapter=wanted)
