"""Pipeline schedules: the order in which each rank takes its stages' passes over the microbatches.

A schedule is a function in `ORDERS`. It knows nothing of a step: passes that a step lacks, such as a frozen
stage's backward pass, are left out afterwards, and the transfers follow from when each pass would end.
"""

from collections import deque
from collections.abc import Callable
from typing import Literal, NamedTuple

from fshard.errors import PolicyError
from fshard.ir.timetable import Pass

ScheduleName = Literal["1f1b", "zero_bubble"]


class Action(NamedTuple):
    stage: int
    microbatch: int
    kind: Pass


Order = Callable[[int, int, int, int], list[Action]]
"""Gives the actions of one rank, from its position, the ranks, the stages on each, and the microbatches."""


def one_forward_one_backward(rank: int, ranks: int, each: int, microbatches: int) -> list[Action]:
    """Runs forward passes until the first backward pass can have come back, and then takes turns.

    With several stages, a rank takes a group of microbatches through one before it goes on to the next.

    >>> " ".join(f"{a.kind}{a.microbatch}" for a in one_forward_one_backward(0, 2, 1, 4))
    'F0 F1 B0 F2 B1 F3 B2 B3'
    """
    count = max(microbatches // ranks, 1)
    groups = [range(k * microbatches // count, (k + 1) * microbatches // count) for k in range(count)]
    stages, later = range(rank, each * ranks, ranks), ranks - rank - 1
    forward = [Action(stage, m, "F") for group in groups for stage in stages for m in group]
    backward = [Action(stage, m, "B") for group in groups for stage in reversed(stages) for m in group]
    warmup = later if each == 1 else 2 * later + (each - 1) * max(map(len, groups))
    steady = [action for pair in zip(forward[warmup:], backward, strict=False) for action in pair]
    return [*forward[:warmup], *steady, *backward[len(steady) // 2 :]]


def zero_bubble(rank: int, ranks: int, each: int, microbatches: int) -> list[Action]:
    """Is 1F1B with the weights' gradients put off, so that they fill the wait at the end.

    Each rank lags by its position, so none holds more microbatches than the first does under 1F1B.

    >>> " ".join(f"{a.kind}{a.microbatch}" for a in zero_bubble(1, 2, 1, 3))
    'F0 B0 F1 B1 W0 F2 B2 W1 W2'
    """
    lag, put_off, actions = min(rank, microbatches - 1), deque[Action](), []
    for action in one_forward_one_backward(rank, ranks, each, microbatches):
        actions.append(action)
        if action.kind == "B":
            put_off.append(action._replace(kind="W"))
            actions += [put_off.popleft()] if len(put_off) > lag else []
    return [*actions, *put_off]


ORDERS: dict[str, Order] = {"1f1b": one_forward_one_backward, "zero_bubble": zero_bubble}


def end_times(order: Order, ranks: int, stages: int, microbatches: int) -> dict[Action, int]:
    """Returns when each action ends, if a backward pass takes two forward ones and transfers take nothing.

    Raises if the ranks would wait for each other forever.
    """
    each = -(-stages // ranks)
    queues = [deque(order(rank, ranks, each, microbatches)) for rank in range(ranks)]
    costs = {"F": 1, "B": 1 if any(a.kind == "W" for a in queues[0]) else 2, "W": 1}
    ends: dict[Action, int] = {}
    free, ready = [0] * ranks, list(range(ranks))
    while ready:
        queue = queues[rank := ready.pop()]
        while queue and ((needed := _needed(queue[0], each * ranks)) is None or needed in ends):
            free[rank] = max(free[rank], ends[needed] if needed else 0) + costs[queue[0].kind]
            ends[queue.popleft()] = free[rank]
            ready += [(rank - 1) % ranks, (rank + 1) % ranks]
    if stuck := [(rank, queue[0]) for rank, queue in enumerate(queues) if queue]:
        waits = (
            f"position {rank} would wait to run {a.kind}{a.microbatch} of stage {a.stage}"
            for rank, a in stuck
        )
        raise PolicyError(f"The pipeline's schedule has a deadlock: {', and '.join(waits)}.")
    return ends


def _needed(action: Action, stages: int) -> Action | None:
    """Returns the action whose results this one reads."""
    stage, microbatch, kind = action
    if kind == "F":
        return Action(stage - 1, microbatch, "F") if stage else None
    if kind == "W":
        return Action(stage, microbatch, "B")
    return Action(stage + 1, microbatch, "B") if stage + 1 < stages else Action(stage, microbatch, "F")
