"""Finds the ops that run on flat ranges of a unit's buffer: the optimizer, and what else needs no gather.

`Usage` says what later ops will do with each value. With that look-ahead, `FlatChooser` can choose well in
one forward walk.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from fshard.compat.ops import is_view, packet_of
from fshard.ir import WHOLE, Layout, Pending, Split, States
from fshard.ir.graph import Graph, Op, Phase, Value
from fshard.passes.propagate.choices import Choice, Execution
from fshard.passes.propagate.factored import EXPAND, expand_choice, sum_choice, sums_some_dims
from fshard.rules import is_elementwise, own_decomposition

aten = torch.ops.aten

FULL_REDUCTIONS: dict[object, str] = {
    aten.sum.default: "sum",
    aten.sum.dim_IntList: "sum",
    aten.amax.default: "max",
    aten.max.default: "max",
    aten.any.default: "max",
    aten.amin.default: "min",
    aten.min.default: "min",
    aten.all.default: "min",
}

_DIVISIONS = (aten.div, aten.floor_divide, aten.fmod, aten.remainder)


def aligned_inputs(op: Op) -> list[Value]:
    """Returns the inputs of the result's shape, if `op` can run on a flat range of them; else none."""
    if len(op.outputs) != 1 or (out := op.outputs[0]) is None or not is_elementwise(op.target):
        return []
    if not out.dtype.is_floating_point and packet_of(op.target) in _DIVISIONS:
        return []  # a buffer's padding could divide by zero
    if not out.shape and len({value.dtype for value in op.inputs} - {torch.bool}) > 1:
        return []  # a flat range has a dimension, which would change how their dtypes are promoted
    if any(value.shape != out.shape and value.numel != 1 for value in op.inputs):
        return []
    return [value for value in op.inputs if value.shape == out.shape]


def reduces_fully(op: Op) -> bool:
    """Returns whether `op` reduces all of one tensor, in a way that a rank can start on its own range."""
    if len(op.inputs) != 1 or op.inputs[0].numel <= 1 or any(value.numel != 1 for value in op.results):
        return False
    return op.target in FULL_REDUCTIONS or own_decomposition(op.target) is not None


@dataclass
class Usage:
    """What the rest of the graph does with each value."""

    uses: Counter[Value] = field(default_factory=Counter)
    home: dict[Value, Layout] = field(default_factory=dict)  # the slot of the state that it meets or becomes
    read_whole: set[Value] = field(default_factory=set)  # by an op that can't run on a flat range
    needed_whole: set[Value] = field(default_factory=set)  # that, or through elementwise ops
    statistics: set[Value] = field(default_factory=set)  # needed whole, other than by way of an update
    goal: dict[Value, States] = field(default_factory=dict)  # the splits of the placed weight that it updates
    _viewed: set[Value] = field(default_factory=set)  # read only by a view that is bound for a slot
    _updates: set[Value] = field(default_factory=set)  # made elementwise from state, outside a backward pass
    _gradients: set[Value] = field(default_factory=set)  # made by a backward pass, or elementwise from that

    def bound_for_slot(self, value: Value) -> bool:
        """Returns whether a sum that is pending in `value` can wait for its unit's reduction."""
        return value in self._viewed or (value in self.home and value not in self.statistics)

    def follow(self, ops: Sequence[Op]) -> None:
        """Counts the reads of `ops`, and carries each slot forwards through the elementwise ones."""
        for op in ops:
            self.uses.update(set(op.inputs))
            aligned = aligned_inputs(op)
            if op.origin.backward or self._gradients.intersection(
                op.inputs if is_view(op.target) else aligned
            ):
                self._gradients.update(op.results)
            if found := [self.home[v] for v in aligned if v in self.home and v.numel > 1]:
                self.home.setdefault(op.results[0], found[0])
                if not op.origin.backward:
                    self._updates.add(op.results[0])

    def look_back(self, ops: Sequence[Op]) -> None:
        """Carries what is known of the results of `ops` back to their inputs."""
        for op in reversed(ops):
            for value in op.results:
                if value in self.home and self.home[value].split_axes:
                    self.goal[value] = self.home[value].states
            if op.target is aten.t.default and (states := self.goal.get(op.results[0])):
                self.goal[op.inputs[0]] = _transposed(states, len(op.inputs[0].shape))
            if (
                is_view(op.target)
                and self.uses[op.inputs[0]] == 1
                and all(map(self.bound_for_slot, op.results))
            ):
                self._viewed.add(op.inputs[0])
            if reduces_fully(op) or sums_some_dims(op):
                continue
            aligned = aligned_inputs(op)
            direct = set(op.inputs).difference(aligned)
            for values in (self.read_whole, self.needed_whole, self.statistics):
                values.update(direct)
            if aligned:
                self._through_elementwise(aligned, op.results[0])

    def _through_elementwise(self, inputs: Sequence[Value], out: Value) -> None:
        if out in self.statistics:
            self.statistics.update(v for v in inputs if not (out in self._updates and v in self._gradients))
        if out in self.needed_whole or (out.numel <= 1 and out not in self.home):
            self.needed_whole.update(inputs)
        if out in self.home:
            for value in inputs:
                self.home.setdefault(value, self.home[out])


