"""SIGKILL at the file operations and exchanges of a save: a few, or all with FSHARD_ALL_KILLS=1."""

import io
import os
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import fshard
from fshard.io.checkpoint import folder as folder_module
from support import Pool
from support.checkpoints import assert_same, check_state, save_state, state

EFFECTS = {"open", "mkdir", "write", "flush", "fsync", "replace", "unlink", "flock"}


def save_until(path, victim, point):
    """Saves version 2, and dies just before the effect numbered `point`. Returns the effects' names."""
    tree, effects = state(2, "flat"), []
    fshard.save(path.with_name("warm-up"), {"w": torch.ones(1), "n": 1})  # lazy imports open files too

    def watch(frame, event, function):
        if event == "c_call":
            name, owner = function.__name__, function.__self__
            if name not in EFFECTS or isinstance(owner, io.BytesIO | str):
                return
        elif event == "call" and frame.f_code.co_name == "exchange":
            name = "exchange"
        else:
            return
        if len(effects) == point and dist.get_rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        effects.append(name)

    sys.setprofile(watch)
    try:
        fshard.save(path, tree)
    finally:
        sys.setprofile(None)
    return effects


def kill_points(effects):
    """Each effect, but of a long run of writes only a few."""
    return [
        i for i, name in enumerate(effects) if name != "write" or effects[i - 1] != "write" or i % 40 == 0
    ]


def version_in(path):
    loaded = fshard.load(path, state(9))
    version = loaded["values"]["step"]
    assert_same(loaded, state(version))
    plain = {"params": state(9)["params"]}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(plain, checkpoint_id=path, no_dist=True)
    assert_same(plain["params"], state(version)["params"])
    return version


@pytest.mark.slow
def test_a_killed_save_leaves_all_old_or_all_new(ranks, tmp_path):
    path = tmp_path / "run"
    ranks(2).run(save_state, path, 1, "flat")
    effects = ranks(2).run(save_until, path, None, None)
    commit = effects[0].index("replace")
    points = [(0, commit), (0, commit + 1), (1, effects[1].index("write") + 5)]
    if os.environ.get("FSHARD_ALL_KILLS"):
        points = [(rank, point) for rank in (0, 1) for point in kill_points(effects[rank])]
        assert len(points) >= 50
    pool, versions = Pool(2), []
    try:
        for victim, point in points:
            ranks(2).run(save_state, path, 1, "flat")
            assert len(os.listdir(path)) == 3  # what the last dead save left is gone
            with pytest.raises(fshard.MeshError, match=f"Rank {victim} was killed"):
                pool.run(save_until, path, victim, point)
            versions.append(version_in(path))
            assert victim != 0 or versions[-1] == (2 if point > commit else 1)
    finally:
        pool.close()
    print(f"{len(points)} kills: {versions.count(1)} left the old, and {versions.count(2)} the new")


@pytest.mark.slow
def test_a_killed_first_save_is_cleared_away_by_the_next(ranks, tmp_path):
    effects = ranks(2).run(save_until, tmp_path / "trial", None, None)
    path, pool = tmp_path / "run", Pool(2)
    with pytest.raises(fshard.MeshError, match="Rank 0 was killed"):
        pool.run(save_until, path, 0, effects[0].index("write") + 1)
    assert list(path.glob("*.distcp")) and not fshard.has_checkpoint(path)
    ranks(2).run(save_state, path, 1, "flat")
    assert len(os.listdir(path)) == 3


def test_leftovers_of_a_first_save_are_no_checkpoint(tmp_path):
    for name in ("fshard-0123456789abcdef-3.distcp", "fshard-0123456789abcdef.tmp"):
        (tmp_path / name).write_text("half")
    assert not fshard.has_checkpoint(tmp_path)
    save_state(tmp_path, 1)
    assert fshard.has_checkpoint(tmp_path) and len(os.listdir(tmp_path)) == 2


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="names files through /proc")
def test_everything_is_synced_before_it_is_published_and_deleted_only_after(tmp_path, monkeypatch):
    save_state(tmp_path, 1)
    events = []

    def log(name, describe):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args: (events.append(describe(*args)), real(*args))[1])

    log("fsync", lambda fd: f"sync {Path(os.readlink(f'/proc/self/fd/{fd}')).suffix or 'folder'}")
    log("replace", lambda old, new: "publish")
    log("unlink", lambda file: "delete")
    save_state(tmp_path, 2)
    assert events == ["sync .distcp", "sync .tmp", "sync folder", "publish", "sync folder", "delete"]


def test_an_error_just_after_publishing_deletes_neither_checkpoint(tmp_path, monkeypatch):
    save_state(tmp_path, 1)
    old = (tmp_path / ".metadata").read_bytes()

    def sync(folder):
        if (folder / ".metadata").read_bytes() != old:
            raise OSError("Input/output error")

    monkeypatch.setattr(folder_module, "sync_folder", sync)
    with pytest.raises(fshard.CheckpointError, match="Input/output error"):
        save_state(tmp_path, 2)
    check_state(tmp_path, 2)
    (tmp_path / ".metadata").write_bytes(old)
    check_state(tmp_path, 1)
