"""Finds in a function's bytecode how it uses each variable and attribute that it loads.

`settings["optim"].lr` uses one value of `settings`, and `log.append(x)` none of `log`'s. So a trace can
outlive changes to the rest. Wherever the bytecode is not understood, the whole value counts as used.
"""

import builtins
import enum
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from fshard.compat.bytecode import Kind, Token, tokens_of

WRITERS = frozenset(("append", "appendleft", "extend", "insert", "add", "discard", "update", "clear"))
_VARIABLES = (Kind.LOCAL, Kind.GLOBAL, Kind.CELL)
_STORES = (Kind.SET_VARIABLE, Kind.SET_ATTRIBUTE, Kind.SET_ITEM)
_ENDS = (*_STORES, Kind.SET_LOCAL, Kind.DISCARD, Kind.RAISE, Kind.BRANCH, Kind.END)
_LEVELS = frozenset(("debug", "info", "warning", "warn", "error"))
_APPENDS = frozenset(("append", "appendleft", "extend"))
_CONVERSIONS = frozenset(
    ("len", "str", "repr", "int", "float", "round", "tuple", "list", "dict", "get", "format")
)
_REFLECTION = frozenset(("getattr", "hasattr", "vars", "globals", "attrgetter", "__dict__", "asdict", "copy"))
_LONGEST_ALIASING = 3  # from one local variable to another

ANY = object()
"""The key of a subscript that is not a constant."""


class Step(NamedTuple):
    """`.key` if it is an `attribute`, else `[key]`."""

    attribute: bool
    key: Any


class Fate(enum.Enum):
    """What becomes of the value at the end of a path."""

    READ = enum.auto()  # anything
    MEASURED = enum.auto()  # `len(x)`
    UPDATED = enum.auto()  # it only goes into its own next value, as in `x += 1`, or is assigned into
    PRINTED = enum.auto()  # it only goes into a message
    LOGGED = enum.auto()  # it is only appended to a list, so it matters if that list is read


class Call(NamedTuple):
    """The place of a call in a function's bytecode."""

    caller: str
    line: int  # the caller's first
    offsets: range

    def is_made_by(self, frame: FrameType) -> bool:
        return frame.f_code.co_firstlineno == self.line and frame.f_lasti in self.offsets


class Use(NamedTuple):
    """A path into a value, and the fate of what it leads to."""

    path: tuple[Step, ...] = ()
    fate: Fate = Fate.READ
    log: str = ""  # the name of the list, if it is `LOGGED`
    call: Call | None = None  # if all that happens to it here is to be an argument

    @property
    def is_harmless(self) -> bool:
        return self.fate in (Fate.UPDATED, Fate.PRINTED, Fate.LOGGED)

    @property
    def only_writes(self) -> bool:
        """Whether it ends in a method such as `append`."""
        return bool(self.path) and self.path[-1].attribute and self.path[-1].key in WRITERS

    def rest(self, steps: int = 1) -> "Use":
        """Returns the same use, of what the first steps lead to."""
        return Use(self.path[steps:], self.fate, self.log, self.call)


WHOLE = Use()
LOOKUPS = tuple(Step(True, name) for name in ("__contains__", "get", "setdefault"))  # a key follows these
ByName = dict[str, dict[Use, None]]


@dataclass(frozen=True)
class Uses:
    """All that one function's own code uses."""

    variables: dict[Kind, ByName] = field(default_factory=lambda: {k: defaultdict(dict) for k in _VARIABLES})
    attributes: ByName = field(default_factory=lambda: defaultdict(dict))  # of whatever object
    sites: dict[tuple[int, str], list[Use]] = field(default_factory=dict)  # by an attribute's offset and name
    imports: list[str] = field(default_factory=list)  # a relative one starts with dots
    read: set[str] = field(default_factory=set)  # the names that it does more with than append to them

    @property
    def reflects(self) -> bool:
        """Whether it may read attributes that it doesn't name."""
        return not _REFLECTION.isdisjoint(self.read)


