"""Ops restated as other ops, for inputs that are split in a way that the op itself can't take.

A decomposition is traced at global shapes, so its counts are global and any number of axes may split it.
`python -m fshard.rules` lists these as "rewritten", to tell them from torch's own decompositions.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fshard.capture.decompositions.embeddings import EMBEDDING_BAG, MEAN_MODE, SUM_MODE, divided_by_sizes
from fshard.compat.attention import repeat_heads, sum_heads
from fshard.compat.ops import Target, aten_op, torch_decomposition
from fshard.ir.graph import map_arguments
from fshard.kernels import ATTENTION, ATTENTION_BACKWARD
from fshard.rules.base import amend, by_name
from fshard.rules.build import aten_set, table, widened
from fshard.rules.library.embedding import EXTREMES
from fshard.rules.library.losses import (
    ELEMENTWISE,
    ELEMENTWISE_BACKWARD,
    MEAN_REDUCTION,
    NO_REDUCTION,
    SUM_REDUCTION,
)

_Dims = Sequence[int] | int | None

_REDUCE, _BACKWARD = aten_op("segment_reduce"), aten_op("_segment_reduce_backward")


# Reductions


def _dims(x: Tensor, dim: _Dims) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.ndim))


def _count(x: Tensor, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims) if x.ndim else 1


def _mean(x: Tensor, dim: _Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    dims, dtype = _dims(x, dim), dtype or x.dtype
    total = x.sum(dims, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    return (total / _count(x, dims)).to(dtype)


def _moments(x: Tensor, dim: _Dims, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Returns the variance and the mean, in two passes: a sum of squares would cancel."""
    x, dims = widened(x), _dims(x, dim)
    mean = _mean(x, dims, keepdim=True)
    freedom = max(0, _count(x, dims) - (1 if correction is None else correction))
    variance = _squares(x - mean).sum(dims, keepdim) / freedom
    return variance, mean.reshape(variance.shape)


def _squares(x: Tensor) -> Tensor:
    x = x.abs() if x.is_complex() else x
    return x * x


def _variance(*, root: bool, with_mean: bool) -> Target:
    def decomposition(
        x: Tensor, dim: _Dims = None, *, correction: float | None = None, keepdim: bool = False
    ) -> Any:
        variance, mean = _moments(x, dim, correction, keepdim)
        spread = (variance.sqrt() if root else variance).to(x.dtype.to_real())
        return (spread, mean.to(x.dtype)) if with_mean else spread

    return decomposition


