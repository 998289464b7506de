"""The way into a `shard_map` body and the way out, and their transposes.

Inside the body every rank has its own copy of a replicated value, and its own cotangent for it. So
a replicated result hands each rank an equal share of its cotangent, and a replicated argument's
gradient is the sum of the ranks'.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from fshard.axes import Axis
from fshard.layout import MeshShape
from fshard.manual.linear import LinearMap
from fshard.manual.specs import Dims, under_batch


class Boundary(ABC):
    """Turns global tensors into local pieces and back: in a trace, or between real ranks."""

    mesh: MeshShape

    @property
    @abstractmethod
    def axes(self) -> Mapping[str, Axis]: ...

    @abstractmethod
    def index(self, name: str) -> Tensor:
        """This rank's position on an axis."""

    @abstractmethod
    def enter(self, x: Tensor, dims: Dims) -> Tensor:
        """This rank's piece of `x`."""

    @abstractmethod
    def leave(self, x: Tensor, dims: Dims, summed: bool, distributed: bool) -> Tensor:
        """The tensor that the pieces `x` make up, as a DTensor if `distributed`.

        Along an axis that splits nothing they are `summed`, or else are all the same.
        """

    def check_results(
        self, results: Sequence[tuple[str, Tensor, Dims]], others: Mapping[str, object]
    ) -> None:
        """Raise if named tensors can't leave as their specs say, or the `others` differ between ranks.

        In a trace, propagation does this.
        """
        return


@dataclass(frozen=True)
class Enter(LinearMap):
    boundary: Boundary
    dims: Dims
    distributed: bool = False  # the argument is a DTensor, so its gradient must be one

    def run(self, x: Tensor) -> Tensor:
        return self.boundary.enter(x, self.dims)

    def transposed(self, cotangent: Tensor) -> Tensor:
        return Leave(self.boundary, self.dims, self.distributed, summed=True)(cotangent)

    def batched(self, x: Tensor, dim: int) -> tuple[Tensor, int]:
        return replace(self, dims=under_batch(self.dims))(x.movedim(dim, 0)), 0


@dataclass(frozen=True)
class Leave(LinearMap):
    boundary: Boundary
    dims: Dims
    distributed: bool = False
    summed: bool = False

    def run(self, x: Tensor) -> Tensor:
        return self.boundary.leave(x, self.dims, self.summed, self.distributed)

    def transposed(self, cotangent: Tensor) -> Tensor:
        local = Enter(self.boundary, self.dims, self.distributed)(cotangent)
        copies = self.boundary.mesh.count(axis for axis, dim in enumerate(self.dims) if dim < 0)
        return local if self.summed or copies == 1 else local / copies

    def batched(self, x: Tensor, dim: int) -> tuple[Tensor, int]:
        return replace(self, dims=under_batch(self.dims))(x.movedim(dim, 0)), 0
