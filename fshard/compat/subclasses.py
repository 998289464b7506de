"""Tensor subclasses: which are torch's own, and how others and their functions pass `torch.func`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

from fshard.compat.tensors import innermost

_transforms: Any = eager_transforms


def is_torchs_wrapper(kind: type) -> bool:
    """Returns whether it is one of torch's own subclasses that wrap a tensor which is sharded or ragged."""
    return issubclass(kind, (DTensor, AsyncCollectiveTensor)) or kind.__module__.startswith("torch.nested.")


@cache
def pass_unwrapped(chosen: Callable[[object], bool]) -> None:
    """From now on, `grad` and `jvp` hand the chosen arguments to their function as they are.

    They would wrap each in a plain tensor, which hides its class and its attributes. One that is not wrapped
    counts as a constant, as if the function closed over it.
    """
    wrap = _transforms._wrap_tensor_for_grad
    _transforms._wrap_tensor_for_grad = lambda x, level: x if chosen(x) else wrap(x, level)


class _Context:
    """What an old-style function's two passes share."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors


def apply_transformable(function: Any, args: tuple[Any, ...], is_constant: Callable[[object], bool]) -> Any:
    """Returns `function.apply(*args)` for a function without `setup_context`, under any `grad` or `vmap`.

    What it keeps for its backward pass gets no gradient there, so it must keep nothing but constants.
    """
    varying = [i for i, x in enumerate(args) if isinstance(x, Tensor) and not is_constant(x)]
    # The passes run below the transforms, where a wrapper that one of those has made is of no use.
    bare = [innermost(x) if isinstance(x, Tensor) else x for x in args]
    # An inner transform can't tell which gradients an outer one needs. Those that nothing reads are dropped.
    context = _Context(tuple(i in varying for i in range(len(args))))

    class Restated(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*tensors: Tensor) -> Any:
            given = dict(zip(varying, tensors, strict=True))
            return function.forward(context, *(given.get(i, x) for i, x in enumerate(bare)))

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            pass

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            results = function.backward(context, *grads)
            return tuple(results[i] for i in varying)

    apply: Callable[..., Any] = Restated.apply
    return apply(*(args[i] for i in varying))
