"""A function's bytecode as a few kinds of token, which are the same in every version of Python."""

import dis
import enum
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple


class Kind(enum.Enum):
    """What a token does. `OTHER` stands for every instruction that is not told apart."""

    LOCAL = enum.auto()
    GLOBAL = enum.auto()
    CELL = enum.auto()
    CONSTANT = enum.auto()
    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    SET_LOCAL = enum.auto()
    SET_VARIABLE = enum.auto()  # a global or a cell
    SET_ATTRIBUTE = enum.auto()
    SET_ITEM = enum.auto()
    COPY = enum.auto()
    CALL = enum.auto()
    CONTAINS = enum.auto()
    IMPORT = enum.auto()
    DISCARD = enum.auto()
    RAISE = enum.auto()
    BRANCH = enum.auto()
    END = enum.auto()  # any other end of a statement
    OTHER = enum.auto()


class Token(NamedTuple):
    kind: Kind
    value: Any  # a name, a constant, or a count
    offset: int
    growth: int  # of the stack
    joins: bool  # a jump leads to it


_KINDS = {
    name: kind
    for kind, names in {
        Kind.GLOBAL: "LOAD_GLOBAL LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS",
        Kind.CELL: "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF",
        Kind.CONSTANT: "LOAD_CONST LOAD_SMALL_INT",
        Kind.ATTRIBUTE: "LOAD_ATTR LOAD_METHOD LOAD_SUPER_ATTR IMPORT_FROM",
        Kind.ITEM: "BINARY_SUBSCR",
        Kind.SET_LOCAL: "STORE_FAST",
        Kind.SET_VARIABLE: "STORE_GLOBAL STORE_DEREF",
        Kind.SET_ATTRIBUTE: "STORE_ATTR",
        Kind.SET_ITEM: "STORE_SUBSCR",
        Kind.COPY: "COPY",
        Kind.CALL: "CALL CALL_KW CALL_FUNCTION_EX",
        Kind.CONTAINS: "CONTAINS_OP",
        Kind.IMPORT: "IMPORT_NAME",
        Kind.DISCARD: "POP_TOP",
        Kind.RAISE: "RAISE_VARARGS",
    }.items()
    for name in names.split()
}
_ENDS = ("STORE_", "DELETE_", "RETURN_", "YIELD_", "RERAISE")
_FILLERS = frozenset(
    (
        "NOP",
        "PUSH_NULL",
        "EXTENDED_ARG",
        "PRECALL",
        "KW_NAMES",
        "NOT_TAKEN",
        "RESUME",
        "MAKE_CELL",
        "COPY_FREE_VARS",
    )
)
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


def tokens_of(code: CodeType) -> list[Token]:
    return list(_tokens(code))


def _tokens(code: CodeType) -> Iterator[Token]:
    def local(name: str) -> Kind:  # from Python 3.13, the same instruction loads a cell to make a closure
        return Kind.OTHER if name in code.co_cellvars or name in code.co_freevars else Kind.LOCAL

    growth, joins = 0, False
    for instruction in dis.get_instructions(code):
        name, value, offset = instruction.opname, instruction.argval, instruction.offset
        growth += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        joins |= instruction.is_jump_target
        if name in _FILLERS:  # the next token takes on what it does
            continue
        if name == "STORE_FAST_LOAD_FAST":
            yield Token(Kind.SET_LOCAL, value[0], offset, growth - 1, joins)
            yield Token(local(value[1]), value[1], offset, 1, False)
        elif name.startswith("LOAD_FAST") and isinstance(value, tuple):
            yield Token(local(value[0]), value[0], offset, growth - 1, joins)
            yield Token(local(value[1]), value[1], offset, 1, False)
        elif name.startswith("LOAD_FAST"):
            yield Token(local(value), value, offset, growth, joins)
        else:
            yield Token(_kind_of(instruction), value, offset, growth, joins)
        growth, joins = 0, False


def _kind_of(instruction: dis.Instruction) -> Kind:
    name = instruction.opname
    if name == "BINARY_OP" and instruction.argrepr == "[]":
        return Kind.ITEM
    if instruction.opcode in _JUMPS:
        return Kind.BRANCH
    return _KINDS.get(name, Kind.END if name.startswith(_ENDS) else Kind.OTHER)
