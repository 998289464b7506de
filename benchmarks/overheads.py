"""What fshard itself costs: a call outside the graph, and the first call against depth."""

import time
from statistics import median
from unittest import mock

import torch
from torch import Tensor

import fshard
from benchmarks.ours import data_parallel
from benchmarks.workloads import Workload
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
    for layers, seconds in zip(DEPTHS, fshard.launch(first_calls, 2)[0], strict=True):
        each = 1e3 * seconds / layers
        print(f"The first call with {layers} layers takes {seconds:.1f} s: {each:.0f} ms a layer.")


if __name__ == "__main__":
    main()
