"""A move of a value between two layouts, as a call in one rank's program."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fshard.group import Group
from fshard.layout import Pending, spell
from fshard.lower.frame import Frame
from fshard.lower.movers import mover
from fshard.lower.program import Collective, GroupOf
from fshard.schedule.steps import Shift, Step


def lower_shift(frame: Frame, step: Step, shift: Shift) -> None:
    move, value, mesh = shift.moves[0], step.inputs[0].value, frame.mesh
    inputs = [frame.var(piece) for piece in step.inputs]
    if move.local:
        fn = mover(move, value.shape, frame.coords, "")
        frame.vars[step.outputs[0]] = frame.code.alias(frame.shape(step.outputs[0]), fn, inputs[0], None)
        return
    before, after = (spell(value.shape, value.dtype, layout, mesh) for layout in (move.source, move.target))
    what = f"{before} -> {after}" + (f" and {len(inputs) - 1} more" if len(inputs) > 1 else "")
    label = f"the {move.kind} of {before} at {step.origin.source}"
    outs = [frame.new(piece) for piece in step.outputs]
    frame.vars.update(zip(step.outputs, outs, strict=True))
    if len(inputs) == 1:
        call = frame.code.emit(
            mover(move, value.shape, frame.coords, label), (inputs[0], GroupOf(move.axes)), outs
        )
    else:
        pending = move.source.states[move.axes[0]]
        assert isinstance(pending, Pending)
        call = frame.code.emit(
            _all_reduce_packed, (inputs, GroupOf(move.axes), pending.kind, label), outs, single=False
        )
    nbytes = max(sum(var.nbytes for var in side) for side in (inputs, outs))
    assert move.kind != "slice" and move.kind != "mask"
    call.dense = True
    call.collectives = (
        Collective(move.kind, mesh.named(move.axes), nbytes, shift.reason, what, step.origin.source),
    )


def _all_reduce_packed(tensors: Sequence[Tensor], group: Group, kind: str, what: str) -> list[Tensor]:
    packed = torch.cat([x.reshape(-1) for x in tensors])
    out = torch.empty_like(packed)
    group.all_reduce(out, packed, kind, what)()
    parts = out.split_with_sizes([x.numel() for x in tensors])
    return [part.view(x.shape) for part, x in zip(parts, tensors, strict=True)]
