"""`load`: each rank reads the records that overlap its own pieces, into new tensors."""

import bisect
import difflib
import logging
import os
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from torch import Tensor

from fshard.errors import CheckpointError, listed, warn
from fshard.errors.arguments import checks_arguments
from fshard.io.checkpoint.index import (
    Box,
    Index,
    Item,
    NamedLeaf,
    Record,
    boxes_held,
    describe,
    files_of,
)
from fshard.io.checkpoint.metadata import read_index
from fshard.io.checkpoint.ranks import RankGroup, wait_for_background
from fshard.io.checkpoint.records import DamageError, read_box, read_value
from fshard.runtime.ranks.signals import uninterrupted
from fshard.runtime.tensors.buffers import empty_like_all
from fshard.trees import Structure, flatten
from fshard.trees.packed import PackedTensor, holds_packed, rebuilt, wrappers_of

T = TypeVar("T")

_REMEDY = "Restore the file from a copy, or load another checkpoint."


@dataclass(frozen=True)
class _RecordRead:
    """A record, and the parts of its box that this rank wants, each with the memory that it goes to."""

    name: str
    record: Record
    targets: Sequence[tuple[Box, Tensor]] = ()


@checks_arguments()
@uninterrupted(CheckpointError)
def load(path: str | os.PathLike[str], like: T) -> T:
    """Returns the checkpoint in `path` as a new tree, laid out as `like`. Every rank must call it.

    Leaves are found by name, so `like` may be on any mesh and policy, and may be a part of what was
    saved: what it leaves out is reported. It is not changed. A meta tensor in it comes back on the CPU.
    Checkpoints that `torch.distributed.checkpoint` wrote load too. Data is verified, and no code from a file
    is run.

    >>> import fshard, tempfile, torch
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fshard.save(folder, {"w": torch.ones(2), "step": 7})
    ...     load(folder, like={"step": 0})
    {'step': 7}
    """
    folder = RankGroup.path(path)
    ranks = RankGroup.of(like, f"load({os.fspath(path)!r})")
    ranks.each(wait_for_background)
    leaves, structure = ranks.leaves(like)
    index, identity = ranks.each(lambda: read_index(folder))
    if len(set(ranks.control.share(identity, ranks.what))) > 1:
        raise CheckpointError(
            f"The ranks see different checkpoints at {folder}. "
            "Use a folder that they share, and that no other job is saving to."
        )
    ranks.each(lambda: _check_containers(folder, index, structure))
    values = ranks.each(lambda: _read_all(folder, index, leaves))
    _check_formats(folder, leaves, values, structure)
    _report_left_out(folder, index, leaves, structure, ranks.leads)
    return _with_classes_of(like, structure.unflatten(values))


def _check_formats(
    folder: Path, leaves: Sequence[NamedLeaf], values: list[Any], structure: Structure
) -> None:
    """Refuses a quantized weight whose parts fit, but were packed in another way, such as fp4 for nf4."""
    for leaf, saved, wrapper in zip(leaves, values, wrappers_of(values, structure), strict=True):
        if wrapper and isinstance(leaf.value, str) and saved != leaf.value:
            raise CheckpointError(
                f"{'.'.join(wrapper[0]) or 'The tensor'} is {saved} in the checkpoint at {folder}, but "
                f"{leaf.value} in `like`. Quantize the model as it was when it was saved."
            )


def _with_classes_of(like: T, loaded: T) -> T:
    """Returns `loaded` with a library's own quantized tensor wherever `like` has one."""
    if not holds_packed(models := flatten(like)[0]):
        return loaded
    kept = {id(x.packing) for x in models if type(x) is PackedTensor}
    leaves, structure = flatten(loaded)
    result: T = structure.unflatten(
        [rebuilt(x) if type(x) is PackedTensor and id(x.packing) not in kept else x for x in leaves]
    )
    return result


def _read_all(folder: Path, index: Index, leaves: Sequence[NamedLeaf]) -> list[Any]:
    _check_leaves(folder, index, leaves)
    tensors = {leaf.name: leaf.value for leaf in leaves if isinstance(leaf.value, Tensor)}
    values: dict[str, Any] = dict(zip(tensors, empty_like_all(list(tensors.values())), strict=True))
    by_file: defaultdict[str, list[_RecordRead]] = defaultdict(list)
    for leaf in leaves:
        for read in _reads(folder, leaf.name, index[leaf.name], values.get(leaf.name)):
            by_file[read.record.file].append(read)
    sizes = files_of(index)
    for name, reads in by_file.items():
        with _open(folder / name, sizes[name]) as stream:
            for read in sorted(reads, key=lambda read: read.record.offset):
                try:
                    if read.targets:
                        _fill(stream, read)
                    else:
                        values[read.name] = read_value(stream, read.record)
                except (DamageError, OSError) as error:
                    raise CheckpointError(
                        f"Can't load {read.name} from {folder / name}: {error}. {_REMEDY}"
                    ) from error
    return [values[leaf.name] for leaf in leaves]


