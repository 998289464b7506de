"""Finds out whose code is using a symbolic size, and for what."""

import ast
import functools
import linecache
import sys
import traceback
from types import FrameType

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


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


@functools.lru_cache(maxsize=64)
def _showing_lines(filename: str) -> set[int]:
    """Returns the lines of the statements that only show text, if the file's source is at hand."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(filename))))
    except SyntaxError:
        return set()
    lines: dict[bool, set[int]] = {True: set(), False: set()}
    for node in nodes:
        if isinstance(node, ast.Expr):
            lines[_only_shows(node.value)].update(range(node.lineno, (node.end_lineno or 0) + 1))
        elif isinstance(node, ast.stmt):
            lines[False].add(node.lineno)
    return lines[True] - lines[False]


def _only_shows(call: ast.expr) -> bool:
    if not isinstance(call, ast.Call):
        return False
    name = ast.unparse(call.func).rpartition(".")[2]
    has_message = len(call.args) == 2 and isinstance(call.args[1], ast.JoinedStr)
    return name in _PRINTS or (has_message and name.endswith(("_assert", "_check")))
