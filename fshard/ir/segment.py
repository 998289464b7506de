"""The geometry of a unit's flat buffer."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from fshard.ir.cut import overlaps
from fshard.ir.mesh import Coords, MeshShape, Shape, Split, States, local_shape


@dataclass(frozen=True)
class Member:
    """One leaf of a segment. `states` is its `Place`: the segment stores only that local piece."""

    path: str
    shape: Shape
    states: States


@dataclass(frozen=True, eq=False)
class Segment:
    """Leaves laid end to end and shared out among the ranks of the axes `over`.

    "flat" concatenates the members, pads once and cuts evenly. "rows" cuts each member on dim 0.
    Either way a rank's *shard* holds, member after member, one range of each member's elements.
    With no axes in `over`, the shard is everything: that is `no_shard`. A pipeline stage's segment has a
    `home`, which is an axis and a position on it. The ranks at the other positions hold none of it.

    Offsets count elements, so a parameter's mirrors share its segment whatever their dtype. They
    don't depend on the other axes: a member gets the room that its largest local piece needs.
    """

    mesh: MeshShape
    over: tuple[int, ...]
    members: tuple[Member, ...]
    align: int
    kind: Literal["flat", "rows"] = "flat"
    home: tuple[int, int] | None = None

    @cached_property
    def _key(self) -> tuple[object, ...]:
        return (self.mesh, self.over, self.members, self.align, self.kind, self.home)

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Segment) and self._key == other._key)

    def __reduce__(self) -> tuple[object, ...]:
        return Segment, self._key  # a cached hash of strings is wrong in another process

    @cached_property
    def ranks(self) -> int:
        return self.mesh.count(self.over)

    @cached_property
    def axes(self) -> tuple[int, ...]:
        """The axes along which the ranks store different parts of it."""
        return self.over if self.home is None else tuple(sorted((*self.over, self.home[0])))

    def is_at(self, coords: Coords) -> bool:
        """Returns whether the rank at `coords` has a shard."""
        return self.home is None or coords[self.home[0]] == self.home[1]

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """Where each member starts: in the whole buffer if "flat", in every shard if "rows"."""
        rooms = (self._aligned(self._room(member)) for member in self.members)
        return tuple(itertools.accumulate(rooms, initial=0))

    @cached_property
    def shard_size(self) -> int:
        total = self.starts[-1]
        return total if self.kind == "rows" else self._aligned(-(-total // self.ranks))

    def rank(self, coords: Coords) -> int:
        """Returns which shard the rank at `coords` stores: one past the last, which is empty, if none."""
        return self.mesh.index(self.over, coords) if self.is_at(coords) else self.ranks

    def offset(self, index: int, rank: int) -> int:
        """Returns where member `index` starts in the shard of `rank`; one past the last gives its end."""
        if rank == self.ranks:
            return 0
        if index == len(self.members):
            return self.shard_size
        if self.kind == "rows":
            return self.starts[index]
        return max(0, min(self.starts[index] - rank * self.shard_size, self.shard_size))

    def piece(self, index: int, coords: Coords) -> tuple[int, int]:
        """Returns the range of the member's flattened local piece that the rank at `coords` stores."""
        if not self.is_at(coords):
            return 0, 0
        member = self.members[index]
        shape = local_shape(member.shape, member.states, coords)
        if self.kind == "rows":
            rows, width = (shape[0], math.prod(shape[1:])) if shape else (1, 1)
            start, stop = 0, rows
            for axis in self.over:
                chunk = -(-(stop - start) // self.mesh.sizes[axis])
                start = min(stop, start + coords[axis] * chunk)
                stop = min(stop, start + chunk)
            return start * width, stop * width
        numel = math.prod(shape)
        start = self.rank(coords) * self.shard_size - self.starts[index]
        return max(0, min(start, numel)), max(0, min(start + self.shard_size, numel))

    def _aligned(self, numel: int) -> int:
        return -(-numel // self.align) * self.align

    def _room(self, member: Member) -> int:
        choices = (
            range(size) if isinstance(state, Split) else (0,)
            for size, state in zip(self.mesh.sizes, member.states, strict=True)
        )
        shapes = {local_shape(member.shape, member.states, coords) for coords in itertools.product(*choices)}
        if self.kind == "rows" and member.shape:
            return max(-(-shape[0] // self.ranks) * math.prod(shape[1:]) for shape in shapes)
        return max(math.prod(shape) for shape in shapes)


@dataclass(frozen=True)
class Run:
    """Consecutive members of a segment, and so one contiguous range of every rank's shard."""

    segment: Segment
    start: int
    stop: int

    @property
    def indices(self) -> range:
        return range(self.start, self.stop)

    def size(self, rank: int) -> int:
        return self.segment.offset(self.stop, rank) - self.segment.offset(self.start, rank)

    def offset(self, index: int, rank: int) -> int:
        """Returns where member `index` starts in this run's part of the shard of `rank`."""
        return self.segment.offset(index, rank) - self.segment.offset(self.start, rank)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Every rank's part. A whole segment's are equal."""
        segment = self.segment
        if segment.kind == "rows":
            return (self.size(0),) * segment.ranks
        padded = (*segment.starts[:-1], segment.shard_size * segment.ranks)
        return overlaps(padded[self.start], padded[self.stop], segment.shard_size, segment.ranks)
