"""Collectives between their start and their wait."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from fshard.group import Transfer, Wait
from fshard.lower.frame import Frame
from fshard.lower.program import Call, Collective, GroupOf, Kind, Var
from fshard.schedule.steps import Step


def wait_for(wait: Wait) -> None:
    wait()


@dataclass(frozen=True)
class _Flight:
    """One buffer of a collective that has started."""

    launch: Call
    transfer: Transfer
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
        transfer: Transfer,
        then: Callable[[], None],
    ) -> None:
        """Start `fn(group, *args)`, which sends `transfer`."""
        call = self._frame.code.emit(fn, (GroupOf(axes), *args), (Var(),))
        self._open[step].append(_Flight(call, transfer, then))

    def announce(
        self, step: Step, kind: Kind, axes: tuple[int, ...], reason: str, what: str, unit: str | None = None
    ) -> None:
        """List what the step has launched, if anything, in the plan."""
        if flights := self._open[step]:
            mesh, transfers = self._frame.mesh, tuple(flight.transfer for flight in flights)
            names = mesh.named(axis for axis in axes if mesh.sizes[axis] > 1)
            nbytes = sum(transfer.nbytes for transfer in transfers)
            flights[0].launch.collectives = (
                Collective(kind, names, nbytes, reason, what, step.origin.source, unit, transfers),
            )

    def finish(self, step: Step) -> None:
        for flight in self._open.pop(step, ()):
            self._frame.code.emit(wait_for, flight.launch.outs, (), holds=tuple(flight.launch.reads))
            flight.then()
