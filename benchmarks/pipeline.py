"""Measures fshard's pipelines beside torch.distributed.pipelining's, on two Gloo ranks of one thread each.

python -m benchmarks.pipeline           # speed
python -m benchmarks.pipeline memory    # each rank's peak

A system's name ends with its number of stages. With four, each rank has two.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
    ScheduleZBVZeroBubble,
)
from torch.func import functional_call, grad_and_value

import fshard
from benchmarks.measure import Record, rank_peak, take_turns
from benchmarks.report import CAVEAT, check_losses, progress, table
from benchmarks.workloads import WORKLOADS, Batch, Step, System, Workload, free_weights
from fshard import optim
from llama import Block

Params = dict[str, Tensor]

NAME, BASELINE = "pipeline", "torch-1f1b-2"
RANKS, MICROBATCHES = 2, 8


class GlooStage(PipelineStage):
    """Before its first step, torch 2.11 has each stage send a message to its neighbours.

    In a V, two neighbours share a rank, and Gloo can't send from a rank to itself.
    """

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.peer != dist.get_rank()]


def cut(model: nn.Module, stages: int) -> list[nn.Sequential]:
    """Returns the decoder in parts with equally many blocks, the embedding first and the head last."""
    blocks = list(model.get_submodule("blocks").children())
    parts = [blocks[k * len(blocks) // stages : (k + 1) * len(blocks) // stages] for k in range(stages)]
    parts[0].insert(0, model.get_submodule("embed"))
    parts[-1] += [model.get_submodule("norm"), model.get_submodule("head")]
    return [nn.Sequential(*part) for part in parts]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def peer(workload: Workload, make_schedule: Callable[..., Any], stages: int) -> Step:
    """torch's pipeline, with fused AdamW. It keeps no logits, and leaves the loss on the last stage."""
    mesh, parts = fshard.make_mesh("cpu", pp=RANKS), cut(workload.model(), stages)
    rank, last = mesh.get_local_rank(), stages - 1
    held = [rank, last - rank] if make_schedule is ScheduleZBVZeroBubble else range(rank, stages, RANKS)
    local = [GlooStage(parts[k], k, stages, torch.device("cpu"), group=mesh.get_group()) for k in held]
    schedule = make_schedule(
        local[0] if make_schedule is Schedule1F1B else local, MICROBATCHES, cross_entropy
    )
    trained = [p for k in held for p in parts[k].parameters()]
    optimizer = torch.optim.AdamW(trained, workload.learning_rate, fused=True)

    def step(batch: Batch) -> Tensor:
        tokens, targets = batch
        losses: list[Tensor] = []
        inputs = [tokens] if 0 in held else []
        schedule.step(*inputs, target=targets if last in held else None, losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        # The ranks' results are averaged, and only one has a loss.
        return RANKS * torch.stack(losses).detach().mean() if losses else torch.zeros(())

    return step


def ours(workload: Workload, schedule: Literal["1f1b", "zero_bubble"], stages: int) -> Step:
    """fshard with its defaults, donating its state."""
    model, optimizer = workload.model(), optim.adamw(workload.learning_rate)
    gradient = grad_and_value(lambda params, batch: functional_call(model, params, batch))

    def train_step(params: Params, state: Any, batch: Batch) -> tuple[Params, Any, Tensor]:
        grads, loss = fshard.accumulate(gradient, MICROBATCHES)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, loss

    mesh, policy = fshard.make_mesh("cpu", pp=RANKS), fshard.pipeline_policy(model, Block, stages)
    sharded = fshard.shard(train_step, mesh, policy, schedule=schedule, donate_argnums=(0, 1))
    params = fshard.distribute(model, mesh, policy)
    state = optimizer.init(params)
    if fallbacks := sharded.plan(params, state, workload.batch(0)).fallbacks:
        raise AssertionError(f"Some ops have no rule, and would run replicated: {fallbacks}")
    free_weights(model)

    def step(batch: Batch) -> Tensor:
        nonlocal params, state
        params, state, loss = sharded(params, state, batch)
        return loss

    return step


SYSTEMS: dict[str, System] = {
    "torch-1f1b-2": partial(peer, make_schedule=Schedule1F1B, stages=2),
    "torch-zero-bubble-2": partial(peer, make_schedule=ScheduleInterleavedZeroBubble, stages=2),
    "torch-1f1b-4": partial(peer, make_schedule=ScheduleInterleaved1F1B, stages=4),
    "torch-zero-bubble-4": partial(peer, make_schedule=ScheduleInterleavedZeroBubble, stages=4),
    "torch-zbv-4": partial(peer, make_schedule=ScheduleZBVZeroBubble, stages=4),
    "fshard-1f1b-2": partial(ours, schedule="1f1b", stages=2),
    "fshard-zero-bubble-2": partial(ours, schedule="zero_bubble", stages=2),
    "fshard-1f1b-4": partial(ours, schedule="1f1b", stages=4),
    "fshard-zero-bubble-4": partial(ours, schedule="zero_bubble", stages=4),
}


def step_times(systems: Sequence[str], warmup: int, steps: int) -> dict[str, Record]:
    """Milliseconds a step. It runs on every rank."""
    built = {name: SYSTEMS[name](WORKLOADS[NAME]) for name in systems}
    return take_turns(built, WORKLOADS[NAME], warmup, steps, lambda: time.perf_counter() * 1e3)


def show_speed(systems: Sequence[str], baseline: str, warmup: int, steps: int) -> dict[str, Record]:
    records = fshard.launch(step_times, RANKS, systems, warmup, steps)[0]
    print(f"\nMedian step time, and speed as a multiple of {baseline}'s (torch {torch.__version__}):\n")
    print(f"{table({NAME: records}, baseline, 'ms', speedup=True)}\n\n{progress({NAME: records})}")
    return records


def show_memory(systems: Sequence[str], baseline: str, warmup: int, steps: int) -> dict[str, Record]:
    """Each system has processes of its own."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that freed tensors go back to the system.
    columns: dict[str, dict[str, Record]] = {}
    for name in systems:
        print(name, file=sys.stderr)
        results = fshard.launch(rank_peak, RANKS, SYSTEMS[name], WORKLOADS[NAME], warmup, steps)
        peaks = {f"rank {rank}": peak for rank, (peak, _) in enumerate(results)}
        losses = [*map(mean, zip(*(losses for _, losses in results), strict=True))]
        for column, peak in (peaks | {"largest": max(peaks.values())}).items():
            columns.setdefault(column, {})[name] = Record([peak], losses)
    print(f"\nPeak memory, and that as a multiple of {baseline}'s (torch {torch.__version__}):\n")
    print(table(columns, baseline, "MiB", speedup=False))
    return columns["largest"]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.pipeline",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("command", nargs="?", default="speed", choices=("speed", "memory"))
    parser.add_argument(
        "--systems",
        nargs="+",
        choices=SYSTEMS,
        default=SYSTEMS,
        metavar="SYSTEM",
        help=f"ratios are to {BASELINE}, or without it to the first. Any of:\n" + "\n".join(SYSTEMS),
    )
    parser.add_argument("--steps", type=int, help="measured steps")
    parser.add_argument("--warmup", type=int, default=3, help="steps taken first, and not measured")
    options = parser.parse_args()
    if options.warmup < 0 or (options.steps is not None and options.steps < 1):
        parser.error("--steps must be at least 1, and --warmup at least 0")

    systems = list(dict.fromkeys(options.systems))
    baseline = BASELINE if BASELINE in systems else systems[0]
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    show, steps = (show_speed, 20) if options.command == "speed" else (show_memory, 4)
    check_losses(NAME, show(systems, baseline, options.warmup, options.steps or steps), baseline)
    print(f"\nEvery system followed the same loss curve. {CAVEAT}")


if __name__ == "__main__":
    main()
