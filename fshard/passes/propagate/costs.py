"""Ranks one axis's options for an op by the communication that they cause, now and later.

An option that moves nothing always wins: a batch stays split even where gathering it would send less than
reducing the result does. The exception is the gradient of a placed weight, whose split is the result's goal:
it is no more to be summed at full size than the weight is to be gathered.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fshard.ir import WHOLE, Pending, Split, State
from fshard.rules import Option

# Prices, in bytes.
_LATENCY = 1 << 18  # of starting a collective
_MOVING_A_WEIGHT = 1 << 60  # that the policy split: the last resort
_SUMMING_A_WHOLE_GRADIENT = _MOVING_A_WEIGHT / 2  # of such a weight: the last resort but one


@dataclass(frozen=True)
class Operand:
    """An op's input, as it lies on one axis."""

    nbytes: int
    state: State  # as it is made
    moved: frozenset[State]  # the states that earlier ops have paid for
    last_use: bool  # so that leaving it pending saves its reduction
    placed: bool  # a weight that the policy split on this axis

    @property
    def whole_at_hand(self) -> bool:
        return self.state is WHOLE or WHOLE in self.moved

    def stays_pending(self, want: State) -> bool:
        """Returns whether reading it as `want` puts off a reduction that nothing else needs."""
        return isinstance(want, Pending) and self.state == want and self.last_use


class Cost(NamedTuple):
    """What counts against an option. Less is better, and each field only breaks the ties of those above."""

    traffic: float  # the bytes that cross the axis because of it, with `_LATENCY` for each collective
    has_handler: bool  # whose own collectives are not in `traffic`
    masked_inputs: int  # whole inputs that it reads as pending sums, with zeros on all ranks but one
    new_reductions: int  # the bytes to reduce its results later, unless it only passes a pending sum on
    changed_inputs: int  # split or pending inputs that it doesn't read as they lie
    wasteful: bool  # it slices where it could leave all whole, or communicates and ends with nothing split
    fresh_cut: bool  # no input or goal suggested its cut


def rank(
    options: Sequence[Option],
    operands: Sequence[Operand],
    reductions: Sequence[int],
    ranks: int,
    goals: Sequence[Split | None] = (),
) -> list[Option]:
    """Returns the options that are worth having, cheapest first. Equal ones keep their order.

    Args:
        reductions: For each result, the bytes to reduce it later if it is left pending.
        ranks: The size of the axis.
        goals: For each result, the split of the placed weight that it is the gradient of.
    """
    costs = [(cost_of(option, operands, reductions, ranks, goals), i) for i, option in enumerate(options)]
    return [options[i] for _, i in sorted(pair for pair in costs if pair[0] is not None)]


def cost_of(
    option: Option,
    operands: Sequence[Operand],
    reductions: Sequence[int],
    ranks: int,
    goals: Sequence[Split | None] = (),
) -> Cost | None:
    """Returns an option's cost, or None if it must not be chosen. The arguments are those of `rank`."""
    reads = list(zip(operands, option.inputs, strict=True))
    moved = sum(_move_bytes(operand, want, ranks) for operand, want in reads)
    if moved == math.inf:
        return None
    sharded = [(operand.state, want) for operand, want in reads if operand.state is not WHOLE]
    changed = sum(have != want for have, want in sharded)
    if option.handler and not moved and changed == len(sharded):
        return None  # it would split inputs that are at hand whole, only to communicate
    if option.fresh and moved:
        splits = [(have, want) for have, want in sharded if isinstance(have, Split)]
        if not splits:
            return None  # a reduce-scatter is only chosen where something wants its result
        if not any(isinstance(want, Split) and want.dim == have.dim for have, want in splits):
            moved = 2 * moved + _LATENCY  # a new dimension will probably have to be moved back

    put_off = sum(operand.stays_pending(want) for operand, want in reads)
    later = sum(
        nbytes + _LATENCY
        for nbytes, state in zip(reductions, option.outputs, strict=True)
        if isinstance(state, Pending)
    )
    missed = sum(
        _missed_goal_bytes(nbytes, state, goal, ranks)
        for nbytes, state, goal in zip(reductions, option.outputs, goals, strict=False)
        if goal
    )
    now = moved + _LATENCY if moved else 0
    reads_a_split = any(isinstance(want, Split) for want in option.inputs)
    return Cost(
        traffic=now + (later if moved or put_off else 0) + missed,
        has_handler=option.handler is not None,
        masked_inputs=sum(isinstance(want, Pending) for want in option.inputs) - put_off,
        new_reductions=0 if put_off else later,
        changed_inputs=changed,
        wasteful=not reads_a_split if moved else reads_a_split,
        fresh_cut=option.fresh,
    )


def _move_bytes(operand: Operand, want: State, ranks: int) -> float:
    """Returns the bytes that cross the axis to bring an input to `want`. Any collective costs at least 1."""
    if isinstance(want, Pending):  # nothing is gathered or reduced only to be masked
        return 0 if operand.stays_pending(want) or operand.whole_at_hand else math.inf
    if operand.state == want or operand.whole_at_hand or want in operand.moved:
        return 0
    if isinstance(operand.state, Pending):  # an all-reduce sends twice what a reduce-scatter does
        return 1 + operand.nbytes * (2 if want is WHOLE else 1)
    gather_or_all_to_all = operand.nbytes / (1 if want is WHOLE else ranks)
    return 1 + operand.placed * _MOVING_A_WEIGHT + gather_or_all_to_all


def _missed_goal_bytes(nbytes: int, state: State, goal: Split, ranks: int) -> float:
    """Returns the price of bringing a gradient that is made in `state` to its weight's split."""
    if state in (goal, WHOLE):
        return 0
    return _SUMMING_A_WHOLE_GRADIENT if isinstance(state, Pending) else _LATENCY + nbytes / ranks
