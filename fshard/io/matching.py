"""Finds the stored tensor that each leaf of a model gets, and refuses weights that don't fit it."""

import copy
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from fshard.errors import CheckpointError, listed
from fshard.hf.adapters import adapter_prefixes, unwrapped_model, unwrapped_name
from fshard.hf.private import forced_ties
from fshard.hf.weights import vocabulary_sizes
from fshard.io.safetensors import StoredTensor, find_entry, list_tensors, read
from fshard.io.sources import Contents, contents_of, read_file
from fshard.ir import spell
from fshard.ir.trace import PackedWeight

_CHUNK = 1 << 22
_SCALES = re.compile(r"scale|absmax|\.SCB$")
_ADVICE = {
    "Missing": "strict=False initialises missing weights.",
    "Extra": "strict=False ignores extra weights.",
    "Misshapen": "",
    "Stored with fewer tokens": "strict=False loads their rows, and initialises those of the added tokens.",
    "Tied, but stored unequal": (
        "To load both, build the model with tie_word_embeddings=False, or untie them first, as in "
        "model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))."
    ),
}


@dataclass(frozen=True)
class ModelLeaf:
    """A parameter or a buffer, under all its names."""

    names: tuple[str, ...]
    tensor: Tensor
    saved: bool = True  # it belongs in a checkpoint, as a non-persistent buffer doesn't
    part_of: PackedWeight | None = None


@dataclass(frozen=True)
class Leniency:
    """What is not an error."""

    missing: bool
    extra: bool
    base: bool  # an adapter's base has no values, and is initialised


def match(
    paths: Sequence[Path],
    leaves: Sequence[ModelLeaf],
    model: nn.Module | None,
    allow: Leniency,
    rank: int,
    ranks: int,
) -> dict[int, StoredTensor]:
    """Returns the stored tensors, by the position of their leaves. A later path wins.

    One may have fewer rows than its leaf, if tokens were added. Raises if the weights don't fit, perhaps on
    some ranks only: they share the comparing of tied tensors, and the first alone knows what is in memory.
    """
    names, shapes = [leaf.names for leaf in leaves], [tuple(leaf.tensor.shape) for leaf in leaves]
    files = [file for path in paths for file in contents_of(path, names, shapes, model, not allow.extra)]
    found = {index: copies for file in files for index, copies in file.found.items() if leaves[index].saved}
    lacking = [index for index, leaf in enumerate(leaves) if leaf.saved and index not in found]
    for file in files:
        _refuse_for_packed(file, leaves)
        _refuse_quantized(file, leaves)
        _refuse_unrelated(file, leaves)
    bases = [file for file in files if file.adapter is None]
    if model is not None and not (bases or allow.base or rank):
        _refuse_no_base(files[0].path, [leaves[index] for index in lacking], model)

    faults: dict[str, list[str]] = {kind: [] for kind in _ADVICE}
    if not allow.missing:
        faults["Missing"] = [names[index][0] for index in lacking if _is_needed(index, files)]
    if not allow.extra:
        faults["Extra"] = [key for file in files for key in file.extra]
    growth = _growth(found, leaves, model)
    for index, (first, *others) in sorted(found.items()):
        x = leaves[index].tensor
        have, want = spell(first.shape, first.dtype), spell(x.shape, x.dtype)
        described = f"{names[index][0]} (stored {have}, wanted {want})"
        same_kind = first.dtype.is_floating_point == x.is_floating_point()
        if not (same_kind and (first.shape == x.shape or _has_grown(first.shape, x.shape, growth))):
            faults["Misshapen"].append(described)
        elif first.shape != x.shape and not allow.missing:
            faults["Stored with fewer tokens"].append(described)
        elif not all(_equal(first, other, rank, ranks) for other in others):
            faults["Tied, but stored unequal"].append(" = ".join(names[index]))
    if kinds := [kind for kind in faults if faults[kind]]:
        lists = "".join(f"\n  {kind}: {listed(faults[kind])}" for kind in kinds)
        advice = "".join(f" {_ADVICE[kind]}" for kind in kinds if _ADVICE[kind])
        raise CheckpointError(
            f"The weights in {' and '.join(map(str, paths))} don't fit the model.{lists}\n"
            f"Build the model with the configuration that they were saved from.{advice}"
        )
    return {index: found[index][0] for index in sorted(found)}


def untie_as_stored(paths: Sequence[Path], model: nn.Module) -> None:
    """Unties tables that are stored unequal, as `from_pretrained` does, if only the files can tell.

    Every rank must decide alike, so each compares the same first elements. `match` compares the rest.
    """
    prefix, base = unwrapped_model(model)
    if not (ties := forced_ties(base)):
        return
    files = [list_tensors(path, read_file) for path in paths if not path.is_dir() or find_entry(path)]
    stored = {key: x for tensors in files for key, x in tensors.items()}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for target, source in list(ties.items()):
        if target not in stored or source not in stored:
            continue
        if _equal(stored[source], stored[target], 0, stored[source].numel // _CHUNK + 1):
            continue
        shared = {id(x) for name, x in parameters.items() if unwrapped_name(name, prefix) == source}
        for name, x in parameters.items():
            if unwrapped_name(name, prefix) == target and id(x) in shared:
                path, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(path), attribute, copy.deepcopy(x))
        del ties[target]


