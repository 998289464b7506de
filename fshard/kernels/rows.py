"""Runs ops that treat each row alone on any number of rows, as an expert receives them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fshard.compat.bindings import binding, define_op
from fshard.compat.ops import is_view, op_name
from fshard.ir.graph import Graph, Op, Value, leaves_of, map_call
from fshard.kernels.formulas import can_fuse
from fshard.kernels.fused import SMALLEST, FusedRows, fits_one_kernel

aten = torch.ops.aten

_SIZE_POSITIONS: dict[object, int] = {
    aten.full.default: 0,
    aten.expand.default: 1,
    aten.slice_backward.default: 1,
}
"""The ops that are told their result's shape, and which argument that is."""

ROWS = 2
"""How many rows a `RowFunction`'s graph is written for."""


class RowFunction:
    """A graph with one output. Those of its values that have `ROWS` rows get as many as each call has."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __reduce__(self) -> tuple[object, ...]:
        return RowFunction, (self.graph,)  # leaves out the kernels

    def __repr__(self) -> str:
        return f"<{', '.join(op_name(op.target).split('.')[1] for op in self.graph.ops)}>"

    @cached_property
    def _key(self) -> Hashable:
        values = (*self.graph.inputs, *(value for op in self.graph.ops for value in op.results))
        number = {value: k for k, value in enumerate(values)}.get
        return tuple((op.signature, *map(number, op.inputs)) for op in self.graph.ops), number(
            self.graph.outputs[0]
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowFunction) and self._key == other._key

    @cached_property
    def _fused(self) -> list[Op]:
        """The ops, with one kernel for each stretch that can have one."""
        stages: defaultdict[int, list[Op]] = defaultdict(list)  # the odd ones are fused
        stage_of: dict[Value, int] = {}
        for op in self.graph.ops:
            stage = max((stage_of.get(value, 0) for value in op.inputs), default=0)
            stage += stage % 2 != can_fuse(op)
            stages[stage].append(op)
            stage_of.update(dict.fromkeys(op.results, stage))
        return [
            op for stage, ops in sorted(stages.items()) for op in (self._kernel(ops) if stage % 2 else ops)
        ]

    def _kernel(self, ops: Sequence[Op]) -> Sequence[Op]:
        """Returns one op in place of these, if a kernel can compute them and saves a pass over memory."""
        made = {value for op in ops for value in op.results}
        later = [
            *(value for op in self.graph.ops if op not in ops for value in op.inputs),
            *self.graph.outputs,
        ]
        inputs = tuple(dict.fromkeys(value for op in ops for value in op.inputs if value not in made))
        outputs = tuple(value for value in dict.fromkeys(later) if value in made)
        work = sum(bool(op.inputs) and not is_view(op.target) for op in ops)
        if work < 2 or not any(value.shape[:-1] == (ROWS,) for value in inputs) or not fits_one_kernel(ops):
            return ops
        return [Op(FusedRows(Graph(inputs, tuple(ops), outputs)), inputs, {}, outputs)]

    def __call__(self, rows: int, inputs: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.graph.inputs, inputs, strict=True)
        as_written = all(x.shape[1:] == value.shape[1:] for value, x in pairs)  # unless columns are split
        large = rows > 1 and any(x.numel() >= SMALLEST for x in inputs)
        ops = self._fused if as_written and large else self.graph.ops
        result = _run(self.graph, ops, rows, inputs)[0].contiguous()
        shared = any(result.untyped_storage() is x.untyped_storage() for x in inputs)
        return result.clone() if shared else result


def _run(graph: Graph, ops: Sequence[Op], rows: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns the graph's outputs, as these ops make them. Each tensor goes after its last use."""
    held = dict(zip(graph.inputs, inputs, strict=True))
    last = {value: op for op in ops for value in op.inputs if value not in graph.outputs}
    for op in ops:
        args, kwargs = map_call(op.args, op.kwargs, Value, held.__getitem__)
        if isinstance(kernel := op.target, FusedRows):
            results = kernel(rows, args) or _run(kernel.graph, kernel.graph.ops, rows, args)
        else:
            results = leaves_of(binding(op.target, args)(*with_size(op, args, rows), **kwargs))
        held.update(zip(op.results, results, strict=True))
        for value in op.inputs:
            if last.get(value) is op:
                held.pop(value, None)
    return [held[value] for value in graph.outputs]


def with_size(op: Op, args: tuple[Any, ...], rows: int) -> tuple[Any, ...]:
    """Returns the op's arguments for this many rows."""
    if (position := _SIZE_POSITIONS.get(op.target)) is None:
        return args
    return (*args[:position], [rows, *args[position][1:]], *args[position + 1 :])


def resized(value: Value, rows: int) -> Value:
    """Returns a new, contiguous value with this many rows."""
    return replace(value, shape=(rows, *value.shape[1:]), strides=None)


MAP_ROWS = define_op(
    "map_rows(Tensor order, Tensor[] inputs, Any function) -> Tensor",
    lambda order, inputs, function: function(len(order), inputs),
)
"""Calls a `RowFunction` on as many rows as `order` has."""