def _check_containers(folder: Path, index: Index, structure: Structure) -> None:
    """Refuses to cut short what grows during a run, such as a history or a `torch.optim` state."""
    names = sorted(index)
    for path, kind, length in structure.containers():
        if not length:
            _refuse_under(folder, index, names, ".".join(path))
        elif issubclass(kind, list | deque):
            _refuse_under(folder, index, names, ".".join((*path, str(length))), itself=True)


def _refuse_under(folder: Path, index: Index, names: Sequence[str], name: str, itself: bool = False) -> None:
    """Raises if anything was saved below `name`. `names` are those of the index, sorted."""
    prefix = name and f"{name}."
    start = bisect.bisect_right(names, prefix) if not name else bisect.bisect_left(names, prefix)
    if (itself and name in index) or (start < len(names) and names[start].startswith(prefix)):
        found = [saved for saved in index if (saved.startswith(prefix) if saved != name else itself)]
        more = f" and {len(found) - 1} more" if len(found) > 1 else ""
        raise CheckpointError(
            f"The checkpoint at {folder} has {found[0]}{more}, which `like` has no place for. Give `like` "
            "the keys and lengths that were saved, or leave that container out. To save something that "
            "grows, use a list of numbers, strings or tuples."
        )


def _report_left_out(
    folder: Path, index: Index, leaves: Sequence[NamedLeaf], structure: Structure, leads: bool
) -> None:
    """Warns of what was saved and not loaded. Asking for one whole entry of the root is only logged."""
    wanted = {leaf.name for leaf in leaves}
    if len(wanted) == len(index):
        return
    entered = {name[:end] for name in wanted for end, letter in enumerate(name) if letter == "."}
    left_out: dict[str, None] = {}  # the largest subtrees of which nothing is wanted
    for name in index:
        if name not in wanted:
            above = (name[:end] for end, letter in enumerate(name) if letter == ".")
            left_out[next((prefix for prefix in above if prefix not in entered), name)] = None
    message = (
        f"The checkpoint at {folder} also has {listed(list(left_out))}, which `like` lacks, so that was not "
        "loaded. To resume a run, give `like` every key that was saved."
    )
    if structure.spec.num_children > 1 or any("." in name for name in left_out):
        warn(message)
    elif leads:
        logging.getLogger("fshard").warning(message)


def _check_leaves(folder: Path, index: Index, leaves: Sequence[NamedLeaf]) -> None:
    if missing := [leaf.name for leaf in leaves if leaf.name not in index]:
        _refuse_under(folder, index, sorted(index), missing[0])
        unused = sorted(index.keys() - {leaf.name for leaf in leaves})
        nearest = difflib.get_close_matches(missing[0], unused, cutoff=0)
        raise CheckpointError(
            f"The checkpoint at {folder} lacks {listed(missing)}. "
            + (f"Its nearest names are {', '.join(nearest)}. " if nearest else "")
            + "Give `like` the keys of the tree that was saved, or some of them."
        )
    for leaf in leaves:
        saved, wanted = index[leaf.name], leaf.item
        if (saved.dtype, saved.shape) != (wanted.dtype, wanted.shape):
            raise CheckpointError(
                f"{leaf.name} is {describe(saved)} in the checkpoint at {folder}, but {describe(wanted)} in "
                "`like`. Load it as it was saved, and convert it afterwards."
            )


def _reads(folder: Path, name: str, item: Item, out: Tensor | None) -> list[_RecordRead]:
    if out is None:
        return [_RecordRead(name, item.records[0])]
    held, reads = boxes_held(out), []
    for record in item.records:
        assert record.box is not None
        targets = [(part, box.select(data, part)) for box, data in held if (part := box.overlap(record.box))]
        if targets:
            reads.append(_RecordRead(name, record, targets))
    if sum(part.numel for read in reads for part, _ in read.targets) != sum(box.numel for box, _ in held):
        raise CheckpointError(
            f"The checkpoint at {folder} holds only a part of {name}. Save it from every rank."
        )
    return reads


def _open(file: Path, size: int) -> BinaryIO:
    if not file.is_file():
        raise CheckpointError(f"{file} is missing from the checkpoint. {_REMEDY}")
    if (found := file.stat().st_size) < size:
        raise CheckpointError(f"{file} is truncated: it has {found} of its {size} bytes. {_REMEDY}")
    return file.open("rb")


def _fill(stream: BinaryIO, read: _RecordRead) -> None:
    box, (first, memory) = read.record.box, read.targets[0]
    assert box is not None
    data = read_box(stream, read.record, memory.dtype, memory if first == box else None)
    for part, target in read.targets:
        if target is not data:
            target.copy_(box.select(data, part))
