"""Inserts the moves that take each value to the layouts in which it is read, and folds casts into them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch

from fshard.compat.ops import is_view, op_name
from fshard.ir import VARYING, WHOLE, Layout, Pending, Segment, Split
from fshard.ir.graph import Origin, Value
from fshard.ir.layout import moves_between
from fshard.ir.loops import entering
from fshard.passes.propagate import Execution, Placed
from fshard.passes.schedule.instructions import (
    Compute,
    Gather,
    Instruction,
    LocalValue,
    Reduce,
    Reshard,
    makers_of,
    needed,
    readers_of,
)
from fshard.policy import Assignment, Unit


def insert_moves(
    placed: Placed, assignment: Assignment
) -> tuple[list[LocalValue], list[Instruction], list[LocalValue]]:
    """Returns the inputs, instructions and outputs. Each gather and reduction still has one member."""
    graph = placed.graph
    demands: defaultdict[Value, list[Layout]] = defaultdict(list)
    for op in graph.ops:
        for value, layout in zip(op.inputs, placed.choices[op].inputs, strict=True):
            demands[value].append(layout)
    for value, layout in zip(graph.outputs, placed.outputs, strict=True):
        demands[value].append(layout)
    units = {segment: unit for unit in assignment.units for segment in unit.segments}
    supply = _Supply(demands, units, assignment.data_axes)
    inputs = [
        supply.add(LocalValue(v, layout), Origin())
        for v, layout in zip(graph.inputs, placed.inputs, strict=True)
    ]
    for op in graph.ops:
        choice = placed.choices[op]
        reason = f"for {op_name(op.target)}"
        if (k := entering(op)) is not None:
            supply.get(
                op.inputs[k], choice.inputs[k], op.origin._replace(section=op.origin.section - 1), reason
            )
        reads = tuple(
            supply.get(v, to, op.origin, reason) for v, to in zip(op.inputs, choice.inputs, strict=True)
        )
        if (
            choice.execution is Execution.IDENTITY
            and choice.inputs == choice.outputs
            and op.inputs[0].shape == op.results[0].shape
        ):
            supply.add(reads[0], op.origin, op.results[0])
            continue
        made = tuple(
            supply.add(LocalValue(v, to), op.origin) for v, to in zip(op.results, choice.outputs, strict=True)
        )
        supply.instrs.append(Instruction(Compute(op, choice), reads, made, op.origin))
    outputs = [
        supply.get(v, to, None, "for a result") for v, to in zip(graph.outputs, placed.outputs, strict=True)
    ]
    return inputs, supply.instrs, outputs


class _Supply:
    """The layouts in which each value exists so far, and the instructions that make them."""

    def __init__(
        self,
        demands: Mapping[Value, Sequence[Layout]],
        units: Mapping[Segment, Unit],
        data_axes: tuple[int, ...],
    ) -> None:
        self._demands, self._units, self._data_axes = demands, units, data_axes
        self._by_layout: dict[Value, dict[Layout, LocalValue]] = {}  # the first is how the value was made
        self._origins: dict[Value, Origin] = {}
        self.instrs: list[Instruction] = []

    def add(self, local: LocalValue, origin: Origin, value: Value | None = None) -> LocalValue:
        value = value or local.value
        self._by_layout[value], self._origins[value] = {local.layout: local}, origin
        return local

    def get(self, value: Value, layout: Layout, origin: Origin | None, reason: str) -> LocalValue:
        """Returns the value in a layout, after adding the moves that take it there."""
        by_layout = self._by_layout[value]
        if layout in by_layout:
            return by_layout[layout]
        made = next(iter(by_layout.values()))
        origin = origin or self._origins[value]
        if layout.slot is not None:
            source = self.get(value, self._before_reduction(value, made.layout, layout), origin, reason)
            axes = source.layout.pending_axes
            made_at = self._origins[value]._replace(layer=origin.layer)  # many layers may take one constant
            return self._emit(Reduce(self._units[layout.slot.segment], axes), value, source, layout, made_at)
        if made.layout.slot is not None and (whole := Layout(made.layout.states)) not in by_layout:
            self._emit(Gather(self._units[made.layout.slot.segment]), value, made, whole, origin)
        for target in (self._shared_layout(value, made.layout, layout), layout):
            local = min(
                (p for p in by_layout.values() if not p.layout.slot),
                key=lambda p: _distance(p.layout, target),
            )
            for move in moves_between(local.layout, target):
                at = self._origins[value] if move.kind == "all_reduce" else origin
                local = by_layout.get(move.target) or self._emit(
                    Reshard((move,), reason), value, local, move.target, at
                )
        return local

    def _emit(
        self,
        action: Gather | Reduce | Reshard,
        value: Value,
        source: LocalValue,
        layout: Layout,
        origin: Origin,
    ) -> LocalValue:
        local = self._by_layout[value][layout] = LocalValue(value, layout)
        self.instrs.append(Instruction(action, (source,), (local,), origin))
        return local

    def _read_whole(self, value: Value, axis: int) -> bool:
        return any(to.slot is None and to.states[axis] is WHOLE for to in self._demands[value])

    def _shared_layout(self, value: Value, made: Layout, layout: Layout) -> Layout:
        """Returns the layout to pass through: whole where another reader wants that, to take a slice."""
        for axis, state in enumerate(layout.states):
            if isinstance(state, Split) and state != made.states[axis] and self._read_whole(value, axis):
                layout = layout.on(axis, WHOLE)
        return layout

    def _before_reduction(self, value: Value, made: Layout, layout: Layout) -> Layout:
        """Returns the layout that leaves the sums over the data axes to the unit's own reduction."""
        source = Layout(layout.states)
        for axis in self._data_axes:
            if (
                made.states[axis] == Pending()
                and source.states[axis] is WHOLE
                and not self._read_whole(value, axis)
            ):
                source = source.on(axis, Pending())
        return source


