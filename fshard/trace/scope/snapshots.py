"""What an object held before the step ran, so that the step's assignments can be found and undone."""

import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from fshard.compat.tracing import is_fake
from fshard.trees.opaque import slots_of

_ABSENT = object()


@dataclass(eq=False, slots=True)
class Snapshot:
    """One level of a container, a class, a closure's cell, or an object with slots."""

    owner: Any
    name: str
    spell: Callable[[str, Any], str]  # an entry's name, from `name` and its key
    home: "Snapshot | None" = None  # the attributes of the nearest object that `owner` is a part of
    before: dict[Any, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.before = _entries(self.owner)

    def changes(self) -> dict[Any, object]:
        """What each entry that was added, replaced or removed holds now."""
        now = _entries(self.owner)
        added = {key: item for key, item in now.items() if self.before.get(key, _ABSENT) is not item}
        return added | {key: _ABSENT for key in self.before if key not in now}

    def undo(self, keys: Iterable[Any] | None = None) -> None:
        """Puts back these entries, or all. A sequence is put back whole, unless it has only grown."""
        owner, changes = self.owner, self.changes()
        if keys is not None and isinstance(owner, (list, deque)) and changes.keys().isdisjoint(self.before):
            for key in sorted(changes.keys() & set(keys), reverse=True):
                del owner[key]
            return
        if changes and isinstance(owner, (list, deque, set)):
            owner.clear()
            (owner.update if isinstance(owner, set) else owner.extend)(self.before.values())
            return
        for key in changes if keys is None else filter(changes.__contains__, keys):
            if not is_fake(old := self.before.get(key, _ABSENT)):
                _assign(owner, key, old)


def _entries(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, dict):
        return dict(dict.items(owner))
    if isinstance(owner, (list, deque, set)):
        return dict(enumerate(owner))
    if isinstance(owner, type):
        return dict(vars(owner))
    entries = {}
    for key in ["cell_contents"] if isinstance(owner, types.CellType) else slots_of(type(owner)):
        try:
            entries[key] = object.__getattribute__(owner, key)
        except (AttributeError, ValueError):
            continue
    return entries


def _assign(owner: Any, key: Any, item: object) -> None:
    """Goes around the owner's own methods, which may refuse."""
    base: Any = next((kind for kind in (OrderedDict, dict, type) if isinstance(owner, kind)), object)
    if isinstance(owner, dict):
        put, remove = base.__setitem__, base.__delitem__
    else:
        put, remove = base.__setattr__, base.__delattr__
    if item is _ABSENT:
        remove(owner, key)
    else:
        put(owner, key, item)
