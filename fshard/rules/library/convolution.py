"""Convolutions, pooling and resampling: split by batch or by channel, never in space."""

from torch.distributed.tensor import Shard

from fshard.graph import Target
from fshard.rules.base import Factor, OpInfo
from fshard.rules.build import (
    REPLICATED,
    SUM,
    Strategies,
    batched,
    sized,
    strategy,
    table,
    uniform,
    unstrided,
)
from fshard.rules.call import Call, Lowering, changed, named, results


def _weight_channels(info: OpInfo) -> tuple[Shard, Shard]:
    """The weight's dimensions of input and output channels."""
    return (Shard(0), Shard(1)) if named(info)["transposed"] else (Shard(1), Shard(0))


def _whole_groups(info: OpInfo) -> Factor:
    """The input's channels, a group at a time. Other tensors' channels are cut in proportion."""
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
    """The batch dimension is optional."""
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

RULES = table(
    {
        "convolution": _convolution,
        "convolution_backward": _convolution_backward,
        **{_with_backward(_POOL.format(n)): batched(n) for n in (2, 3)},
        **{_with_backward(f"{names} {_PAD.format(n)}"): batched(n) for n, names in _UPSAMPLE.items()},
        "max_unpool2d": batched(2),
        "max_unpool3d pixel_shuffle pixel_unshuffle": batched(3),
        _with_backward("grid_sampler_2d grid_sampler_3d"): _by_sample,
        "im2col col2im": _patches,
    }
)

LOWERINGS: dict[Target, Lowering] = table(
    {
        "convolution convolution_backward": _local_convolution,
        "adaptive_max_pool2d_backward adaptive_max_pool3d_backward": unstrided,
        **{f"{name}_backward": sized for names in _UPSAMPLE.values() for name in names.split()},
    }
)