def _distance(source: Layout, target: Layout) -> tuple[int, int]:
    assert VARYING not in source.states or source == target, (source, target)
    moves = moves_between(source, target)
    return sum(not move.local for move in moves), len(moves)


def _cast_to(instr: Instruction) -> torch.dtype | None:
    """Returns the new dtype, if the instruction only casts between floating types."""
    if instr.target is not torch.ops.aten._to_copy.default or instr.execution is not Execution.RULE:
        return None
    before, after = instr.inputs[0].value, instr.outputs[0].value
    plain = before.dtype.is_floating_point and after.dtype.is_floating_point and before.device == after.device
    return after.dtype if plain else None


def fold_casts(instrs: Sequence[Instruction], outputs: Collection[LocalValue]) -> list[Instruction]:
    """Gathers a parameter narrow if it is only read narrow, and widens a gradient as it is copied."""
    readers, makers = readers_of(instrs), makers_of(instrs)
    returned = set(outputs)
    narrowed: dict[LocalValue, LocalValue] = {}
    for instr in instrs:
        if isinstance(instr.action, Gather):
            narrowed.update(_narrowed(instr.outputs[0], readers, returned))
    folded = []
    for instr in instrs:
        new = instr.reading(narrowed)
        if new is not instr and isinstance(instr.action, Compute) and _cast_to(instr):
            new = replace(
                new,
                action=Compute(instr.action.op, replace(instr.action.choice, execution=Execution.IDENTITY)),
            )
        elif isinstance(instr.action, Reduce) and (cast := makers.get(instr.inputs[0])) and _cast_to(cast):
            source = cast.inputs[0]
            if source not in narrowed and source.value.dtype.itemsize < cast.outputs[0].value.dtype.itemsize:
                new = replace(instr, inputs=(source,))
        if any(local in narrowed for local in instr.outputs):
            new = replace(new, outputs=tuple(narrowed[local] for local in instr.outputs))
        folded.append(new)
    return needed(folded, outputs)


def _narrowed(
    whole: LocalValue, readers: Mapping[LocalValue, Sequence[Instruction]], returned: Collection[LocalValue]
) -> dict[LocalValue, LocalValue]:
    """Returns the parameter and its views in the narrower dtype that all their readers cast to, if any."""
    family, dtypes = [whole], set()
    for local in family:
        for reader in readers[local]:
            if is_view(reader.target) and all(out.value.dtype == whole.value.dtype for out in reader.outputs):
                family.extend(reader.outputs)
            else:
                dtypes.add(_cast_to(reader))
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if (
        dtype is None
        or dtype.itemsize >= whole.value.dtype.itemsize
        or any(local in returned for local in family)
    ):
        return {}
    return {local: local.cast(dtype) for local in family}
