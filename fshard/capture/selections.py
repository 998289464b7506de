"""Marks the rows that a step selects by its batch, so that they are split over the data axes again.

Each rank finds its own rows of `x[keep]` and leaves zeros for the rest. Unmarked, that sum would be reduced
onto every rank, and all that follows would be computed by each. Rows that are written back, as their
gradient is, are gathered first: each rank's own would leave a pending sum of the size of all of `x`.
"""

from collections.abc import Collection, Sequence

import torch

from fshard.compat.ops import is_view
from fshard.ir.builder import twin
from fshard.ir.graph import Op, Value

aten = torch.ops.aten

_LIBRARY = torch.library.Library("fshard", "FRAGMENT")
_LIBRARY.define("selected(Tensor x, int dim, bool split) -> Tensor")
_LIBRARY.impl("selected", lambda x, dim, split: x.clone(), "CompositeExplicitAutograd")

SELECTED = torch.ops.fshard.selected.default
"""Marks a value whose dimension `dim` runs over a selection. The data axes must `split` that, or must not."""

_LOOKUPS = (aten.index.Tensor, aten.index_select.default)
_WRITES = (aten.index_put.default, aten.index_add.default)


def with_marked_selections(ops: Sequence[Op], fed: Collection[Value]) -> list[Op]:
    """Returns the ops with a marker on the rows that are looked up or written at fed positions."""
    positions, marked = set(fed), []
    for op in ops:
        if is_view(op.target) and op.inputs[0] in positions:
            positions.update(op.results)
        indices = op.inputs[1:] if op.target in _LOOKUPS else op.inputs[1:-1] if op.target in _WRITES else ()
        if positions.isdisjoint(indices) or not (op.inputs[0].shape and any(x.shape for x in indices)):
            marked.append(op)
        elif op.target in _LOOKUPS:
            rows, dim = twin(op.results[0]), _selected_dim(op)
            marked += [op.but(outputs=(rows,)), Op(SELECTED, (rows, dim, True), {}, op.outputs, op.origin)]
        else:
            *others, given = op.inputs
            ndim = len(others[0].shape) - len(indices) + max(len(x.shape) for x in indices)
            rows, dim = twin(given), _selected_dim(op) + len(given.shape) - ndim  # the rows may be broadcast
            marked += [
                Op(SELECTED, (given, dim, False), {}, (rows,), op.origin),
                op.with_inputs([*others, rows]),
            ]
    return marked


def _selected_dim(op: Op) -> int:
    """Returns the dimension of the selection that the op's indices make."""
    if isinstance(op.args[1], int):
        return op.args[1] % len(op.inputs[0].shape)
    dims = [dim for dim, index in enumerate(op.args[1]) if index is not None]
    return dims[0] if dims[-1] - dims[0] < len(dims) else 0
