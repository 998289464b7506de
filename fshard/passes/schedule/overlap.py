"""Puts the instructions in their final order, which frees memory early and hides collectives behind compute.

    1. Reductions and updates run as soon as they can.
    2. Each collective becomes a start and a wait. A unit's are parted here, and an activation's in
       activations.py.
    3. A constant is made just before it is first read.

The first two state where they want an instruction through an `_Order`. Each section is ordered alone, so no
collective is in flight where a loop begins or ends.
"""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from fshard.ir import Layout
from fshard.ir.effects import Effect
from fshard.ir.loops import BEGIN, END, TOTAL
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

_LARGE_BYTES = 1 << 24  # of a reduction that takes turns with the gathers
_GRADIENT_OPS = (aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, aten._to_copy.default, aten.clone.default)
_WEIGHTING = (aten.mul.Tensor, aten.masked_fill.Scalar)  # of a microbatch's results


def overlap(
    instrs: Sequence[Instruction], outputs: Sequence[LocalValue], overwritten: Mapping[LocalValue, LocalValue]
) -> list[Instruction]:
    """Returns the final order. `overwritten` maps a result to the donated input whose memory it may take."""
    sections = itertools.groupby(sorted(instrs, key=section_of), section_of)
    ordered: list[Instruction] = []
    for section in reversed([list(section) for _, section in sections]):
        begin, end = ([instr for instr in section if instr.target is marker] for marker in (BEGIN, END))
        body = [instr for instr in section if instr not in begin and instr not in end]
        needed = [*outputs, *(local for instr in ordered for local in instr.inputs)]
        ordered = [*begin, *overlap_section(body, needed, overwritten), *end, *ordered]
    return ordered


def section_of(instr: Instruction) -> int:
    return instr.origin.section


def overlap_section(
    instrs: Sequence[Instruction], outputs: Sequence[LocalValue], overwritten: Mapping[LocalValue, LocalValue]
) -> list[Instruction]:
    """Returns the final order of instructions that run together. `outputs` are read after them."""
    constants = _constants(instrs)
    body = [instr for instr in instrs if not (instr.outputs and instr.outputs[0] in constants)]
    body = hide_reshards(split_collectives(_free_gradients_early(body, overwritten)))
    return _with_constants(body, outputs, constants)


class _Spot(NamedTuple):
    """Where an instruction is wanted. Spots sort in the order of execution."""

    position: int  # of the instruction that it is, or follows, in the order that was given
    behind: tuple[bool, ...] = ()  # for each link in a chain of anchors from there, whether it is a wait


_BEGINNING = _Spot(-1)


