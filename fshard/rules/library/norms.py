"""Layer, RMS, group and batch norms, split on the dimensions that they take no statistics over."""

from collections.abc import Sequence

from torch.distributed.tensor import Shard

from fshard.graph import Target
from fshard.rules.base import Entry, OpInfo, Spec, Strategy
from fshard.rules.build import REPLICATED, SUM, Strategies, contiguous, strategy, table, unstrided
from fshard.rules.call import Call, Lowering, changed, named, results


def _rows(info: OpInfo) -> list[Shard]:
    args = named(info)
    return [Shard(dim) for dim in range(args["input"].ndim - len(args["normalized_shape"]))]


def _layer_norm(info: OpInfo) -> Strategies:
    return (strategy(info, rows, input=rows) for rows in _rows(info))


def _layer_norm_backward(info: OpInfo) -> Strategies:
    for rows in _rows(info):
        yield strategy(info, (rows, SUM, SUM), grad_out=rows, input=rows, mean=rows, rstd=rows)


def _group_norm(info: OpInfo) -> Strategies:
    """The statistics are [batch, groups], so splitting them with the channels keeps groups whole."""
    yield strategy(info, Shard(0), input=Shard(0))
    yield strategy(info, Shard(1), input=Shard(1), weight=Shard(0), bias=Shard(0))


def _group_norm_backward(info: OpInfo) -> Strategies:
    for dim, weight, grads in ((0, REPLICATED, SUM), (1, Shard(0), Shard(0))):
        data = dict.fromkeys(("grad_out", "input", "mean", "rstd"), Shard(dim))
        yield strategy(info, (Shard(dim), grads, grads), weight=weight, **data)


def _local_group_norm(info: OpInfo) -> Call:
    args = named(info)
    batch, channels = args["input"].local_shape[:2]
    groups = args["group"] * channels // args["C"] if channels else args["group"]
    return contiguous(changed(info, N=batch, C=channels, group=groups))


def _batch_norm_backward(info: OpInfo) -> Strategies:
    """Tensors with one dimension are per channel, unless they are unused and so empty."""
    args, outputs = named(info), results(info)

    def entries(specs: Sequence[Spec], data: Entry, per_channel: Entry) -> tuple[Entry, ...]:
        return tuple(data if s.ndim > 1 else per_channel if s.shape != (0,) else REPLICATED for s in specs)

    yield Strategy(entries(info.inputs, Shard(1), Shard(0)), entries(outputs, Shard(1), Shard(0)))
    if not args["train"]:
        for dim in (0, *range(2, args["input"].ndim)):
            yield Strategy(entries(info.inputs, Shard(dim), REPLICATED), entries(outputs, Shard(dim), SUM))


RULES = table(
    {
        "native_layer_norm _fused_rms_norm": _layer_norm,
        "native_layer_norm_backward _fused_rms_norm_backward": _layer_norm_backward,
        "native_group_norm": _group_norm,
        "native_group_norm_backward": _group_norm_backward,
        "native_batch_norm_backward": _batch_norm_backward,
    }
)

LOWERINGS: dict[Target, Lowering] = table(
    {
        "native_group_norm native_group_norm_backward": _local_group_norm,
        "native_layer_norm_backward _fused_rms_norm_backward": unstrided,
    }
)
