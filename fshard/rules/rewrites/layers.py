"""Convolutions apart from their bias, attention with its heads repeated, and norms as their reductions."""

from functools import partial
from typing import Any

from torch import Tensor

from fshard.compat.attention import repeat_heads, sum_heads
from fshard.compat.ops import aten_op, torch_decomposition
from fshard.graph import Target
from fshard.kernels import ATTENTION, ATTENTION_BACKWARD
from fshard.rules.build import table


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """With split input channels the product is pending, and the bias must be added only once."""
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
    """Query heads can be cut inside a group, if each has a key head of its own."""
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


def _decomposed(op: Target, *args: Any, **kwargs: Any) -> Any:
    formula = torch_decomposition(op)
    return formula(*args, **kwargs) if formula else NotImplemented


_NORMS = (
    "native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward "
    "native_batch_norm_backward"
)

REWRITES: dict[Target, Target] = {
    aten_op("convolution"): _convolution,
    aten_op("convolution_backward"): _convolution_backward,
    ATTENTION: _attention,
    ATTENTION_BACKWARD: _attention_backward,
    **{op: partial(_decomposed, op) for op in table({_NORMS: None})},
}
