"""A growing list of ops, simplified and deduplicated as it grows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import torch

from fshard.compat.ops import aten_op
from fshard.compat.schemas import is_op, schema_of
from fshard.graph import Op, Origin, Target, Value, freeze
from fshard.trace.simplify import simplify
from fshard.trace.values import Outputs, infer

aten = torch.ops.aten
DATA_CHECKS = frozenset(
    map(aten_op, ("_assert_async.default", "_assert_async.msg", "_linalg_check_errors.default"))
)


class Builder:
    def __init__(self, salts: Callable[[], int] | None = None) -> None:
        self.next_salt = salts or count().__next__
        self.ops: list[Op] = []
        self.producers: dict[Value, Op] = {}
        self.origin = Origin()
        self._seen: dict[Any, Outputs] = {}

    def add(
        self, target: Target, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Outputs
    ) -> Outputs:
        """Appends a call. Returns `outputs`, or earlier values that are equal to them."""
        op = Op(target, tuple(args), kwargs, outputs, self.origin)
        simpler = simplify(op, self.producers)
        if isinstance(simpler, Value):
            return (simpler,)
        if simpler is not None:
            return self.add(simpler.target, simpler.args, simpler.kwargs, outputs)
        key = target, freeze((op.args, tuple(kwargs.items()))), self.next_salt() if draws(op) else None
        earlier = self._seen.setdefault(key, outputs)
        if earlier is not outputs:
            return earlier
        self.ops.append(op)
        self.producers.update(dict.fromkeys(op.results, op))
        return outputs

    def call_all(self, target: Target, *args: Any, **kwargs: Any) -> Outputs:
        return self.add(target, args, kwargs, infer(target, args, kwargs))

    def call(self, target: Target, *args: Any, **kwargs: Any) -> Value:
        (value,) = self.call_all(target, *args, **kwargs)
        assert value is not None
        return value

    def view(self, value: Value, shape: Sequence[int]) -> Value:
        return self.call(aten.view.default, value, list(shape))

    def full(self, like: Value, fill: complex) -> Value:
        options = {"dtype": like.dtype, "device": like.device}
        outputs = (Value(like.shape, like.dtype, like.device),)
        (value,) = self.add(aten.full.default, (list(like.shape), fill), options, outputs)
        assert value is not None
        return value

    def convert(self, value: Value, like: Value) -> Value:
        """`value` as `copy_` would store it in a tensor of `like`'s kind."""
        if value.device != like.device:
            value = self.call(aten_op("_to_copy.default"), value, dtype=like.dtype, device=like.device)
        elif value.dtype != like.dtype:
            value = self.call(aten_op("_to_copy.default"), value, dtype=like.dtype)
        if value.shape == like.shape:
            return value
        if value.numel == like.numel:
            return self.view(value, like.shape)
        spread = self.call(aten.expand.default, value, list(like.shape))
        return self.call(aten.clone.default, spread, memory_format=torch.contiguous_format)


def draws(op: Op) -> bool:
    """Whether the op is a fused attention kernel with dropout, the only kind that uses a generator."""
    if not is_op(op.target):
        return False
    schema = schema_of(op.target)
    return "dropout_p" in schema.arguments and bool(schema.bind(op.args, op.kwargs)["dropout_p"])


def live_ops(ops: Sequence[Op], outputs: Iterable[Value | None]) -> list[Op]:
    """The ops that the outputs, or a check of data, depend on."""
    needed = {value for value in outputs if value is not None}
    kept = []
    for op in reversed(ops):
        if op.target in DATA_CHECKS or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1]
