"""An attention mask as a function of positions, and the blocks of queries and keys that it leaves to compute.

A mask is causal or not, has a window or not, and has any number of conditions. Each condition compares a
query's *mark*, an integer such as its document's number, with a key's. All that takes memory linear in the
length. Only a block that some condition cuts through gets a bias, and such a block is at most a tile.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fshard.compat.bindings import define_op

REAL_KEY = "key"
"""The test that a key's mark is not 0, whatever the query. Its bias is one row, so it needs no tiles."""

COMPARISONS = {"lt": torch.lt, "le": torch.le, "gt": torch.gt, "ge": torch.ge, "eq": torch.eq}
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_EMPTY = -1  # in a survey's table

_Range = tuple[Tensor, Tensor]  # the least and the greatest of some marks


def ever_fails(test: str, of_query: Tensor, of_key: Tensor, causal: bool) -> Tensor:
    """Returns whether a column of integers fails a comparison with a row: if `causal`, in the lower triangle.

    It is enough to try the least and the greatest key that each query sees.
    """
    if test == REAL_KEY:
        return (of_key == 0).any()
    if causal:
        bounds = [running(of_key, -1).values.mT for running in (torch.cummin, torch.cummax)]
    else:
        bounds = list(of_key.aminmax(dim=-1, keepdim=True))
    return (~(COMPARISONS[test](of_query, bounds[0]) & COMPARISONS[test](of_query, bounds[1]))).any()


def admits_later_keys(test: str, of_query: Tensor, of_key: Tensor) -> Tensor:
    """Returns whether a comparison by order holds anywhere above the diagonal."""
    return ever_fails(_NEGATED[test], of_query[..., :-1, :].flip(-2), of_key[..., 1:].flip(-1), causal=True)


def _marks(of_queries: Sequence[Tensor], of_keys: Sequence[Tensor]) -> Tensor:
    leading = torch.broadcast_shapes(*(x.shape[:2] for x in (*of_queries, *of_keys)))
    rows = [
        torch.cat([x.long().expand(*leading, -1, -1) for x in (column.mT, row)], -1)
        for column, row in zip(of_queries, of_keys, strict=True)
    ]
    return torch.cat(rows, 2)


# For each result of `ATTENTION_MARKS`, what has been worked out from it. Layers share the work.
_NOTES = WeakTensorKeyDictionary()


def _noted_marks(of_queries: Sequence[Tensor], of_keys: Sequence[Tensor]) -> Tensor:
    marks = _marks(of_queries, of_keys)
    _NOTES[marks] = {}
    return marks


ATTENTION_MARKS = define_op(
    "attention_marks(Tensor[] of_queries, Tensor[] of_keys) -> Tensor", _noted_marks, _marks
)
"""Joins columns and rows of marks into [batch or 1, heads or 1, conditions, queries + keys]."""


class Block(NamedTuple):
    """What one call of a kernel computes. Positions count from the start of the whole sequence."""

    queries: range
    keys: range
    causal: bool  # then the two ranges are the same
    conditions: tuple[int, ...]  # those that may hide something in it
    windowed: bool  # whether the window does


class _Survey(NamedTuple):
    """What the marks' values say about a mask."""

    causal: bool
    conditions: tuple[int, ...]  # those that hide something
    table: (
        list[list[list[int]]] | None
    )  # by tile of queries and of keys: `_EMPTY`, or 1 if one cuts through it


