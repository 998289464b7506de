"""View ops as pure functions with inverses, by which a write to a view becomes a new value of its base."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from fshard.capture.origins import refuse
from fshard.compat.fakes import Geometry
from fshard.compat.ops import Target, aten_op, schema_of
from fshard.ir.builder import Builder
from fshard.ir.graph import Value

aten = torch.ops.aten

# Views that only set a lazy bit, and the ops that compute what the bit means.
EXPLICIT = {
    aten_op("_conj.default"): aten_op("_conj_physical.default"),
    aten_op("_neg_view.default"): aten.neg.default,
}

_RESHAPES = {
    "view",
    "_unsafe_view",
    "_reshape_alias",
    "squeeze",
    "unsqueeze",
    "alias",
    "detach",
    "lift_fresh",
}
_OWN_INVERSE = {"t", "transpose", "_conj_physical", "neg"}
_SCATTERS = {
    "slice": aten.slice_scatter.default,
    "select": aten.select_scatter.default,
    "diagonal": aten.diagonal_scatter.default,
}
_OPPOSITES = {"view_as_real": aten.view_as_complex.default, "view_as_complex": aten.view_as_real.default}
_INVERTIBLE = {*_RESHAPES, *_OWN_INVERSE, *_SCATTERS, *_OPPOSITES, "permute", "index"}


@dataclass(slots=True)
class ViewOp:
    target: Target
    args: tuple[Any, ...] = ()  # after the tensor

    @property
    def invertible(self) -> bool:
        return schema_of(self.target).name in _INVERTIBLE

    def apply(self, builder: Builder, base: Value) -> Value:
        return builder.call(self.target, base, *self.args)

    def undo(self, builder: Builder, base: Value, changed: Value) -> Value:
        """Returns `base`, with `changed` in place of this view of it."""
        name = schema_of(self.target).name
        if self.target is aten.view.dtype:
            return builder.call(self.target, changed, base.dtype)
        if name in _RESHAPES:
            return builder.view(changed, base.shape)
        if name in _OWN_INVERSE:
            return builder.call(self.target, changed, *self.args)
        if name in _SCATTERS:
            return builder.call(_SCATTERS[name], base, changed, *self.args)
        if name in _OPPOSITES:
            return builder.call(_OPPOSITES[name], changed)
        if name == "index":
            return builder.call(aten.index_put.default, base, self.args[0], changed)
        order = [dim % len(base.shape) for dim in self.args[0]]
        return builder.call(self.target, changed, [order.index(dim) for dim in range(len(order))])


def view_ops_of(target: Target, args: tuple[Any, ...], outputs: list[Value]) -> list[ViewOp]:
    """Returns, for each output of a view op, the op that makes it from `args[0]`."""
    name = schema_of(target).name
    if name == "unbind":
        dim = args[1] if len(args) > 1 else 0
        return [ViewOp(aten.select.int, (dim, index)) for index in range(len(outputs))]
    if "split" in name:
        dim, start, ops = args[2] if len(args) > 2 else 0, 0, []
        for output in outputs:
            ops.append(ViewOp(aten.slice.Tensor, (dim, start, start + output.shape[dim])))
            start += output.shape[dim]
        return ops
    (output,) = outputs
    only_reshapes = name in _RESHAPES or (name == "expand" and output.numel == args[0].numel)
    if only_reshapes and target is not aten.view.dtype:
        return [ViewOp(aten.view.default, (list(output.shape),))]
    return [ViewOp(target, args[1:])]


def view_ops_between(builder: Builder, base: Geometry, view: Geometry, device: torch.device) -> list[ViewOp]:
    """Returns invertible ops from a tensor that fills its storage to any other view of that storage."""
    order = sorted(range(len(base.shape)), key=lambda dim: -base.strides[dim])
    stored = [base.shape[dim] for dim in order]
    dense = all(
        n == 1 or base.strides[d] == s for d, n, s in zip(order, stored, _strides(stored), strict=True)
    )
    numel, offset = math.prod(stored), view.offset - base.offset
    ops = [ViewOp(aten.permute.default, (order,))]
    if math.prod(view.shape) == 0 and base.dtype == view.dtype:
        return [_reshape([numel]), ViewOp(aten.slice.Tensor, (0, 0, 0)), _reshape(view.shape)]
    last = offset + sum((n - 1) * s for n, s in zip(view.shape, view.strides, strict=True))
    if not dense or base.dtype != view.dtype or offset < 0 or last >= numel:
        raise refuse(
            "This view depends on how a tensor is laid out in memory",
            "Write it with view, permute, slicing or unfold, on a contiguous tensor.",
        )
    for grid in (stored, _grid(numel, view)):
        if grid and (slices := _slices(grid, view, offset)):
            ops += [_reshape(grid), *slices]
            break
    else:
        index = builder.call(aten.full.default, [], offset, dtype=torch.int64, device=device)
        for size, stride in zip(view.shape, view.strides, strict=True):
            run = builder.call(aten.arange.default, size, dtype=torch.int64, device=device)
            index = builder.call(aten.add.Tensor, builder.view(index, [*index.shape, 1]), run, alpha=stride)
        ops += [_reshape([numel]), ViewOp(aten.index.Tensor, ([index],))]
    flipped = (base.conj != view.conj, base.neg != view.neg)
    return ops + [ViewOp(op) for op, differs in zip(EXPLICIT.values(), flipped, strict=True) if differs]


def _reshape(shape: Sequence[int]) -> ViewOp:
    return ViewOp(aten.view.default, (list(shape),))


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _grid(numel: int, view: Geometry) -> list[int] | None:
    """Returns a shape for the storage that has a dimension for each of the view's strides."""
    cuts = sorted(
        {numel, 1, *(s for n, s in zip(view.shape, view.strides, strict=True) if n > 1)}, reverse=True
    )
    if cuts[-1] == 0 or any(outer % inner for outer, inner in pairwise(cuts)):
        return None
    return [outer // inner for outer, inner in pairwise(cuts)]


def _slices(grid: list[int], view: Geometry, offset: int) -> list[ViewOp] | None:
    """Returns the view as a permuted box of `grid`, if it is one."""
    strides = _strides(grid)
    starts = [offset // stride % size for size, stride in zip(grid, strides, strict=True)]
    runs: dict[int, tuple[int, int]] = {}
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size == 1:
            continue
        dim = next((d for d, s in enumerate(strides) if s <= stride and grid[d] > 1), None)
        if dim is None or dim in runs or stride % strides[dim]:
            return None
        runs[dim] = size, stride // strides[dim]
    ops = []
    for dim, start in enumerate(starts):
        size, every = runs.get(dim, (1, 1))
        stop = start + (size - 1) * every + 1
        if stop > grid[dim]:
            return None
        ops.append(ViewOp(aten.slice.Tensor, (dim, start, stop, every)))
    rest = iter(runs)
    order = [next(rest) if dim in runs else dim for dim in range(len(grid))]
    return [*ops, ViewOp(aten.permute.default, (order,)), _reshape(view.shape)]
