"""`flex_attention`, a tile of scores at a time.

The forward pass merges each row's tiles by their log-sum-exp, and the backward pass computes their scores
again. All arithmetic is in float32 or wider. On the CPU, a tile that the mask hides is skipped, and one
without a `score_mod` goes to torch's flash kernel. Elsewhere, skipping would make the host wait.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fshard.compat.bindings import define_op
from fshard.compat.flex import with_autograd
from fshard.compat.ops import aten_op
from fshard.ir.flex import mod_named

_FLASH = aten_op("_scaled_dot_product_flash_attention_for_cpu")
_FLASH_BACKWARD = aten_op("_scaled_dot_product_flash_attention_for_cpu_backward")
_PLANES = 16  # with more rows and heads than this, tiles are made smaller
_SMALLEST_TILE = 64


def _stretches(like: Tensor, length: int, step: int) -> list[slice]:
    """Cuts a length into steps. The planner, which asks what a call allocates, gets only the first two."""
    starts = range(0, length, step)
    return [slice(start, start + step) for start in (starts[:2] if like.is_meta else starts)]


def _side(planes: int, tile: int) -> int:
    side = tile
    while side > _SMALLEST_TILE and planes * side * side > _PLANES * tile * tile:
        side //= 2
    return side


def _within(operand: Tensor, rows: slice, columns: slice) -> Tensor:
    """Returns the part of an operand that a tile sees."""
    whole = slice(None)
    return operand[
        :, :, whole if operand.shape[2] == 1 else rows, whole if operand.shape[3] == 1 else columns
    ]


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _part(x: Tensor, stretch: slice) -> Tensor:
    return x[:, :, stretch].to(_wide(x)).contiguous()


def _leaf(x: Tensor) -> Tensor:
    return x.clone() if x.is_inference() else x.detach()


def _finite(lse: Tensor) -> Tensor:
    """Returns 0 for a row that sees no key, so that its weights come out as 0 and not as NaN."""
    return lse.masked_fill(lse == -math.inf, 0)


@dataclass(frozen=True)
class _Tile:
    """Some queries and some keys. Both are [batch, heads, rows, features]. Keys may have fewer heads."""

    query: Tensor
    key: Tensor
    value: Tensor
    columns: slice
    seen: Tensor | None  # unless all are
    operands: Sequence[Tensor]
    score_mod: str
    scale: float

    @property
    def suits_flash(self) -> bool:
        return self.query.is_cpu and not self.score_mod and self.key.shape == self.value.shape

    def _bias(self) -> Tensor | None:
        if self.seen is None:
            return None
        shape = (*self.seen.shape[:2], self.query.shape[2], self.key.shape[2])
        return self.query.new_full(shape, -math.inf).masked_fill_(self.seen, 0)

    def _grouped(self, x: Tensor) -> Tensor:
        """Returns `x` with the rows of all the heads that share a key head one after another."""
        return x.reshape(x.shape[0], self.key.shape[1], -1, x.shape[3])

    def _times(self, x: Tensor, per_key_head: Tensor) -> Tensor:
        return (self._grouped(x) @ per_key_head).view(*x.shape[:3], -1)

    def _modified(self, scores: Tensor, operands: Sequence[Tensor]) -> Tensor:
        if not self.score_mod:
            return scores
        return mod_named(self.score_mod)([scores, *operands]).to(scores.dtype)

    def _masked(self, x: Tensor, fill: float) -> Tensor:
        return x if self.seen is None else x.where(self.seen, fill)

    def attend(self, with_peaks: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns attention over these keys alone, its log-sum-exp, and perhaps its greatest scores."""
        if self.suits_flash and not with_peaks:
            out, lse = _FLASH(self.query, self.key, self.value, attn_mask=self._bias(), scale=self.scale)
            return out, lse if self.seen is None else lse.where(self.seen.any(3), -math.inf), None
        scores = self._modified(self._times(self.query * self.scale, self.key.mT), self.operands)
        scores = self._masked(scores, -math.inf)
        peaks = scores.amax(3)
        weights = (scores - _finite(peaks).unsqueeze(3)).exp_()
        totals = weights.sum(3)  # at least 1, unless the row sees no key
        out = self._times(weights, self.value).div_(totals.clamp(min=1).unsqueeze(3))
        return out, peaks + totals.log(), peaks

    def gradients(
        self, grad: Tensor, lse_grad: Tensor | None, out: Tensor, lse: Tensor, learned: Sequence[int]
    ) -> Sequence[Tensor | None]:
        """Returns this tile's terms in the gradients of the query, key, value and `learned` operands."""
        if self.suits_flash and lse_grad is None:
            tensors = grad, self.query, self.key, self.value, out, lse
            return tuple(_FLASH_BACKWARD(*tensors, 0.0, False, attn_mask=self._bias(), scale=self.scale))
        products = self._times(self.query * self.scale, self.key.mT)
        with with_autograd():
            raw = _leaf(products).requires_grad_(bool(self.score_mod))
            operands = [_leaf(x).requires_grad_(k in learned) for k, x in enumerate(self.operands)]
            scores = self._modified(raw, operands)
        weights = (self._masked(scores, -math.inf) - lse.unsqueeze(3)).exp_()
        of_value = self._grouped(weights).mT @ self._grouped(grad)
        shared = (grad * out).sum(3) - (0 if lse_grad is None else lse_grad)
        of_scores = self._masked(self._times(grad, self.value.mT).sub_(shared.unsqueeze(3)).mul_(weights), 0)
        del weights
        of_raw: Tensor | None = None if self.score_mod else of_scores
        of_operands: Sequence[Tensor | None] = [None] * len(learned)
        if scores.requires_grad:
            sources = [raw, *(operands[k] for k in learned)]
            of_raw, *of_operands = torch.autograd.grad(scores, sources, of_scores, allow_unused=True)
        if of_raw is None:
            return None, None, of_value, *of_operands
        if self.score_mod:  # whose derivative may be NaN where the mask hides it
            of_raw = self._masked(of_raw, 0)
        of_key = (self._grouped(of_raw).mT @ self._grouped(self.query)).mul_(self.scale)
        return self._times(of_raw, self.key).mul_(self.scale), of_key, of_value, *of_operands


