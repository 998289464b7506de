"""Learning rates as functions of the step count. They are tensor code, so a step is traced only once."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from fshard.errors import ArgumentError
from fshard.errors.arguments import checks_arguments

Schedule = Callable[[Tensor], Tensor]
"""The number of steps already taken, to a 0-d float64 tensor."""


@checks_arguments("value")
def constant_schedule(value: float) -> Schedule:
    """Returns a schedule that is always `value`.

    >>> float(constant_schedule(0.5)(torch.tensor(7)))
    0.5
    """
    return lambda count: torch.full_like(_steps(count), value)


@checks_arguments("init_value", "end_value")
def linear_schedule(init_value: float, end_value: float, transition_steps: int) -> Schedule:
    """Returns a schedule that goes in a straight line to `end_value`, where it stays.

    >>> linear_schedule(0.0, 1.0, 4)(torch.tensor([0, 1, 9])).tolist()
    [0.0, 0.25, 1.0]
    """
    _require_steps("transition_steps", transition_steps)
    return lambda count: init_value + (end_value - init_value) * _progress(count, transition_steps)


@checks_arguments()
def cosine_decay_schedule(init_value: float, decay_steps: int, end_value: float = 0.0) -> Schedule:
    """Returns a schedule that follows half a cosine down to `end_value`, where it stays.

    >>> cosine_decay_schedule(1.0, 10)(torch.tensor([0, 5, 20])).tolist()
    [1.0, 0.5, 0.0]
    """
    _require_steps("decay_steps", decay_steps)
    half = (init_value - end_value) / 2
    return lambda count: end_value + half * (1 + torch.cos(math.pi * _progress(count, decay_steps)))


@checks_arguments("init_value", "decay_rate", "staircase")
def exponential_decay(
    init_value: float, transition_steps: int, decay_rate: float, staircase: bool = False
) -> Schedule:
    """Returns a schedule that falls by `decay_rate` every `transition_steps`; in jumps if `staircase`.

    >>> exponential_decay(1.0, 2, 0.5, staircase=True)(torch.tensor([1, 2, 4])).tolist()
    [1.0, 0.5, 0.25]
    """
    _require_steps("transition_steps", transition_steps)

    def schedule(count: Tensor) -> Tensor:
        periods = _steps(count) / transition_steps
        return init_value * torch.pow(decay_rate, periods.floor() if staircase else periods)

    return schedule


@checks_arguments("schedules", "boundaries")
def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Follows each schedule in turn. One takes over at each boundary, counting from zero.

    >>> both = join_schedules([constant_schedule(1.0), linear_schedule(1.0, 0.0, 2)], [5])
    >>> both(torch.tensor([4, 6])).tolist()
    [1.0, 0.5]
    """
    if len(schedules) != len(boundaries) + 1 or any(a > b for a, b in pairwise(boundaries)):
        raise ArgumentError(
            f"{len(schedules)} schedules need {len(schedules) - 1} rising boundaries, not {list(boundaries)}."
        )

    def schedule(count: Tensor) -> Tensor:
        value = schedules[0](count)
        for boundary, later in zip(boundaries, schedules[1:], strict=True):
            value = torch.where(_steps(count) < boundary, value, later(count - boundary))
        return value

    return schedule


@checks_arguments()
def warmup_cosine_decay_schedule(
    init_value: float, peak_value: float, warmup_steps: int, decay_steps: int, end_value: float = 0.0
) -> Schedule:
    """Returns a linear warm-up, then a cosine. As in Optax, `decay_steps` includes the warm-up.

    >>> warmup_cosine_decay_schedule(0.0, 1.0, 2, 6)(torch.tensor([1, 2, 4, 6])).tolist()
    [0.5, 1.0, 0.5, 0.0]
    """
    if not 0 <= warmup_steps < decay_steps:
        raise ArgumentError(f"warmup_steps must be in [0, decay_steps={decay_steps}), but is {warmup_steps}.")
    warmup = linear_schedule(init_value, peak_value, max(warmup_steps, 1))
    decay = cosine_decay_schedule(peak_value, decay_steps - warmup_steps, end_value)
    return join_schedules([warmup, decay], [warmup_steps])


def _steps(count: Tensor) -> Tensor:
    if isinstance(count, Tensor):
        return count.double()
    try:
        return torch.tensor(count, dtype=torch.float64)
    except (TypeError, ValueError):
        raise ArgumentError(f"A schedule's count is a number of steps, but it is {count!r}.") from None


def _progress(count: Tensor, total: int) -> Tensor:
    return (_steps(count) / total).clamp(0, 1)


def _require_steps(name: str, steps: int) -> None:
    if steps < 1:
        raise ArgumentError(f"{name} must be at least 1, but is {steps}.")
