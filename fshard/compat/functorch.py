"""What `torch.func` and autograd know about a tensor, and don't say in public."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import (
    temporarily_clear_interpreter_stack,
    temporarily_pop_interpreter_stack,
)
from torch.autograd import forward_ad
from torch.autograd.graph import Node


def apply(function: type[torch.autograd.Function], *args: object) -> Tensor:
    """`function.apply`, which torch leaves untyped, for a function with one result."""
    result: Tensor = function.apply(*args)
    return result


def transform_level() -> int:
    """How many `torch.func` transforms are running."""
    return _functorch.maybe_current_level() or 0


def in_transform() -> bool:
    return _functorch.peek_interpreter_stack() is not None


def is_transformed(x: Tensor) -> bool:
    """Whether an op on `x` may be differentiated or batched."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (x.requires_grad and torch.is_grad_enabled())
    )


def untransformed() -> AbstractContextManager[object]:
    """Run ops as if no transform were running, so that new tensors are ordinary ones."""
    context: AbstractContextManager[object] = temporarily_clear_interpreter_stack()
    return context


def layers(x: Tensor, level: int) -> Iterator[Tensor]:
    """`x` as each transform up to `level` sees it, and last as plain autograd does."""
    while _functorch.is_functorch_wrapped_tensor(x):
        if 0 <= _functorch.maybe_get_level(x) <= level:
            yield x
        x = _functorch.get_unwrapped(x)
    yield x


def innermost(x: Tensor) -> Tensor:
    """The tensor inside the transforms' wrappers."""
    while _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    return x


def tangents(x: Tensor, level: int) -> list[Tensor]:
    """The tangents that forward-mode differentiation carries with `x`, in any of its layers up to `level`."""
    if forward_ad._current_level < 0:
        return []
    found = []
    with torch._C.DisableTorchFunction(), ExitStack() as stack:
        for layer in layers(x, level):
            while transform_level() > max(_functorch.maybe_get_level(layer), 0):
                stack.enter_context(temporarily_pop_interpreter_stack())
            if not _functorch.is_batchedtensor(layer):
                found.append(forward_ad.unpack_dual(layer).tangent)
    return [tangent for tangent in found if tangent is not None]


def next_node_number() -> int:
    """The number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()