def analyse(graph: Graph, inputs: Sequence[Layout], outputs: Sequence[Layout | None]) -> Usage:
    usage = Usage(Counter(graph.outputs))
    usage.home.update((v, layout) for v, layout in zip(graph.inputs, inputs, strict=True) if layout.slot)
    usage.follow(graph.ops)
    for value, layout in zip(graph.outputs, outputs, strict=True):
        if layout is not None and layout.slot:
            usage.home[value] = layout
        elif layout is not None or value.numel <= 1:
            usage.read_whole.add(value)
    usage.needed_whole |= usage.read_whole
    usage.look_back(graph.ops)
    return usage


def _transposed(states: States, ndim: int) -> States:
    return tuple(Split(ndim - 1 - s.dim, s.cut) if isinstance(s, Split) else s for s in states)


@dataclass(frozen=True)
class FlatChooser:
    """Chooses flat layouts for elementwise ops and full reductions. `layouts` grows as the walk goes on."""

    usage: Usage
    layouts: Mapping[Value, Layout]
    parameters: Collection[Value]
    data_axes: tuple[int, ...]

    def is_gradient(self, value: Value) -> bool:
        """Returns whether it is a sum over the batch that would best be reduced straight into a slot."""
        states = self.layouts[value].states
        pending = any(states[axis] == Pending() for axis in self.data_axes)
        return pending and value not in self.usage.read_whole and value not in self.usage.statistics

    def reduction_layout(self, op: Op) -> Layout | None:
        """Returns the flat layout in which a reduction should read its input, if any."""
        if not (reduces_fully(op) or sums_some_dims(op)):
            return None
        (value,) = op.inputs
        if self.layouts[value].slot:
            return self.layouts[value]
        return self.usage.home.get(value) if self.is_gradient(value) and self.usage.uses[value] > 1 else None

    def reduction(self, op: Op, layout: Layout) -> Choice:
        assert layout.slot is not None
        if sums_some_dims(op):
            return sum_choice(op, layout)
        segment, pending = layout.slot.segment, Pending(FULL_REDUCTIONS[op.target])
        states = tuple(
            pending
            if isinstance(state, Split) or (axis in segment.over and segment.mesh.sizes[axis] > 1)
            else WHOLE
            for axis, state in enumerate(layout.states)
        )
        return Choice(Execution.FLAT_REDUCE, (layout,), (Layout(states),))

    def broadcast(self, op: Op) -> Choice | None:
        """Returns the flat choice for an `expand` of the update that is bound for a slot."""
        if op.target is not EXPAND or op.origin.phase is not Phase.UPDATE or op.inputs[0].numel <= 1:
            return None
        home = self.usage.home.get(op.results[0])
        return None if home is None or op.results[0] in self.usage.needed_whole else expand_choice(op, home)

    def elementwise(self, op: Op, stays_pending: bool) -> Choice | None:
        """Returns a flat choice where that is better. `stays_pending`: a rule can put off the reduction."""
        aligned, usage = aligned_inputs(op), self.usage
        if not aligned:
            return None
        out = op.results[0]
        stored = [value for value in aligned if self.layouts[value].slot]
        gradients = [value for value in aligned if self.is_gradient(value)]
        if out.numel <= 1:
            if out in usage.needed_whole or out not in usage.home:
                return None
            stored = [value for value in stored if self.layouts[value] == usage.home[out]]
            gradients = [value for value in gradients if value not in usage.needed_whole]
        if out in usage.needed_whole:  # worth a gather of its own only if no gather of the inputs would do
            unseen = any(value not in self.parameters and value not in usage.read_whole for value in stored)
            better = unseen or (stored and gradients)
        else:
            better = stored
        if not (better or (gradients and not stays_pending)):
            return None
        homes = [*(self.layouts[value] for value in stored), *(usage.home.get(v) for v in (out, *gradients))]
        layout = (
            usage.home[out]
            if usage.home.get(out) in homes[: len(stored)]
            else next(filter(None, homes), None)
        )
        return None if layout is None else self.in_layout(op, layout)

    def in_layout(self, op: Op, layout: Layout) -> Choice | None:
        """Runs the elementwise `op` in a flat `layout`, unless that would take its inputs off their ranks."""
        assert layout.slot is not None
        aligned = aligned_inputs(op)
        if any(isinstance(self.layouts[v].states[axis], Split) for v in aligned for axis in self.data_axes):
            return None
        if op.results[0].numel == 1:  # a value that every leaf reads, such as a step size, stays whole
            aligned = [v for v in aligned if self.layouts[v] == layout or v not in self.usage.needed_whole]
        if not aligned:
            return None
        whole = Layout.whole(layout.slot.segment.mesh)
        return Choice(
            Execution.FLAT_MAP, tuple(layout if v in aligned else whole for v in op.inputs), (layout,)
        )
