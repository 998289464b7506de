"""The final order: reduce and update as early as possible, and hide collectives behind compute."""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from fshard.layout import Layout
from fshard.propagate import Way
from fshard.schedule.hiding import hide_shifts
from fshard.schedule.order import ancestors, in_order
from fshard.schedule.steps import (
    Compute,
    Finish,
    Gather,
    Kernel,
    Piece,
    Reduce,
    Shift,
    Start,
    Step,
    readers_of,
)

aten = torch.ops.aten

_Pair = tuple[Step, Step]  # a collective's start and finish

_LARGE_BYTES = 1 << 24
_AT_ONCE = -1.0  # a priority: as soon as its inputs are there
_GRADIENT_OPS = (aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, aten._to_copy.default, aten.clone.default)


def last_reads(steps: Sequence[Step], outputs: Iterable[Piece]) -> dict[Piece, float]:
    """The position of the last step that reads each piece; half a step later if through an alias."""
    last: dict[Piece, float] = dict.fromkeys(outputs, float("inf"))
    for position in reversed(range(len(steps))):
        step = steps[position]
        if isinstance(step.action, Gather) and step.aliases:
            pairs = [(source, [view]) for source, view in zip(step.inputs, step.outputs, strict=True)]
        else:
            pairs = [(source, list(step.outputs) if step.aliases else []) for source in step.inputs]
        for piece, views in pairs:
            last[piece] = max(last.get(piece, 0), position, *(last.get(view, 0) + 0.5 for view in views))
    return last


def overlap(
    steps: Sequence[Step], outputs: Sequence[Piece], overwritten: Mapping[Piece, Piece]
) -> list[Step]:
    """`overwritten` maps a result to the donated input whose memory it should take."""
    constants = _constants(steps)
    body = [step for step in steps if not (step.outputs and step.outputs[0] in constants)]
    body = in_order(body, _eager(body, overwritten))
    body = hide_shifts(in_order(*split_collectives(body)))
    ordered: list[Step] = []
    done: set[Piece] = set()
    for needs, step in [*((step.inputs, [step]) for step in body), (tuple(outputs), [])]:
        for constant in list(ancestors(needs, constants, done)):  # made only when first read
            ordered.append(constant)
            done.update(constant.outputs)
        ordered += step
    return ordered


def _constants(steps: Sequence[Step]) -> dict[Piece, Step]:
    constants: dict[Piece, Step] = {}
    for step in steps:
        local = isinstance(step.action, Compute) or (isinstance(step.action, Shift) and step.aliases)
        if local and all(piece in constants for piece in step.inputs):
            constants.update(dict.fromkeys(step.outputs, step))
    return constants


def _eager(steps: Sequence[Step], overwritten: Mapping[Piece, Piece]) -> dict[Step, float]:
    """Autograd and the optimizer leave these until the whole backward pass is over, which costs memory."""
    readers = readers_of(steps)
    reads = last_reads([_unread(step) for step in steps], ())
    priority: dict[Step, float] = {}
    feeding: set[Step] = set()
    for step in reversed(steps):
        following = [reader for piece in step.outputs for reader in readers[piece]]
        gradient = step.origin.backward or any(piece.layout.pending_axes for piece in step.inputs)
        light = (
            (step.aliases and not isinstance(step.action, Gather))
            or step.target in _GRADIENT_OPS
            or isinstance(step.action, Shift)
        )
        if isinstance(step.action, Reduce) or (
            gradient and light and following and feeding.issuperset(following)
        ):
            feeding.add(step)
            priority[step] = _AT_ONCE
        elif isinstance(step.action, Kernel):
            replaced = [
                reads.get(overwritten[piece], _AT_ONCE) for piece in step.outputs if piece in overwritten
            ]
            priority[step] = max(replaced, default=_AT_ONCE) + 0.25
        elif step.way is Way.FLAT_REDUCE or step.is_scalar:  # every unit's update waits for these
            priority[step] = _AT_ONCE
    return priority


