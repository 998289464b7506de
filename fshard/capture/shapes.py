"""Infers the results of calls on fake tensors. A model repeats its layers, so most are found in a cache."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from fshard.capture.origins import refuse
from fshard.compat.fakes import Fakes, Geometry, geometry_of
from fshard.compat.ops import Target, has_tag, is_op, schema_of
from fshard.ir.graph import Value, leaves_of, map_arguments, map_call
from fshard.ir.sizes import hint

_PLAIN = {int, bool, str, type, NoneType, EllipsisType}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_COMMON = {"mm", "bmm", "addmm", "sum", "mean", "cat", "_to_copy"}
_MOST_SHARED = 1 << 14
_shared: dict[Hashable, Any] = {}  # the results that hold in every trace


@dataclass(frozen=True, slots=True)
class Inferred:
    """One tensor in the result of a call."""

    geometry: Geometry
    device: torch.device
    strides: tuple[int, ...] | None  # unless it is contiguous

    def new_value(self) -> Value:
        return Value(self.geometry.shape, self.geometry.dtype, self.device, self.strides)


class ShapeCache:
    """`adopt` gives the fake that stands for a tensor."""

    def __init__(self, fakes: Fakes, adopt: Callable[[Tensor], Tensor]) -> None:
        self._fakes, self._adopt = fakes, adopt
        self._known: dict[Hashable, Any] = {}

    def infer(self, key: Hashable, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the call's result with an `Inferred` for each tensor, and changes no argument.

        `key` is equal for calls that differ only in the contents of their tensors.
        """
        result = self._known.get(key)
        if result is None:
            shares = is_op(target) and _is_settled(target) and _is_plain(key)
            if shares and (result := _shared.get(key)) is not None:
                self._known[key] = result
                return result
            # Its numbers decide no shape, and torch tests their type.
            if has_tag(target, torch.Tag.pointwise):
                args, kwargs = tuple(map(hint, args)), {name: hint(x) for name, x in kwargs.items()}
            fakes = self._fakes.call(target, *map_call(args, kwargs, Tensor, self._adopt))
            result = map_arguments(fakes, Tensor, _inferred)
            # A number or a truth value may depend on more than the key, as that of `is_set_to` does.
            if all(leaf is None or isinstance(leaf, Inferred) for leaf in leaves_of(result)):
                self._known[key] = result
                if shares:
                    if len(_shared) >= _MOST_SHARED:
                        _shared.clear()
                    _shared[key] = result
        return result


@cache
def _is_settled(op: Target) -> bool:
    """Returns whether the op's key decides its result: no setting, storage or user's shape function does."""
    schema = schema_of(op)
    return schema.namespace == "aten" and (
        (schema.view and schema.name != "as_strided")
        or torch.Tag.pointwise in schema.tags
        or schema.name in _COMMON
    )


def _is_plain(key: object) -> bool:
    """Returns whether the key holds nothing of one trace, such as a symbolic size."""
    return all(map(_is_plain, key)) if isinstance(key, tuple) else type(key) in _PLAIN


def _inferred(tensor: Tensor) -> Inferred:
    if tensor.layout != torch.strided:
        raise refuse("Sparse tensors can't be traced", "Use dense ones, as in Embedding(sparse=False).")
    return Inferred(geometry_of(tensor), tensor.device, None if tensor.is_contiguous() else tensor.stride())
