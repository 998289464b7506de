"""Lowers what the stages of a pipeline send to each other. A message is one buffer of bytes."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fshard.ir import Shape, spell
from fshard.ir.graph import Origin
from fshard.ir.sizes import hint
from fshard.passes.lower.program import Collective, GroupOf, Var
from fshard.passes.lower.state import InFlight, RankState
from fshard.passes.lower.trips import MAIL, Mail, Rounds, start_swap
from fshard.passes.schedule.instructions import Exchange, Instruction, LocalValue, Post, Turns

_ALIGNMENT = 256  # bytes, at which each of a message's tensors starts


def _offsets(state: RankState, values: Sequence[LocalValue]) -> list[int]:
    """Returns where each value starts in their message, and then where that ends."""
    sizes = [math.prod(state.shape(x)) * x.value.dtype.itemsize for x in values]
    rooms = [*(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes[:-1]), *sizes[-1:]]
    return list(itertools.accumulate(rooms, initial=0))


def _member(message: Tensor, start: int, shape: Shape, dtype: torch.dtype) -> Tensor:
    return message[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _packed(tensors: Sequence[Tensor], offsets: Sequence[int], device: torch.device) -> Tensor:
    """Returns their message, which is a view of a lone tensor if it can be."""
    if len(tensors) == 1 and (x := tensors[0]).numel() > 1 and x.is_contiguous() and x.device == device:
        return x.resolve_conj().resolve_neg().view(-1).view(torch.uint8)
    message = torch.empty(offsets[-1], dtype=torch.uint8, device=device)
    for x, start in zip(tensors, offsets, strict=False):
        _member(message, start, x.shape, x.dtype).copy_(x, non_blocking=device.type != "cpu")
    return message


def _pack(state: RankState, values: Sequence[LocalValue]) -> Var:
    tensors, offsets = [*map(state.var, values)], _offsets(state, values)
    message = Var((offsets[-1],), torch.uint8, tuple(tensors) if len(tensors) == 1 else ())
    state.code.emit(_packed, (tensors, offsets, state.device), (message,))
    return message


def _unpack(state: RankState, message: Var, values: Sequence[LocalValue]) -> None:
    for x, start in zip(values, _offsets(state, values), strict=False):
        var, value = state.new(x, message), x.value
        state.code.emit(_member, (message, start, var.shape, value.dtype), (var,), effect="view", dense=True)
        if value.device.type != state.device.type:
            var = state.code.make(var.shape, value.dtype, Tensor.to, var, value.device)
        state.vars[x] = var


def _listed(state: RankState, axis: int, values: Sequence[LocalValue], origin: Origin) -> Collective:
    """Returns what the plan says of a message."""
    first = max(values, key=lambda x: x.value.nbytes)
    what = spell(first.value.shape, first.value.dtype, first.layout, state.mesh)
    what += f" and {len(values) - 1} more" if len(values) > 1 else ""
    reason = f"from the {'backward' if origin.backward else origin.phase.value} of stage {origin.stage}"
    nbytes = hint(_offsets(state, values)[-1])
    return Collective("send", state.mesh.named([axis]), nbytes, reason, what, origin.source)


def start_exchange(state: RankState, in_flight: InFlight, instr: Instruction, action: Exchange) -> None:
    """Starts a swap outside a loop."""
    outbox, inbox = _pack(state, instr.inputs), Var((_offsets(state, instr.outputs)[-1],), torch.uint8)
    state.code.emit(
        torch.empty, (inbox.shape,), (inbox,), kwargs={"dtype": torch.uint8, "device": state.device}
    )
    halves = zip((instr.inputs, instr.outputs), action.origins, strict=True)
    listed = [_listed(state, action.axis, values, origin) for values, origin in halves if origin]
    args = GroupOf((action.axis,)), inbox, outbox, action.peer, listed[0].reason
    in_flight.start(instr, start_swap, args, lambda: _unpack(state, inbox, instr.outputs), *listed)


def lower_post(state: RankState, instr: Instruction, action: Post) -> None:
    """Hands a message to what runs the loop, or takes one from it."""
    if instr.inputs:
        state.code.do(Mail.send, MAIL, action.message, _pack(state, instr.inputs))
    else:
        message = Var((_offsets(state, instr.outputs)[-1],), torch.uint8)
        state.code.emit(Mail.take, (MAIL, action.message), (message,))
        _unpack(state, message, instr.outputs)


def rounds_of(state: RankState, turns: Turns) -> Rounds:
    """Returns all that running a pipeline's loop takes on this rank, apart from its body and its group."""
    position = state.coords[turns.axis]
    sizes = {k: _offsets(state, values)[-1] for k, (values, _) in turns.contents.items()}
    listed = {k: _listed(state, turns.axis, *content) for k, content in turns.contents.items()}
    return Rounds(turns.table.trips, tuple(turns.table.by_position[position]), sizes, listed, state.device)
