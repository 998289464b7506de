"""The places in which an object holds others, and the snapshots that find and undo assignments to them."""

import functools
import gc
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fshard.compat.attributes import HOOK
from fshard.compat.fakes import is_fake
from fshard.compat.tracing import MODULE_INTERNALS, MODULE_TABLES, module_tables
from fshard.trees.opaque import slots_of

ATOMS = (str, bytes, int, float, type(None))
CONTAINERS = (dict, list, tuple, deque)
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"torch", "optree", "fshard", "numpy"}


@dataclass(frozen=True, slots=True)
class Holder:
    """A place that holds an object: an entry, a variable or an attribute of what `parent` holds."""

    name: str
    parent: "Holder | None"
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], None] | None = None

    def read(self) -> object:
        try:
            return self.get(self.parent and self.parent.read())
        except (LookupError, AttributeError, TypeError, ValueError):
            return None

    def write(self, item: object) -> None:
        if self.put:
            self.put(self.parent and self.parent.read(), item)


def is_users(module_name: object) -> bool:
    """Returns whether the variables and classes of this Python module may hold a step's state."""
    return str(module_name).partition(".")[0] not in _LIBRARIES


def dotted(name: str, key: object) -> str:
    return f"{name}.{key}".removeprefix(".")


def indexed(name: str, key: object) -> str:
    return f"{name}[{key!r}]" if isinstance(key, ATOMS) else f"{name}[...]"


def fixed(name: str, item: object) -> Holder:
    return Holder(name, None, lambda _: item)


def variable(name: str, namespace: dict[str, Any], key: str) -> Holder:
    return Holder(name, None, lambda _: namespace[key], lambda _, x: namespace.update({key: x}))


def _entry(name: str, parent: Holder, key: Any, table: Callable[[Any], Any]) -> Holder:
    def get(owner: Any) -> Any:
        entries = table(owner)
        return dict.get(entries, key) if isinstance(entries, dict) else entries[key]  # adds no default

    return Holder(name, parent, get, lambda owner, x: table(owner).__setitem__(key, x))


def _member(name: str, module: nn.Module, table: str, key: str) -> Holder:
    """Returns a holder that is read at once, however deep the module lies.

    A trace is invalid once a module is replaced.
    """
    return Holder(
        name,
        None,
        lambda _: getattr(module, table)[key],
        lambda _, x: getattr(module, table).update({key: x}),
    )


def _attribute(name: str, parent: Holder, key: str) -> Holder:
    return Holder(name, parent, lambda owner: getattr(owner, key), lambda owner, x: setattr(owner, key, x))


def _inherited(name: str, parent: Holder, key: str) -> Holder:
    """Returns a read-only holder: an assignment would hide the class's attribute, and not replace it."""
    return Holder(name, parent, lambda owner: getattr(owner, key))


def class_data(kind: type) -> list[str]:
    """Returns the names of the class attributes, inherited ones too, that may lead to a tensor."""
    members = {
        key: member
        for base in reversed(kind.__mro__)
        if is_users(base.__module__)
        for key, member in vars(base).items()
    }
    return [
        key
        for key, member in members.items()
        if not (isinstance(member, ATOMS) or hasattr(type(member), "__get__") or key.startswith("__"))
    ]


def children(holder: Holder, item: Any, data_of: Callable[[type], list[str]]) -> Iterator[Holder]:
    """Yields the holders in `item`, which `holder` holds. `data_of` is `class_data`, with a cache."""
    if isinstance(item, types.FunctionType):
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            yield _attribute(name, fixed(name, cell), "cell_contents")
        if item.__defaults__ or item.__kwdefaults__:
            yield fixed("defaults", (item.__defaults__, item.__kwdefaults__))
    elif isinstance(item, types.MethodType):
        yield from (fixed("self", item.__self__), fixed("", item.__func__))
    elif isinstance(item, functools.partial):
        yield from (fixed("", item.func), fixed("args", item.args), fixed("keywords", item.keywords))
    elif isinstance(item, types.MappingProxyType):
        yield Holder(holder.name, holder, lambda proxy: gc.get_referents(proxy)[0])
    elif isinstance(item, type):
        yield from _in_class(holder, item, data_of(item))
        return
    elif isinstance(item, CONTAINERS):
        for index, child in list(dict.items(item) if isinstance(item, dict) else enumerate(item)):
            if not isinstance(child, ATOMS):
                yield _entry(indexed(holder.name, index), holder, index, lambda owner: owner)
    if type(item) not in CONTAINERS:
        yield from _in_instance(holder, item, data_of(type(item)))


