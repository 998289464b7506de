"""Reductions in terms of sums, maxima and minima, which can be left pending."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fshard.graph import Target
from fshard.rules.build import table
from fshard.rules.precision import widened

Dims = Sequence[int] | int | None


def _dims(x: Tensor, dim: Dims) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.ndim))


def _count(x: Tensor, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims) if x.ndim else 1


def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    dims, dtype = _dims(x, dim), dtype or x.dtype
    total = x.sum(dims, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    return (total / _count(x, dims)).to(dtype)


def _moments(x: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The variance and the mean, in two passes: a sum of squares would cancel."""
    x, dims = widened(x), _dims(x, dim)
    mean = _mean(x, dims, keepdim=True)
    freedom = max(0, _count(x, dims) - (1 if correction is None else correction))
    variance = _squares(x - mean).sum(dims, keepdim) / freedom
    return variance, mean.reshape(variance.shape)


def _squares(x: Tensor) -> Tensor:
    x = x.abs() if x.is_complex() else x
    return x * x


def _spread(*, root: bool, with_mean: bool) -> Target:
    def rewrite(
        x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
    ) -> Any:
        variance, mean = _moments(x, dim, correction, keepdim)
        spread = (variance.sqrt() if root else variance).to(x.dtype.to_real())
        return (spread, mean.to(x.dtype)) if with_mean else spread

    return rewrite


def _vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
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


def _logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Any:
    if not x.numel() or not x.is_floating_point():
        return NotImplemented
    dims, wide = _dims(x, dim), widened(x)
    peak = wide.amax(dims, keepdim=True)
    peak = peak.masked_fill(peak.isinf(), 0)
    total = (wide - peak).exp().sum(dims, keepdim)
    return (total.log() + peak.reshape(total.shape)).to(x.dtype)


def _extreme(largest: bool, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """The extreme values and the first index of each. NaN beats every number."""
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


REWRITES: dict[Target, Target] = table(
    {
        "mean mean.dim": _mean,
        "var.correction": _spread(root=False, with_mean=False),
        "std.correction": _spread(root=True, with_mean=False),
        "var_mean.correction": _spread(root=False, with_mean=True),
        "std_mean.correction": _spread(root=True, with_mean=True),
        "linalg_vector_norm": _vector_norm,
        "logsumexp": _logsumexp,
        "max.dim": partial(_extreme, True),
        "min.dim": partial(_extreme, False),
        "argmax": partial(_arg_extreme, True),
        "argmin": partial(_arg_extreme, False),
    }
)
