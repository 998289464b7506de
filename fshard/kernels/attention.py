"""Attention that takes a mask only when the mask hides something that the kernel would not.

A mask arrives as its conditions: flags, and comparisons of a query's number with a key's. `ATTENTION_BIAS`
tests them in time linear in the length. If they are idle, its result is one broadcast number, and `ATTENTION`
runs the kernel that eager torch has for no mask. Each rank decides for its own rows. The number is a true
value of the bias, so a copy that has lost its strides, as in a move between ranks, is only slower.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from fshard.compat.attention import later_keys, run_attention, run_attention_backward
from fshard.compat.bindings import define_op

Causal = Literal["always", "never", "marked"]
"""Whether attention hides later keys. With "marked", it does so wherever the bias is positive."""

_COMPARISONS = {"lt": torch.lt, "le": torch.le, "gt": torch.gt, "ge": torch.ge, "eq": torch.eq}
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


def ever_fails(test: str, of_query: Tensor, of_key: Tensor, causal: bool) -> Tensor:
    """Returns whether a column of integers fails a comparison with a row: if `causal`, in the lower triangle.

    It is enough to try the least and the greatest key that each query sees.
    """
    if causal:
        bounds = [running(of_key, -1).values.mT for running in (torch.cummin, torch.cummax)]
    else:
        bounds = list(of_key.aminmax(dim=-1, keepdim=True))
    return (~(_COMPARISONS[test](of_query, bounds[0]) & _COMPARISONS[test](of_query, bounds[1]))).any()


def admits_later_keys(test: str, of_query: Tensor, of_key: Tensor) -> Tensor:
    """Returns whether a comparison by order holds anywhere above the diagonal."""
    return ever_fails(_NEGATED[test], of_query[..., :-1, :].flip(-2), of_key[..., 1:].flip(-1), causal=True)


def _bias(
    flags: Sequence[Tensor],
    of_queries: Sequence[Tensor],
    of_keys: Sequence[Tensor],
    tests: Sequence[str],
    causal: Causal,
    dtype: torch.dtype,
) -> Tensor:
    """Computes `ATTENTION_BIAS`. On a GPU the host waits here, as for a model's own check of its mask."""
    comparisons = list(zip(tests, of_queries, of_keys, strict=True))
    reasons = [*((~x).any() for x in flags), *(ever_fails(*each, causal != "never") for each in comparisons)]
    if causal == "marked":
        orders = [admits_later_keys(*each) for each in comparisons if each[0] != "eq"]
        reasons.append(functools.reduce(torch.logical_and, orders))
    if not functools.reduce(torch.logical_or, reasons):
        number = reasons[0].new_full((), int(causal == "marked"), dtype=dtype)
        return number.expand(_bias_shape(*flags, *of_queries, *of_keys))
    kept = [*flags, *(_COMPARISONS[test](query, key) for test, query, key in comparisons)]
    return torch.where(
        functools.reduce(torch.logical_and, kept), reasons[0].new_zeros((), dtype=dtype), -math.inf
    )


def _bias_shape(*conditions: Tensor) -> tuple[int, ...]:
    return tuple(torch.broadcast_shapes(*(x.shape for x in conditions)))


def _fake_bias(
    flags: Sequence[Tensor], of_queries: Sequence[Tensor], of_keys: Sequence[Tensor], *rest: Any
) -> Tensor:
    return (*flags, *of_keys)[0].new_empty(_bias_shape(*flags, *of_queries, *of_keys), dtype=rest[-1])


ATTENTION_BIAS = define_op(
    "attention_bias(Tensor[] flags, Tensor[] of_queries, Tensor[] of_keys, str[] tests, str causal, "
    "ScalarType dtype) -> Tensor",
    _bias,
    _fake_bias,
)
"""A bias under which `ATTENTION`, with the same `causal`, sees only where all flags and comparisons hold."""


def _settled(bias: Tensor | None, causal: Causal, kernels: Sequence[str]) -> tuple[str, Tensor | None, bool]:
    """Returns the kernel to run, its bias, and whether it is causal."""
    if bias is None or not bias.stride(-1):
        return kernels[0], None, causal != "never"
    if causal == "marked":
        marked = bias > 0
        bias = torch.where(marked, 0, bias).masked_fill_(marked & later_keys(bias), -math.inf)
    return kernels[1], bias, causal == "always"


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    dropout_p: float,
    causal: Causal,
    scale: float | None,
    kernels: Sequence[str],
) -> tuple[Tensor, ...]:
    kernel, bias, is_causal = _settled(attn_bias, causal, kernels)
    return run_attention(kernel, query, key, value, bias, dropout_p, is_causal, scale)


def _backward(grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    attn_bias, out, sums, seed, offset, dropout_p, causal, scale, kernels = rest
    kernel, bias, is_causal = _settled(attn_bias, causal, kernels)
    return run_attention_backward(
        kernel, grad_out, query, key, value, bias, out, sums, seed, offset, dropout_p, is_causal, scale
    )


def _heads_last(like: Tensor, features: int) -> Tensor:
    batch, heads, length, _ = like.shape
    return like.new_empty(batch, length, heads, features).transpose(1, 2)


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    sums = query.new_empty(query.shape[:-1], dtype=torch.promote_types(query.dtype, torch.float32))
    seeds = [query.new_empty((), dtype=torch.int64) for _ in range(2)]
    return _heads_last(query, value.shape[-1]), sums, *seeds


_OPTIONS = "float dropout_p, str causal, float? scale, str[] kernels"
ATTENTION = define_op(
    f"attention(Tensor query, Tensor key, Tensor value, Tensor? attn_bias, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
)
"""Fused attention with grouped heads, and a bias from `ATTENTION_BIAS`.

`kernels` names the one to run with no bias, and the one with. It returns the output, the log-sum-exps, and
the kernel's two notes on its dropout.
"""

ATTENTION_BACKWARD = define_op(
    "attention_backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor? attn_bias, "
    f"Tensor out, Tensor logsumexp, Tensor seed, Tensor offset, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _backward,
    lambda grad_out, *rest: tuple(_heads_last(x, x.shape[-1]) for x in rest[:3]),
)
