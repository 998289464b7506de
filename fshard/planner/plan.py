"""`Plan`."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from fshard.errors import MeshError
from fshard.errors.arguments import checks_arguments
from fshard.passes.lower import lower
from fshard.passes.lower.trips import as_executed
from fshard.passes.pipeline import Scheduled
from fshard.planner.hardware import Hardware
from fshard.planner.html import page
from fshard.planner.memory import memory_of, worst_peak_bytes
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
        return replace(self, hardware=hardware)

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
    tasks = in_order(tasks_of(program, mesh, device), executed)
    return Plan(
        mesh,
        assignment.units,
        tuple(collective for task in tasks for collective in task.collectives),
        scheduled.fallbacks,
        as_policy(assignment),
        parameters_of(scheduled),
        hardware,
        tasks,
        (*map(memory.__getitem__, executed), memory[-1]),
        batch_gathers=scheduled.batch_gathers,
        worst_peak_bytes=worst_peak_bytes(program, memory),
    )
