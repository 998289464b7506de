"""The final order: reduce and update as early as possible, and hide collectives behind compute."""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from fshard.ir import Layout
from fshard.passes.propagate import Execution
from fshard.passes.schedule.activations import hide_reshards
from fshard.passes.schedule.instructions import (
    Compute,
    FlatUpdate,
    Gather,
    Instruction,
    LocalValue,
    Reduce,
    Reshard,
    Start,
    Wait,
    ancestors,
    in_order,
    readers_of,
)

aten = torch.ops.aten

_Pair = tuple[Instruction, Instruction]  # a collective's start and finish

_LARGE_BYTES = 1 << 24
_AT_ONCE = -1.0  # a priority: as soon as its inputs are there
_GRADIENT_OPS = (aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, aten._to_copy.default, aten.clone.default)


def last_reads(instrs: Sequence[Instruction], outputs: Iterable[LocalValue]) -> dict[LocalValue, float]:
    """The position of the last instruction that reads each piece; half a place later through an alias."""
    last: dict[LocalValue, float] = dict.fromkeys(outputs, float("inf"))
    for position in reversed(range(len(instrs))):
        instr = instrs[position]
        if isinstance(instr.action, Gather) and instr.aliases:
            pairs = [(source, [view]) for source, view in zip(instr.inputs, instr.outputs, strict=True)]
        else:
            pairs = [(source, list(instr.outputs) if instr.aliases else []) for source in instr.inputs]
        for piece, views in pairs:
            last[piece] = max(last.get(piece, 0), position, *(last.get(view, 0) + 0.5 for view in views))
    return last


def overlap(
    instrs: Sequence[Instruction], outputs: Sequence[LocalValue], overwritten: Mapping[LocalValue, LocalValue]
) -> list[Instruction]:
    """`overwritten` maps a result to the donated input whose memory it should take."""
    constants = _constants(instrs)
    body = [instr for instr in instrs if not (instr.outputs and instr.outputs[0] in constants)]
    body = in_order(body, _eager(body, overwritten))
    body = hide_reshards(in_order(*split_collectives(body)))
    ordered: list[Instruction] = []
    done: set[LocalValue] = set()
    for needs, instr in [*((instr.inputs, [instr]) for instr in body), (tuple(outputs), [])]:
        for constant in list(ancestors(needs, constants, done)):  # made only when first read
            ordered.append(constant)
            done.update(constant.outputs)
        ordered += instr
    return ordered


def _constants(instrs: Sequence[Instruction]) -> dict[LocalValue, Instruction]:
    constants: dict[LocalValue, Instruction] = {}
    for instr in instrs:
        local = isinstance(instr.action, Compute) or (isinstance(instr.action, Reshard) and instr.aliases)
        if local and all(piece in constants for piece in instr.inputs):
            constants.update(dict.fromkeys(instr.outputs, instr))
    return constants


def _eager(
    instrs: Sequence[Instruction], overwritten: Mapping[LocalValue, LocalValue]
) -> dict[Instruction, float]:
    """Autograd and the optimizer leave these until the whole backward pass is over, which costs memory."""
    readers = readers_of(instrs)
    reads = last_reads([_unread(instr) for instr in instrs], ())
    priority: dict[Instruction, float] = {}
    feeding: set[Instruction] = set()
    for instr in reversed(instrs):
        following = [reader for piece in instr.outputs for reader in readers[piece]]
        gradient = instr.origin.backward or any(piece.layout.pending_axes for piece in instr.inputs)
        light = (
            (instr.aliases and not isinstance(instr.action, Gather))
            or instr.target in _GRADIENT_OPS
            or isinstance(instr.action, Reshard)
        )
        if isinstance(instr.action, Reduce) or (
            gradient and light and following and feeding.issuperset(following)
        ):
            feeding.add(instr)
            priority[instr] = _AT_ONCE
        elif isinstance(instr.action, FlatUpdate):
            replaced = [
                reads.get(overwritten[piece], _AT_ONCE) for piece in instr.outputs if piece in overwritten
            ]
            priority[instr] = max(replaced, default=_AT_ONCE) + 0.25
        elif (
            instr.execution is Execution.FLAT_REDUCE or instr.is_scalar
        ):  # every unit's update waits for these
            priority[instr] = _AT_ONCE
    return priority


def _unread(instr: Instruction) -> Instruction:
    """A kernel doesn't wait for its own reads, nor for other kernels', which are just as early."""
    return replace(instr, inputs=()) if isinstance(instr.action, FlatUpdate) else instr


def split_collectives(instrs: Sequence[Instruction]) -> tuple[list[Instruction], dict[Instruction, float]]:
    """Splits every collective into a start and a wait, and gives the priorities that part a unit's two.

    Each gather starts when the one before it is needed, and each reduction ends when the next has started.
    So two of each kind are in flight at most. A reshard's two stay together, for `hide_reshards` to part.
    """
    result: list[Instruction] = []
    priority: dict[Instruction, float] = {}
    gathers: list[_Pair] = []
    stages: tuple[list[_Pair], ...] = ([], [])  # reduce-scatters, then all-reduces over replicas
    for position, instr in enumerate(instrs):
        parts: tuple[Instruction, ...] = (instr,)
        if instr.communicates:
            token = LocalValue(instr.outputs[0].value, Layout(()))
            held = tuple(p for p in instr.inputs if p.layout.slot or isinstance(instr.action, Reshard))
            start = Instruction(Start(instr), instr.inputs, (token,), instr.origin)
            parts = pair = (start, Instruction(Wait(instr), (token, *held), instr.outputs, instr.origin))
            if not isinstance(instr.action, Reshard):
                (gathers if isinstance(instr.action, Gather) else stages[bool(held)]).append(pair)
        result += parts
        priority.update(dict.fromkeys(parts, position))
    for (_, finish), (start, next_finish) in itertools.pairwise(gathers):
        between = instrs[int(priority[finish]) + 1 : int(priority[next_finish])]
        priority[start] = priority[finish] + _prefetch_delay(finish, next_finish, between) + 0.1
    if gathers:
        priority[gathers[0][0]] = _AT_ONCE
    finished: dict[LocalValue, float] = {}
    for stage in stages:
        for start, _ in stage:
            priority[start] = max(priority[start], finished.get(start.inputs[0], 0))
        for (start, finish), following in itertools.zip_longest(stage, stage[1:]):
            priority[finish] = max(priority[start], priority[following[0]] if following else 0) + 0.2
            finished.update(dict.fromkeys(finish.outputs, priority[finish]))
    if not stages[1]:
        _take_turns(gathers, stages[0], priority)
    return result, priority


def _prefetch_delay(current: Instruction, following: Instruction, between: Sequence[Instruction]) -> int:
    """How many of the instructions between the waits for two gathers run before the second starts.

    The last unit of the forward pass stays gathered for its backward pass, which is long enough to hide a
    gather of its own size. Starting sooner would hold that buffer through the loss, where memory often peaks.
    """
    if current.origin.backward or not following.origin.backward:
        return 0
    held, wanted = (sum(piece.value.nbytes for piece in instr.outputs) for instr in (current, following))
    weights = set(current.outputs)
    for position, instr in enumerate(between if 2 * held >= wanted else ()):
        if not weights.isdisjoint(instr.inputs):
            if instr.aliases:
                weights.update(instr.outputs)
            elif instr.origin.backward:
                return position
    return 0


def _take_turns(
    gathers: Sequence[_Pair], reductions: Sequence[_Pair], priority: dict[Instruction, float]
) -> None:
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
