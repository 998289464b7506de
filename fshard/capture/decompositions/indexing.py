"""Advanced indexing and `masked_scatter`, as ops that keep a split dimension where it is.

In `x[torch.arange(len(x)), labels]`, the first index only lines each row up with itself. As a general index
it could name any row, on any rank. `masked_scatter` becomes a count of the mask and a lookup, so that the
tensor and its mask stay split.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fshard.capture.recorder import Recorder
from fshard.compat.ops import Target, aten_op, schema_of
from fshard.ir.graph import Value
from fshard.ir.simplify import RESHAPES, Producers

aten = torch.ops.aten


def index(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    x, indices = named["self"], named["indices"]
    if (rows := _row_mask(x, indices)) is not None:
        return op(x, [rows]).flatten(0, indices[0].ndim - rows.ndim)
    if any(map(_is_mask, indices)):
        return op(x, _as_positions(x, indices))
    lined = _line_up(recorder, x, indices)
    return NotImplemented if lined is None else lined.read(x)


def index_put(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    x, indices, values, accumulate = (named[key] for key in ("self", "indices", "values", "accumulate"))
    if any(map(_is_mask, indices)):
        result = _put_where(x, indices, values, accumulate)
        result = _put_at_positions(recorder, x, indices, values, accumulate) if result is None else result
    elif (lined := _line_up(recorder, x, indices)) and values.dtype == x.dtype:
        result = lined.write(x, values.to(x.device), accumulate)
    else:
        result = None
    if result is None:
        return NotImplemented
    return x.copy_(result) if schema_of(op).written else result


def masked_select(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    """Selects by position, so that only the mask is read."""
    if named["mask"].dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(*torch.atleast_1d(named["self"], named["mask"]))
    return aten.index.Tensor(x, [mask])


def bincount(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    """Adds up in the graph, so that only the bins are read, or nothing where they can't be.

    Bins that depend on parameters, as a router's choices do, must all be below `minlength`.
    """
    bins, weights, length = named["self"], named["weights"], named["minlength"]
    well_formed = bins.ndim == 1 and not (
        bins.is_floating_point() or bins.is_complex() or bins.dtype == torch.bool
    )
    if weights is not None and weights.shape != bins.shape:
        return NotImplemented
    if well_formed and length > 0 and not recorder.reader.can_read(recorder.value_of(bins)):
        message = f"bincount of values that depend on parameters expects them below minlength={length}"
        recorder.checks.require((bins >= 0) & (bins < length), message)
    elif weights is None:
        return NotImplemented
    else:
        (length,) = op(bins, None, length).shape
    if weights is None:
        weights = torch.ones_like(bins, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(length).index_add(0, bins.long(), weights)


def _row_mask(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    """Returns a lone mask without the trailing dimensions that it is expanded to, if it has any.

    So a mask of tokens that is expanded to their embeddings costs a position for each token.
    """
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or not _is_mask(mask) or not mask.numel() or mask.shape != x.shape[: mask.ndim]:
        return None
    rows = mask
    while rows.ndim > 1 and rows.stride(-1) == 0:
        rows = rows.select(-1, 0)
    return None if rows is mask else rows


def _put_at_positions(
    recorder: Recorder, x: Tensor, indices: Sequence[Any], values: Tensor, add: bool
) -> Tensor | None:
    """Returns `x[mask] = values` in a form that can be split, if the step has read the masks anyway."""
    rows = _row_mask(x, indices)
    masks = filter(_is_mask, indices) if rows is None else [rows]
    if not all(recorder.reader.has_fed(aten.nonzero.default, recorder.value_of(mask)) for mask in masks):
        return None
    positions: Any = _as_positions(x, indices if rows is None else [rows])
    if rows is not None:
        count, stop = positions[0].shape[0], indices[0].ndim
        selection = count * math.prod(x.shape[rows.ndim : stop]), *x.shape[stop:]
        values = values.reshape(values.shape[-len(selection) :]).expand(selection)
        values = values.reshape(count, *x.shape[rows.ndim :])
    result: Tensor = aten.index_put.default(x, positions, values, add)
    return result


def _as_positions(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Returns the indices with the positions that each mask selects in its place. That reads the masks."""
    positions: list[Tensor | None] = []
    for item in indices:
        if item is None or not _is_mask(item):
            positions.append(item)
        elif item.shape != x.shape[len(positions) : len(positions) + item.ndim]:
            raise IndexError(
                f"The shape of the mask {list(item.shape)} does not match the shape of the indexed tensor "
                f"{list(x.shape)} at index {len(positions)}"
            )
        else:
            positions += item.nonzero().unbind(1)
    return positions


def _is_mask(item: Tensor | None) -> bool:
    return item is not None and item.dtype in (torch.bool, torch.uint8)


def _put_where(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, add: bool) -> Tensor | None:
    """Returns `x[mask] = value` as a `where`, when each selected position gets the same value."""
    used = [(dim, item) for dim, item in enumerate(indices) if item is not None]
    if len(used) != 1 or used[0][1].dtype != torch.bool:
        return None
    dim, mask = used[0]
    trailing = x.ndim - dim - mask.ndim
    if x.shape[dim : dim + mask.ndim] != mask.shape or any(n != 1 for n in values.shape[::-1][trailing:]):
        return None
    values = values.reshape(values.shape[max(values.ndim - trailing, 0) :]).to(x.device)
    mask = mask.reshape((*mask.shape, *[1] * trailing)).to(x.device)
    return torch.where(mask, x + values if add else values, x)


