"""What a step asks of a GPU, beside FSDP2, counted without one. It needs a CUDA 13 build of torch.

Each system runs as rank 0 of 8 on the null GPU, in bfloat16 over float32 state. These are counts, not times.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import null_gpu
from benchmarks.ours import data_parallel
from benchmarks.peers import fsdp2
from benchmarks.workloads import GPT2_BLOCKS, HuggingFace, Step, Workload
from fshard.compat.distributed import start_fake_world
from fshard.compat.ops import schema_of
from fshard.ir.graph import find
from llama import Config

RANKS = 8
_LLAMA_3 = HuggingFace(
    Config(4096, 4, 128_256, head_dim=128, kv_heads=8),
    RANKS,
    4096,
    settings={"intermediate_size": 14_336, "max_position_embeddings": 8192},
    masked=False,
)
WORKLOADS: dict[str, Workload] = {
    "dense": _LLAMA_3,
    "lora": replace(_LLAMA_3, lora={"r": 16, "lora_dropout": 0.05, "target_modules": "all-linear"}),
    "gpt2": HuggingFace(
        Config(768, 4, 50_257, head_dim=64), 16 * RANKS, 1024, GPT2_BLOCKS, family="gpt2", masked=False
    ),
    "rmsnorm": Workload(Config(width=2048, layers=4, vocab=32_000, head_dim=128), 4 * RANKS, 2048),
}
_MATMULS = ("mm", "addmm", "addmm_", "bmm", "baddbmm")


@dataclass
class Work:
    """One steady step. Launches and bytes are by op."""

    launches: Counter[str] = field(default_factory=Counter)
    nbytes: Counter[str] = field(default_factory=Counter)
    peak: int = 0
    attention: list[str] = field(default_factory=list)

    def totals(self) -> tuple[int, int, int]:
        return sum(self.launches.values()), sum(self.nbytes.values()), self.peak


class _Meter(TorchDispatchMode):
    """Counts each op's launches, and the bytes of those that launch but are no matmul or attention."""

    def __init__(self, work: Work) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._work = work

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, schema, work = null_gpu.launches(), schema_of(func), self._work
        result = func(*args, **(kwargs or {}))
        launched = null_gpu.launches() - before
        if "c10d" in schema.namespace:  # the fake group's copies stand for NCCL's work
            return result
        work.launches[schema.name] += launched
        if "scaled_dot_product" in schema.name:
            work.attention = sorted({*work.attention, schema.name.split("_")[4]})
        elif launched and schema.name not in _MATMULS:
            given = [*args, *(kwargs or {}).values()]
            if schema.name == "all_gather_copy_in":  # it writes only this rank's part of its buffer
                given = [args[0], args[0]]
            made = [] if schema.written else [result]
            work.nbytes[schema.name] += sum(map(_distinct_bytes, find([given, made], Tensor)))
        return result


def _distinct_bytes(x: Tensor) -> int:
    """This rank's bytes, with a broadcast dimension counted once."""
    x = getattr(x, "_local_tensor", x)
    return x[tuple(slice(None if step else 1) for step in x.stride())].nbytes


def _peer(workload: Workload) -> Step:
    """Null kernels give no values, so FSDP2's model is told that its batch is not packed."""
    from transformers import masking_utils

    look = masking_utils.find_packed_sequence_indices

    def unpacked(position_ids: Tensor) -> None:
        look(position_ids)

    mock.patch.object(masking_utils, "find_packed_sequence_indices", unpacked).start()
    return fsdp2(workload, device="cuda")


def count(name: str, system: str) -> Work:
    """In a process that has loaded the null GPU."""
    start_fake_world(RANKS)
    torch.backends.cudnn.enabled = False
    workload = replace(WORKLOADS[name], compute=torch.bfloat16)
    batch = tuple(part.cuda() for part in workload.batch(0))
    build = type(workload).model

    def on_the_gpu(self: Workload) -> nn.Module:
        with torch.device("cuda"):
            return build(self)

    with mock.patch.object(type(workload), "model", on_the_gpu):
        step = _peer(workload) if system == "fsdp2" else data_parallel(workload, device="cuda")
    for _ in range(2):
        step(batch)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    step(batch)
    work = Work(peak=torch.cuda.max_memory_allocated())
    with _Meter(work):
        step(batch)
    return work


def in_new_process(name: str, system: str, environment: dict[str, str]) -> Work:
    command = [sys.executable, "-m", "benchmarks.gpu_work", "--count", name, system]
    out = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True).stdout
    found = json.loads(out.splitlines()[-1])
    return Work(Counter(found["launches"]), Counter(found["nbytes"]), found["peak"], found["attention"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--by-op", action="store_true", help="also list each system's ops")
    parser.add_argument("--count", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.count:
        print(json.dumps(vars(count(*options.count))))
        return
    if not null_gpu.AVAILABLE:
        parser.error("this needs a CUDA 13 build of torch and a C compiler")
    with tempfile.TemporaryDirectory() as folder:
        environment = null_gpu.build(Path(folder))
        for name in options.workloads:
            works = {system: in_new_process(name, system, environment) for system in ("fsdp2", "fshard")}
            for system, work in works.items():
                launches, nbytes, peak = work.totals()
                print(
                    f"{name}, {system}: {launches} launches, {nbytes / 2**30:.2f} GiB read and written, "
                    f"peak {peak / 2**30:.2f} GiB, {' and '.join(work.attention)} attention"
                )
                for op, calls in work.launches.most_common() if options.by_op else ():
                    if calls:
                        print(f"    {op}: {calls} launches, {work.nbytes[op] / 2**30:.2f} GiB")
            ratios = (ours / theirs for theirs, ours in zip(*map(Work.totals, works.values()), strict=True))
            print(
                "{}: {:.2f}x the launches, {:.2f}x the bytes, {:.2f}x the peak".format(name, *ratios),
                flush=True,
            )
    print("These are counts, not times.")


if __name__ == "__main__":
    main()
