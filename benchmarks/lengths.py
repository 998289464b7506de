"""What new lengths cost a thin Llama on one rank: `python -m benchmarks.lengths [time] [memory]`.

time    CPU seconds of the first call, of the second length and of later new lengths
memory  resident memory over many steps of many lengths
"""

import argparse
import gc
import itertools
import os
import random
import time
from statistics import median

import fshard
from benchmarks.measure import resident_mib
from benchmarks.ours import UnplannedTrainer
from benchmarks.workloads import Ragged, Step
from llama import Config

SHORTEST, REPORTS = 17, 5


def _started(layers: int, count: int) -> tuple[Ragged, Step, list[int]]:
    """Returns the workload, its step before any call, and `count` different lengths in a random order."""
    lengths = random.Random(0).sample(range(SHORTEST, SHORTEST + count), count)
    config = Config(width=32, layers=layers, vocab=256, head_dim=8, kv_heads=2)
    workload = Ragged(config, 2, max(lengths), settings={"intermediate_size": 96})
    policy = fshard.path_policy({"": True, workload.block_pattern: True})
    return workload, UnplannedTrainer(workload, fshard.make_mesh("cpu", dp=1), policy).start(), lengths


def call_seconds(layers: int, count: int) -> tuple[list[float], list[float]]:
    """Returns the CPU seconds of the first call at each length, and of a call that repeats it."""
    workload, step, lengths = _started(layers, count)
    seconds = []
    for index, length in enumerate(lengths):
        batch = workload.batch_of_length(index, length)
        for _ in range(2):
            start = time.process_time()
            step(batch).item()
            seconds.append(time.process_time() - start)
    return seconds[::2], seconds[1::2]


def resident(layers: int, count: int, steps: int) -> dict[int, float]:
    """Returns the resident MiB after each fifth of the steps, which go round the lengths."""
    workload, step, lengths = _started(layers, count)
    reported, sizes = {steps * (k + 1) // REPORTS for k in range(REPORTS)}, {}
    for index, length in zip(range(1, steps + 1), itertools.cycle(lengths)):
        step(workload.batch_of_length(index, length)).item()
        if index in reported:
            gc.collect()
            sizes[index] = resident_mib()
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["time", "memory"])
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--timed", type=int, default=30, help="lengths that are timed")
    parser.add_argument("--lengths", type=int, default=200, help="lengths over which memory is measured")
    parser.add_argument("--steps", type=int, default=500, help="steps over which memory is measured")
    options = parser.parse_args()
    if unknown := set(options.parts) - {"time", "memory"}:
        parser.error(f"There is no part {unknown.pop()}. Choose from time, memory.")
    if options.timed < 3 or min(options.layers, options.lengths, options.steps) < 1:
        parser.error("--timed must be at least 3, and the other numbers at least 1")
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

    if "time" in options.parts:
        (first, second, *later), repeated = fshard.launch(call_seconds, 1, options.layers, options.timed)[0]
        print(f"\n| call, {options.layers} layers | CPU seconds | share of the first |\n| --- | --- | --- |")
        for label, seconds in {
            "the first": first,
            "the second length": second,
            f"{len(later)} later new lengths, median": median(later),
            f"{len(later)} later new lengths, largest": max(later),
            "a repeated length, median": median(repeated),
        }.items():
            print(f"| {label} | {seconds:.3f} | {seconds / first:.3f}x |", flush=True)
    if "memory" in options.parts:
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that freed tensors go back to the system.
        sizes = fshard.launch(resident, 1, options.layers, options.lengths, options.steps)[0]
        print("\n| step | lengths seen | resident MiB |\n| --- | --- | --- |")
        for index, size in sizes.items():
            print(f"| {index} | {min(index, options.lengths)} | {size:.1f} |")


if __name__ == "__main__":
    main()
