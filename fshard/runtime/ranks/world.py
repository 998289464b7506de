"""Starts and ends the default process group, on the right device, with the ranks that a launcher started."""

import atexit
import contextlib
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from fshard.errors import MeshError, warn
from fshard.runtime.ranks.control import ControlPlane
from fshard.runtime.ranks.gloo import CONTROL_TAG, PairwiseGroup

DEFAULT_TIMEOUT = timedelta(minutes=10)
_LAZY = "TORCH_GLOO_LAZY_INIT"
UNFINISHED: list[Callable[[], None]] = []
"""Each waits for work in the background, and raises its failure. A launched rank ends by calling them."""

_IDLE_GPUS: dict[dist.ProcessGroup | None, str | None] = {}
_CHANNELS: dict[dist.ProcessGroup | None, dist.ProcessGroup] = {}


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
    """Returns whether torchrun, or a launcher that sets the same variables, started this process."""
    return all(name in os.environ for name in _NEEDED)


def world_size() -> int:
    """Returns how many ranks there are, or will be once the process group starts."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if under_torchrun() else 1


def default_device_type() -> str:
    """Returns "cuda" if each rank can have a GPU of its own and NCCL to join them, else "cpu"."""
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        return "cpu"
    if dist.is_initialized():
        return "cuda" if any(name in dist.get_backend_config() for name in ("nccl", "fake")) else "cpu"
    return "cpu" if idle_gpus() else "cuda"


def idle_gpus() -> str | None:
    """Returns why the default device is the CPU although there are GPUs. None if it was a choice."""
    if dist.is_initialized():
        return _IDLE_GPUS.get(dist.group.WORLD)
    if not torch.cuda.is_available():
        return None
    if not dist.is_nccl_available():
        return "This build of torch has no NCCL, which fshard needs to use GPUs. Install one that has"
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    if ranks <= gpus:
        return None
    return (
        f"This node has {ranks} ranks but shows them {gpus} GPU{'s' * (gpus > 1)}, and NCCL can't share one. "
        f"Start at most {gpus} here (torchrun's --nproc-per-node, or launch's nprocs), or make more GPUs "
        "visible (CUDA_VISIBLE_DEVICES, or the scheduler's request)"
    )


def select_device(device: torch.device) -> None:
    """Makes this rank's GPU the current one: the one named, else one chosen before, else its rank's."""
    if device.type != "cuda":
        return
    count = torch.cuda.device_count()
    index: int | None = device.index
    if index is None:
        index = _chosen_gpu()
    if index is None:
        index = _gpu_of_rank(count)
    if index >= count:
        raise MeshError(
            f"This rank needs GPU {index}, but {count} are visible. "
            "Start one rank for each GPU, or pass device='cpu'."
        )
    torch.cuda.set_device(index)


def _chosen_gpu() -> int | None:
    """Returns the GPU that the process group is bound to, or that the script has made current."""
    world = dist.group.WORLD
    if world is not None and world.bound_device_id is not None:
        return world.bound_device_id.index
    if not torch.cuda.is_initialized():
        return None
    # Any query starts CUDA on GPU 0, so that counts as a choice only where nothing says otherwise.
    current = torch.cuda.current_device()
    return current if current or (world is not None and "LOCAL_RANK" not in os.environ) else None


def _gpu_of_rank(count: int) -> int:
    if "LOCAL_RANK" in os.environ:
        # A scheduler that shows each rank only its own GPU makes that GPU number 0.
        return 0 if count == 1 and "LOCAL_WORLD_SIZE" not in os.environ else int(os.environ["LOCAL_RANK"])
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"]) if under_torchrun() else 0
    return rank % max(count, 1)


def bind_to_loopback() -> None:
    """Makes process groups that start from now on listen on the loopback interface only."""
    names = (name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = next(names, "lo")


def start_world(device: torch.device | None, timeout: timedelta, store: dist.Store | None = None) -> None:
    """Starts the default group: from `store`, else torchrun's environment, else as the only rank.

    On CUDA the group has Gloo as well as NCCL, so that ranks can exchange values on the host.
    """
    idle = None if device else idle_gpus()
    device = device or torch.device(default_device_type())
    select_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if store is not None:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    elif under_torchrun():
        store, rank, size = rendezvous(device.type == "cuda", timeout)
    else:
        bind_to_loopback()
        store, rank, size = dist.HashStore(), 0, 1
    with _lazy_gloo(backend):
        dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size)
    _IDLE_GPUS.clear()
    if idle:
        _IDLE_GPUS[dist.group.WORLD] = idle
    atexit.unregister(_end_world)
    atexit.register(_end_world)


def new_group(
    ranks: list[int] | None, timeout: timedelta, backend: str | None = None, *, members_only: bool = False
) -> dist.ProcessGroup:
    """Makes a group, with lazy Gloo connections on GPUs. All ranks call it, unless `members_only`."""
    with _lazy_gloo(dist.get_backend_config()):
        group: dist.ProcessGroup = dist.new_group(
            ranks, timeout, backend, use_local_synchronization=members_only
        )
    return group


@contextlib.contextmanager
def _lazy_gloo(backend: str) -> Iterator[None]:
    """Makes the Gloo groups that start beside NCCL connect two ranks only once they have a message.

    By default it connects every pair at once, which only collectives on the CPU need.
    """
    with contextlib.ExitStack() as stack:
        if "nccl" in backend and _LAZY not in os.environ:
            os.environ[_LAZY] = "1"
            stack.callback(os.environ.pop, _LAZY)
        yield


def open_channel(timeout: timedelta) -> None:
    """Starts a Gloo group of all ranks for fshard's own messages, once. Every rank must call it.

    Gloo's I/O thread spins on a lock that the sending thread holds. Where the two share a core, and the
    I/O thread has preempted the sender, that lasts a whole time slice. A thread that starts under
    Linux's batch policy never preempts, so this group's does.
    """
    world = dist.group.WORLD
    if world in _CHANNELS or dist.get_world_size() == 1 or "gloo" not in dist.get_backend_config():
        return
    _CHANNELS.clear()
    with _batch_policy():
        _CHANNELS[world] = group = new_group(None, timeout, "gloo")
    # Connect now: only a rank that is connected is known at once to have died.
    ControlPlane(PairwiseGroup(group, range(group.size()), timeout, CONTROL_TAG)).agree("make_mesh()", ())


def channel() -> dist.ProcessGroup | None:
    """Returns the group that `open_channel` started, if any."""
    return _CHANNELS.get(dist.group.WORLD)


@contextlib.contextmanager
def _batch_policy() -> Iterator[None]:
    """Starts threads under Linux's batch policy, which they inherit from their creator."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # not Linux, or not allowed
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _end_world() -> None:
    _CHANNELS.clear()
    _IDLE_GPUS.clear()
    if not dist.is_initialized():
        return
    # After an uncaught error, NCCL's shutdown would wait for collectives that will never finish.
    if not (hasattr(sys, "last_value") and "nccl" in dist.get_backend_config()):
        dist.destroy_process_group()
    # Gloo's threads take the GIL to free their last tensors, and abort if Python has shut down by then.
    time.sleep(0.05)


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
    """Returns an empty store that the ranks of torchrun's job share, this rank's number, and their count.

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
