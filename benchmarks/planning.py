"""How good plans are: `python -m benchmarks.planning [memory] [time] [auto] [scale] [ranks] [solve]`.

memory  peak_bytes against the allocator's peak, under each strategy, with and without remat
time    the predicted step time against the measured one
auto    auto() against the hand-written policies and DDP, and within a budget
scale   the time and memory that it takes to plan Llama 3
ranks   the time that it takes to plan Llama 3 8B under FSDP alone, in each layout
solve   auto() on Llama 3 8B, against FSDP x TP written by hand
"""

import argparse
import itertools
import json
import resource
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function

import fshard
import plan_llama
from benchmarks.measure import take_turns
from benchmarks.ours import Trainer, megatron
from benchmarks.peers import PEERS
from benchmarks.workloads import WORKLOADS, Step, Workload
from fshard import Wrap

MIB = 2**20
Row = list[str]


def hand_written(remat: bool = False) -> dict[str, fshard.Policy]:
    policies = {
        strategy: fshard.path_policy({"": Wrap(strategy), "blocks.*": Wrap(strategy, remat=remat)})
        for strategy in ("full_shard", "shard_grad_op", "no_shard")
    }
    return {
        **policies,
        "tensor parallel": fshard.path_policy({"blocks.*": Wrap(remat=remat), **megatron("dp")}),
    }


