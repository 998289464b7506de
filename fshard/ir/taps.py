"""Taps: ops that note a value in the running call's journal, for `debug.callback` and `check_nans`.

A tap makes nothing and talks to no rank. It reads its value as that lies, and what it notes is filed under
its `Site` and its trip. So it may run at any time in its section: the journal is put in order, and the ranks'
pieces are joined, once the program has ended.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CellType
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from fshard.ir.effects import Effect
from fshard.ir.graph import Op, Origin, Value
from fshard.ir.layout import Layout
from fshard.ir.mesh import Shape

_UNSET = object()


class Variables:
    """What a callback's free variables held as it was recorded. The step may rebind one, as a loop does."""

    def __init__(self, cells: Iterable[CellType]) -> None:
        self._held = [(cell, _contents(cell)) for cell in cells]

    def keep_rebound(self) -> None:
        """Forgets those that are still the same, once the step has been traced."""
        self._held = [(cell, x) for cell, x in self._held if _contents(cell) is not x and x is not _UNSET]

    @contextmanager
    def restored(self) -> Iterator[None]:
        latest = [(cell, _contents(cell)) for cell, _ in self._held]
        for cell, x in self._held:
            cell.cell_contents = x
        try:
            yield
        finally:
            for cell, x in latest:
                if x is not _UNSET:
                    cell.cell_contents = x


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


@dataclass(frozen=True, eq=False)
class Callback:
    """One call of `debug.callback` in a step."""

    fn: Callable[..., object]
    leaves: Sequence[Any]  # of its values, with None for each tensor
    tensors: int
    unflatten: Callable[[list[Any]], Any]
    source: str
    owners: Sequence[object]  # the objects that `fn` is bound to
    rebound: Callable[[], str | None]  # names a variable that has since been given another of those
    variables: Variables


class Shown(NamedTuple):
    """A tap on one of a callback's tensors. A callback that has none gets one tap, on nothing."""

    callback: Callback
    leaf: int | None
    dims: tuple[int, ...] = ()  # the order that puts those of `vmap` first


class Probe(NamedTuple):
    """A tap that looks for NaNs."""

    blame: str  # what to say if the NaN starts here
    alarms: bool  # or else it is an input, or lies inside a function of torch's that may yet mask it
    sources: tuple[int, ...] = ()  # the numbers of the probes that don't alarm, and that a NaN may come from


Purpose = Shown | Probe


@dataclass(frozen=True)
class Site:
    """A tap's place in program order. Its `purpose` moves to the trace's table, once that is complete."""

    number: int = 0
    purpose: Purpose | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Reading:
    """How a tap reads its value."""

    shows: bool  # or else it probes
    section: int = 0
    shape: Shape = ()
    layout: Layout | None = field(default=None, repr=False)


class Notebook(Protocol):
    def note(self, x: Tensor | None, trip: int, site: Site, reading: Reading) -> None: ...


JOURNAL: ContextVar[Notebook] = ContextVar("fshard_journal")


def tap(x: Tensor | None, trip: Tensor | None, site: Site, reading: Reading) -> None:
    """Notes this rank's piece of a value. In a loop, `trip` is the number of the trip."""
    JOURNAL.get().note(x, 0 if trip is None else int(trip), site, reading)


def tap_op(x: Value | None, trip: Value | None, site: Site, reading: Reading, origin: Origin) -> Op:
    return Op(tap, (x, trip, site, reading), {}, (), origin, Effect.NOTES)
