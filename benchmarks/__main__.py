"""Measures fshard beside PyTorch's own parallelism, on Gloo ranks of one thread each."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import fshard
from benchmarks import measure
from benchmarks.chart import bar_chart
from benchmarks.measure import SYSTEMS, Record
from benchmarks.report import CAVEAT, breakdown, check_losses, progress, ratio, table, totals
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Command:
    run: Callable[[str, Sequence[str], int, int], dict[str, Record]]
    title: str
    unit: str
    workloads: tuple[str, ...]
    steps: int
    systems: tuple[str, ...] = ("fsdp2", "fsdp1", "ddp", "fshard", "fshard-no-shard")


COMMANDS = {
    "speed": Command(measure.speed, "Median step time, and speed", "ms", ("small", "wide", "long"), 20),
    "whole": Command(
        measure.whole_run,
        "Time of the whole run, set-up and first call included, and speed",
        "s",
        ("ragged",),
        100,
        ("fsdp2", "fshard"),
    ),
    "memory": Command(measure.memory, "Peak memory of a rank, and that", "MiB", ("big",), 4),
    "activations": Command(
        partial(measure.memory, at_rest=True), "Peak memory above that at rest, and that", "MiB", ("deep",), 1
    ),
    "traffic": Command(measure.traffic, "Bytes that a rank sends in a step, and that", "MiB", ("wide",), 3),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("command", nargs="?", default="speed", choices=COMMANDS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument(
        "--systems",
        nargs="+",
        choices=SYSTEMS,
        metavar="SYSTEM",
        help="any of %(choices)s; ratios are to fsdp2, or without it to the first",
    )
    parser.add_argument("--steps", type=int, help="measured steps")
    parser.add_argument(
        "--warmup", type=int, default=3, help="steps taken first, and not measured; whole has none"
    )
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the speeds in")
    options = parser.parse_args()
    if options.warmup < 0 or (options.steps is not None and options.steps < 1):
        parser.error("--steps must be at least 1, and --warmup at least 0")
    return options


def main() -> None:
    options = parse()
    command = COMMANDS[options.command]
    systems = list(dict.fromkeys(options.systems or command.systems))
    baseline = "fsdp2" if "fsdp2" in systems else systems[0]
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    runs = [systems]
    if options.command in ("memory", "activations"):
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that freed tensors go back to the system.
        runs = [[system] for system in systems]

    results: dict[str, dict[str, Record]] = {}
    for workload in options.workloads or command.workloads:
        records = results[workload] = {}
        for together in runs:
            print(f"{workload}: {', '.join(together)}", file=sys.stderr)
            records |= fshard.launch(
                command.run, 2, workload, together, options.warmup, options.steps or command.steps
            )[0]

    print(f"\n{command.title} as a multiple of {baseline}'s (torch {torch.__version__}, 2 ranks):\n")
    if options.command == "whole":
        print(f"{table(totals(results), baseline, command.unit, speedup=True)}\n\n{breakdown(results)}")
    else:
        print(table(results, baseline, command.unit, speedup=options.command == "speed"))
    if options.command == "speed":
        print(f"\n{progress(results)}")
    for workload, records in results.items():
        check_losses(workload, records, baseline)
    print(f"\nEvery system followed the same loss curve. {CAVEAT}")
    if options.chart and options.command == "speed":
        speeds = {
            workload: {
                name: ratio(record, records[baseline], speedup=True) for name, record in records.items()
            }
            for workload, records in results.items()
        }
        options.chart.write_text(bar_chart(f"Speed as a multiple of {baseline}'s, on 2 CPU ranks", speeds))


if __name__ == "__main__":
    main()
