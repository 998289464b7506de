"""torch's fused attention kernels behind one signature, and the strides that CUDA's need beyond dense rows.

In eager torch those hold by construction. A tensor that was sliced or sent between ranks has lost them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

aten = torch.ops.aten

_BIAS_ALIGNMENT = 8  # elements
_SUMS_ALIGNMENT = 32  # of the efficient kernel's rows of log-sum-exps
_HEADS_LAST = (0, 2, 1, 3)

KERNELS: Mapping[str, tuple[Any, Any]] = {
    name: (getattr(aten, op).default, getattr(aten, f"{op}_backward").default)
    for name, op in {
        "cpu": "_scaled_dot_product_flash_attention_for_cpu",
        "flash": "_scaled_dot_product_flash_attention",
        "efficient": "_scaled_dot_product_efficient_attention",
        "cudnn": "_scaled_dot_product_cudnn_attention",
    }.items()
}
"""The forward and backward op of each fused kernel."""


def enabled_kernels() -> frozenset[SDPBackend]:
    """Returns the fused kernels that `sdpa_kernel` allows at this point."""
    flags = {
        SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled(),
    }
    return frozenset(kernel for kernel, enabled in flags.items() if enabled)


def aligned_bias(bias: Tensor | None) -> Tensor | None:
    """Returns `bias`, with every row starting on a boundary. Dimensions that are broadcast stay so."""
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
    """Returns `x`, dense in memory with its dimensions in `order`, outermost first."""
    permuted = x.permute(*order)
    return x if permuted.is_contiguous() else permuted.contiguous().movedim(list(range(x.ndim)), list(order))


def _efficient(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *args: Any, **kw: Any) -> Any:
    kernel = aten._scaled_dot_product_efficient_attention.default
    return kernel(query, key, value, aligned_bias(bias), *args, **kw)


def _efficient_backward(*args: Any, **kwargs: Any) -> Any:
    """Runs the kernel with `out` laid out as the forward kernel's: it never reads the positions' stride."""
    grad, query, key, value, bias, out, *rest = args
    kernel = aten._scaled_dot_product_efficient_attention_backward.default
    out = with_dim_order(out, _HEADS_LAST)
    return kernel(grad, query, key, value, aligned_bias(bias), out, *rest, **kwargs)


def _cudnn_backward(*args: Any, **kwargs: Any) -> Any:
    """Runs the kernel with `grad` and `out` laid out like the query: its plans are cached by the inputs'."""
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


def with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def later_keys(scores: Tensor) -> Tensor:
    """Returns a mask that is true above the diagonal of the last two dimensions."""
    return scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu_(1)


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Returns keys or values with a copy of each head for every query head in its group."""
    return (
        x if x.shape[1] == heads else x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)
    )


def sum_heads(grad: Tensor, heads: int) -> Tensor:
    """Returns the gradient of `repeat_heads`, back to this many."""
    return grad if grad.shape[1] == heads else grad.unflatten(1, (heads, -1)).sum(2)


def _operands(
    kernel: str, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, bool]:
    """Returns operands that the kernel takes.

    The efficient one has no grouped heads, cuDNN's no causal bias.
    """
    query, key, value = map(with_dense_rows, (query, key, value))
    if kernel == "efficient":
        key, value = (repeat_heads(x, query.shape[1]) for x in (key, value))
    scores = (*query.shape[:3], key.shape[2])
    if bias is not None and kernel == "cudnn" and causal:
        bias = bias.expand(-1, -1, *scores[2:])
        bias, causal = bias.masked_fill(later_keys(bias), -math.inf), False
    if bias is not None and kernel != "cpu":
        bias = bias.expand(scores if kernel == "efficient" else (scores[0], -1, *scores[2:]))
    return query, key, value, bias, causal


def run_attention(
    kernel: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, the log-sum-exps as [batch, heads, length], and the dropout's seed and offset."""
    *tensors, bias, causal = _operands(kernel, query, key, value, bias, causal)
    forward = FOR_ANY_STRIDES.get(KERNELS[kernel][0], KERNELS[kernel][0])
    if kernel == "cpu":
        out, sums = forward(*tensors, dropout, causal, attn_mask=bias, scale=scale)
        if sums.is_meta and out.dtype == torch.float64:  # torch 2.11 gives float32 sums there
            sums = sums.double()
        seeds = [query.new_zeros((), dtype=torch.int64) for _ in range(2)]
    elif kernel == "efficient":
        out, sums, *seeds = forward(*tensors, bias, True, dropout, causal, scale=scale)
    else:
        options = (dropout, causal) if kernel == "flash" else (bias, True, dropout, causal)
        out, sums, _, _, _, _, *seeds, _ = forward(*tensors, *options, scale=scale)
    return out, sums.flatten(2)[..., : query.shape[2]], seeds[0], seeds[1]


def _unused_seeds(kernel: str, query: Tensor) -> tuple[Tensor, Tensor]:
    """Returns tensors of the kinds in which the forward kernel notes its dropout."""
    if kernel == "flash":
        return query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)
    unused = torch.empty((), dtype=torch.int64, device=query.device if kernel == "cudnn" else "cpu")
    return unused, unused


def run_attention_backward(
    kernel: str,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    sums: Tensor,
    seeds: tuple[Tensor, Tensor] | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the query, the key and the value. Without dropout, it needs no `seeds`."""
    seed, offset = seeds or _unused_seeds(kernel, query)
    *tensors, bias, causal = _operands(kernel, query, key, value, bias, causal)
    backward = FOR_ANY_STRIDES.get(KERNELS[kernel][1], KERNELS[kernel][1])
    given, out = (with_dense_rows(grad), *tensors), with_dense_rows(out)
    lengths = (None, None, query.shape[2], key.shape[2])
    if kernel == "cpu":
        grads = backward(*given, out, sums, dropout, causal, attn_mask=bias, scale=scale)
    elif kernel == "flash":
        grads = backward(*given, out, sums.contiguous(), *lengths, dropout, causal, seed, offset, scale=scale)
    elif kernel == "cudnn":
        sums = sums.contiguous().unsqueeze(-1)
        grads = backward(*given, out, sums, seed, offset, bias, *lengths, dropout, causal, scale=scale)
    else:
        if padding := -sums.shape[-1] % _SUMS_ALIGNMENT:
            sums = torch.nn.functional.pad(sums, (0, padding), value=math.inf)
        elif sums.storage_offset():  # a block's stretch of them may start anywhere
            sums = sums.clone(memory_format=torch.contiguous_format)
        wanted = [True, True, True, False]
        grads = backward(
            *given, bias, out, sums.contiguous(), seed, offset, dropout, wanted, causal, scale=scale
        )
    return grads[0], sum_heads(grads[1], key.shape[1]), sum_heads(grads[2], key.shape[1])
