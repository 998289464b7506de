"""Holds signals back while a call communicates, so that a handler finds the ranks between calls.

Python runs a handler between any two bytecodes. In the middle of a step, one that saves would write half of
an update, and `KeyboardInterrupt` would leave messages in flight for the next call to take as its own.

A call can still be broken into, by a second Ctrl-C or by a signal that is not held. A checkpoint is then
refused inside it, and if it is cut short this rank gives up on the others.
"""

import _signal  # type: ignore[import-not-found]
import functools
import inspect
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import ParamSpec, TypeVar

import torch.distributed as dist

from fshard.capture import is_tracing
from fshard.errors import FshardError, MeshError

P = ParamSpec("P")
R = TypeVar("R")

# What users, timers and schedulers stop a job with.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_ALARM = getattr(signal, "SIGALRM", None)
_SIGNALS = tuple(int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name))
_ECHO_SECONDS = 1.0  # a launcher passes on a signal that its ranks may have had already

HOW_TO_STOP = (
    "To stop cleanly, have the signal's handler only set a flag, and save between steps once any rank has "
    "it set: see 'Stopping on a signal' in docs/checkpoints.md."
)


class Hold:
    """Stands in for the signals' Python handlers during one call on the main thread."""

    def __init__(self) -> None:
        self.pending: dict[int, float] = {}  # when each signal came
        self.everywhere = False  # whether every rank is known to hold one
        self.disconnect: Callable[[], None] | None = None  # set while other ranks count on this one
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        limit = number == _ALARM and is_tracing()  # the user's code may never end
        if _thread.hold is not self or limit or now - self.pending.setdefault(number, now) > _ECHO_SECONDS:
            self.pending.pop(number, None)
            try:
                self._handlers[number](number, frame)
            except BaseException as error:
                if _thread.hold is self and not is_tracing():  # or else it is shared as a trace's error is
                    self.give_up(error)
                raise

    def give_up(self, cause: BaseException) -> None:
        """Releases the ranks that count on this one, for good."""
        if disconnect := self.disconnect:
            _thread.cut, self.disconnect = _Cut(dist.group.WORLD, type(cause).__name__), None
            disconnect()

    def start(self) -> None:
        _thread.hold = self
        for number in _SIGNALS:  # `signal`'s wrappers of these would cost ten times as much
            if callable(handler := _signal.getsignal(number)):
                self._handlers[number] = handler
                _signal.signal(number, self)

    def stop(self) -> None:
        """Puts the handlers back, and runs those whose signals came."""
        try:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) is self:  # a debugger sets its own
                    _signal.signal(number, handler)
        finally:
            _thread.hold = None
        self._deliver()

    def _deliver(self) -> None:
        if self.pending:
            number, before = next(iter(self.pending)), _thread.maybe_alone
            del self.pending[number]
            try:
                _thread.maybe_alone = not self.everywhere
                self._handlers[number](number, inspect.currentframe())
                _thread.maybe_alone = before
            finally:
                self._deliver()

    def wait(self, seconds: float) -> None:
        """Returns when a signal has come, or none has in this time."""
        deadline = time.monotonic() + seconds
        while self._handlers and not self.pending and time.monotonic() < deadline:
            time.sleep(0.005)

    def let_through(self) -> None:
        """Runs the handlers now, from a point where no message is in flight."""
        disconnect, self.disconnect = self.disconnect, None
        self.stop()
        self.start()
        self.disconnect, self.everywhere = disconnect, False


@dataclass(frozen=True)
class _Cut:
    """A call that ended with messages in flight."""

    world: dist.ProcessGroup | None
    cause: str


class _Thread(threading.local):
    hold: Hold | None = None
    maybe_alone = False
    cut: _Cut | None = None


_thread = _Thread()


def current_hold() -> Hold | None:
    """Returns the hold of the call that this thread is in, if it is the main thread."""
    return _thread.hold


def counted_on(disconnect: Callable[[], None] | None) -> None:
    """Says how to release the other ranks if the current call is cut short. None if they need no release."""
    if _thread.hold is not None:
        _thread.hold.disconnect = disconnect


def maybe_alone() -> bool:
    """Returns whether this rank's last call ended in a way that the other ranks may not share."""
    return _thread.maybe_alone


def suspect_alone() -> None:
    """Makes `maybe_alone` true until a call succeeds."""
    _thread.maybe_alone = True


def uninterrupted(
    refusal: type[FshardError] = MeshError, *, nests: bool = True
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates a function that every rank calls, so that signals take effect only when it ends.

    Args:
        refusal: What it raises if the ranks can't be reached from where it is called.
        nests: Whether it may be called while another such function runs.
    """

    def decorate(fn: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(fn)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if (cut := _thread.cut) is not None and cut.world is dist.group.WORLD:
                raise refusal(
                    f"{cut.cause} cut an earlier call short, so the ranks are out of step and their state "
                    f"may be half updated. Restart the job from its last checkpoint. {HOW_TO_STOP}"
                )
            if _thread.hold is not None and not nests:
                raise refusal(
                    f"{fn.__name__} was called in the middle of a step or of another call to fshard, where "
                    f"the state may be half updated. {HOW_TO_STOP}"
                )
            if _thread.hold is not None or threading.current_thread() is not threading.main_thread():
                return fn(*args, **kwargs)
            hold = Hold()
            try:
                hold.start()
                result = fn(*args, **kwargs)
                _thread.maybe_alone = False
                return result
            except BaseException as error:
                if not isinstance(error, Exception):  # which the ranks would have shared
                    suspect_alone()
                    hold.give_up(error)
                raise
            finally:
                hold.stop()

        return call

    return decorate
