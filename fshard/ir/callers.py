"""Finds out whose code is using a symbolic size, and for what."""

import ast
import dis
import functools
import linecache
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable
from types import CodeType, FrameType

from fshard.compat.symbolic import Node

PROGRAM_FILE = "<fshard program>"
_STANDARD = sys.stdlib_module_names - {"__main__"}
_LIBRARIES = _STANDARD | {"fshard", "torch", "optree"}
_PRINTS = frozenset(("print", "debug", "info", "warning", "warn", "warning_once", "error"))


def package_of(frame: FrameType) -> str:
    """Returns the package whose code the frame runs. The standard library runs for its caller."""
    name = _module_of(frame)
    package = "torch" if name == Node.__module__ else name.partition(".")[0]
    return package_of(frame.f_back) if package in _STANDARD and frame.f_back else package


def user_line() -> str:
    """Returns the running line of the step, or nothing in a pass."""
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if _module_of(frame).startswith("fshard.runtime.calls."):
            break
        if _module_of(frame).partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{line}"
    return ""


def in_program() -> bool:
    """Returns whether a rank's program is running."""
    return any(
        frame.f_code.co_filename == PROGRAM_FILE for frame, _ in traceback.walk_stack(sys._getframe(1))
    )


def is_only_shown(frame: FrameType) -> bool:
    """Returns whether the text that the frame is making is only printed, logged or a check's message."""
    return _module_of(frame) == "logging" or frame.f_lineno in _showing_lines(frame.f_code.co_filename)


def expects_unhashable(frame: FrameType) -> bool:
    """Returns whether the frame runs a lone statement whose `TypeError` it catches.

    That is how a library such as einops goes around its cache for torch's own symbolic ints.
    """
    return frame.f_lineno in _lines_catching_type_errors(frame.f_code.co_filename)


@functools.lru_cache(maxsize=4096)
def type_test_in(code: CodeType) -> str:
    """Returns a line of the function that may ask `type(n) is int`, which no symbolic number passes."""
    if "type" not in code.co_names or {"int", "float"}.isdisjoint(code.co_names):
        return ""
    names: defaultdict[int | None, set[str]] = defaultdict(set)
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL" and instruction.positions:
            names[instruction.positions.lineno].add(instruction.argval)
    tests = (line for line, found in names.items() if "type" in found and found & {"int", "float"})
    return next((f"{code.co_filename}:{line}" for line in tests), "")


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _nodes_in(filename: str) -> Iterable[ast.AST]:
    """Returns the nodes of a file's syntax tree, if its source is at hand."""
    try:
        return ast.walk(ast.parse("".join(linecache.getlines(filename))))
    except SyntaxError:
        return ()


@functools.lru_cache(maxsize=64)
def _lines_catching_type_errors(filename: str) -> set[int]:
    return {
        line
        for node in _nodes_in(filename)
        if isinstance(node, ast.Try) and len(node.body) == 1
        if any(handler.type and ast.unparse(handler.type) == "TypeError" for handler in node.handlers)
        for line in range(node.body[0].lineno, (node.body[0].end_lineno or 0) + 1)
    }


@functools.lru_cache(maxsize=64)
def _showing_lines(filename: str) -> set[int]:
    """Returns the lines of the statements that only show text."""
    lines: dict[bool, set[int]] = {True: set(), False: set()}
    for node in _nodes_in(filename):
        if isinstance(node, ast.Expr):
            lines[_only_shows(node.value)].update(range(node.lineno, (node.end_lineno or 0) + 1))
        elif isinstance(node, ast.stmt):
            lines[False].add(node.lineno)
    return lines[True] - lines[False]


def _only_shows(call: ast.expr) -> bool:
    if not isinstance(call, ast.Call):
        return False
    name = ast.unparse(call.func).rpartition(".")[2]
    if ast.unparse(call.func).endswith("debug.print"):  # which shows it on every call
        return False
    has_message = len(call.args) == 2 and isinstance(call.args[1], ast.JoinedStr)
    return name in _PRINTS or (has_message and name.endswith(("_assert", "_check")))
