"""Tensors that enter the graph other than as arguments: closed over, literal, or the random key."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fshard.capture.aliasing import Storages
from fshard.capture.origins import refuse
from fshard.compat.fakes import Fakes, geometry_of, is_fake
from fshard.compat.tracing import is_wrapper_subclass, plain_dispatch
from fshard.ir.builder import Builder, describe
from fshard.ir.graph import Value
from fshard.ir.mesh import Shape

NUMBERS = WeakIdKeyDictionary()
"""The 0-d tensors that steps have made from constants and kept as state. A trace may read their values."""


@dataclass(frozen=True)
class ClosedTensor:
    """A real tensor that the step used, and what stands for it."""

    tensor: Tensor
    fake: Tensor
    value: Value
    source: str
    grad: Tensor | None  # as it was before the step


class Inputs:
    """Makes the fakes that stand for the graph's inputs."""

    def __init__(self, device: torch.device, fakes: Fakes, builder: Builder, memory: Storages) -> None:
        self._device, self._fakes, self._builder, self._memory = device, fakes, builder, memory
        self.closed: dict[int, ClosedTensor] = {}
        self.literals: dict[Value, Tensor] = {}
        self.touched: set[int] = (
            set()
        )  # ids of real tensors of which the step asked anything, such as a shape
        self.numbers: dict[Value, Tensor] = {}  # closed over, and among `NUMBERS`
        # By id, an earlier run's fakes that count as closed over, and the contents of any constant.
        self.inherited: Mapping[int, Tensor | None] = {}
        self._before_resizing: dict[int, Tensor] = {}
        self._shapes: dict[int, Shape] = {}
        self.key = Value((), torch.int64, device)

    def fake_for(self, value: Value, strides: tuple[int, ...] | None = None) -> Tensor:
        """Returns a new tensor that holds `value`: by default, a contiguous one."""
        fake = self._fakes.empty(value.shape, value.dtype, value.device, strides)
        self._memory.allocate(fake, geometry_of(fake), value)
        return fake

    def adopt(self, tensor: Tensor) -> Tensor:
        """Returns the tensor itself if this trace made it, else the fake that stands for it."""
        if self._fakes.owns(tensor):
            return tensor
        if id(tensor) not in self.closed:
            if id(tensor) not in self.inherited:
                _check_plain(tensor)
            stays = tensor.ndim == 0 and tensor.device.type == "cpu"
            value = replace(describe(tensor), device=tensor.device if stays else self._device)
            grad = tensor.grad if tensor.is_leaf else None
            self.closed[id(tensor)] = ClosedTensor(
                tensor, self.fake_for(value, value.strides), value, self._builder.origin.source, grad
            )
            if (contents := self.inherited.get(id(tensor))) is not None:
                self.literals[value] = contents
            elif tensor in NUMBERS:
                self.numbers[value] = tensor
        return self.closed[id(tensor)].fake

    def resize(self, tensor: Tensor, fake: Tensor) -> None:
        """Has a fake of another shape stand for a closed-over tensor, which shows that shape for now."""
        self.closed[id(tensor)] = replace(self.closed[id(tensor)], fake=fake)
        with plain_dispatch():
            self._before_resizing.setdefault(id(tensor), tensor.data)
            tensor.data = tensor.new_empty(fake.shape)
        self._shapes[id(tensor)] = tuple(fake.shape)

    def restore_sizes(self) -> None:
        """Gives the tensors that were resized their own data back. Only a call may change them."""
        for key, data in self._before_resizing.items():
            self.closed[key].tensor.data = data

    def shape_of(self, item: ClosedTensor) -> Shape:
        """Returns the shape that the step leaves a closed-over tensor with."""
        return self._shapes.get(id(item.tensor), item.value.shape)

    def literal(self, tensor: Tensor) -> Tensor:
        """Returns a fake for a tensor that the step made from Python data."""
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


@dataclass
class Allowance:
    """Whether a step may close over meta tensors, which a plan may use though a real call can't.

    A model that was built on the meta device has such buffers until `distribute` fills them in.
    """

    granted: bool
    used: bool = False  # so the trace is not one that a real call would have made


_allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


@contextmanager
def allowing_meta(granted: bool) -> Iterator[Allowance]:
    """Says whether the traces made inside may close over meta tensors."""
    token = _allowance.set(allowance := Allowance(granted))
    try:
        yield allowance
    finally:
        _allowance.reset(token)


def use_meta() -> bool:
    """Returns whether the step may use a meta tensor. If so, notes that it did."""
    if (allowance := _allowance.get()) is None:
        return False
    allowance.used = allowance.granted
    return allowance.granted


def allows_meta() -> bool:
    """Returns whether the step may use a meta tensor."""
    allowance = _allowance.get()
    return allowance is not None and allowance.granted
