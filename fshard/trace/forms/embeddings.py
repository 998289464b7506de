"""Embeddings with one table for each example, as gathers and scatters that keep the examples apart.

`vmap` stacks the tables into one and adds an offset to each example's indices, after which any example
could name any row.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fshard.graph import Target
from fshard.trace.simplify import RESHAPES

if TYPE_CHECKING:
    from fshard.trace.recorder import Recorder

aten = torch.ops.aten


def forward(recorder: "Recorder", op: Target, named: dict[str, Any]) -> Any:
    weight, indices = named["weight"], named["indices"]
    rows = _own_rows(recorder, indices, weight.shape[0]) if weight.ndim == 2 else None
    if rows is None:
        return NotImplemented
    tables = weight.unflatten(0, (len(rows), -1))
    return tables.gather(1, rows.expand(-1, -1, weight.shape[1])).view(*indices.shape, weight.shape[1])


def backward(recorder: "Recorder", op: Target, named: dict[str, Any]) -> Any:
    grad, count = named["grad_output"], named["num_weights"]
    plain = named["padding_idx"] < 0 and not named["scale_grad_by_freq"]
    rows = _own_rows(recorder, named["indices"], count) if plain else None
    if rows is None:
        return NotImplemented
    examples, lookups, width = *rows.shape[:2], grad.shape[-1]
    wide = grad.reshape(examples, lookups, width).to(torch.promote_types(grad.dtype, torch.float32))
    tables = wide.new_zeros(examples, count // examples, width).scatter_add(1, rows.expand_as(wide), wide)
    return tables.to(grad.dtype).view(count, width)


def _own_rows(recorder: "Recorder", indices: Tensor, count: int) -> Tensor | None:
    """For indices of stacked tables, each example's within its own, as [examples, lookups, 1]."""
    producers = recorder.builder.producers
    added = producers.get(recorder.value_of(indices))
    if added is None or added.target is not aten.add.Tensor or len(added.inputs) != 2 or added.kwargs:
        return None
    own, offsets = added.inputs
    if not indices.ndim or not indices.numel() or own.shape != indices.shape:
        return None
    examples = len(indices)
    if offsets.shape != (examples, *[1] * (indices.ndim - 1)) or count % examples:
        return None
    while (source := producers.get(offsets)) and source.target in RESHAPES:
        offsets = source.inputs[0]
    if not source or source.target is not aten.arange.start_step:
        return None
    if (*source.args, 1)[:3] != (0, count, count // examples):
        return None
    return recorder.inputs.fake_for(own).long().view(examples, -1, 1)
