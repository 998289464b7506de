"""Moves one tensor between any two layouts, outside a step."""

import torch
from torch import Tensor

from fshard.compat.tensors import storage_id
from fshard.ir import Layout, Shape, spell
from fshard.ir.layout import moves_between
from fshard.passes.lower.reshards import move_function
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.ranks.groups import SoloGroup


def relayout(local: Tensor, shape: Shape, source: Layout, target: Layout, comm: Communicator) -> Tensor:
    """Returns this rank's piece in `target`, maybe as a view of `local`. From replicated, nothing is sent."""
    if source == target:
        return local
    if source.slot is not None:
        local = _unflatten(local, shape, source, comm)
    for move in moves_between(Layout(source.states), Layout(target.states)):
        what = (
            "" if move.local else f"the {move.kind} of {spell(shape, local.dtype, move.source, comm.shape)}"
        )
        group = SoloGroup() if move.local else comm.group(move.axes)
        local = move_function(move, shape, comm.coords, what)(local, group)
    if target.slot is not None:
        start, stop = target.slot.segment.piece(target.slot.index, comm.coords)
        local = local.reshape(-1)[start:stop]
    return local


def copied_into(local: Tensor, shape: Shape, source: Layout, target: Layout, comm: Communicator) -> Tensor:
    """Returns `relayout`'s result contiguous and in new memory, which no later write or donation changes."""
    moved = relayout(local, shape, source, target, comm)
    shared = storage_id(moved) == storage_id(local)
    return moved.clone(memory_format=torch.contiguous_format) if shared else moved.contiguous()


def _unflatten(local: Tensor, shape: Shape, layout: Layout, comm: Communicator) -> Tensor:
    assert layout.slot is not None
    segment, piece_shape = layout.slot.segment, layout.piece_shape(shape, comm.coords)
    if segment.mesh.count(segment.axes) == 1:
        return local.view(piece_shape)
    sizes = [layout.local_shape(shape, coords)[0] for coords in comm.shape.peers(segment.axes, comm.coords)]
    whole = local.new_empty(piece_shape)
    what = f"the all_gather of {segment.members[layout.slot.index].path}"
    comm.group(segment.axes).all_gather(whole.view(-1), local.contiguous(), sizes, what)()
    return whole
