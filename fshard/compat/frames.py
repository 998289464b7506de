"""Which functions run, by way of the interpreter's profiling or tracing hook."""

import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any, NamedTuple

from torch.nn.utils import stateless

_HOOKS: tuple[tuple[Callable[[], Any], Callable[[Any], None]], ...] = (
    (sys.getprofile, sys.setprofile),
    (sys.gettrace, sys.settrace),
)


class _Hook(NamedTuple):
    get: Callable[[], Any]
    install: Callable[[Any], None]
    hook: Callable[[FrameType, str, Any], Any]


class _Active(threading.local):
    watcher: _Hook | None = None


_active = _Active()


class _FirstCalls:
    def __init__(
        self,
        on_call: Callable[[FrameType], None],
        importing: Callable[[], AbstractContextManager[object]],
        callers: Container[str],
    ) -> None:
        self._on_call, self._importing, self._callers = on_call, importing, callers
        self._seen: dict[tuple[int, int], CodeType] = {}
        self._import: FrameType | None = None
        self._imported = ExitStack()

    def event(self, frame: FrameType, event: str, arg: object) -> Any:
        if self._import is not None:
            if frame is self._import and event == "return":
                self._import = None
                self._imported.close()
        elif event == "call" and (
            (key := (id(frame.f_code), id(frame.f_globals))) not in self._seen
            or (frame.f_back is not None and frame.f_back.f_code.co_qualname in self._callers)
        ):
            if frame.f_code.co_name == "_find_and_load":
                self._import = frame
                self._imported.enter_context(self._importing())
                return self.event
            self._seen[key] = frame.f_code
            self._on_call(frame)
        return None


def can_watch_calls() -> bool:
    """Returns False if a profiler and a debugger have taken both hooks."""
    return any(get() is None for get, _ in _HOOKS)


def watching_calls(
    on_call: Callable[[FrameType], None],
    importing: Callable[[], AbstractContextManager[object]],
    callers: Container[str],
) -> AbstractContextManager[None]:
    """Reports each function just before it first runs, and again if a function named in `callers` calls it.

    Imports run within `importing()`, unreported.
    """
    free = (
        _Hook(get, put, _FirstCalls(on_call, importing, callers).event)
        for get, put in _HOOKS
        if get() is None
    )
    return _installed(next(free, None))


def can_watch_native_calls() -> bool:
    """Returns False if a profiler has taken the one hook that reports them."""
    return sys.getprofile() is None


def watching_native_calls(
    report: Callable[[BuiltinFunctionType, bool], None],
) -> AbstractContextManager[None]:
    """Reports each C function that Python calls, with True before it runs and False after."""

    def hook(frame: FrameType, event: str, function: Any) -> None:
        if event.startswith("c_"):
            report(function, event == "c_call")

    return _installed(_Hook(sys.getprofile, sys.setprofile, hook) if can_watch_native_calls() else None)


@contextmanager
def _installed(watcher: _Hook | None) -> Iterator[None]:
    before, _active.watcher = _active.watcher, watcher
    try:
        if watcher:
            watcher.install(watcher.hook)
        yield
    finally:
        if watcher and watcher.get() is watcher.hook:
            watcher.install(None)
        _active.watcher = before


class Unwatched:
    """A block that runs at full speed, which Python doesn't reach while a hook is set."""

    __slots__ = ("_paused",)

    def __enter__(self) -> None:
        watcher = _active.watcher
        self._paused = watcher if watcher and watcher.get() is watcher.hook else None
        if self._paused:
            self._paused.install(None)

    def __exit__(self, *error: object) -> None:
        if self._paused:
            self._paused.install(self._paused.hook)


def in_functional_call() -> bool:
    """Returns whether some module may hold other tensors than its own just now."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals is not vars(stateless):
        frame = frame.f_back
    return frame is not None


def stacks_of_other_threads() -> list[list[FrameType]]:
    """Returns the frames that each other thread is in, innermost first."""
    tops = (top for thread, top in sys._current_frames().items() if thread != threading.get_ident())
    return [[frame for frame, _ in traceback.walk_stack(top)] for top in tops]


def called_from(name: str, depth: int = 6) -> bool:
    """Returns whether one of the nearest callers is a function of this name."""
    callers = itertools.islice(traceback.walk_stack(sys._getframe(1)), depth)
    return any(frame.f_code.co_name == name for frame, _ in callers)
