"""Tensors that enter the graph other than as arguments: closed over, literal, or the random key."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fshard.compat.tracing import Fakes, is_fake, is_wrapper_subclass, plain_dispatch
from fshard.graph import Value
from fshard.trace.builder import Builder
from fshard.trace.memory import Memory
from fshard.trace.origins import refuse
from fshard.trace.values import describe


@dataclass(frozen=True)
class Closed:
    """A real tensor that the step used, and what stands for it."""

    tensor: Tensor
    fake: Tensor
    value: Value
    source: str
    grad: Tensor | None  # as it was before the step


class Inputs:
    def __init__(self, device: torch.device, fakes: Fakes, builder: Builder, memory: Memory) -> None:
        self._device, self._fakes, self._builder, self._memory = device, fakes, builder, memory
        self.closed: dict[int, Closed] = {}
        self.literals: dict[Value, Tensor] = {}
        # By id, an earlier run's fakes that count as closed over, and the contents of any constant.
        self.inherited: Mapping[int, Tensor | None] = {}
        self.key = Value((), torch.int64, device)

    def fake_for(self, value: Value, strides: tuple[int, ...] | None = None) -> Tensor:
        """A new tensor that holds `value`: by default, a contiguous one."""
        fake = self._fakes.make(value.shape, value.dtype, value.device, strides)
        self._memory.allocate(fake, value)
        return fake

    def adopt(self, tensor: Tensor) -> Tensor:
        """The tensor itself if this trace made it, else the fake that stands for it."""
        if self._fakes.owns(tensor):
            return tensor
        if id(tensor) not in self.closed:
            if id(tensor) not in self.inherited:
                _check_plain(tensor)
            stays = tensor.ndim == 0 and tensor.device.type == "cpu"
            value = replace(describe(tensor), device=tensor.device if stays else self._device)
            grad = tensor.grad if tensor.is_leaf else None
            self.closed[id(tensor)] = Closed(
                tensor, self.fake_for(value, value.strides), value, self._builder.origin.source, grad
            )
            if (contents := self.inherited.get(id(tensor))) is not None:
                self.literals[value] = contents
        return self.closed[id(tensor)].fake

    def literal(self, tensor: Tensor) -> Tensor:
        """A fake for a tensor that the step made from Python data."""
        with plain_dispatch():
            data = tensor.detach().clone(memory_format=torch.contiguous_format)
            number = data.item() if data.numel() == 1 and not data.is_meta else None
        value = describe(data)
        if number is not None:
            return self.fake_for(self._builder.full(value, number))
        self.literals[value] = data
        return self.fake_for(value)


def _check_plain(tensor: Tensor) -> None:
    if is_fake(tensor):
        raise refuse(
            "The step uses a tensor that was kept from an earlier trace and has no data",
            "Return it from the step that makes it, and pass it to this one as an argument.",
        )
    if is_wrapper_subclass(tensor):
        raise refuse(f"The step closes over a {type(tensor).__name__}", "Pass it as an argument.")
    if tensor.layout != torch.strided:
        raise refuse(f"The step closes over a {tensor.layout} tensor", "Use a dense tensor.")
