"""Checks before each call that the Python values that a trace read are as it found them.

A probe is one way to read an object, such as an entry of a dict or the length of a list. `Facts` are the
probes that the step used on one object, with what each gave. All facts are checked at C speed, by identity.
Only a value that is a new object is then compared in Python, by the facts of the old one: so a container
may be replaced by one that reads alike.
"""

import gc
import operator
import reprlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import compress
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fshard.capture.closure.holders import ABSENT, CONTAINERS, dotted, indexed
from fshard.capture.inputs import NUMBERS
from fshard.compat.attributes import has_own_lookup
from fshard.ir.trace import Change

# The holders of closed-over tensors lead into the very object, so an equal one can't take its place.
BY_IDENTITY = (nn.Module, FunctionType, MethodType, partial, type)
_GENERATOR_STATE = torch.get_rng_state().shape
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


def _attribute(owner: object, name: str) -> object:
    return getattr(owner, name, ABSENT)


def _is_empty(table: dict[Any, Any], key: Any) -> object:
    return not dict.get(table, key)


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
ATTRIBUTE: Reader = _attribute  # which may run a property, as `SLOT` is not meant to
EMPTY: Reader = _is_empty  # whether an entry has nothing in it
SLOT: Reader = _slot
GOT: Reader = _call  # its key is a function of the owner that returns an object
MEASURE: Reader = _measure  # its key is a function of the owner that returns a value, compared by `==`


class Probe(NamedTuple):
    read: Reader
    key: Any


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.requires_grad


class AnyTensor(NamedTuple):
    """Stands for a tensor, which each call reads afresh. `kind` is what it must be like, if anything."""

    kind: tuple[object, ...] | None = None
    contents: object = None  # if the trace has read them: a number, or a state for `torch.set_rng_state`

    @staticmethod
    def like(tensor: Tensor) -> "AnyTensor":
        is_read = tensor in NUMBERS or (tensor.dtype is torch.uint8 and tensor.shape == _GENERATOR_STATE)
        return AnyTensor(_kind(tensor), tensor.tolist() if is_read else None)

    def admits(self, item: object) -> bool:
        if not isinstance(item, Tensor) or self.kind not in (None, _kind(item)):
            return False
        return self.contents is None or self.contents == item.tolist()


ANY_TENSOR = AnyTensor()


@dataclass(eq=False, slots=True)
class Facts:
    """What the step read of one object."""

    owner: Any
    name: str
    has_attributes: bool = False  # it is a dict of attributes or variables, so its keys are spelt with dots
    values: dict[Probe, Any] = field(default_factory=dict)

    def spell(self, probe: Probe) -> str:
        is_storage = type(probe.key) is str and probe.key in ("__dict__", "cell_contents")  # `==` may raise
        if probe.read in (GOT, MEASURE) or is_storage:
            return self.name
        named = self.has_attributes or probe.read in (MEMBER, SLOT, ATTRIBUTE)
        return (dotted if named else indexed)(self.name, probe.key)


class Like(NamedTuple):
    """Stands for any object of a class that has these facts."""

    kind: type
    facts: Facts


def describe(facts: Facts, probe: Probe, old: object, new: object) -> Change:
    if probe.read not in (MEASURE, EMPTY) and all(
        isinstance(x, (*_NUMBERS, str, type(None))) for x in (old, new)
    ):
        return Change(facts.spell(probe), f"from {reprlib.repr(old)} to {reprlib.repr(new)}")
    return Change(facts.spell(probe))


class Comparison:
    """Says whether a new object reads as an old one did. `shared` ones were read in several places."""

    def __init__(self, known: Mapping[int, Facts], shared: Container[int] = ()) -> None:
        self._known, self._shared, self._assumed = known, shared, set[tuple[int, int]]()
        self.innermost: Change | None = None  # the first difference that it found inside two objects

    def holds(self, probe: Probe, old: Any, new: Any) -> bool:
        """Returns whether what a probe gives now is as good as what it gave."""
        return _equal(old, new) if probe.read is MEASURE else self._alike(old, new)

    def _alike(self, old: Any, new: Any) -> bool:
        if old is new or (id(old), id(new)) in self._assumed:
            return True
        if type(old) is AnyTensor:
            return old.admits(new)
        if type(old) is Like:
            return type(new) is old.kind and self._has(old.facts, old, new)
        if type(old) is not type(new) or isinstance(old, (Tensor, *BY_IDENTITY)):
            return False
        facts = self._known.get(id(old))
        if facts is None or not facts.values:
            # NaN is like itself, and -0.0 is unlike 0.0.
            return repr(old) == repr(new) if isinstance(old, (float, complex)) else _equal(old, new)
        if not isinstance(old, CONTAINERS) and (id(old) in self._shared or id(new) in self._known):
            return False  # the step may ask whether it `is` the one in the other place
        return self._has(facts, old, new)

    def _has(self, facts: Facts, old: object, new: object) -> bool:
        self._assumed.add((id(old), id(new)))  # it may contain itself
        for probe, value in facts.values.items():
            if not self.holds(probe, value, now := probe.read(new, probe.key)):
                self.innermost = self.innermost or describe(facts, probe, value, now)
                return False
        return True


