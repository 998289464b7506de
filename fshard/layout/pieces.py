"""Cutting a rank's piece out of a whole tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fshard.layout.cut import Spans
from fshard.layout.mesh import Coords
from fshard.layout.tensor import Layout


def take_spans(whole: Tensor, held: Sequence[Spans]) -> Tensor:
    """The indices `held` of each dimension: a view, unless some dimension has several spans."""
    for dim, spans in enumerate(held):
        parts = [whole.narrow(dim, start, stop - start) for start, stop in spans or ((0, 0),)]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return whole


def piece_of(whole: Tensor, layout: Layout, coords: Coords) -> Tensor:
    """What the rank at `coords` stores of `whole`, flattened."""
    piece = take_spans(whole, layout.spans(tuple(whole.shape), coords)).reshape(-1)
    if layout.slot is None:
        return piece
    start, stop = layout.slot.segment.piece(layout.slot.index, coords)
    return piece[start:stop]
