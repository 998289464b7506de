"""What a step has read of each object, as it was before the step, and the guards that this comes to."""

import enum
import threading
import types
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from fshard.capture.closure.guards import (
    ANY_TENSOR,
    BY_IDENTITY,
    ELEMENT,
    EMPTY,
    GOT,
    MEASURE,
    SLOT,
    AnyTensor,
    Comparison,
    Facts,
    Guards,
    Like,
    Probe,
    describe,
    keys_of,
)
from fshard.capture.closure.holders import ABSENT, is_users
from fshard.capture.closure.reach import Reach
from fshard.capture.closure.uses import Use
from fshard.capture.inputs import NUMBERS, Inputs
from fshard.compat.tracing import MODULE_TABLES
from fshard.ir.trace import Change
from fshard.trees.opaque import slots_of


def _contents(data: Any) -> tuple[object, ...]:
    flat = bytes(data) if isinstance(data, bytearray) else data.tobytes()
    return getattr(data, "shape", None), getattr(data, "dtype", None), flat


TYPE, LENGTH, KEYS = Probe(MEASURE, type), Probe(MEASURE, len), Probe(MEASURE, keys_of)
MEMBERS, CONTENTS = Probe(MEASURE, frozenset), Probe(MEASURE, _contents)  # of a set, and of an array


class Sort(enum.Enum):
    """What a piece of state was before the step changed it."""

    UNSET = enum.auto()  # missing, None, False or empty: the step may set it once and for all
    NUMBER = enum.auto()
    OTHER = enum.auto()


def _sort_of(owner: object, probe: Probe, old: object) -> Sort:
    if (
        old is ABSENT
        or old is None
        or old is False
        or probe.read is EMPTY
        or (isinstance(owner, dict) and probe in (LENGTH, KEYS))
    ):
        return Sort.UNSET
    if isinstance(old, Tensor):
        return Sort.NUMBER if old in NUMBERS else Sort.OTHER
    return Sort.NUMBER if isinstance(old, (int, float)) and probe.read is not MEASURE else Sort.OTHER


class Advance(NamedTuple):
    """Python state that the step read, and then left changed."""

    change: Change
    owner: object = None  # the dict or other object that holds it
    sort: Sort = Sort.OTHER
    is_contents: bool = False  # of an array, which has no entries that a snapshot could compare
    to_number: bool = False  # whatever it was, as when an instance comes to hide its class's default


@dataclass(eq=False, slots=True)
class Record(Facts):
    """The facts about an object, while they are being gathered."""

    before: dict[Any, Any] | None = None  # its entries before the step
    is_settled: bool = False  # what the step leaves in it counts, not what it found
    is_whole: bool = False  # all of it is guarded, or else watched
    is_watched: bool = False
    updated: set[Any] = field(default_factory=set)  # attributes that went into their own next value
    read_back: set[Any] = field(default_factory=set)  # attributes read after the step had assigned them
    done: set[tuple[str, Use]] = field(default_factory=set)


