"""Turning ordinary torch code into the ATen calls that it makes, forward and backward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fshard.ir.graph import map_arguments
from fshard.rules.base import leaves, tensors_of


class Sample(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, function: Callable[..., Any] | None = None) -> Any:
        return (function or self.op)(*self.args, **self.kwargs)

    def signature(self) -> str:
        arguments = (self.args, tuple(self.kwargs.items()))
        return repr(map_arguments(arguments, Tensor, lambda x: (x.shape, x.dtype)))


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.samples: list[Sample] = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not op._schema.is_mutable and all(x.layout == torch.strided for x in tensors_of(args, kwargs)):
            copied, values = map_arguments(
                (args, tuple(kwargs.values())), Tensor, lambda x: x.detach().clone()
            )
            self.samples.append(Sample(op, copied, dict(zip(kwargs, values, strict=True))))
        return op(*args, **kwargs)


def record(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Sample]:
    """The calls of `function`, and of its gradient with respect to the arguments that require one."""
    with Recorder() as recorder:
        result = function(*args, **kwargs)
    outputs = [x for x in leaves(result) if x is not None and x.requires_grad]
    inputs = [x for x in tensors_of(args, kwargs) if x.requires_grad]
    if outputs and inputs:
        cotangents = [torch.randn_like(x) for x in outputs]
        with recorder:
            torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)
    return recorder.samples
