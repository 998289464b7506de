"""Finds the user's line, the module and the phase behind each op, and the line behind each refusal."""

import contextlib
import linecache
import os
import sys
from bisect import bisect_right
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache, lru_cache
from types import FrameType

import optree
import torch

from fshard.compat.debugging import running_node_name
from fshard.compat.tensors import next_node_number
from fshard.compat.tracing import running_backward_pass, running_node_number
from fshard.errors import TraceError
from fshard.ir.graph import Origin, Phase, UserCall

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(optree.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
)


@cache
def is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES)


_names_calls = ContextVar("fshard_names_calls", default=False)


@contextlib.contextmanager
def naming_calls() -> Iterator[None]:
    """Gives each op that is traced inside its `Origin.call`."""
    token = _names_calls.set(True)
    try:
        yield
    finally:
        _names_calls.reset(token)


def _user_frame() -> FrameType | None:
    """Returns the innermost running function that is not torch's or fshard's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _user_line() -> tuple[str, int]:
    frame = _user_frame()
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("<unknown>", 0)


@lru_cache(maxsize=1024)
def _forward_origin(filename: str, line: int, module: str, sweep: int) -> Origin:
    return Origin(f"{os.path.basename(filename)}:{line}", module, Phase.FORWARD, sweep)


@lru_cache(maxsize=1024)
def _backward_origin(source: str, module: str, sweep: int) -> Origin:
    return Origin(source, module, Phase.INPUT_GRADIENT, sweep)


def refuse(problem: str, remedy: str) -> TraceError:
    """Returns an error that shows the user's running line."""
    filename, line = _user_line()
    code = linecache.getline(filename, line).strip()
    return TraceError(f"{problem}, at {filename}:{line}" + (f":\n    {code}\n" if code else ". ") + remedy)


class Origins:
    """Says where the running op comes from."""

    def __init__(self) -> None:
        self.module = ""
        self._passes: set[int] = set()
        self._node_numbers: list[int] = []  # the nodes below each number were made by the op at its index
        self._makers: list[Origin] = []
        self._names_calls, self._calls = _names_calls.get(), 0
        self._place: object = None  # of the latest call

    def current(self, op: object = None) -> Origin:
        """Returns the origin of the op that is being dispatched."""
        backward_pass = running_backward_pass()
        if backward_pass is None:
            forward = None
            origin = _forward_origin(*_user_line(), self.module, len(self._passes))
        else:
            self._passes.add(backward_pass)
            forward = self._forward()
            origin = _backward_origin(forward.source, forward.module, len(self._passes) - 1)
        if self._names_calls:
            origin = origin._replace(call=self._call(op, forward))
        number = next_node_number()
        if not self._node_numbers or number > self._node_numbers[-1]:
            self._node_numbers.append(number)
            self._makers.append(origin)
        return origin

    def _call(self, op: object, forward: Origin | None) -> UserCall:
        """Ops are of one call while the user's code stays at one instruction, and autograd at one node."""
        frame = _user_frame()
        place = id(frame), frame and frame.f_lasti, self.module, running_node_number()
        self._calls, self._place = self._calls + (place != self._place), place
        file, line = forward.call[-2:] if forward and forward.call else _user_line()
        return UserCall(self._calls, str(getattr(op, "overloadpacket", op)), running_node_name(), file, line)

    def _forward(self) -> Origin:
        """Returns the origin of the op that made the running autograd node."""
        node = running_node_number()
        index = len(self._makers) if node is None else bisect_right(self._node_numbers, node)
        if index < len(self._makers):
            return self._makers[index]
        return _forward_origin(*_user_line(), self.module, 0)
