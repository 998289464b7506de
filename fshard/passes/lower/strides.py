"""Restores the strides that some kernels silently assume, and finds the variables that are contiguous."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from fshard.compat.attention import with_dense_rows, with_dim_order
from fshard.compat.ops import aten_op, is_view, packet_of
from fshard.ir.graph import Op, Value
from fshard.kernels import (
    ATTENTION,
    ATTENTION_BACKWARD,
    ATTENTION_BIAS,
    ATTENTION_MARKS,
    LINEAR_CROSS_ENTROPY,
    Fused,
)
from fshard.kernels.experts import COUNT_ROWS, SORT_RECEIVED, SORT_ROWS, SORTED_MM, SORTED_OUTER_MM, TAKE_ROWS
from fshard.kernels.flex import FLEX_OPS
from fshard.kernels.rows import MAP_ROWS
from fshard.passes.lower.program import Emitter, Program, Var
from fshard.rules import is_elementwise

aten = torch.ops.aten

_ANY_STRIDES = {
    aten.mm,
    aten.bmm,
    aten.addmm,
    aten.baddbmm,
    aten.sum,
    aten.mean,
    aten.cat,
    aten.stack,
    aten.amax,
    aten._softmax,
    packet_of(aten_op("_safe_softmax")),
    packet_of(aten_op("_softmax_backward_data")),
    aten.slice_backward,
    *map(packet_of, FLEX_OPS),
    *map(packet_of, (COUNT_ROWS, SORT_ROWS, SORT_RECEIVED, MAP_ROWS, SORTED_MM, SORTED_OUTER_MM, TAKE_ROWS)),
    *map(packet_of, (ATTENTION, ATTENTION_BACKWARD, ATTENTION_BIAS, ATTENTION_MARKS, LINEAR_CROSS_ENTROPY)),
}
_ALWAYS_DENSE = {
    *map(packet_of, (MAP_ROWS, SORTED_MM, SORTED_OUTER_MM, TAKE_ROWS)),
    aten.mm,
    aten.bmm,
    aten.addmm,
    aten.baddbmm,
    aten.embedding,
    aten.full,
    aten._softmax,
    aten._log_softmax,
}
_DENSE_FROM_DENSE = {
    aten.reshape,
    aten.sum,
    aten.mean,
    aten._log_softmax_backward_data,
    aten.nll_loss_backward,
}


def conformed(code: Emitter, op: Op, var: Var, value: Value) -> Var:
    """Returns `var`, with the order of dimensions in memory that `op` was traced with."""
    if is_view(op.target) or is_elementwise(op.target) or packet_of(op.target) in _ANY_STRIDES:
        return var
    strides = value.strides
    if math.prod(var.shape) <= 1 or len(var.shape) != len(value.shape):
        return var
    if strides is None:
        return code.alias(var.shape, Tensor.contiguous, var)
    if strides[-1] == 1:
        return code.alias(var.shape, with_dense_rows, var)
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    return var if 0 in strides else code.alias(var.shape, with_dim_order, var, order)


CONFORMERS = (Tensor.contiguous, with_dense_rows)


def dense_variables(program: Program, known: Iterable[Var] = ()) -> set[Var]:
    """Returns the variables that are contiguous on every call, given some that are."""
    dense = set(known)
    for call in program.calls:
        outs = [var for var in call.outs if var is not None]
        packet, inherits = packet_of(call.fn), False
        if packet in _DENSE_FROM_DENSE or (is_elementwise(call.fn) and "memory_format" not in call.kwargs):
            inherits = all(var in dense or not var.shape for var in call.reads)
            if packet not in _DENSE_FROM_DENSE:  # with no operand of its shape, the order is a guess
                inherits &= any(var.shape == out.shape for var in call.reads for out in outs)
        elif isinstance(call.fn, Fused):
            inherits = all(call.args[i] in dense for i in call.fn.leaders)
            outs = [var for k, var in enumerate(outs) if k not in call.fn.orders]
        if inherits or call.dense or packet in _ALWAYS_DENSE or call.fn is Tensor.contiguous:
            dense.update(outs)
    return dense
