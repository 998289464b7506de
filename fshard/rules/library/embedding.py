"""Rules for embedding tables, bags of embeddings and `segment_reduce`.

Bags and segments are runs of elements that offsets delimit. Where that dimension is split, every rank has all
the offsets, and reduces its own part of each run. So the result is pending, no shape depends on the data, and
the ranks have equal work however long the runs are.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Partial, Shard

from fshard.capture.decompositions.embeddings import (
    EMBEDDING_BAG,
    EMBEDDING_BAG_BACKWARD,
    MAX_MODE,
    PER_SAMPLE_WEIGHTS_BACKWARD,
    SUM_MODE,
)
from fshard.compat.ops import Target, aten_op
from fshard.ir import Spans
from fshard.ir.layout import take_spans
from fshard.manual import pmax
from fshard.rules.base import (
    Call,
    OpInfo,
    by_name,
    changed,
    named,
    named_local,
    results,
    run_changed,
)
from fshard.rules.build import (
    MAX,
    MIN,
    REPLICATED,
    SUM,
    Family,
    Strategies,
    linear,
    strategy,
    uniform,
    wrap,
)
from fshard.rules.library.indexing import one_of, positions, readable

_ROWS, _COLUMNS = Shard(0), Shard(1)
EXTREMES = {"max": MAX, "amax": MAX, "min": MIN, "amin": MIN}
_ACCUMULATED = {"sum": SUM, "prod": Partial("product")}


def _local_offsets(offsets: Tensor, held: Spans) -> Tensor:
    """Returns, for each offset, how many of the elements `held` lie before it."""
    start, stop = (held[0][0], held[-1][1]) if held else (0, 0)
    if len(held) <= 1:
        return offsets.clamp(start, stop) - start
    places = take_spans(torch.arange(stop, dtype=offsets.dtype, device=offsets.device), [held])
    return torch.searchsorted(places, offsets.contiguous()).to(offsets.dtype)


def _require(holds: Tensor, message: str) -> None:
    """Makes a kernel's check on the global offsets, since the local ones would pass in any case."""
    aten_op("_assert_async.msg")(holds.all(), message)


def _embedding(info: OpInfo) -> Strategies:
    weight, ndim = named(info)["weight"], named(info)["indices"].ndim
    yield from (strategy(info, Shard(dim), indices=Shard(dim)) for dim in range(ndim))
    yield strategy(info, Shard(ndim), weight=Shard(1))
    yield strategy(info, one_of(weight), _own_rows, weight=Shard(0))
    yield from linear(info, "weight")


def _own_rows(info: OpInfo, axis: str) -> Tensor:
    args = named_local(info)
    slots = positions(args["indices"], named(info)["weight"], 0)
    weight, slots, elsewhere = readable(args["weight"], 0, slots)
    rows: Tensor = run_changed(info, weight=weight, indices=slots, padding_idx=-1)
    return rows.masked_fill(elsewhere.unsqueeze(-1), 0)


def _embedding_backward(info: OpInfo) -> Strategies:
    args = named(info)
    ndim = args["indices"].ndim
    if not args["scale_grad_by_freq"]:
        yield from (strategy(info, SUM, grad_output=Shard(dim), indices=Shard(dim)) for dim in range(ndim))
    yield strategy(info, Shard(1), grad_output=Shard(ndim))
    yield strategy(info, Shard(0), _own_row_gradients)
    yield from linear(info, "grad_output")


def _own_row_gradients(info: OpInfo, axis: str) -> Tensor:
    """Computes the gradient of this rank's rows. Other ranks' tokens count as padding, in a spare row."""
    args, (output,) = named_local(info), results(info)
    if 0 in output.local_shape or not args["indices"].numel():
        zeros: Tensor = args["grad_output"].new_zeros(output.local_shape)
        return zeros
    held = output.local_shape[0]
    slots = positions(args["indices"], output, 0).masked_fill(args["indices"] == args["padding_idx"], held)
    rows: Tensor = run_changed(info, indices=slots, num_weights=held + 1, padding_idx=held)
    return rows[:held]


EMBEDDINGS = Family(rules={"embedding": _embedding, "embedding_dense_backward": _embedding_backward})


def _inside_bags(info: OpInfo) -> dict[str, Shard]:
    """Returns the entries that cut through the bags."""
    return dict.fromkeys(("indices", "per_sample_weights"), Shard(named(info)["indices"].ndim - 1))


