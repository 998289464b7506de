"""The collectives that a rule's handler issues, found by running it on meta tensors."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fshard.axes import bind_axes
from fshard.graph import op_name
from fshard.layout import MeshShape, spell
from fshard.lower.handlers import Handled
from fshard.lower.program import Call, Collective, Kind


def collectives_of(call: Call, mesh: MeshShape) -> Sequence[Collective]:
    if not isinstance(call.fn, Handled):
        return call.collectives
    found: list[Collective] = []
    reason = f"in the handler for {op_name(call.fn.op.target)}"
    axes = {
        name: _Recorder(name, size, found, reason, call.origin.source)
        for name, size in zip(mesh.names, mesh.sizes, strict=True)
    }
    # A handler that reads values can't finish on meta tensors. The plan lists what it issued before.
    with bind_axes(axes), contextlib.suppress(RuntimeError):
        call.fn(*(torch.empty(var.shape, dtype=var.dtype, device="meta") for var in call.args))
    return found


@dataclass
class _Recorder:
    name: str
    size: int
    found: list[Collective]
    reason: str
    source: str
    index: int = 0

    def _record(self, kind: Kind, x: Tensor, result: Tensor) -> Tensor:
        what, nbytes = spell(tuple(x.shape), x.dtype), max(x.nbytes, result.nbytes)
        self.found.append(Collective(kind, (self.name,), nbytes, self.reason, what, self.source))
        return result

    def all_reduce(self, x: Tensor, kind: str) -> Tensor:
        return self._record("all_reduce", x, x.clone())

    def all_gather(self, x: Tensor) -> Tensor:
        return self._record("all_gather", x, x.new_empty(self.size, *x.shape))

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return self._record("reduce_scatter", x, x.new_empty(x.shape[1:]))

    def all_to_all(self, x: Tensor) -> Tensor:
        return self._record("all_to_all", x, x.clone())

    def permute(self, x: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        return self._record("permute", x, x.clone())
