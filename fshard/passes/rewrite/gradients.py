"""Replaces the formulas that autograd writes out op by op with cheaper ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fshard.compat.ops import Target, aten_op
from fshard.ir.editor import Editor
from fshard.ir.graph import Graph, Op, Value
from fshard.ir.patterns import Bindings, Named, Pattern, match, matches

aten = torch.ops.aten

# A match tries the operands in order, so the rarest comes first.
_SIGMOID = ("sigmoid", "x")
_SILU_BACKWARD = ("mul", ("add", ("mul", "x", ("sub", 1, _SIGMOID)), 1), ("mul", "g", _SIGMOID))

_TANH = ("tanh", ("log1p", ("exp", "x")))
_MISH_SLOPE = ("add", _TANH, ("mul", ("mul", "x", _SIGMOID), ("sub", 1, ("mul", _TANH, _TANH))))
_MISH_BACKWARD = ("mul", _MISH_SLOPE, "g")

# The two paths from x * r, where r = rsqrt(mean(x ** 2) + eps), back to x.
_RMS_DIRECT = ("mul", "g", "r")
_RMS_SLOPE = ("mul", ("mul", ("sum", ("mul", "g", "x"), "dims", 1), -0.5), ("pow", "r", 3))
_RMS_THROUGH_SCALE = ("mul", ("div", ("expand", _RMS_SLOPE, "shape"), "count"), ("mul", "x", 2))

_PRODUCT = (aten.mm.default, "left", "right")
_CAST_PRODUCT = Named("cast", (aten_op("_to_copy.default"), _PRODUCT, ...))  # a gradient under autocast
_KEPT_SUM = Named("sum", (aten.sum.dim_IntList, "x", "dims", True, ...))

_Rewrite = Callable[[Editor, Op], Value | None]


def simplify_gradients(graph: Graph) -> Graph:
    """Returns the same computation in fewer ops."""
    editor = Editor(graph)
    for op in graph.ops:
        for rewrite in _REWRITES.get(op.target, ()):
            if (new := rewrite(editor, op)) is not None:
                editor.replace(op.results[0], new)
                break
    return editor.result()


def _by_formula(
    pattern: Pattern, build: Callable[[Editor, Bindings], Value | None], editor: Editor, op: Op
) -> Value | None:
    """Returns what `build` makes of a match, if all of it is in one floating dtype and nothing broadcasts."""
    if not op.origin.backward:  # autograd writes these formulas
        return None
    out = op.results[0]
    for found in matches(pattern, out, editor.producers.get):
        alike = all(isinstance(found[k], Value) and found[k].shape == out.shape for k in ("g", "x"))
        same_dtype = all(item.dtype == out.dtype for item in found.values() if isinstance(item, Value))
        if alike and same_dtype and out.dtype.is_floating_point:
            editor.at(op)
            if (new := build(editor, found)) is not None:
                return new
    return None


def _activation_backward(target: Target, editor: Editor, found: Bindings) -> Value:
    return editor.find_or_call(target, found["g"], found["x"])


def _rms_backward(editor: Editor, found: Bindings) -> Value | None:
    """Returns r * (g - y * mean(g * y)) with y = x * r, which the forward pass has already computed."""
    g, x, r, dims, count = (found[name] for name in ("g", "x", "r", "dims", "count"))
    summed = {dim % len(x.shape) for dim in dims or ()}
    if isinstance(count, Value) or not dims or not count:
        return None
    if r.shape != tuple(1 if dim in summed else n for dim, n in enumerate(x.shape)):
        return None
    if "rest" in found and not isinstance(found["rest"], Value):
        return None
    call = editor.find_or_call
    y = call(aten.mul.Tensor, x, r)
    along = call(aten.sum.dim_IntList, call(aten.mul.Tensor, g, y), dims, True)
    across = call(aten.addcmul.default, g, y, along, value=-1 / count)
    if "rest" in found:
        return call(aten.addcmul.default, found["rest"], across, r)
    return call(aten.mul.Tensor, across, r)


def _private_operand(pattern: Pattern, editor: Editor, op: Op) -> Bindings | None:
    """Matches the op's first operand, through values that nothing else reads."""
    return match(pattern, op.inputs[0], lambda x: editor.producer(x) if editor.only_reader(x) else None)


def _transposed_product(pattern: Pattern, editor: Editor, transpose: Op) -> Value | None:
    """Returns a product that is made transposed, for one that is only transposed."""
    if (found := _private_operand(pattern, editor, transpose)) is None:
        return None
    editor.at(transpose)
    left, right = (_transposed(editor, found[side]) for side in ("left", "right"))
    product = editor.find_or_call(aten.mm.default, right, left)
    cast = editor.producer(found["cast"]) if "cast" in found else None
    return editor.find_or_call(cast.target, product, **cast.kwargs) if cast else product


def _transposed(editor: Editor, x: Value) -> Value:
    found = match((aten.t.default, "source"), x, editor.producer)
    return found["source"] if found else editor.find_or_call(aten.t.default, x)


def _squeezed_sum(editor: Editor, view: Op) -> Value | None:
    """Returns a sum that drops its dimensions, for one that keeps them only for a view to drop."""
    if (found := _private_operand(_KEPT_SUM, editor, view)) is None or not (dims := found["dims"]):
        return None
    x = found["x"]
    kept = tuple(n for dim, n in enumerate(x.shape) if not {dim, dim - len(x.shape)} & set(dims))
    if kept != view.results[0].shape:
        return None
    editor.at(view)
    return editor.find_or_call(aten.sum.dim_IntList, x, dims, **editor.producers[found["sum"]].kwargs)


_REWRITES: dict[Any, list[_Rewrite]] = {
    aten.mul.Tensor: [
        partial(_by_formula, _SILU_BACKWARD, partial(_activation_backward, aten.silu_backward.default)),
        partial(_by_formula, _MISH_BACKWARD, partial(_activation_backward, aten.mish_backward.default)),
    ],
    aten.add.Tensor: [
        partial(_by_formula, ("add", _RMS_THROUGH_SCALE, _RMS_DIRECT), _rms_backward),
        partial(_by_formula, ("add", _RMS_THROUGH_SCALE, ("add", "rest", _RMS_DIRECT)), _rms_backward),
    ],
    aten.t.default: [partial(_transposed_product, _PRODUCT), partial(_transposed_product, _CAST_PRODUCT)],
    aten.view.default: [_squeezed_sum],
}
