"""`save`: each rank writes a new file, and then the first rank publishes them all at once."""

import io
import os
import pickle
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, overload

import torch
from torch import Tensor

from fshard.errors import CheckpointError, MeshError, listed, warn
from fshard.errors.arguments import checks_arguments
from fshard.io.checkpoint.folder import Transaction, data_file, make_folder
from fshard.io.checkpoint.index import Box, Index, NamedLeaf, Record, boxes_held
from fshard.io.checkpoint.ranks import RankGroup, start_in_background, wait_for_background
from fshard.io.checkpoint.records import DamageError, Payload, pack, unpack, write_file
from fshard.runtime.ranks.signals import HOW_TO_STOP, uninterrupted
from fshard.runtime.tensors.checksums import checksum, crc32, on_host
from fshard.runtime.tensors.donated import GONE
from fshard.runtime.tensors.flat_shard import VIEWED, TensorSpec
from fshard.runtime.tensors.values import is_donated

Share = list[tuple[str, Payload]]
"""What one rank writes, by the name of the leaf."""

_COMPARED_BYTES = 1 << 16  # a plain tensor up to this, such as a generator's state, is compared between ranks


@overload
def save(path: str | os.PathLike[str], tree: object, *, block: Literal[True] = True) -> None: ...
@overload
def save(path: str | os.PathLike[str], tree: object, *, block: Literal[False]) -> Future[None]: ...
@overload
def save(path: str | os.PathLike[str], tree: object, *, block: bool) -> Future[None] | None: ...
@checks_arguments()
@uninterrupted(CheckpointError, nests=False)
def save(path: str | os.PathLike[str], tree: object, *, block: bool = True) -> Future[None] | None:
    """Writes a tree of tensors and Python values to the folder `path`. Every rank must call it.

    Whenever a rank is killed, `path` holds all of the old checkpoint or all of the new. Plain
    tensors and Python values are taken from rank 0, with a warning if the ranks' differ.

    With `block=False` it copies this rank's share to the CPU and returns a future. If that fails and
    is never read, the next `save` or `load` raises its error, or else the process exits with it.

    >>> import fshard, tempfile, torch
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(folder, {"w": torch.ones(2), "step": 7})
    ...     fshard.load(folder, {"w": torch.empty(2), "step": 0})
    {'w': tensor([1., 1.]), 'step': 7}
    """
    folder = RankGroup.path(path)
    ranks = RankGroup.of(tree, f"save({os.fspath(path)!r}{'' if block else ', block=False'})")
    ranks.each(wait_for_background)
    leaves, _ = ranks.leaves(tree)
    share = ranks.each(lambda: _share(leaves, ranks.leads, snapshot=not block))
    ranks.check_one_step(leaves)
    differing = ranks.differing([_fingerprint(leaf) for leaf in leaves]) if ranks.control.size > 1 else []
    index, future = {leaf.name: leaf.item for leaf in leaves}, None
    if block:
        _write(ranks, folder, index, share)
    else:
        aside = replace(ranks, control=ranks.control.aside())
        future = start_in_background(lambda: _write(aside, folder, index, share))
    if differing:  # last, since warnings may be errors
        warn(
            f"The ranks differ in {listed([leaves[i].name or 'the value' for i in differing])}, but save "
            "keeps rank 0's, which every rank will load. To keep each rank's own, such as its position in "
            "the data, save fshard.from_local(torch.tensor([value]), mesh), or a list of all the ranks' "
            "values from torch.distributed.all_gather_object."
        )
    return future


def check_data(leaf: NamedLeaf) -> None:
    """Raises unless the tensor has values."""
    if is_donated(leaf.value):
        raise CheckpointError(f"{leaf.name} {GONE}. Save the value that the step returned. {HOW_TO_STOP}")
    if leaf.value.is_meta:
        raise CheckpointError(f"{leaf.name} is on the meta device, so it has no values to save.")


def _share(leaves: Sequence[NamedLeaf], leads: bool, snapshot: bool) -> Share:
    share: Share = []
    for number, leaf in enumerate(leaves):
        x = leaf.value
        if not isinstance(x, Tensor):
            share += [(leaf.name, _packed(leaf))] if leads else []
            continue
        check_data(leaf)
        if not x.numel():
            empty = torch.empty(x.shape, dtype=x.dtype, device="cpu")
            share += [(leaf.name, (Box.whole(tuple(x.shape)), empty))] if leads else []
        elif leads if leaf.spec is None else _writes(leaf.spec, number):
            for box, data in boxes_held(x):
                share.append((leaf.name, (box, on_host(data, copy=True) if snapshot else data)))
    return share


