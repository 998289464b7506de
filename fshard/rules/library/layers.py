"""Rules for layers that split by batch, channel or head: convolutions, norms, RNN cells and attention."""

from collections.abc import Iterator, Sequence

from torch.distributed.tensor import Shard

from fshard.compat.attention import KERNELS
from fshard.compat.ops import Target
from fshard.kernels import ATTENTION, ATTENTION_BACKWARD, ATTENTION_BIAS, ATTENTION_MARKS
from fshard.rules.base import (
    Call,
    Entry,
    Factor,
    OpInfo,
    Spec,
    Strategy,
    changed,
    named,
    results,
)
from fshard.rules.build import (
    REPLICATED,
    SUM,
    Family,
    Strategies,
    aligned,
    batched,
    contiguous,
    sized,
    strategy,
    uniform,
    unstrided,
)
from fshard.rules.library.pointwise import pointwise
from fshard.rules.library.sequence import attention_by_position

_BACKWARD_OF: dict[Target, Target] = dict([*KERNELS.values(), (ATTENTION, ATTENTION_BACKWARD)])
_LIKE_QUERY = ("query", "out", "logsumexp", "grad_out", "grad_out_")


def _weight_channels(info: OpInfo) -> tuple[Shard, Shard]:
    """Returns the weight's dimensions of input and output channels."""
    return (Shard(0), Shard(1)) if named(info)["transposed"] else (Shard(1), Shard(0))


