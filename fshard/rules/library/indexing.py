"""Rules for reading and writing by index: advanced indexing, gathers and scatters.

A dimension that is indexed may be split, with no communication. A rank reads the entries that it holds and
leaves zeros for the rest, so the result is a pending sum. It writes the entries that it holds, and sends the
rest to a spare slot that it then drops.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Shard

from fshard.ir import Shape
from fshard.rules.base import Entry, Handler, OpInfo, Spec, named, named_local, run_changed
from fshard.rules.build import (
    MAX,
    REPLICATED,
    SUM,
    Family,
    Strategies,
    aligned,
    aten_set,
    broadcast,
    linear,
    moves,
    strategy,
    uniform,
    wrap,
)

_NEGATIVE_INDICES = aten_set("index_fill.int_Scalar index_fill.int_Tensor")


def positions(index: Tensor, spec: Spec, dim: int, *, wraps: bool = False) -> Tensor:
    """Returns where each global index is in this rank's piece of `spec`, or the piece's size if elsewhere.

    An index that is out of range raises on every rank, as a negative one does unless it `wraps`.
    """
    start, held = spec.offset(dim), spec.local_shape[dim]
    slots = torch.arange(-start, spec.shape[dim] - start, device=index.device)
    slots = slots.masked_fill((slots < 0) | (slots > held), held)
    flat = index.reshape(-1).long()
    return (slots[flat] if wraps else slots.index_select(0, flat)).view(index.shape)


def readable(x: Tensor, dim: int, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the piece and the positions, both safe to read with, and where what is read must be zeroed."""
    elsewhere = slots == x.shape[dim]
    return x if x.shape[dim] else _with_spare(x, dim), slots.masked_fill(elsewhere, 0), elsewhere


def _with_spare(x: Tensor, dim: int) -> Tensor:
    return torch.cat([x, x.new_zeros((*x.shape[:dim], 1, *x.shape[dim + 1 :]))], dim)


def _without_spare(x: Tensor, dim: int) -> Tensor:
    return x.narrow(dim, 0, x.shape[dim] - 1)


def one_of(spec: Spec) -> Partial:
    """Returns the reduction that picks the one rank's value from the others' zeros."""
    return MAX if spec.dtype == torch.bool else SUM


@dataclass(frozen=True)
class _Selection:
    """How the dimensions of `x[indices]` come from those of `x` and of the indices."""

    indices: dict[int, Spec]  # by the dimension of x that each one indexes
    common: Shape  # the shape that they are broadcast to
    first: int  # where that shape starts in the result
    kept: dict[int, int]  # for each other dimension of x, its place in the result
    shape: Shape

    def entries(self, dim: int) -> list[Entry]:
        return [aligned(spec, self.common, dim) for spec in self.indices.values()]


def _selection(info: OpInfo) -> _Selection | None:
    """Returns how the op's indices select, or None if one is a mask."""
    args = named(info)
    shape = args["self"].shape
    indices = {dim: spec for dim, spec in enumerate(args["indices"]) if spec is not None}
    if not indices or any(spec.dtype in (torch.bool, torch.uint8) for spec in indices.values()):
        return None
    common = broadcast(spec.shape for spec in indices.values())
    first = min(indices) if max(indices) - min(indices) < len(indices) else 0
    others = [dim for dim in range(len(shape)) if dim not in indices]
    kept = {dim: k + len(common) * (k >= first) for k, dim in enumerate(others)}
    sizes = [shape[dim] for dim in others]
    return _Selection(indices, common, first, kept, (*sizes[:first], *common, *sizes[first:]))


def _index(info: OpInfo) -> Strategies:
    if (selection := _selection(info)) is None:
        return
    for dim, new in selection.kept.items():
        yield strategy(info, Shard(new), self=Shard(dim))
    for dim in range(len(selection.common)):
        yield strategy(info, Shard(selection.first + dim), indices=selection.entries(dim))
    for dim in selection.indices:
        yield strategy(info, one_of(info.inputs[0]), _reader(dim), self=Shard(dim))
    yield from moves(info, "self")


@cache
def _reader(dim: int) -> Handler:
    def read_own(info: OpInfo, axis: str) -> Tensor:
        args, selection = named_local(info), _selection(info)
        assert selection is not None
        indices = list(args["indices"])
        slots = positions(indices[dim], named(info)["self"], dim, wraps=True)
        x, indices[dim], elsewhere = readable(args["self"], dim, slots)
        found: Tensor = run_changed(info, self=x, indices=indices)
        trailing = found.ndim - selection.first - len(selection.common)
        return found.masked_fill(elsewhere.reshape((*elsewhere.shape, *(1,) * trailing)), 0)

    return read_own


def _index_put(info: OpInfo) -> Strategies:
    args = named(info)
    values = args["values"]
    if (selection := _selection(info)) is None:
        yield from _fill_by_mask(info)
        return
    for dim, new in selection.kept.items():
        yield strategy(info, Shard(dim), self=Shard(dim), values=aligned(values, selection.shape, new))
    if args["accumulate"] and values.dtype != torch.bool:
        for dim in range(len(selection.common)):
            entry = aligned(values, selection.shape, selection.first + dim)
            yield strategy(info, SUM, self=SUM, indices=selection.entries(dim), values=entry)
        yield from linear(info, "self", "values")
    for dim in selection.indices:
        yield strategy(info, Shard(dim), _writer(dim), self=Shard(dim))