def _writes(spec: TensorSpec, turn: int) -> bool:
    """Returns whether this rank writes its piece. Replicas take turns, on the sub-mesh that has rank 0."""
    comm, layout = spec.comm, spec.layout
    cut = {*layout.split_axes, *(layout.slot.segment.axes if layout.slot else ())}
    replicas = [axis for axis in range(comm.shape.ndim) if axis not in cut]
    return comm.holds_first and comm.shape.index(replicas, comm.coords) == turn % comm.shape.count(replicas)


def _packed(leaf: NamedLeaf) -> bytes:
    """Packs a Python value. One that `load` would refuse is refused now, while the run can be saved."""
    kind = type(leaf.value).__name__
    try:
        data = pack(leaf.value)
        unpack(io.BytesIO(data))
    except (DamageError, pickle.PicklingError, AttributeError, TypeError) as error:
        raise CheckpointError(
            f"{leaf.name or 'The tree'}, a {kind}, could not be loaded again: {error}. "
            "Convert it to numbers, strings or tensors."
        ) from error
    return data


def _fingerprint(leaf: NamedLeaf) -> int | None:
    """Returns a checksum of a leaf that is taken from rank 0, unless it is a parameter or a large tensor."""
    x = leaf.value
    if isinstance(x, Tensor):
        compared = leaf.spec is None and x.nbytes <= _COMPARED_BYTES and x.untyped_storage() not in VIEWED
        return checksum(x) if compared else None
    with suppress(Exception):  # only rank 0's has to pickle
        return crc32(_CanonicalPickler.dumps(x))
    return None


class _CanonicalPickler(pickle.Pickler):
    """Gives equal values the same bytes in every process, whatever they share and however sets are hashed."""

    @classmethod
    def dumps(cls, value: object) -> bytes:
        pickler = cls(stream := io.BytesIO())
        pickler.fast = True  # no memo
        pickler.dump(value)
        return stream.getvalue()

    def persistent_id(self, obj: object) -> list[bytes] | None:
        return sorted(map(self.dumps, obj)) if isinstance(obj, set | frozenset) else None


def _write(ranks: RankGroup, folder: Path, index: Index, share: Share) -> None:
    transactions: list[Transaction] = []  # the first rank's
    try:
        ranks.each(lambda: transactions.append(Transaction(folder)) if ranks.leads else None)
        token = ranks.control.share(transactions[0].token if transactions else "", ranks.what)[0]
        records = ranks.each(lambda: _write_share(data_file(folder, token, ranks.control.index), share))
        written = ranks.control.collect(records, ranks.what)
        ranks.each(lambda: transactions[0].publish(_with_records(index, written)) if transactions else None)
    except MeshError:
        for transaction in transactions:
            transaction.expect_stragglers()
        raise
    finally:
        share.clear()
        for transaction in transactions:
            transaction.release()
    ranks.agree(())  # no rank goes on while old files are still being deleted


def _write_share(file: Path, share: Share) -> list[tuple[str, Record]]:
    if not share:
        return []
    try:
        make_folder(file.parent)
        records = write_file(file, (payload for _, payload in share))
    except OSError as error:
        raise CheckpointError(
            f"Writing {file} failed: {error.strerror or error}. Any earlier checkpoint there is intact."
        ) from error
    return [(name, record) for (name, _), record in zip(share, records, strict=True)]


def _with_records(index: Index, written: Sequence[Sequence[tuple[str, Record]]]) -> Index:
    found: dict[str, list[Record]] = {name: [] for name in index}
    for records in written:
        for name, record in records:
            found[name].append(record)
    for name, item in index.items():
        if item.dtype and sum(r.box.numel for r in found[name] if r.box) != Box.whole(item.shape).numel:
            raise CheckpointError(
                f"The ranks' pieces of {name} don't make up one tensor. Use one mesh for it."
            )
    return {name: replace(item, records=tuple(found[name])) for name, item in index.items()}