def _whole_groups(info: OpInfo) -> Factor:
    """Splits the input's channels a group at a time. Other tensors' channels are cut in proportion."""
    args = named(info)
    return Factor(1, inner=max(1, args["input"].shape[1] // args["groups"]))


def _convolution(info: OpInfo) -> Strategies:
    args, (inward, outward) = named(info), _weight_channels(info)
    if args["input"].ndim != args["weight"].ndim:
        return
    yield strategy(info, Shard(0), input=Shard(0))
    if args["groups"] > 1:
        yield strategy(info, Shard(1), input=_whole_groups(info), weight=Shard(0), bias=Shard(0))
        return
    yield strategy(info, Shard(1), weight=outward, bias=Shard(0))
    if args["bias"] is None:
        yield strategy(info, SUM, input=Shard(1), weight=inward)


def _convolution_backward(info: OpInfo) -> Strategies:
    args, (inward, outward) = named(info), _weight_channels(info)
    yield strategy(info, (Shard(0), SUM, SUM), grad_output=Shard(0), input=Shard(0))
    if args["groups"] > 1:
        grads = (Shard(1), Shard(0), Shard(0))
        yield strategy(info, grads, grad_output=Shard(1), input=_whole_groups(info), weight=Shard(0))
        return
    yield strategy(info, (SUM, outward, Shard(0)), grad_output=Shard(1), weight=outward)
    if info.outputs[2] is None:
        yield strategy(info, (Shard(1), inward, REPLICATED), input=Shard(1), weight=inward)


def _local_convolution(info: OpInfo) -> Call:
    args = named(info)
    changes: dict[str, object] = {}
    if args["groups"] > 1 and args["weight"].shape[0]:
        changes["groups"] = args["groups"] * args["weight"].local_shape[0] // args["weight"].shape[0]
    if args.get("bias_sizes") and info.outputs[2] is not None:
        changes["bias_sizes"] = [args["grad_output"].local_shape[1]]
    return changed(info, **changes)


def _by_sample(info: OpInfo) -> Strategies:
    yield uniform(info, Shard(0))


def _patches(info: OpInfo) -> Strategies:
    """Splits the batch dimension, if the call has one."""
    if max(spec.ndim for spec in (*info.inputs, *results(info))) == 4:
        yield uniform(info, Shard(0))


def _with_backward(names: str) -> str:
    return " ".join(f"{name} {name}_backward" for name in names.split())


_UPSAMPLE = {
    1: "upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d",
    2: "upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
    3: "upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d",
}
_POOL = "avg_pool{0}d _adaptive_avg_pool{0}d max_pool{0}d_with_indices adaptive_max_pool{0}d"
_PAD = "reflection_pad{0}d replication_pad{0}d"

CONVOLUTIONS = Family(
    rules={
        "convolution": _convolution,
        "convolution_backward": _convolution_backward,
        **{_with_backward(_POOL.format(n)): batched(n) for n in (2, 3)},
        **{_with_backward(f"{names} {_PAD.format(n)}"): batched(n) for n, names in _UPSAMPLE.items()},
        "max_unpool2d": batched(2),
        "max_unpool3d pixel_shuffle pixel_unshuffle": batched(3),
        _with_backward("grid_sampler_2d grid_sampler_3d"): _by_sample,
        "im2col col2im": _patches,
    },
    lowerings={
        "convolution convolution_backward": _local_convolution,
        "adaptive_max_pool2d_backward adaptive_max_pool3d_backward": unstrided,
        **{f"{name}_backward": sized for names in _UPSAMPLE.values() for name in names.split()},
    },
)


def _rows(info: OpInfo) -> list[Shard]:
    args = named(info)
    return [Shard(dim) for dim in range(args["input"].ndim - len(args["normalized_shape"]))]


def _layer_norm(info: OpInfo) -> Strategies:
    return (strategy(info, rows, input=rows) for rows in _rows(info))


def _layer_norm_backward(info: OpInfo) -> Strategies:
    for rows in _rows(info):
        yield strategy(info, (rows, SUM, SUM), grad_out=rows, input=rows, mean=rows, rstd=rows)


def _group_norm(info: OpInfo) -> Strategies:
    """Splits the batch, or whole groups of channels: the statistics are [batch, groups]."""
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
    """Splits the channels or, in eval mode, any dimension. 1-D tensors are per channel, or empty."""
    args, outputs = named(info), results(info)

    def entries(specs: Sequence[Spec], data: Entry, per_channel: Entry) -> tuple[Entry, ...]:
        return tuple(data if s.ndim > 1 else per_channel if s.shape != (0,) else REPLICATED for s in specs)

    yield Strategy(entries(info.inputs, Shard(1), Shard(0)), entries(outputs, Shard(1), Shard(0)))
    if not args["train"]:
        for dim in (0, *range(2, args["input"].ndim)):
            yield Strategy(entries(info.inputs, Shard(dim), REPLICATED), entries(outputs, Shard(dim), SUM))


NORMS = Family(
    rules={
        "native_layer_norm _fused_rms_norm": _layer_norm,
        "native_layer_norm_backward _fused_rms_norm_backward": _layer_norm_backward,
        "native_group_norm": _group_norm,
        "native_group_norm_backward": _group_norm_backward,
        "native_batch_norm_backward": _batch_norm_backward,
    },
    lowerings={
        "native_group_norm native_group_norm_backward": _local_group_norm,
        "native_layer_norm_backward _fused_rms_norm_backward": unstrided,
    },
)


def _cell(info: OpInfo) -> Strategies:
    yield Strategy(
        tuple(Shard(0) if spec.ndim == 2 else REPLICATED for spec in info.inputs),
        tuple(Shard(0) if spec.ndim == 2 else SUM for spec in results(info)),
    )


RECURRENT = Family(
    rules={
        "_thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl": _cell,
        "_thnn_fused_gru_cell _thnn_fused_gru_cell_backward": _cell,
    }
)


def _splits(info: OpInfo) -> Iterator[tuple[Shard, Entry, dict[str, Entry]]]:
    """Yields the entry of the query, that of the keys and values, and those of all the arguments.

    Grouped queries have more heads than their keys, and are cut in proportion. One key head is shared.
    """
    args = named(info)
    query, key, value = args["query"], args["key"], args["value"]
    if query.ndim != 4 or key.shape[:2] != value.shape[:2]:
        return
    scores = (*query.shape[:3], key.shape[2])
    for dim in (0, 1):
        shared = key.shape[dim] == 1 < query.shape[dim]
        if shared and dim == 0:
            continue
        keys = REPLICATED if shared else Shard(dim)
        masks = {name: aligned(args.get(name), scores, dim) for name in ("attn_mask", "attn_bias", "marks")}
        yield (
            Shard(dim),
            keys,
            {**dict.fromkeys(_LIKE_QUERY, Shard(dim)), "key": keys, "value": keys, **masks},
        )


def _attention(info: OpInfo) -> Strategies:
    if not named(info).get("return_debug_mask"):
        for query, _, inputs in _splits(info):
            outputs = [query if k < 2 else REPLICATED for k in range(len(info.outputs))]
            yield strategy(info, outputs, **inputs)
    yield from attention_by_position(info)


def _attention_backward(info: OpInfo) -> Strategies:
    for query, keys, inputs in _splits(info):
        grads = [SUM if entry is REPLICATED else entry for entry in (keys, keys, inputs["attn_bias"])]
        yield strategy(info, (query, *grads), **inputs)
    yield from attention_by_position(info)


def _attention_mask(info: OpInfo) -> Strategies:
    """Splits only the batch and the heads: what a mask hides depends on whole rows and columns."""
    return (s for s in pointwise(info) if s.outputs[0] in (Shard(0), Shard(1)))


ATTENTION_KERNELS = Family(
    rules={
        **dict.fromkeys(_BACKWARD_OF, _attention),
        **dict.fromkeys(_BACKWARD_OF.values(), _attention_backward),
        ATTENTION_BIAS: _attention_mask,
        ATTENTION_MARKS: _attention_mask,
    }
)


def is_opaque(info: OpInfo, output: Spec) -> bool:
    """Returns whether this result is a kernel's note to its own backward op, such as a dropout seed.

    Each rank has its own. It is called replicated so that nothing ever moves it.
    """
    return info.op in _BACKWARD_OF and output in info.outputs[2:]
