"""A rank raises, dies, stalls or diverges, and the others say so."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import fshard
from fshard.io.checkpoint import saving
from fshard.runtime.ranks.comm import communicator
from support import Pool, mesh


def outcome(fn, *args, **kwargs):
    try:
        fn(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "fine"


def weights(grid):
    return fshard.distribute({"w": torch.ones(4, 4)}, grid, lambda node: None)


def sharded(grid, fn=lambda p, x: (x @ p["w"]).sum(), **options):
    return fshard.shard(fn, grid, lambda node: None, **options)


def without_last_rank(folder, where, fault):
    """The last rank fails at `where`. The others leave what they saw in `folder`."""
    axes = {"dp": 2, "tp": 2} if where == "sub-group" else {"dp": -1}
    grid = fshard.make_mesh("cpu", 120 if fault == "dies" else 3, **axes)
    rank, last = dist.get_rank(), dist.get_world_size() - 1

    def fail(*args):
        while fault == "stalls" and len(list(folder.glob("seen-*"))) < last:
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

    step, x = sharded(grid), torch.ones(12, 4)
    step.plan({"w": torch.ones(4, 4)}, x)
    dist.barrier()
    params = weights(grid)
    calls = {
        "step": lambda: step(params, x),
        "sub-group": lambda: communicator(grid).axes["tp"].all_reduce(x, "sum"),
        "save": lambda: fshard.save(folder / "run", params),
        "background": lambda: fshard.save(folder / "run", params, block=False).result(),
    }
    dist.barrier()
    if rank == last and where in ("save", "background"):
        saving.write_file = fail
    elif rank == last:
        fail()
    (folder / f"draft-{rank}").write_text(outcome(calls[where]))
    (folder / f"draft-{rank}").rename(folder / f"seen-{rank}")
    time.sleep(600)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "where", "fault", "words"),
    [
        (3, "step", "stalls", "in the step"),
        (4, "sub-group", "stalls", "an all_reduce over tp"),
        (2, "save", "stalls", "in save("),
        (2, "background", "dies", "block=False)"),
    ],
)
def test_the_others_name_the_rank_and_what_they_were_waiting_in(tmp_path, size, where, fault, words):
    pool = Pool(size)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(fshard.MeshError, match=f"Rank {size - 1} was killed"),
    ):
        close = pool.close
        patch.setattr(pool, "close", lambda: (await_reports(tmp_path, size - 1), close()))
        pool.run(without_last_rank, tmp_path, where, fault)
    seen = [(tmp_path / f"seen-{rank}").read_text() for rank in range(size - 1)]
    if where == "sub-group":
        assert seen[:2] == ["fine", "fine"]
        del seen[:2]
    for message in seen:
        assert (
            message.startswith("MeshError") and f"waiting for rank {size - 1}" in message and words in message
        )
        assert ("timeout of 3 s" if fault == "stalls" else "connection closed") in message


def await_reports(folder, count):
    deadline = time.monotonic() + 60
    while len(list(folder.glob("seen-*"))) < count and time.monotonic() < deadline:
        time.sleep(0.05)


def tracing_fails_on_rank_1():
    def fn(p, x):
        if dist.get_rank() == 1:
            raise KeyError("only here")
        return (x @ p["w"]).sum()

    grid = mesh(dp=-1)
    seen = outcome(sharded(grid, fn), weights(grid), torch.ones(6, 4))
    assert sharded(grid)(weights(grid), torch.ones(6, 4)) == 96
    return seen


def test_a_tracing_error_reaches_every_rank_and_they_can_go_on(ranks):
    first, second, third = ranks(3).run(tracing_fails_on_rank_1)
    assert second == "KeyError: 'only here'"
    assert first == third and first.startswith("TraceError: Rank 1 failed") and "only here" in first


def diverge(folder):
    grid, rank = mesh(dp=-1), dist.get_rank()
    params, x = weights(grid), torch.ones(6, 4)
    return {
        "is in save(": outcome(lambda: fshard.save(folder, params) if rank else sharded(grid)(params, x)),
        "is in load(": outcome(fshard.load if rank else fshard.save, folder, params),
        "block=False": outcome(fshard.save, folder, params, block=not rank),
        "step-1": outcome(fshard.save, folder / f"step-{rank}", params),
        "extra: f32[1]": outcome(fshard.save, folder, params | {"extra": torch.ones(rank)}),
        "rank 1 has": outcome(sharded(grid), params, torch.ones(6 + rank, 4)),
        "differs between rank 0 and rank 1": outcome(sharded(grid), params, x + rank),
        "different plans": outcome(sharded(grid, lambda p, x: (x @ p["w"]).sum() * (rank + 2)), params, x),
    }


def test_ranks_that_diverge_all_raise_before_anything_moves(ranks, tmp_path):
    for seen in ranks(2).run(diverge, tmp_path):
        for words, message in seen.items():
            assert message.startswith("RankMismatchError") and words in message
    assert not os.listdir(tmp_path)
