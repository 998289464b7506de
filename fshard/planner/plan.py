"""`Plan`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from fshard.errors import MeshError
from fshard.errors.arguments import checks_arguments
from fshard.passes.lower import lower
from fshard.passes.lower.trips import Execution, as_executed, end_turn
from fshard.passes.pipeline import Scheduled
from fshard.planner.hardware import Hardware
from fshard.planner.html import page
from fshard.planner.memory import Memory, memory_of, worst_peak_bytes
from fshard.planner.pipeline import pipeline_of
from fshard.planner.prediction import Prediction, parameters_of
from fshard.planner.table import table
from fshard.planner.tasks import in_order, tasks_of
from fshard.policy import as_policy


@checks_arguments()
@dataclass(frozen=True, repr=False)
class Plan(Prediction):
    """What one call does, as a table or a page. Every rank has the same plan, with the first rank's sizes."""

    def on(self, hardware: Hardware) -> "Plan":
        """The same plan, timed on other hardware."""
        if not isinstance(hardware, Hardware):
            raise MeshError(
                f"plan.on takes Hardware, such as Hardware.a100() or calibrate(mesh), but got {hardware!r}."
            )
        pipeline = self.pipeline and replace(self.pipeline, hardware=hardware)
        return replace(self, hardware=hardware, pipeline=pipeline)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page."""
        Path(path).write_text(page(self), encoding="utf-8", errors="replace")

    def __str__(self) -> str:
        return table(self)

    __repr__ = __str__


_PLANS: WeakKeyDictionary[Scheduled, Plan] = WeakKeyDictionary()  # `auto` has planned its choice already


def plan_of(scheduled: Scheduled, device: torch.device, hardware: Hardware) -> Plan:
    """Returns the plan of a call on `device`, which is its mesh's."""
    if scheduled not in _PLANS:
        _PLANS[scheduled] = _planned(scheduled, device, hardware)
    return _PLANS[scheduled].on(hardware)


def _planned(scheduled: Scheduled, device: torch.device, hardware: Hardware) -> Plan:
    mesh, assignment = scheduled.schedule.mesh, scheduled.assignment
    program = lower(scheduled.schedule, mesh.origin, device)
    executed, memory = as_executed(program.calls), memory_of(scheduled, program, device)
    tasks, pipeline = in_order(tasks_of(executed.calls, mesh, device), executed.positions), None
    if assignment.stage_axis is not None:
        pipeline = pipeline_of(scheduled, program, memory, device, hardware)
    return Plan(
        mesh,
        assignment.units,
        tuple(collective for task in tasks for collective in task.collectives),
        scheduled.fallbacks,
        as_policy(assignment),
        parameters_of(scheduled),
        hardware,
        tasks,
        tuple(_over_time(executed, memory, pipeline.under_way(0) if pipeline else ())),
        batch_gathers=scheduled.batch_gathers,
        worst_peak_bytes=pipeline.worst_peak_bytes if pipeline else worst_peak_bytes(program, memory),
        pipeline=pipeline,
    )


def _over_time(executed: Execution, memory: Sequence[Memory], others: Iterable[int]) -> Iterator[Memory]:
    """Yields the memory during each call, and at the return. `others` is what each turn finds under way."""
    more, last = iter(others), memory[0]
    extra = next(more, 0)
    for position in executed.positions:
        last = memory[position].plus(extra) if position < len(memory) - 1 else last
        yield last
        if executed.calls[position].fn is end_turn:
            extra = next(more, 0)
    yield memory[-1]
