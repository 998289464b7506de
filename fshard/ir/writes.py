"""The scatters, which stand in a graph for writes into part of a tensor, and the inputs that get them."""

from collections.abc import Mapping
from typing import Any

import torch

from fshard.compat.ops import aten_op, packet_of
from fshard.ir.graph import Graph

aten = torch.ops.aten

REPLACED_VIEWS: Mapping[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
"""The scatters that replace a view, each with that view. They take its arguments after their source."""

_BY_INDEX = (
    *("index_put.default", "index_copy.default", "index_add.default", "index_reduce.default"),
    *("index_fill.int_Scalar", "index_fill.int_Tensor", "scatter_add.default", "scatter_reduce.two"),
    *("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce"),
)
IN_PLACE: Mapping[Any, Any] = {aten_op(name): aten_op(name.replace(".", "_.")) for name in _BY_INDEX}
"""The other scatters, each with its form that works in place."""

SCATTERS = frozenset({*REPLACED_VIEWS, *IN_PLACE})

ONE_TO_ONE = frozenset(
    {
        *(aten.view, aten.reshape, aten.squeeze, aten.unsqueeze),
        *(aten.t, aten.transpose, aten.permute, aten.slice, aten.select, aten.diagonal),
    }
)
"""The views that repeat no element, so that they can be written to."""


def scattered_inputs(graph: Graph) -> set[int]:
    """Returns the positions of the inputs that the graph scatters into, directly or through views."""
    sources, found = {value: i for i, value in enumerate(graph.inputs)}, set()
    for op in graph.ops:
        if not op.inputs or (i := sources.get(op.inputs[0])) is None:
            continue
        if op.target in SCATTERS:
            found.add(i)
        elif packet_of(op.target) in ONE_TO_ONE:
            sources[op.results[0]] = i
    return found
