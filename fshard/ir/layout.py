"""The layout of one tensor on a whole mesh: how it is spelled, and the moves from one layout to another."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

import torch
from torch import Tensor

from fshard.ir.cut import Cut, Spans
from fshard.ir.mesh import (
    VARYING,
    WHOLE,
    Coords,
    MeshShape,
    Pending,
    Shape,
    Split,
    State,
    States,
    held_spans,
    local_shape,
)
from fshard.ir.segment import Segment
from fshard.ir.sizes import is_symbolic

MoveKind = Literal["slice", "reduce_scatter", "all_reduce", "all_to_all", "all_gather", "mask"]

# Moves that shrink the local piece go first, so that the others carry less.
_ORDER: tuple[MoveKind, ...] = ("slice", "reduce_scatter", "all_reduce", "all_to_all", "all_gather", "mask")

_SHORT = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


@dataclass(frozen=True)
class Slot:
    """The position of a leaf in a segment."""

    segment: Segment
    index: int


@dataclass(frozen=True)
class Layout:
    """One state for each mesh axis; an axis of size 1 is always `WHOLE`.

    With a `slot`, the local piece that the states describe is flattened, and a rank stores only the
    range of it that `Segment.piece` gives. The states on the segment's own axes are `WHOLE`.
    """

    states: States
    slot: Slot | None = None

    @cached_property
    def _hash(self) -> int:
        return hash((self.states, self.slot))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Layout, (self.states, self.slot)  # leaves out the cached hash

    @staticmethod
    def whole(mesh: MeshShape) -> "Layout":
        return Layout((WHOLE,) * mesh.ndim)

    @staticmethod
    def stored(segment: Segment, index: int) -> "Layout":
        return Layout(segment.members[index].states, Slot(segment, index))

    @cached_property
    def replicated(self) -> bool:
        """Whether every rank holds all the values."""
        segment = self.slot.segment if self.slot else None
        return all(s is WHOLE for s in self.states) and not (segment and (segment.ranks > 1 or segment.home))

    @property
    def pending_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, state in enumerate(self.states) if isinstance(state, Pending))

    @property
    def split_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, state in enumerate(self.states) if isinstance(state, Split))

    def on(self, axis: int, state: State) -> "Layout":
        """Returns this layout with another state on one axis."""
        return Layout((*self.states[:axis], state, *self.states[axis + 1 :]), self.slot)

    def spans(self, shape: Shape, coords: Coords) -> tuple[Spans, ...]:
        """Returns, for each dimension, the global indices of the local piece, before any slot cuts it."""
        return held_spans(shape, self.states, coords)

    def piece_shape(self, shape: Shape, coords: Coords) -> Shape:
        """Returns the shape of the local piece, before any slot cuts it."""
        return local_shape(shape, self.states, coords)

    def local_shape(self, shape: Shape, coords: Coords) -> Shape:
        """Returns the shape of what the rank at `coords` stores: one dimension if there is a slot."""
        if self.slot is None:
            return self.piece_shape(shape, coords)
        start, stop = self.slot.segment.piece(self.slot.index, coords)
        return (stop - start,)


def spell_dtype(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return next((short + name[len(long) :] for long, short in _SHORT.items() if name.startswith(long)), name)


def _unusual_sizes(cut: Cut) -> str:
    if not cut.contiguous or is_symbolic(cut.length) or cut == Cut.even(cut.length, cut.ranks):
        return ""
    sizes = cut.sizes if cut.ranks <= 4 else (*cut.sizes[:2], "...", cut.sizes[-1])
    return f"({','.join(map(str, sizes))})"


def spell(
    shape: Shape, dtype: torch.dtype, layout: Layout | None = None, mesh: MeshShape | None = None
) -> str:
    """Spells a tensor's global shape and, given a mesh, where it lives.

    `8@dp` is a dimension split over dp, `+tp` a pending sum (`+tp:max` another reduction), `~cp` a
    value that differs by rank inside `shard_map`, and `flat@dp` or `rows@dp` a unit's storage.
    `at pp=1` says which ranks hold a pipeline stage's.
    `12@tp(8,4)` gives the ranks' sizes where they aren't those of `Shard`, as when heads don't divide.

    >>> spell((8, 64), torch.float32, Layout((Pending(),)), MeshShape(("tp",), (2,)))
    'f32[8, 64]+tp'
    """
    dims, suffix = [str(size) for size in shape], ""
    if layout is not None and mesh is not None:
        for name, state in zip(mesh.names, layout.states, strict=True):
            if isinstance(state, Split):
                alone = sum(isinstance(s, Split) and s.dim == state.dim for s in layout.states) == 1
                dims[state.dim] += f"@{name}{_unusual_sizes(state.cut) if alone else ''}"
            elif isinstance(state, Pending):
                suffix += f"+{name}" if state.kind == "sum" else f"+{name}:{state.kind}"
            elif state is VARYING:
                suffix += f"~{name}"
        if layout.slot and (segment := layout.slot.segment).over:
            suffix += f" {segment.kind}@" + "@".join(mesh.named(segment.over))
        if layout.slot and (home := layout.slot.segment.home):
            suffix += f" at {mesh.names[home[0]]}={home[1]}"
    return f"{spell_dtype(dtype)}[{', '.join(dims)}]{suffix}"


def take_spans(whole: Tensor, held: Sequence[Spans]) -> Tensor:
    """Returns the indices `held` of each dimension: a view, unless some dimension has several spans."""
    for dim, spans in enumerate(held):
        parts = [whole.narrow(dim, start, stop - start) for start, stop in spans or ((0, 0),)]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return whole


def piece_of(whole: Tensor, layout: Layout, coords: Coords) -> Tensor:
    """Returns what the rank at `coords` stores of `whole`, flattened."""
    piece = take_spans(whole, layout.spans(tuple(whole.shape), coords)).reshape(-1)
    if layout.slot is None:
        return piece
    start, stop = layout.slot.segment.piece(layout.slot.index, coords)
    return piece[start:stop]


@dataclass(frozen=True)
class Move:
    """A change of state on one axis, or on several for an all-reduce. "mask" makes a whole value pending."""

    kind: MoveKind
    axes: tuple[int, ...]
    source: Layout
    target: Layout

    @property
    def local(self) -> bool:
        return self.kind in ("slice", "mask")


def _hops(have: State, want: State) -> list[tuple[MoveKind, State]]:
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
    """Returns the moves between two layouts that have no slot."""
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