def _bag_forward(info: OpInfo) -> Strategies:
    """Yields a bag's strategies. A mean of part of a bag has none: it is decomposed into a sum."""
    args = named(info)
    if args["offsets"] is None:
        yield strategy(info, _ROWS, indices=_ROWS, per_sample_weights=_ROWS)
    yield strategy(info, _COLUMNS, weight=_COLUMNS)
    if args["mode"] == SUM_MODE:
        yield strategy(info, SUM, **_inside_bags(info))
        yield strategy(info, SUM, _sum_of_own_rows, weight=_ROWS)
    if args["mode"] == MAX_MODE:
        yield strategy(info, REPLICATED, _max_of_own_indices, **_inside_bags(info))
        yield strategy(info, REPLICATED, _max_of_own_rows, weight=_ROWS)
    else:
        yield from linear(info, "weight")


def _bag_backward(info: OpInfo) -> Strategies:
    """Yields the gradient's strategies. Scaling by frequency needs all the indices."""
    args = named(info)
    yield strategy(info, _COLUMNS, grad=_COLUMNS)
    yield from linear(info, "grad")
    if not args["scale_grad_by_freq"]:
        if args["offsets"] is None:
            yield strategy(info, SUM, grad=_ROWS, indices=_ROWS, per_sample_weights=_ROWS)
        yield strategy(info, SUM, **_inside_bags(info))
        yield strategy(info, _ROWS, _own_bag_row_gradients)


def _per_sample_weights_backward(info: OpInfo) -> Strategies:
    if named(info)["offsets"] is None:
        yield strategy(info, _ROWS, grad=_ROWS, indices=_ROWS)
    inside = _inside_bags(info)["indices"]
    yield strategy(info, inside, indices=inside)
    yield strategy(info, SUM, grad=_COLUMNS, weight=_COLUMNS)
    yield strategy(info, SUM, _products_with_own_rows, weight=_ROWS)


def _held(info: OpInfo) -> tuple[Spans, int] | None:
    """Returns this rank's indices and the number of them all, if the offsets must be made local."""
    indices = named(info)["indices"]
    if named(info)["offsets"] is None or indices.local_shape == indices.shape:
        return None
    return indices.held[0], indices.shape[0]


def _with_local_offsets(args: dict[str, Any], held: Spans, count: int) -> dict[str, Any]:
    offsets = args["offsets"]
    valid = (offsets[:1] == 0) & (offsets[-1:] <= count)
    _require(valid, "embedding_bag's offsets must start at 0, and not exceed the number of indices.")
    return args | {"offsets": _local_offsets(offsets, held)}


def on_own_indices(op: Target, held: Spans, count: int, *args: Any) -> Any:
    return op(**_with_local_offsets(by_name(op, args, {}), held, count))


def _bag_lowered(info: OpInfo) -> Call:
    held = _held(info)
    return changed(info) if held is None else (on_own_indices, (info.op, *held, *named(info).values()), {})


def _local(info: OpInfo) -> dict[str, Any]:
    """Returns a handler's arguments, with local offsets if another axis splits the indices."""
    held = _held(info)
    return named_local(info) if held is None else _with_local_offsets(named_local(info), *held)


