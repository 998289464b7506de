"""Trains a small Llama on the text of Python's own manual, fully sharded.

    python examples/train_llama.py                       # starts its own ranks
    torchrun --nproc-per-node 2 examples/train_llama.py
    python examples/train_llama.py --checkpoint run/llama  # run it again to resume, on any number of ranks

It uses GPUs where there are some.
"""

import argparse
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call, grad_and_value
from tqdm import tqdm

import fshard
from fshard import optim
from llama import Block, Config, Llama

Params = dict[str, Tensor]
Batch = tuple[Tensor, Tensor]

CONFIG = Config(width=128, layers=4, vocab=256, kv_heads=2, rotary=True)
ROWS, LENGTH = 16, 64


def sample(text: Tensor, step: int) -> Batch:
    """A step's global batch of bytes, and the bytes that follow. Every rank draws the same one."""
    starts = torch.randint(len(text) - LENGTH, (ROWS, 1), generator=torch.Generator().manual_seed(step))
    windows = text[starts + torch.arange(LENGTH + 1)]
    return windows[:, :-1], windows[:, 1:]


def train(steps: int, checkpoint: str | None, save_every: int) -> None:
    torch.manual_seed(0)
    model = Llama(CONFIG)
    schedule = optim.warmup_cosine_decay_schedule(3e-4, 3e-3, steps // 10, steps, 3e-4)
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(schedule))

    def train_step(params: Params, state: Any, batch: Batch) -> tuple[Params, Any, Tensor]:
        grads, loss = grad_and_value(lambda p: functional_call(model, p, batch))(params)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, loss

    mesh = fshard.make_mesh(dp=-1)
    policy = fshard.ModuleWrapPolicy({Block})
    step = fshard.shard(train_step, mesh, policy, donate_argnums=(0, 1))
    params = fshard.distribute(model, mesh, policy)
    state = optimizer.init(params)
    losses: list[float] = []

    def progress_so_far() -> dict[str, Any]:
        return {"params": params, "state": state, "losses": losses, "rng": torch.get_rng_state()}

    if checkpoint and fshard.has_checkpoint(checkpoint):
        params, state, losses, rng = fshard.load(checkpoint, progress_so_far()).values()
        torch.set_rng_state(rng)

    text = torch.tensor(list("\n".join(topics.values()).encode()))
    plan = step.plan(params, state, sample(text, 0))
    leader = mesh.get_rank() == 0
    if leader:
        print(plan, flush=True)
    if leader and losses:
        print(f"resuming after step {len(losses)}", flush=True)

    interval = 0.1 if sys.stderr.isatty() else 10  # a log file keeps every update
    with tqdm(range(len(losses), steps), disable=not leader, mininterval=interval) as progress:
        for index in progress:
            params, state, loss = step(params, state, sample(text, index))
            losses.append(loss.item())
            progress.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
            if checkpoint and (len(losses) % save_every == 0 or len(losses) == steps):
                fshard.save(checkpoint, progress_so_far(), block=False)
    if leader:
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} in {len(losses)} steps on {mesh.size()} ranks")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--quick", action="store_const", dest="steps", const=8, help="take only a few steps")
    parser.add_argument("--checkpoint", metavar="FOLDER", help="save here, and resume from here")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    options = parser.parse_args()
    if options.save_every < 1:
        parser.error("--save-every must be at least 1")
    fshard.launch(train, options.ranks, options.steps, options.checkpoint, options.save_every)


if __name__ == "__main__":
    main()
