"""Policy, propagation and scheduling, for a traced call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fshard.capture.call import Traced, trace_call
from fshard.capture.functions import as_on
from fshard.capture.signature import Signature
from fshard.ir import Layout
from fshard.passes.options import Options
from fshard.passes.propagate import Fallback, Placed, propagate
from fshard.passes.rewrite import rewritten
from fshard.passes.schedule import Schedule, schedule
from fshard.policy import Assignment, assign


@dataclass(frozen=True, eq=False)
class Scheduled:
    """The schedule's outputs are the `computed` results, then the inputs that the step writes to."""

    traced: Traced
    assignment: Assignment
    schedule: Schedule
    computed: tuple[int, ...]  # the other results are arguments that pass through
    fallbacks: tuple[Fallback, ...]
    spare: tuple[bool, ...]  # for each leaf, whether the step may take its memory


def capture_call(
    options: Options, signature: Signature, items: Sequence[Any], device: torch.device
) -> Traced:
    """Traces a call, and rewrites its graph. Neither depends on the policy."""
    traced = trace_call(options, signature, items, device)
    with as_on(device):
        return replace(traced, trace=rewritten(traced.trace, device))


def assign_call(options: Options, traced: Traced, incoming: Sequence[Layout | None]) -> Assignment:
    return assign(
        traced.trace,
        traced.signature.leaves,
        traced.paths,
        options.mesh,
        options.policy,
        params=options.params,
        data_axes=options.data_axes,
        in_specs=traced.in_specs,
        out_specs=traced.out_specs,
        incoming=incoming,
    )


def _computed(traced: Traced, assignment: Assignment) -> tuple[int, ...]:
    return tuple(
        i
        for i, (leaf, layout) in enumerate(zip(traced.same, assignment.outputs, strict=True))
        if leaf is None or layout not in (None, assignment.inputs[leaf])
    )


def place(options: Options, traced: Traced, assignment: Assignment) -> Placed:
    trace, computed = traced.trace, _computed(traced, assignment)
    outputs = (*(trace.graph.outputs[i] for i in computed), *trace.graph.outputs[len(traced.same) :])
    return propagate(
        replace(trace, graph=replace(trace.graph, outputs=outputs)),
        replace(assignment, outputs=tuple(assignment.outputs[i] for i in computed)),
        options.mesh,
        options.rules,
    )


def schedule_call(options: Options, traced: Traced, assignment: Assignment) -> Scheduled:
    trace, leaves, computed = traced.trace, traced.signature.leaves, _computed(traced, assignment)
    placed = place(options, traced, assignment)
    written, remade = set(trace.written), set(computed)
    successors = [
        *(None if (j := assignment.successors[i]) in written else j for i in computed),
        *trace.written,
    ]
    passed = {leaf for i, leaf in enumerate(traced.same) if i not in remade}
    spare = [
        i in written or (leaf.arg in options.donated and i not in passed) for i, leaf in enumerate(leaves)
    ]
    steps = schedule(placed, assignment, options.mesh, successors, spare)
    return Scheduled(traced, assignment, steps, computed, placed.fallbacks, tuple(spare))
