"""JAX's collectives, for `shard_map` bodies and rule handlers, and `constrain`.

Each collective takes a tensor or a tree of them, then an axis name. A tuple of names acts as one axis, with
the first name outermost.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed.tensor import Shard

from fshard.capture import is_tracing
from fshard.capture.decompositions.scalars import tie
from fshard.errors import MeshError, PolicyError
from fshard.errors.arguments import checks_arguments
from fshard.ir import Place, spell
from fshard.ir.groups import Axis, find_axis
from fshard.ir.place import Dims, split_dims, spread, under_batch
from fshard.manual import ops
from fshard.manual.body import current_body
from fshard.manual.linear import (
    AxisAllToAll,
    AxisGather,
    AxisMax,
    AxisPermute,
    AxisSum,
    AxisSumScatter,
    LinearMap,
)
from fshard.trees import Path, flatten, tree_map

T = TypeVar("T")
AxisName = str | tuple[str, ...]


@checks_arguments()
def psum(x: T, axis_name: AxisName) -> T:
    """Returns the sum of the ranks' values. Booleans are counted, and `psum(1, name)` is the axis's size.

    >>> from fshard.rules.threads import on_threads
    >>> on_threads(lambda x: psum(x, "axis"), [1, 2])
    [3, 3]
    """
    axes = _axes(axis_name)

    def total(x: Tensor) -> Tensor:
        x = x.long() if x.dtype == torch.bool else x
        for axis in axes:
            x = AxisSum(axis)(x)
        return x

    return _each(x, total, lambda number: number * _size(axes))


@checks_arguments()
def pmean(x: T, axis_name: AxisName) -> T:
    """Returns the mean of the ranks' values.

    >>> from fshard.rules.threads import on_threads
    >>> on_threads(lambda x: pmean(x, "axis"), [1, 2])
    [1.5, 1.5]
    """
    size = _size(_axes(axis_name))
    return _each(x, lambda x: psum(x, axis_name) / size, lambda number: number)


@checks_arguments()
def pmax(x: T, axis_name: AxisName) -> T:
    """Returns the elementwise maximum of the ranks' values. Ranks that tie share the gradient.

    >>> from fshard.rules.threads import on_threads
    >>> on_threads(lambda x: pmax(x, "axis"), [1, 2])
    [2, 2]
    """
    return _each(x, AxisMax(_axes(axis_name)), lambda number: number)


@checks_arguments()
def all_gather(x: T, axis_name: AxisName, *, axis: int = 0, tiled: bool = False) -> T:
    """Returns the ranks' values, stacked on a new dimension `axis`, or joined along it if `tiled`.

    >>> from fshard.rules.threads import on_threads
    >>> on_threads(lambda x: all_gather(x, "axis"), [1, 2])
    [[1, 2], [1, 2]]
    """
    axes = _axes(axis_name)

    def gather(x: Tensor) -> Tensor:
        dim, shape = _dim(x, axis, x.ndim + (not tiled), "all_gather's axis"), x.shape
        for mesh_axis in reversed(axes):
            x = AxisGather(mesh_axis)(x)
        return _join(x.reshape(_size(axes), *shape), dim, tiled)

    return _each(x, gather)


@checks_arguments()
def psum_scatter(x: T, axis_name: AxisName, *, scatter_dimension: int = 0, tiled: bool = False) -> T:
    """Returns this rank's part of the sum: one entry of `scatter_dimension`, or a chunk if `tiled`.

    >>> from fshard.rules.threads import on_threads
    >>> on_threads(lambda x: psum_scatter(x, "axis"), [[1, 2], [10, 20]])
    [11, 22]
    """
    axes = _axes(axis_name)

    def scatter(x: Tensor) -> Tensor:
        x = _deal(x, scatter_dimension, axes, tiled, "psum_scatter's scatter_dimension")
        x = x.long() if x.dtype == torch.bool else x
        for axis in axes:
            x = AxisSumScatter(axis)(x)
        return x

    return _each(x, scatter)


@checks_arguments()
def all_to_all(x: T, axis_name: AxisName, split_axis: int, concat_axis: int, *, tiled: bool = False) -> T:
    """Sends each rank its entry of `split_axis`, and stacks what arrives at `concat_axis`.

    If `tiled`, it sends chunks and joins them, so that the number of dimensions never changes on the way.

    >>> from fshard.rules.threads import on_threads
    >>> on_threads(lambda x: all_to_all(x, "axis", 0, 0), [[1, 2], [3, 4]])
    [[1, 3], [2, 4]]
    """
    axes = _axes(axis_name)

    def exchange(x: Tensor) -> Tensor:
        dim = _dim(x, concat_axis, x.ndim, "all_to_all's concat_axis")
        x = _deal(x, split_axis, axes, tiled, "all_to_all's split_axis")
        for position, axis in enumerate(axes):
            x = AxisAllToAll(axis)(x.movedim(position, 0)).movedim(0, position)
        return _join(x.reshape(_size(axes), *x.shape[len(axes) :]), dim, tiled)

    return _each(x, exchange)


@checks_arguments()
def ppermute(x: T, axis_name: AxisName, perm: Iterable[tuple[int, int]]) -> T:
    """Sends values along the `(source, destination)` pairs. A rank that is sent nothing gets zeros.

    >>> from fshard.rules.threads import on_threads
    >>> on_threads(lambda x: ppermute(x, "axis", [(0, 1)]), [1, 2])
    [0, 1]
    """
    axes, pairs = _axes(axis_name), tuple((source, target) for source, target in perm)
    size = _size(axes)
    for ranks in zip(*pairs, strict=True):
        if len(set(ranks)) < len(ranks) or not all(isinstance(r, int) and 0 <= r < size for r in ranks):
            raise PolicyError(
                f"ppermute's perm is {list(pairs)}, but {axis_name!r} has {size} ranks. "
                f"Name each of 0 to {size - 1} at most once as a source, and once as a destination."
            )
    if len(axes) == 1:
        return _each(x, AxisPermute(axes[0], pairs))
    sources = {target: source for source, target in pairs}

    def select(x: Tensor) -> Tensor:
        offered = torch.cat([all_gather(x, axis_name), torch.zeros_like(x)[None]])
        table = torch.tensor([sources.get(rank, size) for rank in range(size)], device=x.device)
        source = table.index_select(0, axis_index(axis_name).to(x.device)[None])
        return offered.index_select(0, source)[0]

    return _each(x, select)


@checks_arguments()
def axis_index(axis_name: AxisName) -> Tensor:
    """Returns this rank's position on the axis, as a 0-d int64 tensor.

    >>> from fshard.rules.threads import on_threads
    >>> on_threads(lambda x: x * axis_index("axis"), [1, 2])
    [0, 2]
    """
    body = current_body()
    index: Tensor | None = None
    for name, axis in zip(_names(axis_name), _axes(axis_name), strict=True):
        own = body.boundary.index(name) if body else torch.full((), axis.index, dtype=torch.int64)
        index = own if index is None else index * axis.size + own
    return torch.zeros((), dtype=torch.int64) if index is None else index


def _names(axis_name: AxisName) -> tuple[str, ...]:
    names = tuple(axis_name) if isinstance(axis_name, (tuple, list)) else (axis_name,)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise MeshError(
            f"A collective takes an axis name, or a tuple of distinct ones, but got {axis_name!r}."
        )
    return names


def _axes(axis_name: AxisName) -> tuple[Axis, ...]:
    return tuple(map(find_axis, _names(axis_name)))


def _size(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _each(tree: T, of_tensor: Callable[[Tensor], Tensor], of_number: Callable[[Any], Any] | None = None) -> T:
    body = current_body()

    def apply(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return of_tensor(body.localize(leaf) if body else leaf)
        if of_number is None or not isinstance(leaf, (int, float, complex)):
            raise PolicyError(
                f"This collective takes tensors, but x holds {leaf!r}. Wrap it in torch.tensor."
            )
        return of_number(leaf)

    result: T = apply(tree) if isinstance(tree, Tensor) else tree_map(apply, tree)
    return result


def _dim(x: Tensor, dim: int, count: int, what: str) -> int:
    if not -count <= dim < count:
        remedy = f"Use one from 0 to {count - 1}" if count else "Give the value a dimension first"
        raise PolicyError(f"{what} is {dim}, but the value is {spell(tuple(x.shape), x.dtype)}. {remedy}.")
    return dim % count


def _deal(x: Tensor, dim: int, axes: tuple[Axis, ...], tiled: bool, what: str) -> Tensor:
    """Returns `x` with one leading dimension for each axis, which picks a rank's part of `dim`."""
    dim, size = _dim(x, dim, x.ndim, what), _size(axes)
    length = x.shape[dim]
    if length % size if tiled else length != size:
        remedy = f"Pad it to a multiple of {size}" if tiled else "Pass tiled=True to give each a chunk"
        raise PolicyError(
            f"{what} has {length} entries in {spell(tuple(x.shape), x.dtype)}, for {size} ranks. {remedy}."
        )
    parts = (x.unflatten(dim, (size, length // size)) if tiled else x).movedim(dim, 0)
    return parts.reshape((*(axis.size for axis in axes), *parts.shape[1:]))


def _join(stacked: Tensor, dim: int, tiled: bool) -> Tensor:
    moved = stacked.movedim(0, dim)
    return moved.flatten(dim, dim + 1) if tiled else moved


@checks_arguments()
def constrain(x: T, place: object) -> T:
    """Lays `x` and its gradient out as `place` says, inside `shard`. Elsewhere it returns `x`.

    Data axes that `place` doesn't name stay as they are, and other axes don't split the value. `x` may
    be a tree, and `place` a `Place` or a tree prefix of them, with None for what is to be left alone.
    In a step the result is a copy, so after a write in place to it or to `x`, using the other is refused.

    >>> import torch
    >>> constrain(torch.ones(2), Place(tp=Shard(0)))
    tensor([1., 1.])
    """
    places = spread(place, x, "constrain's place")
    if not is_tracing() or current_body() is not None:
        return x
    leaves, structure = flatten(x)
    pinned = (
        _pin(leaf, spec, path) if isinstance(leaf, Tensor) and spec is not None else leaf
        for leaf, spec, path in zip(leaves, places, structure.paths(), strict=True)
    )
    return cast(T, structure.unflatten(pinned))


def _pin(x: Tensor, place: Place, path: Path) -> Tensor:
    if any(isinstance(p, Shard) and not -x.ndim <= p.dim < x.ndim for p in place.axes.values()):
        raise PolicyError(
            f"constrain's value {'.'.join(path)}".rstrip()
            + f" is {spell(tuple(x.shape), x.dtype)}, but it is placed as {place!r}. "
            f"It has {x.ndim} dimension(s): shard one of those, or use Replicate()."
        )
    names = tuple(place.axes)
    pinned = _Constrain(names, split_dims(x, place, names))(x)
    tie(pinned, x, "constrain")
    return pinned


@dataclass(frozen=True)
class _Constrain(LinearMap):
    names: tuple[str, ...]
    dims: Dims

    def run(self, x: Tensor) -> Tensor:
        return ops.constrain(x, self.names, self.dims)

    def transposed(self, cotangent: Tensor) -> Tensor:
        return self(cotangent)

    def batched(self, x: Tensor, dim: int) -> tuple[Tensor, int]:
        return _Constrain(self.names, under_batch(self.dims))(x.movedim(dim, 0)), 0
