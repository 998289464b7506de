"""Runs the body of a `shard_map` on local pieces: the part of it that needs no process group.

Inside the body every rank has its own copy of a replicated value, and its own cotangent for it. So a
replicated result hands each rank an equal share of its cotangent, and a replicated argument's gradient is the
sum of the ranks'. A closed-over tensor is a replicated argument in all but name. It is told from the body's
own tensors by the age of its autograd node.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from fshard.compat.tensors import innermost, layers, next_node_number, node_number, tangents, transform_level
from fshard.compat.tracing import no_function_modes
from fshard.errors import TraceError
from fshard.ir import MeshShape, Place
from fshard.ir.graph import map_arguments
from fshard.ir.groups import Axis, bind_axes
from fshard.ir.place import Dims, checked_dims, even_dims, spread, under_batch
from fshard.manual import ops
from fshard.manual.linear import LinearMap
from fshard.trees import Path, flatten

_CURRENT: ContextVar["Body | None"] = ContextVar("fshard_body", default=None)
_ABOUT_THE_OBJECT = frozenset(
    {"grad", "backward", "requires_grad_", "retain_grad", "register_hook", "__set__"}
)
_VIEW_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})


class Boundary(ABC):
    """Turns global tensors into local pieces and back: in a trace, or between real ranks."""

    mesh: MeshShape

    @property
    @abstractmethod
    def axes(self) -> Mapping[str, Axis]: ...

    @abstractmethod
    def index(self, name: str) -> Tensor:
        """Returns this rank's position on an axis."""

    @abstractmethod
    def enter(self, x: Tensor, dims: Dims) -> Tensor:
        """Returns this rank's piece of `x`."""

    @abstractmethod
    def leave(self, x: Tensor, dims: Dims, summed: bool, distributed: bool) -> Tensor:
        """Returns the tensor that the pieces `x` make up, as a DTensor if `distributed`.

        Along an axis that splits nothing they are `summed`, or else are all the same.
        """

    def check_results(
        self, results: Sequence[tuple[str, Tensor, Dims]], others: Mapping[str, object]
    ) -> None:
        """Raises if named tensors can't leave as their specs say, or the `others` differ between ranks.

        In a trace, propagation does this.
        """
        return


@dataclass(frozen=True)
class _Enter(LinearMap):
    boundary: Boundary
    dims: Dims
    distributed: bool = False  # the argument is a DTensor, so its gradient must be one

    def run(self, x: Tensor) -> Tensor:
        return self.boundary.enter(x, self.dims)

    def transposed(self, cotangent: Tensor) -> Tensor:
        return _Leave(self.boundary, self.dims, self.distributed, summed=True)(cotangent)

    def batched(self, x: Tensor, dim: int) -> tuple[Tensor, int]:
        return replace(self, dims=under_batch(self.dims))(x.movedim(dim, 0)), 0


@dataclass(frozen=True)
class _Leave(LinearMap):
    boundary: Boundary
    dims: Dims
    distributed: bool = False
    summed: bool = False

    def run(self, x: Tensor) -> Tensor:
        return self.boundary.leave(x, self.dims, self.summed, self.distributed)

    def transposed(self, cotangent: Tensor) -> Tensor:
        local = _Enter(self.boundary, self.dims, self.distributed)(cotangent)
        copies = self.boundary.mesh.count(axis for axis, dim in enumerate(self.dims) if dim < 0)
        return local if self.summed or copies == 1 else local / copies

    def batched(self, x: Tensor, dim: int) -> tuple[Tensor, int]:
        return replace(self, dims=under_batch(self.dims))(x.movedim(dim, 0)), 0


@dataclass(frozen=True)
class _TracedAxis:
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
    """A mesh as a traced body sees it: every crossing and every collective becomes an op in the graph."""

    mesh: MeshShape
    device: torch.device

    @property
    def axes(self) -> Mapping[str, Axis]:
        return {
            name: _TracedAxis(name, size) for name, size in zip(self.mesh.names, self.mesh.sizes, strict=True)
        }

    def index(self, name: str) -> Tensor:
        return ops.axis_index(name, self.axes[name].size, self.device)

    def enter(self, x: Tensor, dims: Dims) -> Tensor:
        return ops.enter(x, self.mesh.names, dims, self.mesh.sizes)

    def leave(self, x: Tensor, dims: Dims, summed: bool, distributed: bool) -> Tensor:
        return ops.leave(x, self.mesh.names, dims, self.mesh.sizes, summed)


def current_body() -> "Body | None":
    return _CURRENT.get()


