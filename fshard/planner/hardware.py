"""What a plan is made for: a mesh with no devices, and the rates that turn work into time."""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields

import torch

from fshard.errors import MeshError
from fshard.errors.arguments import checks_arguments
from fshard.ir import MeshShape


@checks_arguments("shape")
@dataclass(frozen=True)
class AbstractMesh:
    shape: MeshShape
    device: torch.device

    def __str__(self) -> str:
        return f"abstract_mesh{self.shape}"


@checks_arguments()
def abstract_mesh(device: str | torch.device = "cpu", **axes: int) -> AbstractMesh:
    """A mesh of any size for `.plan`, with no devices and no process group.

    >>> print(abstract_mesh(dp=128, tp=8))
    abstract_mesh(dp=128, tp=8)
    """
    if not axes or any(type(size) is not int or size < 1 for size in axes.values()):
        raise MeshError(
            f"An abstract mesh needs a positive size for each axis, such as dp=8, but got {axes}."
        )
    try:
        return AbstractMesh(MeshShape(tuple(axes), tuple(axes.values())), torch.device(device))
    except RuntimeError as error:
        raise MeshError(f"{device!r} is not a device. Pass 'cpu' or 'cuda', and the axes by name.") from error


_MATMUL_SHARE, _BANDWIDTH_SHARE = 0.7, 0.8  # of a data sheet's peak: assumed, not measured
_BASE_LATENCY, _NVLINK_HOP, _NETWORK_HOP = 6.6e-6, 0.6e-6, 2.7e-6  # NCCL's tuning constants for a ring


@checks_arguments()
@dataclass(frozen=True)
class Link:
    """A collective takes `latency`, `hop` for each step round the ring, and a rank's bytes at `bandwidth`."""

    latency: float
    bandwidth: float
    hop: float = 0.0

    def __post_init__(self) -> None:
        if not (self.bandwidth > 0 and self.latency >= 0 and self.hop >= 0):
            raise MeshError(f"{self} is not a link. Give seconds, zero or more, and positive bytes a second.")


