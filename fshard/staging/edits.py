"""A step's changes to its arguments' containers, such as `state["n"] = ...`, replayed on each call."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any

from fshard.errors import TraceError
from fshard.trees import one_level

Address = tuple[Hashable, ...]


@dataclass(frozen=True)
class Kept:
    """Stands for the object that the caller had at this address."""

    address: Address


def _walk(
    tree: object, address: Address = ()
) -> Iterator[tuple[Address, object, dict[Hashable, Any] | None]]:
    level = one_level(tree)
    yield address, tree, level and level[0]
    for key, child in level[0].items() if level else ():
        yield from _walk(child, (*address, key))


class EditWatcher:
    def __init__(self, tree: object) -> None:
        self._before = list(_walk(tree))

    def edits(self) -> dict[Address, dict[Hashable, Any]]:
        """The new children of each container that has changed."""
        edits = {}
        for address, container, old in self._before:
            level = None if old is None else one_level(container)
            if old is None or level is None:
                continue
            kept = {key for key, child in level[0].items() if key in old and old[key] is child}
            if list(level[0]) != list(old) or len(kept) != len(old):
                edits[address] = {
                    k: Kept((*address, k)) if k in kept else child for k, child in level[0].items()
                }
        return edits


def locate(tree: object, addresses: Sequence[Address]) -> dict[Address, object]:
    """The tree's objects, for `replay`. It refuses to edit a container that the trace saw as two."""
    objects = {address: found for address, found, _ in _walk(tree)}
    counts = Counter(map(id, objects.values()))
    for address in addresses:
        if counts[id(objects[address])] > 1:
            raise TraceError(
                f"The step edits the {type(objects[address]).__name__} in argument "
                f"{'.'.join(map(str, address[1:]))}, which it is also given in another place. Pass a copy."
            )
    return objects


def replay(
    objects: Mapping[Address, object], addresses: Sequence[Address], edits: Sequence[Mapping[Hashable, Any]]
) -> None:
    for address, edit in zip(addresses, edits, strict=True):
        container = objects[address]
        children = {
            key: objects[child.address] if isinstance(child, Kept) else child for key, child in edit.items()
        }
        if isinstance(container, MutableSequence):
            container.clear()
            container.extend(children.values())
        elif dataclasses.is_dataclass(container):
            for key, child in children.items():
                setattr(container, str(key), child)
        elif isinstance(container, MutableMapping):
            container.clear()
            container.update(children)
