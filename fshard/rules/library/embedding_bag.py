"""Bags of embeddings, split by bag, by index, or by the table's rows or columns."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Shard

from fshard.graph import Target
from fshard.layout import Spans
from fshard.manual import pmax
from fshard.rules.base import OpInfo
from fshard.rules.build import REPLICATED, SUM, Strategies, linear, strategy
from fshard.rules.call import Call, Lowering, by_name, changed, named, named_local, results
from fshard.rules.library.lookup import positions, readable
from fshard.rules.library.offsets import local_offsets, require
from fshard.trace.forms.embedding_bag import (
    EMBEDDING_BAG,
    EMBEDDING_BAG_BACKWARD,
    MAX_MODE,
    PER_SAMPLE_WEIGHTS_BACKWARD,
    SUM_MODE,
)

ROWS, COLUMNS = Shard(0), Shard(1)


def _inside_bags(info: OpInfo) -> dict[str, Shard]:
    """The entries that cut through the bags."""
    return dict.fromkeys(("indices", "per_sample_weights"), Shard(named(info)["indices"].ndim - 1))


def _forward(info: OpInfo) -> Strategies:
    """A mean of part of a bag has no strategy: it is rewritten as a sum."""
    args = named(info)
    if args["offsets"] is None:
        yield strategy(info, ROWS, indices=ROWS, per_sample_weights=ROWS)
    yield strategy(info, COLUMNS, weight=COLUMNS)
    if args["mode"] == SUM_MODE:
        yield strategy(info, SUM, **_inside_bags(info))
        yield strategy(info, SUM, _sum_of_own_rows, weight=ROWS)
    if args["mode"] == MAX_MODE:
        yield strategy(info, REPLICATED, _max_of_own_indices, **_inside_bags(info))
        yield strategy(info, REPLICATED, _max_of_own_rows, weight=ROWS)
    else:
        yield from linear(info, "weight")


def _backward(info: OpInfo) -> Strategies:
    """A row's frequency is counted over all the indices."""
    args = named(info)
    yield strategy(info, COLUMNS, grad=COLUMNS)
    yield from linear(info, "grad")
    if not args["scale_grad_by_freq"]:
        if args["offsets"] is None:
            yield strategy(info, SUM, grad=ROWS, indices=ROWS, per_sample_weights=ROWS)
        yield strategy(info, SUM, **_inside_bags(info))
        yield strategy(info, ROWS, _own_row_gradients)


def _per_sample_weights_backward(info: OpInfo) -> Strategies:
    if named(info)["offsets"] is None:
        yield strategy(info, ROWS, grad=ROWS, indices=ROWS)
    inside = _inside_bags(info)["indices"]
    yield strategy(info, inside, indices=inside)
    yield strategy(info, SUM, grad=COLUMNS, weight=COLUMNS)
    yield strategy(info, SUM, _products_with_own_rows, weight=ROWS)


def _held(info: OpInfo) -> tuple[Spans, int] | None:
    """This rank's indices and the number of them all, if the offsets must be made local."""
    indices = named(info)["indices"]
    if named(info)["offsets"] is None or indices.local_shape == indices.shape:
        return None
    return indices.held[0], indices.shape[0]


def _with_local_offsets(args: dict[str, Any], held: Spans, count: int) -> dict[str, Any]:
    offsets = args["offsets"]
    valid = (offsets[:1] == 0) & (offsets[-1:] <= count)
    require(valid, "embedding_bag's offsets must start at 0, and not exceed the number of indices.")
    return args | {"offsets": local_offsets(offsets, held)}


def on_own_indices(op: Target, held: Spans, count: int, *args: Any) -> Any:
    return op(**_with_local_offsets(by_name(op, args, {}), held, count))


def _lowered(info: OpInfo) -> Call:
    held = _held(info)
    return changed(info) if held is None else (on_own_indices, (info.op, *held, *named(info).values()), {})


def _local(info: OpInfo) -> dict[str, Any]:
    """A handler's arguments. Another axis may split the indices."""
    held = _held(info)
    return named_local(info) if held is None else _with_local_offsets(named_local(info), *held)


