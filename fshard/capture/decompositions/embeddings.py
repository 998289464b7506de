"""Embeddings and bags of embeddings, as ops that can be split.

`vmap` stacks one table for each example into one, and adds an offset to each example's indices, after which
any example could name any row. Gathers and scatters keep the examples apart.

ATen's `embedding_bag` ops flatten a batch of bags, and pass workspaces whose shapes depend on the kernel
that ran. The ops here take either `indices` of shape [bags, length], or flat ones and the `offsets` at which
the bags start. They run the same kernels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fshard.capture.recorder import Recorder
from fshard.compat.bindings import define_op
from fshard.compat.ops import Target, aten_op
from fshard.compat.tracing import plain_dispatch
from fshard.ir.simplify import RESHAPES

aten = torch.ops.aten

SUM_MODE, MEAN_MODE, MAX_MODE = range(3)

Bags = tuple[Tensor, Tensor | None]  # indices and offsets


def embedding_forward(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    weight, indices = named["weight"], named["indices"]
    rows = _own_rows(recorder, indices, weight.shape[0]) if weight.ndim == 2 else None
    if rows is None:
        return NotImplemented
    tables = weight.unflatten(0, (len(rows), -1))
    return tables.gather(1, rows.expand(-1, -1, weight.shape[1])).view(*indices.shape, weight.shape[1])


def embedding_backward(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    grad, count = named["grad_output"], named["num_weights"]
    plain = named["padding_idx"] < 0 and not named["scale_grad_by_freq"]
    rows = _own_rows(recorder, named["indices"], count) if plain else None
    if rows is None:
        return NotImplemented
    examples, lookups, width = *rows.shape[:2], grad.shape[-1]
    wide = grad.reshape(examples, lookups, width).to(torch.promote_types(grad.dtype, torch.float32))
    tables = wide.new_zeros(examples, count // examples, width).scatter_add(1, rows.expand_as(wide), wide)
    return tables.to(grad.dtype).view(count, width)


def _own_rows(recorder: Recorder, indices: Tensor, count: int) -> Tensor | None:
    """Returns each example's indices in its own table, as [examples, lookups, 1], if tables are stacked."""
    producers = recorder.builder.producers
    added = producers.get(recorder.value_of(indices))
    if added is None or added.target is not aten.add.Tensor or len(added.inputs) != 2 or added.kwargs:
        return None
    own, offsets = added.inputs
    if not indices.ndim or not indices.numel() or own.shape != indices.shape:
        return None
    examples = indices.shape[0]
    if offsets.shape != (examples, *[1] * (indices.ndim - 1)) or count % examples:
        return None
    while (source := producers.get(offsets)) and source.target in RESHAPES:
        offsets = source.inputs[0]
    if not source or source.target is not aten.arange.start_step:
        return None
    if (*source.args, 1)[:3] != (0, count, count // examples):
        return None
    return recorder.inputs.fake_for(own).long().view(examples, -1, 1)


def _flat(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous().view(-1)


def _starts(indices: Tensor, offsets: Tensor | None) -> Tensor:
    if offsets is not None:
        return offsets.contiguous()
    return torch.arange(0, indices.numel(), indices.shape[1], dtype=indices.dtype, device=indices.device)


def _bag_of_each(indices: Tensor, starts: Tensor) -> Tensor:
    places = torch.arange(indices.numel(), dtype=indices.dtype, device=indices.device)
    return torch.searchsorted(starts[1:], places, right=True, out_int32=indices.dtype == torch.int32)


def _pool(
    weight: Tensor, indices: Tensor, offsets: Tensor | None, scales: Tensor | None, mode: int, padding: int
) -> tuple[Tensor, Tensor | None]:
    if not indices.numel() or not weight.shape[1]:
        pooled, rows = _fake_pool(weight, indices, offsets, scales, mode, padding)
        return pooled.zero_(), None if rows is None else rows.fill_(-1)
    operands = weight, _flat(indices), _starts(indices, offsets)
    kernel = aten_op("_embedding_bag" if mode == MAX_MODE else "_embedding_bag_forward_only")
    pooled, _, sizes, rows = kernel(*operands, False, mode, False, _flat(scales), False, padding)
    return pooled, rows.long().masked_fill_(sizes[:, None] == 0, -1) if mode == MAX_MODE else None


def _fake_pool(weight: Tensor, indices: Tensor, offsets: Tensor | None, *rest: Any) -> tuple[Tensor, Any]:
    shape = (indices if offsets is None else offsets).shape[0], weight.shape[1]
    return weight.new_empty(shape), weight.new_empty(shape, dtype=torch.long) if rest[1] == MAX_MODE else None


def _table_gradient(
    grad: Tensor, indices: Tensor, offsets: Tensor | None, scales: Tensor | None, rows: int, *options: Any
) -> Tensor:
    if not indices.numel() or not grad.numel():
        return grad.new_zeros(rows, grad.shape[1])
    by_frequency, padding = options
    starts = _starts(indices, offsets)
    unread = starts  # a sum needs neither the bags' sizes nor their maxima
    operands = grad.contiguous(), _flat(indices), _bag_of_each(indices, starts), unread, unread
    kernel = aten_op("_embedding_bag_dense_backward")
    result: Tensor = kernel(*operands, rows, by_frequency, SUM_MODE, _flat(scales), padding)
    return result


def _scales_gradient(
    grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor | None, padding: int
) -> Tensor:
    if not indices.numel() or not grad.numel():
        return grad.new_zeros(indices.shape)
    starts = _starts(indices, offsets)
    operands = grad.contiguous(), weight, _flat(indices), starts, _bag_of_each(indices, starts)
    result: Tensor = aten_op("_embedding_bag_per_sample_weights_backward")(*operands, SUM_MODE, padding)
    return result.view(indices.shape)


_BAGS = "Tensor indices, Tensor? offsets"
EMBEDDING_BAG = define_op(
    f"embedding_bag(Tensor weight, {_BAGS}, Tensor? per_sample_weights, int mode, int padding_idx)"
    " -> (Tensor, Tensor?)",
    _pool,
    _fake_pool,
)
"""Each bag's result and, for a maximum, the row that each element came from, or -1 in an empty bag."""

EMBEDDING_BAG_BACKWARD = define_op(
    f"embedding_bag_backward(Tensor grad, {_BAGS}, Tensor? per_sample_weights, int num_weights, "
    "bool scale_grad_by_freq, int padding_idx) -> Tensor",
    _table_gradient,
    lambda grad, indices, offsets, scales, rows, *_: grad.new_empty(rows, grad.shape[1]),
)
"""The table's gradient for a sum. Those for a mean and a maximum are made from other ops."""

PER_SAMPLE_WEIGHTS_BACKWARD = define_op(
    f"embedding_bag_per_sample_weights_backward(Tensor grad, Tensor weight, {_BAGS}, int padding_idx)"
    " -> Tensor",
    _scales_gradient,
    lambda grad, weight, indices, *_: grad.new_empty(indices.shape),
)


def divided_by_sizes(x: Tensor, indices: Tensor, offsets: Tensor | None, padding: int) -> Tensor:
    """Returns each row of `x` over the number of indices in its bag that aren't padding, if there are any."""
    if offsets is None and padding < 0:
        return x / indices.shape[1]
    return (x / _sizes(indices, offsets, padding).clamp(min=1)[:, None]).to(x.dtype)


def _sizes(indices: Tensor, offsets: Tensor | None, padding: int) -> Tensor:
    """Returns the size of each bag in float32, which a half-precision mean needs."""
    if offsets is None:
        return (indices != padding).sum(1).float()
    if padding < 0:
        return (F.pad(offsets[1:], (0, 1), value=indices.shape[0]) - offsets).float()
    ones, counted = torch.ones(2, 1, dtype=torch.float32, device=indices.device), indices != padding
    sizes: Tensor = EMBEDDING_BAG(ones, counted.to(indices.dtype), offsets, None, SUM_MODE, 0)[0]
    return sizes.squeeze(1)


def embedding_bag_forward(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    weight, mode, padding = named["weight"], named["mode"], named["padding_idx"]
    count = named["offsets"].shape[0] - named["include_last_offset"]
    _check(named, count)
    indices, offsets = bags = _bags(recorder, named, count)
    pooled, rows = EMBEDDING_BAG(weight, *bags, _scales(named, indices), mode, padding)
    bag_of_each = _bag_of_each(indices, named["offsets"][:count].to(indices.dtype))
    sizes = _sizes(indices, offsets, padding).to(indices.dtype)
    results = pooled, sizes, sizes.clone() if rows is None else rows.to(indices.dtype)
    pooled, sizes, rows = (x if x.shape[0] == count else x[:count].clone() for x in results)
    return pooled, bag_of_each, sizes, rows


def embedding_bag_backward(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    if named["sparse"]:
        return NotImplemented
    grad, count, padding = named["grad"], named["num_weights"], named["padding_idx"]
    if named["mode"] == MAX_MODE:
        rows = named["maximum_indices"].long()
        zeros = grad.new_zeros(count, grad.shape[1])
        return zeros.scatter_add(0, rows.clamp(min=0), grad.masked_fill(rows < 0, 0))
    bags = _bags(recorder, named, grad.shape[0])
    grad = _for_every_bag(grad, bags)
    if named["mode"] == MEAN_MODE:
        grad = divided_by_sizes(grad, *bags, padding)
    scales = _scales(named, bags[0])
    return EMBEDDING_BAG_BACKWARD(grad, *bags, scales, count, named["scale_grad_by_freq"], padding)


def per_sample_weights_backward(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    bags = _bags(recorder, named, named["grad"].shape[0])
    grad = _for_every_bag(named["grad"], bags)
    return PER_SAMPLE_WEIGHTS_BACKWARD(grad, named["weight"], *bags, named["padding_idx"]).view(-1)


def _check(named: dict[str, Any], count: int) -> None:
    """Raises now what the kernel would raise only once the step runs."""
    weight, indices, offsets, scales = (
        named[name] for name in ("weight", "indices", "offsets", "per_sample_weights")
    )
    if weight.ndim != 2 or not weight.is_floating_point():
        raise RuntimeError("embedding_bag takes a 2-D table of floating point numbers.")
    if not {indices.dtype, offsets.dtype} <= {torch.int32, torch.int64}:
        raise RuntimeError("embedding_bag takes indices and offsets of type int32 or int64.")
    if count < 0:
        raise RuntimeError("With include_last_offset, embedding_bag needs at least one offset.")
    if scales is not None and (scales.dtype, scales.numel()) != (weight.dtype, indices.numel()):
        raise RuntimeError("embedding_bag takes per_sample_weights of the table's type, one for each index.")


def _bags(recorder: Recorder, named: dict[str, Any], count: int) -> Bags:
    """Returns the indices as a matrix if the bags are known to be of one length.

    torch asks that a last offset be the number of indices. If it is less, only the CPU's fast sum leaves the
    rest out: there it starts one more bag, which the caller drops. Elsewhere they join the last bag.
    """
    indices, offsets = named["indices"].reshape(-1), named["offsets"]
    floats = named["grad" if "grad" in named else "weight"]
    plain_sum = named["mode"] == SUM_MODE and named["padding_idx"] < 0
    if count and not (plain_sum and floats.device.type == "cpu" and floats.dtype != torch.float64):
        offsets = offsets[:count]
    dtype = torch.promote_types(indices.dtype, offsets.dtype)
    length = indices.shape[0] // max(count, 1)
    divides = length and length * count == indices.shape[0]
    known = recorder.constants.evaluate(recorder.value_of(offsets), only_aten=True) if divides else None
    if known is not None:
        with plain_dispatch():
            even = torch.equal(known.long(), torch.arange(len(known), device="cpu") * length)
        if even:
            return indices.to(dtype).view(count, length), None
    return indices.to(dtype), offsets.to(dtype)


def _scales(named: dict[str, Any], indices: Tensor) -> Tensor | None:
    scales: Tensor | None = named["per_sample_weights"]
    return None if scales is None else scales.reshape(indices.shape)


def _for_every_bag(grad: Tensor, bags: Bags) -> Tensor:
    return grad if bags[1] is None or bags[1].shape[0] == grad.shape[0] else F.pad(grad, (0, 0, 0, 1))
