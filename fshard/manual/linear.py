"""Linear maps that know their transposes, and so are differentiable to any order: markers and collectives.

A marker is an identity op that tells propagation what a value is for. A collective holds its `Axis` rather
than that axis's name, because the backward pass runs after `shard_map` returns.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fshard.capture import is_tracing
from fshard.compat.tensors import apply, is_transformed
from fshard.ir.groups import Axis

_LIBRARY = torch.library.Library("fshard", "FRAGMENT")
_LIBRARY.define("settle(Tensor x) -> Tensor", tags=(torch.Tag.pointwise,))
_LIBRARY.impl("settle", torch.clone, "CompositeExplicitAutograd")
_LIBRARY.define("spread(Tensor x) -> Tensor")
_LIBRARY.impl("spread", torch.clone, "CompositeExplicitAutograd")

SETTLE = torch.ops.fshard.settle.default
"""Marks one microbatch's share of a sum, which `full_shard` reduces at once."""

SPREAD = torch.ops.fshard.spread.default
"""Marks a stack of independent problems, whose dim 0 is split over all the mesh's axes."""


class LinearMap(ABC):
    """A linear function of one tensor. Calling it works under autograd and all of `torch.func`."""

    def __call__(self, x: Tensor) -> Tensor:
        return apply(_LinearFunction, x, self) if is_transformed(x) else self.run(x)

    @abstractmethod
    def run(self, x: Tensor) -> Tensor:
        """Applies the map to a tensor that no transform sees."""

    @abstractmethod
    def transposed(self, cotangent: Tensor) -> Tensor:
        """Applies the transpose, by differentiable calls."""

    def batched(self, x: Tensor, dim: int) -> tuple[Tensor, int]:
        """Returns the map of each slice along `dim`, and where that dimension ends up."""
        return self(x), dim


class _LinearFunction(torch.autograd.Function):
    """Applies a `LinearMap`. Its autograd nodes keep the map as `linear`."""

    @staticmethod
    def forward(x: Tensor, linear: LinearMap) -> Tensor:
        result = linear.run(x)
        # Autograd forbids in-place ops on a view that a Function returns.
        return result.clone() if result is x else result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.linear = inputs[1]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor, None]:
        return ctx.linear.transposed(cotangents[0]), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return ctx.linear(tangents[0])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int, None], *args: Any) -> Any:
        x, linear = args
        return linear.batched(x, in_dims[0])


def mark(marker: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Returns `x`, passed through `marker` if a step is being traced."""
    return _Mark(marker)(x) if is_tracing() else x


@dataclass(frozen=True)
class _Mark(LinearMap):
    marker: Callable[[Tensor], Tensor]

    def run(self, x: Tensor) -> Tensor:
        return self.marker(x)

    def transposed(self, cotangent: Tensor) -> Tensor:
        return cotangent


@dataclass(frozen=True)
class AxisSum(LinearMap):
    axis: Axis

    def run(self, x: Tensor) -> Tensor:
        return self.axis.all_reduce(x, "sum")

    def transposed(self, cotangent: Tensor) -> Tensor:
        return self(cotangent)


@dataclass(frozen=True)
class AxisGather(LinearMap):
    axis: Axis

    def run(self, x: Tensor) -> Tensor:
        return self.axis.all_gather(x)

    def transposed(self, cotangent: Tensor) -> Tensor:
        return AxisSumScatter(self.axis)(cotangent)

    def batched(self, x: Tensor, dim: int) -> tuple[Tensor, int]:
        return self(x), dim + 1


@dataclass(frozen=True)
class AxisSumScatter(LinearMap):
    axis: Axis

    def run(self, x: Tensor) -> Tensor:
        return self.axis.reduce_scatter(x)

    def transposed(self, cotangent: Tensor) -> Tensor:
        return AxisGather(self.axis)(cotangent)

    def batched(self, x: Tensor, dim: int) -> tuple[Tensor, int]:
        return self(x.movedim(dim, 1)), 0


@dataclass(frozen=True)
class AxisAllToAll(LinearMap):
    axis: Axis

    def run(self, x: Tensor) -> Tensor:
        return self.axis.all_to_all(x)

    def transposed(self, cotangent: Tensor) -> Tensor:
        return self(cotangent)

    def batched(self, x: Tensor, dim: int) -> tuple[Tensor, int]:
        return self(x.movedim(dim, 1)), 1


@dataclass(frozen=True)
class AxisPermute(LinearMap):
    axis: Axis
    pairs: tuple[tuple[int, int], ...]

    def run(self, x: Tensor) -> Tensor:
        return self.axis.permute(x, self.pairs)

    def transposed(self, cotangent: Tensor) -> Tensor:
        return AxisPermute(self.axis, tuple((target, source) for source, target in self.pairs))(cotangent)


@dataclass(frozen=True)
class AxisMax:
    """The elementwise maximum over some axes. Ranks that tie share the gradient, as in `torch.amax`."""

    axes: tuple[Axis, ...]

    def __call__(self, x: Tensor) -> Tensor:
        return apply(_MaxFunction, x, self) if is_transformed(x) else self.run(x)

    def run(self, x: Tensor) -> Tensor:
        for axis in self.axes:
            x = axis.all_reduce(x, "max")
        return x

    def total(self, x: Tensor) -> Tensor:
        for axis in self.axes:
            x = AxisSum(axis)(x)
        return x

    def share(self, x: Tensor, maximum: Tensor) -> Tensor:
        attains = (x == maximum).to(x.dtype)
        return attains / self.total(attains)


class _MaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, maximum: AxisMax) -> Tensor:
        result = maximum.run(x)
        return result.clone() if result is x else result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        x, ctx.maximum = inputs
        ctx.save_for_backward(x, output)
        ctx.save_for_forward(x, output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor, None]:
        return ctx.maximum.total(cotangents[0]) * ctx.maximum.share(*ctx.saved_tensors), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return ctx.maximum.total(tangents[0] * ctx.maximum.share(*ctx.saved_tensors))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int, None], *args: Any) -> Any:
        x, maximum = args
        return maximum(x), in_dims[0]
