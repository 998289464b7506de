"""Tells whether a stretch of a step has left Python's state as it found it, so that it would run alike again.

A change doesn't count if the step never reads what has changed, such as a counter of traces or a log.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import Tensor

from fshard.capture.closure.frozen import Generators
from fshard.capture.closure.holders import ABSENT, Snapshot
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
    """Watches one stretch of a step at a time."""

    def __init__(self, closure: ClosureWatcher) -> None:
        self._closure = closure
        self._excused: dict[tuple[int, Any], tuple[object, object]] = {}  # an entry's owner and new value
        self._snapshots: list[Snapshot] = []
        self._objects: list[tuple[object, object]] = []  # those that have no entries, each with its state
        self._known = 0  # how many snapshots the step's own walks had taken
        self._generators = Generators()

    def begin(self, roots: Sequence[object]) -> None:
        """Notes the state of what the step closes over, and of what it has made that `roots` lead to."""
        closed, made = self._closure.reach, Reach()
        with _unseen():
            changed = [item for snapshot in closed.snapshots for item in snapshot.changes().values()]
            for root in (*roots, *changed):
                made.walk("", root, skip=closed.seen)
            self._known, self._generators = len(closed.snapshots), Generators()
            self._snapshots = [*made.snapshots, *(Snapshot(x.owner, "", x.spell) for x in closed.snapshots)]
            self._objects = []
            for key, item in chain(closed.seen.items(), made.seen.items()):
                self._generators.see(str(key), item)
                if isinstance(item, Tensor) or key not in closed.seen:
                    self._objects.append((item, _state_of(item)))

    def is_steady(self) -> bool:
        """Returns whether all that matters is as it was at `begin`."""
        closure = self._closure
        with _unseen():
            before = {id(snapshot.owner): snapshot.before for snapshot in reversed(closure.reach.snapshots)}
            excused = [
                self._excuse(snapshot, key, item, before.get(id(snapshot.owner)))
                for snapshot in (*self._snapshots, *closure.reach.snapshots[self._known :])
                for key, item in snapshot.changes().items()
            ]
            return all(excused) and not (
                any(_state_of(item) != state for item, state in self._objects)
                or self._generators.drawn(lambda _: True)
                or closure.drawn()
                or closure.reads.iterators()
                or any(advance.is_contents for advance in closure.reads.advances())
            )

    def has_read_back(self) -> bool:
        """Returns whether the step has since read an entry whose change was taken not to matter."""
        records = self._closure.reads.records
        return any(records.has_read(owner, key) for (_, key), (owner, _) in self._excused.items())

    def _excuse(self, snapshot: Snapshot, key: Any, item: object, before: dict[Any, Any] | None) -> bool:
        """Returns whether the change of an entry can't matter. `before` has the entries before the step.

        Reads are followed only for what the step closes over, and has not assigned itself.
        """
        owner, old = snapshot.owner, snapshot.before.get(key, ABSENT)
        if before is None or isinstance(old, Tensor) or self._closure.reads.records.has_read(owner, key):
            return False
        _, expected = self._excused.get((id(owner), key), (owner, before.get(key, ABSENT)))
        if old is not expected and item is not expected:
            return False
        self._excused[id(owner), key] = owner, item
        return True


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
