import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fshard
from fshard.io.checkpoint import saving
from support import mesh
from support.checkpoints import assert_same, check_state, counting, error_of, state

ROOT = Path(__file__).parents[3]


def train_during_save(path):
    """Rank 0's thread is in an exchange while the steps run, since rank 1's is held before it writes."""
    grid, policy, go = mesh(dp=-1), lambda node: None, threading.Event()
    params = fshard.distribute({"w": counting((5, 4), 0)}, grid, policy)
    step = fshard.shard(lambda p: {"w": p["w"].add_(p["w"].min() + 1)}, grid, policy, donate_argnums=0)
    write_file = saving.write_file
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(saving, "write_file", lambda *args: go.wait() and write_file(*args))
        future = fshard.save(path, params, block=False)
        for _ in range(3):
            params = step(params)
        assert not future.done() and not future.cancel()
        assert_same(params, {"w": counting((5, 4), 7)})
        go.set()
        assert future.result() is None
    assert_same(fshard.load(path, params), {"w": counting((5, 4), 0)})


def test_steps_and_donation_go_on_during_a_save(ranks, tmp_path):
    ranks(2).run(train_during_save, tmp_path)


def overlapping(path):
    futures = [fshard.save(path, state(version, "flat"), block=False) for version in (1, 2, 3)]
    assert futures[0].done() and futures[1].done()
    check_state(path, 3, "flat")


def test_saves_finish_in_order_and_load_waits_for_them(ranks, tmp_path):
    ranks(2).run(overlapping, tmp_path)
    assert len(os.listdir(tmp_path)) == 3


def failing(folder):
    bad, good = folder / "file", folder / "good"
    assert "is a file" in error_of(fshard.save(bad, 1, block=False).result)
    fshard.save(good, 1)  # a failure that was read is not raised again
    future = fshard.save(bad, 2, block=False)
    if dist.get_rank() == 0:
        future.exception()
    assert "An earlier save with block=False failed" in error_of(fshard.save, good, 3)
    assert fshard.load(good, 0) == 1


def test_an_unread_failure_is_raised_by_the_next_call_on_every_rank(ranks, tmp_path):
    (tmp_path / "file").touch()
    ranks(2).run(failing, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["good", "file"])
def test_exit_waits_for_the_save_and_reports_its_failure(tmp_path, name):
    (tmp_path / "file").touch()
    script = "import sys, torch, fshard; fshard.save(sys.argv[1], torch.ones(1 << 20), block=False)"
    command = [sys.executable, "-c", script, tmp_path / name]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if name == "file":
        assert done.returncode == 1 and "CheckpointError: An earlier save" in done.stderr
    else:
        assert (done.returncode, done.stderr) == (0, "")
        assert fshard.load(tmp_path / name, torch.empty(1 << 20)).all()
