"""JAX's collectives, for `shard_map` bodies and rule handlers.

Each takes a tensor or a tree of them, then an axis name. A tuple of names acts as one axis, with the
first name outermost.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fshard.axes import Axis, find_axis
from fshard.errors import MeshError, PolicyError
from fshard.layout import spell
from fshard.manual.primitives import Exchange, Gather, Maximum, Permute, Sum, SumScatter
from fshard.manual.region import current_region
from fshard.trees import tree_map

T = TypeVar("T")
AxisName = str | tuple[str, ...]


def psum(x: T, axis_name: AxisName) -> T:
    """The sum of the ranks' values. Booleans are counted, and `psum(1, name)` is the axis's size.

    >>> from fshard.rules.threads import on_threads
    >>> on_threads(lambda x: psum(x, "axis"), [1, 2])
    [3, 3]
    """
    axes = _axes(axis_name)

    def total(x: Tensor) -> Tensor:
        x = x.long() if x.dtype == torch.bool else x
        for axis in axes:
            x = Sum(axis)(x)
        return x

    return _each(x, total, lambda number: number * _size(axes))


def pmean(x: T, axis_name: AxisName) -> T:
    """The mean of the ranks' values.

    >>> from fshard.rules.threads import on_threads
    >>> on_threads(lambda x: pmean(x, "axis"), [1, 2])
    [1.5, 1.5]
    """
    size = _size(_axes(axis_name))
    return _each(x, lambda x: psum(x, axis_name) / size, lambda number: number)


def pmax(x: T, axis_name: AxisName) -> T:
    """The elementwise maximum of the ranks' values. Ranks that tie share the gradient.

    >>> from fshard.rules.threads import on_threads
    >>> on_threads(lambda x: pmax(x, "axis"), [1, 2])
    [2, 2]
    """
    return _each(x, Maximum(_axes(axis_name)), lambda number: number)


def all_gather(x: T, axis_name: AxisName, *, axis: int = 0, tiled: bool = False) -> T:
    """The ranks' values, stacked on a new dimension `axis`, or joined along it if `tiled`.

    >>> from fshard.rules.threads import on_threads
    >>> on_threads(lambda x: all_gather(x, "axis"), [1, 2])
    [[1, 2], [1, 2]]
    """
    axes = _axes(axis_name)

    def gather(x: Tensor) -> Tensor:
        dim, shape = _dim(x, axis, x.ndim + (not tiled), "all_gather's axis"), x.shape
        for mesh_axis in reversed(axes):
            x = Gather(mesh_axis)(x)
        return _join(x.reshape(_size(axes), *shape), dim, tiled)

    return _each(x, gather)


def psum_scatter(x: T, axis_name: AxisName, *, scatter_dimension: int = 0, tiled: bool = False) -> T:
    """This rank's part of the sum: one entry of `scatter_dimension`, or one chunk of it if `tiled`.

    >>> from fshard.rules.threads import on_threads
    >>> on_threads(lambda x: psum_scatter(x, "axis"), [[1, 2], [10, 20]])
    [11, 22]
    """
    axes = _axes(axis_name)

    def scatter(x: Tensor) -> Tensor:
        x = _deal(x, scatter_dimension, axes, tiled, "psum_scatter's scatter_dimension")
        x = x.long() if x.dtype == torch.bool else x
        for axis in axes:
            x = SumScatter(axis)(x)
        return x

    return _each(x, scatter)


def all_to_all(x: T, axis_name: AxisName, split_axis: int, concat_axis: int, *, tiled: bool = False) -> T:
    """Send each rank its entry of `split_axis`, and stack what arrives at `concat_axis`.

    If `tiled`, send chunks and join them, so that the number of dimensions never changes on the way.

    >>> from fshard.rules.threads import on_threads
    >>> on_threads(lambda x: all_to_all(x, "axis", 0, 0), [[1, 2], [3, 4]])
    [[1, 3], [2, 4]]
    """
    axes = _axes(axis_name)

    def exchange(x: Tensor) -> Tensor:
        dim = _dim(x, concat_axis, x.ndim, "all_to_all's concat_axis")
        x = _deal(x, split_axis, axes, tiled, "all_to_all's split_axis")
        for position, axis in enumerate(axes):
            x = Exchange(axis)(x.movedim(position, 0)).movedim(0, position)
        return _join(x.reshape(_size(axes), *x.shape[len(axes) :]), dim, tiled)

    return _each(x, exchange)


def ppermute(x: T, axis_name: AxisName, perm: Iterable[tuple[int, int]]) -> T:
    """Send values along the `(source, destination)` pairs. A rank that is sent nothing gets zeros.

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
        return _each(x, Permute(axes[0], pairs))
    sources = {target: source for source, target in pairs}

    def select(x: Tensor) -> Tensor:
        offered = torch.cat([all_gather(x, axis_name), torch.zeros_like(x)[None]])
        table = torch.tensor([sources.get(rank, size) for rank in range(size)], device=x.device)
        source = table.index_select(0, axis_index(axis_name).to(x.device)[None])
        return offered.index_select(0, source)[0]

    return _each(x, select)


def axis_index(axis_name: AxisName) -> Tensor:
    """This rank's position on the axis, as a 0-d int64 tensor.

    >>> from fshard.rules.threads import on_threads
    >>> on_threads(lambda x: x * axis_index("axis"), [1, 2])
    [0, 2]
    """
    region = current_region()
    index: Tensor | None = None
    for name, axis in zip(_names(axis_name), _axes(axis_name), strict=True):
        own = region.boundary.index(name) if region else torch.full((), axis.index, dtype=torch.int64)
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
    region = current_region()

    def apply(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return of_tensor(region.localize(leaf) if region else leaf)
        if of_number is None or not isinstance(leaf, (int, float, complex)):
            raise PolicyError(f"This collective takes tensors, but got {leaf!r}. Wrap it in torch.tensor.")
        return of_number(leaf)

    result: T = apply(tree) if isinstance(tree, Tensor) else tree_map(apply, tree)
    return result


def _dim(x: Tensor, dim: int, count: int, what: str) -> int:
    if not -count <= dim < count:
        remedy = f"Use one from 0 to {count - 1}" if count else "Give the value a dimension first"
        raise PolicyError(f"{what} is {dim}, but the value is {spell(tuple(x.shape), x.dtype)}. {remedy}.")
    return dim % count


def _deal(x: Tensor, dim: int, axes: tuple[Axis, ...], tiled: bool, what: str) -> Tensor:
    """`x` with one leading dimension for each axis, which picks a rank's part of `dim`."""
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
