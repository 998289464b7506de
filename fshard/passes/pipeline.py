"""Takes a call through the stages, from its trace to its schedule. None of them needs a process group."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fshard.capture.call import Traced, trace_call
from fshard.capture.functions import as_on
from fshard.capture.loops import MustUnrollError, making_loops
from fshard.capture.origins import naming_calls
from fshard.capture.signature import Signature
from fshard.ir import Layout
from fshard.ir.graph import Graph
from fshard.ir.inspection import after_pass, dump_note
from fshard.ir.listing import GraphListing
from fshard.ir.regions import NotPeriodicError
from fshard.passes.annotate import with_phases, with_ruled_ops_pure, with_salts, with_sections
from fshard.passes.folding import Folded, Job, fold, worth_folding
from fshard.passes.nans import with_probes
from fshard.passes.options import Options
from fshard.passes.propagate import Fallback, Placed, propagate
from fshard.passes.propagate.blowups import BatchGather, batch_gathers
from fshard.passes.propagate.listing import PlacedListing
from fshard.passes.rewrite import rewritten
from fshard.passes.schedule import FoldedSchedule, Schedule, extended, schedule
from fshard.passes.stages import StagedSchedule, schedule_stages, staying_gathered
from fshard.passes.taps import around_taps, with_taps_listed
from fshard.passes.unpacking import with_late_unpacking
from fshard.policy import Assignment, assign

_SPARE_LAYERS = (0, 4)  # for each attempt at folding: some schedules take more layers to settle


@dataclass(frozen=True, eq=False)
class Scheduled:
    """A call, ready to lower. Its outputs are the `computed` results, then the inputs that it writes to."""

    traced: Traced
    assignment: Assignment
    schedule: Schedule | FoldedSchedule | StagedSchedule
    computed: tuple[int, ...]  # the other results are arguments that pass through
    fallbacks: tuple[Fallback, ...]
    batch_gathers: tuple[BatchGather, ...]
    spare: tuple[bool, ...]  # for each leaf, whether the step may take its memory


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """Stops Python's cycle collector, which would walk a growing graph again and again, in vain."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def capture_call(
    options: Options, signature: Signature, items: Sequence[Any], device: torch.device
) -> Traced:
    """Traces a call, and runs the passes that don't depend on the policy."""
    with naming_calls() if options.check_nans else contextlib.nullcontext():
        traced = _traced(options, signature, items, device)
    if options.check_nans:
        traced = with_probes(traced, options)
    traced = replace(traced, trace=with_taps_listed(traced.trace, items))

    def checked(name: str, graph: Graph) -> Graph:
        after_pass(name, lambda: _listing(options, traced, graph))
        return graph

    graph = checked("trace", traced.trace.graph)
    graph = checked("ruled_ops", with_ruled_ops_pure(graph, options.rules))
    with as_on(device):
        graph = checked("rewrite", rewritten(replace(traced.trace, graph=graph), device).graph)
    graph = with_phases(with_salts(with_sections(graph)))
    graph = checked("phases", with_late_unpacking(graph, signature.leaves))
    return replace(traced, trace=replace(traced.trace, graph=graph))


def _traced(options: Options, signature: Signature, items: Sequence[Any], device: torch.device) -> Traced:
    """Traces a call with loops, or again without them if the step turns out to need that.

    A model that sets something up in its first call would keep its first microbatch out of the loop for good.
    """
    try:
        with making_loops() as script:
            traced = trace_call(options, signature, items, device)
        if traced.trace.advances or not script.has_settled:
            return traced
        with making_loops():
            return trace_call(options, signature, items, device)
    except MustUnrollError as error:
        error.undo()
    return trace_call(options, signature, items, device)


def _listing(options: Options, traced: Traced, graph: Graph) -> GraphListing:
    """Returns the graph, with the paths of the call's results and arguments."""
    paths = {
        x: f"result {'.'.join(path)}".strip() for x, path in zip(graph.outputs, traced.paths, strict=False)
    }
    leaves = zip(graph.inputs, traced.signature.leaves, strict=False)
    return GraphListing.of(graph, paths | {x: options.name(leaf.arg, leaf.keys) for x, leaf in leaves})


def assign_call(options: Options, traced: Traced, incoming: Sequence[Layout | None]) -> Assignment:
    """Asks the policy where the call's tensors live. `incoming` has the layouts in which they arrive."""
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


def schedule_call(options: Options, traced: Traced, assignment: Assignment) -> Scheduled:
    """Propagates layouts and schedules collectives: on the folded job, if its schedule repeats."""
    job, computed = job_of(options, traced, assignment), _computed(traced, assignment)

    def result(steps: Schedule | FoldedSchedule | StagedSchedule, placed: Placed, of: Job) -> Scheduled:
        gathers = batch_gathers(placed, of.assignment, options.mesh)
        return Scheduled(traced, assignment, steps, computed, placed.fallbacks, gathers, job.donated)

    def steps_of(placed: Placed, folded: Folded | None) -> Schedule | FoldedSchedule | StagedSchedule:
        if assignment.stage_axis is not None:
            return schedule_stages(placed, job, options.mesh, options.schedule, folded)
        if folded:
            return extended(schedule(placed, folded.job, options.mesh), folded, job)
        return schedule(placed, job, options.mesh)

    job = job if assignment.stage_axis is None else staying_gathered(job)
    for spare in _SPARE_LAYERS if worth_folding(assignment.units) else ():
        if not (folded := fold(job, spare)).folds:
            dump_note(
                "not_folded", "No run of layers is long enough, and alike in its ops, wiring and policy."
            )
            break
        after_pass("fold", lambda: GraphListing.of(folded.job.graph), folded.regions)
        placed = place(options, folded.job)
        try:
            return result(steps_of(placed, folded), placed, folded.job)
        except NotPeriodicError as error:
            dump_note("not_folded", f"The schedule doesn't repeat: {error}.")
    placed = place(options, job)
    return result(steps_of(placed, None), placed, job)


def _computed(traced: Traced, assignment: Assignment) -> tuple[int, ...]:
    return tuple(
        i
        for i, (leaf, layout) in enumerate(zip(traced.same, assignment.outputs, strict=True))
        if leaf is None or layout not in (None, assignment.inputs[leaf])
    )


def job_of(options: Options, traced: Traced, assignment: Assignment) -> Job:
    """Returns what the passes must do: make the results that don't pass through, and the written inputs."""
    trace, computed = traced.trace, _computed(traced, assignment)
    graph, written, whole = trace.graph, set(trace.written), Layout.whole(options.mesh)
    outputs = (*(graph.outputs[i] for i in computed), *graph.outputs[len(traced.same) :])
    layouts = (
        *(assignment.outputs[i] for i in computed),
        *(assignment.inputs[i] if i < len(assignment.inputs) else whole for i in trace.written),
    )
    successors = (
        *(None if (j := assignment.successors[i]) in written else j for i in computed),
        *trace.written,
    )
    remade = set(computed)
    passed = {leaf for i, leaf in enumerate(traced.same) if i not in remade}
    spare = tuple(
        (i in written and not options.check_nans) or (leaf.arg in options.donated and i not in passed)
        for i, leaf in enumerate(traced.signature.leaves)
    )
    return Job(
        replace(graph, outputs=outputs), replace(assignment, outputs=layouts, successors=successors), spare
    )


def place(options: Options, job: Job) -> Placed:
    """Chooses the layouts that each of the job's ops reads and makes."""
    placed = around_taps(job.graph, lambda x: propagate(x, job.assignment, options.mesh, options.rules))
    after_pass("propagate", lambda: PlacedListing.placed(placed, options.mesh))
    return placed
