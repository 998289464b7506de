"""The chains of attributes that a function's bytecode reads, such as `self.model.norm`, in order of use."""

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

SUPER = "super()"
"""Stands first in a chain that starts at `super()`."""

_INSPECTORS = frozenset(("len", "isinstance", "hasattr", "getattr", "type"))
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_TESTS = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "IS_OP", "UNARY_NOT")
_NAMING = ("STORE_FAST", "STORE_DEREF")
_MOVES = ("LOAD_", "STORE_", "SWAP")
_EXITS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)

Chain = tuple[str, ...]


class Reference(NamedTuple):
    """A read of a variable's attributes.

    Attributes:
        names: The variable, then the attributes and constant keys. A variable that was given a chain
            stands for that chain.
        used: Whether something is computed from it. If not, it is only tested, measured or named, or is
            called for an effect.
        loop: Where the outermost `for` statement around it starts, if there is one.
        optional: Whether a branch can skip it on a trip of that loop.
    """

    names: Chain
    used: bool
    loop: int | None
    optional: bool


class _Read(NamedTuple):
    reference: Reference
    end: int  # the instruction that takes the value from the stack
    is_callee: bool = False  # which runs after the arguments that the same call takes


@lru_cache(maxsize=1024)
def references(code: CodeType) -> tuple[Reference, ...]:
    """Returns the first use of each chain, after all that leads to it in any branch.

    >>> def forward(self, x):
    ...     return self.head(self.norm(x)) if self.head else x
    >>> [(each.names[1], each.used) for each in references(forward.__code__)]
    [('head', False), ('norm', True), ('head', True)]
    """
    steps = list(dis.get_instructions(code))
    depths, ancestors = _flow(steps)
    reads = sorted(_reads(steps, depths), key=lambda read: (read.end, read.is_callee))
    by_use: dict[tuple[Chain, bool], list[_Read]] = {}
    for read in reads:
        by_use.setdefault(read.reference[:2], []).append(read)
    ordered: list[Reference] = []

    def emit(reference: Reference) -> None:
        if not (alike := by_use.pop(reference[:2], None)):
            return
        firsts = [read for read in alike if not any(ancestors[read.end] >> other.end & 1 for other in alike)]
        for read in reads:
            if any(ancestors[first.end] >> read.end & 1 for first in firsts):
                emit(read.reference)
        ordered.append(alike[0].reference)

    for read in reads:
        emit(read.reference)
    return tuple(ordered)


def _flow(steps: Sequence[dis.Instruction]) -> tuple[list[int], list[int]]:
    """Returns the stack's depth before each instruction, and a bit for each earlier one that leads to it."""
    positions = {step.offset: position for position, step in enumerate(steps)}
    depths, ancestors = [0] * (len(steps) + 1), [0] * (len(steps) + 1)
    for position, step in enumerate(steps):
        targets = [] if step.opname.startswith(_EXITS) else [(position + 1, False)]
        if step.opcode in _JUMPS and step.argval > step.offset:
            targets.append((positions[step.argval], True))
        for target, jump in targets:
            depths[target] = depths[position] + dis.stack_effect(step.opcode, step.arg, jump=jump)
            ancestors[target] |= ancestors[position] | 1 << position
        if step.opname == "JUMP_BACKWARD":  # a loop's body leads to its exit
            head = next(each for each in steps[positions[step.argval] :] if each.opname != "EXTENDED_ARG")
            if head.opname == "FOR_ITER":
                ancestors[positions[head.argval]] |= ancestors[position]
    return depths, ancestors


def _loops(steps: Sequence[dis.Instruction], depths: Sequence[int]) -> Iterator[range]:
    """Yields the instructions of each `for` statement, with those that make its iterable."""
    positions = {step.offset: position for position, step in enumerate(steps)}
    for position, step in enumerate(steps):
        if step.opname == "FOR_ITER":
            start = next((k for k in range(position, -1, -1) if depths[k] < depths[position]), 0)
            yield range(start, positions[step.argval])


