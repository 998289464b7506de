"""How one dimension is dealt out to the ranks of one mesh axis.

A cut has a size for each rank. Every op asks about the same few cuts, so what walks the sizes is cached.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from fshard.ir.sizes import is_symbolic

Spans = Sequence[tuple[int, int]]
"""Ascending, disjoint, non-empty `(start, stop)` ranges of indices."""

_CACHED_CUTS = 512


def chunk_sizes(length: int, ranks: int) -> tuple[int, ...]:
    """Returns the sizes that DTensor's `Shard` gives: `torch.chunk`, with empty pieces at the end."""
    return overlaps(0, length, -(-length // ranks), ranks)


def overlaps(start: int, stop: int, width: int, count: int) -> tuple[int, ...]:
    """Returns how much of a range lies in each of `count` consecutive pieces of `width`, which cover it."""
    if start >= stop:
        return (0,) * count
    first, last = start // width, (stop - 1) // width
    if first == last:
        inside: tuple[int, ...] = (stop - start,)
    else:
        inside = ((first + 1) * width - start,) + (width,) * (last - first - 1) + (stop - last * width,)
    return (0,) * first + inside + (0,) * (count - last - 1)


@dataclass(frozen=True)
class Cut:
    """A dimension as `outer` repeats of a run, cut into `sizes`; piece `k` goes to rank `k % ranks`.

    Build one with `even` or `of`, which give equal values for equal ownership.

    >>> Cut.even(5, 2).tile(outer=2, inner=1).spans(1)
    ((3, 5), (8, 10))
    """

    ranks: int
    sizes: tuple[int, ...]
    outer: int = 1

    @cached_property
    def _hash(self) -> int:
        return hash((self.ranks, self.sizes, self.outer))

    def __hash__(self) -> int:
        return self._hash

    @staticmethod
    @lru_cache(maxsize=_CACHED_CUTS)
    def even(length: int, ranks: int) -> "Cut":
        return Cut(ranks, chunk_sizes(length, ranks))

    @staticmethod
    def of(ranks: int, pieces: Iterable[tuple[int, int]], outer: int = 1) -> "Cut":
        """Returns the cut whose run is these `(owner, size)` pieces, in order."""
        merged: list[tuple[int, int]] = []
        for owner, size in pieces:
            if size and merged and merged[-1][0] == owner:
                merged[-1] = (owner, merged[-1][1] + size)
            elif size:
                merged.append((owner, size))
        if len(merged) <= 1:
            merged, outer = [(owner, size * outer) for owner, size in merged], 1
        elif merged[0][0] == merged[-1][0]:
            # Each repeat's last piece has merged with the next one's first.
            ring = [(merged[0][0], merged[0][1] + merged[-1][1]), *merged[1:-1]]
            period = _period(ring)
            merged, outer = [*merged[:period], merged[-1]], outer * (len(ring) // period)
        else:
            period = _period(merged)
            merged, outer = merged[:period], outer * (len(merged) // period)
        sizes: list[int] = []
        for owner, size in merged:
            sizes += [0] * ((owner - len(sizes)) % ranks) + [size]
        sizes += [0] * (-len(sizes) % ranks if sizes else ranks)
        return Cut(ranks, tuple(sizes), outer)

    @cached_property
    def length(self) -> int:
        return self.outer * sum(self.sizes)

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """Where each piece starts within the run, and then where the run ends."""
        return tuple(itertools.accumulate(self.sizes, initial=0))

    @property
    def contiguous(self) -> bool:
        """Whether each rank holds one range, in rank order."""
        return self.outer == 1 and len(self.sizes) == self.ranks

    def count(self, rank: int) -> int:
        return self.outer * sum(self.sizes[rank :: self.ranks])

    def spans(self, rank: int) -> Spans:
        return _spans(self, rank)

    def tile(self, outer: int, inner: int) -> "Cut":
        """Returns this cut on a dimension that is `outer` repeats of it, each index `inner` wide."""
        return self if outer == inner == 1 else _tiled(self, outer, inner)

    def untile(self, outer: int, inner: int) -> "Cut | None":
        """Returns the inverse of `tile`, if there is one."""
        return self if outer == inner == 1 else _untiled(self, outer, inner)

    def within(self, held: Spans) -> "Cut":
        """Returns this cut as seen by a rank that holds only the indices `held`."""
        return self if held == ((0, self.length),) else _within(self, held)


@lru_cache(maxsize=_CACHED_CUTS)
def _tiled(cut: Cut, outer: int, inner: int) -> Cut:
    sizes = [size * inner for size in cut.sizes]
    if cut.contiguous and outer == 1:
        return Cut(cut.ranks, tuple(sizes))
    return Cut.of(cut.ranks, zip(itertools.cycle(range(cut.ranks)), sizes), cut.outer * outer)


@lru_cache(maxsize=_CACHED_CUTS)
def _untiled(cut: Cut, outer: int, inner: int) -> Cut | None:
    if len(cut.sizes) - cut.sizes.count(0) == 1:
        repeats, inner = 1, inner * outer
    elif cut.outer % outer:
        return None
    else:
        repeats = cut.outer // outer
    if any(size % inner for size in set(cut.sizes)):
        return None
    return Cut(cut.ranks, tuple([size // inner for size in cut.sizes]), repeats)


@lru_cache(maxsize=_CACHED_CUTS)
def _within(cut: Cut, held: Spans) -> Cut:
    """Computes `Cut.within`, visiting only the pieces that `held` meets."""
    pieces, run = [], cut.starts[-1]
    for start, stop in held:
        at = start
        while at < min(stop, cut.length):
            piece = bisect.bisect_right(cut.starts, at % run) - 1
            size = min(cut.starts[piece + 1] - at % run, stop - at)
            pieces.append((piece % cut.ranks, size))
            at += size
    return Cut.of(cut.ranks, pieces)


def _period(pieces: Sequence[tuple[int, int]]) -> int:
    count = len(pieces)
    return next(p for p in range(1, count + 1) if count % p == 0 and pieces[p:] == pieces[: count - p])


@lru_cache(maxsize=4096)
def _spans(cut: Cut, rank: int) -> Spans:
    starts, run = cut.starts, cut.starts[-1]
    own = [(starts[k], starts[k + 1]) for k in range(rank, len(cut.sizes), cut.ranks) if cut.sizes[k]]
    repeated = _Repeated(tuple(own), run, cut.outer)
    return repeated if own and is_symbolic(cut.outer) else tuple(repeated) if own else ()


@dataclass(frozen=True)
class _Repeated(Sequence[tuple[int, int]]):
    """The spans of one run, in each of `outer` runs. Listing them all would pin a symbolic `outer`."""

    own: tuple[tuple[int, int], ...]
    run: int
    outer: int

    def __bool__(self) -> bool:
        return bool(self.own and self.outer)

    def __len__(self) -> int:
        return len(self.own) * int(self.outer)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((a + i * self.run, b + i * self.run) for i in range(self.outer) for a, b in self.own)

    def __getitem__(self, index: Any) -> Any:
        return self.own[0] if index == 0 and self else tuple(self)[index]


def count_in(spans: Spans) -> int:
    """Returns how many indices they hold."""
    if isinstance(spans, _Repeated):
        return spans.outer * count_in(spans.own)
    return sum(stop - start for start, stop in spans)


def is_one_range(spans: Spans) -> bool:
    return not isinstance(spans, _Repeated) and len(spans) == 1


def intersect(first: Spans, second: Spans) -> Spans:
    """Returns the indices that are in both."""
    if isinstance(second, _Repeated) and first == ((0, second.outer * second.run),):
        return second
    both = []
    i = j = 0
    while i < len(first) and j < len(second):
        start, stop = max(first[i][0], second[j][0]), min(first[i][1], second[j][1])
        if start < stop:
            both.append((start, stop))
        if first[i][1] < second[j][1]:
            i += 1
        else:
            j += 1
    return tuple(both)
