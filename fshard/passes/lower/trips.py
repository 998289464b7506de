"""The loops of a program: the calls between a `begin_loop` and the next `end_loop` run once for each trip.

A pipeline's loop starts with `take_turns` instead. Each of its trips is a generator, which stops at every
`end_turn`, and the timetable says which goes on next.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fshard.ir.groups import Group, Waiter
from fshard.ir.timetable import Await, Parcel, Step, Swap, Turn
from fshard.passes.lower.program import Call, Collective, Var, wait_for


def begin_loop(trips: int) -> Sequence[Tensor]:
    """Returns the number of each trip. The call's result is one after the other."""
    return torch.arange(trips, device="cpu").unbind()


def end_loop(trip: Tensor) -> None:
    """Only marks a place."""


def end_turn() -> None:
    """Only marks the end of a chunk."""


@dataclass(frozen=True, eq=False)
class Rounds:
    """One rank's part of a timetable, with the bytes of each of its messages and what a plan says of it."""

    trips: int
    steps: tuple[Step, ...]
    sizes: Mapping[int, int]
    listed: Mapping[int, Collective]
    device: torch.device

    def describe(self, swap: Swap) -> tuple[Collective, ...]:
        return tuple(self.listed[parcel[0]] for parcel in (swap.sent, swap.received) if parcel)

    def size(self, parcel: Parcel | None) -> int:
        return self.sizes[parcel[0]] if parcel else 0


class Mail:
    """The messages that trips have made and that are not yet sent, or have not yet taken."""

    def __init__(self) -> None:
        self.trip = 0  # whose turn it is
        self.parcels: dict[Parcel, Tensor] = {}

    def send(self, message: int, data: Tensor) -> None:
        self.parcels[message, self.trip] = data

    def take(self, message: int) -> Tensor:
        return self.parcels.pop((message, self.trip))


MAIL = object()
"""An argument that becomes the loop's `Mail`."""


def start_swap(group: Group, inbox: Tensor, outbox: Tensor, peer: int, reason: str) -> Waiter:
    return group.swap(inbox, outbox, peer, f"a transfer {reason}")


def take_turns(body: Callable[[Tensor, Mail], Iterator[None]], group: Group, rounds: Rounds) -> None:
    """Runs a pipeline's loop on this rank, under any schedule."""
    mail, waits = Mail(), dict[Swap, Waiter]()
    trips = [body(number, mail) for number in begin_loop(rounds.trips)]
    nothing = torch.empty(0, dtype=torch.uint8, device=rounds.device)
    for step in rounds.steps:
        if isinstance(step, Turn):
            mail.trip = step.trip
            next(trips[step.trip])
        elif isinstance(step, Await):
            waits.pop(step.swap)()
        else:
            if step.received:
                mail.parcels[step.received] = nothing.new_empty(rounds.size(step.received))
            waits[step] = start_swap(
                group,
                mail.parcels[step.received] if step.received else nothing,
                mail.parcels.pop(step.sent) if step.sent else nothing,
                step.peer,
                rounds.describe(step)[0].reason,
            )


def is_boundary(call: Call) -> bool:
    return call.fn is end_turn or _is_end_of_a_loop(call)


def _is_end_of_a_loop(call: Call) -> bool:
    return call.fn is begin_loop or call.fn is take_turns or call.fn is end_loop


def loops_of(calls: Sequence[Call]) -> Iterator[tuple[int, int]]:
    """Yields the positions of each loop's first and last call."""
    positions = (position for position, call in enumerate(calls) if _is_end_of_a_loop(call))
    return zip(positions, positions, strict=True)


def chunks_of(calls: Sequence[Call], start: int, stop: int) -> list[range]:
    """Returns the positions of the chunks between two positions. Each ends with its `end_turn`."""
    ends = [position + 1 for position in range(start, stop) if calls[position].fn is end_turn]
    return list(map(range, [start, *ends], ends))


class Execution(NamedTuple):
    """The calls of a program as they run."""

    calls: list[Call]  # the program's, and then some that stand for the swaps and waits of `take_turns`
    runs: list[tuple[range, int | None]]  # their positions, each with the trip if it is a pipeline's

    @property
    def positions(self) -> list[int]:
        return [position for positions, _ in self.runs for position in positions]


def as_executed(calls: Sequence[Call]) -> Execution:
    """Returns the calls in the order in which they run, with each trip's."""
    result, done = Execution(list(calls), []), 0
    for begin, end in loops_of(calls):
        if calls[begin].fn is begin_loop:
            result.runs.append((range(done, begin + 1), None))
            result.runs.extend([(range(begin + 1, end), None)] * calls[begin].args[0])
        else:
            result.runs.append((range(done, begin), None))
            _add_turns(result, calls[begin], chunks_of(calls, begin + 1, end))
        done = end
    result.runs.append((range(done, len(calls)), None))
    return result


def _add_turns(result: Execution, begin: Call, chunks: Sequence[range]) -> None:
    (group, rounds), origin = begin.args, begin.origin
    progress, handles = Counter[int](), dict[Swap, Var]()
    for step in rounds.steps:
        if isinstance(step, Turn):
            result.runs.append((chunks[progress[step.trip]], step.trip))
            progress[step.trip] += 1
            continue
        if isinstance(step, Await):
            call = Call(wait_for, (handles.pop(step.swap),), {}, (), "other", origin=origin)
        else:
            inbox, outbox = (Var((rounds.size(x),), torch.uint8) for x in (step.received, step.sent))
            listed, handles[step] = rounds.describe(step), Var()
            args = group, inbox, outbox, step.peer, listed[0].reason
            call = Call(start_swap, args, {}, (handles[step],), "other", collectives=listed, origin=origin)
        result.runs.append((range(len(result.calls), len(result.calls) + 1), None))
        result.calls.append(call)
