"""What a plan holds: its units, collectives and parameters, and the memory and time that they predict."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from fshard.ir import Layout, MeshShape, Shape
from fshard.passes.lower import Collective
from fshard.passes.pipeline import Scheduled
from fshard.passes.propagate import Fallback
from fshard.passes.propagate.blowups import BatchGather
from fshard.planner.hardware import Hardware
from fshard.planner.memory import Memory
from fshard.planner.pipeline import Pipeline
from fshard.planner.tasks import Task, Timeline, simulate
from fshard.policy import Policy, Unit


@dataclass(frozen=True)
class Parameter:
    path: str
    shape: Shape
    dtype: torch.dtype
    layout: Layout


def parameters_of(scheduled: Scheduled) -> tuple[Parameter, ...]:
    assignment = scheduled.assignment
    leaves = zip(scheduled.traced.signature.leaves, assignment.roles, assignment.inputs, strict=True)
    return tuple(
        Parameter(leaf.path, leaf.shape, leaf.dtype, layout) for leaf, role, layout in leaves if role == ""
    )


@dataclass(frozen=True)
class Search:
    """How `auto` came to a plan."""

    budget: int | None
    evaluated: int  # candidates that were planned in full
    timed_out: bool  # so the plan is the best one found by then


@dataclass(frozen=True, repr=False)
class Prediction:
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
    batch_gathers: tuple[BatchGather, ...] = ()
    worst_peak_bytes: int | None = None  # if rows travel to experts: with all of them on the first rank's
    pipeline: Pipeline | None = None

    @cached_property
    def memory(self) -> Memory:
        """What a rank holds at the peak. In a pipeline, that is a rank of the position that needs most."""
        return max(
            self.pipeline.memory if self.pipeline else self.memory_over_time, key=lambda memory: memory.total
        )

    @property
    def peak_bytes(self) -> int:
        """The most tensor memory that a rank holds at once."""
        return self.memory.total

    @cached_property
    def timeline(self) -> Timeline:
        if self.pipeline is None:
            return simulate(self.tasks, self.mesh, self.hardware)
        turns = (span.start for span in self.pipeline.spans if span.position == 0)
        return replace(simulate(self.tasks, self.mesh, self.hardware, turns), total=self.step_time)

    @property
    def step_time(self) -> float:
        """Predicted seconds, on `hardware`."""
        return self.pipeline.step_time if self.pipeline else self.timeline.total
