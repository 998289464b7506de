"""The strides that CUDA's fused attention kernels need, beyond dense rows.

In eager torch they hold by construction. A tensor that was sliced or sent between ranks has lost them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_BIAS_ALIGNMENT = 8  # elements
_HEADS_LAST = (0, 2, 1, 3)


def aligned_bias(bias: Tensor | None) -> Tensor | None:
    """`bias`, with every row starting on a boundary. Dimensions that are broadcast stay so."""
    if bias is None:
        return None
    *strides, last = bias.stride()
    if last == 1 and not any(step % _BIAS_ALIGNMENT for step in (bias.storage_offset(), *strides)):
        return bias
    distinct = bias[tuple(slice(None if step else 1) for step in strides)]
    width = bias.shape[-1]
    padding = distinct.new_zeros(*distinct.shape[:-1], -width % _BIAS_ALIGNMENT)
    rows = torch.cat([distinct, padding], -1).flatten().view(*distinct.shape[:-1], -1)
    return rows[..., :width].expand(bias.shape)


def with_dim_order(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x`, dense in memory with its dimensions in `order`, outermost first."""
    permuted = x.permute(*order)
    return x if permuted.is_contiguous() else permuted.contiguous().movedim(list(range(x.ndim)), list(order))


def _efficient(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *args: Any, **kw: Any) -> Any:
    kernel = aten._scaled_dot_product_efficient_attention.default
    return kernel(query, key, value, aligned_bias(bias), *args, **kw)


def _efficient_backward(*args: Any, **kwargs: Any) -> Any:
    """The kernel never reads the stride between the positions of `out`: it assumes the forward kernel's."""
    grad, query, key, value, bias, out, *rest = args
    kernel = aten._scaled_dot_product_efficient_attention_backward.default
    out = with_dim_order(out, _HEADS_LAST)
    return kernel(grad, query, key, value, aligned_bias(bias), out, *rest, **kwargs)


def _cudnn_backward(*args: Any, **kwargs: Any) -> Any:
    """Its plans are cached by the strides of the inputs alone, so those must settle the other two's."""
    grad, query, key, value, out, *rest = args
    kernel = aten._scaled_dot_product_cudnn_attention_backward.default
    order = (*sorted(range(3), key=lambda dim: -query.stride(dim)), 3)
    return kernel(with_dim_order(grad, order), query, key, value, with_dim_order(out, order), *rest, **kwargs)


FOR_ANY_STRIDES: Mapping[object, Callable[..., Any]] = {
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_backward,
}
"""By op, a function with its arguments that first copies those that the kernel would refuse or misread."""
