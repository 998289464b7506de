"""What fshard itself costs: a call outside the graph, its guards, and the first call against depth."""

import time
from statistics import median
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor
from torch.func import functional_call, grad

import fshard
from benchmarks.ours import data_parallel
from benchmarks.workloads import Workload
from fshard.ir.trace import Trace
from fshard.runtime.calls.executable import Executable
from llama import Config

LEAVES, UNITS, CALLS = 1000, 50, 200
DEPTHS = (8, 20, 40, 80)

Tree = dict[str, Tensor]


def call_overhead() -> float:
    """The median milliseconds of a call that are not spent in its program, the rank check included."""
    mesh, policy = fshard.make_mesh("cpu", dp=-1), fshard.path_policy({"*": True})
    state = fshard.distribute({f"{i % UNITS}.w{i}": torch.ones(8) for i in range(LEAVES)}, mesh, policy)

    def fn(state: Tree, batch: Tensor) -> Tree:
        return {name: value * batch.mean() for name, value in state.items()}

    step, batch = fshard.shard(fn, mesh, policy, donate_argnums=0), torch.ones(4)
    run, inside, samples = Executable.run, [], []

    def timed(executable: Executable, inputs: list[Tensor]) -> list[Tensor]:
        start = time.perf_counter()
        outputs = run(executable, inputs)
        inside.append(time.perf_counter() - start)
        return outputs

    with mock.patch.object(Executable, "run", timed):
        for _ in range(CALLS):
            start = time.perf_counter()
            state = step(state, batch)
            samples.append(time.perf_counter() - start - inside[-1])
    return median(samples) * 1e3


def guards() -> float:
    """The median milliseconds that it takes to check the Python state of a 30-layer Hugging Face Llama."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 256}
    config = transformers.AutoConfig.for_model("llama", **sizes, num_hidden_layers=30, use_cache=False)
    auto: Any = transformers.AutoModelForCausalLM
    model, tokens = auto.from_config(config), torch.zeros(2, 8, dtype=torch.int64)
    mesh, policy = fshard.make_mesh("cpu", dp=-1), fshard.ModuleWrapPolicy({type(model.model.layers[0])})
    gradient = grad(lambda params, x: functional_call(model, params, x, {"labels": x}).loss)
    step, params = fshard.shard(gradient, mesh, policy), fshard.distribute(model, mesh, policy)
    check, samples = Trace.still_valid, []

    def timed(trace: Trace) -> bool:
        start = time.perf_counter()
        is_valid = check(trace)
        samples.append(time.perf_counter() - start)
        return is_valid

    with mock.patch.object(Trace, "still_valid", timed):
        for _ in range(CALLS // 4):
            step(params, tokens)
    return median(samples) * 1e3


def first_calls() -> list[float]:
    """Seconds to shard a model, trace, plan and take the first step. One layer goes first, to warm up."""
    seconds = []
    for layers in (1, *DEPTHS):
        workload = Workload(Config(width=64, layers=layers, vocab=256), rows=2, length=8)
        start = time.perf_counter()
        data_parallel(workload)(workload.batch(0))
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


def main() -> None:
    outside = max(fshard.launch(call_overhead, 2))
    print(f"A call with {LEAVES:,} leaves spends {outside:.2f} ms outside the graph.")
    print(f"The guards of a 30-layer Llama take {max(fshard.launch(guards, 2)):.2f} ms a call.")
    for layers, seconds in zip(DEPTHS, fshard.launch(first_calls, 2)[0], strict=True):
        each = 1e3 * seconds / layers
        print(f"The first call with {layers} layers takes {seconds:.1f} s: {each:.0f} ms a layer.")


if __name__ == "__main__":
    main()
