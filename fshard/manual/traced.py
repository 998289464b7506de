"""A mesh as a traced `shard_map` body sees it: every collective becomes an op in the graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fshard.axes import Axis
from fshard.errors import TraceError
from fshard.layout import MeshShape
from fshard.manual import ops
from fshard.manual.boundary import Boundary
from fshard.manual.specs import Dims


@dataclass(frozen=True)
class TracedAxis:
    name: str
    size: int

    @property
    def index(self) -> int:
        raise TraceError(f"One trace serves every rank, so use axis_index({self.name!r}), which is a tensor.")

    def all_reduce(self, x: Tensor, kind: str) -> Tensor:
        return ops.all_reduce(x, self.name, self.size, kind)

    def all_gather(self, x: Tensor) -> Tensor:
        return ops.all_gather(x, self.name, self.size)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return ops.reduce_scatter(x, self.name, self.size)

    def all_to_all(self, x: Tensor) -> Tensor:
        return ops.all_to_all(x, self.name, self.size)

    def permute(self, x: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        sources, targets = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        return ops.permute(x, self.name, self.size, sources, targets)


@dataclass(frozen=True)
class TracedBoundary(Boundary):
    mesh: MeshShape
    device: torch.device

    @property
    def axes(self) -> Mapping[str, Axis]:
        return {
            name: TracedAxis(name, size) for name, size in zip(self.mesh.names, self.mesh.sizes, strict=True)
        }

    def index(self, name: str) -> Tensor:
        return ops.axis_index(name, self.axes[name].size, self.device)

    def enter(self, x: Tensor, dims: Dims) -> Tensor:
        return ops.enter(x, self.mesh.names, dims, self.mesh.sizes)

    def leave(self, x: Tensor, dims: Dims, summed: bool, distributed: bool) -> Tensor:
        return ops.leave(x, self.mesh.names, dims, self.mesh.sizes, summed)