def _unread(step: Step) -> Step:
    """A kernel doesn't wait for its own reads, nor for other kernels', which are just as early."""
    return replace(step, inputs=()) if isinstance(step.action, Kernel) else step


def split_collectives(steps: Sequence[Step]) -> tuple[list[Step], dict[Step, float]]:
    """Splits every collective into a start and a wait, and gives the priorities that part a unit's two.

    Each gather starts when the one before it is needed, and each reduction ends when the next has started.
    So two of each kind are in flight at most. A shift's two stay together, for `hide_shifts` to part.
    """
    result: list[Step] = []
    priority: dict[Step, float] = {}
    gathers: list[_Pair] = []
    stages: tuple[list[_Pair], ...] = ([], [])  # reduce-scatters, then all-reduces over replicas
    for position, step in enumerate(steps):
        parts: tuple[Step, ...] = (step,)
        if step.communicates:
            token = Piece(step.outputs[0].value, Layout(()))
            held = tuple(p for p in step.inputs if p.layout.slot or isinstance(step.action, Shift))
            start = Step(Start(step), step.inputs, (token,), step.origin)
            parts = pair = (start, Step(Finish(step), (token, *held), step.outputs, step.origin))
            if not isinstance(step.action, Shift):
                (gathers if isinstance(step.action, Gather) else stages[bool(held)]).append(pair)
        result += parts
        priority.update(dict.fromkeys(parts, position))
    for (_, finish), (start, next_finish) in itertools.pairwise(gathers):
        between = steps[int(priority[finish]) + 1 : int(priority[next_finish])]
        priority[start] = priority[finish] + _prefetch_delay(finish, next_finish, between) + 0.1
    if gathers:
        priority[gathers[0][0]] = _AT_ONCE
    finished: dict[Piece, float] = {}
    for stage in stages:
        for start, _ in stage:
            priority[start] = max(priority[start], finished.get(start.inputs[0], 0))
        for (start, finish), following in itertools.zip_longest(stage, stage[1:]):
            priority[finish] = max(priority[start], priority[following[0]] if following else 0) + 0.2
            finished.update(dict.fromkeys(finish.outputs, priority[finish]))
    if not stages[1]:
        _take_turns(gathers, stages[0], priority)
    return result, priority


def _prefetch_delay(current: Step, following: Step, between: Sequence[Step]) -> int:
    """How many of the steps between the waits for two gathers run before the second starts.

    The last unit of the forward pass stays gathered for its backward pass, which is long enough to hide a
    gather of its own size. Starting sooner would hold that buffer through the loss, where memory often peaks.
    """
    if current.origin.backward or not following.origin.backward:
        return 0
    held, wanted = (sum(piece.value.nbytes for piece in step.outputs) for step in (current, following))
    weights = set(current.outputs)
    for position, step in enumerate(between if 2 * held >= wanted else ()):
        if not weights.isdisjoint(step.inputs):
            if step.aliases:
                weights.update(step.outputs)
            elif step.origin.backward:
                return position
    return 0


def _take_turns(gathers: Sequence[_Pair], reductions: Sequence[_Pair], priority: dict[Step, float]) -> None:
    """Hide a large reduction behind the first half of a unit's work, and the next gather behind the second.

    On the CPU, buffers have memory of their own all step long, so each one in flight adds to the peak.
    An accelerator's take the place of activations that the backward pass has freed.
    """
    starts = [priority[start] for start, _ in gathers]
    for start, finish in reductions:
        values = [piece.value for piece in finish.outputs]
        begins, ends = priority[start], priority[finish]
        k = bisect.bisect_left(starts, begins)
        if (
            k < len(gathers)
            and values[0].device.type == "cpu"
            and sum(v.nbytes for v in values) >= _LARGE_BYTES
        ):
            middle = (begins + min(ends, priority[gathers[k][1]])) / 2
            priority[finish], priority[gathers[k][0]] = middle, max(starts[k], middle + 0.1)