class _Order:
    """Collects wishes about where instructions run. None ever runs before its inputs are made.

    A wish refers to where its anchor is wanted at the time, and replaces earlier wishes. Behind one anchor,
    waits come last. Otherwise ties keep the order that was given.
    """

    def __init__(self, groups: Iterable[Iterable[Instruction]]) -> None:
        """The instructions of a group share a position."""
        self._spots = {instr: _Spot(position) for position, group in enumerate(groups) for instr in group}

    def spot(self, instr: Instruction) -> _Spot:
        return self._spots[instr]

    def run_at_once(self, instr: Instruction) -> None:
        self._spots[instr] = _BEGINNING

    def run_after(self, instr: Instruction, *anchors: Instruction) -> None:
        """Puts it right behind the last of the anchors, or else behind all that run at once."""
        self._put_behind(instr, max(map(self.spot, anchors), default=_BEGINNING))

    def run_halfway(self, instr: Instruction, first: _Spot, last: _Spot) -> None:
        self._put_behind(instr, _Spot((first.position + last.position) // 2))

    def run_no_sooner_than(self, instr: Instruction, anchor: Instruction) -> None:
        self._spots[instr] = max(self.spot(instr), self.spot(anchor))

    def result(self) -> list[Instruction]:
        return in_order(sorted(self._spots, key=self.spot))

    def _put_behind(self, instr: Instruction, spot: _Spot) -> None:
        self._spots[instr] = _Spot(spot.position, (*spot.behind, isinstance(instr.action, Wait)))


class LastRead(NamedTuple):
    """When a value's memory is read. An instruction can't both read it through a view and overwrite it."""

    position: int
    through_view: bool = False


def last_reads(
    instrs: Sequence[Instruction], outputs: Iterable[LocalValue], *, by_updates: bool = True
) -> dict[LocalValue, LastRead]:
    """Returns the last read of each value's memory. The outputs are read after the last instruction."""
    last = dict.fromkeys(outputs, LastRead(len(instrs)))
    for position, instr in reversed(list(enumerate(instrs))):
        if isinstance(instr.action, FlatUpdate) and not by_updates:
            continue
        views = instr.outputs if instr.aliases else ()
        for i, local in enumerate(instr.inputs):
            latest = last.get(local) or LastRead(position)
            for view in views[i : i + 1] if isinstance(instr.action, Gather) else views:
                if view in last:
                    latest = max(latest, LastRead(last[view].position, through_view=True))
            last[local] = latest
    return last


def _free_gradients_early(
    instrs: Sequence[Instruction], overwritten: Mapping[LocalValue, LocalValue]
) -> list[Instruction]:
    """Moves up the reductions and the updates, which autograd and the optimizer leave until the end."""
    order, readers = _Order([instr] for instr in instrs), readers_of(instrs)
    reads = last_reads(instrs, (), by_updates=False)  # other updates are just as early
    for instr in instrs:
        if isinstance(instr.action, FlatUpdate):
            replaced = (overwritten[local] for local in instr.outputs if local in overwritten)
            order.run_after(instr, *(instrs[reads[old].position] for old in replaced if old in reads))
    feeding: set[Instruction] = set()  # the reductions and totals, and the light work that leads only to them
    for instr in reversed(instrs):
        if instr.keeps_order:
            continue
        following = [reader for local in instr.outputs for reader in readers[local] if not reader.is_tap]
        if (
            isinstance(instr.action, Reduce)
            or instr.target is TOTAL
            or (following and feeding.issuperset(following) and _is_light_work_on_gradient(instr))
        ):
            feeding.add(instr)
            order.run_at_once(instr)
        elif (
            instr.execution is Execution.FLAT_REDUCE or instr.is_scalar or instr.is_tap
        ):  # every update waits for these
            order.run_at_once(instr)
    return order.result()


def _is_light_work_on_gradient(instr: Instruction) -> bool:
    if instr.origin.section % 2 and instr.target in _WEIGHTING:
        return True
    gradient = instr.origin.backward or any(local.layout.pending_axes for local in instr.inputs)
    view = instr.aliases and not isinstance(instr.action, Gather)
    return gradient and (view or instr.target in _GRADIENT_OPS or isinstance(instr.action, Reshard))


class _Halves(NamedTuple):
    start: Instruction
    wait: Instruction


def split_collectives(instrs: Sequence[Instruction]) -> list[Instruction]:
    """Splits every collective into a start and a wait, and parts those of units.

    Each gather starts when the one before it is needed, and each reduction ends when the next has started.
    So two of each kind are in flight at most. An activation's two stay together, for `hide_reshards` to part.
    """
    halves = {instr: _split(instr) for instr in instrs if instr.communicates}
    groups: list[Sequence[Instruction]] = [halves.get(instr, (instr,)) for instr in instrs]
    gathers = [pair for instr, pair in halves.items() if isinstance(instr.action, Gather)]
    reductions = [pair for instr, pair in halves.items() if isinstance(instr.action, Reduce)]
    reduce_scatters = [pair for pair in reductions if not pair.start.inputs[0].layout.slot]
    all_reduces = [pair for pair in reductions if pair.start.inputs[0].layout.slot]  # over the replicas

    order = _Order(groups)
    if gathers:
        order.run_at_once(gathers[0].start)
    for previous, gather in itertools.pairwise(gathers):
        between = groups[order.spot(previous.wait).position + 1 : order.spot(gather.wait).position]
        order.run_after(gather.start, _prefetch_anchor(previous, gather, between))
    _wait_behind_the_next(order, reduce_scatters)
    waits = {local: pair.wait for pair in reduce_scatters for local in pair.wait.outputs}
    for all_reduce in all_reduces:
        if wait := waits.get(all_reduce.start.inputs[0]):
            order.run_no_sooner_than(all_reduce.start, wait)
    _wait_behind_the_next(order, all_reduces)
    if not all_reduces:
        _take_turns(order, gathers, [pair for pair in reduce_scatters if _is_large_on_cpu(pair)])
    return order.result()


def _split(instr: Instruction) -> _Halves:
    """Returns the start and the wait. The wait reads the inputs that are sent from where they lie."""
    token = LocalValue(instr.outputs[0].value, Layout(()))
    of_unit = isinstance(instr.action, (Gather, Reduce))
    held = tuple(local for local in instr.inputs if local.layout.slot or not of_unit)
    return _Halves(
        Instruction(Start(instr), instr.inputs, (token,), instr.origin),
        Instruction(Wait(instr), (token, *held), instr.outputs, instr.origin),
    )


def _prefetch_anchor(
    previous: _Halves, gather: _Halves, between: Sequence[Sequence[Instruction]]
) -> Instruction:
    """Returns the instruction after which a gather starts: the previous one's wait, but for one case.

    The last unit of the forward pass stays gathered for its backward pass, which is long enough to hide a
    gather of its own size. Starting sooner would hold that buffer through the loss, where memory often peaks.
    """
    turns_back = gather.wait.origin.backward and not previous.wait.origin.backward
    if not turns_back or 2 * _result_bytes(previous) < _result_bytes(gather):
        return previous.wait
    weights, anchor = set(previous.wait.outputs), previous.wait
    for group in between:
        if not weights.isdisjoint(group[0].inputs):
            if group[0].aliases:
                weights.update(group[0].outputs)
            elif group[0].origin.backward:
                return anchor
        anchor = group[-1]
    return previous.wait


def _wait_behind_the_next(order: _Order, reductions: Sequence[_Halves]) -> None:
    for reduction, following in itertools.zip_longest(reductions, reductions[1:]):
        order.run_after(reduction.wait, reduction.start, (following or reduction).start)


def _take_turns(order: _Order, gathers: Sequence[_Halves], reductions: Sequence[_Halves]) -> None:
    """Hides each reduction behind the first half of a unit's work, and the next gather behind the second.

    On the CPU, buffers have memory of their own all step long, so each one in flight adds to the peak.
    An accelerator's take the place of activations that the backward pass has freed.
    """
    starts = [order.spot(gather.start) for gather in gathers]
    for reduction in reductions:
        begins = order.spot(reduction.start)
        if (k := bisect.bisect_left(starts, begins)) == len(gathers):
            continue
        ends = min(order.spot(reduction.wait), order.spot(gathers[k].wait))
        order.run_halfway(reduction.wait, begins, ends)
        order.run_no_sooner_than(gathers[k].start, reduction.wait)


def _result_bytes(collective: _Halves) -> int:
    return sum(result.value.nbytes for result in collective.wait.outputs)


def _is_large_on_cpu(reduction: _Halves) -> bool:
    return reduction.wait.outputs[0].value.device.type == "cpu" and _result_bytes(reduction) >= _LARGE_BYTES


def _constants(instrs: Sequence[Instruction]) -> dict[LocalValue, Instruction]:
    """Returns the makers of the values that depend on no input, and can be made at any time or never."""
    constants: dict[LocalValue, Instruction] = {}
    for instr in instrs:
        movable = isinstance(instr.action, (Compute, Reshard)) and instr.effect.may.drop
        movable &= instr.effect is not Effect.LOOPS
        if movable and not instr.communicates and all(local in constants for local in instr.inputs):
            constants.update(dict.fromkeys(instr.outputs, instr))
    return constants


def _with_constants(
    body: Sequence[Instruction], outputs: Sequence[LocalValue], constants: Mapping[LocalValue, Instruction]
) -> list[Instruction]:
    """Puts the maker of each constant before its first reader."""
    ordered: list[Instruction] = []
    done: set[LocalValue] = set()
    for needs, reader in [*((instr.inputs, [instr]) for instr in body), (tuple(outputs), [])]:
        for maker in list(ancestors(needs, constants, done)):
            ordered.append(maker)
            done.update(maker.outputs)
        ordered += reader
    return ordered