def _equal(old: object, new: object) -> bool:
    try:
        answer: Any = old == new
        return answer is True or (getattr(answer, "shape", None) == () and bool(answer))  # NumPy's scalars
    except Exception:  # such as tensors among a dict's keys
        return False


class _Look(NamedTuple):
    """A quick look at many facts at once: one C function reads each, and another judges what that gives."""

    read: Callable[..., object]
    judge: Callable[[Any, Any], object] = operator.is_
    has_keys: bool = True


_PRESENT, _MISSING = _Look(operator.getitem), _Look(operator.contains)
_EMPTY = _Look(operator.getitem, operator.is_not)
_TENSORS = _Look(operator.getitem, isinstance)
_DOUBTED = _Look(_call)  # for the facts that no look could confirm


@cache
def _look_at(attribute: str) -> _Look:
    return _Look(operator.attrgetter(attribute), has_keys=False)


def _quick_look(owner: Any, probe: Probe, value: object) -> tuple[_Look, object, object]:
    """Returns how to look at a fact, what to read it from, and what to expect."""
    read, key = probe
    if read is MEASURE:
        is_plain = key is keys_of and type(owner) in (dict, OrderedDict)
        return _Look(tuple if is_plain else key, operator.eq, False), owner, value
    if read is EMPTY and value and type(owner) is dict:
        return _EMPTY, owner, None
    if read is MEMBER:
        read, owner = ENTRY, gc.get_referents(vars(owner))[0]  # the dict behind the view
    if read is ENTRY and type(owner) in (dict, OrderedDict):
        if value is ABSENT:
            return _MISSING, owner, False
        return (_TENSORS, owner, Tensor) if value is ANY_TENSOR else (_PRESENT, owner, value)
    if read is ELEMENT and type(owner) in (list, tuple):
        return _PRESENT, owner, value
    if read is SLOT and not has_own_lookup(type(owner)):
        return _look_at(key), owner, value
    return _Look(read), owner, value


class _Batch:
    """The facts that share a look."""

    def __init__(self) -> None:
        self.owners: list[Any] = []
        self.keys: list[Any] = []
        self.expected: list[Any] = []
        self.sources: list[tuple[Facts, Probe]] = []

    def doubts(self, look: _Look) -> Iterable[tuple[Facts, Probe]]:
        """Returns the facts that the look doesn't confirm."""
        try:
            if look is _MISSING or look is _EMPTY:
                return self.sources if any(map(look.read, self.owners, self.keys)) else ()
            now = list(
                map(look.read, self.owners, self.keys) if look.has_keys else map(look.read, self.owners)
            )
            if (
                now == self.expected
                if look.judge is operator.eq
                else all(map(look.judge, now, self.expected))
            ):
                return ()
            return list(compress(self.sources, map(operator.not_, map(look.judge, now, self.expected))))
        except Exception:  # such as a key that is gone
            return self.sources


class Guards:
    """A check of all that one trace read."""

    def __init__(self, known: Mapping[int, Facts]) -> None:
        self._known = known
        self._batches: dict[_Look, _Batch] = defaultdict(_Batch)
        holders: Counter[int] = Counter()
        for facts in known.values():
            holders.update(map(id, facts.values.values()))
            for probe, value in facts.values.items():
                look, owner, expected = _quick_look(facts.owner, probe, value)
                batch = self._batches[
                    _DOUBTED
                    if type(expected) in (AnyTensor, Like) or (value is ABSENT and look is not _MISSING)
                    else look
                ]
                batch.owners.append(owner)
                batch.keys.append(probe.key)
                batch.expected.append(expected)
                batch.sources.append((facts, probe))
        self._shared = {key for key in known if holders[key] > 1}

    def change(self) -> Change | None:
        """Returns a value that has changed, if any has."""
        comparison = Comparison(self._known, self._shared)
        for look, batch in self._batches.items():
            for facts, probe in batch.sources if look is _DOUBTED else batch.doubts(look):
                old, new = facts.values[probe], probe.read(facts.owner, probe.key)
                if not comparison.holds(probe, old, new):
                    return comparison.innermost or describe(facts, probe, old, new)
        return None