class Records:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._records: dict[int, Record] = {}

    def find(self, owner: object) -> Record | None:
        return self._records.get(id(owner))

    def has_read(self, owner: object, key: object) -> bool:
        """Returns whether the step has read this entry, or anything that may depend on it."""
        if (record := self.find(owner)) is None:
            return False
        return key in record.read_back or any(
            probe.key == key or (probe.read is MEASURE and probe is not TYPE) for probe in record.values
        )

    def table_of(self, record: Record) -> Record | None:
        """Returns the record of an object's `__dict__`."""
        probe = Probe(GOT, vars) if isinstance(record.owner, threading.local) else Probe(SLOT, "__dict__")
        if (table := record.values.get(probe)) is None:
            if not isinstance(table := probe.read(record.owner, probe.key), dict):
                return None
            record.values[probe] = table
        found = self.of(table, record.name)
        found.has_attributes = True
        return found

    def of(self, owner: Any, name: str) -> Record:
        if (record := self._records.get(id(owner))) is None:
            record = self._records[id(owner)] = Record(owner, name or type(owner).__name__)
            record.before = self._reach.entries_before(owner)
            record.is_settled = isinstance(owner, type) and not is_users(owner.__module__)
        return record

    def before(self, record: Record, probe: Probe) -> Any:
        """Returns what a probe would have given before the step."""
        before, key = record.before, probe.key
        if before is None or probe.read is GOT or probe is TYPE or probe is CONTENTS:
            return probe.read(record.owner, key)
        if probe.read is MEASURE:
            return (
                len(before) if key is len else frozenset(before.values()) if key is frozenset else (*before,)
            )
        if probe.read is SLOT and key not in before and not isinstance(record.owner, types.CellType):
            return ABSENT if key in slots_of(type(record.owner)) else probe.read(record.owner, key)
        return before.get(key + len(before) if probe.read is ELEMENT and key < 0 else key, ABSENT)

    def namespace(self, namespace: dict[str, Any], name: str) -> Record:
        """A library's variables are taken as the step leaves them, since tracing sets some for a while."""
        record = self.of(namespace, name)
        if not record.has_attributes:
            record.name, record.has_attributes = name, True
            record.is_settled = not is_users(namespace.get("__name__"))
        return record

    def advances(self) -> list[Advance]:
        """Returns the state that the step read and has left changed, so that its next run may differ."""
        found, comparison = [], Comparison(self._records)
        for record in self._records.values():
            for probe, old in record.values.items() if not record.is_settled else ():
                new = probe.read(record.owner, probe.key)
                if old is new or (isinstance(old, Tensor) and isinstance(new, Tensor) and old not in NUMBERS):
                    continue
                if not comparison.holds(probe, old, new):
                    change = describe(record, probe, old, new)
                    sort = _sort_of(record.owner, probe, old)
                    to_number = type(new) in (int, float) and probe.read is not MEASURE
                    found.append(Advance(change, record.owner, sort, probe is CONTENTS, to_number))
        return found

    def guards(self, inputs: Inputs, is_spent: bool) -> Guards:
        """Returns a check of what the step read.

        If `is_spent`, the trace serves one call, and the check is that nothing changes before that call.
        """
        known = {key: Facts(x.owner, x.name, x.has_attributes) for key, x in self._records.items()}
        loose = self._replaceable()
        tables = {
            id(getattr(seen.module, name, None)) for seen in self._reach.modules for name in MODULE_TABLES[1:]
        }
        members = {
            id(vars(seen.module)): (seen.parameters.before, seen.buffers.before, seen.children.before)
            for seen in self._reach.modules
        }
        for key, record in self._records.items():
            facts = known[key]
            for probe, old in record.values.items():
                if _is_implied(record, probe, members):
                    continue
                new = probe.read(record.owner, probe.key)
                if not isinstance(new, Tensor):
                    value = new if is_spent or record.is_settled else old
                    facts.values[probe] = Like(type(value), known[id(value)]) if id(value) in loose else value
                elif id(new) in inputs.closed and id(new) not in self._reach.holders:
                    facts.values[probe] = new  # no call could find another
                elif key in tables and id(new) not in inputs.touched:
                    facts.values[probe] = ANY_TENSOR
                else:
                    facts.values[probe] = AnyTensor.like(new)
        for key in loose:
            known.pop(key).owner = None
        return Guards({key: facts for key, facts in known.items() if facts.values})

    def _replaceable(self) -> set[int]:
        """Returns the ids of the objects that hold tensors, and that the step finds only in other objects.

        Guards don't hold on to these, or they would keep a training state alive after it has been replaced.
        """
        reach, parents = self._reach, {}
        tensors = (key for key, item in reach.seen.items() if isinstance(item, Tensor))
        for holder in (holder for key in tensors for holder in reach.holders[key]):
            parent = holder.parent
            while parent is not None and id(parent) not in parents:
                parents[id(parent)], parent = parent.read(), parent.parent
        found = {id(value) for record in self._records.values() for value in record.values.values()}
        loose = set()
        for item in parents.values():
            is_fixed = any(not (holder.parent or holder.put) for holder in reach.holders.get(id(item), ()))
            if id(item) in found and not is_fixed and not isinstance(item, BY_IDENTITY):
                loose |= {id(item), id(getattr(item, "__dict__", None))}
        return loose & self._records.keys()


def _is_implied(record: Record, probe: Probe, members: Mapping[int, Sequence[Container[str]]]) -> bool:
    """Returns whether other facts make this one needless. `members` are the registries of modules' dicts.

    A module keeps its dict for life, and never has an attribute that hides a parameter, a buffer or a child.
    """
    if probe is LENGTH:
        return KEYS in record.values
    if probe.read is SLOT and probe.key == "__dict__":
        return isinstance(record.owner, nn.Module)
    return record.values[probe] is ABSENT and any(
        probe.key in names for names in members.get(id(record.owner), ())
    )
