"""The one save that may be running in the background, and how its failure reaches the user."""

import atexit
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from fshard.errors import CheckpointError
from fshard.run.ranks.world import UNFINISHED


class _Save(Future[None]):
    """A future that knows whether its outcome has been read."""

    seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error

    def unseen_error(self) -> BaseException | None:
        error = super().exception()
        return None if self.seen else error


_pending: list[_Save] = []


def start(work: Callable[[], None]) -> Future[None]:
    """Runs `work` on a thread that the interpreter waits for at exit."""
    future = _Save()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            logging.getLogger("fshard").error("A save in the background failed. %s", str(error))
            traceback.clear_frames(error.__traceback__)
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="fshard-save", daemon=False).start()
    _pending.append(future)
    return future


def settle() -> None:
    """Waits for the save in the background, and raises its failure unless the user has read it."""
    if _pending:
        error = _pending[0].unseen_error()
        _pending.clear()
        if error is not None:
            raise CheckpointError(f"An earlier save with block=False failed. {error}") from error


def _settle_at_exit() -> None:
    try:
        settle()
    except CheckpointError:
        traceback.print_exc()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)  # Python ignores an exit handler's error, and would report success.


UNFINISHED.append(settle)
atexit.register(_settle_at_exit)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_pending.clear)
