"""Walks the objects that a step can reach beyond its arguments.

It notes the holders of each object, and takes a snapshot of each one that the step could assign to. The walk
is breadth first and bounded, since a step's globals may lead to a whole data set.
"""

import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fshard.capture.closure.holders import (
    ATOMS,
    CONTAINERS,
    Holder,
    Snapshot,
    children,
    class_data,
    dotted,
    entries_of,
    fixed,
    indexed,
    is_users,
    variable,
)
from fshard.capture.origins import is_library
from fshard.compat.frames import in_functional_call, stacks_of_other_threads
from fshard.compat.tracing import module_tables
from fshard.trees.opaque import slots_of

_MAX_OBJECTS = 20_000  # for each walk
_MAX_DEPTH = 8  # links through anything but a module's children
_MAX_ITEMS = 2_000  # larger containers are mostly data sets: only `search` looks inside them
MAX_SEARCHED = 200_000  # objects, or items of one container
# Other threads or spies change these, and they hold no state of a step's.
_OPAQUE = (
    *("logging.", "threading.", "queue.", "asyncio.", "concurrent.", "multiprocessing.", "tqdm."),
    "unittest.mock.",
    f"{type(torch.ops.aten.mm.default).__module__}.",  # an op fills its own caches as it is dispatched
    *("torch.utils.data.dataloader.", "fshard.runtime.ranks.", "fshard.runtime.calls.sharded."),
)

_Visit = tuple[Holder, int, Snapshot | None]  # a holder, its depth, and the attributes that enclose it


class SeenModule(NamedTuple):
    """A module, and its state when it was found."""

    module: nn.Module
    training: bool
    attributes: Snapshot
    parameters: Snapshot
    buffers: Snapshot
    children: Snapshot


def is_opaque(module_name: object) -> bool:
    """Returns whether the objects of this Python module are left alone."""
    return f"{module_name}.".startswith(_OPAQUE)


def calls_on_other_threads() -> set[object]:
    """Returns the call that the user's code is waiting for, on each other thread that runs any.

    A thread whose call is the same later has run none of that code meanwhile.
    """
    calls: set[object] = set()
    for stack in stacks_of_other_threads():
        names = [frame.f_globals.get("__name__", "") for frame in stack]
        depth = next((i for i, name in enumerate(names) if is_users(name) and not is_opaque(name)), None)
        if depth is not None:
            calls.add(stack[depth - 1] if depth else object())
    return calls


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


