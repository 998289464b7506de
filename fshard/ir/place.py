"""`Place`, its translation to layouts and DTensor placements, and trees of `Place` specs."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from fshard.errors import PolicyError
from fshard.errors.arguments import checks_arguments
from fshard.ir.cut import Cut, chunk_sizes
from fshard.ir.layout import Layout, spell
from fshard.ir.mesh import WHOLE, MeshShape, Pending, Shape, Split, State
from fshard.trees import broadcast_prefix

Dims = tuple[int, ...]
"""For each of some mesh axes, the dimension that it splits, or -1."""


@checks_arguments()
class Place:
    """DTensor placements by mesh axis name. The axes that it doesn't name don't split the value.

    >>> Place(tp=Shard(0))
    Place(tp=Shard(0))
    """

    __slots__ = ("_items",)

    def __init__(self, /, **axes: Placement) -> None:
        for name, placement in axes.items():
            if type(placement) not in (Shard, Replicate):
                raise PolicyError(
                    f"Place({name}={placement!r}) is not a placement that a value can be kept in. "
                    "Use Shard(dim) or Replicate()."
                )
        self._items = tuple(sorted(axes.items()))

    @property
    def axes(self) -> dict[str, Placement]:
        return dict(self._items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self._items == other._items

    def __hash__(self) -> int:
        return hash(self._items)

    def __repr__(self) -> str:
        parts = (f"{n}=Shard({p.dim})" if isinstance(p, Shard) else f"{n}={p!r}" for n, p in self._items)
        return f"Place({', '.join(parts)})"

    def layout(self, shape: Shape, dtype: torch.dtype, mesh: MeshShape, what: str) -> Layout:
        """Returns the layout that this gives a tensor, which errors call `what`."""
        axes = self.axes
        for name, placement in axes.items():
            if name not in mesh.names:
                problem = f"There is no axis {name!r}: use one of {', '.join(mesh.names)}"
            elif isinstance(placement, Shard) and not -len(shape) <= placement.dim < len(shape):
                usable = " or ".join(f"Shard({dim})" for dim in range(len(shape))) or "Replicate()"
                problem = f"It has {len(shape)} dimension(s): use {usable}, or leave it unplaced"
            else:
                continue
            raise PolicyError(
                f"{what} is {spell(shape, dtype)}, but it is placed as {self!r}. {problem}. "
                f"The mesh is {mesh}."
            )
        return from_placements(shape, tuple(axes.get(name, Replicate()) for name in mesh.names), mesh)


@lru_cache(maxsize=4096)
def from_placements(shape: Shape, placements: tuple[Placement, ...], mesh: MeshShape) -> Layout:
    """Returns a DTensor's layout. Where several axes split one dimension, each cuts the last one's pieces."""
    blocks: list[tuple[int, ...]] = [(size,) for size in shape]
    states: list[State] = []
    for placement, ranks in zip(placements, mesh.sizes, strict=True):
        if ranks == 1 or isinstance(placement, Replicate):
            states.append(WHOLE)
        elif isinstance(placement, Partial):
            states.append(Pending(placement.reduce_op))
        elif type(placement) is Shard:
            dim = placement.dim % len(shape)
            blocks[dim], cut = _chunked(blocks[dim], ranks)
            states.append(Split(dim, cut))
        else:
            raise PolicyError(
                f"fshard can't read the placement {placement!r}. Redistribute it to Shard(dim)."
            )
    return Layout(tuple(states))


@lru_cache(maxsize=512)
def _chunked(blocks: tuple[int, ...], ranks: int) -> tuple[tuple[int, ...], Cut]:
    """Returns the pieces that come of cutting each block evenly, and the cut that deals them out."""
    if len(blocks) == 1:
        cut = Cut.even(blocks[0], ranks)
        return cut.sizes, cut
    sizes = tuple(itertools.chain.from_iterable(chunk_sizes(block, ranks) for block in blocks))
    return sizes, Cut.of(ranks, zip(itertools.cycle(range(ranks)), sizes))


def to_placements(layout: Layout) -> tuple[Placement, ...]:
    """Returns the placements that split the same dimensions. `from_placements` says where they cut."""
    return tuple(Shard(s.dim) if isinstance(s, Split) else Replicate() for s in layout.states)


def spread(specs: object, tree: object, name: str) -> list[Place | None]:
    """Returns one entry for each leaf of `tree`, from the prefix `specs`, which errors call `name`."""
    try:
        places = broadcast_prefix(specs, tree)
    except ValueError as error:
        raise PolicyError(
            f"{name} is {specs!r}, which doesn't match the tree. {error} "
            "Give one Place for everything, or a tree of them with the same keys."
        ) from None
    for place in places:
        if place is not None and not isinstance(place, Place):
            raise PolicyError(f"{name} holds {place!r}. Use a Place, such as Place(tp=Shard(0)) or Place().")
    return places


def split_dims(x: Tensor, place: Place, names: Sequence[str]) -> Dims:
    placements = map(place.axes.get, names)
    return tuple(p.dim % x.ndim if isinstance(p, Shard) else -1 for p in placements)


def checked_dims(x: Tensor, place: Place, mesh: MeshShape, what: str) -> Dims:
    """Returns the dimensions that `place` splits, or raises if one of them, or of its axes, is absent."""
    place.layout(tuple(x.shape), x.dtype, mesh, what)
    return split_dims(x, place, mesh.names)


def even_dims(x: Tensor, place: Place, mesh: MeshShape, what: str) -> Dims:
    """Returns `checked_dims`, or raises unless every rank gets a piece of the same shape."""
    dims = checked_dims(x, place, mesh, what)
    for dim, length in enumerate(x.shape):
        ranks = pieces(dim, dims, mesh.sizes)
        if length % ranks:
            raise PolicyError(
                f"{what} is {spell(tuple(x.shape), x.dtype)} and is placed as {place!r}, but {ranks} ranks "
                f"can't share the {length} entries of dimension {dim} equally. Pad it to a multiple of "
                f"{ranks}, or split another dimension. The mesh is {mesh}."
            )
    return dims


def global_shape(piece: Tensor, dims: Sequence[int], sizes: Sequence[int]) -> Shape:
    return tuple(length * pieces(dim, dims, sizes) for dim, length in enumerate(piece.shape))


def pieces(dim: int, dims: Sequence[int], sizes: Sequence[int]) -> int:
    """Returns how many ways axes of these sizes split `dim`."""
    return math.prod(size for split, size in zip(dims, sizes, strict=True) if split == dim)


def under_batch(dims: Dims) -> Dims:
    """Returns the same splits, once `vmap` has put a dimension in front."""
    return tuple(dim + 1 if dim >= 0 else dim for dim in dims)
