"""Tells whether a stretch of a step has left Python's state as it found it, so that it would run alike again.

A change doesn't count if the step never reads what has changed, such as a counter of traces or a log.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from fshard.capture.closure.frozen import Generators
from fshard.capture.closure.holders import Snapshot
from fshard.capture.closure.objects import array_size, is_blind_iterator, position_of
from fshard.capture.closure.reach import Reach
from fshard.capture.closure.records import CONTENTS
from fshard.capture.closure.watcher import ClosureWatcher
from fshard.compat.attributes import Unheard
from fshard.compat.fakes import geometry_of, is_fake
from fshard.compat.frames import Unwatched
from fshard.compat.tensors import innermost, storage_id
from fshard.compat.tracing import no_function_modes


@contextmanager
def _unseen() -> Iterator[None]:
    with Unwatched(), Unheard(), no_function_modes():
        yield


class Steadiness:
    """Watches a step from when it is made. `roots` are what the stretch is given."""

    def __init__(self, closure: ClosureWatcher, roots: Sequence[object]) -> None:
        self._closure, closed, made = closure, closure.reach, Reach()
        self._excused: list[tuple[object, object]] = []  # the owners and keys of changes that don't matter
        with _unseen():
            assigned = [item for snapshot in closed.snapshots for item in snapshot.changes().values()]
            for root in (*roots, *assigned):
                made.walk("", root, skip=closed.seen)
            self._made, self._known, self._generators = made.seen, len(closed.snapshots), Generators()
            self._snapshots = [*made.snapshots, *(Snapshot(x.owner, "", x.spell) for x in closed.snapshots)]
            for key, item in made.seen.items():
                self._generators.see(str(key), item)
            tensors = (item for item in closed.seen.values() if isinstance(item, Tensor))
            self._objects = [(item, _state_of(item)) for item in (*tensors, *made.seen.values())]

    def is_steady(self) -> bool:
        """Returns whether all that matters is as it was."""
        closure = self._closure
        with _unseen():
            closed = {id(snapshot.owner) for snapshot in closure.reach.snapshots}
            changed = [
                (snapshot, key)
                for snapshot in (*self._snapshots, *closure.reach.snapshots[self._known :])
                for key in snapshot.changes()
            ]
            if any(
                id(snapshot.owner) not in closed or self._matters(snapshot, key) for snapshot, key in changed
            ):
                return False  # reads are followed only in what the step closes over
            self._excused = [(snapshot.owner, key) for snapshot, key in changed]
            return not (
                any(_state_of(item) != state for item, state in self._objects)
                or closure.drawn()
                or closure.reads.iterators()
                or self._generators.drawn(lambda owner: id(owner) in self._made)
                or any(advance.is_contents for advance in closure.reads.advances())
            )

    def _matters(self, snapshot: Snapshot, key: Any) -> bool:
        is_tensor = isinstance(snapshot.before.get(key), Tensor)  # to replace one is to write to it
        return is_tensor or self._closure.reads.records.has_read(snapshot.owner, key)

    def has_read_back(self) -> bool:
        """Returns whether the step has since read an entry whose change was taken not to matter."""
        return any(self._closure.reads.records.has_read(owner, key) for owner, key in self._excused)


def _state_of(item: Any) -> object:
    """Returns what changes with an object that has no entries. It equals nothing if there is no telling."""
    if isinstance(item, Tensor):
        tensor = innermost(item)
        memory = (storage_id(tensor), geometry_of(tensor)) if is_fake(tensor) else None
        return memory, tensor.requires_grad, id(tensor.grad) if tensor.is_leaf else None
    if is_blind_iterator(type(item)):
        position = position_of(item)
        return object() if position is None else position
    return None if array_size(item) is None else CONTENTS.key(item)
