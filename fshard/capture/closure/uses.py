"""Finds in a function's bytecode how it uses each variable and attribute that it loads.

`settings["optim"].lr` uses one value of `settings`, and `log.append(x)` none of `log`'s. So a trace can
outlive changes to the rest. Wherever the bytecode is not understood, the whole value counts as used.
"""

import enum
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from fshard.compat.bytecode import Kind, Token, tokens_of

_VARIABLES = (Kind.LOCAL, Kind.GLOBAL, Kind.CELL)
_STORES = (Kind.SET_VARIABLE, Kind.SET_ATTRIBUTE, Kind.SET_ITEM)
_ENDS = (*_STORES, Kind.DISCARD, Kind.RAISE, Kind.BRANCH, Kind.END)
_LEVELS = frozenset(("debug", "info", "warning", "warn", "error"))
_APPENDS = frozenset(("append", "appendleft", "extend"))
_CONVERSIONS = frozenset(("len", "str", "repr", "int", "float", "tuple", "list", "get", "format"))
_REFLECTION = frozenset(("getattr", "hasattr", "vars", "globals", "attrgetter", "__dict__", "asdict", "copy"))


class Step(NamedTuple):
    """`.key` if it is an `attribute`, else `[key]`."""

    attribute: bool
    key: Any


class Fate(enum.Enum):
    """What becomes of the value at the end of a path."""

    PASSED = enum.auto()  # it goes to a function or a variable, and from there who knows where
    INSPECTED = enum.auto()  # it is compared, tested or iterated over
    MEASURED = enum.auto()  # `len(x)`
    UPDATED = enum.auto()  # it only goes into its own next value, as in `x += 1`
    PRINTED = enum.auto()  # it only goes into a message
    LOGGED = enum.auto()  # it is only appended to a list, so it matters if that list is read


class Use(NamedTuple):
    """A path into a value, and the fate of what it leads to."""

    path: tuple[Step, ...] = ()
    fate: Fate = Fate.PASSED
    log: str = ""  # the name of the list, if it is `LOGGED`

    def rest(self) -> "Use":
        """Returns the same use, of what the first step leads to."""
        return Use(self.path[1:], self.fate, self.log)


WHOLE = Use()
_GET, _HAS = LOOKUPS = Step(True, "get"), Step(True, "__contains__")  # a key follows these in a path
ByName = dict[str, dict[Use, None]]


@dataclass(frozen=True)
class Uses:
    """All that one function's own code uses."""

    variables: dict[Kind, ByName] = field(default_factory=lambda: {k: defaultdict(dict) for k in _VARIABLES})
    attributes: ByName = field(default_factory=lambda: defaultdict(dict))  # of whatever object
    sites: dict[tuple[int, str], Use] = field(default_factory=dict)  # by an attribute's offset and name
    imports: list[str] = field(default_factory=list)
    read: set[str] = field(default_factory=set)  # the names that it does more with than append to them

    @property
    def reflects(self) -> bool:
        """Whether it may read attributes that it doesn't name."""
        return not _REFLECTION.isdisjoint(self.read)


@dataclass
class _Chain:
    """A load, and the attributes and constant subscripts that follow it."""

    root: Token | None  # None if the first attribute is that of a computed value
    start: int
    end: int  # the position of the first token after it
    path: list[Step] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    fate: Fate = Fate.PASSED
    log: str = ""

    @property
    def spelling(self) -> list[object]:
        return [(self.root.kind is Kind.LOCAL, self.root.value) if self.root else self.start, *self.path]

    @property
    def names(self) -> list[str]:
        return [*([self.root.value] if self.root else []), *(key for named, key in self.path if named)]