def _in_class(holder: Holder, kind: type, data: list[str]) -> Iterator[Holder]:
    for key in data:
        yield (_attribute if key in vars(kind) else _inherited)(dotted(kind.__name__, key), holder, key)
    for member in list(vars(kind).values()):
        if isinstance(member, property):
            yield from (fixed("", member.fget), fixed("", member.fset))
        elif isinstance(member, (staticmethod, classmethod)):
            yield fixed("", member.__func__)
        elif isinstance(member, types.FunctionType):
            yield fixed("", member)
    for base in kind.__bases__:
        yield fixed("", base)


def _in_instance(holder: Holder, item: Any, data: list[str]) -> Iterator[Holder]:
    own = getattr(item, "__dict__", {})
    if isinstance(item, nn.Module):
        for attribute, table in zip(MODULE_TABLES, module_tables(item), strict=True):
            for key, child in list(table.items()):
                internal = key in MODULE_TABLES or (key in MODULE_INTERNALS and not child)
                if not (internal or isinstance(child, ATOMS)):
                    yield _member(dotted(holder.name, key), item, attribute, key)
        holder = fixed(holder.name, item)
    else:
        for key, child in list(own.items()):
            if not isinstance(child, ATOMS):
                yield _entry(dotted(holder.name, key), holder, key, vars)
        for key in slots_of(type(item)):
            yield _attribute(dotted(holder.name, key), holder, key)
    for key in data:
        if key not in own:
            yield _inherited(dotted(holder.name, key), holder, key)
    if is_users(type(item).__module__):
        yield fixed("", type(item))


ABSENT = object()


@dataclass(eq=False, slots=True)
class Snapshot:
    """One level of a container, a class, a closure's cell, or an object with slots."""

    owner: Any
    name: str
    spell: Callable[[str, Any], str]  # an entry's name, from `name` and its key
    enclosing: "Snapshot | None" = None  # the attributes of the nearest object that has `owner`
    before: dict[Any, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.before = entries_of(self.owner)

    def changes(self) -> dict[Any, object]:
        """Returns what each entry that was added, replaced or removed holds now."""
        now = entries_of(self.owner)
        added = {key: item for key, item in now.items() if self.before.get(key, ABSENT) is not item}
        return added | {key: ABSENT for key in self.before if key not in now}

    def assign(self, key: Any, item: object) -> None:
        if isinstance(self.owner, (list, deque)):
            self.owner[key] = item
        else:
            _assign(self.owner, key, item)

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
            if not is_fake(old := self.before.get(key, ABSENT)):
                _assign(owner, key, old)


def entries_of(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, dict):
        return dict(OrderedDict.items(owner) if isinstance(owner, OrderedDict) else dict.items(owner))
    if isinstance(owner, (list, deque, set)):
        return dict(enumerate(owner))
    if isinstance(owner, type):
        return {key: member for key, member in vars(owner).items() if key != HOOK}
    entries = {}
    for key in ["cell_contents"] if isinstance(owner, types.CellType) else slots_of(type(owner)):
        try:
            entries[key] = object.__getattribute__(owner, key)
        except (AttributeError, ValueError):
            continue
    return entries


def _assign(owner: Any, key: Any, item: object) -> None:
    """Sets or deletes an entry, going around the owner's own methods, which may refuse."""
    base: Any = next((kind for kind in (OrderedDict, dict, type) if isinstance(owner, kind)), object)
    if isinstance(owner, dict):
        put, remove = base.__setitem__, base.__delitem__
    else:
        put, remove = base.__setattr__, base.__delattr__
    if item is ABSENT:
        remove(owner, key)
    else:
        put(owner, key, item)
