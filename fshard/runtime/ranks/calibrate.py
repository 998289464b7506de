"""Measures the rates of a mesh's devices and links, for the planner."""

import statistics
import time
from collections.abc import Callable

import torch
from torch.distributed.device_mesh import DeviceMesh

from fshard.compat.tensors import no_autocast
from fshard.errors.arguments import checks_arguments
from fshard.ir.groups import Group
from fshard.planner import Hardware, Link
from fshard.runtime.ranks.comm import Communicator, communicator

_WHAT = "the calibration of the mesh"
_REPEATS = 9
_MEASURED: dict[DeviceMesh, Hardware] = {}


@checks_arguments()
def calibrate(mesh: DeviceMesh) -> Hardware:
    """Times the mesh's devices and each of its axes. Every rank calls it, and gets the same figures.

    From then on, plans on this mesh use them.

    >>> import fshard
    >>> calibrate(fshard.make_mesh("cpu", dp=-1)).name
    'this mesh, as calibrated'
    """
    comm = communicator(mesh)
    comm.control.agree(_WHAT, [str(comm.shape)])
    with torch.no_grad(), no_autocast():
        mine = _Bench(comm).measure()
    shared = comm.control.share(mine, _WHAT)
    _MEASURED[mesh] = _fitted(
        {key: statistics.median_high(rank[key] for rank in shared) for key in mine}, comm
    )
    return _MEASURED[mesh]


def calibrated(mesh: object) -> Hardware | None:
    """Returns the last result of `calibrate` for this mesh."""
    return _MEASURED.get(mesh) if isinstance(mesh, DeviceMesh) else None


class _Bench:
    """Takes one rank's measurements."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._cpu = comm, comm.device.type == "cpu"

    def measure(self) -> dict[str, float]:
        """Returns the rates of the device, and the seconds for each axis's collectives."""
        comm = self._comm
        found = {str(dtype): self._flops(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float64)}
        x, y = (self._ones(1 << (22 if self._cpu else 25)) for _ in range(2))
        found["bandwidth"] = 3 * x.nbytes / self._seconds(lambda: x.mul_(y))
        small = self._ones(8, 8)
        found["overhead"] = (
            self._seconds(lambda: [(small @ small).sum(0).mul(small) for _ in range(50)]) / 150
        )
        found["capacity"] = 0 if self._cpu else torch.cuda.get_device_properties(comm.device).total_memory
        for axis, name in enumerate(comm.shape.names):
            if comm.shape.sizes[axis] > 1:
                found |= {f"{name} {key}": value for key, value in self._link(comm.group((axis,))).items()}
        return found

    def _ones(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, device=self._comm.device)

    def _seconds(self, run: Callable[[], object]) -> float:
        samples = []
        for _ in range(_REPEATS):
            start = time.perf_counter()
            run()
            if not self._cpu:
                torch.cuda.synchronize(self._comm.device)
            samples.append(time.perf_counter() - start)
        return sorted(samples)[_REPEATS // 3]

    def _square(self, dtype: torch.dtype) -> torch.Tensor:
        side = 4096 if not self._cpu else 384 if dtype.itemsize > 2 else 192
        return self._ones(side, side, dtype=dtype)

    def _flops(self, dtype: torch.dtype) -> float:
        x = self._square(dtype)
        return 2 * len(x) ** 3 / self._seconds(lambda: x @ x)

    def _interruption(self, group: Group, compute: Callable[[], None]) -> float:
        """Times what a tiny collective adds between two ops, once ranks have drifted and threads sleep."""
        out, x, rounds = self._ones(16), self._ones(16), 6

        def run(exchange: bool) -> None:
            for _ in range(rounds):
                compute()
                if exchange:
                    group.all_reduce(out, x, "sum", _WHAT)()

        return (self._seconds(lambda: run(True)) - self._seconds(lambda: run(False))) / rounds

    def _link(self, group: Group) -> dict[str, float]:
        """Times a gather and a reduce-scatter: of next to nothing, of a lot, and of a lot beside compute."""
        count = (1 << (20 if self._cpu else 24)) // group.size
        x = self._square(torch.float32 if self._cpu else torch.bfloat16)

        def compute() -> None:
            for _ in range(2):
                x @ x

        def exchange(count: int, meanwhile: Callable[[], None] = lambda: None) -> float:
            part, whole, sizes = (
                self._ones(count).zero_(),
                self._ones(count * group.size),
                [count] * group.size,
            )

            def run() -> None:
                wait = group.all_gather(whole, part, sizes, _WHAT)
                meanwhile()
                wait()
                wait = group.reduce_scatter(part, whole, sizes, _WHAT)
                meanwhile()
                wait()

            return self._seconds(run) / 2

        return {
            "small": max(exchange(16), self._interruption(group, compute)),
            "large": exchange(count),
            "both": exchange(count, compute),
            "compute": self._seconds(compute),
            "sent": 4 * count * (group.size - 1),
        }


def _fitted(found: dict[str, float], comm: Communicator) -> Hardware:
    links, overlaps = {}, []
    for name, ranks in zip(comm.shape.names, comm.shape.sizes, strict=True):
        if ranks > 1:
            small, large, both, compute, sent = (
                found[f"{name} {key}"] for key in ("small", "large", "both", "compute", "sent")
            )
            links[name] = Link(min(small, large), sent / max(large - small, large / 2))
            overlaps.append(min(max((large + compute - both) / min(large, compute), 0.0), 1.0))
    slowest = min(links.values(), key=lambda link: link.bandwidth, default=Link(0, 1))
    return Hardware(
        "this mesh, as calibrated",
        found[str(torch.float32)],
        found[str(torch.bfloat16)],
        found[str(torch.float64)],
        found["bandwidth"],
        found["overhead"],
        slowest,
        slowest,
        axes=tuple(links.items()),
        overlap=min(overlaps, default=0.0),
        queued=comm.device.type != "cpu",
        capacity=int(found["capacity"]) or None,
    )
