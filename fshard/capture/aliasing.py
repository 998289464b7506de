"""Functionalization: which value each fake tensor holds, as writes go through views of shared storage.

A tensor is known by its storage and geometry, not its identity, so `.data`, `detach` and the copies that
autograd keeps need no special care. The views of a storage form a tree. A write goes up the tree by undoing
each view op, and a view that has fallen behind is read by applying its ops again.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fshard.capture.origins import refuse
from fshard.capture.views import ViewOp, view_ops_between
from fshard.compat.fakes import Fake, Geometry, geometry_of, storage_of
from fshard.compat.tensors import storage_id
from fshard.ir.builder import Builder
from fshard.ir.graph import Value


@dataclass(eq=False, slots=True)
class View:
    """One reading of a storage: `ops` of its parent."""

    cell: "Cell"
    geometry: Geometry
    parent: "View | None"  # None for the tensor that the storage was made for
    ops: list[ViewOp]
    value: Value | None
    version: int  # of the cell, when `value` was right

    def derive(self, geometry: Geometry, op: ViewOp, value: Value | None) -> "View":
        """Returns the view with `geometry`. If it is new, notes that it is `op` of this one."""
        cell = self.cell
        view = cell.views.get(geometry)
        if view is None:
            view = cell.views[geometry] = View(cell, geometry, self, [op], value, cell.version)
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
    source: View | None = None  # the view that it mirrors
    mirrors: tuple["Cell", ...] = ()  # of its own views

    @property
    def base(self) -> View:
        return next(iter(self.views.values()))


class Storages:
    """The storages of a trace's fakes."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._cells: dict[int, Cell] = {}

    def allocate(self, tensor: Fake, geometry: Geometry, value: Value) -> None:
        """Notes that `tensor` has a new storage, which holds `value`."""
        cell = self._cells[storage_id(tensor)] = Cell(storage_of(tensor), value.device, {})
        tensor.fake_memo = cell.views[geometry] = View(cell, geometry, None, [], value, 0)

    def find(self, tensor: Tensor) -> View:
        """Returns the view that the tensor is."""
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

    def mirror(self, copy: Tensor, source: Tensor) -> None:
        """Has the new tensor `copy` hold what `source` does after any write to either."""
        cell, view = self.find(copy).cell, self.find(source)
        cell.source, view.cell.mirrors = view, (*view.cell.mirrors, cell)

    def versions(self) -> dict[Cell, int]:
        """Returns how often each storage has been written to."""
        return {cell: cell.version for cell in self._cells.values()}

    def excuse(self, source: Tensor, copy: Tensor) -> None:
        """Lets `source` be read again, since the writes to `copy` are about to be made to it too."""
        old, new = self.find(source).cell, self.find(copy).cell
        if new.tie is old.tie:
            old.seen = new.seen

    def read(self, view: View) -> Value:
        """Returns the view's value, after bringing it up to date with the writes to its storage."""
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
            for op in view.ops:
                value = op.apply(self._builder, value)
            view.value, view.version = value, view.cell.version
        return value

    def write(self, view: View, value: Value) -> None:
        """Gives the view a new value, and updates its ancestors and the mirrors to match."""
        self._store(view, value)
        cell = view.cell
        while cell.source:
            self._store(cell.source, self.read(cell.base))
            cell = cell.source.cell
        stale = list(cell.mirrors)
        for mirror in stale:
            assert mirror.source is not None
            self._store(mirror.base, self.read(mirror.source))
            stale += mirror.mirrors

    def _store(self, view: View, value: Value) -> None:
        cell, updates = view.cell, []
        _check_current(cell)
        if not self._invertible(view):
            view = self._from_base(cell, view.geometry)
        while view.parent is not None:
            updates.append((view, value))
            bases = [self.read(view.parent)]
            for op in view.ops[:-1]:
                bases.append(op.apply(self._builder, bases[-1]))
            for op, base in zip(reversed(view.ops), reversed(bases), strict=True):
                value = op.undo(self._builder, base, value)
            view = view.parent
        cell.version += 1
        if cell.tie:
            cell.seen = cell.tie.writes = cell.seen + 1
        for changed, new in (*updates, (view, value)):
            changed.value, changed.version = new, cell.version

    def _from_base(self, cell: Cell, geometry: Geometry) -> View:
        ops = view_ops_between(self._builder, cell.base.geometry, geometry, cell.device)
        return View(cell, geometry, cell.base, ops, None, cell.version)

    @staticmethod
    def _invertible(view: View) -> bool:
        """Returns False below a view that may repeat an element: its other copies would undo the write."""
        while view.parent is not None:
            if not all(op.invertible for op in view.ops):
                return False
            view = view.parent
            if any(op.target is torch.ops.aten.index.Tensor for op in view.ops):
                return False
        return True


def _check_current(cell: Cell) -> None:
    if cell.tie and cell.seen != cell.tie.writes:
        raise refuse(
            f"In a step, {cell.tie.maker} makes a copy where eager torch makes an alias. One of the two "
            "tensors is written in place, and the other is then used, returned or kept",
            "Use an op that returns a new tensor, or assign as in x[i] = value. For a copy, call clone().",
        )
