"""Per-leaf arithmetic that the transformations share."""

from collections.abc import Callable, Iterator
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor

from fshard.errors import ArgumentError
from fshard.trees import tree_leaves, tree_map

T = TypeVar("T")


def is_float(leaf: object) -> TypeGuard[Tensor]:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def map_floats(fn: Callable[..., Tensor], tree: T, *rest: object) -> T:
    """`tree_map` over the floating-point leaves. The others are kept as they are."""
    return tree_map(lambda leaf, *others: fn(leaf, *others) if is_float(leaf) else leaf, tree, *rest)


def advance(fn: Callable[[Tensor, Tensor], Tensor], moments: T, grads: object) -> T:
    """`fn(moment, grad)` in the moment's dtype. A moment without a gradient stays as it is."""
    return map_floats(lambda m, g: m if g is None else fn(m, g.to(m.dtype)), moments, grads)


def zeros_like(params: object) -> Any:
    """A zero for each floating-point parameter, laid out as it is."""
    return tree_map(lambda p: torch.zeros_like(p) if is_float(p) else None, params)


def zero_count(params: object) -> Tensor:
    """A step count, on the parameters' device so that no step waits for a copy from the host."""
    leaves = tree_leaves(params)
    if any(isinstance(leaf, torch.nn.Module | Iterator) for leaf in leaves):
        raise ArgumentError(
            "An optimizer's init takes a tree of tensors, not a module or an iterator. "
            "Pass what fshard.distribute returned, or dict(model.named_parameters())."
        )
    device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), None)
    return torch.zeros((), dtype=torch.int64, device=device)


def as_real(leaf: Tensor) -> Tensor:
    return torch.view_as_real(leaf.resolve_conj()) if leaf.is_complex() else leaf


class Scalar:
    """A number computed once a step in float64, and cast once for each dtype of leaf that meets it."""

    def __init__(self, value: float | Tensor) -> None:
        self._value = value
        self._casts: dict[torch.dtype, Tensor] = {}

    def like(self, leaf: Tensor) -> float | Tensor:
        """The number, in a form that leaves the dtype of `leaf` as it is."""
        if not isinstance(self._value, Tensor):
            return self._value
        dtype = leaf.dtype.to_real()
        if leaf.ndim > 0:
            dtype = torch.promote_types(dtype, torch.float32)
        if dtype not in self._casts:
            self._casts[dtype] = self._value.to(dtype)
        return self._casts[dtype]


def require_range(name: str, value: float, below: float = float("inf")) -> None:
    if not 0 <= value < below:
        raise ArgumentError(f"{name} must be in [0, {below}), but is {value}.")
