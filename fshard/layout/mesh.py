"""The shape of a mesh, apart from any devices."""

import itertools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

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
        """How many ranks differ only along `axes`."""
        return math.prod(self.sizes[axis] for axis in axes)

    def index(self, axes: Iterable[int], coords: Coords) -> int:
        """The row-major position of `coords` among the ranks that differ only along `axes`."""
        index = 0
        for axis in axes:
            index = index * self.sizes[axis] + coords[axis]
        return index

    def named(self, axes: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.names[axis] for axis in axes)

    def peer(self, axes: Collection[int], coords: Coords, index: int) -> Coords:
        """One of the `peers`, without listing the others."""
        found = list(coords)
        for axis in sorted(axes, reverse=True):
            index, found[axis] = divmod(index, self.sizes[axis])
        return tuple(found)

    def peers(self, axes: Collection[int], coords: Coords) -> list[Coords]:
        """The ranks that differ from `coords` only along `axes`, in row-major order."""
        return list(
            itertools.product(*(range(n) if a in axes else [coords[a]] for a, n in enumerate(self.sizes)))
        )