class Body(TorchFunctionMode):
    """A running body. Each differentiable tensor from outside passes through a `_Capture` as it is used."""

    def __init__(self, boundary: Boundary) -> None:
        super().__init__()
        self.boundary = boundary
        self.running = False
        self._level = transform_level()
        self._first_node = next_node_number()
        self._entered: dict[int, tuple[Tensor, Tensor]] = {}
        self._own_leaves: dict[int, Tensor] = {}

    @contextmanager
    def run(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        self.running = True
        try:
            # Nodes are numbered by thread, so a backward pass inside the body must stay on this one.
            with bind_axes(self.boundary.axes), torch.autograd.set_multithreading_enabled(False), self:
                yield
        finally:
            self.running = False
            self._entered.clear()
            _CURRENT.reset(token)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if _reads_values(func):
            args = tuple(self._localize_all(arg) for arg in args)
            kwargs = {name: self._localize_all(arg) for name, arg in kwargs.items()}
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and (kwargs.get("requires_grad") or _name(func) == "requires_grad_"):
            self._own_leaves[id(result)] = result
        return result

    def localize(self, x: Tensor) -> Tensor:
        """Returns `x` as a value of the body."""
        if not (torch.is_grad_enabled() and self._is_from_outside(x)):
            return x
        with no_function_modes():  # or this mode would see the capture, and capture its argument again
            if transform_level() != self._level:
                return _Capture(self)(x)
            if id(x) not in self._entered:
                self._entered[id(x)] = x, _Capture(self)(x)
        return self._entered[id(x)][1]

    def check_closed(self, results: Iterable[Tensor]) -> None:
        """Raises if a gradient could leave the body without being summed."""
        carried = (y for x in results for y in (x, *tangents(x, self._level)))
        pending = [layer.grad_fn for x in carried for layer in layers(x, self._level) if layer.grad_fn]
        seen = set(pending)
        while pending:
            node = pending.pop()
            if isinstance(getattr(node, "linear", None), (_Enter, _Capture)) and self._is_own(node):
                continue
            if not self._is_own(node) and id(getattr(node, "variable", None)) not in self._own_leaves:
                raise TraceError(
                    "shard_map's body closes over a tensor that needs a gradient, and hands it straight to a "
                    "custom autograd.Function or a backward pass, where fshard can't sum that gradient over "
                    "the ranks. Pass the tensor as an argument, with the spec Place()."
                )
            fresh = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
            seen |= fresh
            pending += fresh

    def _localize_all(self, argument: object) -> object:
        plain = isinstance(argument, Tensor) or type(argument) in (list, tuple)
        return map_arguments(argument, Tensor, self.localize) if plain else argument

    def _is_own(self, node: Node) -> bool:
        return self._first_node <= node_number(node) < next_node_number()

    def _is_from_outside(self, x: Tensor) -> bool:
        tracked = next((layer for layer in layers(x, self._level) if layer.requires_grad), None)
        if tracked is None:
            return any(map(self._is_from_outside, tangents(x, self._level)))
        return not (self._is_own(tracked.grad_fn) if tracked.grad_fn else id(tracked) in self._own_leaves)


@dataclass(frozen=True)
class _Capture(LinearMap):
    """A replicated `_Enter`. To a gradient that is taken inside the body, the value is already local."""

    body: Body

    @property
    def _enter(self) -> _Enter:
        return _Enter(self.body.boundary, (-1,) * self.body.boundary.mesh.ndim)

    def run(self, x: Tensor) -> Tensor:
        return self._enter.run(x)

    def transposed(self, cotangent: Tensor) -> Tensor:
        return cotangent if self.body.running else self._enter.transposed(cotangent)


def _name(func: object) -> str:
    return getattr(func, "__name__", "")


def _reads_values(func: object) -> bool:
    if _name(func) == "__get__":
        return _name(getattr(func, "__self__", None)) in _VIEW_PROPERTIES
    return _name(func) not in _ABOUT_THE_OBJECT


def run_body(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    boundary: Boundary,
    in_specs: object,
    out_specs: object,
    *,
    dtensors: bool,
) -> Any:
    """Runs `fn` on the pieces of its arguments, and joins its results. With `dtensors`, splits stay."""
    mesh = boundary.mesh
    if len(args) == 1 and not isinstance(in_specs, (tuple, list)):
        in_specs = (in_specs,)
    leaves, structure = flatten((args, dict(kwargs)))
    places = spread(in_specs, args, "shard_map's in_specs")
    places += [None] * (len(leaves) - len(places))
    entries = {
        index: even_dims(x, place or Place(), mesh, _describe("argument", path[1:]))
        for index, (x, place, path) in enumerate(zip(leaves, places, structure.paths(), strict=True))
        if isinstance(x, Tensor)
    }

    body = Body(boundary)
    for index, dims in entries.items():
        leaves[index] = _Enter(boundary, dims, isinstance(innermost(leaves[index]), DTensor))(leaves[index])
    local_args, local_kwargs = structure.unflatten(leaves)
    with body.run():
        returned = fn(*local_args, **local_kwargs)
        results, structure = flatten(returned)
        results = [body.localize(x) if isinstance(x, Tensor) else x for x in results]

    exits, others = {}, {}
    places = spread(out_specs, returned, "shard_map's out_specs")
    for index, (x, place, path) in enumerate(zip(results, places, structure.paths(), strict=True)):
        what = _describe("result", path)
        if isinstance(x, Tensor):
            exits[index] = what, x, checked_dims(x, place or Place(), mesh, what)
        else:
            others[what] = x
    body.check_closed(x for _, x, _ in exits.values())
    boundary.check_results(list(exits.values()), others)
    for index, (_, x, dims) in exits.items():
        results[index] = _Leave(boundary, dims, dtensors and max(dims) >= 0)(x)
    return structure.unflatten(results)


def _describe(kind: str, path: Path) -> str:
    return f"shard_map's {kind} {'.'.join(path)}".rstrip()