@lru_cache(maxsize=4096)
def uses_in(code: CodeType) -> Uses:
    tokens, uses = tokens_of(code), Uses()
    chains = list(_chains(tokens))
    starting = {chain.start: chain for chain in chains}
    for chain in chains:
        _narrow(chain, tokens)
    for span in _statements(tokens):
        _settle(tokens, span, [starting[i] for i in span if i in starting])
    for chain in chains:
        if chain.root:
            uses.variables[chain.root.kind][chain.root.value][
                Use(tuple(chain.path), chain.fate, chain.log)
            ] = None
        for index, (step, offset) in enumerate(zip(chain.path, chain.offsets, strict=False)):
            if step.attribute:
                use = uses.sites[offset, step.key] = Use(
                    tuple(chain.path[index + 1 :]), chain.fate, chain.log
                )
                uses.attributes[step.key][use] = None
        if chain.fate in (Fate.PASSED, Fate.INSPECTED, Fate.MEASURED) and chain.names[-1] not in _APPENDS:
            uses.read.update(chain.names)
    uses.imports.extend(token.value for token in tokens if token.kind is Kind.IMPORT)
    for constant in code.co_consts:
        if isinstance(constant, str) and constant.isidentifier():  # it may be for `getattr`
            uses.attributes[constant].setdefault(Use(fate=Fate.LOGGED, log="getattr"))
            uses.read.add(constant)
    return uses


def nested_in(code: CodeType) -> Iterator[CodeType]:
    """Yields the code, and that of the functions, classes and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_in(constant)


def _are(tokens: Sequence[Token], position: int, *kinds: Kind) -> bool:
    """Returns whether tokens of these kinds start here, with no jump into them."""
    found = tokens[position : position + len(kinds)]
    return [token.kind for token in found if not token.joins] == list(kinds)


def _chains(tokens: Sequence[Token]) -> Iterator[_Chain]:
    position = 0
    while position < len(tokens):
        token = tokens[position]
        if token.kind in _VARIABLES:
            chain = _Chain(token, position, position + 1)
        elif token.kind is Kind.ATTRIBUTE:
            chain = _Chain(None, position, position + 1, [Step(True, token.value)], [token.offset])
            if tokens[position - 1][:2] == (Kind.COPY, 1):
                chain.fate = Fate.UPDATED
        else:
            position += 1
            continue
        while _extend(chain, tokens):
            pass
        yield chain
        position = chain.end


def _extend(chain: _Chain, tokens: Sequence[Token]) -> bool:
    """Adds the next step to the chain, if there is one. The forms with copies are those of `+=`."""
    for kinds, key in (
        ((Kind.ATTRIBUTE,), 0),
        ((Kind.COPY, Kind.ATTRIBUTE), 1),
        ((Kind.CONSTANT, Kind.ITEM), 0),
        ((Kind.CONSTANT, Kind.COPY, Kind.COPY, Kind.ITEM), 0),
    ):
        if not _are(tokens, chain.end, *kinds):
            continue
        token = tokens[chain.end + key]
        if isinstance(token.value, slice) or (key and tokens[chain.end].value != 1):
            return False
        chain.path.append(Step(token.kind is Kind.ATTRIBUTE, token.value))
        chain.offsets.append(token.offset)
        chain.end += len(kinds)
        if Kind.COPY in kinds:
            chain.fate = Fate.UPDATED
        return True
    return False


def _narrow(chain: _Chain, tokens: Sequence[Token]) -> None:
    """Looks at what takes the chain's value: `len`, a test, a lookup of a constant, or an assignment."""
    before, after = tokens[max(chain.start - 2, 0) : chain.start], chain.end
    if chain.fate is Fate.UPDATED:
        return
    if chain.path[-1:] == [_GET] and (
        _are(tokens, after, Kind.CONSTANT, Kind.CALL)
        or _are(tokens, after, Kind.CONSTANT, Kind.CONSTANT, Kind.CALL)
    ):
        chain.path.append(Step(False, tokens[after].value))
    elif _are(tokens, after, Kind.SET_ATTRIBUTE) or _has_plain_key(tokens, after, Kind.SET_ITEM):
        chain.fate = Fate.UPDATED
    elif _are(tokens, after, Kind.CONTAINS) and chain.root and not chain.root.joins and before:
        chain.fate = Fate.INSPECTED
        if before[-1].kind is Kind.CONSTANT:
            chain.path += [_HAS, Step(False, before[-1].value)]
    elif _are(tokens, after, Kind.CALL) and tokens[after].value == 1 and _follows_len(chain, before):
        chain.fate = Fate.MEASURED
    elif tokens[after].kind in (Kind.INSPECT, Kind.BRANCH):
        chain.fate = Fate.INSPECTED


