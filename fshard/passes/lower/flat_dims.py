"""Sums and broadcasts along some dimensions of a tensor of which a rank has one flat range."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fshard.ir import Shape
from fshard.ir.graph import Op
from fshard.passes.lower.program import Var
from fshard.passes.lower.state import RankState
from fshard.passes.schedule.instructions import Instruction

Window = tuple[int, int]


def along_dims(state: RankState, instr: Instruction, op: Op, x: Var) -> Var:
    """Returns the result of a `sum` that reads a flat range, or of an `expand` that makes one."""
    (source,), (out,) = instr.inputs, instr.outputs
    flat = source if source.layout.slot else out
    piece = flat.layout.piece_shape(flat.value.shape, state.coords)
    window = flat.slot.segment.piece(flat.slot.index, state.coords)
    shape, dtype = state.shape(out), out.value.dtype
    if flat is out:
        return state.code.make(shape, dtype, expand_range, x, piece, window)
    dims = tuple(dim % len(piece) for dim in op.arguments["dim"])
    return state.code.make(shape, dtype, sum_range, x, piece, window, dims, shape, dtype)


def _rows(piece: Shape, window: Window) -> tuple[int, int, int]:
    """Returns the first row that a range touches, the one after its last, and the elements in a row."""
    width = max(math.prod(piece[1:]), 1)
    return window[0] // width, -(-window[1] // width), width


def sum_range(
    x: Tensor, piece: Shape, window: Window, dims: tuple[int, ...], shape: Shape, dtype: torch.dtype
) -> Tensor:
    """Returns what the range `x` of a tensor of the shape `piece` adds to its sum over `dims`.

    >>> sum_range(torch.ones(3), (3, 2), (1, 4), (1,), (3,), torch.float32)
    tensor([1., 2., 0.])
    """
    first, stop, width = _rows(piece, window)
    rows = F.pad(x, (window[0] - first * width, stop * width - window[1])).view(stop - first, *piece[1:])
    total = rows.sum(dims, keepdim=True, dtype=dtype)
    if 0 not in dims:
        total = F.pad(total, (0, 0) * (len(piece) - 1) + (first, piece[0] - stop))
    return total.reshape(shape)


def expand_range(x: Tensor, piece: Shape, window: Window) -> Tensor:
    """Returns a range of `x.expand(piece)`, in new memory.

    >>> expand_range(torch.tensor([[1], [2], [3]]), (3, 2), (1, 4))
    tensor([1, 2, 2])
    """
    first, stop, width = _rows(piece, window)
    return (
        x.expand(piece)[first:stop]
        .reshape(-1)
        .narrow(0, window[0] - first * width, window[1] - window[0])
        .clone()
    )