def _reads(steps: Sequence[dis.Instruction], depths: Sequence[int]) -> Iterator[_Read]:
    loops, aliases = list(_loops(steps, depths)), dict[str, Chain]()
    branches = [step for step in steps if step.opcode in _JUMPS and step.opname != "FOR_ITER"]
    stored: dict[tuple[int, int], Chain] = {}  # by the instruction that stores it, and its place in the stack
    for position, step in enumerate(steps):
        if step.opname.startswith("STORE_"):
            for k, variable in enumerate(_variables(step)[: 1 if "LOAD" in step.opname else 2], 1):
                aliases[variable] = stored.get((position, depths[position] - k), (variable,))
        names, after = _chain_at(steps, position, aliases)
        is_cell = names and step.opname == "LOAD_DEREF"  # which the outer function may know as a chain
        if len(names) < 2 and not is_cell and not isinstance(step.argval, CodeType):
            continue
        loop = next((each.start for each in loops if position in each), None)
        optional = loop is not None and any(
            steps[loop].offset <= jump.offset < step.offset and not jump.offset < jump.argval <= step.offset
            for jump in branches
        )
        if isinstance(step.argval, CodeType):  # a comprehension, a lambda or an inner function
            for inner in references(step.argval):
                if inner.names[0] in step.argval.co_freevars:
                    names = (*aliases.get(inner.names[0], inner.names[:1]), *inner.names[1:])
                    yield _Read(Reference(names, inner.used, loop, optional), position)
            continue
        base = depths[position + 1] - 1
        end = next((k for k in range(after, len(steps)) if _takes(steps[k], depths[k + 1] - base)), after)
        between = [each.opname for each in steps[after : end + 1]]
        is_named = between[-1].startswith(_NAMING) and all(name.startswith(_MOVES) for name in between)
        if is_named and "SWAP" not in between:
            stored[end, base] = names
        is_measured = (
            steps[position - 1].opname == "LOAD_GLOBAL" and steps[position - 1].argval in _INSPECTORS
        )
        is_tested = between[0].startswith(_TESTS) or between[:2] == ["LOAD_CONST", "IS_OP"]
        is_callee = between[-1] in _CALLS and depths[end + 1] >= base
        is_discarded = is_callee and steps[end + 1].opname == "POP_TOP"
        used = not (is_named or is_measured or is_tested or is_discarded)
        yield _Read(Reference(names, used, loop, optional), end, is_callee)


def _takes(step: dis.Instruction, left: int) -> bool:
    """Returns whether an instruction consumes a value, given how much it leaves from there up the stack."""
    pushes = step.opname in _CALLS or step.opname == "STORE_FAST_LOAD_FAST"
    return left <= pushes or step.opname == "FOR_ITER"


def _chain_at(
    steps: Sequence[dis.Instruction], position: int, aliases: dict[str, Chain]
) -> tuple[Chain, int]:
    """Returns the chain that starts at an instruction, if one does, and the position after it."""
    step = steps[position]
    is_variable = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
    if step.opname == "LOAD_GLOBAL" and step.argval == "super":
        names: Chain = (SUPER,)
        ahead = range(position + 1, min(position + 6, len(steps)))
        after: int = next((k for k in ahead if steps[k].opname in _ATTRIBUTES), position + 1)
    elif is_variable and steps[position + 1].opname != "LOAD_SUPER_ATTR":
        variable = _variables(step)[-1]
        names, after = aliases.get(variable, (variable,)), position + 1
    else:
        return (), position
    while after + 1 < len(steps):
        link, following = steps[after : after + 2]
        is_item = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        if link.opname in _ATTRIBUTES:
            names += (link.argval,)
        elif link.opname in _CONSTANTS and is_item and isinstance(link.argval, int | str):
            names, after = (*names, str(link.argval)), after + 1
        elif link.opname != "EXTENDED_ARG":
            break
        after += 1
    return names, after


def _variables(step: dis.Instruction) -> Chain:
    """Returns the variables that an instruction names. From Python 3.13, it may name two."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)