@dataclass(frozen=True)
class _Attention:
    """The arguments that both passes take."""

    query: Tensor
    key: Tensor
    value: Tensor
    score_operands: Sequence[Tensor]
    mask_operands: Sequence[Tensor]
    score_mod: str
    mask_mod: str
    scale: float
    tile: int

    def stretches(self, x: Tensor) -> list[slice]:
        planes = self.query.shape[0] * self.query.shape[1]
        return _stretches(x, x.shape[2], _side(planes, self.tile)) if planes else []

    def tiles(self, rows: slice) -> Iterator[_Tile]:
        query = _part(self.query, rows)
        for columns in self.stretches(self.key):
            seen = None
            if self.mask_mod:
                seen = mod_named(self.mask_mod)([_within(x, rows, columns) for x in self.mask_operands])
                if seen.is_cpu and not seen.any():
                    continue
                seen = None if seen.is_cpu and seen.all() else seen
            operands = [_within(x, rows, columns) for x in self.score_operands]
            key, value = _part(self.key, columns), _part(self.value, columns)
            yield _Tile(query, key, value, columns, seen, operands, self.score_mod, self.scale)


def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> list[Tensor]:
    statistics = (query.new_empty(query.shape[:3], dtype=_wide(query)) for _ in range(1 + rest[-1]))
    return [query.new_empty((*query.shape[:3], value.shape[3])), *statistics]


@torch.no_grad()
def _forward(*arguments: Any) -> list[Tensor]:
    attention, with_peaks = _Attention(*arguments[:-1]), arguments[-1]
    results = out, *statistics = _forward_shapes(*arguments)
    for x in statistics:
        x.fill_(-math.inf)
    for rows in attention.stretches(attention.query):
        lse, *peaks = (x[:, :, rows] for x in statistics)
        total = lse.new_zeros((*lse.shape, out.shape[3]))
        for tile in attention.tiles(rows):
            own, own_lse, own_peaks = tile.attend(with_peaks)
            merged = torch.logaddexp(lse, own_lse)
            before, added = ((x - _finite(merged)).exp_().unsqueeze(3) for x in (lse, own_lse))
            total.mul_(before).addcmul_(own, added)
            lse.copy_(merged)
            if peaks and own_peaks is not None:
                peaks[0].clamp_(min=own_peaks)
        out[:, :, rows] = total
    return results


