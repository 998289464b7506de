"""The shape of a mesh, and the states that a value can have on one of its axes.

Axes are independent: each `Split` names a set of global indices, and a rank holds, in ascending
order, the indices that all its axes name. So no layout depends on the order of the axes.
"""

import enum
import itertools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Final

from fshard.ir.cut import Cut, Spans, count_in, intersect

Shape = tuple[int, ...]

Coords = tuple[int, ...]
"""A rank's position: one index for each mesh axis."""


@dataclass(frozen=True)
class MeshShape:
    """Named axes and their sizes. Inside fshard an axis is known by its position here."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return "(" + ", ".join(f"{n}={s}" for n, s in zip(self.names, self.sizes, strict=True)) + ")"

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def origin(self) -> Coords:
        return (0,) * self.ndim

    def count(self, axes: Iterable[int]) -> int:
        """Returns how many ranks differ only along `axes`."""
        return math.prod(self.sizes[axis] for axis in axes)

    def index(self, axes: Iterable[int], coords: Coords) -> int:
        """Returns the row-major position of `coords` among the ranks that differ only along `axes`."""
        index = 0
        for axis in axes:
            index = index * self.sizes[axis] + coords[axis]
        return index

    def named(self, axes: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.names[axis] for axis in axes)

    def peer(self, axes: Collection[int], coords: Coords, index: int) -> Coords:
        """Returns one of the `peers`, without listing the others."""
        found = list(coords)
        for axis in sorted(axes, reverse=True):
            index, found[axis] = divmod(index, self.sizes[axis])
        return tuple(found)

    def peers(self, axes: Collection[int], coords: Coords) -> list[Coords]:
        """Returns the ranks that differ from `coords` only along `axes`, in row-major order."""
        return list(
            itertools.product(*(range(n) if a in axes else [coords[a]] for a, n in enumerate(self.sizes)))
        )


class Plain(enum.Enum):
    """The states that need no further data."""

    WHOLE = "whole"  # replicated
    VARYING = "varying"  # inside `shard_map`: each rank has its own value, of the traced shape

    __hash__ = object.__hash__  # Enum's own runs in Python, and states are hashed for every op


WHOLE: Final = Plain.WHOLE
VARYING: Final = Plain.VARYING


@dataclass(frozen=True)
class Split:
    """Each rank holds the indices of dimension `dim` that `cut` gives it."""

    dim: int
    cut: Cut


@dataclass(frozen=True)
class Pending:
    """The value is this reduction of the ranks' tensors: sum, avg, max, min or product."""

    kind: str = "sum"


State = Plain | Split | Pending
States = tuple[State, ...]


def splits_rows(state: State) -> bool:
    return isinstance(state, Split) and state.dim == 0


@lru_cache(maxsize=16384)
def held_spans(shape: Shape, states: States, coords: Coords) -> tuple[Spans, ...]:
    """Returns, for each dimension, the global indices that the rank at `coords` holds."""
    held: list[Spans] = [((0, size),) if size else () for size in shape]
    for state, rank in zip(states, coords, strict=True):
        if isinstance(state, Split):
            held[state.dim] = intersect(held[state.dim], state.cut.spans(rank))
    return tuple(held)


@lru_cache(maxsize=16384)
def local_shape(shape: Shape, states: States, coords: Coords) -> Shape:
    return tuple(map(count_in, held_spans(shape, states, coords)))
