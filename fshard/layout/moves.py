"""The cheapest way from one layout to another, as moves on one axis at a time."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from fshard.layout.states import WHOLE, Pending, Split, State
from fshard.layout.tensor import Layout

Kind = Literal["slice", "reduce_scatter", "all_reduce", "all_to_all", "all_gather", "mask"]

# Moves that shrink the local piece go first, so that the others carry less.
_ORDER: tuple[Kind, ...] = ("slice", "reduce_scatter", "all_reduce", "all_to_all", "all_gather", "mask")


@dataclass(frozen=True)
class Move:
    """Only an all-reduce has several axes. "slice" and "mask" (whole to pending) are local."""

    kind: Kind
    axes: tuple[int, ...]
    source: Layout
    target: Layout

    @property
    def local(self) -> bool:
        return self.kind in ("slice", "mask")


def _hops(have: State, want: State) -> list[tuple[Kind, State]]:
    if have == want:
        return []
    if isinstance(want, Pending):
        return [*_hops(have, WHOLE), ("mask", want)]
    if isinstance(have, Split):
        return [("all_to_all" if isinstance(want, Split) else "all_gather", want)]
    if have == Pending("sum") and isinstance(want, Split):
        return [("reduce_scatter", want)]
    if isinstance(have, Pending):
        return [("all_reduce", WHOLE), *_hops(WHOLE, want)]
    assert have is WHOLE and isinstance(want, Split), (have, want)
    return [("slice", want)]


@lru_cache(maxsize=4096)
def moves_between(source: Layout, target: Layout) -> tuple[Move, ...]:
    """The moves between two layouts that have no slot."""
    todo = [_hops(have, want) for have, want in zip(source.states, target.states, strict=True)]
    moves: list[Move] = []
    while any(todo):
        kind = min((hops[0][0] for hops in todo if hops), key=_ORDER.index)
        axes = [axis for axis, hops in enumerate(todo) if hops and hops[0][0] == kind]
        alike = [axis for axis in axes if source.states[axis] == source.states[axes[0]]]
        axes = alike if kind == "all_reduce" else axes[:1]
        after = source
        for axis in axes:
            after = after.on(axis, todo[axis].pop(0)[1])
        moves.append(Move(kind, tuple(axes), source, after))
        source = after
    return tuple(moves)