def allocator_peak(start: Callable[[], Callable[[], object]]) -> int:
    """The most bytes in tensors during the second call of what `start` returns, `start`'s own included."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        run = start()
        run()
        with record_function("measured"):
            run()
        del run
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(Path(folder, "trace.json")))
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    window = next(event for event in events if event.get("name") == "measured")
    changes = sorted((e for e in events if e.get("name") == "[memory]"), key=lambda event: event["ts"])
    totals = zip(changes, itertools.accumulate(int(event["args"]["Bytes"]) for event in changes), strict=True)
    return max(total for event, total in totals if 0 <= event["ts"] - window["ts"] <= window["dur"])


def measured_peak(trainer: Trainer, workload: Workload) -> int:
    def start() -> Callable[[], Tensor]:
        step = trainer.start()
        return lambda: step(workload.batch(0))

    peak = torch.tensor(allocator_peak(start))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)


def step_times(steps: Mapping[str, Step], workload: Workload, count: int) -> dict[str, list[float]]:
    """Seconds, on the slower rank."""
    records = take_turns(steps, workload, 3, count, time.perf_counter)
    return {name: record.samples for name, record in records.items()}


def memory_rows(name: str, count: int) -> list[Row]:
    mesh, rows = fshard.make_mesh("cpu", dp=-1), []
    for remat in (False, True):
        for label, policy in hand_written(remat).items():
            trainer = Trainer(WORKLOADS[name], mesh, policy)
            predicted, measured = trainer.plan.peak_bytes, measured_peak(trainer, WORKLOADS[name])
            figures = f"{predicted / MIB:.1f}", f"{measured / MIB:.1f}", f"{predicted / measured - 1:+.1%}"
            rows.append([name, label + ", remat" * remat, *figures])
    return rows


def time_rows(name: str, count: int) -> list[Row]:
    mesh = fshard.make_mesh("cpu", dp=-1)
    fshard.calibrate(mesh)
    policies = hand_written() | {"full_shard, remat": hand_written(remat=True)["full_shard"]}
    trainers = {label: Trainer(WORKLOADS[name], mesh, policy) for label, policy in policies.items()}
    times = step_times({label: t.start() for label, t in trainers.items()}, WORKLOADS[name], count)
    columns = [t.plan.step_time for t in trainers.values()], [median(times[label]) for label in trainers]
    return [
        [name, label, *(f"{c[k] * 1e3:.1f} (#{sorted(c).index(c[k]) + 1})" for c in columns)]
        for k, label in enumerate(trainers)
    ]


def auto_rows(name: str, count: int) -> list[Row]:
    mesh, workload = fshard.make_mesh("cpu", dp=-1), WORKLOADS[name]
    trainers = {label: Trainer(workload, mesh, policy) for label, policy in hand_written().items()}
    budget = int(0.7 * trainers["no_shard"].plan.peak_bytes)
    frugal = Trainer(workload, mesh, fshard.auto(budget))
    within = f"{measured_peak(frugal, workload) / MIB:.1f} of {budget / MIB:.1f}"
    steps = {label: trainer.start() for label, trainer in trainers.items()}
    steps |= {"ddp": PEERS["ddp"](workload), "auto": Trainer(workload, mesh, fshard.auto()).start()}
    times = step_times(steps, workload, count)
    best = min(trainers, key=lambda label: median(times[label]))

    def against(other: str) -> str:
        return f"{median(a / b for a, b in zip(times['auto'], times[other], strict=True)):.2f}x"

    return [[name, f"{median(times['auto']) * 1e3:.1f}", f"{against(best)} ({best})", against("ddp"), within]]


def scale_rows(model: str, dp: int) -> list[Row]:
    start, mesh = time.process_time(), fshard.abstract_mesh("cuda", dp=dp, tp=8)
    plan = plan_llama.plan(plan_llama.make_model(model), mesh, plan_llama.by_hand(), 2 * dp, 8192)
    seconds, resident = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    layers = plan_llama.MODELS[model][1]
    return [[model, str(plan.mesh), f"{seconds:.1f}", f"{seconds / layers:.2f}", f"{resident / 1024:.0f}"]]


def layout_rows(layout: Literal["flat", "rows"], dp: int) -> list[Row]:
    policy = fshard.path_policy(dict.fromkeys(("", "blocks.*"), Wrap(layout=layout)))
    start, mesh = time.process_time(), fshard.abstract_mesh("cuda", dp=dp)
    plan_llama.plan(plan_llama.make_model("8B"), mesh, policy, dp, 8192)
    return [[layout, str(dp), f"{time.process_time() - start:.1f}"]]


def solve_rows(label: str, gibibytes: int | None) -> list[Row]:
    policy = (
        plan_llama.by_hand()
        if label == "FSDP x TP"
        else fshard.auto(gibibytes and gibibytes << 30, time_limit=600)
    )
    start, mesh = time.process_time(), fshard.abstract_mesh("cuda", dp=8, tp=8)
    plan = plan_llama.plan(plan_llama.make_model("8B"), mesh, policy, 16, 8192)
    seconds = time.process_time() - start
    return [[label, f"{seconds:.1f}", f"{plan.step_time * 1e3:.1f}", f"{plan.peak_bytes / 2**30:.1f}"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["memory", "time", "auto", "scale", "ranks", "solve"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["small", "wide", "long"])
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    each = [(name, args.steps) for name in args.workloads]
    models = [("8B", 128), ("8B", 8), ("8B", 2048), ("70B", 128), ("405B", 128)]
    layouts = list(itertools.product(("flat", "rows"), (8, 32768)))
    searches = [("FSDP x TP", None), ("auto()", None), ("auto(12 GiB)", 12)]
    parts: dict[str, tuple[str, Callable[..., list[Row]], int, Sequence[tuple[Any, ...]]]] = {
        "memory": ("workload | policy | predicted MiB | measured MiB | error", memory_rows, 2, each),
        "time": ("workload | policy | predicted ms | measured ms", time_rows, 2, each),
        "auto": ("workload | ms | time over the best by hand | over DDP | budget, MiB", auto_rows, 2, each),
        "scale": ("model | mesh | CPU seconds | a layer | resident MiB", scale_rows, 1, models),
        "ranks": ("layout | ranks | CPU seconds", layout_rows, 1, layouts),
        "solve": ("policy | CPU seconds | predicted ms | peak GiB", solve_rows, 1, searches),
    }
    if unknown := set(args.parts).difference(parts):
        parser.error(f"There is no part {unknown.pop()}. Choose from {', '.join(parts)}.")
    for heading, measure, ranks, cases in map(parts.__getitem__, args.parts):
        print(f"\n| {heading} |\n{'| --- ' * (heading.count('|') + 1)}|", flush=True)
        for case in cases:
            for row in fshard.launch(measure, ranks, *case)[0]:
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
