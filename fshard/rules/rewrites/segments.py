"""Reductions of bags and segments as sums, which ranks can share."""

from typing import Any

import torch
from torch import Tensor

from fshard.compat.ops import aten_op
from fshard.graph import Target
from fshard.rules.library.segments import EXTREMES
from fshard.rules.precision import widened
from fshard.trace.forms.embedding_bag import EMBEDDING_BAG, MEAN_MODE, SUM_MODE, divided_by_sizes

_REDUCE, _BACKWARD = aten_op("segment_reduce"), aten_op("_segment_reduce_backward")


def _embedding_bag(
    weight: Tensor, indices: Tensor, offsets: Tensor | None, scales: Tensor | None, mode: int, padding: int
) -> Any:
    if mode != MEAN_MODE:
        return NotImplemented
    sums = EMBEDDING_BAG(weight, indices, offsets, scales, SUM_MODE, padding)[0]
    return divided_by_sizes(sums, indices, offsets, padding), None


def _lengths(segments: dict[str, Any], ndim: int) -> Tensor:
    """The segments' lengths, in a shape that broadcasts against the result."""
    offsets = segments.get("offsets")
    lengths: Tensor = segments["lengths"] if offsets is None else offsets[..., 1:] - offsets[..., :-1]
    return lengths.reshape(*lengths.shape, *(1,) * (ndim - lengths.ndim))


def _segment_reduce(data: Tensor, reduce: str, *, initial: Any = None, **segments: Any) -> Any:
    """The mean of no elements is NaN, or `initial` if there is one."""
    if reduce == "mean":
        sums, lengths = _REDUCE(widened(data), "sum", **segments), _lengths(segments, data.ndim)
        return (sums / lengths if initial is None else (sums + initial) / lengths.clamp(min=1)).to(data.dtype)
    if reduce in EXTREMES or initial is None:
        return NotImplemented
    result = _REDUCE(data, reduce, **segments)
    return result + initial if reduce == "sum" else result * initial


def _segment_reduce_backward(grad: Tensor, output: Tensor, data: Tensor, reduce: str, **segments: Any) -> Any:
    """As in torch's kernels, elements that tie share a positive gradient, and each get all of any other."""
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


REWRITES: dict[Target, Target] = {
    EMBEDDING_BAG: _embedding_bag,
    _REDUCE: _segment_reduce,
    _BACKWARD: _segment_reduce_backward,
}
