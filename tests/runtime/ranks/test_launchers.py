"""Under a cluster's launcher: the warnings for a run that isn't what was meant, and the rendezvous."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fshard
from fshard import FshardWarning, MeshError
from fshard.runtime.ranks import world as rendezvous
from fshard.runtime.ranks.world import DEFAULT_TIMEOUT, start_world
from support import Pool

SBATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}
SRUN = SBATCH | {"SLURM_STEP_NUM_TASKS": "8"}
BY_HAND = {"RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": "localhost"}


@pytest.mark.parametrize(
    ("variables", "terminal", "words"),
    [
        ({}, False, None),
        (SBATCH, False, None),
        (SBATCH | {"SLURM_STEP_NUM_TASKS": "1"}, False, None),
        (SRUN, False, "srun started 8 tasks.*lacks RANK, WORLD_SIZE, MASTER_ADDR.*trains alone.*torchrun"),
        (SRUN | {"SLURM_PTY_PORT": "1"}, True, None),
        (SRUN | {"SLURM_PTY_PORT": "1"}, False, "srun started 8"),
        (SRUN | BY_HAND, False, None),
        (SRUN | {"RANK": "0", "WORLD_SIZE": "8"}, False, "lacks MASTER_ADDR,"),
        (SRUN | BY_HAND | {"GROUP_WORLD_SIZE": "8"}, False, None),
        (SRUN | BY_HAND | {"GROUP_WORLD_SIZE": "1"}, False, "--nnodes 1, so they train apart"),
        (SBATCH | BY_HAND | {"GROUP_WORLD_SIZE": "1"}, False, None),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, True, "mpirun started 4 tasks"),
        (SRUN | {"OMPI_COMM_WORLD_SIZE": "1"}, False, None),
        ({"PMI_SIZE": "4"}, False, "mpiexec started 4 tasks"),
        ({"PMI_SIZE": "many"}, False, None),
        ({"WORLD_SIZE": "4", "RANK": "1"}, False, "A launcher started 4 tasks"),
    ],
)
def test_tasks_that_would_train_alone(variables, terminal, words):
    with mock.patch.dict(os.environ, variables, clear=True), mock.patch("os.isatty", lambda fd: terminal):
        if words is None:
            rendezvous.warn_of_separate_tasks()
        else:
            with pytest.warns(FshardWarning, match=words):
                rendezvous.warn_of_separate_tasks()


def start_afresh(**variables):
    if dist.is_initialized():
        dist.destroy_process_group()
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    os.environ.update(variables)


def under_srun():
    start_afresh(**SRUN)
    with pytest.raises(FshardWarning, match="trains alone"):
        fshard.launch(os.getpid, 2)
    with pytest.warns(FshardWarning, match="trains alone"), pytest.raises(MeshError, match="needs 8 ranks"):
        fshard.make_mesh("cpu", dp=8)
    with pytest.warns(FshardWarning, match="trains alone") as seen:
        assert fshard.make_mesh("cpu", dp=-1).size() == 1
    assert [warning.filename for warning in seen] == [__file__]
    fshard.make_mesh("cpu", dp=-1)


def with_two_gpus():
    torch.cuda.is_available = dist.is_nccl_available = lambda: True
    torch.cuda.device_count = lambda: 2
    words = "on the CPU.*4 ranks but shows them 2 GPUs.*--nproc-per-node.*pass 'cpu'"
    start_afresh(LOCAL_WORLD_SIZE="4")
    with pytest.warns(FshardWarning, match=words):
        assert fshard.make_mesh(dp=-1).device_type == "cpu"

    start_afresh(LOCAL_WORLD_SIZE="4")
    fshard.make_mesh("cpu", dp=-1)
    fshard.make_mesh(dp=-1)  # the group is on the CPU by choice

    start_afresh(LOCAL_WORLD_SIZE="4")
    start_world(None, DEFAULT_TIMEOUT)  # as launch does, before it can know what the function asks for
    fshard.make_mesh("cpu", dp=-1)
    with pytest.warns(FshardWarning, match=words):
        fshard.make_mesh(dp=-1)

    start_afresh()
    dist.is_nccl_available = lambda: False
    with pytest.warns(FshardWarning, match="no NCCL"):
        fshard.make_mesh(dp=-1)

    start_afresh(LOCAL_WORLD_SIZE="4")
    torch.cuda.is_available = lambda: False
    fshard.make_mesh(dp=-1)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [under_srun, with_two_gpus])
def test_make_mesh_warns(scenario):
    pool = Pool(1)
    try:
        pool.run(scenario)
    finally:
        pool.close()


def join(store, rank, size=3, on_gpu=False):
    return rendezvous._join_attempt(store, rank, size, on_gpu)


@pytest.mark.parametrize("before", [(), (0,), (1,), (0, 2), (1, 2)], ids=str)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)], ids=str)
def test_ranks_meet_whichever_had_arrived_when_the_last_attempt_died(before, order):
    store = dist.HashStore()
    store.set_timeout(timedelta(milliseconds=10))
    for rank in before:
        with pytest.raises(dist.DistStoreError):
            join(store, rank)
    store.set_timeout(timedelta(minutes=1))
    with ThreadPoolExecutor(3) as threads:
        first, second = (set(threads.map(lambda rank: join(store, rank), order)) for _ in range(2))
    assert len(first) == len(second) == 1 and first != second


def test_ranks_on_different_devices_all_hear_of_it():
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as threads:
        for _, problem in threads.map(lambda rank: join(store, rank, 2, on_gpu=rank == 0), range(2)):
            assert problem.startswith("Rank 0 (on ") and "on a GPU, but rank 1 (on " in problem


def test_a_rank_that_never_comes():
    store = dist.HashStore()
    store.set_timeout(timeout := timedelta(milliseconds=10))
    with (
        mock.patch.object(dist, "rendezvous", lambda *args, **kwargs: iter([(store, 0, 2)])),
        pytest.raises(MeshError, match="Not all 2 ranks"),
    ):
        rendezvous.rendezvous(False, timeout)


ONE_NODE_FAILS = """
import os, pathlib, time, torch, fshard

failed = pathlib.Path("failed")
again = failed.exists()
batch = fshard.from_local(torch.ones(1), fshard.make_mesh("cpu", dp=-1))
if not again and os.environ["RANK"] == "1":
    failed.touch()
    os._exit(1)
time.sleep(0 if again else 600)
print(fshard.gather(batch).tolist())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_nodes_meet_again_after_one_fails(tmp_path):
    """The other node's torchrun doesn't count that as a restart."""
    (tmp_path / "train.py").write_text(ONE_NODE_FAILS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"127.0.0.1:{free.getsockname()[1]}"
    options = f"--nnodes 2 --nproc-per-node 1 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint {endpoint}"
    command = [sys.executable, "-m", "torch.distributed.run", *options.split(), "--local-addr=127.0.0.1"]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3]), "GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        subprocess.Popen([*command, "train.py"], cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    try:
        assert [node.communicate(timeout=300)[0] for node in nodes] == ["[1.0, 1.0]\n"] * 2
    finally:
        for node in nodes:
            node.terminate()
            node.wait()