class Reach:
    """`on_object` is told of each object found. If `presume_calls`, every function is taken to run."""

    def __init__(
        self, on_object: Callable[[str, object], None] = lambda name, item: None, presume_calls: bool = False
    ) -> None:
        self.holders: dict[int, list[Holder]] = {}  # of each object, by its id
        self.seen: dict[int, object] = {}  # by id, in the order found
        self.modules: list[SeenModule] = []
        self.snapshots: list[Snapshot] = []
        self.namespaces: dict[int, Snapshot] = {}  # of globals, by the id of their dict
        self.in_functional_call: set[int] = set()  # ids of what was first seen while tensors were swapped
        self._on_object, self._presume_calls = on_object, presume_calls
        self._earliest: dict[int, Snapshot] = {}  # by the id of its owner
        self._data_of = cache(class_data)
        self._queue: deque[_Visit] = deque()
        self._postponed: list[_Visit] = []
        self._names: dict[str, None] = {}  # that running functions mention
        self._python_modules: list[types.ModuleType] = []
        self._variables: set[tuple[int, str]] = set()

    def walk(self, name: str, root: object, skip: Collection[int] = ()) -> None:
        """Walks from `root`, but not into the objects whose ids are in `skip`."""
        self._queue.append((fixed(name, root), 0, None))
        self._drain(skip=skip)

    def enter(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Walks the globals of a function that is about to run."""
        self._mention(code, namespace)
        self._drain()

    def search(self, tensors: Iterable[Tensor]) -> None:
        """Looks where the walks stopped short, if they missed one of the tensors."""
        if any(id(tensor) not in self.holders for tensor in tensors):
            self._queue.extend(self._postponed)
            self._postponed = []
            self._drain(thorough=True)

    def holders_of(self, item: object) -> list[Holder]:
        """Returns the holders that had the item when they were found, and have it still."""
        return [holder for holder in self.holders.get(id(item), ()) if holder.read() is item]

    def entries_before(self, owner: Any) -> dict[Any, Any] | None:
        """Returns an object's entries when it was first seen, unless it has none or too many.

        One that no walk has found is seen now. It is never undone: it may be torch's, and set for the trace.
        """
        if snapshot := self._earliest.get(id(owner)):
            return snapshot.before
        if isinstance(owner, (dict, list, deque, set)):
            return entries_of(owner) if len(owner) <= MAX_SEARCHED else None
        return (
            entries_of(owner) if isinstance(owner, (type, types.CellType)) or slots_of(type(owner)) else None
        )

    def _mention(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Queues the globals, and the attributes of Python modules, whose names a function mentions."""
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
        """Visits the queued holders. Those beyond the limits are postponed, for `search`."""
        budget = len(self.seen) + (MAX_SEARCHED if thorough else _MAX_OBJECTS)
        swapped = bool(self._queue) and in_functional_call()
        while self._queue and len(self.seen) < budget:
            visit = holder, depth, enclosing = self._queue.popleft()
            item: Any = holder.read()
            if isinstance(item, ATOMS) or (id(item) in skip and not isinstance(item, Tensor)):
                continue
            if id(item) in self.seen:
                self.holders[id(item)].append(holder)
                continue
            size = len(item) if type(item) in (*CONTAINERS, set) or isinstance(item, dict) else 0
            if size > MAX_SEARCHED:
                continue
            if not thorough and not isinstance(item, Tensor) and (depth > _MAX_DEPTH or size > _MAX_ITEMS):
                self._postponed.append(visit)
                if size and not isinstance(item, tuple):
                    self._snapshot(item, holder.name, indexed, enclosing)
                continue
            self.seen[id(item)], self.holders[id(item)] = item, [holder]
            if swapped:
                self.in_functional_call.add(id(item))
            if not isinstance(item, Tensor):
                self._open(holder, item, depth, enclosing)
        self._postponed += self._queue
        self._queue.clear()

    def _open(self, holder: Holder, item: Any, depth: int, enclosing: Snapshot | None) -> None:
        """Takes the snapshots of a new object, and queues the holders in it."""
        if isinstance(item, types.ModuleType):
            if is_users(vars(item).get("__name__", "builtins")):
                self._python_modules.append(item)
                self._add_variables(item.__name__, vars(item), self._names)
            return
        kind = item if isinstance(item, type) else type(item)
        if is_opaque(kind.__module__) or (kind is item and not is_users(kind.__module__)):
            return
        self._on_object(holder.name, item)
        if self._presume_calls and isinstance(item, types.FunctionType):
            self._mention(item.__code__, item.__globals__)
        enclosing = self._record(holder.name, item, enclosing)
        depth = 0 if isinstance(item, nn.Module) else depth
        self._queue.extend((child, depth + 1, enclosing) for child in children(holder, item, self._data_of))

    def _record(self, name: str, item: Any, enclosing: Snapshot | None) -> Snapshot | None:
        """Takes the item's snapshots. Returns the one that encloses its parts."""
        if isinstance(item, nn.Module):
            own, *others = module_tables(item)
            enclosing = self._snapshot(own, name, dotted, None)
            tables = [self._snapshot(table, name, dotted, enclosing) for table in others]
            self.modules.append(SeenModule(item, item.training, enclosing, *tables))
            return enclosing
        if isinstance(item, type):
            return self._snapshot(item, item.__name__, dotted, None)
        if isinstance(item, types.FunctionType):
            for key, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
                self._snapshot(cell, key, lambda key, _: key, None)
            self._snapshot(vars(item), item.__name__, dotted, None)
            return None
        if isinstance(item, (dict, list, deque, set)):
            self._snapshot(item, name, indexed, enclosing)
        elif slots_of(type(item)):
            enclosing = self._snapshot(item, name, dotted, None)
        if isinstance(attributes := getattr(item, "__dict__", None), dict):
            enclosing = self._snapshot(attributes, name, dotted, None)
        return enclosing

    def _snapshot(
        self, owner: object, name: str, spell: Callable[[str, Any], str], enclosing: Snapshot | None
    ) -> Snapshot:
        self.snapshots.append(Snapshot(owner, name, spell, enclosing))
        self._earliest.setdefault(id(owner), self.snapshots[-1])
        return self.snapshots[-1]
