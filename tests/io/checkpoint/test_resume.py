import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn
from torch.func import functional_call, grad_and_value

import fshard
from fshard import Place, Shard, optim
from support import Pool, mesh
from support.checkpoints import assert_same

ROOT = Path(__file__).parents[3]


def train(path, stop, axes):
    """Trains to step `stop`, from the checkpoint if there is one. Returns the whole state."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 14), nn.Dropout(0.3), nn.Tanh(), nn.Linear(14, 3))
    optimizer = optim.adamw(optim.warmup_cosine_decay_schedule(1e-3, 1e-2, 4, 20, 1e-3))

    def train_step(params, state, x):
        grads, loss = grad_and_value(lambda p: functional_call(model, p, x).square().mean())(params)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, loss

    places = {"0.weight": Place(tp=Shard(0)), "3.weight": Place(tp=Shard(1))} if "tp" in axes else {}
    grid, policy = mesh(**axes), lambda node: places.get(node.path)
    step = fshard.shard(train_step, grid, policy, donate_argnums=(0, 1))
    params = fshard.distribute(model, grid, policy)
    run = {"params": params, "state": optimizer.init(params), "losses": [], "rng": torch.get_rng_state()}
    params, state, losses, rng = (fshard.load(path, run) if fshard.has_checkpoint(path) else run).values()
    torch.set_rng_state(rng)
    while len(losses) < stop:
        params, state, loss = step(params, state, torch.randn(12, 5))
        losses.append(loss.item())
    run = {"params": params, "state": state, "losses": losses, "rng": torch.get_rng_state()}
    if not fshard.has_checkpoint(path):
        fshard.save(path, run)
    return fshard.gather(run)


def test_ten_steps_and_ten_more_equal_twenty(ranks, tmp_path):
    twenty = ranks(2).run(train, tmp_path / "twenty", 20, {"dp": 2})[0]
    first = Pool(2)
    try:
        first.run(train, tmp_path / "ten", 10, {"dp": 2})
    finally:
        first.close()
    assert_same(ranks(2).run(train, tmp_path / "ten", 20, {"dp": 2})[0], twenty)
    for size, axes in ((3, {"dp": 3}), (4, {"dp": 2, "tp": 2})):
        resumed = ranks(size).run(train, tmp_path / "ten", 20, axes)[0]
        torch.testing.assert_close(resumed, twenty, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_the_example_resumes_when_torchrun_restarts_it(tmp_path):
    torchrun = (
        "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 --max-restarts=1"
    )
    example = "examples/train_llama.py --steps=16 --save-every=2 --checkpoint"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with subprocess.Popen(
        [sys.executable, *torchrun.split(), *example.split(), tmp_path],
        cwd=ROOT,
        env=os.environ
        | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            while not fshard.has_checkpoint(tmp_path) and job.poll() is None:
                time.sleep(0.01)
            if job.poll() is None:
                psutil.Process(job.pid).children()[-1].kill()
            out = job.communicate(timeout=600)[0]
        finally:
            job.terminate()
    assert job.returncode == 0, out
    assert 2 <= int(re.search(r"resuming after step (\d+)", out)[1]) < 16
    losses = fshard.load(tmp_path, {"losses": []})["losses"]
    assert len(losses) == 16 and losses[-1] < losses[0] - 1
