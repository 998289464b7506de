"""`masked_scatter` and its backward op, as a count of the mask and a lookup.

The tensor and its mask then stay split. Any of their pieces may need any row of the source.
"""

import math
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fshard.graph import Target

if TYPE_CHECKING:
    from fshard.trace.recorder import Recorder


def forward(recorder: "Recorder", op: Target, named: dict[str, Any]) -> Any:
    x, mask, source = named["self"], named["mask"], named["source"]
    if mask.dtype != torch.bool or x.dtype != source.dtype:
        return NotImplemented
    x = x.expand(torch.broadcast_shapes(x.shape, mask.shape))
    if not x.numel():
        return x.clone()
    picks, width = _by_rows(mask, x)
    counts, rows = _running_count(picks), source.numel() // width
    recorder.checks.require(
        counts <= rows, "masked_scatter's source has fewer elements than its mask selects"
    )
    if not rows:
        return x.clone()
    table = source.reshape(-1)[: rows * width].view(rows, width)
    found = table.index_select(0, (counts - 1).clamp(0, rows - 1).view(-1))
    return torch.where(picks, found.view(x.shape), x).contiguous()


def backward(recorder: "Recorder", op: Target, named: dict[str, Any]) -> Any:
    grad, sizes = named["grad_output"], named["sizes"]
    picks, width = _by_rows(named["mask"], grad)
    rows = math.prod(sizes) // width if grad.numel() else 0
    if not rows:
        return grad.new_zeros(sizes)
    positions = (_running_count(picks) - 1).clamp(0, rows - 1).view(-1)
    picked = torch.where(picks, grad, grad.new_zeros(())).reshape(-1, width)
    table = grad.new_zeros(rows, width).index_add(0, positions, picked)
    spare = math.prod(sizes) - table.numel()
    return (F.pad(table.view(-1), (0, spare)) if spare else table).view(sizes)


def _by_rows(mask: Tensor, x: Tensor) -> tuple[Tensor, int]:
    """The mask with size 1 on the last dimensions, which it is broadcast along, and their size in `x`."""
    mask, width = mask.expand(x.shape), 1
    for dim in reversed(range(x.ndim)):
        if mask.stride(dim) and mask.shape[dim] != 1:
            break
        mask, width = mask[(*[slice(None)] * dim, slice(1))], width * x.shape[dim]
    return mask, width


def _running_count(mask: Tensor) -> Tensor:
    """The cumulative sum in row-major order. Of each entry of dimension 0, the others need only its total."""
    by_entry = mask.reshape(len(mask) if mask.ndim else 1, -1)
    totals = by_entry.sum(1, keepdim=True)
    return by_entry.cumsum(1) + (totals.cumsum(0) - totals)
