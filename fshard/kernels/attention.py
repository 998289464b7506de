"""Attention that runs a fused kernel on each block that its mask leaves, and merges them by log-sum-exp.

Where the mask hides nothing that the kernel would not, there is one block, and it gets the kernel that eager
torch has for no mask. Each rank decides for its own rows.

Dropout and masks that the step itself builds as squares take one call, with a bias from `ATTENTION_BIAS`. If
that hides nothing, it is one broadcast number. That is a true value of the bias, so a copy that has lost its
strides, as in a move between ranks, is only slower.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fshard.compat.attention import run_attention, run_attention_backward
from fshard.compat.bindings import define_op
from fshard.kernels.masks import COMPARISONS, Block, Mask, as_bias, ever_fails, sees_any

Gradients = tuple[Tensor, Tensor, Tensor]  # of the query, the key and the value


@dataclass(frozen=True)
class Attention:
    """Attention without dropout, on any stretch of queries and a stretch of keys that has all they see.

    Tensors are [batch, heads, positions, features]. `starts` gives the positions of the first query and key.
    """

    mask: Mask
    scale: float | None
    kernels: Sequence[str]  # the one to run with no bias, and the one with

    def of_heads(self, first: int, count: int) -> "Attention":
        return replace(self, mask=self.mask.of_heads(first, count))

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, starts: tuple[int, int] = (0, 0)
    ) -> tuple[Tensor, Tensor]:
        """Returns the output and the log-sum-exps. Both are 0 for a query that sees no key."""
        blocks = self._blocks(query, key, starts)
        if len(blocks) == 1 and len(blocks[0].queries) == query.shape[2]:
            _, keys = _slices(blocks[0], starts)
            return self._run(blocks[0], query, key[:, :, keys], value[:, :, keys], merged=False)
        wide = torch.promote_types(query.dtype, torch.float32)
        out = heads_last(query, value.shape[-1], wide).zero_()
        sums = query.new_full(query.shape[:3], -math.inf, dtype=wide)
        for block in blocks:
            rows, keys = _slices(block, starts)
            operands = query[:, :, rows], key[:, :, keys], value[:, :, keys]
            _merge(out[:, :, rows], sums[:, :, rows], *self._run(block, *operands, merged=True))
        return out.to(query.dtype), sums.masked_fill_(sums == -math.inf, 0)

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        sums: Tensor,
        starts: tuple[int, int] = (0, 0),
        into: Sequence[Tensor] | None = None,
    ) -> Gradients:
        """Returns the gradients. Those of the key and the value are added to `into`, if that is given.

        Given the whole output and log-sum-exps, a kernel's gradients for one block are that block's share.
        """
        blocks = self._blocks(query, key, starts)
        sizes = [(len(block.queries), len(block.keys)) for block in blocks]
        if into is None and sizes == [(query.shape[2], key.shape[2])]:
            return self._run_backward(blocks[0], grad, query, key, value, out, sums)
        wide = torch.promote_types(query.dtype, torch.float32)
        totals = [
            heads_last(x, x.shape[-1], wide).zero_() for x in ([query] if into else [query, key, value])
        ]
        totals += into or ()
        for block in blocks:
            rows, keys = _slices(block, starts)
            spans = rows, rows, keys, keys, rows, rows
            given = (
                x[:, :, span] for x, span in zip((grad, query, key, value, out, sums), spans, strict=True)
            )
            _add(totals, (rows, keys, keys), self._run_backward(block, *given))
        of_key, of_value = into or (x.to(query.dtype) for x in totals[1:])
        return totals[0].to(query.dtype), of_key, of_value

    def _blocks(self, query: Tensor, key: Tensor, starts: tuple[int, int]) -> list[Block]:
        spans = (range(start, start + x.shape[2]) for start, x in zip(starts, (query, key), strict=True))
        blocks = self.mask.blocks(*spans, causal_rows=self.kernels[1] != "cudnn")
        return list(_one_of_each_kind(blocks) if query.is_meta else blocks) if query.numel() else []

    def _kernel(self, block: Block, kept: Tensor | None) -> str:
        kernel = self.kernels[kept is not None]
        return "efficient" if kernel == "cudnn" and 1 in (len(block.queries), len(block.keys)) else kernel

    def _run(
        self, block: Block, query: Tensor, key: Tensor, value: Tensor, merged: bool
    ) -> tuple[Tensor, Tensor]:
        """Runs one block. If it is to be `merged`, a query that sees nothing in it gets no weight."""
        kept = self.mask.kept(block, query.device)
        bias = None if kept is None else as_bias(kept, query.dtype)
        kernel = self._kernel(block, kept)
        out, sums, _, _ = run_attention(kernel, query, key, value, bias, 0.0, block.causal, self.scale)
        if kept is None or not (merged or kernel == "cudnn"):
            return out, sums
        blind = ~sees_any(kept, block.causal)
        return out.masked_fill_(blind.unsqueeze(-1), 0), sums.masked_fill(blind, -math.inf if merged else 0)

    def _run_backward(self, block: Block, grad: Tensor, *tensors: Tensor) -> Gradients:
        (query, key, value, out, sums), kept = tensors, self.mask.kept(block, grad.device)
        bias = None if kept is None else as_bias(kept, query.dtype)
        kernel = self._kernel(block, kept)
        return run_attention_backward(
            kernel, grad, query, key, value, bias, out, sums, None, 0.0, block.causal, self.scale
        )


def _slices(block: Block, starts: tuple[int, int]) -> Iterator[slice]:
    for span, start in zip((block.queries, block.keys), starts, strict=True):
        yield slice(span.start - start, span.stop - start)


def _merge(out: Tensor, sums: Tensor, more: Tensor, more_sums: Tensor) -> None:
    """Takes further keys into an output and its log-sum-exps, in place."""
    total = torch.logaddexp(sums, more_sums)
    base = total.masked_fill(total == -math.inf, 0)
    out.mul_((sums - base).exp_().unsqueeze(-1)).addcmul_(more, (more_sums - base).exp_().unsqueeze(-1))
    sums.copy_(total)


def _add(totals: Sequence[Tensor], spans: Sequence[slice], parts: Sequence[Tensor]) -> None:
    for total, span, part in zip(totals, spans, parts, strict=True):
        total[:, :, span].add_(part)


def _one_of_each_kind(blocks: Iterator[Block]) -> list[Block]:
    """Returns enough blocks for a plan, which runs them on meta tensors to see the memory that they take."""
    every = list(blocks)
    by_size = sorted(every, key=lambda block: len(block.queries) * len(block.keys))
    largest = list({block[2:]: block for block in by_size}.values())
    return every if len(every) <= 2 else largest * (2 if len(largest) == 1 else 1)


def heads_last(like: Tensor, features: int, dtype: torch.dtype | None = None) -> Tensor:
    """Returns an empty tensor that is laid out as the kernels' results are."""
    batch, heads, length, _ = like.shape
    return like.new_empty(batch, length, heads, features, dtype=dtype).transpose(1, 2)


