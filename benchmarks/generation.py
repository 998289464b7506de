"""Greedy generation from pretrained models: `python -m benchmarks.generation [speed] [capacity]`.

speed     tokens a second on two ranks, beside `generate` on an FSDP2 model. All must choose the same tokens
capacity  what a write into a cache, and a token's decode, cost with more and more room to spare
"""

import argparse
import itertools
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import fshard

Generate = Callable[..., Tensor]

MODELS: dict[str, tuple[Any, str, str]] = {
    "smollm2": (AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", "left"),
    "t5-small": (AutoModelForSeq2SeqLM, "google-t5/t5-small", "right"),
}
TEXTS = (
    "The house is wonderful.",
    "A rank holds one share of each layer, and gathers the rest when it needs them.",
    "Good morning!",
    "Every row of the batch has a length of its own.",
)
CAPACITIES = (128, 1024, 8192)


def _model(name: str) -> tuple[Any, set[type]]:
    """Returns the model, and the classes of its blocks."""
    model = MODELS[name][0].from_pretrained(MODELS[name][1], dtype=torch.float32)
    return model, {type(x) for x in model.modules() if type(x).__name__.endswith(("DecoderLayer", "Block"))}


def _prompts(name: str, rows: int) -> dict[str, Tensor]:
    tokenizer: Any = AutoTokenizer.from_pretrained(MODELS[name][1], padding_side=MODELS[name][2])
    texts = [f"translate English to German: {TEXTS[row % len(TEXTS)]}" for row in range(rows)]
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))


def fsdp2(name: str) -> Generate:
    """Each rank continues its own rows. The root stays gathered, as it does by default."""
    (model, blocks), mesh = _model(name), fshard.make_mesh("cpu", dp=-1)
    for block in [x for x in model.modules() if type(x) in blocks]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    register_fsdp_forward_method(model, "generate")

    def generate(**options: Any) -> Tensor:
        own = {k: x.chunk(mesh.size())[mesh.get_rank()] for k, x in options.items() if isinstance(x, Tensor)}
        tokens = model.generate(**options | own, synced_gpus=True)
        parts = [torch.empty_like(tokens) for _ in range(mesh.size())]
        dist.all_gather(parts, tokens)
        return torch.cat(parts)

    return generate


def ours(name: str, axis: str = "dp") -> Generate:
    (model, blocks), mesh = _model(name), fshard.make_mesh("cpu", None, **{axis: -1})
    policy: fshard.Policy = fshard.ModuleWrapPolicy(blocks)
    if axis == "tp":
        policy = fshard.or_policy(fshard.hf_tp_policy(model), policy)
    return partial(fshard.hf_generate(model, mesh, policy), fshard.distribute(model, mesh, policy))


def _in_turns(runs: Mapping[str, Callable[[], Tensor]], repeats: int) -> dict[str, list[float]]:
    """Returns the seconds of each call. The first also compiles."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeats + 1):
        results = []
        for name, run in runs.items():
            dist.barrier()
            start = time.perf_counter()
            results.append(run())
            seconds[name].append(time.perf_counter() - start)
        assert all(torch.equal(result, results[0]) for result in results), "the systems disagree"
    return seconds


def speed(name: str, rows: int, tokens: int, repeats: int) -> dict[str, list[float]]:
    systems = {"fsdp2": fsdp2(name), "fshard": ours(name)}
    if name == "smollm2":  # T5 has no plan for tensor parallelism
        systems["fshard-tp"] = ours(name, "tp")
    options = _prompts(name, rows) | {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    return _in_turns({system: partial(run, **options) for system, run in systems.items()}, repeats)


def capacity(rows: int, tokens: int, repeats: int) -> tuple[dict[str, list[float]], ...]:
    """Returns the seconds of a step that writes one position, and of each generated token, by capacity."""
    mesh, generate = fshard.make_mesh("cpu", dp=-1), ours("smollm2", "tp")
    options = _prompts("smollm2", rows) | {"min_new_tokens": tokens, "max_new_tokens": tokens}
    caches = {size: torch.zeros(rows, 16, size, 64) for size in CAPACITIES}

    def write(params: object, cache: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        cache[:, :, position] = 1.0
        return cache, cache[:, :, :8].sum()

    step = fshard.shard(write, mesh, lambda node: None, donate_argnums=1, in_specs={2: fshard.Place()})

    def written(size: int) -> Tensor:
        caches[size], total = step({}, caches[size], torch.tensor([3]))
        return total

    gaps: dict[str, list[float]] = {str(size): [] for size in CAPACITIES}

    def generated(size: int) -> Tensor:
        times: list[float] = []
        clock = SimpleNamespace(put=lambda tokens: times.append(time.perf_counter()), end=lambda: None)
        with mock.patch("fshard.hf.caches._LEAST_ROOM", size):
            result = generate(**options, streamer=clock)
        gaps[str(size)] += [after - before for before, after in itertools.pairwise(times)]
        return result

    writes = _in_turns({str(size): partial(written, size) for size in CAPACITIES}, 20 * repeats)
    _in_turns({str(size): partial(generated, size) for size in CAPACITIES}, repeats)
    return writes, gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["speed", "capacity"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--rows", type=int, default=8, help="of the global batch")
    parser.add_argument("--tokens", type=int, default=32, help="new ones, for each row")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.parts) - {"speed", "capacity"}:
        parser.error(f"There is no part {unknown.pop()}. Choose from speed, capacity.")
    if options.rows % 2 or min(options.rows, options.tokens, options.repeats) < 1:
        parser.error("--rows must be even, and all numbers at least 1")
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    sizes = options.rows, options.tokens, options.repeats

    if "speed" in options.parts:
        print("\n| model | system | tokens a second | beside FSDP2 | first call |\n" + "| --- " * 5 + "|")
        for name in options.models:
            seconds = fshard.launch(speed, 2, name, *sizes)[0]
            for system, (first, *later) in seconds.items():
                rate = options.rows * options.tokens / median(later)
                ratio = median(peer / own for peer, own in zip(seconds["fsdp2"][1:], later, strict=True))
                print(f"| {name} | {system} | {rate:.1f} | {ratio:.2f}x | {first:.1f} s |", flush=True)
    if "capacity" in options.parts:
        writes, calls = fshard.launch(capacity, 2, *sizes)[0]
        print("\n| capacity | ms a write | ms a token |\n" + "| --- " * 3 + "|")
        for size in writes:
            write, token = median(writes[size][1:]), median(calls[size])
            print(f"| {size} | {write * 1e3:.2f} | {token * 1e3:.1f} |")


if __name__ == "__main__":
    main()
