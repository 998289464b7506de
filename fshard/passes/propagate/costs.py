"""Rank one axis's options for an op by the communication that they cause, now and later."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fshard.ir import WHOLE, Pending, Split, State
from fshard.rules import Option

_LATENCY = 1 << 18  # what starting a collective costs, in bytes
_LAST_RESORT = 1 << 60


@dataclass(frozen=True)
class Operand:
    """An input, on one axis."""

    nbytes: int
    state: State  # as it is made
    moved: frozenset[State]  # the states that earlier ops have paid for
    last_use: bool  # so that leaving it pending saves its reduction
    placed: bool  # a weight that the policy split on this axis


def move_cost(operand: Operand, want: State, ranks: int) -> float:
    """The bytes that cross the axis to bring an input to `want`."""
    if isinstance(want, Pending):
        if operand.state == want and operand.last_use:
            return 0
        return 0 if operand.state is WHOLE or WHOLE in operand.moved else math.inf
    if operand.state == want or operand.state is WHOLE or WHOLE in operand.moved or want in operand.moved:
        return 0
    if isinstance(operand.state, Pending):
        return 1 + operand.nbytes * (2 if want is WHOLE else 1)
    return 1 + operand.placed * _LAST_RESORT + operand.nbytes / (1 if want is WHOLE else ranks)


def _miss_cost(nbytes: int, state: State, goal: Split, ranks: int) -> float:
    if state in (goal, WHOLE):
        return 0
    return _LAST_RESORT / 2 if isinstance(state, Pending) else _LATENCY + nbytes / ranks


def rank(
    options: Sequence[Option],
    operands: Sequence[Operand],
    reductions: Sequence[int],
    ranks: int,
    goals: Sequence[Split | None] = (),
) -> list[Option]:
    """The options that can be met, best first. `reductions`: the bytes to reduce each result later.

    An option that moves nothing always wins: a batch stays split even where gathering it would send
    less than reducing the result does. The exception is the gradient of a placed weight, whose split
    is in `goals`: it is no more to be summed at full size than the weight is to be gathered.
    """

    def cost(option: Option) -> tuple[float, ...]:
        wants = list(zip(operands, option.inputs, strict=True))
        moved = sum(move_cost(operand, want, ranks) for operand, want in wants)
        later = sum(
            n + _LATENCY
            for n, state in zip(reductions, option.outputs, strict=True)
            if isinstance(state, Pending)
        )
        put_off = any(
            isinstance(want, Pending) and operand.state == want and operand.last_use
            for operand, want in wants
        )
        masks = sum(
            isinstance(want, Pending) and (operand.state != want or not operand.last_use)
            for operand, want in wants
        )
        kept = sum(operand.state == want for operand, want in wants if operand.state is not WHOLE)
        sliced = any(isinstance(want, Split) for _, want in wants)
        if option.fresh and moved:
            if not any(isinstance(operand.state, Split) for operand in operands):
                return (math.inf,)  # a reduce-scatter is only chosen where something wants its result
            if not any(
                isinstance(o.state, Split) and isinstance(w, Split) and o.state.dim == w.dim for o, w in wants
            ):
                moved = 2 * moved + _LATENCY  # a new dimension will probably have to be moved back
        made = [
            (n, state, goal)
            for n, state, goal in zip(reductions, option.outputs, goals, strict=False)
            if goal
        ]
        if option.handler and not (kept or moved):
            return (math.inf,)
        total = (moved + _LATENCY if moved else 0) + (later if moved or put_off else 0)
        total += sum(_miss_cost(n, state, goal, ranks) for n, state, goal in made)
        return (
            total,
            bool(option.handler),
            masks,
            0 if put_off else later,
            -kept,
            bool(moved) != sliced,
            option.fresh,
        )

    costed = sorted(((cost(option), i) for i, option in enumerate(options)))
    return [options[i] for cost_of, i in costed if cost_of[0] < math.inf]
