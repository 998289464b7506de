"""When each task would run: one queue for compute, and one for each set of mesh axes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fshard.layout import MeshShape
from fshard.lower import Collective
from fshard.plan.hardware import Hardware
from fshard.plan.work import Task


@dataclass(frozen=True)
class Timeline:
    """Seconds from the start of the step."""

    tasks: tuple[tuple[float, float], ...]  # when each computes
    transfers: tuple[tuple[Collective, float, float], ...]
    total: float

    @property
    def compute(self) -> float:
        return sum(stop - start for start, stop in self.tasks)

    @property
    def communication(self) -> float:
        return sum(stop - start for _, start, stop in self.transfers)

    @property
    def exposed(self) -> float:
        """The communication that compute doesn't hide."""
        return max(self.total - self.compute, 0.0)


def _seconds(collective: Collective, mesh: MeshShape, hardware: Hardware) -> float:
    """The time of the backend's calls, one after another. Uneven parts take as long as the largest."""
    axes = [mesh.names.index(name) for name in collective.axes]
    return sum(
        hardware.exchange(kind, max(nbytes, largest * mesh.count(axes)), axes, mesh)
        for kind, nbytes, largest in collective.transfers or [(collective.kind, collective.nbytes, 0)]
    )


def simulate(tasks: Sequence[Task], mesh: MeshShape, hardware: Hardware) -> Timeline:
    host = now = 0.0
    free: defaultdict[str, float] = defaultdict(float)  # when each axis's link is
    done: dict[int, float] = {}
    spans, transfers = [], []
    for position, task in enumerate(tasks):
        if task.awaits is not None:
            now = max(now, done.get(task.awaits, 0.0))
        start, overhead = now, task.launches * hardware.op_overhead
        host += overhead
        now = max(now, host) if hardware.queued else now + overhead
        now += hardware.compute(task.flops, task.itemsize, task.nbytes)
        spans.append((start, now))
        for collective in task.collectives:
            seconds = _seconds(collective, mesh, hardware)
            begin = max([now, *(free[name] for name in collective.axes)])
            done[position] = begin + seconds
            free.update(dict.fromkeys(collective.axes, begin + seconds))
            transfers.append((collective, begin, begin + seconds))
            now = now + (1 - hardware.overlap) * seconds if task.background else begin + seconds
    return Timeline(tuple(spans), tuple(transfers), max([now, *free.values()]))
