"""Estimates what a placed step costs apart from its units' storage, and what each parameter adds to that."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fshard.capture.call import Traced
from fshard.compat.ops import is_view, packet_of
from fshard.ir import VARYING, Layout, MeshShape, Slot
from fshard.ir.graph import Op, Value
from fshard.ir.layout import Move, moves_between
from fshard.ir.loops import TOTAL, trips_by_section
from fshard.passes.folding import Folded
from fshard.passes.propagate import Placed
from fshard.planner.flops import flops
from fshard.planner.hardware import Hardware
from fshard.planner.tasks import LOOKUPS
from fshard.policy import Assignment
from fshard.policy.paths import enclosing


@dataclass(frozen=True)
class Prices:
    mesh: MeshShape
    hardware: Hardware

    def share(self, value: Value, layout: Layout) -> float:
        """The part of a value that the first rank computes with."""
        return math.prod(layout.piece_shape(value.shape, self.mesh.origin)) / (value.numel or 1)

    def op(self, op: Op, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> float:
        overhead = 0 if self.hardware.queued else self.hardware.op_overhead
        if is_view(op.target) or not op.results:
            return overhead
        values = (*op.inputs, *op.results)
        shares = [self.share(*pair) for pair in zip(values, (*inputs, *outputs), strict=True)]
        touched = [value.nbytes * share for value, share in zip(values, shares, strict=True)]
        if packet_of(op.target) in LOOKUPS:
            touched[0] = touched[-1]
        own = min(filter(None, shares), default=0)
        work = own * flops(op.target, op.args, op.kwargs, op.results[0].numel)
        return overhead + self.hardware.compute(work, values[0].dtype.itemsize, sum(touched))

    def exchange(self, kind: str, nbytes: float, axes: Sequence[int]) -> float:
        return self.hardware.exchange(kind, nbytes, axes, self.mesh)


@dataclass
class Weight:
    """One parameter. Bytes are those of a rank's piece before a unit shards it."""

    path: str
    stored: float
    gathered: float  # less than `stored` if it is cast first
    trained: bool
    placed: tuple[int, ...] = ()  # the axes that split it already, so that no unit does
    state: float = 0.0  # of its mirrors


@dataclass
class Activity:
    """The forward work of a module, or where there are none, of the ops after a parameter's use."""

    seconds: float = 0.0
    saved: float = 0.0  # bytes that the backward pass reads


class Survey:
    """The costs of a whole step, from `placed`, which is the graph of its folded job."""

    def __init__(
        self, traced: Traced, assignment: Assignment, folded: Folded, placed: Placed, prices: Prices
    ) -> None:
        self._prices, self._data_axes = prices, assignment.data_axes
        self._layouts = placed.layouts()
        self._moved: set[tuple[Value, Move]] = set()
        self.weights: dict[Slot, Weight] = {}
        self.activities: defaultdict[str, Activity] = defaultdict(Activity)
        self.seconds = 0.0
        self.trains = any(op.origin.backward for op in placed.graph.ops)
        self._weigh(traced, assignment)
        self._walk(folded, placed)
        for path, activity in list(self.activities.items()):
            layer = enclosing(path, folded.copies) or ""
            self.activities.update(
                (twin + path[len(layer) :], activity) for twin in folded.copies.get(layer, ())
            )

    def _local(self, value: Value, layout: Layout) -> float:
        return value.nbytes * self._prices.share(value, layout)

    def _weigh(self, traced: Traced, assignment: Assignment) -> None:
        graph = traced.trace.graph
        changed = {
            leaf for leaf, same in zip(assignment.successors, traced.same, strict=True) if same is None
        }
        changed.update(traced.trace.written)
        stored = [
            (i, value, layout.slot, self._local(value, layout))
            for i, (value, layout) in enumerate(zip(graph.inputs, assignment.inputs, strict=False))
            if layout.slot
        ]
        narrowed = {
            op.inputs[0]: op.results[0].dtype.itemsize / op.inputs[0].dtype.itemsize
            for op in graph.ops
            if op.target is torch.ops.aten._to_copy.default
        }
        for i, value, slot, nbytes in sorted(stored, key=lambda item: assignment.roles[item[0]] != ""):
            if slot in self.weights:
                self.weights[slot].state += nbytes
            else:
                path, gathered = traced.signature.leaves[i].path, nbytes * min(narrowed.get(value, 1), 1)
                trained, placed = self.trains and i in changed, assignment.inputs[i].split_axes
                self.weights[slot] = Weight(path, nbytes, gathered, trained, placed)

    def _walk(self, folded: Folded, placed: Placed) -> None:
        sources = {  # the parameter that a value is, or is a view or cast of
            value: self.weights[layout.slot].path
            for value, layout in self._layouts.items()
            if layout.slot in self.weights and layout.slot is not None
        }
        unsaved: dict[Value, tuple[Activity, float]] = {}
        bases: dict[Value, Value] = {}
        near, trips = "", trips_by_section(placed.graph.ops)
        for op in placed.graph.ops:
            choice, times = placed.choices[op], folded.times(op.origin.layer)
            times *= trips.get(op.origin.section, 1)
            moving = sum(map(self._move, op.inputs, choice.inputs))
            if op.target is TOTAL or any(layout.slot for layout in (*choice.inputs, *choice.outputs)):
                self.seconds += times * moving
                continue
            seconds = moving + self._prices.op(op, choice.inputs, choice.outputs)
            self.seconds += times * seconds
            read = [sources[value] for value in op.inputs if value in sources]
            if len(op.inputs) == len(read) == 1:
                sources.update(dict.fromkeys(op.results, read[0]))
            elif _views(op):
                bases.update(dict.fromkeys(op.results, bases.get(op.inputs[0], op.inputs[0])))
            elif op.origin.backward:
                for value in op.inputs:
                    activity, nbytes = unsaved.pop(bases.get(value, value), (Activity(), 0))
                    activity.saved += nbytes
            elif not op.origin.sweep:  # later microbatches reuse the first one's memory
                near = read[0] if read else near
                activity = self.activities[op.origin.module or near]
                activity.seconds += seconds
                for value, layout in zip(op.inputs, choice.inputs, strict=True):
                    if (base := bases.get(value, value)) in unsaved and value.numel <= base.numel:
                        maker, nbytes = unsaved[base]  # if it is gathered, that copy is the one kept
                        unsaved[base] = maker, max(nbytes, self._local(value, layout))
                for value, layout in zip(op.results, choice.outputs, strict=True):
                    unsaved[value] = activity, self._local(value, layout)
        for value, layout, port in zip(placed.graph.outputs, placed.outputs, folded.outputs, strict=True):
            self.seconds += folded.times(port.layer) * self._move(value, layout)

    def _move(self, value: Value, want: Layout) -> float:
        have = self._layouts[value]
        if have.states == want.states or VARYING in (*have.states, *want.states):
            return 0.0
        for axis in self._data_axes if want.slot else ():  # the unit's own reduction sees to these
            have = have.on(axis, want.states[axis])
        seconds = 0.0
        for move in moves_between(Layout(have.states), Layout(want.states)):
            if not move.local and (value, move) not in self._moved:
                self._moved.add((value, move))
                nbytes = max(self._local(value, move.source), self._local(value, move.target))
                seconds += self._prices.exchange(move.kind, nbytes, move.axes)
        return seconds


def _views(op: Op) -> bool:
    return is_view(op.target) and len(op.inputs) == 1
