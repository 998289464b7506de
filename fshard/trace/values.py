"""Between tensors and the `Value`s that describe them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.compat.tracing import Fakes, plain_dispatch
from fshard.graph import Target, Value, freeze, leaves_of, map_arguments, map_call

Outputs = tuple[Value | None, ...]

_INFERRED: dict[Any, Outputs] = {}
_MAX_INFERRED = 4096


def describe(tensor: Tensor) -> Value:
    strides = None if tensor.is_contiguous() else tensor.stride()
    return Value(tuple(tensor.shape), tensor.dtype, tensor.device, strides)


def twin(value: Value) -> Value:
    """A different value of the same kind."""
    return Value(value.shape, value.dtype, value.device, value.strides)


def describe_all(result: Any) -> Outputs:
    return tuple([describe(leaf) if isinstance(leaf, Tensor) else None for leaf in leaves_of(result)])


def signature(target: Target, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A key that is equal for calls that differ only in the contents of their tensors."""
    call = (tuple(args), tuple(kwargs.items()))
    return target, freeze(
        map_arguments(call, Value, lambda v: (Value, v.shape, v.dtype, v.device, v.strides))
    )


def infer(target: Target, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outputs:
    """New values for the outputs of a call on values."""
    key = signature(target, args, kwargs)
    if key not in _INFERRED:
        if len(_INFERRED) >= _MAX_INFERRED:
            _INFERRED.clear()
        fakes = Fakes()
        args, kwargs = map_call(
            args, kwargs, Value, lambda v: fakes.make(v.shape, v.dtype, v.device, v.strides)
        )
        with plain_dispatch(), fakes.active():
            if target is torch.ops.aten.view.default:
                target = torch.ops.aten.reshape.default
            elif target in (torch.ops.aten.view_as_complex.default, torch.ops.aten.view.dtype):
                args = (args[0].contiguous(), *args[1:])
            _INFERRED[key] = describe_all(target(*args, **kwargs))
    return tuple(value and twin(value) for value in _INFERRED[key])
