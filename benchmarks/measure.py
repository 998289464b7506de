"""The measurements. Each function runs on every rank, and a `Record` is the same on all of them."""

import gc
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.ours import OURS
from benchmarks.peers import PEERS
from benchmarks.workloads import WORKLOADS, Step, System, Workload

SYSTEMS = PEERS | OURS
MIB = 2**20


@dataclass(frozen=True)
class Record:
    samples: list[float]
    """A figure for each step after the warm-up: the largest over the ranks."""
    losses: list[float]
    """The global loss of each step, from the first."""


def speed(workload: str, systems: Sequence[str], warmup: int, steps: int) -> dict[str, Record]:
    """Milliseconds a step."""
    return take_turns(
        _built(workload, systems), WORKLOADS[workload], warmup, steps, lambda: time.perf_counter() * 1e3
    )


def whole_run(workload: str, systems: Sequence[str], warmup: int, steps: int) -> dict[str, Record]:
    """Seconds a step, with no warm-up. The first also counts building, planning and sharding the model."""
    WORKLOADS[workload].model()  # so that no system pays for importing the model's code
    built, setup = {}, {}
    for name in systems:
        dist.barrier()
        start = time.perf_counter()
        built[name] = SYSTEMS[name](WORKLOADS[workload])
        dist.barrier()
        setup[name] = time.perf_counter() - start
    records = take_turns(built, WORKLOADS[workload], 0, steps, time.perf_counter)
    for name, record in records.items():
        record.samples[0] += _join_ranks([setup[name]], []).samples[0]
    return records


def traffic(workload: str, systems: Sequence[str], warmup: int, steps: int) -> dict[str, Record]:
    """MiB that a rank writes in a step."""
    return take_turns(
        _built(workload, systems), WORKLOADS[workload], warmup, steps, lambda: _read_proc("io", "wchar") / MIB
    )


def memory(
    workload: str, systems: Sequence[str], warmup: int, steps: int, at_rest: bool = False
) -> dict[str, Record]:
    """The largest `rank_peak` over the ranks."""
    (system,) = systems
    peak, losses = rank_peak(SYSTEMS[system], WORKLOADS[workload], warmup, steps, at_rest)
    return {system: _join_ranks([peak], losses)}


def rank_peak(
    system: System, workload: Workload, warmup: int, steps: int, at_rest: bool = False
) -> tuple[float, list[float]]:
    """This rank's own peak and losses.

    The peak is in resident MiB over the steady steps, above the rank's size before the model was built.
    With `at_rest`, above its size between steps: for fshard, that leaves the activations.
    """
    before = _read_proc("status", "VmRSS")
    step, losses = system(workload), []
    for index in range(warmup + steps):
        if index == warmup:
            gc.collect()
            Path("/proc/self/clear_refs").write_text("5")
            before = _read_proc("status", "VmRSS") if at_rest else before
        losses.append(step(workload.batch(index)).item())
    return (_read_proc("status", "VmHWM") - before) * 1024 / MIB, losses


def resident_mib() -> float:
    return _read_proc("status", "VmRSS") * 1024 / MIB


def _built(workload: str, systems: Sequence[str]) -> dict[str, Step]:
    return {name: SYSTEMS[name](WORKLOADS[workload]) for name in systems}


def take_turns(
    built: Mapping[str, Step], workload: Workload, warmup: int, steps: int, meter: Callable[[], float]
) -> dict[str, Record]:
    """How far `meter` moves in each step. The systems alternate, so that noise falls on all alike."""
    systems = list(built)
    samples: dict[str, list[float]] = {name: [] for name in systems}
    losses: dict[str, list[float]] = {name: [] for name in systems}
    for index in range(warmup + steps):
        batch, first = workload.batch(index), index % len(systems)
        for name in (*systems[first:], *systems[:first]):
            dist.barrier()
            start = meter()
            losses[name].append(built[name](batch).item())
            samples[name].append(meter() - start)
    return {name: _join_ranks(samples[name][warmup:], losses[name]) for name in systems}


def _join_ranks(samples: list[float], losses: list[float]) -> Record:
    largest, total = torch.tensor(samples, dtype=torch.float64), torch.tensor(losses, dtype=torch.float64)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    dist.all_reduce(total)
    return Record(largest.tolist(), (total / dist.get_world_size()).tolist())


def _read_proc(file: str, field: str) -> int:
    (value,) = re.findall(rf"^{field}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)
    return int(value)
