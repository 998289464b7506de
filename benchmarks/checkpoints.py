"""Times fshard.save and fshard.load beside dcp.save and dcp.load on FSDP2's state, on two Gloo ranks."""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.fsdp import fully_shard

import fshard
from benchmarks.workloads import WORKLOADS, Workload
from llama import Block

Calls = dict[str, Callable[[], object]]
Samples = dict[tuple[str, str], list[list[float]]]
"""For each call and system: each round's wall and CPU seconds, the largest over the ranks."""


def _adam_state(params: Mapping[str, Tensor]) -> dict[str, Any]:
    moments = {part: {name: x.clone() for name, x in params.items()} for part in ("mu", "nu")}
    return {**moments, "params": params}


def with_dcp(workload: Workload, path: Path) -> Calls:
    model, mesh = workload.model(), fshard.make_mesh("cpu", dp=-1)
    for module in (*(part for part in model.modules() if isinstance(part, Block)), model):
        fully_shard(module, mesh=mesh)
    params = model.state_dict()
    state = _adam_state(params)
    return {
        "save": lambda: dcp.save(state, checkpoint_id=path),
        "load": lambda: dcp.load(state, checkpoint_id=path),
    }


def with_fshard(workload: Workload, path: Path) -> Calls:
    params = fshard.distribute(
        workload.model(), fshard.make_mesh("cpu", dp=-1), fshard.ModuleWrapPolicy({Block})
    )
    state = _adam_state(params)
    return {"save": lambda: fshard.save(path, state), "load": lambda: fshard.load(path, state)}


def measure(workload: str, folder: Path, rounds: int) -> Samples:
    """The systems alternate. The first round is a warm-up, so every timed save replaces a checkpoint."""
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    builders = {"dcp": with_dcp, "fshard": with_fshard}
    systems = {name: build(WORKLOADS[workload], folder / name) for name, build in builders.items()}
    samples: Samples = {(call, name): [] for call in ("save", "load") for name in systems}
    for index in range(rounds + 1):
        for call in ("save", "load"):
            for name in sorted(systems, reverse=index % 2 == 1):
                dist.barrier()
                wall, cpu = time.perf_counter(), time.process_time()
                result = systems[name][call]()
                spent = torch.tensor([time.perf_counter() - wall, time.process_time() - cpu])
                del result
                dist.all_reduce(spent, dist.ReduceOp.MAX)
                samples[call, name] += [spent.tolist()] if index else []
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="big")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary folder")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        samples = fshard.launch(measure, 2, options.workload, Path(folder), options.rounds)[0]
        size = sum(file.stat().st_size for file in Path(folder, "fshard").iterdir()) / 2**20
    print(f"Adam's state for {options.workload}: {size:.0f} MiB (torch {torch.__version__}, 2 ranks).")
    print(f"Medians of {options.rounds} rounds. Saves are synced to disk; loads read the page cache.\n")
    print("| Call | Clock | dcp | fshard | Ratio |\n| --- | --- | --- | --- | --- |")
    for call in ("save", "load"):
        for column, clock in enumerate(("wall", "CPU")):
            theirs, ours = ([row[column] for row in samples[call, name]] for name in ("dcp", "fshard"))
            ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
            times = " | ".join(f"{statistics.median(seconds):.3f} s" for seconds in (theirs, ours))
            print(f"| {call} | {clock} | {times} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