@checks_arguments("op_overhead", "within_node?", "between_nodes?", "axes", "queued", "capacity")
@dataclass(frozen=True)
class Hardware:
    """One rank's device and its links, as rates that are reached in practice, in seconds and bytes.

    Attributes:
        flops: Of matrix products in float32. `half_flops` are those in 16 bits, `double_flops` in 64.
        bandwidth: Of the device's memory.
        op_overhead: The host's time to issue an op.
        within_node: Between `node_size` consecutive ranks. `between_nodes` joins the rest.
        axes: Links by mesh axis name, which take precedence.
        overlap: The share of a collective's time that takes nothing from compute that runs beside it.
        queued: Whether the host runs ahead of the device, so that a long op hides the next ones' overhead.
        capacity: The device's memory, if it is known.

    >>> from dataclasses import replace
    >>> ethernet = replace(Hardware.a100(), between_nodes=Link(latency=30e-6, bandwidth=1.5e9))
    >>> mesh = MeshShape(("dp", "tp"), (4, 8))
    >>> [round(ethernet.exchange("all_reduce", 1e9, [axis], mesh), 3) for axis in (0, 1)]
    [1.0, 0.007]
    """

    name: str
    flops: float
    half_flops: float
    double_flops: float
    bandwidth: float
    op_overhead: float
    within_node: Link
    between_nodes: Link
    node_size: int = 8
    axes: tuple[tuple[str, Link], ...] = ()
    overlap: float = 0.9
    queued: bool = True
    capacity: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name.endswith(("flops", "bandwidth", "node_size")) and not value > 0:
                raise MeshError(f"Hardware({field.name}={value!r}) is not valid. It must be positive.")
        if not 0 <= self.overlap <= 1:
            raise MeshError(f"Hardware(overlap={self.overlap!r}) is not valid. It is a share, from 0 to 1.")

    @staticmethod
    def a100() -> "Hardware":
        """Nodes of eight A100 SXM 80 GB, with 200 Gb/s of InfiniBand for each GPU."""
        return _cluster("A100", (19.5e12, 312e12, 19.5e12), memory=2039e9, nvlink=300e9, network=25e9)

    @staticmethod
    def h100() -> "Hardware":
        """Nodes of eight H100 SXM 80 GB, with 400 Gb/s of InfiniBand for each GPU."""
        return _cluster("H100", (67e12, 989e12, 67e12), memory=3350e9, nvlink=450e9, network=50e9)

    @staticmethod
    def cpu() -> "Hardware":
        """Round figures for one core a rank, with Gloo on one machine. `calibrate` gives the real ones."""
        link = Link(latency=2e-4, bandwidth=1.2e9)
        return Hardware("a nominal CPU", 8e10, 4e10, 4e10, 1.5e10, 4e-6, link, link, overlap=0, queued=False)

    @staticmethod
    def nominal(device: torch.device) -> "Hardware":
        return Hardware.cpu() if device.type == "cpu" else Hardware.h100()

    def compute(self, flops: float, itemsize: int, nbytes: float) -> float:
        """The device's time for an op that multiplies numbers of `itemsize` bytes, and touches `nbytes`."""
        rate = self.half_flops if itemsize <= 2 else self.flops if itemsize == 4 else self.double_flops
        return flops / rate + nbytes / self.bandwidth

    def exchange(self, kind: str, nbytes: float, axes: Collection[int], mesh: MeshShape) -> float:
        """The time of a collective whose whole buffer has `nbytes`."""
        ranks = mesh.count(axes)
        if ranks == 1:
            return 0.0
        link = self.link(axes, mesh)
        if kind in ("permute", "send"):
            return link.latency + link.hop + nbytes / link.bandwidth
        if kind == "broadcast":  # pipelined along the ring, so every link carries all of it
            return link.latency + (ranks - 1) * link.hop + nbytes / link.bandwidth
        rounds = 2 if kind == "all_reduce" else 1
        return link.latency + rounds * (ranks - 1) * (link.hop + nbytes / ranks / link.bandwidth)

    def link(self, axes: Collection[int], mesh: MeshShape) -> Link:
        """What joins the ranks along `axes`. The mesh's last axis has consecutive ranks."""
        axes, given = [axis for axis in axes if mesh.sizes[axis] > 1], dict(self.axes)
        if named := [given[name] for name in mesh.named(axes) if name in given]:
            others = [axis for axis in axes if mesh.names[axis] not in given]
            return min(named + [self.link(others, mesh)] * bool(others), key=lambda link: link.bandwidth)
        near, far = self.within_node, self.between_nodes
        span = math.prod(mesh.sizes[min(axes, default=mesh.ndim) :])
        if math.prod(mesh.sizes) <= self.node_size or self.node_size % span == 0:
            return near
        together = math.prod(
            min(mesh.sizes[axis], max(self.node_size // math.prod(mesh.sizes[axis + 1 :]), 1))
            for axis in axes
        )
        # The members in one node pool their network cards, and most of the ring's hops stay inside it.
        return Link(
            far.latency,
            min(far.bandwidth * together, max(near.bandwidth, far.bandwidth)),
            (far.hop + (together - 1) * near.hop) / together,
        )


def _cluster(
    name: str, flops: tuple[float, float, float], memory: float, nvlink: float, network: float
) -> Hardware:
    """From published peaks: dense FLOP/s in 32, 16 and 64 bits, and bytes a second in one direction."""
    single, half, double = (_MATMUL_SHARE * rate for rate in flops)
    return Hardware(
        name,
        single,
        half,
        double,
        bandwidth=_BANDWIDTH_SHARE * memory,
        op_overhead=6e-6,
        within_node=Link(_BASE_LATENCY, _BANDWIDTH_SHARE * nvlink, _NVLINK_HOP),
        between_nodes=Link(_BASE_LATENCY, _BANDWIDTH_SHARE * network, _NETWORK_HOP),
        capacity=80 * 10**9,
    )
