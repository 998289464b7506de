"""Runs of elements that are delimited by offsets, on a dimension that is split.

Every rank has all the offsets, and reduces its own part of each run. So the result is pending, no shape
depends on the data, and the ranks have equal work however long the runs are.
"""

import torch
from torch import Tensor

from fshard.compat.ops import aten_op
from fshard.layout import Spans
from fshard.layout.pieces import take_spans


def local_offsets(offsets: Tensor, held: Spans) -> Tensor:
    """For each offset, how many of the elements `held` lie before it."""
    start, stop = (held[0][0], held[-1][1]) if held else (0, 0)
    if len(held) <= 1:
        return offsets.clamp(start, stop) - start
    places = take_spans(torch.arange(stop, dtype=offsets.dtype, device=offsets.device), [held])
    return torch.searchsorted(places, offsets.contiguous()).to(offsets.dtype)


def require(holds: Tensor, message: str) -> None:
    """A kernel's check of the global offsets, which the local ones would pass in any case."""
    aten_op("_assert_async.msg")(holds.all(), message)
