"""Everything that the step can reach beyond its arguments, and the check that it is unchanged."""

import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

from torch import Tensor, nn

from fshard.capture.closure.holders import (
    ATOMS,
    CONTAINERS,
    Holder,
    Snapshot,
    children,
    class_data,
    dotted,
    fixed,
    indexed,
    is_users,
    variable,
)
from fshard.capture.origins import is_library
from fshard.compat.frames import in_functional_call, modules_on_other_threads
from fshard.compat.tracing import is_wrapper_subclass, module_registries, module_tables
from fshard.trees.opaque import slots_of

_MAX_OBJECTS = 20_000  # for each walk
_MAX_DEPTH = 8  # steps through anything but a module's children
_MAX_ITEMS = 2_000  # larger containers are mostly data sets: only `search` looks inside them
_MAX_SEARCHED = 200_000  # objects, or items of one container
# Other threads or spies change these, and they hold no state of a step's.
_OPAQUE = (
    *("logging.", "threading.", "queue.", "asyncio.", "concurrent.", "multiprocessing.", "tqdm."),
    "unittest.mock.",
    *("torch.utils.data.dataloader.", "fshard.runtime.ranks.", "fshard.runtime.calls.sharded."),
)

_Visit = tuple[Holder, int, Snapshot | None]  # a place, its depth, and the attributes that it lies within


def other_threads_run_users_code() -> bool:
    names = (f"{name}." for name in modules_on_other_threads())
    return any(is_users(name) and not name.startswith(_OPAQUE) for name in names)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


