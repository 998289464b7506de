"""Keeps an optimizer's sums over rows or columns, and what it broadcasts back, on flat ranges.

Adafactor does both for every matrix. A rank sums its own range, which leaves a small sum pending, and makes
only its own range of a broadcast. So no gradient is ever whole.
"""

from dataclasses import replace

import torch

from fshard.ir import WHOLE, Layout, Pending, Split, State
from fshard.ir.graph import Graph, Op, Phase, Value
from fshard.passes.propagate.choices import Choice, Execution
from fshard.rules import is_elementwise

aten = torch.ops.aten

SUM, EXPAND = aten.sum.dim_IntList, aten.expand.default
_SUMS = (SUM, aten.mean.dim, aten.linalg_vector_norm.default)  # the others decompose into the first


def sums_some_dims(op: Op) -> bool:
    """Returns whether it is an op of the update that sums a tensor to more than one number."""
    if op.origin.phase is not Phase.UPDATE or op.target not in _SUMS or op.results[0].numel <= 1:
        return False
    return op.inputs[0].numel > 0 and op.arguments.get("ord", 2) in (1, 2)


def with_explicit_broadcasts(graph: Graph, shapes: set[tuple[int, ...]]) -> Graph:
    """Returns the graph with an `expand` wherever the update broadcasts a tensor to one of these shapes."""
    ops: list[Op] = []
    for op in graph.ops:
        inputs = list(op.inputs)
        if op.origin.phase is Phase.UPDATE and len(op.outputs) == 1 and is_elementwise(op.target):
            shape = op.results[0].shape
            for index, x in enumerate(inputs):
                if x.shape != shape and x.numel > 1 and shape in shapes:
                    inputs[index] = Value(shape, x.dtype, x.device, _broadcast_strides(x, shape))
                    ops.append(Op(EXPAND, (x, list(shape)), {}, (inputs[index],), op.origin))
        ops.append(op if tuple(inputs) == op.inputs else op.with_inputs(inputs))
    return graph if len(ops) == len(graph.ops) else replace(graph, ops=tuple(ops))


def _broadcast_strides(x: Value, shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in range(-1, -len(x.shape) - 1, -1):
        if x.shape[dim] != 1:
            strides[dim] = x.strides[dim] if x.strides else step
            step *= x.shape[dim]
    return tuple(strides)


def sum_choice(op: Op, layout: Layout) -> Choice:
    """Returns the choice that sums some dimensions of a tensor that lies in a flat `layout`."""
    assert layout.slot is not None
    segment, named = layout.slot.segment, op.arguments
    dims = {dim % len(op.inputs[0].shape) for dim in named["dim"]}

    def result(axis: int, state: State) -> State:
        if isinstance(state, Split) and state.dim not in dims:
            dropped = 0 if named["keepdim"] else sum(dim < state.dim for dim in dims)
            return Split(state.dim - dropped, state.cut)
        shared = axis in segment.over and segment.mesh.sizes[axis] > 1
        return Pending() if shared or isinstance(state, Split) else WHOLE

    states = tuple(result(axis, state) for axis, state in enumerate(layout.states))
    return Choice(Execution.FLAT_DIMS, (layout,), (Layout(states),))


def expand_choice(op: Op, layout: Layout) -> Choice:
    """Returns the choice that makes an `expand`'s result in a flat `layout`."""
    (x,), (out,) = op.inputs, op.results
    added = len(out.shape) - len(x.shape)

    def operand(state: State) -> State:
        if isinstance(state, Split) and state.dim >= added and x.shape[state.dim - added] > 1:
            return Split(state.dim - added, state.cut)
        return WHOLE

    return Choice(Execution.FLAT_DIMS, (Layout(tuple(map(operand, layout.states))),), (layout,))
