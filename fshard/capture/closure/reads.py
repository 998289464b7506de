"""Notes which Python values a step reads as it is traced, so that later calls can be guarded by them.

Reads are followed outward from the step's function. An instance reports each attribute that is read. For
variables and containers, which can't, the bytecode of the functions that run says what is used (`uses`).
Every value is noted as it was before the step, from the snapshot that `Reach` took.
"""

import io
import os
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from functools import partial
from importlib.util import resolve_name
from typing import Any

from torch import Tensor, nn

from fshard.capture.closure.guards import (
    ATTRIBUTE,
    ELEMENT,
    EMPTY,
    ENTRY,
    GOT,
    MEASURE,
    MEMBER,
    SLOT,
    Probe,
)
from fshard.capture.closure.holders import ABSENT, ATOMS, CONTAINERS, dotted, is_users
from fshard.capture.closure.objects import (
    CACHED_FUNCTION,
    GETTERS,
    NAMESPACES,
    PARTS,
    array_size,
    cached_results,
    has_results,
    is_blind_iterator,
    is_installed,
    is_plain,
    is_unread,
    position_of,
    takes_from_queue,
)
from fshard.capture.closure.reach import MAX_SEARCHED, Reach, is_opaque
from fshard.capture.closure.records import CONTENTS, KEYS, LENGTH, MEMBERS, TYPE, Advance, Record, Records
from fshard.capture.closure.uses import (
    ANY,
    LOOKUPS,
    WHOLE,
    Call,
    Fate,
    Step,
    Use,
    nested_in,
    uses_in,
    uses_of_variable,
)
from fshard.capture.origins import is_library
from fshard.compat.attributes import AttributeWatch, Unheard, has_own_lookup
from fshard.compat.bytecode import Kind
from fshard.compat.frames import Unwatched
from fshard.compat.hooks import hooks_of
from fshard.compat.tracing import (
    MODULE_PLUMBING,
    MODULE_REGISTRIES,
    MODULE_TABLES,
    environment_entry,
    is_global_hooks,
    is_layer_namespace,
    is_module_plumbing,
    no_function_modes,
)
from fshard.errors import warn
from fshard.ir.trace import Change
from fshard.trees.opaque import slots_of

_COPIERS = ("__reduce_ex__", "__reduce__", "__getstate__")  # they read every attribute, in C
_BOOKKEEPING = {"__dataclass_fields__", "__annotations__"}  # large, and never changed
_BYTES_AN_ITEM = 64  # of an array, which cost as much to compare as one item of a list
_ASSIGNED_TO = Use(fate=Fate.UPDATED)


