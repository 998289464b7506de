"""The collectives and memory of a rule's handler or the chunked loss, from a run on meta tensors."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fshard.axes import bind_axes
from fshard.compat.bindings import binding
from fshard.compat.functorch import innermost
from fshard.graph import find, map_call, op_name
from fshard.kernels import LINEAR_CROSS_ENTROPY
from fshard.layout import MeshShape, spell
from fshard.lower.handlers import Handled
from fshard.lower.program import Call, Collective, Kind, Var


def collectives_of(call: Call, mesh: MeshShape) -> Sequence[Collective]:
    return _rehearse(call, mesh)[0] if isinstance(call.fn, Handled) else call.collectives


def workspace_of(call: Call, mesh: MeshShape) -> int:
    """The most bytes that a call holds beyond its inputs and results. An ATen op's are not known."""
    if not isinstance(call.fn, Handled) and call.fn is not LINEAR_CROSS_ENTROPY:
        return 0
    return max(_rehearse(call, mesh)[1] - sum(var.nbytes for var in call.outs if var is not None), 0)


def _rehearse(call: Call, mesh: MeshShape) -> tuple[list[Collective], int]:
    """The call's collectives, and the peak of the memory that it allocates."""
    found: list[Collective] = []
    reason = f"in the handler for {op_name(call.fn.op.target if isinstance(call.fn, Handled) else call.fn)}"
    axes = {
        name: _Recorder(name, size, found, reason, call.origin.source)
        for name, size in zip(mesh.names, mesh.sizes, strict=True)
    }
    args, kwargs = map_call(
        call.args, call.kwargs, Var, lambda var: torch.empty(var.shape, dtype=var.dtype, device="meta")
    )
    meter = _Meter([*find([args, *kwargs.values()], Tensor)])
    # A handler that reads values can't finish on meta tensors. The plan has what it did before.
    with bind_axes(axes), meter, contextlib.suppress(RuntimeError):
        binding(call.fn, args)(*args, **kwargs)
    return found, meter.peak


class _Meter(TorchFunctionMode):
    """Finds the most bytes at once in the tensors that torch calls return, apart from `inputs`."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._given = {x.untyped_storage() for x in inputs}
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        made = map(innermost, find([result], Tensor))
        self._live.update(x.untyped_storage() for x in made if x.is_meta and x.layout is torch.strided)
        self.peak = max(self.peak, sum(each.nbytes() for each in self._live if each not in self._given))
        return result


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
