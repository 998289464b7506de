"""A unit's collectives between their start and their wait."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from fshard.group import Wait
from fshard.lower.frame import Frame
from fshard.lower.labels import unit_name
from fshard.lower.program import Call, Collective, GroupOf, Kind, Var
from fshard.policy import Unit
from fshard.schedule.steps import Step


def wait_for(wait: Wait) -> None:
    wait()


@dataclass(frozen=True)
class _Flight:
    """One buffer of a collective that has started."""

    launch: Call
    nbytes: int
    then: Callable[[], None]  # writes the calls that follow the wait


class Flights:
    """A unit's buffers (one for each dtype, say) start together and are one collective in the plan."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._open: defaultdict[Step, list[_Flight]] = defaultdict(list)

    def launch(
        self,
        step: Step,
        fn: Callable[..., Wait],
        axes: tuple[int, ...],
        args: tuple[object, ...],
        nbytes: int,
        then: Callable[[], None],
    ) -> None:
        """Start `fn(group, *args)` on a buffer of `nbytes`."""
        call = self._frame.code.emit(fn, (GroupOf(axes), *args), (Var(),))
        self._open[step].append(_Flight(call, nbytes, then))

    def announce(self, step: Step, kind: Kind, axes: tuple[int, ...], unit: Unit, reason: str) -> None:
        """List what the step has launched, if anything, in the plan."""
        if flights := self._open[step]:
            mesh, nbytes = self._frame.mesh, sum(flight.nbytes for flight in flights)
            names = mesh.named(axis for axis in axes if mesh.sizes[axis] > 1)
            flights[0].launch.collectives = (
                Collective(kind, names, nbytes, reason, unit_name(unit.path), step.origin.source, unit.path),
            )

    def finish(self, step: Step) -> None:
        for flight in self._open.pop(step):
            self._frame.code.emit(wait_for, flight.launch.outs, (), holds=tuple(flight.launch.reads))
            flight.then()
