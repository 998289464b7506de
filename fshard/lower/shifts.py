"""A move of a value between two layouts, as calls in one rank's program."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fshard.group import Transfer
from fshard.layout import spell
from fshard.lower.flights import Flights
from fshard.lower.frame import Frame
from fshard.lower.movers import Reshard, mover
from fshard.lower.program import Var
from fshard.schedule.steps import Shift, Step


def start_shift(frame: Frame, flights: Flights, step: Step, shift: Shift) -> None:
    """Packs the inputs and starts the collective. A local move is done at once."""
    move, value, mesh, code = shift.moves[0], step.inputs[0].value, frame.mesh, frame.code
    inputs = [frame.var(piece) for piece in step.inputs]
    if move.kind == "slice" or move.kind == "mask":
        fn = mover(move, value.shape, frame.coords, "")
        frame.vars[step.outputs[0]] = code.alias(frame.shape(step.outputs[0]), fn, inputs[0], None)
        return
    before, after = (spell(value.shape, value.dtype, layout, mesh) for layout in (move.source, move.target))
    reshard = Reshard(move, value.shape, frame.coords, f"the {move.kind} of {before} at {step.origin.source}")
    numel = sum(math.prod(x.shape) for x in inputs)
    transfer = reshard.transfer(value.dtype, nccl=frame.on_gpu)
    if len(inputs) > 1:
        outbox = code.make((numel,), value.dtype, _concatenated, inputs)
        transfer = Transfer("all_reduce", outbox.nbytes)
    elif reshard.pack:
        outbox = code.make((numel,), value.dtype, reshard.pack, inputs[0])
    else:
        outbox = code.alias(inputs[0].shape, Tensor.contiguous, inputs[0])
    inbox = Var((numel,), value.dtype) if len(inputs) > 1 else frame.new(step.outputs[0])
    options = {"dtype": value.dtype, "device": value.device}
    code.emit(torch.empty, (inbox.shape,), (inbox,), kwargs=options, dense=True)

    def unpack() -> None:
        start = 0
        for piece in step.outputs:
            if reshard.unpack:
                frame.vars[piece] = frame.new(piece)
                code.emit(reshard.unpack, (inbox,), (frame.vars[piece],), effect="pure", dense=True)
            else:
                frame.vars[piece] = code.window(inbox, start, frame.shape(piece))
            start += math.prod(frame.shape(piece))

    flights.launch(step, reshard.start, move.axes, (inbox, outbox), transfer, unpack)
    what = f"{before} -> {after}" + (f" and {len(inputs) - 1} more" if len(inputs) > 1 else "")
    flights.announce(step, move.kind, move.axes, shift.reason, what)


def _concatenated(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.reshape(-1) for x in tensors])
