"""Moves stretches of an evenly split dimension between the ranks of an axis, which are mostly neighbours.

Rank `r` holds `pieces(length, ranks)[r]`. There is one permute for each distance that anything travels.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fshard.ir.groups import Axis


class _Hop(NamedTuple):
    """What travels one distance."""

    pairs: list[tuple[int, int]]  # each holder, and the rank that wants something of it
    size: int  # the most that any pair exchanges
    held: range  # the indices that this rank has for another
    wanted: range  # and those that another has for it


def pieces(length: int, ranks: int) -> list[range]:
    """Returns each rank's indices, as `Shard` deals them."""
    width = -(-length // ranks)
    return [range(length)[rank * width : (rank + 1) * width] for rank in range(ranks)]


def overlap(a: range, b: range) -> range:
    start = max(a.start, b.start)
    return range(start, max(start, min(a.stop, b.stop)))


def padded(x: Tensor, dim: int, size: int) -> Tensor:
    """Returns `x` with zeros after it on `dim`, up to this size."""
    if x.shape[dim] == size:
        return x
    return torch.cat([x, x.new_zeros(*x.shape[:dim], size - x.shape[dim], *x.shape[dim + 1 :])], dim)


def part(x: Tensor, dim: int, held: range, wanted: range) -> Tensor:
    """Returns the indices `wanted` of a tensor that has the indices `held`."""
    return x.narrow(dim, wanted.start - held.start if wanted else 0, len(wanted))


def _hops(length: int, wanted: Sequence[range], axis: Axis) -> Iterator[_Hop]:
    """Yields the hops in the order of the indices that they bring. The one of no distance has no pairs."""
    held, width = pieces(length, axis.size), -(-length // axis.size)
    by_distance: defaultdict[int, dict[int, range]] = defaultdict(dict, {0: {}})
    for rank, span in enumerate(wanted):
        for holder in range(span.start // width, span[-1] // width + 1) if span else ():
            by_distance[holder - rank][rank] = overlap(span, held[holder])
    for distance, spans in sorted(by_distance.items()):
        pairs = [(rank + distance, rank) for rank in spans if distance]
        mine = (spans.get(rank, range(0)) for rank in (axis.index - distance, axis.index))
        yield _Hop(pairs, max(map(len, spans.values()), default=0), *mine)


def fetch(x: Tensor, dim: int, length: int, wanted: Sequence[range], axis: Axis) -> Tensor:
    """Returns this rank's range among `wanted`, of a dimension of `length` of which `x` is its piece."""
    own, found = pieces(length, axis.size)[axis.index], []
    for hop in _hops(length, wanted, axis):
        moved = part(x, dim, own, hop.held)
        if hop.pairs:
            moved = axis.permute(padded(moved, dim, hop.size), hop.pairs).narrow(dim, 0, len(hop.wanted))
        found.append(moved)
    return torch.cat(found, dim)


def send_back(x: Tensor, dim: int, length: int, wanted: Sequence[range], axis: Axis) -> Tensor:
    """Returns the transpose of `fetch`: this rank's piece of the sum of the ranks' ranges."""
    own = pieces(length, axis.size)[axis.index]
    total = x.new_zeros(*x.shape[:dim], len(own), *x.shape[dim + 1 :])
    for hop in _hops(length, wanted, axis):
        moved = part(x, dim, wanted[axis.index], hop.wanted)
        if hop.pairs:
            back = [(rank, holder) for holder, rank in hop.pairs]
            moved = axis.permute(padded(moved, dim, hop.size), back).narrow(dim, 0, len(hop.held))
        part(total, dim, own, hop.held).add_(moved)
    return total
