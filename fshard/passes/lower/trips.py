"""The loops of a program: the calls between a `begin_loop` and the next `end_loop` run once for each trip."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fshard.passes.lower.program import Call


def begin_loop(trips: int) -> Sequence[Tensor]:
    """Returns the number of each trip. The call's result is one after the other."""
    return torch.arange(trips, device="cpu").unbind()


def end_loop(trip: Tensor) -> None:
    """Only marks a place."""


def is_boundary(call: Call) -> bool:
    return call.fn is begin_loop or call.fn is end_loop


def loops_of(calls: Sequence[Call]) -> Iterator[tuple[int, int]]:
    """Yields the positions of each loop's `begin_loop` and `end_loop`."""
    positions = (position for position, call in enumerate(calls) if is_boundary(call))
    return zip(positions, positions, strict=True)


def as_executed(calls: Sequence[Call]) -> list[int]:
    """Returns the positions of the calls in the order in which they run, with each trip's."""
    positions, done = list[int](), 0
    for begin, end in loops_of(calls):
        positions += [*range(done, begin + 1), *[*range(begin + 1, end)] * calls[begin].args[0]]
        done = end
    return [*positions, *range(done, len(calls))]
