"""A rank's share of the random ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.compat.bindings import binding
from fshard.kernels import IOTA
from fshard.layout import Layout, Shape, Spans
from fshard.lower.frame import Frame
from fshard.lower.movers import span_indices
from fshard.lower.program import Var
from fshard.schedule.steps import Piece


def positions(frame: Frame, piece: Piece) -> Var:
    """The counters that random values are a hash of: only those of this rank's piece."""
    layout, value, shape = piece.layout, piece.value, frame.shape(piece)
    window = layout.slot.segment.piece(layout.slot.index, frame.coords) if layout.slot else None
    held = Layout(layout.states).spans(value.shape, frame.coords)
    if window and all(spans == ((0, size),) for spans, size in zip(held, value.shape, strict=True)):
        return frame.code.make(shape, value.dtype, IOTA, shape, [1], window[0], value.device)
    if not window and all(len(spans) == 1 for spans in held):
        strides = [math.prod(value.shape[dim + 1 :]) for dim in range(len(held))]
        start = sum(spans[0][0] * stride for spans, stride in zip(held, strides, strict=True))
        return frame.code.make(shape, value.dtype, IOTA, shape, strides, start, value.device)
    return frame.code.make(shape, value.dtype, _global_indices, value.shape, held, window, value.device)


def _global_indices(
    shape: Shape, held: Sequence[Spans], window: tuple[int, int] | None, device: torch.device
) -> Tensor:
    """The row-major position in the whole tensor of each element that this rank holds."""
    indices = torch.zeros((), dtype=torch.int64, device=device)
    for size, spans in zip(shape, held, strict=True):
        indices = indices.unsqueeze(-1) * size + span_indices(spans, device)
    return indices.view(-1)[window[0] : window[1]] if window else indices


def seeded(
    seed: int, salt: int, device: torch.device, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `fn` with the device's generator seeded for this call, op and shard, and then put it back."""
    generator = (
        torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index or 0]
    )
    state = generator.get_state()
    generator.manual_seed((seed + salt * 0x9E3779B97F4A7C15) % (1 << 63))
    try:
        return binding(fn, args)(*args, **kwargs)
    finally:
        generator.set_state(state)