@dataclass(eq=False)
class _Chain:
    """A load, and the attributes and constant subscripts that follow it."""

    root: Token | None  # None if the first attribute is that of a computed value
    start: int
    end: int  # the position of the first token after it
    path: list[Step] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    fate: Fate = Fate.READ
    log: str = ""
    call: Call | None = None
    key: object = None  # what `ANY` in its path stands for, if that is a variable
    alias: str = ""  # the local variable that it is assigned to

    @property
    def spelling(self) -> list[object]:
        """What is equal for two chains that lead to the same place."""
        steps = (
            self.key or object() if step.key is ANY else step for step in self.path if step not in LOOKUPS
        )
        return [(self.root.kind is Kind.LOCAL, self.root.value) if self.root else self.start, *steps]

    @property
    def names(self) -> list[str]:
        return [*([self.root.value] if self.root else []), *(key for named, key in self.path if named)]

    @property
    def use(self) -> Use:
        return Use(tuple(self.path), self.fate, self.log, self.call)


@lru_cache(maxsize=4096)
def uses_in(code: CodeType) -> Uses:
    function, uses = _Function(code), Uses()
    for chain in function.chains:
        found = function.uses_of(chain)
        if chain.root:
            uses.variables[chain.root.kind][chain.root.value] |= dict.fromkeys(found)
        for index, (step, offset) in enumerate(zip(chain.path, chain.offsets, strict=False)):
            if step.attribute:
                rests = uses.sites[offset, step.key] = [use.rest(index + 1) for use in found]
                uses.attributes[step.key] |= dict.fromkeys(rests)
        if not (chain.use.is_harmless or chain.use.only_writes):
            uses.read.update(chain.names)
    tokens = function.tokens
    imports = (i for i, token in enumerate(tokens) if token.kind is Kind.IMPORT)
    uses.imports.extend("." * tokens[i - 2].value + tokens[i].value for i in imports)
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


def uses_of_variable(code: CodeType, name: str) -> dict[Use, None]:
    """Returns what a function, with those in it, does with one of its parameters or free variables."""
    if "locals" in code.co_names:
        return {WHOLE: None}
    found = dict(uses_in(code).variables[Kind.LOCAL].get(name, {}))
    for nested in nested_in(code) if name in (*code.co_cellvars, *code.co_freevars) else ():
        found |= uses_in(nested).variables[Kind.CELL].get(name, {})
    return found


