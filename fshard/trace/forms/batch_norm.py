"""Batch norm as plain ops. Its kernels change the running statistics without declaring it."""

import math
from typing import Any

import torch
from torch import Tensor

from fshard.compat.schemas import schema_of
from fshard.graph import Target

FORWARD = frozenset(
    {
        "native_batch_norm",
        "_native_batch_norm_legit",
        "_native_batch_norm_legit_no_training",
        "_batch_norm_with_update",
        "_batch_norm_no_update",
        "cudnn_batch_norm",
        "miopen_batch_norm",
    }
)
BACKWARD = frozenset({"cudnn_batch_norm_backward", "miopen_batch_norm_backward", "batch_norm_backward"})


def forward(recorder: object, op: Target, named: dict[str, Any]) -> tuple[Tensor, ...]:
    schema = schema_of(op)
    x, running_mean, running_var = named["input"], named.get("running_mean"), named.get("running_var")
    training = named.get("training", schema.name == "_batch_norm_with_update")
    momentum: Any = named.get("momentum", named.get("exponential_average_factor"))
    eps = named.get("eps", named.get("epsilon"))
    dims = [0, *range(2, x.ndim)]
    channels = [-1, *[1] * (x.ndim - 2)]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))

    if training:
        mean = wide.mean(dims)
        centered = wide - mean.view(channels)
        var = (centered * centered).mean(dims)
        count = math.prod(x.shape[dim] for dim in dims)
        if running_mean is not None:
            running_mean.copy_(torch.lerp(running_mean.to(mean.dtype), mean, momentum))
        if running_var is not None:
            unbiased = var * (count / (count - 1) if count > 1 else math.nan)
            running_var.copy_(torch.lerp(running_var.to(var.dtype), unbiased, momentum))
    else:
        mean, var = named["running_mean"].to(wide.dtype, copy=True), named["running_var"].to(wide.dtype)
        centered = wide - mean.view(channels)

    invstd = torch.rsqrt(var + eps)
    weight, bias = named["weight"], named["bias"]
    out = centered * (invstd if weight is None else invstd * weight).view(channels)
    if bias is not None:
        out = out + bias.view(channels)
    if x.device.type == "cpu":  # this kernel saves statistics in its parameters' dtype, and only in training
        dtype = next(t for t in (weight, running_mean, x) if t is not None).dtype
        mean, invstd = (t.to(dtype) if training else t.new_zeros(0, dtype=dtype) for t in (mean, invstd))
    reserve = x.new_zeros(0, dtype=torch.uint8)
    return (out.to(x.dtype), mean, invstd, reserve)[: len(schema.returned)]


def backward(recorder: object, op: Target, named: dict[str, Any]) -> Any:
    return torch.ops.aten.native_batch_norm_backward.default(
        named.get("grad_output", named.get("grad_out")),
        *(
            named[name]
            for name in ("input", "weight", "running_mean", "running_var", "save_mean", "save_var")
        ),
        named.get("update", True),
        named.get("eps", named.get("epsilon")),
        named.get("output_mask", [True] * 3),
    )
