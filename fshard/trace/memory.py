"""Which value each fake tensor holds now, as writes go through views of shared storage.

A tensor is known by its storage and geometry, not its identity, so `.data`, `detach` and the
copies that autograd keeps need no special care.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fshard.compat.tensors import storage_id
from fshard.graph import Value
from fshard.trace.builder import Builder
from fshard.trace.origins import refuse
from fshard.trace.strided import Geometry, geometry_of, steps_between
from fshard.trace.views import Step


@dataclass(eq=False, slots=True)
class View:
    cell: "Cell"
    geometry: Geometry
    parent: "View | None"  # None for the tensor that the storage was made for
    steps: list[Step]
    value: Value | None
    version: int  # of the cell, when `value` was right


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
    views: dict[Geometry, View] = field(default_factory=dict)
    version: int = 0
    tie: Tie | None = None
    seen: int = 0  # how many of the tie's writes it reflects

    @property
    def base(self) -> View:
        return next(iter(self.views.values()))


class Memory:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._cells: dict[int, Cell] = {}

    def knows(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self._cells

    def allocate(self, tensor: Tensor, value: Value) -> View:
        cell = self._cells[storage_id(tensor)] = Cell(tensor.untyped_storage(), value.device)
        geometry = geometry_of(tensor)
        view = cell.views[geometry] = View(cell, geometry, None, [], value, 0)
        return view

    def derive(self, tensor: Tensor, parent: View, step: Step, value: Value | None) -> None:
        """Notes that `tensor` is `step` of `parent`."""
        cell = self._cells[storage_id(tensor)] = parent.cell
        geometry = geometry_of(tensor)
        if geometry not in cell.views:
            cell.views[geometry] = View(cell, geometry, parent, [step], value, cell.version)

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
        _check_current(view.cell)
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