class Reach:
    """`on_object` is told of each object. If `presume_calls`, every function is taken to run."""

    def __init__(
        self, on_object: Callable[[str, object], None] = lambda name, item: None, presume_calls: bool = False
    ) -> None:
        self.places: dict[int, list[Holder]] = {}  # of each object, by its id
        self.seen: dict[int, object] = {}
        self.modules: list[nn.Module] = []
        self.modes: list[bool] = []  # of each module
        self.tables: dict[nn.Module, list[Snapshot]] = {}
        self.snapshots: list[Snapshot] = []
        self.namespaces: dict[int, Snapshot] = {}
        self.lent: set[int] = set()  # ids of what was first seen in `functional_call`, which swaps tensors
        self._on_object, self._presume_calls = on_object, presume_calls
        self._data_of = cache(class_data)
        self._queue: deque[_Visit] = deque()
        self._postponed: list[_Visit] = []
        self._names: dict[str, None] = {}  # that running functions mention
        self._python_modules: list[types.ModuleType] = []
        self._variables: set[tuple[int, str]] = set()

    def walk(self, name: str, root: object, skip: Collection[int] = ()) -> None:
        self._queue.append((fixed(name, root), 0, None))
        self._drain(skip=skip)

    def enter(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Walks the globals of a function that is about to run."""
        self._mention(code, namespace)
        self._drain()

    def search(self, tensors: Iterable[Tensor]) -> None:
        """Looks where the walks stopped short, if they missed one of the tensors."""
        if any(id(tensor) not in self.places for tensor in tensors):
            self._queue.extend(self._postponed)
            self._postponed = []
            self._drain(thorough=True)

    def holders_of(self, item: object) -> list[Holder]:
        return [holder for holder in self.places.get(id(item), ()) if holder.read() is item]

    def _mention(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        if is_library(code.co_filename) or not is_users(namespace.get("__name__")):
            return
        names = dict.fromkeys(_names_in(code))
        self._names |= names
        self._add_variables("", namespace, names)
        for module in self._python_modules:
            self._add_variables(module.__name__, vars(module), names)
        for name in filter(sys.modules.__contains__, names):  # it may import them
            self._queue.append((fixed(name, sys.modules[name]), 0, None))

    def _add_variables(self, prefix: str, namespace: dict[str, Any], names: Iterable[str]) -> None:
        if id(namespace) not in self.namespaces:
            self.namespaces[id(namespace)] = self._snapshot(namespace, prefix, dotted, None)
        for name in filter(namespace.__contains__, names):
            if (id(namespace), name) not in self._variables:
                self._variables.add((id(namespace), name))
                self._queue.append((variable(dotted(prefix, name), namespace, name), 0, None))

    def _drain(self, thorough: bool = False, skip: Collection[int] = ()) -> None:
        budget = len(self.seen) + (_MAX_SEARCHED if thorough else _MAX_OBJECTS)
        lent = bool(self._queue) and in_functional_call()
        while self._queue and len(self.seen) < budget:
            visit = holder, depth, home = self._queue.popleft()
            item: Any = holder.read()
            if isinstance(item, ATOMS) or (id(item) in skip and not isinstance(item, Tensor)):
                continue
            if id(item) in self.seen:
                self.places[id(item)].append(holder)
                continue
            size = len(item) if type(item) in (*CONTAINERS, set) or isinstance(item, dict) else 0
            if size > _MAX_SEARCHED:
                continue
            if not thorough and not isinstance(item, Tensor) and (depth > _MAX_DEPTH or size > _MAX_ITEMS):
                self._postponed.append(visit)
                if size and not isinstance(item, tuple):
                    self._snapshot(item, holder.name, indexed, home)
                continue
            self.seen[id(item)], self.places[id(item)] = item, [holder]
            if lent:
                self.lent.add(id(item))
            if not isinstance(item, Tensor):
                self._open(holder, item, depth, home)
        self._postponed += self._queue
        self._queue.clear()

    def _open(self, holder: Holder, item: Any, depth: int, home: Snapshot | None) -> None:
        if isinstance(item, types.ModuleType):
            if is_users(vars(item).get("__name__", "builtins")):
                self._python_modules.append(item)
                self._add_variables(item.__name__, vars(item), self._names)
            return
        kind = item if isinstance(item, type) else type(item)
        if f"{kind.__module__}.".startswith(_OPAQUE) or (kind is item and not is_users(kind.__module__)):
            return
        self._on_object(holder.name, item)
        if self._presume_calls and isinstance(item, types.FunctionType):
            self._mention(item.__code__, item.__globals__)
        home = self._record(holder.name, item, home)
        depth = 0 if isinstance(item, nn.Module) else depth
        self._queue.extend((child, depth + 1, home) for child in children(holder, item, self._data_of))

    def _record(self, name: str, item: Any, home: Snapshot | None) -> Snapshot | None:
        """Takes the item's snapshots. Returns the home of its parts."""
        if isinstance(item, nn.Module):
            own, *others = module_tables(item)
            home = self._snapshot(own, name, dotted, None)
            self.tables[item] = [home, *(self._snapshot(table, name, dotted, home) for table in others)]
            self.modules.append(item)
            self.modes.append(item.training)
            return home
        if isinstance(item, type):
            return self._snapshot(item, item.__name__, dotted, None)
        if isinstance(item, types.FunctionType):
            for key, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
                self._snapshot(cell, key, lambda key, _: key, None)
            self._snapshot(vars(item), item.__name__, dotted, None)
            return None
        if isinstance(item, (dict, list, deque, set)):
            self._snapshot(item, name, indexed, home)
        elif slots_of(type(item)):
            home = self._snapshot(item, name, dotted, None)
        if isinstance(attributes := getattr(item, "__dict__", None), dict):
            home = self._snapshot(attributes, name, dotted, None)
        return home

    def _snapshot(
        self, owner: object, name: str, spell: Callable[[str, Any], str], home: Snapshot | None
    ) -> Snapshot:
        self.snapshots.append(Snapshot(owner, name, spell, home))
        return self.snapshots[-1]


def _kind(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.dtype, x.is_contiguous() or x.stride(), x.requires_grad


def _size(item: Any) -> int | None:
    """A dict's numbers and strings don't count, since adding one moves no other entry."""
    if isinstance(item, dict):
        return sum(not isinstance(entry, ATOMS) for entry in dict.values(item))
    return len(item) if isinstance(item, CONTAINERS) else None


def _ancestors(holders: Iterable[Holder]) -> list[Holder]:
    found: dict[int, Holder] = {}
    for holder in holders:
        parent = holder.parent
        while parent is not None and id(parent) not in found:
            found[id(parent)], parent = parent, parent.parent
    return list(found.values())


def validity(reach: Reach, tensors: Sequence[tuple[Tensor, list[Holder]]]) -> Callable[[], bool]:
    """For the tensors that the graph reads, each with all its holders: the step may read any of them."""
    modules, modes = list(reach.modules), list(reach.modes)
    links = [(place, module) for module in modules for place in reach.holders_of(module)]
    kinds = [(holders[0], _kind(tensor), tensor.is_meta) for tensor, holders in tensors]
    twins = [(holders[0], other) for _, holders in tensors for other in holders[1:]]
    sizes = []
    for parent in _ancestors([*(place for place, _ in links), *(h for _, hs in tensors for h in hs)]):
        item = parent.read()
        if (size := _size(item)) is not None:
            sizes.append((parent, size))
        if not isinstance(item, (type, nn.Module)):
            twins += [(parent, other) for other in reach.holders_of(item) if other is not parent]
    registries = [table for module in modules for table in module_registries(module)]
    empty, filled = [table for table in registries if not table], [table for table in registries if table]
    keys = list(chain.from_iterable(filled))

    def still_valid() -> bool:
        if any(place.read() is not module for place, module in links):
            return False
        if [module.training for module in modules] != modes:
            return False
        if any(empty) or list(chain.from_iterable(filled)) != keys:
            return False
        for holder, kind, was_meta in kinds:
            now = holder.read()
            if not isinstance(now, Tensor) or is_wrapper_subclass(now) or _kind(now) != kind:
                return False
            if now.is_meta and not was_meta:  # a trace of a meta tensor is only for plans, and stays good
                return False
        if any(one.read() is not other.read() for one, other in twins):
            return False
        return all(_size(holder.read()) == size for holder, size in sizes)

    return still_valid
