"""Step time and peak memory beside FSDP2 on GPUs: a 1.1B-parameter Llama in bfloat16, with float32 masters.

torchrun --nproc-per-node 8 -m benchmarks.gpu     # any number of GPUs
python -m benchmarks.gpu                          # one GPU, on NCCL
python -m benchmarks.gpu --fake-ranks 8           # one GPU as rank 0 of 8: compute and memory only
python -m benchmarks.gpu --size finetune-gpt2     # pretrained models on real text; also finetune-lora
"""

import argparse
import gc
import math
import time
from dataclasses import replace
from functools import partial
from statistics import median

import torch
import torch.distributed as dist

import fshard
from benchmarks.ours import data_parallel
from benchmarks.peers import fsdp2
from benchmarks.workloads import WORKLOADS, Step, Workload
from fshard.compat.distributed import start_fake_world
from fshard.runtime.ranks.mesh import mesh_device
from llama import Config

SIZES = {
    "1b": Workload(Config(width=2048, layers=18, vocab=32_000, head_dim=128), 0, 2048),
    "tiny": Workload(Config(width=64, layers=2, vocab=128), 0, 16),
    **{name: workload for name, workload in WORKLOADS.items() if name.startswith("finetune")},
}


def measure(step: Step, workload: Workload, device: torch.device, steps: int) -> tuple[float, float, float]:
    """The median milliseconds of a step after three, the peak GiB allocated, and the last loss."""
    samples, gpu = [], device.type == "cuda"
    for index in range(3 + steps):
        batch = tuple(part.to(device) for part in workload.batch(index))
        if gpu and index == 3:
            torch.cuda.reset_peak_memory_stats()
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        loss = step(batch).float()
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
    mesh = fshard.make_mesh(options.device, dp=-1)
    workload = replace(SIZES[options.size], rows=options.rows * mesh.size(), compute=torch.bfloat16)

    for compile in (False,) if options.eager_only else (False, True):
        figures = []
        for system in (
            partial(fsdp2, compile_blocks=compile, device=options.device),
            partial(data_parallel, compile=compile, device=options.device),
        ):
            figures.append(measure(system(workload), workload, mesh_device(mesh), options.steps))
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