def _is_needed(index: int, files: Sequence[Contents]) -> bool:
    bases = [file for file in files if file.adapter is None]
    by_base = bool(bases) and index not in bases[0].may_lack
    return by_base or any(index in (file.adapter or ()) for file in files)


def _refuse_for_packed(file: Contents, leaves: Sequence[ModelLeaf]) -> None:
    """Raises if the file is a base's, and the model is quantized. Nothing here can quantize or repack it."""
    packed = list(dict.fromkeys(leaf.part_of.path for leaf in leaves if leaf.part_of))
    if packed and file.adapter is None:
        raise CheckpointError(
            f"weights= can't load {file.path} into a model with quantized weights, such as "
            f"{listed(packed, 3)}. Have from_pretrained load and quantize the base, and give weights= "
            "only an adapter's folder."
        )


def _refuse_quantized(file: Contents, leaves: Sequence[ModelLeaf]) -> None:
    """Raises if scales would be dropped, with which weights of a few bits make no sense."""
    scales = [key for key in file.extra if _SCALES.search(key)]
    narrow = [x for index, (x, *_) in file.found.items() if leaves[index].tensor.is_floating_point()]
    narrow = [x for x in narrow if x.dtype.itemsize == 1 or not x.dtype.is_floating_point]
    # Packed weights have keys of their own, such as `qweight`, beside their scales.
    owners = {key.rpartition(".")[0] for key in scales}
    packed = [x for key, x in file.extra.items() if key.rpartition(".")[0] in owners]
    narrow += [x for x in packed if x.dtype.itemsize == 1 or x.dtype == torch.int32]
    if scales and narrow:
        raise CheckpointError(
            f"The weights in {file.path} are quantized to {narrow[0].dtype}, and the model has no place for "
            f"their scales: {listed(scales)}. Load a copy that isn't quantized, or have from_pretrained "
            "dequantize this one, and pass that model without weights=."
        )


def _refuse_unrelated(file: Contents, leaves: Sequence[ModelLeaf]) -> None:
    if not file.found and any(leaf.saved for leaf in leaves):
        raise CheckpointError(
            f"No key in {file.path} matches the model, so nothing would be loaded. It has "
            f"{listed(list(file.extra), 3) or 'no key that the model uses'}, and the model has "
            f"{listed([leaf.names[0] for leaf in leaves], 3)}."
        )


def _refuse_no_base(path: Path, lacking: Sequence[ModelLeaf], model: nn.Module) -> None:
    own = adapter_prefixes(model)
    base = [x.names[0] for x in lacking if x.tensor.is_meta and not f"{x.names[0]}.".startswith(own)]
    if base:
        raise CheckpointError(
            f"{path} holds only an adapter, and its base is on the meta device: {listed(base, 3)}. "
            "Pass weights=[base_folder, adapter_folder]."
        )


def _growth(
    found: Mapping[int, Sequence[StoredTensor]], leaves: Sequence[ModelLeaf], model: nn.Module | None
) -> set[tuple[int, int]]:
    """Returns the stored size and the model's, of each vocabulary that has grown."""
    changed = [
        (leaves[i], x) for i, (x, *_) in found.items() if x.shape and x.shape != leaves[i].tensor.shape
    ]
    sizes = vocabulary_sizes(model) if changed and model is not None else {}
    pairs = {(x.shape[0], sizes[name]) for leaf, x in changed for name in leaf.names if name in sizes}
    return {(old, new) for old, new in pairs if old < new}


def _has_grown(old: Sequence[int], new: Sequence[int], growth: Collection[tuple[int, int]]) -> bool:
    """Returns whether a leaf has gained tokens, and nothing else, after all its stored elements."""
    dims = [dim for dim, (a, b) in enumerate(zip(old, new, strict=False)) if a != b]
    if len(old) != len(new) or len(dims) != 1:
        return False
    return (old[dims[0]], new[dims[0]]) in growth and math.prod(old[: dims[0]]) == 1


def _equal(first: StoredTensor, second: StoredTensor, rank: int, ranks: int) -> bool:
    """Returns whether they have one shape, and this rank's share of their elements is the same."""
    if first.shape != second.shape:
        return False
    start, stop = (first.numel * index // ranks for index in (rank, rank + 1))
    dtype = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
    for low in range(start, stop, _CHUNK):
        chunks = torch.empty(2, min(_CHUNK, stop - low), dtype=dtype, device="cpu")
        for chunk, stored in zip(chunks, (first, second), strict=True):
            read(chunk, stored, [(low, low + len(chunk))])
        if not torch.equal(*chunks.view(torch.uint8)):
            return False
    return True
