"""Makes device meshes, and reads those that the user made."""

import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout
from torch.distributed.device_mesh import DeviceMesh

from fshard.compat.distributed import group_timeout
from fshard.errors import MeshError, warn
from fshard.errors.arguments import checks_arguments
from fshard.ir import MeshShape
from fshard.runtime.ranks.world import (
    DEFAULT_TIMEOUT,
    default_device_type,
    idle_gpus,
    new_group,
    open_channel,
    select_device,
    start_world,
    warn_of_separate_tasks,
    world_size,
)


@checks_arguments()
def make_mesh(
    device: str | torch.device | None = None, timeout: float | timedelta | None = None, **axes: int
) -> DeviceMesh:
    """Returns a mesh over all ranks, with the named axes in order. One size may be -1, for all that are left.

    It uses the existing process group, else torchrun's environment, else this process alone. The
    device defaults to CUDA where each rank has a GPU. A collective on any axis waits for `timeout`
    (seconds): by default 10 minutes, or the timeout that was chosen for the existing group.

    >>> print(mesh_shape(make_mesh("cpu", dp=-1, tp=1)))
    (dp=1, tp=1)
    """
    if not dist.is_initialized():
        warn_of_separate_tasks()
    shape = fit_axes(axes, world_size())
    limit = _as_timeout(timeout)
    target = _as_device(device)
    if device is None and (idle := idle_gpus()):
        warn(f"The mesh is on the CPU. {idle}. If the CPU is what you want, pass 'cpu' to make_mesh.")
    if dist.is_initialized():
        if f"{target.type}:" not in dist.get_backend_config():
            raise MeshError(
                f"The process group ({dist.get_backend_config()}) has no backend for {target.type}. "
                "Start it with backend='cpu:gloo,cuda:nccl', or let make_mesh start it."
            )
        select_device(target)
    else:
        start_world(None if device is None else target, limit)
    open_channel(limit)
    ranks = torch.arange(world_size(), dtype=torch.int, device="cpu").view(shape.sizes)
    groups = [group_along(ranks, [axis], limit) for axis in range(shape.ndim)]
    return DeviceMesh.from_group(groups, target.type, ranks, mesh_dim_names=shape.names)


def fit_axes(axes: Mapping[str, int], ranks: int) -> MeshShape:
    """Returns the shape that `axes` give to `ranks` ranks, with a size of -1 filled in.

    >>> print(fit_axes({"dp": -1, "tp": 2}, 8))
    (dp=4, tp=2)
    """
    asked = MeshShape(tuple(axes), tuple(axes.values()))
    if not axes:
        raise MeshError("A mesh needs at least one named axis, as in make_mesh(dp=-1).")
    if any(type(size) is not int or (size < 1 and size != -1) for size in asked.sizes):
        raise MeshError(f"The sizes of the mesh {asked} must be positive integers, or -1 for the rest.")
    if asked.sizes.count(-1) > 1:
        raise MeshError(f"Only one size of the mesh {asked} may be -1.")
    known = abs(math.prod(asked.sizes))
    sizes = tuple(ranks // known if size == -1 else size for size in asked.sizes)
    if math.prod(sizes) != ranks:
        needs = f"a multiple of {known}" if -1 in asked.sizes else str(known)
        raise MeshError(
            f"The mesh {asked} needs {needs} ranks, but the world has {ranks}. Change its sizes, or start "
            f"the ranks with fshard.launch(fn, {known}) or torchrun --nproc-per-node {known}."
        )
    return MeshShape(asked.names, sizes)


def mesh_shape(mesh: DeviceMesh) -> MeshShape:
    """Returns the names and sizes of the mesh's axes."""
    if not isinstance(mesh, DeviceMesh):
        raise MeshError(f"Expected a DeviceMesh, such as make_mesh(dp=-1), but got {type(mesh).__name__}.")
    if not mesh.mesh_dim_names:
        raise MeshError(
            f"The mesh of shape {tuple(mesh.shape)} has unnamed axes. "
            "Pass mesh_dim_names when building it, or use make_mesh(dp=-1)."
        )
    return MeshShape(tuple(mesh.mesh_dim_names), tuple(mesh.shape))


def mesh_device(mesh: DeviceMesh) -> torch.device:
    """Returns the device on which this rank keeps its tensors."""
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())


def mesh_timeout(mesh: DeviceMesh) -> timedelta:
    """Returns how long the mesh's collectives wait for a rank."""
    return group_timeout(mesh.get_group(0)) or DEFAULT_TIMEOUT


def _as_device(device: str | torch.device | None) -> torch.device:
    try:
        return torch.device(default_device_type() if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise MeshError(f"{device!r} is not a device. Pass 'cpu' or 'cuda', and the axes by name.") from error


def _as_timeout(timeout: float | timedelta | None) -> timedelta:
    if timeout is None:
        chosen = group_timeout(_world()) if dist.is_initialized() else None
        return DEFAULT_TIMEOUT if chosen is None or chosen == default_pg_timeout else chosen
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise MeshError(f"The timeout must be a positive number of seconds or a timedelta, not {timeout!r}.")
    return timedelta(seconds=seconds)


def _world() -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.group.WORLD)


def group_along(ranks: torch.Tensor, axes: Sequence[int], timeout: timedelta) -> dist.ProcessGroup:
    """Returns this rank's group along `axes` of a grid of the whole world, which must all call it.

    `DeviceMesh` would make one that waits 30 minutes regardless.
    """
    size = math.prod(ranks.shape[axis] for axis in axes)
    rows: list[list[int]] = ranks.movedim(list(axes), list(range(-len(axes), 0))).reshape(-1, size).tolist()
    if len(rows) == 1 and group_timeout(_world()) in (timeout, None):
        return _world()
    groups = [new_group(row, timeout) for row in rows]
    return next(group for group, row in zip(groups, rows, strict=True) if dist.get_rank() in row)
