import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from fshard import has_checkpoint
from fshard.errors import MeshError
from fshard.runtime.ranks.launch import launch

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parents[2]


def start(scenario, *launcher, **variables):
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    return subprocess.Popen(
        [sys.executable, *launcher, str(TESTS / "support" / "launched.py"), scenario],
        env=env | {"PYTHONPATH": str(TESTS.parent), "CUDA_VISIBLE_DEVICES": ""} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def run(scenario, *launcher):
    with start(scenario, *launcher) as script:
        try:
            return *script.communicate(timeout=120), script.returncode
        finally:
            script.kill()


def running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_results_come_back_from_quiet_single_threaded_ranks_on_loopback():
    assert run("everything") == ("[(tensor([3]), 1, True), (tensor([3]), 1, True)]\n", "", 0)


def test_one_process_needs_no_launcher_and_exits_cleanly():
    assert run("alone") == ("1 True\n", "", 0)


def test_under_torchrun_the_function_runs_in_place():
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    out, err, code = run("add", *torchrun)
    assert (out, code) == ("[(tensor([3]), 1)]\n" * 2, 0), err


def test_the_first_error_is_raised_with_its_type_and_traceback():
    _, err, code = run("fail")
    assert code == 1
    assert err.endswith("\nOddError: no luck because rank 1\n")
    assert 'raise OddError("no luck", "rank 1")' in err
    assert "Connection" not in err


def test_a_killed_rank_is_blamed_rather_than_its_peers():
    assert "MeshError: Rank 1 was killed by SIGKILL" in run("die")[1]


def test_the_failure_of_a_save_in_the_background_is_raised():
    _, err, code = run("save_nowhere")
    assert code == 1
    assert "CheckpointError: An earlier save with block=False failed" in err.splitlines()[-1]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_no_rank_or_file_outlives_the_parent(stop, tmp_path):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # An ignored signal is inherited.
    with start("stall", TMPDIR=str(tmp_path)) as script:
        signal.signal(signal.SIGINT, handler)
        pids = [int(script.stdout.readline()) for _ in range(2)]
        script.send_signal(stop)
        deadline = time.monotonic() + 20
        while any(map(running, pids)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not any(map(running, pids))
    assert not list(tmp_path.glob("fshard-*"))


@pytest.mark.parametrize(("send", "stop"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_each_rank_gets_a_signal_once_and_has_time_to_save(send, stop, tmp_path):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with start("save_when_stopped", SAVE_TO=str(tmp_path)) as script:
        signal.signal(signal.SIGINT, handler)
        assert [script.stdout.readline() for _ in range(2)] == ["training\n"] * 2
        send(script.pid, stop)
        err = script.communicate(timeout=60)[1]
    assert script.returncode == -stop and has_checkpoint(tmp_path), err


def test_calls_that_cannot_start():
    lock = threading.Lock()
    with pytest.raises(MeshError, match=r"<lambda>'s variable 'lock' \(of type lock\).*can't be pickled"):
        launch(lambda: not lock.locked(), 2)
    with pytest.raises(MeshError, match=r"args\[1\] \(of type lock\)"):
        launch(print, 2, 0, lock)
    with pytest.raises(MeshError, match="positive number"):
        launch(os.getpid, 0)
