"""How the ranks that a launcher started find each other, and the warning for those that can't."""

import os
import socket
from datetime import timedelta

import torch.distributed as dist

from fshard.errors import MeshError, warn

_NEEDED = ("RANK", "WORLD_SIZE", "MASTER_ADDR")

# Each is set only in the tasks that its launcher starts, unlike SLURM_NTASKS, which a batch script has too.
# The first that is set counts, since mpirun may start its own daemons with srun.
_TASK_COUNTS = {
    "OMPI_COMM_WORLD_SIZE": "mpirun",
    "MV2_COMM_WORLD_SIZE": "mpirun",
    "PMI_SIZE": "srun or mpiexec",
    "PALS_LOCAL_SIZE": "mpiexec",
    "SLURM_STEP_NUM_TASKS": "srun",
}


def under_torchrun() -> bool:
    """Whether torchrun, or a launcher that sets the same variables, started this process."""
    return all(name in os.environ for name in _NEEDED)


def warn_of_separate_tasks() -> None:
    """Warns if a launcher started more tasks than the process group that is about to start will join."""
    variable = next(filter(_task_count, _TASK_COUNTS), "")
    missing = ", ".join(name for name in _NEEDED if name not in os.environ)
    if missing and _task_count(variable) <= 1:
        variable = "WORLD_SIZE"
    tasks = _task_count(variable)
    nodes = _task_count("GROUP_WORLD_SIZE")  # how many torchruns have met
    started = f"{_TASK_COUNTS.get(variable, 'A launcher')} started {tasks} tasks ({variable}={tasks})"
    if missing and tasks > 1:
        warn(
            f"{started}, but the environment lacks {missing}, so they can't find each other and each one "
            "trains alone. Run torchrun once on each node, or set RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR "
            "and MASTER_PORT in every task."
        )
    elif not missing and tasks > nodes > 0:
        warn(
            f"{started}, each with a torchrun, but this one has --nnodes {nodes}, so they train apart. "
            "Start one task on each node, and give every torchrun the same --nnodes and --rdzv-endpoint."
        )


def _task_count(variable: str) -> int:
    if "srun" in _TASK_COUNTS.get(variable, "") and "SLURM_PTY_PORT" in os.environ and os.isatty(0):
        return 0  # in the shell of `srun --pty`, whose other tasks don't run what is typed there
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def rendezvous(on_gpu: bool, timeout: timedelta) -> tuple[dist.Store, int, int]:
    """An empty store that all the ranks of torchrun's job share, this rank's number, and how many there are.

    torchrun's own store outlives a restart, and still holds the addresses of the ranks that died. Its
    count of restarts differs between nodes, so rank 0 numbers the attempts.
    """
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store = dist.PrefixStore("fshard", store)
    try:
        attempt, problem = _join_attempt(store, rank, size, on_gpu)
    except dist.DistStoreError as error:
        raise MeshError(
            f"Not all {size} ranks had started after {timeout.total_seconds():g} s. Look for an error in the "
            "output of the others, and check that every node has the same address for the rendezvous."
        ) from error
    if problem:
        raise MeshError(problem)
    return dist.PrefixStore(f"{attempt}/group", store), rank, size


def _join_attempt(store: dist.Store, rank: int, size: int, on_gpu: bool) -> tuple[int, str]:
    """Waits for all the ranks. Returns the number of their attempt, and what stops them from going on.

    A rank that is ahead of rank 0 signs in to an old attempt. That one has closed already, or rank 0
    closes it, without admitting the rank.
    """
    attempt = store.add("attempts", int(rank == 0))
    if rank == 0:
        store.compare_set(f"{attempt - 1}/closed", "", "0 ")
        store.set(f"{attempt}/open", "")
    while True:
        store.set(f"{attempt}/{'gpu' if on_gpu else 'cpu'}", f"{rank} (on {socket.gethostname()})")
        place = store.add(f"{attempt}/arrivals", 1)
        if place == size:
            store.set(f"{attempt}/full", "")
        if rank == 0:
            store.wait([f"{attempt}/full"])
            store.set(f"{attempt}/closed", f"{size} {_mixed_devices(store, attempt)}")
        admitted, problem = store.get(f"{attempt}/closed").decode().split(" ", 1)
        if place <= int(admitted):
            return attempt, problem
        attempt += 1
        store.wait([f"{attempt}/open"])


def _mixed_devices(store: dist.Store, attempt: int) -> str:
    keys = [f"{attempt}/gpu", f"{attempt}/cpu"]
    if not store.check(keys):
        return ""
    with_gpu, without = (store.get(key).decode() for key in keys)
    return (
        f"Rank {with_gpu} would run on a GPU, but rank {without} on the CPU. Check that every node shows a "
        "GPU for each of its ranks, or pass the same device to make_mesh on all of them."
    )
