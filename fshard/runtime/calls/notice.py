"""Says what a slow first call is doing, so that nobody takes it for a hang."""

import logging
import sys
import threading
import time
import traceback

_FIRST_SECONDS, _LATER_SECONDS = 5.0, 30.0

# By the start of a module's name. The innermost of these that is running names the stage.
_STAGES = {
    "fshard.kernels.build": "compiling fused kernels",
    "fshard.passes.lower.inductor": "compiling with Inductor",
    "fshard.passes.lower": "writing this rank's program",
    "fshard.passes.schedule": "scheduling collectives",
    "fshard.passes.stages": "scheduling the stages",
    "fshard.passes.propagate": "choosing layouts",
    "fshard.passes.rewrite": "choosing kernels",
    "fshard.planner.search": "searching for a policy",
    "fshard.capture.tracer": "tracing its Python",
    "fshard.runtime.ranks.control": "waiting for the other ranks",
    "fshard.runtime.calls.entry": "running it for the first time",
}


class Notice:
    """Logs the stage of a compilation from a thread of its own, from `start` until `stop`."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._stopped: threading.Event | None = None

    def start(self) -> None:
        self.stop()
        self._stopped = threading.Event()
        arguments = threading.get_ident(), self._stopped
        threading.Thread(target=self._watch, args=arguments, name="fshard notice", daemon=True).start()

    def stop(self) -> None:
        if self._stopped is not None:
            self._stopped.set()
            self._stopped = None

    def _watch(self, thread: int, stopped: threading.Event) -> None:
        began, pause = time.monotonic(), _FIRST_SECONDS
        while not stopped.wait(pause):
            logging.getLogger("fshard").warning(
                "fshard has been compiling %s for %.0f s, and is now %s. Later calls reuse the result.",
                self._what,
                time.monotonic() - began,
                _stage_of(thread),
            )
            pause = _LATER_SECONDS


def _stage_of(thread: int) -> str:
    frames = traceback.walk_stack(sys._current_frames()[thread])
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
    stages = (stage for module in modules for start, stage in _STAGES.items() if module.startswith(start))
    return next(stages, "preparing the call")