def _differentiated(*arguments: Any) -> list[Tensor]:
    query, key, value, operands = arguments[:4]
    return [query, key, value, *(operands[k] for k in arguments[-1])]


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in _differentiated(*arguments)]


@torch.no_grad()
def _backward(*arguments: Any) -> list[Tensor]:
    *shared, grad, lse_grad, out, lse, learned = arguments
    attention, sources = _Attention(*shared), _differentiated(*arguments)
    totals = of_query, of_key, of_value, *of_operands = [
        x.new_zeros(x.shape, dtype=_wide(x)) for x in sources
    ]
    for rows in attention.stretches(attention.query):
        of_lse = None if lse_grad is None else lse_grad[:, :, rows]
        given = _part(grad, rows), of_lse, _part(out, rows), _finite(_part(lse, rows))
        for tile in attention.tiles(rows):
            targets = [of_query[:, :, rows], of_key[:, :, tile.columns], of_value[:, :, tile.columns]]
            targets += [_within(x, rows, tile.columns) for x in of_operands]
            for target, term in zip(targets, tile.gradients(*given, learned), strict=True):
                if term is not None:
                    target.add_(term)
    return [total.to(x.dtype) for total, x in zip(totals, sources, strict=True)]


def _count_shapes(indices: Sequence[Tensor], *rest: Any) -> Tensor:
    rows, heads, queries, keys = (index.shape[dim] for dim, index in enumerate(indices))
    height, width = rest[2:4]
    return indices[0].new_empty((rows, heads, -(-queries // height), -(-keys // width)))


def _count(
    indices: Sequence[Tensor], operands: Sequence[Tensor], mask_mod: str, height: int, width: int, tile: int
) -> Tensor:
    counts = _count_shapes(indices, operands, mask_mod, height, width).zero_()
    side = _side(counts.shape[0] * counts.shape[1], tile)
    for rows in _stretches(counts, indices[2].shape[2], side) if counts.numel() else ():
        down = indices[2].flatten()[rows] // height
        for columns in _stretches(counts, indices[3].shape[3], side):
            across = indices[3].flatten()[columns] // width
            seen = mod_named(mask_mod)([_within(x, rows, columns) for x in operands])
            seen = seen.expand(*counts.shape[:2], len(down), len(across)).long()
            by_row = seen.new_zeros((*seen.shape[:3], counts.shape[3])).index_add_(3, across, seen)
            counts.index_add_(2, down, by_row)
    return counts


def _copy(model: Tensor, source: Tensor) -> Tensor:
    return source.clone(memory_format=torch.contiguous_format)


_SHARED = (
    "Tensor query, Tensor key, Tensor value, Tensor[] score_operands, Tensor[] mask_operands, "
    "str score_mod, str mask_mod, float scale, int tile"
)

FLEX_ATTENTION = define_op(
    f"flex_attention({_SHARED}, bool with_peaks) -> Tensor[]", _forward, _forward_shapes
)
"""Returns the attention, each row's log-sum-exp and, `with_peaks`, its greatest score.

The mods are named as in `ir/flex.py`, or empty. A row that sees no key gets zeros, -inf and -inf.
No more than `tile` queries meet as many keys at once.
"""

FLEX_ATTENTION_BACKWARD = define_op(
    f"flex_attention_backward({_SHARED}, Tensor grad, Tensor? lse_grad, Tensor out, Tensor lse, "
    "int[] learned) -> Tensor[]",
    _backward,
    _backward_shapes,
)
"""Returns the gradients of the query, the key, the value, and the score operands at the places `learned`."""

FLEX_BLOCK_COUNTS = define_op(
    "flex_block_counts(Tensor[] indices, Tensor[] operands, str mask_mod, int height, int width, int tile) "
    "-> Tensor",
    _count,
    _count_shapes,
)
"""Returns how many pairs the mask allows in each block. `indices` are b, h, q and kv, as operands."""

COPY_BESIDE = define_op("copy_beside(Tensor model, Tensor source) -> Tensor", _copy, _copy)
"""Returns a copy of `source`, with any pending sum done, split as `model` is. Both have one shape."""

FLEX_OPS = (FLEX_ATTENTION, FLEX_ATTENTION_BACKWARD, FLEX_BLOCK_COUNTS, COPY_BESIDE)
"""Each keeps the split of its first input if it can, whatever that costs to move the others."""
