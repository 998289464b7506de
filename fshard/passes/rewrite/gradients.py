"""Cheaper forms of the formulas that autograd writes out op by op."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from fshard.compat.ops import aten_op
from fshard.ir.builder import Builder, live_ops
from fshard.ir.graph import Graph, Op, Value, map_call
from fshard.ir.patterns import Bindings, matches

aten = torch.ops.aten

_SIGMOID = ("sigmoid", "x")
_SILU_BACKWARD = ("mul", ("mul", "g", _SIGMOID), ("add", ("mul", "x", ("sub", 1, _SIGMOID)), 1))

_TANH = ("tanh", ("log1p", ("exp", "x")))
_MISH_BACKWARD = (
    "mul",
    "g",
    ("add", _TANH, ("mul", ("mul", "x", _SIGMOID), ("sub", 1, ("mul", _TANH, _TANH)))),
)

# The two paths from x * r, where r = rsqrt(mean(x ** 2) + eps), back to x.
_RMS_DIRECT = ("mul", "g", "r")
_RMS_SLOPE = ("mul", ("mul", ("sum", ("mul", "g", "x"), "dims", 1), -0.5), ("pow", "r", 3))
_RMS_THROUGH_SCALE = ("mul", ("div", ("expand", _RMS_SLOPE, "shape"), "count"), ("mul", "x", 2))


def simplify_gradients(graph: Graph) -> Graph:
    """Returns the same computation in fewer ops."""
    ops, outputs = graph.ops, graph.outputs
    uses = Counter([*outputs, *(value for op in ops for value in op.inputs)])
    builder = Builder()
    renamed: dict[Value, Value] = {}
    for op in ops:
        builder.origin = op.origin
        args, kwargs = map_call(op.args, op.kwargs, Value, lambda value: renamed.get(value, value))
        call = Op(op.target, args, kwargs, op.outputs)
        private = bool(op.inputs) and uses[op.inputs[0]] == 1
        fused = _by_formula(builder, call) or (_into_producer(builder, call, uses) if private else None)
        if fused:
            uses[fused] += uses[op.results[0]]
        results = (fused,) if fused else builder.add(op.target, args, kwargs, op.outputs)
        renamed.update((old, new) for old, new in zip(op.outputs, results, strict=True) if old and new)
    outputs = tuple(renamed.get(value, value) for value in outputs)
    return Graph(graph.inputs, tuple(live_ops(builder.ops, outputs)), outputs)


def _into_producer(builder: Builder, op: Op, uses: Counter[Value]) -> Value | None:
    """Has a product or a sum make its result in the form that its only reader wants."""
    source = builder.producers.get(op.inputs[0])
    if source is None:
        return None
    if op.target is aten.t.default and source.target is aten.mm.default:
        return _transposed_product(builder, source)
    if op.target is aten.t.default and source.target is aten_op(
        "_to_copy.default"
    ):  # a gradient under autocast
        product = builder.producers.get(source.inputs[0])
        if product and product.target is aten.mm.default and uses[source.inputs[0]] == 1:
            return builder.call(source.target, _transposed_product(builder, product), **source.kwargs)
    if (
        op.target is aten.view.default
        and source.target is aten.sum.dim_IntList
        and source.args[2:] == (True,)
    ):
        x, dims = source.args[:2]
        kept = tuple(n for dim, n in enumerate(x.shape) if not {dim, dim - len(x.shape)} & set(dims or ()))
        if dims and kept == op.results[0].shape:
            return builder.call(source.target, x, dims, **source.kwargs)
    return None


def _transposed_product(builder: Builder, product: Op) -> Value:
    a, b = (builder.call(aten.t.default, factor) for factor in product.inputs)
    return builder.call(aten.mm.default, b, a)


def _by_formula(builder: Builder, op: Op) -> Value | None:
    for pattern, build in _FORMULAS.get(op.target, ()):
        out = op.results[0]
        for found in matches(pattern, op, builder.producers):
            alike = all(isinstance(found[k], Value) and found[k].shape == out.shape for k in ("g", "x"))
            same_dtype = all(item.dtype == out.dtype for item in found.values() if isinstance(item, Value))
            if alike and same_dtype and out.dtype.is_floating_point and (fused := build(builder, found)):
                return fused
    return None


def _rms_backward(builder: Builder, found: Bindings) -> Value | None:
    """r * (g - y * mean(g * y)) with y = x * r, which the forward pass has already computed."""
    g, x, r, dims, count = (found[name] for name in ("g", "x", "r", "dims", "count"))
    summed = {dim % len(x.shape) for dim in dims or ()}
    if isinstance(count, Value) or not dims or not count:
        return None
    if r.shape != tuple(1 if dim in summed else n for dim, n in enumerate(x.shape)):
        return None
    if "rest" in found and not isinstance(found["rest"], Value):
        return None
    y = builder.call(aten.mul.Tensor, x, r)
    along = builder.call(aten.sum.dim_IntList, builder.call(aten.mul.Tensor, g, y), dims, True)
    across = builder.call(aten.addcmul.default, g, y, along, value=-1 / count)
    if "rest" in found:
        return builder.call(aten.addcmul.default, found["rest"], across, r)
    return builder.call(aten.mul.Tensor, across, r)


_FORMULAS: dict[Any, list[tuple[tuple[Any, ...], Callable[[Builder, Bindings], Value | None]]]] = {
    aten.mul.Tensor: [
        (_SILU_BACKWARD, lambda b, found: b.call(aten.silu_backward.default, found["g"], found["x"])),
        (_MISH_BACKWARD, lambda b, found: b.call(aten.mish_backward.default, found["g"], found["x"])),
    ],
    aten.add.Tensor: [
        (("add", _RMS_THROUGH_SCALE, _RMS_DIRECT), _rms_backward),
        (("add", _RMS_THROUGH_SCALE, ("add", "rest", _RMS_DIRECT)), _rms_backward),
    ],
}
