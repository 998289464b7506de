"""A rank's tensor memory during each call of its program, by what it holds."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from fshard.compat.bindings import COPY_EACH
from fshard.kernels.experts import SORT_RECEIVED, SORTED_MM, TAKE_ROWS
from fshard.kernels.rows import MAP_ROWS
from fshard.passes.lower.dispatch import inbox_for_rows
from fshard.passes.lower.memory import arena_spans, lifetimes, pack_arena
from fshard.passes.lower.ops import Handled
from fshard.passes.lower.program import Program, Var
from fshard.passes.pipeline import Scheduled
from fshard.planner.formatting import size
from fshard.planner.tasks import launches, workspace_of

aten = torch.ops.aten

_ACCUMULATING = (aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, aten._to_copy.default, Tensor.copy_)


@dataclass(frozen=True, slots=True)
class Memory:
    """Bytes on one rank. Activations include the batch; buffers are gathered weights and their spare room."""

    parameters: int
    optimizer_state: int
    gradients: int
    activations: int
    buffers: int

    @property
    def total(self) -> int:
        return self.parameters + self.optimizer_state + self.gradients + self.activations + self.buffers

    def plus(self, activations: int) -> "Memory":
        return replace(self, activations=self.activations + activations) if activations else self

    def parts(self) -> dict[str, int]:
        return {field.name.replace("_", " "): getattr(self, field.name) for field in fields(self)}

    def __str__(self) -> str:
        return ", ".join(f"{name} {size(nbytes)}" for name, nbytes in self.parts().items() if nbytes)


_PARAMETERS, _STATE, _GRADIENTS, _ACTIVATIONS, _BUFFERS = range(5)


def memory_of(scheduled: Scheduled, program: Program, device: torch.device) -> tuple[Memory, ...]:
    """One entry for each call, and one for the return."""
    handled = [call for call in program.calls if isinstance(call.fn, Handled)]
    fresh = {var for call in handled for var in call.outs if var is not None}
    spans, end = lifetimes(program, fresh), len(program.calls)
    kinds = _kinds(scheduled, program)
    freed = _freed(scheduled, program)
    spans.update((var, (0, end)) for var in program.inputs if var not in freed)
    changes = [[0] * (end + 2) for _ in fields(Memory)]

    def hold(kind: int, nbytes: int, first: int, last: int) -> None:
        changes[kind][first] += nbytes
        changes[kind][last + 1] -= nbytes

    for var, span in spans.items():
        hold(kinds.get(var, _ACTIVATIONS), var.nbytes, *span)
    for position, call in enumerate(program.calls):
        hold(_ACTIVATIONS, workspace_of(call, scheduled.schedule.mesh), position, position)
    if device.type == "cpu":  # the arena is there throughout, and the scratch buffers lie within it
        packed = arena_spans(program)
        hold(_BUFFERS, pack_arena(packed)[1], 0, end)
        for var, span in packed.items():
            hold(_BUFFERS, -var.nbytes, *span)
    columns = (itertools.accumulate(change[:-1]) for change in changes)
    return tuple(itertools.starmap(Memory, zip(*columns, strict=True)))


def worst_peak_bytes(program: Program, balanced: Sequence[Memory]) -> int | None:
    """The peak if every row that travels to an expert comes to this rank. None if no rows travel."""
    most: dict[Var | None, int] = {}  # the rows of each variable that has as many as arrive
    limits = {call.args[2]: call.args[3] for call in program.calls if call.fn is inbox_for_rows}
    if not limits:
        return None
    for call in program.calls:
        if call.fn is SORT_RECEIVED:
            limits.update(dict.fromkeys(call.outs, limits[call.args[1]]))
        elif call.fn in (inbox_for_rows, MAP_ROWS, SORTED_MM, TAKE_ROWS):
            most.update((call.outs[0], limits[var]) for var in call.reads if var in limits)
    extra = [0] * (len(balanced) + 1)
    for var, (first, last) in lifetimes(program).items():
        if var in most and var.dtype is not None:
            nbytes = most[var] * var.shape[1] * var.dtype.itemsize - var.nbytes
            extra[first] += nbytes
            extra[last + 1] -= nbytes
    return max(
        memory.total + more for memory, more in zip(balanced, itertools.accumulate(extra), strict=False)
    )


def _freed(scheduled: Scheduled, program: Program) -> set[Var]:
    """The inputs that go after their last use. The caller still holds any that isn't a donated flat shard."""
    return {
        var
        for var, bundle in zip(program.inputs[1:], scheduled.schedule.input_bundles, strict=False)
        if bundle.run.segment.kind == "flat"
        and bundle.run.segment.mesh.count(bundle.run.segment.axes) > 1
        and all(scheduled.spare[i] for i in bundle.positions)
    }


def _kinds(scheduled: Scheduled, program: Program) -> dict[Var, int]:
    """What each variable that owns memory holds, unless that is activations."""
    kinds: dict[Var, int] = {}
    for call in program.calls:
        if call.effect == "scratch" and call.outs[0] is not None:
            late = (call.origin.backward or call.origin.sweep) and "all_gather of" not in call.label
            kinds[call.outs[0]] = _GRADIENTS if late else _BUFFERS
    stored = _stored(scheduled, program)
    kinds |= stored
    gathering = False
    for call in filter(launches, program.calls):  # a unit's later buffers follow the one that is listed
        if call.collectives and call.collectives[0].unit is None:
            continue  # of activations
        gathering = call.collectives[0].kind == "all_gather" if call.collectives else gathering
        for root in (root for var in call.reads for root in var.roots()):
            if root not in stored:
                kinds[root] = _BUFFERS if gathering else _GRADIENTS
            elif not gathering and root not in program.inputs:
                kinds[root] = _GRADIENTS
    _add_partial_gradients(program, kinds)
    return kinds


def _stored(scheduled: Scheduled, program: Program) -> dict[Var, int]:
    schedule, roles, successors = (
        scheduled.schedule,
        scheduled.assignment.roles,
        scheduled.assignment.successors,
    )
    replaced: Sequence[int | None] = [
        *(successors[i] for i in scheduled.computed),
        *scheduled.traced.trace.written,
    ]
    leaves = [
        *(
            (var, replaced[bundle.positions[0]])
            for var, bundle in zip(program.outputs, schedule.output_bundles, strict=False)
        ),
        *(
            (var, bundle.positions[0])
            for var, bundle in zip(program.inputs[1:], schedule.input_bundles, strict=False)
        ),
    ]
    return {
        root: _PARAMETERS if leaf is not None and roles[leaf] == "" else _STATE
        for var, leaf in leaves
        for root in var.roots()
    }


def _add_partial_gradients(program: Program, kinds: dict[Var, int]) -> None:
    """What is only summed, scaled or copied on its way to a reduction is a gradient too."""
    for call in reversed(program.calls):
        if call.fn is COPY_EACH and any(kinds.get(root) == _GRADIENTS for root in call.args[0][0].roots()):
            kinds.update((root, _GRADIENTS) for x in call.args[1] for root in x.roots() if root not in kinds)
        if not any(call.fn is fn for fn in _ACCUMULATING):
            continue
        target = call.outs[0] if call.outs else call.kwargs.get("out", call.args[0])
        if isinstance(target, Var) and any(kinds.get(root) == _GRADIENTS for root in target.roots()):
            for var in call.reads:
                if math.prod(var.shape) == math.prod(target.shape) > 1:
                    kinds.update((root, _GRADIENTS) for root in var.roots() if root not in kinds)
