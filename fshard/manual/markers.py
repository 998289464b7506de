"""Identity ops that tell propagation what a value is for."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fshard.manual.linear import LinearMap
from fshard.trace import is_tracing

_LIBRARY = torch.library.Library("fshard", "FRAGMENT")
_LIBRARY.define("settle(Tensor x) -> Tensor", tags=(torch.Tag.pointwise,))
_LIBRARY.impl("settle", torch.clone, "CompositeExplicitAutograd")
_LIBRARY.define("spread(Tensor x) -> Tensor")
_LIBRARY.impl("spread", torch.clone, "CompositeExplicitAutograd")

SETTLE = torch.ops.fshard.settle.default
"""Marks one microbatch's share of a sum, which `full_shard` reduces at once."""

SPREAD = torch.ops.fshard.spread.default
"""Marks a stack of independent problems, whose dim 0 is split over all the mesh's axes."""


def mark(marker: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`x`, through `marker` if a step is being traced."""
    return _Mark(marker)(x) if is_tracing() else x


@dataclass(frozen=True)
class _Mark(LinearMap):
    marker: Callable[[Tensor], Tensor]

    def run(self, x: Tensor) -> Tensor:
        return self.marker(x)

    def transposed(self, cotangent: Tensor) -> Tensor:
        return cotangent