class _Function:
    """Cuts bytecode into chains, and follows each one's value over the stack."""

    def __init__(self, code: CodeType) -> None:
        self._code, self.tokens = code, tokens_of(code)
        self.chains = list(self._chains())
        self._starting = {chain.start: chain for chain in self.chains}
        self._ending = {chain.end: chain for chain in self.chains}
        self._loads: dict[str, list[_Chain]] = defaultdict(list)  # of each local variable
        for chain in self.chains:
            if chain.root and chain.root.kind is Kind.LOCAL:
                self._loads[chain.root.value].append(chain)
            if chain.fate is Fate.READ:
                self._narrow(chain)
        for span in self._statements():
            if chains := [self._starting[i] for i in span if i in self._starting]:
                self._settle(span, chains)

    def uses_of(self, chain: _Chain, depth: int = _LONGEST_ALIASING) -> list[Use]:
        """Returns the chain's use, or those of the local variable that it is assigned to."""
        if not (chain.alias and depth) or "locals" in self._code.co_names:
            return [chain.use]
        later = (use for load in self._loads[chain.alias] for use in self.uses_of(load, depth - 1))
        return list(dict.fromkeys(use._replace(path=(*chain.path, *use.path)) for use in later))

    def _are(self, position: int, *kinds: Kind) -> bool:
        """Returns whether tokens of these kinds start here, with no jump into them."""
        found = self.tokens[position : position + len(kinds)]
        return [token.kind for token in found if not token.joins] == list(kinds)

    def _chains(self) -> Iterator[_Chain]:
        position = 0
        while position < len(self.tokens):
            token = self.tokens[position]
            if token.kind in _VARIABLES:
                chain = _Chain(token, position, position + 1)
            elif token.kind is Kind.ATTRIBUTE:
                chain = _Chain(None, position, position + 1, [Step(True, token.value)], [token.offset])
                if self.tokens[position - 1][:2] == (Kind.COPY, 1):
                    chain.fate = Fate.UPDATED
            else:
                position += 1
                continue
            while self._extend(chain):
                pass
            yield chain
            position = chain.end

    def _extend(self, chain: _Chain) -> bool:
        """Adds the next step to the chain, if there is one. The forms with copies are those of `+=`."""
        if self.tokens[chain.end].kind not in (Kind.ATTRIBUTE, Kind.COPY, Kind.CONSTANT):
            return False
        for kinds, key in (
            ((Kind.ATTRIBUTE,), 0),
            ((Kind.COPY, Kind.ATTRIBUTE), 1),
            ((Kind.CONSTANT, Kind.ITEM), 0),
            ((Kind.CONSTANT, Kind.COPY, Kind.COPY, Kind.ITEM), 0),
        ):
            if not self._are(chain.end, *kinds):
                continue
            token = self.tokens[chain.end + key]
            if isinstance(token.value, slice) or (key and self.tokens[chain.end].value != 1):
                return False
            chain.path.append(Step(token.kind is Kind.ATTRIBUTE, token.value))
            chain.offsets.append(token.offset)
            chain.end += len(kinds)
            if Kind.COPY in kinds:
                chain.fate = Fate.UPDATED
            return True
        return False

    def _taker(self, position: int) -> tuple[int, int] | None:
        """Returns the token that takes the value on top of the stack here, and how many more it takes.

        Returns None if the code branches first.
        """
        depth = 0
        for index in range(position, len(self.tokens)):
            token = self.tokens[index]
            if token.joins or token.kind is Kind.BRANCH:
                break
            if (depth := depth + token.growth) <= 0:
                return index, -depth
        return None

    def _callee(self, call: int) -> _Chain | None:
        """Returns the chain that a call is of: it starts where the call's result will lie."""
        depth = 0
        for index in range(call, -1, -1):
            if (depth := depth + self.tokens[index].growth) >= 1:
                return self._starting.get(index)
            if self.tokens[index].joins:
                break
        return None

    def _narrow(self, chain: _Chain) -> None:
        """Looks at what takes the chain's value."""
        tokens, (taker, below) = self.tokens, self._taker(chain.end) or (-1, 0)
        kind, before = tokens[taker].kind if taker >= 0 else None, tokens[chain.start - 1]
        if kind is Kind.CALL and (callee := self._callee(taker)):
            if callee is chain and chain.path[-1:] and chain.path[-1] in LOOKUPS:
                self._add_key(chain, taker)
            elif callee is not chain and callee.names == ["len"]:
                chain.fate = Fate.MEASURED
            elif (
                callee.names in (["getattr"], ["hasattr"])
                and callee.end == chain.start
                and self._is_whole_argument(chain.end, taker)
            ):
                if tokens[chain.end].kind is Kind.CONSTANT:
                    chain.path.append(Step(True, str(tokens[chain.end].value)))
            elif callee is not chain and not (len(callee.names) == 1 and hasattr(builtins, callee.names[0])):
                offsets = range(tokens[taker].offset, tokens[taker + 1].offset)
                chain.call = Call(self._code.co_qualname, self._code.co_firstlineno, offsets)
        elif kind is Kind.SET_LOCAL and taker == chain.end:
            chain.alias = tokens[taker].value
        elif kind is Kind.SET_ATTRIBUTE and taker == chain.end:
            chain.fate = Fate.UPDATED
        elif kind is Kind.SET_ITEM and self._is_container(chain, taker, below):
            self._add_key(chain, taker)
            chain.fate = Fate.UPDATED
        elif kind is Kind.ITEM and not below:
            self._add_key(chain, taker)
        elif kind is Kind.CONTAINS and taker == chain.end and chain.root and not chain.root.joins:
            chain.path += [LOOKUPS[0], Step(False, before.value)] if before.kind is Kind.CONSTANT else []

    def _is_whole_argument(self, position: int, call: int) -> bool:
        """Returns whether the one token here is all of an argument of the call or subscript."""
        taker = self._taker(position + 1)
        return taker is not None and taker[0] == call and self.tokens[position + 1].kind is not Kind.ATTRIBUTE

    def _add_key(self, chain: _Chain, lookup: int) -> None:
        """Adds the key of a subscript or a `.get` to the path, and the attributes read of the result."""
        key, is_one_token = self.tokens[chain.end], self._is_whole_argument(chain.end, lookup)
        is_constant = is_one_token and key.kind is Kind.CONSTANT and not isinstance(key.value, slice)
        chain.path.append(Step(False, key.value if is_constant else ANY))
        chain.key = key[:2] if is_one_token and key.kind in _VARIABLES else None
        if (after := self._starting.get(lookup + 1)) and not after.root and not self.tokens[lookup + 1].joins:
            chain.path += after.path

    def _is_container(self, chain: _Chain, store: int, below: int) -> bool:
        """Returns whether the chain is the `x` of `x[key] = value` or of `x[key] += value`."""
        copies = [token.value for token in self.tokens[chain.end : store] if token.kind is Kind.COPY]
        return below == 2 or (
            below == 1 and copies[:2] == [2, 2] and self.tokens[chain.end].kind is not Kind.COPY
        )

    def _statements(self) -> Iterator[range]:
        """Yields the positions of each whole statement that has no branch in it."""
        start, depth, whole = 0, 0, True
        for position, token in enumerate(self.tokens):
            if token.joins:
                start, depth, whole = position, 0, True
            depth += token.growth
            if token.kind not in _ENDS:
                whole &= depth > 0
                continue
            if whole and depth == 0:
                yield range(start, position + 1)
            start, depth, whole = position + 1, 0, True

    def _settle(self, span: range, chains: Sequence[_Chain]) -> None:
        """Marks the values that a statement only prints, logs or updates."""
        last, first = self.tokens[span[-1]], chains[0]
        if last.kind in _STORES:
            target = self._target(span, chains)
            for chain in chains:
                if chain.spelling == target and self._only_reaches(chain, span[-1]):
                    chain.fate, chain.call = Fate.UPDATED, None
            return
        if self.tokens[span[-2]].kind is not Kind.CALL or self._callee(span[-2]) is not first:
            return
        is_unused, names = last.kind is Kind.DISCARD, first.names
        if is_unused and names[-1] == "get":  # it only waits for a queue
            first.fate = Fate.PRINTED
        if last.kind is Kind.RAISE or (is_unused and _prints(names)):
            fate, log = Fate.PRINTED, ""
        elif is_unused and _is_lasting_list(first) and self.tokens[span[-2]].value == 1:
            fate, log = Fate.LOGGED, names[-2]
        else:
            return
        for chain in chains[1:]:
            if self._only_reaches(chain, span[-2]):
                chain.fate, chain.log, chain.call = fate, log, None

    def _only_reaches(self, chain: _Chain, sink: int) -> bool:
        """Returns whether the value gets to a token through no call that might do something else with it."""
        position = chain.end
        while (found := self._taker(position)) and found[0] < sink:
            if self.tokens[found[0]].kind is Kind.CALL:
                callee = self._callee(found[0])
                if callee is None or callee.names[-1] not in _CONVERSIONS:
                    return False
            position = found[0] + 1
        return found is not None

    def _target(self, span: range, chains: Sequence[_Chain]) -> list[object] | None:
        """Returns the spelling of what a statement assigns to."""
        last = self.tokens[span[-1]]
        if last.kind is Kind.SET_VARIABLE:
            return [(False, last.value)]
        if last.kind is Kind.SET_ATTRIBUTE:
            owner = self._ending.get(span[-1])
            return [*owner.spelling, Step(True, last.value)] if owner else None
        return next((chain.spelling for chain in chains if self._taker(chain.end) == (span[-1], 2)), None)


def _is_lasting_list(callee: _Chain) -> bool:
    """Returns whether it is the `append` of a list that the function has not just made, and won't return."""
    if not callee.root or len(callee.names) < 2 or callee.names[-1] not in _APPENDS:
        return False
    return callee.root.kind is not Kind.LOCAL or (callee.root.value == "self" and len(callee.names) > 2)


def _prints(callee: Sequence[str]) -> bool:
    """Returns whether a call of this function, with its result unused, leaves no mark on the step's."""
    if len(callee) == 1:
        return callee[0] in ("print", "next")
    return callee[-1] in _LEVELS and ("log" in callee[-2].lower() or callee[-2] == "warnings")
