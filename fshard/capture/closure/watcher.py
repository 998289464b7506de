"""Watches a step as it is traced, to learn which Python objects it can reach.

An object must be found before the step changes it, so that a snapshot has its earlier state. The walk
therefore starts at three times: from the roots before the step, from a function's globals just before that
function first runs, and from a module just before it is first called.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from torch import nn

from fshard.capture.closure.frozen import Generators, Optimizers
from fshard.capture.closure.holders import is_users
from fshard.capture.closure.reach import Reach, calls_on_other_threads
from fshard.capture.closure.reads import Reads
from fshard.compat.attributes import Unheard
from fshard.compat.frames import can_watch_calls, watching_calls
from fshard.ir.sizes import current_symbols


class ClosureWatcher:
    def __init__(self, roots: Sequence[object], others: Sequence[object]) -> None:
        self.optimizers, self.generators = Optimizers(), Generators()
        self.reach = Reach(self._see_object, presume_calls=not can_watch_calls())
        self._other_threads = calls_on_other_threads()
        self._called: set[nn.Module] = set()
        self._found_by_call: set[int] = set()  # ids of objects that were found only by calling a module
        self._roots = roots
        for root in (*roots, *others):
            self.reach.walk("", root)
        self.reads = Reads(self.reach, presume_calls=not can_watch_calls())

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watches the functions that run and the optimizers that step. An import's draws don't count."""
        with self.reads.watching():
            for root in self._roots:
                self.reads.see("", root)
            with (
                self.optimizers.watching(),
                watching_calls(self._see_function, self._importing, self.reads.calls),
            ):
                yield

    @contextmanager
    def _importing(self) -> Iterator[None]:
        with Unheard(), self.generators.excused():
            yield
            self.reads.see_imports()

    def see_module(self, module: nn.Module) -> None:
        """Walks a module that is about to run, unless it has been reached already."""
        if module in self._called:
            return
        self._called.update(module.modules())
        with Unheard():
            if id(module) not in self.reach.seen:
                known = len(self.reach.seen)
                self.reach.walk(type(module).__name__, module)
                self._found_by_call.update(list(self.reach.seen)[known:])
            self.reads.see(type(module).__name__, module)

    def _see_function(self, frame: FrameType) -> None:
        with Unheard():
            if (symbols := current_symbols()) and is_users(frame.f_globals.get("__name__")):
                symbols.note_code(frame.f_code)
            self.reach.enter(frame.f_code, frame.f_globals)
            self.reads.see_call(frame)

    def _see_object(self, name: str, item: object) -> None:
        self.optimizers.see(name, item)
        self.generators.see(name, item)

    def older_objects(self) -> set[int]:
        """Returns the ids of the objects that predate the step. It may have made a module that it calls."""
        return self.reach.seen.keys() - self._found_by_call

    def is_alone(self) -> bool:
        """Returns whether no other thread has run the user's code since the step began."""
        return self._other_threads == calls_on_other_threads()

    def drawn(self) -> list[str]:
        """Returns the names of the Python generators that the step has drawn from, as far as can be told."""
        return self.generators.drawn(
            lambda owner: self.is_alone() or self.reads.records.find(owner) is not None
        )

    def undo(self) -> None:
        """Undoes the step's assignments and draws, unless they can't be told from another thread's."""
        if not self.is_alone():
            return
        self.generators.rewind()
        reach = self.reach
        # These snapshots hold the tensors that `functional_call` swapped in, not the module's own.
        swapped = {
            snapshot
            for seen in reach.modules
            if id(seen.module) in reach.in_functional_call
            for snapshot in (seen.attributes, seen.parameters, seen.buffers, seen.children)
        }
        for snapshot in reversed(reach.snapshots):
            if snapshot not in swapped:
                snapshot.undo()
