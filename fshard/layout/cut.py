"""How one dimension is dealt out to the ranks of one mesh axis."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

Spans = tuple[tuple[int, int], ...]
"""Ascending, disjoint, non-empty `(start, stop)` ranges of indices."""


def chunk_sizes(length: int, ranks: int) -> tuple[int, ...]:
    """The sizes that DTensor's `Shard` gives: `torch.chunk`, with empty pieces at the end."""
    step = -(-length // ranks)
    return tuple(max(0, min(step, length - rank * step)) for rank in range(ranks))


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
    def even(length: int, ranks: int) -> "Cut":
        return Cut(ranks, chunk_sizes(length, ranks))

    @staticmethod
    def of(ranks: int, pieces: Iterable[tuple[int, int]], outer: int = 1) -> "Cut":
        """The cut whose run is these `(owner, size)` pieces, in order."""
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

    @property
    def contiguous(self) -> bool:
        """Whether each rank holds one range, in rank order."""
        return self.outer == 1 and len(self.sizes) == self.ranks

    def count(self, rank: int) -> int:
        return self.outer * sum(self.sizes[rank :: self.ranks])

    def spans(self, rank: int) -> Spans:
        return _spans(self, rank)

    def tile(self, outer: int, inner: int) -> "Cut":
        """This cut on a dimension that is `outer` repeats of it, each index `inner` wide."""
        if outer == inner == 1:
            return self
        pieces = ((k % self.ranks, size * inner) for k, size in enumerate(self.sizes))
        return Cut.of(self.ranks, pieces, self.outer * outer)

    def untile(self, outer: int, inner: int) -> "Cut | None":
        """The inverse of `tile`, if there is one."""
        if outer == inner == 1:
            return self
        if sum(map(bool, self.sizes)) == 1:
            repeats, inner = 1, inner * outer
        elif self.outer % outer:
            return None
        else:
            repeats = self.outer // outer
        if any(size % inner for size in self.sizes):
            return None
        return Cut(self.ranks, tuple(size // inner for size in self.sizes), repeats)

    def within(self, held: Spans) -> "Cut":
        """This cut as seen by a rank that holds only the indices `held`."""
        if held == ((0, self.length),):
            return self
        pieces = sorted(
            (start, rank, stop - start)
            for rank in range(self.ranks)
            for start, stop in intersect(self.spans(rank), held)
        )
        return Cut.of(self.ranks, ((rank, size) for _, rank, size in pieces))


def _period(pieces: Sequence[tuple[int, int]]) -> int:
    count = len(pieces)
    return next(p for p in range(1, count + 1) if count % p == 0 and pieces[p:] == pieces[: count - p])


@lru_cache(maxsize=4096)
def _spans(cut: Cut, rank: int) -> Spans:
    own, run = [], 0
    for k, size in enumerate(cut.sizes):
        if size and k % cut.ranks == rank:
            own.append((run, run + size))
        run += size
    return tuple((start + i * run, stop + i * run) for i in range(cut.outer) for start, stop in own)


def intersect(first: Spans, second: Spans) -> Spans:
    """The indices in both."""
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
