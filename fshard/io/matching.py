"""Finds the stored tensor that each leaf of a model gets."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fshard.errors import CheckpointError
from fshard.hf.adapters import adapter_prefixes, unwrapped_model, unwrapped_name
from fshard.hf.private import conversions_of, ignored_keys, is_pretrained
from fshard.io.safetensors import StoredTensor, architectures, list_tensors, read
from fshard.ir import spell


def renamed(
    tensors: Mapping[str, StoredTensor], model: nn.Module, names: Collection[str]
) -> dict[str, StoredTensor]:
    """Applies the model's renamings, adds or removes its base-model prefix, and stacks its experts."""
    renamings, converters = conversions_of(model)
    prefix = f"{getattr(model, 'base_model_prefix', '')}."

    def known(key: str) -> str | None:
        return next((name for name in (key, prefix + key, key.removeprefix(prefix)) if name in names), None)

    result: dict[str, StoredTensor] = {}
    groups: dict[tuple[str, int], dict[str, dict[str, StoredTensor]]] = defaultdict(lambda: defaultdict(dict))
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
        joined = _joined(columns, converter.operations)
        result |= {target: joined} if joined else {k: v for part in parts.values() for k, v in part.items()}
    return result


def _natural(key: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in key.split(".")]


def _joined(columns: Sequence[Sequence[StoredTensor]], operations: Sequence[Any]) -> StoredTensor | None:
    """The converted tensor, if its bytes are those of equal parts laid end to end."""
    parts = [part for row in zip(*columns, strict=False) for part in row]
    if len({len(column) for column in columns}) != 1 or len({(p.shape, p.dtype) for p in parts}) != 1:
        return None
    steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in operations]
    stacked = steps[:1] == [("MergeModulelist", 0)]
    if steps[stacked:] != [("Concatenate", int(stacked))] * (len(columns) > 1) or not parts[0].shape:
        return None
    rows, *rest = parts[0].shape
    shape = (*[len(columns[0])] * stacked, rows * len(columns), *rest)
    if not stacked and len(columns[0]) > 1:
        return None
    return StoredTensor(shape, parts[0].dtype, tuple(extent for part in parts for extent in part.extents))


_MOST_LISTED = 20
_SAMPLE = 1024
_STALE_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")

Excuse = Callable[[str], bool]


@dataclass(frozen=True)
class ModelLeaf:
    """A parameter or a buffer, under all its names."""

    names: tuple[str, ...]
    tensor: Tensor
    saved: bool = True  # it belongs in a checkpoint, as a non-persistent buffer doesn't


def match(
    path: Path,
    leaves: Sequence[ModelLeaf],
    model: nn.Module | None,
    *,
    allow_missing: bool,
    allow_extra: bool,
) -> dict[int, StoredTensor]:
    """The stored tensors, by the position of their leaves. Raises if the two don't fit."""
    tensors = list_tensors(path)
    keys = [leaf.names for leaf in leaves]
    adapters = () if model is None else adapter_prefixes(model)
    may_lack = may_add = _any_of(())
    if model is not None:
        outer, pretrained = unwrapped_model(model)
        saved_wrapped = any(
            name in tensors and name != unwrapped_name(name, outer) for names in keys for name in names
        )
        if not saved_wrapped:
            keys = [tuple(unwrapped_name(name, outer) for name in names) for names in keys]
        if not saved_wrapped and is_pretrained(pretrained):
            may_lack, may_add = _excuses(pretrained, tensors, architectures(path))
            tensors = renamed(tensors, pretrained, {key for names in keys for key in names})

    found: dict[int, StoredTensor] = {}
    faults: dict[str, list[str]] = {
        "Missing": [],
        "Extra": [],
        "Misshapen": [],
        "Tied, but stored unequal": [],
    }
    for index, (leaf, names) in enumerate(zip(leaves, keys, strict=True)):
        name, shape = leaf.names[0], tuple(leaf.tensor.shape)
        copies = [tensors[key] for key in names if key in tensors]
        if not leaf.saved:
            continue
        if not copies:
            if not (allow_missing or name.startswith(adapters) or may_lack(names[0])):
                faults["Missing"].append(name)
        elif copies[0].shape != shape or copies[0].dtype.is_floating_point != leaf.tensor.is_floating_point():
            stored = spell(copies[0].shape, copies[0].dtype)
            faults["Misshapen"].append(f"{name} (stored {stored}, wanted {spell(shape, leaf.tensor.dtype)})")
        elif not all(_look_equal(copies[0], copy) for copy in copies[1:]):
            faults["Tied, but stored unequal"].append(" = ".join(leaf.names))
        else:
            found[index] = copies[0]
    used = {key for names in keys for key in names}
    faults["Extra"] = [key for key in tensors if not (allow_extra or key in used or may_add(key))]
    if any(faults.values()):
        lists = "".join(f"\n  {kind}: {listed(names)}" for kind, names in faults.items() if names)
        raise CheckpointError(
            f"The weights in {path} don't fit the model.{lists}\nBuild the model with the configuration that "
            "they were saved from. strict=False ignores extra weights, and initialises missing ones."
        )
    return found


def listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + f", and {rest} more" * (rest > 0)


def _excuses(
    model: nn.Module, tensors: Mapping[str, StoredTensor], saved_from: Sequence[str]
) -> tuple[Excuse, Excuse]:
    """The keys that may be missing, and extra. Heads may, if the weights are another architecture's."""
    lack, add = ignored_keys(model, "missing"), [*ignored_keys(model, "unexpected"), *_STALE_BUFFERS]
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    has_head = any(f"{name}." == prefix for name, _ in model.named_children())
    had_head = any(key.startswith(prefix) for key in tensors)
    if has_head != had_head or (saved_from and type(model).__name__ not in saved_from):
        head = [f"^(?!{re.escape(prefix)})"]
        lack, add = lack + head * has_head, add + head * had_head
    return _any_of(lack), _any_of(add)


def _any_of(patterns: Sequence[str]) -> Excuse:
    return lambda key: any(re.search(pattern, key) for pattern in patterns)


def _look_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether they have one shape, and begin alike."""
    if first.shape != second.shape:
        return False
    samples = torch.empty(2, min(_SAMPLE, math.prod(first.shape)), dtype=first.dtype, device="cpu")
    for sample, stored in zip(samples, (first, second), strict=True):
        read(sample, stored, [(0, len(sample))])
    return torch.equal(*samples.view(torch.uint8))
