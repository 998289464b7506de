"""Infers the results of calls on fake tensors. A model repeats its layers, so most are found in a cache."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fshard.capture.origins import refuse
from fshard.compat.fakes import Fakes, Geometry, geometry_of
from fshard.compat.ops import Target
from fshard.ir.graph import Value, freeze, leaves_of, map_arguments


@dataclass(frozen=True, slots=True)
class Inferred:
    """One tensor in the result of a call."""

    geometry: Geometry
    device: torch.device
    contiguous: bool

    def new_value(self) -> Value:
        geometry = self.geometry
        strides = None if self.contiguous else geometry.strides
        return Value(geometry.shape, geometry.dtype, self.device, strides)


class ShapeCache:
    def __init__(self, fakes: Fakes) -> None:
        self._fakes = fakes
        self._known: dict[Any, Any] = {}

    def infer(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the call's result with an `Inferred` for each tensor. It changes no argument."""
        key = target, _key(args), _key(kwargs.items()) if kwargs else (), torch.get_default_dtype()
        result = self._known.get(key)
        if result is None:
            result = map_arguments(self._fakes.call(target, args, kwargs), Tensor, _inferred)
            # A number or a truth value may depend on more than the key, as that of `is_set_to` does.
            if all(leaf is None or isinstance(leaf, Inferred) for leaf in leaves_of(result)):
                self._known[key] = result
        return result


def _key(items: Iterable[Any]) -> tuple[Any, ...]:
    key: list[Any] = []
    for item in items:
        if type(item) is int:
            key.append(item)
        elif isinstance(item, Tensor):
            key.append((Tensor, geometry_of(item), item.device))
        else:
            key.append(_key(item) if isinstance(item, (list, tuple)) else freeze(item))
    return tuple(key)


def _inferred(tensor: Tensor) -> Inferred:
    if tensor.layout != torch.strided:
        raise refuse("Sparse tensors can't be traced", "Use dense ones, as in Embedding(sparse=False).")
    return Inferred(geometry_of(tensor), tensor.device, tensor.is_contiguous())
