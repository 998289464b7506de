"""Connects a rank to the rest of its mesh."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fshard.compat.distributed import group_timeout
from fshard.errors import MeshError
from fshard.ir import Coords
from fshard.ir.groups import Axis, Group
from fshard.runtime.ranks.control import ControlPlane
from fshard.runtime.ranks.gloo import CONTROL_TAG, DATA_TAG, PairwiseGroup
from fshard.runtime.ranks.groups import MeshAxis, SoloGroup
from fshard.runtime.ranks.mesh import group_along, mesh_device, mesh_shape, mesh_timeout
from fshard.runtime.ranks.nccl import NativeGroup
from fshard.runtime.ranks.progress import CountedGroup
from fshard.runtime.ranks.world import DEFAULT_TIMEOUT, channel, new_group


class Communicator:
    """The groups of one mesh. Get it from `communicator`."""

    def __init__(self, mesh: DeviceMesh) -> None:
        coords = mesh.get_coordinate()
        if coords is None:
            raise MeshError(f"Rank {dist.get_rank()} is not in {mesh}. Use a mesh that holds this rank.")
        self.mesh = mesh
        self.shape = mesh_shape(mesh)
        self.device = mesh_device(mesh)
        self.timeout = mesh_timeout(mesh)
        self.coords: Coords = tuple(coords)
        self._grid = mesh.mesh.clone()
        self.holds_first = 0 in self.ranks(range(self.shape.ndim))  # of the whole process group
        self._groups: dict[tuple[int, ...], Group] = {}
        self._pairwise: list[PairwiseGroup] = []
        self._started: set[tuple[int, ...]] = set()

    def ranks(self, axes: Sequence[int]) -> list[int]:
        """Returns the global ranks that differ from this one only along `axes`, in row-major order."""
        index = tuple(slice(None) if axis in axes else at for axis, at in enumerate(self.coords))
        ranks: list[int] = self._grid[index].flatten().tolist()
        return ranks

    def group(self, axes: tuple[int, ...]) -> Group:
        """Returns the group along ascending `axes`. On NCCL, the first use of several is a collective."""
        if axes not in self._groups:
            self._groups[axes] = self._connect(axes)
        return self._groups[axes]

    def prepare_swaps(self, axes: tuple[int, ...]) -> None:
        """Has all of a group's ranks start its NCCL communicator, which two of them can't do alone."""
        if self.device.type != "cpu" and axes not in self._started:
            self._started.add(axes)
            group = self._process_group(axes, self.ranks(axes))
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)

    def _connect(self, axes: tuple[int, ...]) -> Group:
        ranks = self.ranks(axes)
        if len(ranks) == 1:
            return SoloGroup()
        if self.device.type == "cpu" and dist.get_backend() != "fake":
            self._pairwise.append(self._on_gloo(ranks, DATA_TAG))
            return CountedGroup(self._pairwise[-1])
        return CountedGroup(NativeGroup(self._process_group(axes, ranks)))

    def _process_group(self, axes: tuple[int, ...], ranks: list[int]) -> dist.ProcessGroup:
        if ranks != sorted(ranks):
            raise MeshError(
                f"The ranks of {self.mesh} must ascend along every axis. Build it with make_mesh."
            )
        # Each NCCL communicator takes device memory and seconds to start, so use one that exists.
        wide = [axis for axis in axes if self.shape.sizes[axis] > 1]
        if len(wide) == 1:
            return self.mesh.get_group(wide[0])
        if self._grid.numel() == dist.get_world_size():
            return group_along(self._grid, axes, self.timeout)
        return new_group(ranks, self.timeout, members_only=True)

    @cached_property
    def _gloo(self) -> dist.ProcessGroup:
        ranks = sorted(self._grid.flatten().tolist())
        if "gloo" in dist.get_backend_config() or len(ranks) == dist.get_world_size():
            return channel() or _gloo_world(dist.group.WORLD)
        return new_group(ranks, self.timeout, "gloo", members_only=True)

    def _on_gloo(self, ranks: Sequence[int], tag: int) -> PairwiseGroup:
        members = [dist.get_group_rank(self._gloo, rank) for rank in ranks]
        return PairwiseGroup(self._gloo, members, self.timeout, tag)

    @cached_property
    def control(self) -> ControlPlane:
        """The whole mesh, on the CPU: for agreeing before any tensor moves."""
        ranks = self.ranks(range(self.shape.ndim))
        alone = len(ranks) == 1 or dist.get_backend() == "fake"
        return ControlPlane(None if alone else self._on_gloo(ranks, CONTROL_TAG))

    @property
    def store(self) -> dist.Store:
        """The ranks' key-value store, which outlives their connections."""
        return self._gloo.get_group_store()

    def disconnect(self) -> None:
        """Gives up on the mesh for good. Ranks that wait for this one on the CPU get a `MeshError`."""
        if "control" in vars(self):  # making it may take every rank
            self.control.disconnect()
        for group in self._pairwise:
            group.disconnect()

    @cached_property
    def axes(self) -> Mapping[str, Axis]:
        return {name: MeshAxis(self.group((axis,)), name) for axis, name in enumerate(self.shape.names)}


_COMMUNICATORS: dict[int, Communicator] = {}


def communicator(mesh: DeviceMesh) -> Communicator:
    """Returns the one communicator of `mesh`."""
    if not isinstance(mesh, DeviceMesh):
        raise MeshError(
            f"Expected a DeviceMesh from make_mesh, but got {mesh!r}, which has no ranks to run on."
        )
    if id(mesh) not in _COMMUNICATORS:
        _COMMUNICATORS[id(mesh)] = Communicator(mesh)
    return _COMMUNICATORS[id(mesh)]


def communicator_in_use(mesh: DeviceMesh) -> Communicator | None:
    """Returns the communicator of this mesh or of an equal one, if fshard has made one."""
    equal = (comm for comm in reversed(_COMMUNICATORS.values()) if comm.mesh == mesh)
    return _COMMUNICATORS.get(id(mesh)) or next(equal, None)


def world_control(mesh: DeviceMesh | None) -> ControlPlane:
    """Returns the control plane of the whole process group, if any. It waits as long as `mesh` does."""
    world = dist.group.WORLD
    if world is None or world.size() == 1 or dist.get_backend() == "fake":
        return ControlPlane(None)
    timeout = (group_timeout(world) or DEFAULT_TIMEOUT) if mesh is None else mesh_timeout(mesh)
    return ControlPlane(
        PairwiseGroup(channel() or _gloo_world(world), range(world.size()), timeout, CONTROL_TAG)
    )


@cache
def _gloo_world(world: dist.ProcessGroup) -> dist.ProcessGroup:
    return world if "gloo" in dist.get_backend_config() else new_group(None, DEFAULT_TIMEOUT, "gloo")
