"""Step time and peak memory beside FSDP2 on GPUs: a 1.1B-parameter Llama in bfloat16, with float32 masters.

torchrun --nproc-per-node 8 -m benchmarks.gpu     # any number of GPUs
python -m benchmarks.gpu                          # one GPU, on NCCL
python -m benchmarks.gpu --fake-ranks 8           # one GPU as rank 0 of 8: compute and memory only
"""

import argparse
import gc
import math
import time
from collections.abc import Callable
from statistics import median

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.func import functional_call, grad_and_value

import fshard
from benchmarks.workloads import LEARNING_RATE, Batch, Step, Workload, free_weights
from fshard import optim
from fshard.compat.collectives import start_fake_world
from fshard.run.ranks.mesh import mesh_device
from llama import Config

SIZES = {
    "1b": (Config(width=2048, layers=18, vocab=32_000, head_dim=128), 2048),
    "tiny": (Config(width=64, layers=2, vocab=128), 16),
}
Params = dict[str, Tensor]


def fsdp2(workload: Workload, mesh: DeviceMesh, compile: bool) -> Step:
    model = workload.model()
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for block in workload.blocks(model):
        if compile:
            block.compile(dynamic=False)
        fully_shard(block, mesh=mesh, mp_policy=precision)
    fully_shard(model, mesh=mesh, mp_policy=precision)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def step(batch: Batch) -> Tensor:
        loss: Tensor = model(*(part.chunk(mesh.size())[mesh.get_rank()] for part in batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def ours(workload: Workload, mesh: DeviceMesh, compile: bool) -> Step:
    model, optimizer = workload.model(), optim.adamw(LEARNING_RATE)
    policy = fshard.path_policy({workload.block_pattern: True})

    def train_step(
        params: Params, state: optim.AdamState, batch: Batch
    ) -> tuple[Params, optim.AdamState, Tensor]:
        def loss_of(p: Params) -> Tensor:
            loss: Tensor = functional_call(model, {name: x.bfloat16() for name, x in p.items()}, batch)
            return loss

        grads, loss = grad_and_value(loss_of)(params)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, loss

    sharded = fshard.shard(train_step, mesh, policy, donate_argnums=(0, 1), compile=compile)
    params = fshard.distribute(model, mesh, policy)
    state = optimizer.init(params)
    free_weights(model)

    def step(batch: Batch) -> Tensor:
        nonlocal params, state
        params, state, loss = sharded(params, state, batch)
        return loss

    return step


def measure(step: Step, workload: Workload, device: torch.device, steps: int) -> tuple[float, float, float]:
    """The median milliseconds of a step after three, the peak GiB allocated, and the last loss."""
    samples, gpu = [], device.type == "cuda"
    for index in range(3 + steps):
        tokens, targets = (part.to(device) for part in workload.batch(index))
        if gpu and index == 3:
            torch.cuda.reset_peak_memory_stats()
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        loss = step((tokens, targets)).float()
        torch.get_device_module(device).synchronize()
        samples.append(1e3 * (time.perf_counter() - start))
    dist.all_reduce(loss)
    peak = torch.cuda.max_memory_allocated() / 2**30 if gpu else math.nan
    return median(samples[3:]), peak, loss.item() / dist.get_world_size()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fake-ranks", type=int, help="collectives do nothing, so losses mean nothing")
    parser.add_argument("--size", choices=SIZES, default="1b")
    parser.add_argument("--rows", type=int, default=2, help="for each rank")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", default="cuda", help="cpu, with --size tiny, tries out the script")
    parser.add_argument("--eager-only", action="store_true")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("no GPU is visible")
    if options.fake_ranks:
        start_fake_world(options.fake_ranks)
    mesh, (config, length) = fshard.make_mesh(options.device, dp=-1), SIZES[options.size]
    workload = Workload(config, options.rows * mesh.size(), length)
    systems: list[Callable[[Workload, DeviceMesh, bool], Step]] = [fsdp2, ours]
    for compile in (False,) if options.eager_only else (False, True):
        figures = []
        for system in systems:
            figures.append(
                measure(system(workload, mesh, compile), workload, mesh_device(mesh), options.steps)
            )
            gc.collect()
        (their_time, their_peak, their_loss), (our_time, our_peak, our_loss) = figures
        if not options.fake_ranks and not math.isclose(our_loss, their_loss, rel_tol=0.05):
            raise AssertionError(f"The last loss is {our_loss} in fshard, but {their_loss} in FSDP2.")
        if dist.get_rank() == 0:
            print(
                f"{'compiled' if compile else 'eager'}: FSDP2 {their_time:.1f} ms, {their_peak:.2f} GiB; "
                f"fshard {our_time:.1f} ms, {our_peak:.2f} GiB; "
                f"speed {their_time / our_time:.2f}x, memory {our_peak / their_peak:.2f}x"
            )


if __name__ == "__main__":
    main()