def _own_bag_rows(info: OpInfo, args: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the table's piece, the indices into it, and where those are padding or another rank's."""
    slots = positions(args["indices"], named(info)["weight"], 0).to(args["indices"].dtype)
    weight, slots, elsewhere = readable(args["weight"], 0, slots)
    return weight, slots, elsewhere | (args["indices"] == args["padding_idx"])


def _sum_of_own_rows(info: OpInfo, axis: str) -> tuple[Tensor, None]:
    """Sums this rank's rows of each bag.

    The kernel skips one row of the table. Row 0 is that one, and is then added from a table of its own.
    A spare row would take a copy of the table.
    """
    args = _local(info)
    weight, slots, skipped = _own_bag_rows(info, args)
    rest = args["offsets"], args["per_sample_weights"], SUM_MODE, 0
    others = EMBEDDING_BAG(weight, slots.masked_fill(skipped, 0), *rest)[0]
    first = EMBEDDING_BAG(weight[:1].repeat(2, 1), ((slots == 0) & ~skipped).to(slots.dtype), *rest)[0]
    return others.add_(first), None


def _max_of_own_indices(info: OpInfo, axis: str) -> tuple[Tensor, Tensor]:
    indices = named(info)["indices"]
    values, rows = EMBEDDING_BAG(**_local(info))
    return _first_maximum(info, axis, values, rows, indices.offset(indices.ndim - 1))


def _max_of_own_rows(info: OpInfo, axis: str) -> tuple[Tensor, Tensor]:
    """Runs the kernel on a table with a row for each index, so that it tells where each maximum lies."""
    args = _local(info)
    weight, slots, skipped = _own_bag_rows(info, args)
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
    """Returns the greatest of the ranks' values, and its row. Of ties, the first in `order` wins."""
    count, none = max(named(info)["weight"].shape[0], 1), torch.iinfo(torch.int64).max
    best = pmax(values.masked_fill(rows < 0, -torch.inf), axis)
    wins = (rows >= 0) & ((values == best) | values.isnan())
    first = -pmax(-torch.where(wins, order * count + rows, none), axis)
    return best.masked_fill(first == none, 0), (first % count).masked_fill(first == none, -1)


def _own_bag_row_gradients(info: OpInfo, axis: str) -> Tensor:
    """Computes the gradient of this rank's rows. Other ranks' indices count as padding, in a spare row."""
    args, (output,) = _local(info), results(info)
    indices, held = args["indices"], output.local_shape[0]
    slots = positions(indices, output, 0).masked_fill(indices == args["padding_idx"], held)
    changes = {"indices": slots.to(indices.dtype), "num_weights": held + 1, "padding_idx": held}
    rows: Tensor = EMBEDDING_BAG_BACKWARD(**args | changes)
    return rows[:held]


def _products_with_own_rows(info: OpInfo, axis: str) -> Tensor:
    args = _local(info)
    weight, slots, skipped = _own_bag_rows(info, args)
    products: Tensor = PER_SAMPLE_WEIGHTS_BACKWARD(args["grad"], weight, slots, args["offsets"], -1)
    return products.masked_fill_(skipped, 0)


BAGS = Family(
    rules={
        EMBEDDING_BAG: _bag_forward,
        EMBEDDING_BAG_BACKWARD: _bag_backward,
        PER_SAMPLE_WEIGHTS_BACKWARD: _per_sample_weights_backward,
    },
    lowerings=dict.fromkeys(
        (EMBEDDING_BAG, EMBEDDING_BAG_BACKWARD, PER_SAMPLE_WEIGHTS_BACKWARD), _bag_lowered
    ),
)


def _axis(info: OpInfo) -> int:
    args = named(info)
    return wrap(args["axis"], args["data"].ndim)[0]


def _beside_segments(info: OpInfo) -> Strategies:
    axis = _axis(info)
    yield from (uniform(info, Shard(dim)) for dim in range(axis))
    for entry in map(Shard, range(axis + 1, named(info)["data"].ndim)):
        yield strategy(info, entry, data=entry, grad=entry, output=entry)


def _segment_forward(info: OpInfo) -> Strategies:
    """Yields the strategies. A mean, and an `initial` value that must count only once, are decomposed."""
    args = named(info)
    yield from _beside_segments(info)
    kinds = EXTREMES | (_ACCUMULATED if args["initial"] is None else {})
    if args["reduce"] in kinds:
        yield strategy(info, kinds[args["reduce"]], data=Shard(_axis(info)))


def _segment_backward(info: OpInfo) -> Strategies:
    yield from _beside_segments(info)
    if named(info)["reduce"] == "sum":
        yield strategy(info, Shard(_axis(info)), data=Shard(_axis(info)))


def on_own_elements(op: Target, held: Spans, count: int, *args: Any, **kwargs: Any) -> Any:
    lengths: Tensor | None = kwargs.pop("lengths", None)
    offsets: Tensor | None = kwargs.pop("offsets", None)
    if offsets is None:
        assert lengths is not None
        offsets = F.pad(lengths.cumsum(-1), (1, 0))
        if len(args) == 2 and not kwargs.get("unsafe"):  # only the forward op checks
            valid = (lengths >= 0) & (offsets[..., -1:] == count)
            _require(valid, "segment_reduce's lengths must not be negative, and must sum to data.size(axis).")
    return op(*args, offsets=_local_offsets(offsets, held), **kwargs)


def _segment_lowered(info: OpInfo) -> Call:
    data, axis = named(info)["data"], _axis(info)
    op, args, kwargs = changed(info, axis=axis)
    if data.local_shape[axis] == data.shape[axis]:
        return op, args, kwargs
    return on_own_elements, (op, data.held[axis], data.shape[axis], *args), kwargs


SEGMENTS = Family(
    rules={"segment_reduce": _segment_forward, "_segment_reduce_backward": _segment_backward},
    lowerings={"segment_reduce _segment_reduce_backward": _segment_lowered},
)
