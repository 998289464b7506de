"""Plans a training step of Llama 3 405B on a pipeline of abstract GPUs, and sets its bubbles beside theory's.

python -m benchmarks.pipeline_plans --dp 128 --pp 16 --tp 8 --microbatches 32
"""

import argparse
import time

import fshard
import plan_llama
from plan_llama import SCHEDULES, Schedule

GIB = 1 << 30
LENGTH = 8192

_COLUMNS = (
    "Schedule",
    "Stages",
    "CPU seconds, with building the model",
    "Bubble",
    "With equal stages and free transfers",
    "Textbook",
    "Peak GiB along pp",
)


def plan_of(
    schedule: Schedule,
    stages: int,
    name: str = "405B",
    dp: int = 128,
    pp: int = 16,
    tp: int = 8,
    microbatches: int = 32,
) -> fshard.Plan:
    """Returns the plan with remat and global clipping. A microbatch has one sequence for each dp rank."""
    model, mesh = plan_llama.make_model(name), fshard.abstract_mesh("cuda", dp=dp, pp=pp, tp=tp)
    policy, rows = plan_llama.pipelined(model, stages, remat=True), microbatches * dp
    return plan_llama.plan(model, mesh, policy, rows, LENGTH, microbatches, clip=True, schedule=schedule)


def textbook_bubble(schedule: Schedule, stages: int, pp: int, microbatches: int) -> float:
    """Returns idle time over busy time: (p - 1) / m, over the stages on a rank.

    Zero-bubble leaves a third of that, if the forward pass and the two parts of the backward pass take
    equally long.

    >>> textbook_bubble("1f1b", 32, 16, 32), textbook_bubble("zero_bubble", 16, 16, 32)
    (0.234375, 0.15625)
    """
    return (pp - 1) / microbatches / (stages / pp) / (3 if schedule == "zero_bubble" else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Plan Llama 3 on a pipeline, under each schedule.")
    parser.add_argument("--model", choices=plan_llama.MODELS, default="405B")
    parser.add_argument("--dp", type=int, default=128)
    parser.add_argument("--pp", type=int, default=16)
    parser.add_argument("--tp", type=int, default=8)
    parser.add_argument("--microbatches", type=int, default=32)
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=SCHEDULES)
    parser.add_argument("--stages", nargs="+", type=int, help="by default, one for each pp rank and then two")
    options = parser.parse_args()
    pp, microbatches = options.pp, options.microbatches
    print(f"| {' | '.join(_COLUMNS)} |\n|{' --- |' * len(_COLUMNS)}")
    for schedule in options.schedules:
        for stages in options.stages or (pp, 2 * pp):
            start = time.process_time()
            pipeline = plan_of(
                schedule, stages, options.model, options.dp, pp, options.tp, microbatches
            ).pipeline
            assert pipeline is not None
            textbook = textbook_bubble(schedule, stages, pp, microbatches)
            bubbles = " | ".join(
                f"{bubble:.3f}" for bubble in (pipeline.bubble, pipeline.ideal_bubble, textbook)
            )
            peaks = ", ".join(f"{peak / GIB:.1f}" for peak in pipeline.peak_bytes)
            seconds = time.process_time() - start
            print(f"| {schedule} | {stages} | {seconds:.1f} | {bubbles} | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
