"""`Plan`."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from fshard.errors import MeshError
from fshard.layout import MeshShape
from fshard.lower import Collective, lower
from fshard.plan.hardware import Hardware
from fshard.plan.memory import Memory, memory_of
from fshard.plan.page import page
from fshard.plan.parameters import Parameter, parameters_of
from fshard.plan.table import table
from fshard.plan.timeline import Timeline, simulate
from fshard.plan.work import Task, tasks_of
from fshard.policy import Policy, Unit, as_policy
from fshard.propagate import Fallback
from fshard.staging import Staged


@dataclass(frozen=True)
class Search:
    """How `auto` came to a plan."""

    budget: int | None
    evaluated: int  # candidates that were planned in full
    timed_out: bool  # so the plan is the best one found by then


@dataclass(frozen=True, repr=False)
class Plan:
    """What one call does. Sizes are those of the mesh's first rank, so every rank has the same plan."""

    mesh: MeshShape
    units: tuple[Unit, ...]
    collectives: tuple[Collective, ...]
    fallbacks: tuple[Fallback, ...]
    policy: Policy
    parameters: tuple[Parameter, ...]
    hardware: Hardware
    tasks: tuple[Task, ...] = field(hash=False)
    memory_over_time: tuple[Memory, ...] = field(hash=False)  # during each task, then at the return
    search: Search | None = None

    @cached_property
    def memory(self) -> Memory:
        """What a rank holds at the peak."""
        return max(self.memory_over_time, key=lambda memory: memory.total)

    @property
    def peak_bytes(self) -> int:
        """The most tensor memory that a rank holds at once."""
        return self.memory.total

    @cached_property
    def timeline(self) -> Timeline:
        return simulate(self.tasks, self.mesh, self.hardware)

    @property
    def step_time(self) -> float:
        """Predicted seconds, on `hardware`."""
        return self.timeline.total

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


def plan_of(staged: Staged, device: torch.device, hardware: Hardware) -> Plan:
    mesh, assignment = staged.schedule.mesh, staged.assignment
    program = lower(staged.schedule, mesh.origin, device)
    tasks = tasks_of(program, mesh, device)
    return Plan(
        mesh,
        assignment.units,
        tuple(collective for task in tasks for collective in task.collectives),
        staged.fallbacks,
        as_policy(assignment),
        parameters_of(staged),
        hardware,
        tasks,
        memory_of(staged, program, device),
    )
