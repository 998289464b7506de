"""Checks before each call that the Python values that a trace read are as it found them.

A probe is one way to read an object, such as an entry of a dict or the length of a list. `Facts` are the
probes that the step used on one object, with what each gave. All facts are checked at C speed, by identity.
Only a value that is a new object is then compared in Python, by the facts of the old one: so a container
may be replaced by one that reads alike.
"""

import operator
import reprlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, repeat
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from fshard.capture.closure.holders import ABSENT, dotted, indexed
from fshard.capture.inputs import NUMBERS
from fshard.ir.trace import Change

# The holders of closed-over tensors lead into the very object, so an equal one can't take its place.
_BY_IDENTITY = (nn.Module, FunctionType, MethodType, partial, type)
_NUMBERS = (bool, int, float, complex)


def _entry(table: dict[Any, Any], key: Any) -> object:
    return dict.get(table, key, ABSENT)


def _element(sequence: Any, index: int) -> object:
    return sequence[index] if -len(sequence) <= index < len(sequence) else ABSENT


def _member(kind: type, name: str) -> object:
    return vars(kind).get(name, ABSENT)


def _slot(owner: object, name: str) -> object:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):
        return ABSENT


def _call(owner: object, getter: Callable[[Any], object]) -> object:
    return getter(owner)


def _measure(owner: object, measure: Callable[[Any], object]) -> object:
    return measure(owner)


def keys_of(table: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(OrderedDict.keys(table) if isinstance(table, OrderedDict) else dict.keys(table))


Reader = Callable[[Any, Any], object]
ENTRY: Reader = _entry
ELEMENT: Reader = _element
MEMBER: Reader = _member  # of a class
SLOT: Reader = _slot
GOT: Reader = _call  # its key is a function of the owner that returns an object
MEASURE: Reader = _measure  # its key is a function of the owner that returns a value, compared by `==`


class Probe(NamedTuple):
    read: Reader
    key: Any


class AnyTensor(NamedTuple):
    """Stands for a tensor, which each call reads afresh. `kind` is its shape and dtype, if those count."""

    kind: tuple[object, ...] | None = None
    number: object = None  # its value, if the trace took that as known

    @staticmethod
    def like(tensor: Tensor) -> "AnyTensor":
        return AnyTensor((tensor.shape, tensor.dtype), tensor.item() if tensor in NUMBERS else None)

    def admits(self, item: object) -> bool:
        if not isinstance(item, Tensor) or self.kind not in (None, (item.shape, item.dtype)):
            return False
        return self.number is None or self.number == item.item()


@dataclass(eq=False, slots=True)
class Facts:
    """What the step read of one object."""

    owner: Any
    name: str
    has_attributes: bool = False  # it is a dict of attributes or variables, so its keys are spelt with dots
    values: dict[Probe, Any] = field(default_factory=dict)

    def spell(self, probe: Probe) -> str:
        if probe.read in (GOT, MEASURE) or probe.key in ("__dict__", "cell_contents"):
            return self.name
        named = self.has_attributes or probe.read in (MEMBER, SLOT)
        return (dotted if named else indexed)(self.name, probe.key)


def describe(facts: Facts, probe: Probe, old: object, new: object) -> Change:
    if probe.read is not MEASURE and all(isinstance(x, (*_NUMBERS, str, type(None))) for x in (old, new)):
        return Change(facts.spell(probe), f"from {reprlib.repr(old)} to {reprlib.repr(new)}")
    return Change(facts.spell(probe))


class Comparison:
    """Says whether a new object reads as an old one did."""

    def __init__(self, known: Mapping[int, Facts]) -> None:
        self._known, self._assumed = known, set[tuple[int, int]]()

    def holds(self, probe: Probe, old: Any, new: Any) -> bool:
        """Returns whether what a probe gives now is as good as what it gave."""
        return _equal(old, new) if probe.read is MEASURE else self._alike(old, new)

    def _alike(self, old: Any, new: Any) -> bool:
        if old is new or (id(old), id(new)) in self._assumed:
            return True
        if type(old) is AnyTensor:
            return old.admits(new)
        if type(old) is not type(new) or isinstance(old, (Tensor, *_BY_IDENTITY)):
            return False
        facts = self._known.get(id(old))
        if facts is None or not facts.values:
            return _equal(old, new) and (not isinstance(old, (float, complex)) or repr(old) == repr(new))
        self._assumed.add((id(old), id(new)))  # it may contain itself
        return all(self.holds(p, value, p.read(new, p.key)) for p, value in facts.values.items())


def _equal(old: object, new: object) -> bool:
    try:
        return (
            (old == new) is True
            or (isinstance(old, float) and repr(old) == repr(new))
            or _is_true(old == new)
        )
    except Exception:  # such as tensors among a dict's keys
        return False


def _is_true(answer: Any) -> bool:
    return getattr(answer, "shape", None) == () and bool(answer)  # NumPy's scalars


class _Batch:
    """Facts that one C function reads, with a call of `map`."""

    def __init__(self) -> None:
        self.owners: list[Any] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []
        self.sources: list[tuple[Facts, Probe]] = []

    def suspects(self, way: Hashable) -> Iterable[tuple[Facts, Probe]]:
        """Returns the facts that a quick look doesn't confirm."""
        try:
            now = self._read(way)
            if way is Tensor:
                return compress(self.sources, list(map(operator.not_, map(isinstance, now, repeat(Tensor)))))
            if isinstance(way, Probe):
                return () if list(now) == self.values else self.sources
            return list(compress(self.sources, map(operator.is_not, now, self.values)))
        except Exception:  # such as an index beyond a list's new end
            return self.sources

    def _read(self, way: Any) -> Iterator[object]:
        if way is ENTRY or way is Tensor:
            return map(dict.get, self.owners, self.keys, repeat(ABSENT))
        if isinstance(way, Probe):
            return map(way.key, self.owners)
        return map(way, self.owners, self.keys)


def _quick_way(owner: object, probe: Probe, value: object) -> Hashable:
    """Returns what names the batch that a fact belongs to."""
    if probe.read is MEASURE:
        return Probe(MEASURE, tuple) if probe.key is keys_of and type(owner) in (dict, OrderedDict) else probe
    if probe.read is ENTRY and type(value) is AnyTensor and value.kind is None:
        return Tensor
    if value is not ABSENT and probe.read in (ELEMENT, SLOT):
        return operator.getitem if probe.read is ELEMENT else object.__getattribute__
    return probe.read


class Guards:
    """A check of all that one trace read."""

    def __init__(self, known: Mapping[int, Facts]) -> None:
        self._known = known
        self._batches: dict[Hashable, _Batch] = defaultdict(_Batch)
        for facts in known.values():
            for probe, value in facts.values.items():
                batch = self._batches[_quick_way(facts.owner, probe, value)]
                batch.owners.append(facts.owner)
                batch.keys.append(probe.key)
                batch.values.append(value)
                batch.sources.append((facts, probe))

    def __len__(self) -> int:
        return sum(len(batch.values) for batch in self._batches.values())

    def change(self) -> Change | None:
        """Returns a value that has changed, if any has."""
        comparison = Comparison(self._known)
        for way, batch in self._batches.items():
            for facts, probe in batch.suspects(way):
                old, new = facts.values[probe], probe.read(facts.owner, probe.key)
                if not comparison.holds(probe, old, new):
                    return describe(facts, probe, old, new)
        return None
