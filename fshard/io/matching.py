"""Finds the stored tensor that each leaf of a model gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from fshard.errors import CheckpointError
from fshard.hf.weights import Translation, translate
from fshard.io.safetensors import StoredTensor, list_tensors, read
from fshard.ir import spell

_MOST_LISTED = 20
_SAMPLE = 1024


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
    """Returns the stored tensors, by the position of their leaves. Raises if the two don't fit."""
    aliases, tensors = [leaf.names for leaf in leaves], list_tensors(path)
    translated = Translation(aliases, tensors) if model is None else translate(model, aliases, tensors, path)
    keys, stored = translated.keys, translated.tensors
    found: dict[int, StoredTensor] = {}
    faults: dict[str, list[str]] = {
        "Missing": [],
        "Extra": [],
        "Misshapen": [],
        "Tied, but stored unequal": [],
    }
    for index, (leaf, names) in enumerate(zip(leaves, keys, strict=True)):
        name, shape = leaf.names[0], tuple(leaf.tensor.shape)
        copies = [stored[key] for key in names if key in stored]
        if not leaf.saved:
            continue
        if not copies:
            if not (allow_missing or index in translated.may_lack):
                faults["Missing"].append(name)
        elif copies[0].shape != shape or copies[0].dtype.is_floating_point != leaf.tensor.is_floating_point():
            have = spell(copies[0].shape, copies[0].dtype)
            faults["Misshapen"].append(f"{name} (stored {have}, wanted {spell(shape, leaf.tensor.dtype)})")
        elif not all(_look_equal(copies[0], copy) for copy in copies[1:]):
            faults["Tied, but stored unequal"].append(" = ".join(leaf.names))
        else:
            found[index] = copies[0]
    expected = {*translated.may_ignore, *(key for names in keys for key in names)}
    faults["Extra"] = [key for key in stored if not (allow_extra or key in expected)]
    if any(faults.values()):
        lists = "".join(f"\n  {kind}: {listed(names)}" for kind, names in faults.items() if names)
        raise CheckpointError(
            f"The weights in {path} don't fit the model.{lists}\nBuild the model with the configuration that "
            "they were saved from. strict=False ignores extra weights, and initialises missing ones."
        )
    return found


def listed(names: Sequence[str]) -> str:
    """Joins the first few names, and counts the rest."""
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + f", and {rest} more" * (rest > 0)


def _look_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Returns whether they have one shape, and begin alike."""
    if first.shape != second.shape:
        return False
    samples = torch.empty(2, min(_SAMPLE, math.prod(first.shape)), dtype=first.dtype, device="cpu")
    for sample, stored in zip(samples, (first, second), strict=True):
        read(sample, stored, [(0, len(sample))])
    return torch.equal(*samples.view(torch.uint8))
