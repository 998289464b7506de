"""What lowering takes for granted of a schedule. A breach is a bug in a pass, so these are assertions."""

from collections.abc import Sequence

from fshard.layout import VARYING
from fshard.schedule.steps import Finish, Piece, Start, Step


def check_schedule(inputs: Sequence[Piece], steps: Sequence[Step], outputs: Sequence[Piece]) -> None:
    made = set(inputs)
    in_flight: set[Step] = set()
    for step in steps:
        action = step.action
        assert made.issuperset(step.inputs), f"{action} reads a piece before it is made"
        assert made.isdisjoint(step.outputs), f"{action} makes a piece a second time"
        made.update(step.outputs)
        if isinstance(action, Start):
            in_flight.add(action.step)
        elif isinstance(action, Finish):
            assert action.step in in_flight, f"{action} comes before its start"
            in_flight.remove(action.step)
    assert not in_flight, "a collective is never waited for"
    assert made.issuperset(outputs), "a result is never made"
    for piece in outputs:
        assert not piece.layout.pending_axes and VARYING not in piece.layout.states, "a result is unfinished"