def _bias(
    flags: Sequence[Tensor],
    of_queries: Sequence[Tensor],
    of_keys: Sequence[Tensor],
    tests: Sequence[str],
    is_causal: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Computes `ATTENTION_BIAS`. On a GPU the host waits here, as for a model's own check of its mask."""
    comparisons = list(zip(tests, of_queries, of_keys, strict=True))
    reasons = [*((~x).any() for x in flags), *(ever_fails(*each, is_causal) for each in comparisons)]
    if not functools.reduce(torch.logical_or, reasons):
        return reasons[0].new_zeros((), dtype=dtype).expand(_bias_shape(*flags, *of_queries, *of_keys))
    kept = [*flags, *(COMPARISONS[test](query, key) for test, query, key in comparisons)]
    return as_bias(functools.reduce(torch.logical_and, kept), dtype)


def _bias_shape(*conditions: Tensor) -> tuple[int, ...]:
    return tuple(torch.broadcast_shapes(*(x.shape for x in conditions)))


def _fake_bias(
    flags: Sequence[Tensor], of_queries: Sequence[Tensor], of_keys: Sequence[Tensor], *rest: Any
) -> Tensor:
    return (*flags, *of_keys)[0].new_empty(_bias_shape(*flags, *of_queries, *of_keys), dtype=rest[-1])


ATTENTION_BIAS = define_op(
    "attention_bias(Tensor[] flags, Tensor[] of_queries, Tensor[] of_keys, str[] tests, bool is_causal, "
    "ScalarType dtype) -> Tensor",
    _bias,
    _fake_bias,
)
"""A bias under which `ATTENTION`, if as causal, sees only where all flags and comparisons hold."""


def _in_blocks(query: Tensor, key: Tensor, marks: Tensor | None, options: Sequence[Any]) -> Attention | None:
    """Returns the call as attention in blocks, if it has marks or a window."""
    _, causal, scale, kernels, tests, window, tile = options
    if marks is None and max(window) < 0:
        return None
    mask = Mask(query.shape[2], key.shape[2], causal, window, marks, tests, tile)
    return Attention(mask.surveyed(), scale, kernels)


def _settled(bias: Tensor | None, kernels: Sequence[str]) -> tuple[str, Tensor | None]:
    """Returns the kernel to run, and its bias."""
    return (kernels[0], None) if bias is None or not bias.stride(-1) else (kernels[1], bias)


def _forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    attn_bias, marks, *options = rest
    if attention := _in_blocks(query, key, marks, options):
        return *attention.forward(query, key, value), *_no_seeds(query)
    dropout, causal, scale, kernels = options[:4]
    kernel, bias = _settled(attn_bias, kernels)
    (rows, heads, queries, _), groups = query.shape, key.shape[1]
    if queries == 1 and heads > groups and not (dropout or causal) and (bias is None or bias.shape[1] == 1):
        # A decode step. As the queries of one head, a group reads its keys once, and no kernel copies them.
        stacked = query.unflatten(1, (groups, -1)).squeeze(3)
        out, sums, *seeds = run_attention(kernel, stacked, key, value, bias, dropout, causal, scale)
        return out.reshape(rows, heads, 1, out.shape[3]), sums.reshape(rows, heads, 1), *seeds
    return run_attention(kernel, query, key, value, bias, dropout, causal, scale)


def _backward(grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    attn_bias, marks, out, sums, seed, offset, *options = rest
    if attention := _in_blocks(query, key, marks, options):
        return attention.backward(grad_out, query, key, value, out, sums)
    dropout, causal, scale, kernels = options[:4]
    (kernel, bias), seeds = _settled(attn_bias, kernels), (seed, offset) if dropout else None
    return run_attention_backward(
        kernel, grad_out, query, key, value, bias, out, sums, seeds, dropout, causal, scale
    )


def _no_seeds(like: Tensor) -> list[Tensor]:
    return [like.new_zeros((), dtype=torch.int64) for _ in range(2)]


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    sums = query.new_empty(query.shape[:-1], dtype=torch.promote_types(query.dtype, torch.float32))
    return heads_last(query, value.shape[-1]), sums, *_no_seeds(query)


_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? attn_bias, Tensor? marks"
_OPTIONS = (
    "float dropout_p, bool is_causal, float? scale, str[] kernels, str[] tests, int[] window_size, int tile"
)
ATTENTION = define_op(
    f"attention({_OPERANDS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)", _forward, _fake_forward
)
"""Fused attention with grouped heads. It has either a `Mask`'s marks and window, or dropout and a bias.

`kernels` names the one to run with no bias, and the one with. It returns the output, the log-sum-exps, and
the kernel's two notes on its dropout.
"""

ATTENTION_BACKWARD = define_op(
    f"attention_backward(Tensor grad_out, {_OPERANDS}, Tensor out, Tensor logsumexp, Tensor seed, "
    f"Tensor offset, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _backward,
    lambda grad_out, *rest: tuple(heads_last(x, x.shape[-1]) for x in rest[:3]),
)
