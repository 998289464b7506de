"""The ops that stand for manual control in a traced graph, as `torch.ops.fshard.*`.

The collectives mean what the `Axis` methods of the same names do. `enter`, `leave` and `constrain`
are markers that propagation turns into moves, so they have shapes but no kernels. In them `dims`
holds, for each axis in `names`, the dimension that it splits, or -1.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from fshard.errors import TraceError
from fshard.ir.groups import find_axis
from fshard.ir.place import global_shape, pieces

_LIBRARY = torch.library.Library("fshard", "FRAGMENT")


def _define(schema: str, kernel: Callable[..., Tensor], fake: Callable[..., Tensor]) -> None:
    name = _LIBRARY.define(f"{schema} -> Tensor")
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fshard::{name}", fake, lib=_LIBRARY)


def _alike(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _marker(*_: object) -> NoReturn:
    raise TraceError("A graph that holds shard_map or constrain can only be run by fshard.shard.")


def _entered(x: Tensor, names: Sequence[str], dims: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return x.new_empty([length // pieces(dim, dims, sizes) for dim, length in enumerate(x.shape)])


def _left(x: Tensor, names: Sequence[str], dims: Sequence[int], sizes: Sequence[int], summed: bool) -> Tensor:
    return x.new_empty(global_shape(x, dims, sizes))


_define(
    "all_reduce(Tensor x, str axis, int size, str kind)",
    lambda x, axis, size, kind: find_axis(axis).all_reduce(x, kind),
    _alike,
)
_define(
    "all_gather(Tensor x, str axis, int size)",
    lambda x, axis, size: find_axis(axis).all_gather(x),
    lambda x, axis, size: x.new_empty((size, *x.shape)),
)
_define(
    "reduce_scatter(Tensor x, str axis, int size)",
    lambda x, axis, size: find_axis(axis).reduce_scatter(x),
    lambda x, axis, size: x.new_empty(x.shape[1:]),
)
_define(
    "all_to_all(Tensor x, str axis, int size)",
    lambda x, axis, size: find_axis(axis).all_to_all(x),
    _alike,
)
_define(
    "permute(Tensor x, str axis, int size, int[] sources, int[] destinations)",
    lambda x, axis, size, sources, targets: find_axis(axis).permute(
        x, list(zip(sources, targets, strict=True))
    ),
    _alike,
)
_define(
    "axis_index(str axis, int size, Device device)",
    lambda axis, size, device: torch.full((), find_axis(axis).index, dtype=torch.int64, device=device),
    lambda axis, size, device: torch.empty((), dtype=torch.int64, device=device),
)
_define("enter(Tensor x, str[] names, int[] dims, int[] sizes)", _marker, _entered)
_define("leave(Tensor x, str[] names, int[] dims, int[] sizes, bool summed)", _marker, _left)
_define("constrain(Tensor x, str[] names, int[] dims)", _marker, _alike)

all_reduce: Callable[..., Tensor] = torch.ops.fshard.all_reduce.default
all_gather: Callable[..., Tensor] = torch.ops.fshard.all_gather.default
reduce_scatter: Callable[..., Tensor] = torch.ops.fshard.reduce_scatter.default
all_to_all: Callable[..., Tensor] = torch.ops.fshard.all_to_all.default
permute: Callable[..., Tensor] = torch.ops.fshard.permute.default
axis_index: Callable[..., Tensor] = torch.ops.fshard.axis_index.default
enter: Callable[..., Tensor] = torch.ops.fshard.enter.default
leave: Callable[..., Tensor] = torch.ops.fshard.leave.default
constrain: Callable[..., Tensor] = torch.ops.fshard.constrain.default
