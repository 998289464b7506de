"""Where a Hugging Face model's weights come from: its files, their keys, and its own initialisation.

Nothing here reads a tensor. The caller describes the stored ones, and gets them back under new keys.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

import torch
from torch import nn

from fshard.hf.adapters import adapter_prefixes, lora_initialisers, unwrapped_model, unwrapped_name
from fshard.hf.private import Init, conversions_of, ignored_keys, initialiser_of, is_pretrained
from fshard.ir import Shape

MODEL_FILE = "model.safetensors"
ENTRY_FILES = (MODEL_FILE, f"{MODEL_FILE}.index.json", "*.safetensors.index.json", "*.safetensors")
"""The patterns of the file from which a folder's weights are found, in order of preference."""

_STALE_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")  # which older releases saved


class OnDisk(Protocol):
    """A stored tensor."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @classmethod
    def joined(cls, parts: Sequence[Self], shape: Shape) -> Self:
        """Returns the tensor whose bytes are those of these equal parts, laid end to end."""


T = TypeVar("T", bound=OnDisk)


@dataclass(frozen=True)
class Translation(Generic[T]):
    """A model's leaves and the stored tensors, under the same keys."""

    keys: Sequence[tuple[str, ...]]  # for each leaf, those under which it may be stored
    tensors: Mapping[str, T]
    may_lack: Collection[int] = ()  # the leaves that needn't be stored
    may_ignore: Collection[str] = ()  # the keys that needn't have a leaf


def translate(
    model: nn.Module, names: Sequence[tuple[str, ...]], tensors: Mapping[str, T], path: Path
) -> Translation[T]:
    """Lines up the `names` of each leaf with the tensors stored at `path`, as `from_pretrained` would.

    For a model that is neither Hugging Face's nor PEFT's, it changes nothing.
    """
    adapters = adapter_prefixes(model)
    may_lack = {i for i, aliases in enumerate(names) if aliases[0].startswith(adapters)}
    prefix, base = unwrapped_model(model)
    if any(name in tensors and name != unwrapped_name(name, prefix) for each in names for name in each):
        return Translation(names, tensors, may_lack)  # they were saved with PEFT's wrappers in place
    keys = [tuple(unwrapped_name(name, prefix) for name in aliases) for aliases in names]
    if not is_pretrained(base):
        return Translation(keys, tensors, may_lack)
    missing, extra = _tolerated(base, tensors, _architectures(path))
    renamed = _renamed(tensors, base, {key for aliases in keys for key in aliases})
    may_lack |= {i for i, aliases in enumerate(keys) if _matches(missing, aliases[0])}
    return Translation(keys, renamed, may_lack, {key for key in renamed if _matches(extra, key)})


def _tolerated(
    model: nn.Module, keys: Collection[str], saved_by: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Returns patterns of the keys that may be missing, and extra. Another architecture's head may be."""
    missing, extra = ignored_keys(model, "missing"), [*ignored_keys(model, "unexpected"), *_STALE_BUFFERS]
    prefix = _base_prefix(model)
    has_head = any(f"{name}." == prefix for name, _ in model.named_children())
    had_head = any(key.startswith(prefix) for key in keys)
    if has_head != had_head or (saved_by and type(model).__name__ not in saved_by):
        head = [f"^(?!{re.escape(prefix)})"]
        return missing + head * has_head, extra + head * had_head
    return missing, extra


def _architectures(folder: Path) -> list[str]:
    """Returns the classes that a folder's configuration says it was saved from."""
    try:
        return list(json.loads((folder / "config.json").read_bytes())["architectures"])
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _base_prefix(model: nn.Module) -> str:
    return f"{getattr(model, 'base_model_prefix', '')}."


def _matches(patterns: Sequence[str], key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns)


def _renamed(tensors: Mapping[str, T], model: nn.Module, names: Collection[str]) -> dict[str, T]:
    """Applies the model's renamings, adds or removes its base-model prefix, and stacks its experts."""
    renamings, converters = conversions_of(model)
    prefix = _base_prefix(model)

    def known(key: str) -> str | None:
        return next((name for name in (key, prefix + key, key.removeprefix(prefix)) if name in names), None)

    result: dict[str, T] = {}
    groups: dict[tuple[str, int], dict[str, dict[str, T]]] = defaultdict(lambda: defaultdict(dict))
    for key in sorted(tensors, key=_natural):
        new = key
        for renaming in renamings:
            new = renaming.rename_source_key(new)[0]
        for index, converter in enumerate(converters):
            target, pattern = converter.rename_source_key(new)
            if pattern is not None and key not in names:
                groups[known(target) or target, index][pattern][key] = tensors[key]
                break
        else:
            name = known(new) or known(key) or key
            result[key if name in result else name] = tensors[key]
    for (target, index), parts in groups.items():
        converter = converters[index]
        columns = [list(parts.get(pattern, {}).values()) for pattern in converter.source_patterns]
        joined = _converted(columns, converter.operations)
        result |= {target: joined} if joined else {k: v for part in parts.values() for k, v in part.items()}
    return result


def _natural(key: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in key.split(".")]


def _converted(columns: Sequence[Sequence[T]], operations: Sequence[Any]) -> T | None:
    """Returns the converted tensor, if its bytes are those of equal parts laid end to end."""
    parts = [part for row in zip(*columns, strict=False) for part in row]
    if len({len(column) for column in columns}) != 1 or len({(p.shape, p.dtype) for p in parts}) != 1:
        return None
    conversions = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in operations]
    stacked = conversions[:1] == [("MergeModulelist", 0)]
    if conversions[stacked:] != [("Concatenate", int(stacked))] * (len(columns) > 1) or not parts[0].shape:
        return None
    rows, *rest = parts[0].shape
    shape = (*[len(columns[0])] * stacked, rows * len(columns), *rest)
    if not stacked and len(columns[0]) > 1:
        return None
    return columns[0][0].joined(parts, shape)


def default_init(model: nn.Module, fallback: Init) -> Init:
    """Returns what initialises each module: `_init_weights` inside a Hugging Face model, else `fallback`.

    A LoRA layer resets its adapters itself.
    """
    adapters, lora = adapter_prefixes(model), lora_initialisers(model, fallback)
    by_path: dict[str, Init] = {}
    chosen: dict[nn.Module, Init] = {}
    for path, module in model.named_modules():
        inherited = by_path.get(path.rpartition(".")[0], fallback)
        by_path[path] = initialiser_of(module) if is_pretrained(module) else inherited
        if not f"{path}.".startswith(adapters):
            chosen[module] = by_path[path]
    chosen |= lora
    return lambda module: chosen[module](module) if module in chosen else None