def _fill_by_mask(info: OpInfo) -> Strategies:
    """Yields the strategies of `x[mask] = value`, for one value."""
    args = named(info)
    if len(args["indices"]) == 1 and math.prod(args["values"].shape) == 1:
        for dim in range(args["self"].ndim):
            mask = Shard(dim) if dim < args["indices"][0].ndim else REPLICATED
            yield strategy(info, Shard(dim), self=Shard(dim), indices=mask)


@cache
def _writer(dim: int) -> Handler:
    def write_own(info: OpInfo, axis: str) -> Tensor:
        args = named_local(info)
        indices = list(args["indices"])
        indices[dim] = positions(indices[dim], named(info)["self"], dim, wraps=True)
        return _without_spare(run_changed(info, self=_with_spare(args["self"], dim), indices=indices), dim)

    return write_own


INDEXING = Family(
    rules={"index.Tensor _unsafe_index.Tensor": _index, "index_put _unsafe_index_put": _index_put}
)


def _dim(info: OpInfo) -> int:
    return wrap(named(info)["dim"], info.inputs[0].ndim)[0]


def _same_rank(info: OpInfo) -> bool:
    return all(spec.ndim == info.inputs[0].ndim > 0 for spec in info.inputs)


def _matching_dims(info: OpInfo) -> Strategies:
    """Splits the dimensions on which the index is no smaller than the tensors, so that pieces line up."""
    for dim, size in enumerate(info.inputs[0].shape):
        if dim != _dim(info) and all(spec.shape[dim] == size for spec in info.inputs):
            yield uniform(info, Shard(dim))


def _gather(info: OpInfo) -> Strategies:
    if _same_rank(info):
        yield from _matching_dims(info)
        yield strategy(info, Shard(_dim(info)), index=Shard(_dim(info)))
        yield strategy(info, one_of(info.inputs[0]), _read_own, self=Shard(_dim(info)))
    yield from moves(info, "self")


def _scatter(info: OpInfo) -> Strategies:
    if _same_rank(info):
        yield from _matching_dims(info)
        yield strategy(info, Shard(_dim(info)), _write_own, self=Shard(_dim(info)))


def _scatter_add(info: OpInfo) -> Strategies:
    yield from _scatter(info)
    args, dim = named(info), _dim(info)
    if _same_rank(info) and args["index"].shape[dim] == args["src"].shape[dim] and _summable(info):
        yield strategy(info, SUM, self=SUM, index=Shard(dim), src=Shard(dim))
    yield from linear(info, "self", "src")


def _summable(info: OpInfo) -> bool:
    return info.inputs[0].dtype != torch.bool


def _whole_slices(info: OpInfo) -> Strategies:
    """Splits any dimension but the one from which a 1-D index picks slices."""
    for dim in range(info.inputs[0].ndim):
        if dim != _dim(info):
            yield strategy(info, Shard(dim), self=Shard(dim), source=Shard(dim))


def _index_select(info: OpInfo) -> Strategies:
    yield from _whole_slices(info)
    if all(spec.ndim for spec in info.inputs):
        yield strategy(info, Shard(_dim(info)), index=Shard(0))
        yield strategy(info, one_of(info.inputs[0]), _read_own, self=Shard(_dim(info)))
    yield from moves(info, "self")


def _index_write(info: OpInfo) -> Strategies:
    yield from _whole_slices(info)
    if info.inputs[0].ndim:
        yield strategy(info, Shard(_dim(info)), _write_own, self=Shard(_dim(info)))


def _index_add(info: OpInfo) -> Strategies:
    yield from _index_write(info)
    if all(spec.ndim for spec in info.inputs) and _summable(info):
        yield strategy(info, SUM, self=SUM, index=Shard(0), source=Shard(_dim(info)))
    yield from linear(info, "self", "source")


def _read_own(info: OpInfo, axis: str) -> Tensor:
    args, dim = named_local(info), _dim(info)
    x, index, elsewhere = readable(args["self"], dim, positions(args["index"], info.inputs[0], dim))
    if index.ndim < x.ndim:
        elsewhere = elsewhere.reshape((len(index), *(1,) * (x.ndim - dim - 1)))
    found: Tensor = run_changed(info, self=x, index=index)
    return found.masked_fill(elsewhere, 0)


def _write_own(info: OpInfo, axis: str) -> Tensor:
    args, dim = named_local(info), _dim(info)
    index = positions(args["index"], info.inputs[0], dim, wraps=info.op in _NEGATIVE_INDICES)
    return _without_spare(run_changed(info, self=_with_spare(args["self"], dim), index=index), dim)


SCATTERS = Family(
    rules={
        "gather": _gather,
        "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two": _scatter,
        "scatter_add": _scatter_add,
        "index_select": _index_select,
        "index_add": _index_add,
        "index_copy index_reduce index_fill.int_Scalar index_fill.int_Tensor": _index_write,
    }
)