class Reads:
    """Gathers facts while `watching`. If `presume_calls`, every function that is read is taken to run."""

    def __init__(self, reach: Reach, presume_calls: bool) -> None:
        self.records, self._presume_calls = Records(reach), presume_calls
        self._watch = AttributeWatch(self._see_attribute)
        self._work: deque[tuple[Any, str, Use]] = deque()  # a value, its name, and how it is used
        self._entered: set[tuple[types.CodeType, int]] = set()
        # The attributes of classes, Python modules and objects written in C are guarded by name.
        self._unwatched: dict[Record, bool] = {}  # and whether reflection may reach them
        self._by_name: dict[str, dict[Use, None]] = defaultdict(dict)
        self._reflects = False
        self._read: set[str] = set()
        self._logged: dict[str, list[Callable[[], None]]] = defaultdict(list)  # by the name of the list
        self._iterators: dict[Record, object] = {}  # with the position that each had
        self._ran: set[types.CodeType] = set()
        self._idle: dict[types.CodeType, list[Callable[[], None]]] = defaultdict(list)  # for when it runs
        # Reads of data by code that has not run. They count, unless that code is only a debug callback's.
        self._doubted: dict[types.CodeType, list[Callable[[], None]]] = defaultdict(list)
        self.callbacks: set[types.CodeType] = set()
        self._imports: set[str] = set()
        # By caller and call, the containers that are its arguments, and whether they were seen to arrive.
        self.calls: dict[str, dict[Call, dict[Record, bool]]] = {}
        self._room = MAX_SEARCHED

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._watch.watching():
            self.see("os.environ", os.environ)
            yield
            while unrun := [code for code in self._doubted if code not in self.callbacks]:
                with Unheard():
                    for action in [action for code in unrun for action in self._doubted.pop(code)]:
                        action()
                    self._drain()
            while unseen := [
                x
                for calls in self.calls.values()
                for found in calls.values()
                for x, is_seen in found.items()
                if not (is_seen or x.is_whole)
            ]:
                for record in unseen:  # it went to a function that is written in C
                    self.see(record.name, record.owner)

    def see(self, name: str, item: object) -> None:
        """Notes that the step may use any part of the object."""
        with Unheard():
            self._work.append((item, name, WHOLE))
            self._drain()

    def see_call(self, frame: types.FrameType) -> None:
        """Notes what a function that is about to run uses."""
        code = frame.f_code
        self._ran.add(code)
        for action in (*self._idle.pop(code, ()), *self._doubted.pop(code, ())):
            action()
        if frame.f_back and (calls := self.calls.get(frame.f_back.f_code.co_qualname)):
            for call in [call for call in calls if call.is_made_by(frame.f_back)]:
                self._hand_over(calls[call], frame)
        if self._enter(code, frame.f_globals) and code.co_argcount:
            self._open_class(type(frame.f_locals.get(code.co_varnames[0])))
        self._drain()

    def _hand_over(self, arguments: dict[Record, bool], frame: types.FrameType) -> None:
        """Follows containers into the function that they are passed to, if that is the user's."""
        code = frame.f_code
        parameters = frame.f_locals if _is_theirs(code, frame.f_globals) else {}
        for record in [record for record in arguments if not record.is_whole]:
            names = [name for name, value in parameters.items() if value is record.owner]
            if not (names or (parameters and arguments[record])):
                self._work.append((record.owner, record.name, WHOLE))
            for name in names:
                arguments[record] = True
                self._work.extend((record.owner, record.name, use) for use in uses_of_variable(code, name))

    def see_imports(self) -> None:
        """Follows the Python modules that running functions import, as soon as they exist."""
        for name in self._imports & sys.modules.keys():
            self._imports.remove(name)
            self._work.append((sys.modules[name], name, WHOLE))
        self._drain()

    def _see_attribute(self, owner: Any, name: str, frame: types.FrameType) -> None:
        record = self.records.find(owner)
        if record is None or not record.is_watched or (name, WHOLE) in record.done:
            return
        if name == "__dict__" and is_module_plumbing(frame):
            return
        with Unwatched():
            if owner is os.environ:
                if entry := environment_entry(frame):
                    self._follow(self.records.of(entry[0], "os.environ"), Probe(ENTRY, entry[1]), WHOLE)
                return
            is_analysed = name == "__dict__" or not is_library(frame.f_code.co_filename)
            sites = uses_in(frame.f_code).sites if is_analysed else {}
            for use in sites.get((frame.f_lasti, name), [WHOLE]):
                if (name, use) not in record.done:
                    record.done.add((name, use))
                    self._read_attribute(record, name, use)
            self._drain()

    def _read_attribute(self, record: Record, name: str, use: Use) -> None:
        owner = record.owner
        table = self.records.table_of(record)
        if name == "__dict__" or name in _COPIERS:
            if table:
                self._work.append((table.owner, table.name, use if name == "__dict__" else WHOLE))
            return
        if not (use.is_harmless or use.only_writes):
            self._note_read([name])
        places = [(table, Probe(ENTRY, name))] if table else []
        if name in slots_of(type(owner)):
            places = [(record, Probe(SLOT, name))]
        for holder, probe in places:
            old, now = self.records.before(holder, probe), probe.read(holder.owner, name)
            if old is not now and name not in record.updated:
                if not use.is_harmless:
                    holder.read_back.add(name)
                return  # the step reads what it has just assigned
            if use.fate is Fate.UPDATED:
                record.updated.add(name)
            self._follow(holder, probe, use)
            if old is not ABSENT and not hasattr(type(owner), name):
                return
        for kind in type(owner).__mro__:
            if is_users(kind.__module__) or (kind is not object and name in vars(kind)):
                self._follow(self.records.of(kind, kind.__name__), Probe(MEMBER, name), use)

    def _follow(self, record: Record, probe: Probe, use: Use, is_named: bool = True) -> None:
        """Guards a value in an object, and queues its use. One that is only logged or updated is skipped."""
        value = self.records.before(record, probe)
        if is_unread(value, use):
            if use.fate is Fate.LOGGED:
                self._unless_unread(use.log, partial(self._follow, record, probe, Use(use.path)))
            return
        record.values[probe] = value
        if type(value) in (Tensor, nn.Parameter):
            self._open_tensor(value, record.spell(probe), is_named)
        if probe.read is MEASURE or value is ABSENT or isinstance(value, (*ATOMS, Tensor)):
            return
        if not (record.is_settled and isinstance(value, (*CONTAINERS, set))):
            self._work.append((value, record.spell(probe), use))
        elif is_global_hooks(value):
            hooks = self.records.of(value, record.spell(probe))
            hooks.is_settled, hooks.values[KEYS] = True, ()

    def _unless_unread(self, log: str, action: Callable[[], None]) -> None:
        if log in self._read:
            action()
        else:
            self._logged[log].append(action)

    def _note_read(self, names: Collection[str]) -> None:
        self._read.update(names)
        for name in self._logged.keys() & names:
            for action in self._logged.pop(name):
                action()

    def _enter(self, code: types.CodeType, namespace: dict[str, Any]) -> bool:
        """Follows the globals that a function uses. Returns whether it is the user's, and is new."""
        is_theirs = _is_theirs(code, namespace)
        if (code, id(namespace)) in self._entered or not (is_theirs or is_layer_namespace(namespace)):
            return False
        self._entered.add((code, id(namespace)))
        uses, record = uses_in(code), self.records.namespace(namespace, "")
        for name, found in uses.variables[Kind.GLOBAL].items():
            for use in found:
                self._follow(record, Probe(ENTRY, name), use)
        if not is_theirs:
            return False
        for name in uses.imports:
            with suppress(ImportError):  # a relative import outside a package
                full = resolve_name(name, namespace.get("__package__"))
                self._imports |= {full, full.partition(".")[0]}
        if uses.imports:
            self.see_imports()
        if "globals" in uses.read:
            self._guard_by_name(record)
        self._note_read(uses.read)
        fresh = {
            name: new
            for name, found in uses.attributes.items()
            if (new := {use: None for use in found if use not in self._by_name[name]})
        }
        for name, new in fresh.items():
            self._by_name[name] |= new
        began_reflecting, self._reflects = (
            uses.reflects and not self._reflects,
            uses.reflects or self._reflects,
        )
        for unwatched, is_exposed in list(self._unwatched.items()):
            self._follow_names(unwatched, fresh, began_reflecting and is_exposed)
        return True

    def _guard_by_name(self, record: Record, is_exposed: bool = True) -> None:
        if self._unwatched.get(record) not in (True, is_exposed):
            self._unwatched[record] = is_exposed
            self._follow_names(record, self._by_name, self._reflects and is_exposed)

    def _follow_names(self, record: Record, uses: dict[str, dict[Use, None]], reflecting: bool) -> None:
        """Follows the attributes that running code names, whichever object it had in mind."""
        entries = record.before or {}
        reader = MEMBER if isinstance(record.owner, type) else ENTRY
        for name in entries.keys() & uses.keys() - _BOOKKEEPING:
            for use in list(uses[name]):
                self._follow(record, Probe(reader, name), use)
        if not reflecting:
            return
        if reader is ENTRY and "__name__" not in entries:
            self._work.append((record.owner, record.name, WHOLE))
            return
        for name, value in entries.items():  # of a class or a Python module, the rest is mostly code
            if isinstance(value, ATOMS) and not str(name).startswith("__"):
                self._follow(record, Probe(reader, name), WHOLE, is_named=False)

    def _drain(self) -> None:
        while self._work:
            self._use(*self._work.popleft())

    def _use(self, item: Any, name: str, use: Use) -> None:
        kind, is_attribute = type(item), bool(use.path) and use.path[0].attribute
        if issubclass(kind, (*ATOMS, Tensor, Enum)) or (
            use == _ASSIGNED_TO and kind in (*NAMESPACES, types.ModuleType)
        ):
            return
        if use.call and not use.path and not self._presume_calls and (is_plain(kind) or kind in NAMESPACES):
            arguments = self.calls.setdefault(use.call.caller, {}).setdefault(use.call, {})
            arguments.setdefault(self.records.of(item, name), False)
        elif is_plain(kind):
            self._use_container(self.records.of(item, name), use)
        elif is_opaque(kind.__module__) and not is_blind_iterator(kind) and kind not in GETTERS:
            self._use_opaque(self.records.of(item, name), use)
        elif is_attribute and self._use_attribute(item, name, use):
            return
        elif not (record := self.records.of(item, name)).is_whole:
            record.is_whole = True
            self._open(record)

    def _use_opaque(self, record: Record, use: Use) -> None:
        """Guards the length or a plain attribute that the step names, of an object that is left alone."""
        if takes_from_queue(record.owner, use):
            self._iterators[record] = None
        elif use.path and use.path[0].attribute and not use.is_harmless:
            probe = Probe(ATTRIBUTE, use.path[0].key)
            if isinstance(value := ATTRIBUTE(record.owner, probe.key), ATOMS):
                record.values.setdefault(probe, value)
        elif not use.path and use.fate is Fate.MEASURED:
            with suppress(TypeError):  # it has none
                record.values.setdefault(LENGTH, len(record.owner))

    def _use_container(self, record: Record, use: Use) -> None:
        owner, path = record.owner, use.path
        if isinstance(owner, dict) and len(path) > 1 and path[0] in LOOKUPS and not path[1].attribute:
            use, path = use.rest(), path[1:]
        if is_unread(owner, use):
            return
        if not path and use.fate is Fate.MEASURED:
            self._follow(record, LENGTH, WHOLE)
        elif path and not path[0].attribute and path[0].key is not ANY and isinstance(owner, dict):
            self._follow(record, Probe(ENTRY, path[0].key), use.rest())
        elif path and isinstance(path[0].key, int) and isinstance(owner, (list, tuple, deque)):
            self._follow(record, Probe(ELEMENT, path[0].key), use.rest())
            if path[0].key < 0:  # a tensor's holder counts from the start
                self._follow(record, LENGTH, WHOLE)
        elif not record.is_whole:
            record.is_whole = True
            self._use_all(record)

    def _use_all(self, record: Record) -> None:
        owner = record.owner
        size = len(owner if record.before is None else record.before)
        self._follow(record, LENGTH, WHOLE, is_named=False)
        if not size or not self._has_room(record, size):
            return
        if isinstance(owner, (set, frozenset)):
            probes = [MEMBERS]
            self._work.extend((member, record.name, WHOLE) for member in owner)
        elif isinstance(owner, dict):
            probes = [KEYS, *(Probe(ENTRY, key) for key in self.records.before(record, KEYS))]
        else:
            probes = [Probe(ELEMENT, index) for index in range(size)]
        for probe in probes:
            self._follow(record, probe, WHOLE, is_named=False)

    def _has_room(self, record: Record, size: int) -> bool:
        if size <= self._room:
            self._room -= size
            return True
        if self._room >= 0:
            warn(
                f"The step reads {record.name}, and with it more Python data than each call can compare "
                f"({MAX_SEARCHED:,} items). A change inside it will not be seen. Make it a tensor, or pass "
                "the step only the part that it needs."
            )
            self._room = -1 if size < MAX_SEARCHED // 100 else self._room
        return False

    def _use_attribute(self, item: Any, name: str, use: Use) -> bool:
        """Follows a path into an object that can't report its reads. Returns False for any other."""
        key = use.path[0].key
        if isinstance(item, types.ModuleType) and key in vars(item):
            self._follow(self.records.namespace(vars(item), name), Probe(ENTRY, key), use.rest())
        elif type(item) in NAMESPACES and key != "__dict__":
            table = self.records.table_of(self.records.of(item, name))
            assert table is not None
            self._follow(table, Probe(ENTRY, key), use.rest())
        elif isinstance(item, type) and not key.startswith("__"):
            for kind in filter(lambda kind: is_users(kind.__module__), item.__mro__):
                self._follow(self.records.of(kind, kind.__name__), Probe(MEMBER, key), use.rest())
            if any(hasattr(MEMBER(kind, key), "__get__") for kind in item.__mro__):
                self._open_class(item)  # one method may call any other
        else:
            return False
        return True

    def _open(self, record: Record) -> None:
        """Prepares for any use of an object."""
        item, kind = record.owner, type(record.owner)
        if isinstance(item, types.FunctionType):
            self._open_function(record)
        elif isinstance(item, type):
            for base in self._open_class(item):  # it is handed around, so anything may be read of it
                self._guard_by_name(base)
        elif isinstance(item, types.ModuleType):
            if is_users(vars(item).get("__name__", "builtins")):
                self._guard_by_name(self.records.namespace(vars(item), record.name))
        elif isinstance(item, types.BuiltinMethodType):
            if not isinstance(item.__self__, types.ModuleType):
                self._work.append((item.__self__, record.name, Use((Step(True, item.__name__),))))
        elif kind is partial and isinstance(func := item.func, types.FunctionType):
            self._work.append((func, record.name, WHOLE))
            bound = [(part, record.name, WHOLE) for part in (item.args, item.keywords)]
            if _is_theirs(func.__code__, func.__globals__):
                self._unless_callback(func.__code__, partial(self._work.extend, bound))
            else:
                self._work.extend(bound)
        elif kind in PARTS:
            for part in PARTS[kind]:
                self._work.append((getattr(item, part), "self" if part == "__self__" else record.name, WHOLE))
        elif kind in GETTERS:
            self._follow(record, Probe(GOT, GETTERS[kind]), WHOLE)
        elif kind is CACHED_FUNCTION:
            self._work.extend((part, record.name, WHOLE) for part in cached_results(item))
            if not is_installed(item.__module__):  # a library's caches fill up whatever the step does
                self._follow(record, Probe(GOT, has_results), WHOLE)
        elif (size := array_size(item)) is not None:
            if self._has_room(record, size // _BYTES_AN_ITEM):
                self._follow(record, CONTENTS, WHOLE)
        elif is_blind_iterator(kind):
            self._iterators[record] = position_of(item)
        elif not isinstance(item, io.IOBase):
            self._open_instance(record)

    def _open_tensor(self, tensor: Tensor, name: str, is_named: bool) -> None:
        """Follows a tensor's hooks and, if the step asks for it by name, the attributes that it was given."""
        with no_function_modes():
            hooks = hooks_of(tensor)
        self._work.extend((hook, name, WHOLE) for hook in (hooks.functions if hooks else ()))
        if is_named and vars(tensor):
            attributes = self.records.of(vars(tensor), name)
            attributes.has_attributes = True
            self._guard_by_name(attributes)

    def _open_function(self, record: Record) -> None:
        function: types.FunctionType = record.owner
        code = function.__code__
        if _is_theirs(code, function.__globals__):
            record.name = function.__name__
            self._once_run(function, partial(self._guard_code, record))
            if vars(function).keys() - {"__wrapped__"} and (table := self.records.table_of(record)):
                self._guard_by_name(table)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            holder, probe = self.records.of(cell, name), Probe(SLOT, "cell_contents")
            value = self.records.before(holder, probe)
            if is_library(code.co_filename) or "locals" in code.co_names:
                self._follow(holder, probe, WHOLE)
            elif isinstance(value, ATOMS) or is_plain(type(value)):
                for nested in nested_in(code):
                    for use in uses_in(nested).variables[Kind.CELL].get(name, ()):
                        self._unless_callback(nested, partial(self._follow, holder, probe, use))
            else:
                for use in uses_of_variable(code, name):
                    self._follow(holder, probe, use)
        if self._presume_calls:
            for nested in nested_in(code):
                self._enter(nested, function.__globals__)

    def _unless_callback(self, code: types.CodeType, action: Callable[[], None]) -> None:
        if code in self._ran or self._presume_calls:
            action()
        else:
            self._doubted[code].append(action)

    def _once_run(self, function: types.FunctionType, action: Callable[[], None]) -> None:
        if function.__code__ in self._ran or self._presume_calls:
            action()
        else:
            self._idle[function.__code__].append(action)

    def _guard_code(self, record: Record) -> None:
        """Guards a function's code and defaults, which a reloader edits in place."""
        function = record.owner
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            record.values[Probe(SLOT, name)] = getattr(function, name)
        code, defaults = function.__code__, function.__defaults__ or ()
        keywords = function.__kwdefaults__ or {}
        names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
        places = [(defaults, Probe(ELEMENT, index), name) for index, name in enumerate(names)]
        for owner, probe, name in (*places, *((keywords, Probe(ENTRY, name), name) for name in keywords)):
            for use in uses_of_variable(code, name):
                self._follow(self.records.of(owner, f"the defaults of {function.__name__}"), probe, use)

    def _open_class(self, kind: type) -> list[Record]:
        """Guards the members of a class and its bases that run or are named. Returns their records."""
        bases = (
            base for base in kind.__mro__ if is_users(base.__module__) and not is_opaque(base.__module__)
        )
        records = [self.records.of(base, base.__name__) for base in bases]
        for record in records:
            if record not in self._unwatched:
                self._guard_by_name(record, is_exposed=False)
                self._guard_methods(record)
        return records

    def _guard_methods(self, record: Record) -> None:
        for name, member in (record.before or {}).items():  # Python and torch call some without naming them
            function = member.__func__ if isinstance(member, (staticmethod, classmethod)) else member
            if isinstance(function, types.FunctionType):
                self._once_run(function, partial(self._follow, record, Probe(MEMBER, name), WHOLE))

    def _open_instance(self, record: Record) -> None:
        item, kind = record.owner, type(record.owner)
        table = self.records.table_of(record)
        if table is None and not slots_of(kind) and not is_users(kind.__module__):
            return
        record.values[TYPE] = kind
        self._open_class(kind)
        if isinstance(item, (*CONTAINERS, set)):
            self._use_all(record)
        if has_own_lookup(kind):
            self._work.extend([(table.owner, table.name, WHOLE)] if table else [])
            for name in slots_of(kind):
                self._follow(record, Probe(SLOT, name), WHOLE)
        elif isinstance(item, nn.Module) and table:
            record.is_watched = self._watch.add(nn.Module, MODULE_PLUMBING)
            self._open_module(table)
        elif self._watch.add(kind):
            record.is_watched = True
        elif table:
            self._guard_by_name(table)

    def _open_module(self, table: Record) -> None:
        """Guards a module's parameters, buffers, children and hooks, which are read too often to watch."""
        for name in MODULE_REGISTRIES:
            registry = ENTRY(table.owner, name)
            if isinstance(registry, dict) and not registry:
                table.values[Probe(EMPTY, name)] = True
            elif isinstance(registry, dict):
                table.values[Probe(ENTRY, name)] = registry
                is_hooks = name not in MODULE_TABLES
                record = self.records.of(registry, dotted(table.name, name) if is_hooks else table.name)
                record.has_attributes, record.is_whole = not is_hooks, True
                self._use_all(record)

    def iterators(self) -> list[str]:
        """Returns the names of the iterators that the step may have taken an item from."""
        return [
            record.name for record, before in self._iterators.items() if self._has_moved(record.owner, before)
        ]

    def _has_moved(self, iterator: Any, before: object) -> bool:
        if isinstance(iterator, types.GeneratorType):
            return iterator.gi_code in self._ran or self._presume_calls
        return before is None or before != position_of(iterator)

    def advances(self) -> list[Advance]:
        """Returns the state that the step read and has left changed, so that its next run may differ."""
        return [*(Advance(Change(name)) for name in self.iterators()), *self.records.advances()]


def _is_theirs(code: types.CodeType, namespace: dict[str, Any]) -> bool:
    """Returns whether a function is the user's, or that of a package that may hold their state."""
    name = namespace.get("__name__")
    return not is_library(code.co_filename) and is_users(name) and not is_opaque(name)