@dataclass(frozen=True)
class Mask:
    """Where each of `queries` may see each of `keys`."""

    queries: int
    keys: int
    causal: bool = False
    window: Sequence[int] = (-1, -1)  # how far back and ahead a query sees, or -1 for no limit
    marks: Tensor | None = None
    tests: Sequence[str] = ()
    tile: int = 0
    survey: _Survey | None = None

    @property
    def reach(self) -> tuple[int, int]:
        """How far back and ahead a query sees, at most as far as there are keys."""
        back, ahead = (
            most if limit < 0 else min(limit, most)
            for limit, most in zip(self.window, (self.queries - 1, self.keys - 1), strict=True)
        )
        return back, 0 if self.causal else ahead

    @property
    def conditions(self) -> tuple[int, ...]:
        return self.survey.conditions if self.survey else tuple(range(len(self.tests)))

    def of_heads(self, first: int, count: int) -> "Mask":
        """Returns the mask of some of the query's heads."""
        if self.marks is None or self.marks.shape[1] == 1:
            return self
        return replace(self, marks=self.marks.narrow(1, first, count))

    def surveyed(self) -> "Mask":
        """Returns the mask with what its marks' values tell. A GPU's host waits, once for each tensor."""
        if self.marks is None or self.marks.is_meta or not self.marks.numel():
            return self
        notes, key = _NOTES.get(self.marks, {}), (self.queries, self.causal, self.tile, *self.tests)
        if key not in notes:
            notes[key] = self._survey()
        return replace(self, causal=notes[key].causal, survey=notes[key])

    def _sides(self, condition: int) -> tuple[Tensor, Tensor]:
        """Returns the queries' marks as a column, and the keys' as a row."""
        assert self.marks is not None
        both = self.marks[:, :, condition]
        return both[..., : self.queries, None], both[..., None, self.queries :]

    def _survey(self) -> _Survey:
        each = [(test, *self._sides(k)) for k, test in enumerate(self.tests)]
        orders = [x for x in each if x[0] in _NEGATED and not self.causal and self.queries == self.keys]
        cases = (False, True) if orders else (self.causal,)  # an order may turn out to make it causal
        answers = [ever_fails(*x, causal) for causal in cases for x in each]
        answers += [admits_later_keys(*x) for x in orders]
        parts = [torch.stack(answers).long()]
        tiled = max(self.queries, self.keys) > self.tile and set(self.tests) != {REAL_KEY}
        if tiled:
            parts.append(_tile_table(each, self.tile))
        found = torch.cat([part.flatten() for part in parts]).cpu()
        told = found[: len(answers)].tolist()
        is_ordered = not all(told[len(told) - len(orders) :])
        failing = told[len(each) :] if is_ordered else told
        return _Survey(
            self.causal or is_ordered,
            tuple(k for k in range(len(each)) if failing[k]),
            found[len(answers) :].view(parts[1].shape).tolist() if tiled else None,
        )

    def blocks(self, queries: range, keys: range, *, causal_rows: bool) -> Iterator[Block]:
        """Yields blocks that cover all that these queries see of these keys, which reach at least as far.

        `causal_rows` says whether the kernel takes a row as its bias when it is causal.
        """
        back, ahead = self.reach
        conditions = self.conditions
        windowed = back < self.queries - 1 or not (self.causal or ahead == self.keys - 1)
        by_rows = (causal_rows or not self.causal) and all(self.tests[k] == REAL_KEY for k in conditions)
        tile = self.tile if windowed or (conditions and not by_rows) else None
        for rows in _tiles(queries, tile):
            first, last = max(keys.start, rows.start - back), min(keys.stop, rows.stop + ahead)
            spans = [*_tiles(range(first, rows.start if self.causal else last), tile), *[rows] * self.causal]
            found = [block for span in spans if (block := self._block(rows, span))]
            for (alone, _), run in itertools.groupby(found, self._kind):
                alike = list(run)
                yield from alike if alone else _joined(alike)

    def _block(self, rows: range, keys: range) -> Block | None:
        conditions, (back, ahead) = self.conditions, self.reach
        if self.survey and (table := self.survey.table) and conditions:
            down, across = (range(x.start // self.tile, x[-1] // self.tile + 1) for x in (rows, keys))
            cells = [table[i][j] for i in down for j in across]
            if all(_EMPTY in cell for cell in cells):
                return None
            conditions = tuple(k for k in conditions if any(cell[k] for cell in cells))
        causal = self.causal and keys == rows
        windowed = rows[-1] - keys.start > back or (not causal and keys[-1] - rows.start > ahead)
        return Block(rows, keys, causal, conditions, windowed)

    def _kind(self, block: Block) -> tuple[bool, tuple[int, ...]]:
        """Returns whether the block can't be joined to a neighbour, and what that must have in common."""
        square = any(self.tests[k] != REAL_KEY for k in block.conditions)
        return block.causal or block.windowed or square, block.conditions

    def kept(self, block: Block, device: torch.device) -> Tensor | None:
        """Returns where the block's conditions and the window hold, with four dimensions."""
        parts = []
        for k in block.conditions:
            column, row = self._sides(k)
            row = row[..., block.keys.start : block.keys.stop]
            column = column[..., block.queries.start : block.queries.stop, :]
            parts.append(row != 0 if self.tests[k] == REAL_KEY else COMPARISONS[self.tests[k]](column, row))
        if block.windowed:
            (back, ahead), shift = self.reach, block.queries.start - block.keys.start
            band = torch.ones(1, 1, len(block.queries), len(block.keys), dtype=torch.bool, device=device)
            parts.append(band.triu_(shift - back).tril_(shift + ahead))
        return functools.reduce(torch.logical_and, parts) if parts else None


def as_bias(kept: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full_like(kept, -math.inf, dtype=dtype, memory_format=torch.contiguous_format).masked_fill_(
        kept, 0
    )


def sees_any(kept: Tensor, causal: bool) -> Tensor:
    """Returns whether each query of a block sees a key, in a shape that broadcasts to its log-sum-exps."""
    if causal and kept.shape[2] == 1:
        return kept[:, :, 0].cumsum(-1) > 0
    return (kept.tril() if causal else kept).any(-1)


def _tiles(span: range, tile: int | None) -> list[range]:
    """Cuts a range at the multiples of `tile`."""
    inner = range((span.start // tile + 1) * tile, span.stop, tile) if tile else ()
    return list(itertools.starmap(range, itertools.pairwise([span.start, *inner, span.stop]))) if span else []


def _joined(blocks: Sequence[Block]) -> list[Block]:
    """Returns the blocks, with those whose keys lie end to end made one."""
    joined: list[Block] = []
    for block in blocks:
        follows = joined and joined[-1].keys.stop == block.keys.start
        start = joined.pop().keys.start if follows else block.keys.start
        joined.append(block._replace(keys=range(start, block.keys.stop)))
    return joined


def _tile_table(conditions: Sequence[tuple[str, Tensor, Tensor]], tile: int) -> Tensor:
    """Returns a survey's table. A cell is empty if each sequence has a condition that fails all over it."""
    cuts, nowhere = [], []
    for test, column, row in conditions:
        low, high = (x.unsqueeze(-1) for x in _tile_ranges(column[..., 0], tile))
        least, most = (x.unsqueeze(-2) for x in _tile_ranges(row[..., 0, :], tile))
        always, never = _bounds(test, (low, high), (least, most))
        cuts.append(~always.flatten(0, 1).all(0))
        nowhere.append(never)
    empty = functools.reduce(torch.logical_or, nowhere).flatten(0, 1).all(0)
    return torch.stack(cuts, -1).long().masked_fill_(empty.unsqueeze(-1), _EMPTY)


def _tile_ranges(marks: Tensor, tile: int) -> Any:
    padding = marks[..., -1:].expand(-1, -1, -marks.shape[-1] % tile)
    return torch.cat([marks, padding], -1).unflatten(-1, (-1, tile)).aminmax(dim=-1)


def _bounds(test: str, queries: _Range, keys: _Range) -> tuple[Tensor, Tensor]:
    """Returns where a test holds for all the marks in two ranges, and where for none."""
    (low, high), (least, most) = queries, keys
    if test == REAL_KEY:
        least, most = (x.expand(-1, -1, low.shape[2], -1) for x in keys)
        return least > 0, most == 0
    if test == "eq":
        return (low == most) & (high == least), (low > most) | (high < least)
    corners = COMPARISONS[test](low, most), COMPARISONS[test](high, least)
    return corners[0] & corners[1], ~(corners[0] | corners[1])
