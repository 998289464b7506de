"""Builds a graph op by op, and infers the shapes of their results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.compat.fakes import Fakes
from fshard.compat.ops import Target, aten_op
from fshard.compat.tracing import plain_dispatch
from fshard.ir.effects import Effect
from fshard.ir.graph import Op, Origin, Value, freeze, leaves_of, map_arguments, map_call
from fshard.ir.simplify import simplify

aten = torch.ops.aten
Outputs = tuple[Value | None, ...]

_INFERRED: dict[Any, Outputs] = {}
_MAX_INFERRED = 4096


def describe(tensor: Tensor) -> Value:
    strides = None if tensor.is_contiguous() else tensor.stride()
    return Value(tuple(tensor.shape), tensor.dtype, tensor.device, strides)


def twin(value: Value) -> Value:
    """Returns a different value of the same kind."""
    return Value(value.shape, value.dtype, value.device, value.strides)


def describe_all(result: Any) -> Outputs:
    return tuple([describe(leaf) if isinstance(leaf, Tensor) else None for leaf in leaves_of(result)])


def signature(target: Target, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Returns a key that is equal for calls that differ only in the contents of their tensors."""
    call = (tuple(args), tuple(kwargs.items()))
    return target, freeze(
        map_arguments(call, Value, lambda v: (Value, v.shape, v.dtype, v.device, v.strides))
    )


def infer(target: Target, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outputs:
    """Returns new values for the outputs of a call on values."""
    key = signature(target, args, kwargs)
    if key not in _INFERRED:
        if len(_INFERRED) >= _MAX_INFERRED:
            _INFERRED.clear()
        fakes = Fakes()
        if target is aten.view.default:
            target = aten.reshape.default
        elif target in (aten.view_as_complex.default, aten.view.dtype):
            args = (replace(args[0], strides=None), *args[1:])
        with plain_dispatch():
            call = map_call(args, kwargs, Value, lambda v: fakes.empty(v.shape, v.dtype, v.device, v.strides))
            _INFERRED[key] = describe_all(fakes.call(target, *call))
    return tuple(value and twin(value) for value in _INFERRED[key])


class Turn(NamedTuple):
    """What tells one random op's draws from another's."""

    salt: int
    key: int | None  # in place of the call's, after the step has seeded torch's generator


class Builder:
    """Collects ops in order. It simplifies each, and merges it with an equal earlier one."""

    def __init__(self, turns: Callable[[bool], Turn] | None = None) -> None:
        """`turns` is asked for each random op's, and told whether that draws inside its own kernel."""
        salts = count()
        self.next_turn = turns or (lambda in_kernel: Turn(next(salts), None))
        self.ops: list[Op] = []
        self.producers: dict[Value, Op] = {}
        self.origin = Origin()
        self.elided = 0  # how many calls it has simplified or merged
        self._seen: dict[Any, Outputs] = {}

    def add(
        self,
        target: Target,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        outputs: Outputs,
        effect: Effect | None = None,
    ) -> Outputs:
        """Appends a call. Returns `outputs`, or earlier values that are equal to them."""
        op = Op(target, tuple(args), kwargs, outputs, self.origin, effect)
        simpler = simplify(op, self.producers)
        if simpler is not None:
            self.elided += 1
            if isinstance(simpler, Value):
                return (simpler,)
            return self.add(simpler.target, simpler.args, simpler.kwargs, outputs)
        if op.effect.may.merge:
            # An op hashes slowly, and `self.ops` keeps its id from being reused.
            key = id(target), freeze(op.args), freeze(tuple(kwargs.items())) if kwargs else ()
            earlier = self._seen.setdefault(key, outputs)
            if earlier is not outputs:
                self.elided += 1
                return earlier
        elif draws(op) and (turn := self.next_turn(True)).key is not None:
            op = op.but(origin=op.origin._replace(seeded=(turn.key, turn.salt)))
        self.ops.append(op)
        for value in op.results:
            self.producers[value] = op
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
        """Returns `value` as `copy_` would store it in a tensor of `like`'s kind."""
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
    """Returns whether the op is fused attention with dropout, the only kind that uses a generator."""
    return op.effect is Effect.DRAWS


def live_ops(ops: Sequence[Op], outputs: Iterable[Value | None]) -> list[Op]:
    """Returns the ops that the outputs depend on, and those whose effects must happen."""
    needed = {value for value in outputs if value is not None}
    kept = []
    for op in reversed(ops):
        if not op.effect.may.drop or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1]


def downstream(ops: Sequence[Op], values: Iterable[Value]) -> set[Value]:
    """Returns the values, and all that the ops compute from them."""
    found = set(values)
    for op in ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.results)
    return found