def _follows_len(chain: _Chain, before: Sequence[Token]) -> bool:
    return bool(chain.root and not chain.root.joins and before and before[-1][:2] == (Kind.GLOBAL, "len"))


def _statements(tokens: Sequence[Token]) -> Iterator[range]:
    """Yields the positions of each whole statement that has no branch in it."""
    start, depth, whole = 0, 0, True
    for position, token in enumerate(tokens):
        if token.joins:
            start, depth, whole = position, 0, True
        depth += token.growth
        if token.kind not in _ENDS:
            whole &= depth > 0
            continue
        if whole and depth == 0:
            yield range(start, position + 1)
        start, depth, whole = position + 1, 0, True


def _settle(tokens: Sequence[Token], span: range, chains: Sequence[_Chain]) -> None:
    """Marks the values that a statement only prints, logs or updates."""
    if not chains:
        return
    last, kinds = tokens[span[-1]], [tokens[i].kind for i in span]
    # Any other call might do anything with its arguments.
    calls = kinds.count(Kind.CALL) - sum(chain.names[-1] in _CONVERSIONS for chain in chains)
    first, called = chains[0], calls == 1 and kinds[-2] is Kind.CALL
    if last.kind in _STORES:  # what is loaded first can't be the argument of a call
        _mark_updates(chains if calls == 0 else chains[:1], _target(tokens, span, chains))
    elif not called or not first.root:
        return
    elif last.kind is Kind.RAISE or (last.kind is Kind.DISCARD and _prints(first.names)):
        for chain in chains[1:]:
            chain.fate = Fate.PRINTED
    elif last.kind is Kind.DISCARD and first.names[-1] in _APPENDS and Kind.ARITHMETIC not in kinds:
        is_local = first.root.kind is Kind.LOCAL and len(first.names) == 2
        for chain in (
            chains[1:] if len(first.names) > 1 and not is_local and tokens[span[-2]].value == 1 else ()
        ):
            chain.fate, chain.log = Fate.LOGGED, first.names[-2]


def _prints(callee: Sequence[str]) -> bool:
    """Returns whether a call of this function, with its result unused, leaves no mark on the step's."""
    if len(callee) == 1:
        return callee[0] in ("print", "next")
    return callee[-1] in _LEVELS and ("log" in callee[-2].lower() or callee[-2] == "warnings")


def _target(tokens: Sequence[Token], span: range, chains: Sequence[_Chain]) -> list[object] | None:
    """Returns the spelling of what a statement assigns to, or of the container in which it does."""
    last = tokens[span[-1]]
    if last.kind is Kind.SET_VARIABLE:
        return [(False, last.value)]
    if any(tokens[i].kind is Kind.COPY for i in span):  # `+=` loads its target first
        first = chains[0]
        is_whole = tokens[first.end - 2].kind is Kind.COPY or _has_plain_key(tokens, first.end, Kind.COPY)
        return first.spelling if first.start == span[0] and is_whole else None
    if last.kind is Kind.SET_ATTRIBUTE:
        return [*chains[-1].spelling, Step(True, last.value)] if chains[-1].end == span[-1] else None
    key = tokens[span[-2]]
    for chain in chains:
        if chain.end == span[-2] and _has_plain_key(tokens, chain.end, Kind.SET_ITEM):
            return [*chain.spelling, Step(False, key.value)] if key.kind is Kind.CONSTANT else chain.spelling
    return None


def _has_plain_key(tokens: Sequence[Token], position: int, then: Kind) -> bool:
    return any(_are(tokens, position, kind, then) for kind in (*_VARIABLES, Kind.CONSTANT))


def _mark_updates(chains: Sequence[_Chain], target: list[object] | None) -> None:
    for chain in chains:
        if [step for step in chain.spelling if step not in LOOKUPS] == target:
            chain.fate = Fate.UPDATED