def _vector_norm(
    x: Tensor, ord: float = 2, dim: _Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    if not x.numel():
        return NotImplemented
    dims, dtype = _dims(x, dim), dtype or x.dtype
    x = widened(x.to(dtype))
    if ord == 2:
        norm = _squares(x).sum(dims, keepdim).sqrt()
    elif ord == 1:
        norm = x.abs().sum(dims, keepdim)
    elif ord == 0:
        norm = (x != 0).sum(dims, keepdim)
    elif math.isinf(ord):
        norm = x.abs().amax(dims, keepdim) if ord > 0 else x.abs().amin(dims, keepdim)
    else:
        norm = x.abs().pow(ord).sum(dims, keepdim).pow(1 / ord)
    return norm.to(dtype.to_real())


def _logsumexp(x: Tensor, dim: _Dims, keepdim: bool = False) -> Any:
    if not x.numel() or not x.is_floating_point():
        return NotImplemented
    dims, wide = _dims(x, dim), widened(x)
    peak = wide.amax(dims, keepdim=True)
    peak = peak.masked_fill(peak.isinf(), 0)
    total = (wide - peak).exp().sum(dims, keepdim)
    return (total.log() + peak.reshape(total.shape)).to(x.dtype)


def _extreme(largest: bool, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """Returns the extreme values and the first index of each. NaN beats every number."""
    if not x.numel() or not x.ndim:
        return NotImplemented
    best = x.amax(dim, keepdim=True) if largest else x.amin(dim, keepdim=True)
    size, trailing = x.shape[dim], x.ndim - 1 - dim % x.ndim
    indices = torch.arange(size, device=x.device).reshape(size, *(1,) * trailing)
    first = torch.where((x == best) | x.isnan(), indices, size).amin(dim, keepdim)
    return best.reshape(first.shape), first


def _arg_extreme(largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if not x.numel() or not x.ndim:
        return NotImplemented
    if dim is None:
        return _extreme(largest, x.reshape(x.numel()), 0)[1].reshape((1,) * x.ndim if keepdim else ())
    return _extreme(largest, x, dim, keepdim)[1]


# Losses


def _elementwise(op: Target, *args: Any, **kwargs: Any) -> Any:
    if by_name(op, args, kwargs)["reduction"] != MEAN_REDUCTION:
        return NotImplemented
    _, args, kwargs = amend(op, args, kwargs, reduction=NO_REDUCTION)
    losses = op(*args, **kwargs)
    return (widened(losses).sum() / losses.numel()).to(losses.dtype)


def _elementwise_backward(op: Target, *args: Any, **kwargs: Any) -> Any:
    given = by_name(op, args, kwargs)
    if given["reduction"] != MEAN_REDUCTION:
        return NotImplemented
    grad = widened(given["grad_output"]) / given["self"].numel()
    wide = map_arguments(args, Tensor, widened)
    _, args, kwargs = amend(op, wide, kwargs, grad_output=grad, reduction=SUM_REDUCTION)
    return op(*args, **kwargs).to(given["self"].dtype)


def _nll(op: Target, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    """Takes the mean as a sum over the weight of the targets that aren't ignored."""
    if reduction != MEAN_REDUCTION or x.ndim < 2:
        return NotImplemented
    if x.dtype in (torch.float32, torch.float64):
        loss, total = op(x, target, weight, SUM_REDUCTION, ignored)
        return loss / total, total
    loss = op(x, target, weight, NO_REDUCTION, ignored)[0].sum(dtype=torch.float32)
    counted = target.long() != ignored
    total = (counted if weight is None else widened(weight)[target.long() * counted] * counted).sum()
    return (loss / total).to(x.dtype), total.to(x.dtype)


# Layers


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """Adds the bias apart, and so only once: with split input channels the product is pending."""
    if bias is None:
        return NotImplemented
    by_channel = bias.reshape(len(bias), *(1,) * (weight.ndim - 2))
    return aten_op("convolution")(x, weight, None, *options) + by_channel


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *options: Any) -> Any:
    *geometry, (for_input, for_weight, for_bias) = options
    if not for_bias:
        return NotImplemented
    grads = [None, None]
    if for_input or for_weight:
        grads = aten_op("convolution_backward")(
            grad, x, weight, None, *geometry, [for_input, for_weight, False]
        )
    return grads[0], grads[1], grad.sum([0, *range(2, grad.ndim)])


def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    """Gives each query head a key head of its own, so that the heads can be cut inside a group."""
    if (heads := query.shape[1]) == key.shape[1]:
        return NotImplemented
    return ATTENTION(query, repeat_heads(key, heads), repeat_heads(value, heads), *rest)


def _attention_backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    if (heads := query.shape[1]) == key.shape[1]:
        return NotImplemented
    of_query, *others = ATTENTION_BACKWARD(
        grad, query, repeat_heads(key, heads), repeat_heads(value, heads), *rest
    )
    return of_query, *(sum_heads(x, key.shape[1]) for x in others)


def _as_torch_does(op: Target, *args: Any, **kwargs: Any) -> Any:
    formula = torch_decomposition(op)
    return formula(*args, **kwargs) if formula else NotImplemented


# Bags and segments


def _embedding_bag(
    weight: Tensor, indices: Tensor, offsets: Tensor | None, scales: Tensor | None, mode: int, padding: int
) -> Any:
    if mode != MEAN_MODE:
        return NotImplemented
    sums = EMBEDDING_BAG(weight, indices, offsets, scales, SUM_MODE, padding)[0]
    return divided_by_sizes(sums, indices, offsets, padding), None


def _lengths(segments: dict[str, Any], ndim: int) -> Tensor:
    """Returns the segments' lengths, in a shape that broadcasts against the result."""
    offsets = segments.get("offsets")
    lengths: Tensor = segments["lengths"] if offsets is None else offsets[..., 1:] - offsets[..., :-1]
    return lengths.reshape(*lengths.shape, *(1,) * (ndim - lengths.ndim))


def _segment_reduce(data: Tensor, reduce: str, *, initial: Any = None, **segments: Any) -> Any:
    """Applies a mean's count, or `initial`, once. The mean of no elements is NaN, or `initial`."""
    if reduce == "mean":
        sums, lengths = _REDUCE(widened(data), "sum", **segments), _lengths(segments, data.ndim)
        return (sums / lengths if initial is None else (sums + initial) / lengths.clamp(min=1)).to(data.dtype)
    if reduce in EXTREMES or initial is None:
        return NotImplemented
    result = _REDUCE(data, reduce, **segments)
    return result + initial if reduce == "sum" else result * initial


def _segment_reduce_backward(grad: Tensor, output: Tensor, data: Tensor, reduce: str, **segments: Any) -> Any:
    """Spreads the gradient as torch does: ties share a positive one, and each get all of any other."""
    segments.pop("initial", None)

    def spread(x: Tensor) -> Any:
        return _BACKWARD(x, x, data, "sum", **segments)

    if reduce == "mean":
        return spread(grad / _lengths(segments, data.ndim))
    if reduce not in EXTREMES:
        return NotImplemented
    extreme = (data == spread(output)) | data.isnan()
    ties = _REDUCE(extreme.to(widened(grad).dtype), "sum", unsafe=True, **segments)
    return spread(torch.where(grad > 0, grad / ties, grad).to(grad.dtype)).masked_fill(~extreme, 0)


def _given_the_op(fn: Target, names: str) -> dict[Target, Target]:
    return {op: partial(fn, op) for op in aten_set(names)}


DECOMPOSITIONS: Mapping[Target, Target] = table(
    {
        "mean mean.dim": _mean,
        "var.correction": _variance(root=False, with_mean=False),
        "std.correction": _variance(root=True, with_mean=False),
        "var_mean.correction": _variance(root=False, with_mean=True),
        "std_mean.correction": _variance(root=True, with_mean=True),
        "linalg_vector_norm": _vector_norm,
        "logsumexp": _logsumexp,
        "max.dim": partial(_extreme, True),
        "min.dim": partial(_extreme, False),
        "argmax": partial(_arg_extreme, True),
        "argmin": partial(_arg_extreme, False),
        **_given_the_op(_elementwise, ELEMENTWISE),
        **_given_the_op(_elementwise_backward, ELEMENTWISE_BACKWARD),
        **_given_the_op(_nll, "nll_loss_forward nll_loss2d_forward"),
        "convolution": _convolution,
        "convolution_backward": _convolution_backward,
        ATTENTION: _attention,
        ATTENTION_BACKWARD: _attention_backward,
        **_given_the_op(_as_torch_does, "native_layer_norm _fused_rms_norm native_batch_norm_backward"),
        **_given_the_op(_as_torch_does, "native_layer_norm_backward _fused_rms_norm_backward"),
        EMBEDDING_BAG: _embedding_bag,
        "segment_reduce": _segment_reduce,
        "_segment_reduce_backward": _segment_reduce_backward,
    }
)
