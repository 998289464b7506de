"""Local rewrites that give each op one spelling and remove those that do nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fshard.compat.ops import Target, aten_op
from fshard.ir.graph import Op, Value

aten = torch.ops.aten
Producers = Mapping[Value, Op]
_Simplifier = Callable[[Op, Producers], Op | Value | None]

RESHAPES = (
    aten.view.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.squeeze.default,
)
TRANSPOSES = (aten.t.default, aten.transpose.int, aten.permute.default)
_VIEW, _MUL, _EXPAND, _FULL = aten.view.default, aten.mul.Tensor, aten.expand.default, aten.full.default
_RULES: dict[Target, _Simplifier] = {}


def simplify(op: Op, producers: Producers) -> Op | Value | None:
    """Returns a value that equals the op's result, or a simpler op with the same outputs, or None."""
    rule = _RULES.get(op.target)
    return rule(op, producers) if rule else None


def becomes_full(target: Target) -> bool:
    """Returns whether it is another spelling of `full`, such as `zeros` or `ones_like`."""
    return target is not _FULL and _RULES.get(target) in (_zeros, _ones, _full)


def _rule(*names: str) -> Callable[[_Simplifier], _Simplifier]:
    def register(rule: _Simplifier) -> _Simplifier:
        _RULES.update(dict.fromkeys(map(aten_op, names), rule))
        return rule

    return register


def _instead(op: Op, target: Target, *args: Any, **kwargs: Any) -> Op:
    return Op(target, args, kwargs, op.outputs, op.origin, op.effect)


def _same_kind(a: Value, b: Value) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def constant_of(value: Value, producers: Producers) -> Any:
    """Returns the number that fills a value, if it is known to be one."""
    source = producers.get(value)
    if source and source.target is _EXPAND:
        return constant_of(source.inputs[0], producers)
    return source.args[1] if source and source.target is _FULL else None


def _filled(op: Op, fill: Any) -> Op:
    out = op.results[0]
    out.strides = None
    return _instead(op, _FULL, list(out.shape), fill, dtype=out.dtype, device=out.device)


@_rule("detach.default", "alias.default", "lift_fresh.default", "lift_fresh_copy.default")
def _identity(op: Op, producers: Producers) -> Value:
    return op.inputs[0]


@_rule("view.default", "_unsafe_view.default", "_reshape_alias.default", "_reshape_copy.default")
def _view(op: Op, producers: Producers) -> Op | Value | None:
    x, shape = op.inputs[0], op.results[0].shape
    while x.shape != shape and (source := producers.get(x)) and source.target in RESHAPES:
        x = source.inputs[0]
    if x.shape == shape:
        return x
    if op.target is _VIEW and op.args == (x, list(shape)):
        return None
    return _instead(op, _VIEW, x, list(shape))


@_rule("slice.Tensor", "squeeze.default", "squeeze.dim", "squeeze.dims", "view.dtype")
@_rule("slice_backward.default", "repeat.default")
def _unless_same(op: Op, producers: Producers) -> Value | None:
    return op.inputs[0] if _same_kind(op.inputs[0], op.results[0]) else None


@_rule("expand.default")
def _expand(op: Op, producers: Producers) -> Op | Value | None:
    x, out = op.inputs[0], op.results[0]
    if x.shape == out.shape:
        return x
    if op.kwargs or op.args[1] != list(out.shape):
        return _instead(op, op.target, x, list(out.shape))
    return None


@_rule("slice_scatter.default")
def _slice_scatter(op: Op, producers: Producers) -> Value | None:
    return op.inputs[1] if _same_kind(op.inputs[1], op.results[0]) else None


@_rule("clone.default", "_to_copy.default")
def _copy(op: Op, producers: Producers) -> Op | Value | None:
    x, out = op.inputs[0], op.results[0]
    if _same_kind(x, out) and x.strides == out.strides:
        return x
    if op.target is aten.clone.default:
        return None
    options: dict[str, Any] = {"dtype": out.dtype}
    if out.device != x.device:
        options["device"] = out.device
    if op.kwargs.get("memory_format") not in (None, torch.preserve_format):
        options["memory_format"] = op.kwargs["memory_format"]
    return None if options == op.kwargs else _instead(op, op.target, x, **options)


def dim_order(target: Target, rank: int, args: Sequence[Any]) -> list[int]:
    """Returns the permutation that one of `TRANSPOSES` makes, given its arguments after the tensor."""
    order = list(range(rank))
    if rank < 2:
        return order
    if target is aten.permute.default:
        return [dim % rank for dim in args[0]]
    a, b = args or (0, 1)
    order[a], order[b] = order[b], order[a]
    return order


def _order(op: Op) -> list[int]:
    return dim_order(op.target, len(op.inputs[0].shape), op.args[1:])


@_rule("t.default", "transpose.int", "permute.default")
def _transpose(op: Op, producers: Producers) -> Op | Value | None:
    x, order = op.inputs[0], _order(op)
    if order == sorted(order):
        return x
    source = producers.get(x)
    if source and source.target in TRANSPOSES:
        inner = _order(source)
        return _instead(op, aten.permute.default, source.inputs[0], [inner[dim] for dim in order])
    if len(order) == 2 and op.target is not aten.t.default:
        return _instead(op, aten.t.default, x)
    return None


@_rule("mul.Tensor", "mul.Scalar", "div.Tensor", "div.Scalar", "pow.Tensor_Scalar")
def _by_one(op: Op, producers: Producers) -> Value | None:
    pairs = [op.args, op.args[::-1]] if op.target is _MUL else [op.args]
    for x, other in pairs:
        number = constant_of(other, producers) if isinstance(other, Value) else other
        if number == 1 and isinstance(x, Value) and _same_kind(x, op.results[0]):
            return x
    return None


@_rule("zeros.default", "zeros_like.default", "new_zeros.default", "zero.default")
@_rule("empty.memory_format", "empty_like.default", "empty_strided.default", "empty_permuted.default")
@_rule("new_empty.default", "new_empty_strided.default", "_new_zeros_with_same_feature_meta.default")
def _zeros(op: Op, producers: Producers) -> Op:
    return _filled(op, 0)


@_rule("ones.default", "ones_like.default", "new_ones.default")
def _ones(op: Op, producers: Producers) -> Op:
    return _filled(op, 1)


@_rule("full.default", "full_like.default", "new_full.default", "fill.Scalar", "scalar_tensor.default")
def _full(op: Op, producers: Producers) -> Op | None:
    if op.target is _FULL and op.kwargs.keys() == {"dtype", "device"}:
        return None
    named = op.arguments
    return _filled(op, next(named[name] for name in ("fill_value", "value", "s") if name in named))


@_rule("native_batch_norm_backward.default")
def _batch_norm_backward(op: Op, producers: Producers) -> Op | None:
    """Drops the running statistics in training, where the op ignores them."""
    if not op.args[7] or not any(op.args[3:5]):
        return None
    return _instead(op, op.target, *op.args[:3], None, None, *op.args[5:])
