"""Functionalization: which value each fake tensor holds, as writes go through views of shared storage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fshard.capture.origins import refuse
from fshard.compat.fakes import Fake, Geometry, geometry_of
from fshard.compat.ops import Target, aten_op, schema_of
from fshard.compat.tensors import storage_id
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
        """`base`, with `changed` in place of this view of it."""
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


def steps_of(target: Target, args: tuple[Any, ...], outputs: list[Value]) -> list[ViewOp]:
    """For each output of a view op, the step that makes it from `args[0]`."""
    name = schema_of(target).name
    if name == "unbind":
        dim = args[1] if len(args) > 1 else 0
        return [ViewOp(aten.select.int, (dim, index)) for index in range(len(outputs))]
    if "split" in name:
        dim, start, steps = args[2] if len(args) > 2 else 0, 0, []
        for output in outputs:
            steps.append(ViewOp(aten.slice.Tensor, (dim, start, start + output.shape[dim])))
            start += output.shape[dim]
        return steps
    (output,) = outputs
    only_reshapes = name in _RESHAPES or (name == "expand" and output.numel == args[0].numel)
    if only_reshapes and target is not aten.view.dtype:
        return [ViewOp(aten.view.default, (list(output.shape),))]
    return [ViewOp(target, args[1:])]


def steps_between(builder: Builder, base: Geometry, view: Geometry, device: torch.device) -> list[ViewOp]:
    """Invertible steps from a tensor that fills its storage to any other view of that storage."""
    order = sorted(range(len(base.shape)), key=lambda dim: -base.strides[dim])
    stored = [base.shape[dim] for dim in order]
    dense = all(
        n == 1 or base.strides[d] == s for d, n, s in zip(order, stored, _strides(stored), strict=True)
    )
    numel, offset = math.prod(stored), view.offset - base.offset
    steps = [ViewOp(aten.permute.default, (order,))]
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
            steps += [_reshape(grid), *slices]
            break
    else:
        index = builder.call(aten.full.default, [], offset, dtype=torch.int64, device=device)
        for size, stride in zip(view.shape, view.strides, strict=True):
            run = builder.call(aten.arange.default, size, dtype=torch.int64, device=device)
            index = builder.call(aten.add.Tensor, builder.view(index, [*index.shape, 1]), run, alpha=stride)
        steps += [_reshape([numel]), ViewOp(aten.index.Tensor, ([index],))]
    flipped = (base.conj != view.conj, base.neg != view.neg)
    return steps + [ViewOp(op) for op, differs in zip(EXPLICIT.values(), flipped, strict=True) if differs]


def _reshape(shape: Sequence[int]) -> ViewOp:
    return ViewOp(aten.view.default, (list(shape),))


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _grid(numel: int, view: Geometry) -> list[int] | None:
    """A shape for the storage that has a dimension for each of the view's strides."""
    cuts = sorted(
        {numel, 1, *(s for n, s in zip(view.shape, view.strides, strict=True) if n > 1)}, reverse=True
    )
    if cuts[-1] == 0 or any(outer % inner for outer, inner in pairwise(cuts)):
        return None
    return [outer // inner for outer, inner in pairwise(cuts)]


def _slices(grid: list[int], view: Geometry, offset: int) -> list[ViewOp] | None:
    """The view as a permuted box of `grid`, if it is one."""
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
    steps = []
    for dim, start in enumerate(starts):
        size, step = runs.get(dim, (1, 1))
        stop = start + (size - 1) * step + 1
        if stop > grid[dim]:
            return None
        steps.append(ViewOp(aten.slice.Tensor, (dim, start, stop, step)))
    rest = iter(runs)
    order = [next(rest) if dim in runs else dim for dim in range(len(grid))]
    return [*steps, ViewOp(aten.permute.default, (order,)), _reshape(view.shape)]


@dataclass(eq=False, slots=True)
class View:
    cell: "Cell"
    geometry: Geometry
    parent: "View | None"  # None for the tensor that the storage was made for
    steps: list[ViewOp]
    value: Value | None
    version: int  # of the cell, when `value` was right

    def derive(self, geometry: Geometry, step: ViewOp, value: Value | None) -> "View":
        """Returns the view with `geometry`. If it is new, notes that it is `step` of this one."""
        cell = self.cell
        view = cell.views.get(geometry)
        if view is None:
            view = cell.views[geometry] = View(cell, geometry, self, [step], value, cell.version)
        return view


@dataclass(eq=False, slots=True)
class Tie:
    """Shared by storages that eager torch would make one. A write to one leaves the others behind."""

    maker: str
    writes: int = 0


@dataclass(eq=False, slots=True)
class Cell:
    """One storage."""

    storage: torch.UntypedStorage  # held so that its id is not reused
    device: torch.device
    views: dict[Geometry, View]
    version: int = 0
    tie: Tie | None = None
    seen: int = 0  # how many of the tie's writes it reflects

    @property
    def base(self) -> View:
        return next(iter(self.views.values()))


class Storages:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._cells: dict[int, Cell] = {}

    def allocate(self, tensor: Fake, geometry: Geometry, value: Value) -> None:
        """Notes that `tensor` has a new storage, which holds `value`."""
        cell = self._cells[storage_id(tensor)] = Cell(tensor.untyped_storage(), value.device, {})
        tensor.memo = cell.views[geometry] = View(cell, geometry, None, [], value, 0)

    def find(self, tensor: Tensor) -> View:
        cell = self._cells.get(storage_id(tensor))
        if cell is None:
            raise refuse("This tensor's memory was not made by a torch op", "Pass the tensor as an argument.")
        geometry = geometry_of(tensor)
        view = cell.views.get(geometry)
        if view is None:
            view = cell.views[geometry] = self._from_base(cell, geometry)
        return view

    def tie(self, copy: Tensor, source: Tensor, maker: str) -> None:
        """Notes that the new tensor `copy` stands for an alias of `source`."""
        new, old = self.find(copy).cell, self.find(source).cell
        old.tie = old.tie or Tie(maker)
        new.tie, new.seen = old.tie, old.seen

    def excuse(self, source: Tensor, copy: Tensor) -> None:
        """Lets `source` be read again, since the writes to `copy` are about to be made to it too."""
        old, new = self.find(source).cell, self.find(copy).cell
        if new.tie is old.tie:
            old.seen = new.seen

    def read(self, view: View) -> Value:
        if view.cell.tie:
            _check_current(view.cell)
        if view.value is not None and view.version == view.cell.version:
            return view.value
        stale = []
        while view.parent is not None and (view.value is None or view.version != view.cell.version):
            stale.append(view)
            view = view.parent
        value = view.value
        assert value is not None
        for view in reversed(stale):
            for step in view.steps:
                value = step.apply(self._builder, value)
            view.value, view.version = value, view.cell.version
        return value

    def write(self, view: View, value: Value) -> None:
        cell, updates = view.cell, []
        _check_current(cell)
        if not self._invertible(view):
            view = self._from_base(cell, view.geometry)
        while view.parent is not None:
            updates.append((view, value))
            bases = [self.read(view.parent)]
            for step in view.steps[:-1]:
                bases.append(step.apply(self._builder, bases[-1]))
            for step, base in zip(reversed(view.steps), reversed(bases), strict=True):
                value = step.undo(self._builder, base, value)
            view = view.parent
        cell.version += 1
        if cell.tie:
            cell.seen = cell.tie.writes = cell.seen + 1
        for changed, new in (*updates, (view, value)):
            changed.value, changed.version = new, cell.version

    def _from_base(self, cell: Cell, geometry: Geometry) -> View:
        steps = steps_between(self._builder, cell.base.geometry, geometry, cell.device)
        return View(cell, geometry, cell.base, steps, None, cell.version)

    @staticmethod
    def _invertible(view: View) -> bool:
        """False below a view that may show an element twice: its other copies would undo the write."""
        while view.parent is not None:
            if not all(step.invertible for step in view.steps):
                return False
            view = view.parent
            if any(step.target is torch.ops.aten.index.Tensor for step in view.steps):
                return False
        return True


def _check_current(cell: Cell) -> None:
    if cell.tie and cell.seen != cell.tie.writes:
        raise refuse(
            f"In a step, {cell.tie.maker} makes a copy where eager torch makes an alias. One of the two "
            "tensors is written in place, and the other is then used, returned or kept",
            "Use an op that returns a new tensor, or assign as in x[i] = value. For a copy, call clone().",
        )
