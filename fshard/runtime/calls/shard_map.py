"""`shard_map`. Inside a step it is traced; alone it runs eagerly, between the real ranks."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from fshard.capture import is_tracing
from fshard.capture.signature import spell_static
from fshard.compat.tensors import innermost, make_dtensor, transform_level, untransformed
from fshard.errors import MeshError, PolicyError, TraceError
from fshard.errors.arguments import checks_arguments
from fshard.ir import WHOLE, Layout, MeshShape, Pending, Shape, from_placements, spell
from fshard.ir.groups import Axis
from fshard.ir.place import Dims, global_shape
from fshard.manual.body import Boundary, TracedBoundary, current_body, run_body
from fshard.planner import AbstractMesh
from fshard.runtime.calls.watch import code_on_cpu
from fshard.runtime.ranks.comm import Communicator, communicator
from fshard.runtime.ranks.control import digest
from fshard.runtime.ranks.groups import MeshAxis, SoloGroup
from fshard.runtime.ranks.mesh import mesh_device, mesh_shape
from fshard.runtime.ranks.signals import uninterrupted
from fshard.runtime.tensors.checksums import checksum
from fshard.runtime.tensors.relayout import copied_into
from fshard.runtime.tensors.values import local_held, spec_held
from fshard.trees import flatten

P = ParamSpec("P")
R = TypeVar("R")

_ULPS = 8  # by which copies of one value may differ: not every GPU kernel is deterministic

_alone: ContextVar[bool | None] = ContextVar("fshard_alone", default=None)


@contextmanager
def on_whole_values(alone: bool) -> Iterator[None]:
    """Makes each `shard_map` return plain tensors. If `alone`, its axes have only this rank."""
    token = _alone.set(alone)
    try:
        yield
    finally:
        _alone.reset(token)


@checks_arguments("fn")
def shard_map(
    fn: Callable[P, R], mesh: DeviceMesh | AbstractMesh, in_specs: object, out_specs: object
) -> Callable[P, R]:
    """Makes `fn` run on each rank's pieces of its arguments, and joins the pieces that it returns.

    `fn` communicates through `psum` and the other collectives. The result works alone and inside a
    step given to `shard`, and under `grad` and `vmap`. Alone, it takes whole plain tensors or sharded
    ones, and returns a split result as a `DTensor`, or whole under a `torch.func` transform.

    Args:
        in_specs: A `Place`, or a tree prefix of the positional arguments. Splits must be even.
            Keyword arguments, and tensors that `fn` closes over, are replicated.
        out_specs: A `Place`, or a tree prefix of the result. Along an axis that doesn't split it, a
            result must be the same on every rank.

    >>> from fshard import Place, make_mesh, psum
    >>> total = shard_map(lambda x: psum(x.sum(), "dp"), make_mesh("cpu", dp=-1), Place(dp=Shard(0)), Place())
    >>> total(torch.arange(4))
    tensor(6)
    """
    traced = (
        TracedBoundary(mesh.shape, mesh.device)
        if isinstance(mesh, AbstractMesh)
        else TracedBoundary(mesh_shape(mesh), mesh_device(mesh))
    )
    checked: set[tuple[str, ...]] = set()

    @functools.wraps(fn, updated=())
    @uninterrupted()
    def mapped(*args: P.args, **kwargs: P.kwargs) -> R:
        if current_body() is not None:
            raise TraceError(
                "shard_map was called inside another shard_map, whose body is already local on every axis. "
                "Call the inner function directly."
            )
        boundary: Boundary
        if _alone.get():
            boundary = _SoloBoundary(traced.mesh.names, traced.device)
        elif is_tracing():
            boundary = traced
        elif isinstance(mesh, AbstractMesh):
            raise MeshError(
                f"{mesh} has no devices, so it serves only a step's .plan(). Use make_mesh to run."
            )
        else:
            boundary = _RankBoundary(communicator(mesh))
            boundary.check_arguments((args, kwargs), checked)
        dtensors = not is_tracing() and transform_level() == 0 and _alone.get() is None
        result: R = run_body(fn, args, kwargs, boundary, in_specs, out_specs, dtensors=dtensors)
        return result

    return mapped


class _SoloBoundary(Boundary):
    """A mesh of one rank, whose body takes whole values."""

    def __init__(self, names: tuple[str, ...], device: torch.device) -> None:
        self.mesh, self._device = MeshShape(names, (1,) * len(names)), device

    @property
    def axes(self) -> Mapping[str, Axis]:
        return {name: MeshAxis(SoloGroup(), name) for name in self.mesh.names}

    def index(self, name: str) -> Tensor:
        return torch.zeros((), dtype=torch.int64, device=self._device)

    def enter(self, x: Tensor, dims: Dims) -> Tensor:
        return x.clone()

    def leave(self, x: Tensor, dims: Dims, summed: bool, distributed: bool) -> Tensor:
        return x.clone()


class _RankBoundary(Boundary):
    """Takes tensors into and out of a body that runs eagerly."""

    def __init__(self, comm: Communicator) -> None:
        self.comm, self.mesh = comm, comm.shape

    @property
    def axes(self) -> Mapping[str, Axis]:
        return self.comm.axes

    def index(self, name: str) -> Tensor:
        return torch.full((), self.axes[name].index, dtype=torch.int64, device=self.comm.device)

    def enter(self, x: Tensor, dims: Dims) -> Tensor:
        shape, spec = tuple(x.shape), spec_held(x)
        if spec is not None and spec.comm.mesh != self.comm.mesh:
            raise MeshError(
                f"shard_map runs on the mesh {self.mesh}, but was given {spec}, which is on another. "
                "Use one mesh, or gather the value first."
            )
        source = spec.layout if spec else Layout.whole(self.mesh)
        local = local_held(x).to(self.comm.device)
        return copied_into(local, shape, source, _layout(shape, dims, self.mesh), self.comm)

    def leave(self, x: Tensor, dims: Dims, summed: bool, distributed: bool) -> Tensor:
        shape = global_shape(x, dims, self.mesh.sizes)
        split = source = _layout(shape, dims, self.mesh)
        for axis, state in enumerate(split.states):
            if summed and state is WHOLE and self.mesh.sizes[axis] > 1:
                source = source.on(axis, Pending())
        target = split if distributed else Layout.whole(self.mesh)
        moved = copied_into(x.to(self.comm.device), shape, source, target, self.comm)
        return make_dtensor(moved, self.comm.mesh, _placements(dims), shape) if distributed else moved

    def check_arguments(self, arguments: Any, checked: set[tuple[str, ...]]) -> None:
        """Compares the ranks' signatures and 0-d tensors and, for a new signature, all plain tensors."""
        leaves, structure = flatten(arguments)
        paths = (".".join(path[1:]) for path in structure.paths())
        tensors = [
            (path, innermost(x)) for path, x in zip(paths, leaves, strict=True) if isinstance(x, Tensor)
        ]
        signature = tuple(f"argument {path} as {spec_held(x) or _spelled(x)}" for path, x in tensors)
        with untransformed():
            scalars = code_on_cpu([x for _, x in tensors if x.ndim == 0 and spec_held(x) is None])
            unseen = int(signature not in checked)
            new, _ = self.comm.control.agree("shard_map", signature, flag=unseen, detail=scalars)
            if new and self.comm.control.size > 1:
                plain = ((path, x) for path, x in tensors if spec_held(x) is None)
                self.comm.control.agree(
                    "shard_map", [f"checksum {checksum(x):08x} for argument {p}" for p, x in plain]
                )
        checked.add(signature)

    def check_results(
        self, results: Sequence[tuple[str, Tensor, Dims]], others: Mapping[str, object]
    ) -> None:
        replicated = [
            (what, x, name)
            for what, x, dims in results
            for name, dim in zip(self.mesh.names, dims, strict=True)
            if dim < 0 and self.axes[name].size > 1
        ]
        with untransformed():
            shapes = [f"{what} as {_spelled(innermost(x))}" for what, x, _ in results]
            self._check_alike(shapes, {what: spell_static(value) for what, value in others.items()})
            varying = [n for n, (_, x, name) in enumerate(replicated, 1) if self._varies(innermost(x), name)]
            found, _ = self.comm.control.agree("shard_map's results", (), flag=max(varying, default=0))
        if found:
            what, x, name = replicated[found - 1]
            raise PolicyError(
                f"{what} is {_spelled(x)} and varies along {name!r}, but out_specs calls it replicated. "
                f"Reduce it with psum or pmean, or split it, as in Place({name}=Shard(0)). "
                f"The mesh is {self.mesh}."
            )

    def _check_alike(self, shapes: Sequence[str], values: dict[str, str]) -> None:
        control, what = self.comm.control, "shard_map's results"
        differ, _ = control.agree(what, [*shapes, *values], detail=digest("\n".join(values.values())))
        for rank, theirs in enumerate(shared := control.share(values, what) if differ else []):
            for name, value in theirs.items():
                if value != shared[0][name]:
                    raise PolicyError(
                        f"{name} is a Python value that differs between ranks: {shared[0][name]} on rank 0, "
                        f"and {value} on rank {rank}. Return it as a tensor, which out_specs can split, or "
                        "reduce it first with psum or pmean."
                    )

    def _varies(self, x: Tensor, name: str) -> bool:
        copies = self.axes[name].all_gather(x.detach().to(self.comm.device))
        inexact = x.is_floating_point() or x.is_complex()
        tolerance = _ULPS * torch.finfo(x.dtype).eps if inexact and x.itemsize > 2 else 0
        same = (
            torch.isclose(copies, copies[:1], tolerance, 0, equal_nan=True)
            if inexact
            else copies == copies[:1]
        )
        return not bool(same.all())


def _spelled(x: Tensor) -> str:
    return spell(tuple(x.shape), x.dtype)


def _placements(dims: Dims) -> tuple[Shard | Replicate, ...]:
    return tuple(Shard(dim) if dim >= 0 else Replicate() for dim in dims)


def _layout(shape: Shape, dims: Dims, mesh: MeshShape) -> Layout:
    return from_placements(shape, _placements(dims), mesh)