@dataclass(frozen=True)
class _Lined:
    """Indices of which all but at most one count through their whole dimension.

    Both `x` and the selection are arranged as [counted dims, one looked-up dim, dims without an index].
    """

    x_order: list[int]
    shape: tuple[int, ...]  # of the selection
    order: list[int]  # of its dims
    counted: int
    looked_up: int  # how many of its dims are merged into one
    picks: Tensor | None  # broadcasts to the selection

    def read(self, x: Tensor) -> Tensor:
        source = self._source(x)
        if self.picks is None:
            picked = source.expand(self._merged()).clone(memory_format=torch.contiguous_format)
        else:
            picked = source.gather(self.counted, self._positions(self.picks, source))
        return _restore(picked, self.shape, self.order)

    def write(self, x: Tensor, values: Tensor, add: bool) -> Tensor | None:
        if values.ndim > len(self.shape):
            return None
        source = self._source(x)
        picks = x.new_zeros((), dtype=torch.int64) if self.picks is None else self.picks
        scatter = source.scatter_add if add else source.scatter
        result = scatter(self.counted, self._positions(picks, source), self._arrange(values))
        return _restore(result, x.shape, self.x_order)

    def _source(self, x: Tensor) -> Tensor:
        x = x.permute(self.x_order)
        return x.unsqueeze(self.counted) if self.picks is None else x

    def _merged(self) -> list[int]:
        sizes, stop = [self.shape[dim] for dim in self.order], self.counted + self.looked_up
        return [*sizes[: self.counted], math.prod(sizes[self.counted : stop]), *sizes[stop:]]

    def _arrange(self, like_selection: Tensor) -> Tensor:
        return like_selection.expand(self.shape).permute(self.order).reshape(self._merged())

    def _positions(self, picks: Tensor, source: Tensor) -> Tensor:
        picks = picks.to(source.device, torch.int64)
        return self._arrange(torch.where(picks < 0, picks + source.shape[self.counted], picks))


def _restore(arranged: Tensor, shape: Sequence[int], order: list[int]) -> Tensor:
    whole = arranged.reshape([shape[dim] for dim in order])
    return whole.permute([order.index(dim) for dim in range(len(order))])


def _line_up(recorder: Recorder, x: Tensor, indices: Sequence[Tensor | None]) -> _Lined | None:
    used = {dim: item for dim, item in enumerate(indices) if item is not None}
    if not used or len(indices) > x.ndim or x.numel() == 0:
        return None
    if any(item.is_floating_point() or item.numel() == 0 for item in used.values()):
        return None
    rank = max(item.ndim for item in used.values())
    counted: dict[int, int] = {}  # dim of the broadcast indices -> dim of x
    for dim, item in used.items():
        counts = item.numel() == x.shape[dim] and _counts(recorder.value_of(item), recorder.builder.producers)
        if counts and item.numel() > 1 and item.numel() in item.shape:
            counted.setdefault(rank - item.ndim + item.shape.index(item.numel()), dim)
    others = [dim for dim in used if dim not in counted.values()]
    if not counted or len(others) > 1:
        return None
    picked = torch.broadcast_shapes(*(item.shape for item in used.values()))
    free = [dim for dim in range(x.ndim) if dim not in used]
    start = min(used) if max(used) - min(used) < len(used) else 0  # where torch puts the picked dims
    sizes = [x.shape[dim] for dim in free]
    shape = (*sizes[:start], *picked, *sizes[start:])
    first = [start + dim for dim in (*counted, *(dim for dim in range(rank) if dim not in counted))]
    picks = used[others[0]][(..., *[None] * (len(free) - start))] if others else None
    order = [*first, *(dim for dim in range(len(shape)) if dim not in first)]
    return _Lined([*counted.values(), *others, *free], shape, order, len(counted), rank - len(counted), picks)


def _counts(value: Value, producers: Producers) -> bool:
    """Returns whether it holds 0, 1, 2 and so on."""
    while (op := producers.get(value)) is not None:
        if op.target is aten.arange.default:
            return True
        if op.target in (aten.arange.start, aten.arange.start_step):
            return bool(op.args[0] == 0 and op.args[2:] in ((), (1,)))
        adds_zero = op.target in (aten.add.Tensor, aten.add.Scalar) and op.args[1] == 0
        moves = op.target is aten_op("_to_copy.default") and op.inputs[0].dtype == value.dtype
        if not (adds_zero or moves or op.target in RESHAPES):
            return False
        value = op.inputs[0]
    return False


def masked_scatter_forward(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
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


def masked_scatter_backward(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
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
    """Returns the mask with size 1 on its trailing broadcast dimensions, and their size in `x`."""
    mask, width = mask.expand(x.shape), 1
    for dim in reversed(range(x.ndim)):
        if mask.stride(dim) and mask.shape[dim] != 1:
            break
        mask, width = mask[(*[slice(None)] * dim, slice(1))], width * x.shape[dim]
    return mask, width


def _running_count(mask: Tensor) -> Tensor:
    """Returns the cumulative sum in row-major order.

    Of each entry of dimension 0, the others need only its total.
    """
    by_entry = mask.reshape(mask.shape[0] if mask.ndim else 1, -1)
    totals = by_entry.sum(1, keepdim=True)
    return by_entry.cumsum(1) + (totals.cumsum(0) - totals)
