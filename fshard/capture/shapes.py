"""The fake results of calls. A model repeats its layers, so most calls have been seen before."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.compat.ops import Target
from fshard.compat.tensors import storage_id
from fshard.compat.tracing import Fakes
from fshard.ir.graph import find_in_call, freeze, leaves_of, map_arguments


class _Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...]
    offset: int | None  # in the storage of the first argument; None for new memory


class Shapes:
    def __init__(self, fakes: Fakes) -> None:
        self._fakes = fakes
        self._known: dict[Any, tuple[type | None, list[_Result]]] = {}

    def call(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`target(*args, **kwargs)`, for an op that writes to nothing."""
        call = freeze(map_arguments((args, tuple(kwargs.items())), Tensor, _kind))
        key = target, call, torch.get_default_dtype()
        if (known := self._known.get(key)) is not None:
            container, results = known
            made = [self._make(result, args) for result in results]
            return container(made) if container else made[0]
        answer = self._fakes.corrected(target, target(*args, **kwargs))
        leaves, tensors = leaves_of(answer), list(find_in_call(args, kwargs, Tensor))
        flat = not isinstance(answer, (list, tuple)) or all(isinstance(item, Tensor) for item in answer)
        described = [result for leaf in leaves if (result := _describe(leaf, args, tensors))]
        if flat and len(described) == len(leaves):
            self._known[key] = None if isinstance(answer, Tensor) else type(answer), described
        return answer

    def _make(self, result: _Result, args: tuple[Any, ...]) -> Tensor:
        shape, dtype, device, strides, offset = result
        if offset is None:
            return self._fakes.make(shape, dtype, device, strides)
        return self._fakes.alias(args[0], shape, strides, offset)


def _kind(t: Tensor) -> tuple[object, ...]:
    return Tensor, t.dtype, t.device, t.is_conj(), t.is_neg(), t.storage_offset(), t.shape, t.stride()


def _describe(t: object, args: tuple[Any, ...], inputs: list[Tensor]) -> _Result | None:
    """None for a result that `_make` would not reproduce."""
    if not isinstance(t, Tensor) or t.layout != torch.strided or t.is_conj() or t.is_neg():
        return None
    shared = [x for x in inputs if storage_id(x) == storage_id(t)]
    if not shared and not t.storage_offset():
        return _Result(tuple(t.shape), t.dtype, t.device, t.stride(), None)
    if len(inputs) == len(shared) == 1 and shared[0] is args[0] and _same_reading(t, args[0]):
        return _Result(tuple(t.shape), t.dtype, t.device, t.stride(), int(t.storage_offset()))
    return None


def _same_reading(view: Tensor, base: Tensor) -> bool:
    return view.dtype == base.dtype and not base.is_conj() and not base.is_neg()