def _own_rows(info: OpInfo, args: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """The table's piece, the indices into it, and where those are padding or another rank's."""
    slots = positions(args["indices"], named(info)["weight"], 0).to(args["indices"].dtype)
    weight, slots, elsewhere = readable(args["weight"], 0, slots)
    return weight, slots, elsewhere | (args["indices"] == args["padding_idx"])


def _sum_of_own_rows(info: OpInfo, axis: str) -> tuple[Tensor, None]:
    """The kernel skips one row of the table. Row 0 is that one, and is then added from a table of its own.

    A spare row would take a copy of the table.
    """
    args = _local(info)
    weight, slots, skipped = _own_rows(info, args)
    rest = args["offsets"], args["per_sample_weights"], SUM_MODE, 0
    others = EMBEDDING_BAG(weight, slots.masked_fill(skipped, 0), *rest)[0]
    first = EMBEDDING_BAG(weight[:1].repeat(2, 1), ((slots == 0) & ~skipped).to(slots.dtype), *rest)[0]
    return others.add_(first), None


def _max_of_own_indices(info: OpInfo, axis: str) -> tuple[Tensor, Tensor]:
    indices = named(info)["indices"]
    values, rows = EMBEDDING_BAG(**_local(info))
    return _first_maximum(info, axis, values, rows, indices.offset(indices.ndim - 1))


def _max_of_own_rows(info: OpInfo, axis: str) -> tuple[Tensor, Tensor]:
    """The kernel runs on a table with a row for each index, so that it tells where each maximum lies."""
    args = _local(info)
    weight, slots, skipped = _own_rows(info, args)
    count = slots.numel()
    table = weight.index_select(0, torch.cat([slots.reshape(-1), slots.new_zeros(1)]))
    order = torch.arange(count, dtype=slots.dtype, device=slots.device).view(slots.shape)
    values, places = EMBEDDING_BAG(
        table, order.masked_fill(skipped, count), args["offsets"], None, MAX_MODE, count
    )
    rows = torch.cat([args["indices"].reshape(-1), slots.new_full((1,), -1)])[places]
    return _first_maximum(info, axis, values, rows.long(), places)


def _first_maximum(
    info: OpInfo, axis: str, values: Tensor, rows: Tensor, order: Tensor | int
) -> tuple[Tensor, Tensor]:
    """The greatest of the ranks' values, and its row. Of those that tie, the first in `order` wins."""
    count, none = max(named(info)["weight"].shape[0], 1), torch.iinfo(torch.int64).max
    best = pmax(values.masked_fill(rows < 0, -torch.inf), axis)
    wins = (rows >= 0) & ((values == best) | values.isnan())
    first = -pmax(-torch.where(wins, order * count + rows, none), axis)
    return best.masked_fill(first == none, 0), (first % count).masked_fill(first == none, -1)


def _own_row_gradients(info: OpInfo, axis: str) -> Tensor:
    """Indices that other ranks hold count as padding, in one spare row."""
    args, (output,) = _local(info), results(info)
    indices, held = args["indices"], output.local_shape[0]
    slots = positions(indices, output, 0).masked_fill(indices == args["padding_idx"], held)
    changes = {"indices": slots.to(indices.dtype), "num_weights": held + 1, "padding_idx": held}
    rows: Tensor = EMBEDDING_BAG_BACKWARD(**args | changes)
    return rows[:held]


def _products_with_own_rows(info: OpInfo, axis: str) -> Tensor:
    args = _local(info)
    weight, slots, skipped = _own_rows(info, args)
    products: Tensor = PER_SAMPLE_WEIGHTS_BACKWARD(args["grad"], weight, slots, args["offsets"], -1)
    return products.masked_fill_(skipped, 0)


RULES = {
    EMBEDDING_BAG: _forward,
    EMBEDDING_BAG_BACKWARD: _backward,
    PER_SAMPLE_WEIGHTS_BACKWARD: _per_sample_weights_backward,
}

LOWERINGS: dict[Target, Lowering] = dict.fromkeys(RULES, _lowered)
