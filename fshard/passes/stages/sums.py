"""Lets each stage add up its own terms of a sum, so that one partial sum crosses and not every term.

That gives a tied weight an accumulator on each stage that reads it, which are added after the loop, and a
global norm one number from each stage.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from fshard.compat.ops import aten_op
from fshard.ir import Pending
from fshard.ir.graph import Op, Phase
from fshard.ir.loops import TOTAL
from fshard.passes.propagate import Choice, Execution
from fshard.passes.schedule.activations import is_view_of
from fshard.passes.schedule.instructions import (
    Compute,
    Instruction,
    LocalValue,
    Reduce,
    Reshard,
    readers_of,
    redone,
)

aten = torch.ops.aten

_SCALINGS = (aten.mul.Tensor, aten.div.Tensor, aten.clone.default, aten_op("_to_copy.default"))
_Parts = dict[int, LocalValue]  # by stage


def summing_instructions(instrs: Sequence[Instruction]) -> set[Instruction]:
    """Returns the totals of loops, the sums after a backward pass, and the linear steps that lead to them."""
    readers, found = readers_of(instrs), set[Instruction]()
    for instr in reversed(instrs):
        if not _terms(instr):
            continue
        (out,) = instr.outputs
        leads_to_sums = all(x in found and out not in x.inputs[_terms(x) :] for x in readers[out])
        if instr.origin.section % 2:
            sums = instr.target is TOTAL or leads_to_sums
        elif instr.origin.phase not in (Phase.WEIGHT_GRADIENT, Phase.UPDATE):
            sums = False
        elif instr.target is aten.add.Tensor:
            sums = all(
                x in found or isinstance(x.action, Reduce) or not x.origin.backward for x in readers[out]
            )
        else:
            sums = leads_to_sums and bool(readers[out])
        if sums:
            found.add(instr)
    return found


def _terms(instr: Instruction) -> int:
    """Returns how many of its first inputs it is linear in, taken together."""
    action, values = instr.action, (*instr.inputs, *instr.outputs)
    if len(instr.outputs) != 1 or not instr.inputs or any(x.layout.slot for x in values):
        return 0
    first, out = values[0].value.dtype, values[-1].value.dtype
    if not (first.is_floating_point and out.is_floating_point) or out.itemsize < first.itemsize:
        return 0  # terms that cancel could overflow a narrower dtype
    if isinstance(action, Reshard):
        return int(all(s == Pending() for x in values for s in x.layout.states if isinstance(s, Pending)))
    if not isinstance(action, Compute) or action.choice.handled:
        return 0
    op = action.op
    if op.target is TOTAL or (op.target is aten.add.Tensor and len(op.inputs) == 2 and not op.kwargs):
        kinds = {(x.value.shape, x.value.dtype, x.value.device, x.layout) for x in values}
        return len(op.inputs) if len(kinds) == 1 else 0
    scales = op.target in _SCALINGS or (op.target is aten.masked_fill.Scalar and op.args[2] == 0)
    once = op.args[0] is op.inputs[0] and op.inputs[0] not in op.inputs[1:]
    return int(once and (scales or is_view_of(instr)))


def with_partial_sums(
    instrs: Sequence[Instruction], stages: Mapping[Instruction, int], summing: Collection[Instruction]
) -> list[Instruction]:
    """Returns the instructions with stages in their origins. Those that sum run on their terms' stages."""
    result: list[Instruction] = []
    parts: dict[LocalValue, _Parts] = {}
    for instr in instrs:
        terms = [parts.get(x, {}) for x in instr.inputs[: _terms(instr)]] if instr in summing else []
        # A factor from another stage may come too late for some of the parts.
        follows = parts.keys().isdisjoint(instr.inputs[len(terms) :])
        holders = sorted({stage for term in terms for stage in term}) if follows else []
        if len(holders) > 1:
            terms = [term or {holders[0]: x} for term, x in zip(terms, instr.inputs, strict=False)]
            parts[instr.outputs[0]] = {stage: _part(instr, terms, stage, result) for stage in holders}
            result += _sum_of(parts[instr.outputs[0]], instr)
            continue
        stage = holders[0] if holders else stages.get(instr)
        result.append(instr.on_stage(stage))
        if stage is not None:
            parts.update((x, {stage: x}) for x in instr.outputs)
        elif len(instr.inputs) == 1 and len(part := parts.get(instr.inputs[0], {})) == 1:  # a view
            parts.update((x, dict.fromkeys(part, x)) for x in instr.outputs)
    return result


def _part(instr: Instruction, terms: Sequence[_Parts], stage: int, result: list[Instruction]) -> LocalValue:
    """Returns one stage's part of the instruction's result, and appends what makes it."""
    own = [term[stage] for term in terms if stage in term]
    action = instr.action
    if len(own) < len(terms):
        if instr.target is not TOTAL or stage not in terms[0]:
            return own[0]
        assert isinstance(action, Compute)  # this stage has no earlier total to go on from
        op = Op(TOTAL, (action.op.inputs[0], None), {}, action.op.outputs, action.op.origin)
        action = Compute(op, replace(action.choice, inputs=action.choice.inputs[:1]))
    made = Instruction(action, (*own, *instr.inputs[len(terms) :]), instr.outputs, instr.origin)
    result.append(redone(made, {}).on_stage(stage))
    return result[-1].outputs[0]


def _sum_of(parts: _Parts, instr: Instruction) -> Iterator[Instruction]:
    """Yields free instructions that add the parts up to the instruction's own result, for other readers."""
    (out,), (total, *others) = instr.outputs, parts.values()
    value, layout, origin = out.value, out.layout, instr.origin._replace(phase=Phase.UPDATE)
    op = Op(aten.add.Tensor, (value, value), {}, (value,), origin)
    add = Compute(op, Choice(Execution.AS_TRACED, (layout, layout), (layout,)))
    for k, part in enumerate(others, 1):
        inputs, total = (total, part), out if k == len(others) else LocalValue(value, layout)
        yield Instruction(add, inputs, (total,), origin)
