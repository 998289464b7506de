"""Finds the ways in which a step costs more than it needs to, or may not do what was meant."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fshard.capture.signature import MODES, Signature
from fshard.errors import warn
from fshard.ir import Layout, spell
from fshard.ir.graph import Phase
from fshard.ir.listing import stored_as
from fshard.ir.trace import Change, Read
from fshard.passes.options import Options
from fshard.passes.pipeline import Scheduled
from fshard.passes.schedule.instructions import Gather, Send, readers_of
from fshard.passes.stages import StagedSchedule
from fshard.policy.dataflow import Dataflow

_LARGE = 1 << 22  # bytes
_SHAPE_RETRACES, _VALUE_RETRACES = 8, 3  # caused by one argument, before a warning
_CALLS_A_TRACE = 500  # with more between two traces, those cost little
_SIZES = (
    "One trace serves all sizes unless the step makes one a plain number, as len(), int(), range() and a "
    "loop do. Compute with tensor.shape[i] itself, or pad to a few shapes, as from_local(multiple=) does."
)
_AS_TENSOR = "Each Python value needs a trace of its own: pass a number that changes as a 0-d tensor."
_IN_CLOSURE = (
    "Make a number that changes a 0-d tensor, and pass other values that change as tensor arguments."
)
_READ = (
    "Each answer needs a trace of its own: keep the value as a tensor, and mask in place of selecting, or "
    "return it and read it outside the step."
)
_ADVANCED = "Keep a count in a tensor, and call next() outside the step: then one trace serves every call."


def diagnose(scheduled: Scheduled) -> Iterator[str]:
    """Yields the warnings that a schedule deserves before its first call."""
    if scheduled.fallbacks:
        yield (
            "These ops have no sharding rule, so their inputs are gathered and they run replicated: "
            f"{'; '.join(map(str, scheduled.fallbacks))}. "
            "The results are right. To keep them split, pass rules={op: rule} to shard."
        )
    if scheduled.batch_gathers:
        yield (
            "These ops gather the batch, so a rank's work and memory grow with the mesh: "
            f"{_some([*map(str, scheduled.batch_gathers)])}. The results are right. If each example can be "
            "treated alone, keep the op off the batch's dimension. If the gather is meant, say so with "
            "fshard.constrain(x, Place(axis=Replicate()))."
        )
    if isinstance(scheduled.schedule, StagedSchedule):
        yield from _idle_stages(scheduled.schedule)
        if strays := _strays(scheduled.schedule):
            yield (
                f"These weights are stored on one stage but read only on another, so each call sends them: "
                f"{_some(strays)}. Give them a unit of their own, with the stage on which they run."
            )
    if large := _large_closures(scheduled):
        yield (
            f"The step closes over large tensors, which every rank keeps whole: {_some(large)}. "
            "To shard them, pass them in an argument in params_argnums."
        )
    if trained := _trained_though_frozen(scheduled):
        yield (
            f"The step trains parameters whose requires_grad is False: {_some(trained)}. torch.func.grad "
            "ignores that flag. To freeze them, split them off with "
            "fshard.partition(params, lambda path, p: p.requires_grad), and differentiate the first half."
        )


def _idle_stages(schedule: StagedSchedule) -> Iterator[str]:
    ranks, axis = schedule.mesh.sizes[schedule.axis], schedule.mesh.names[schedule.axis]
    used = {unit.stage.index % ranks for unit in schedule.units if unit.stage and unit.leaves}
    if unused := [f"{axis}={position}" for position in range(ranks) if position not in used]:
        yield f"The pipeline's ranks at {_some(unused)} have no stage, and will idle. Use more stages."
    if schedule.microbatches == 1:
        yield (
            "The pipeline's stages will idle, since the step has one microbatch and they work on it in turn. "
            f"The results are right. Use fshard.accumulate(grad(loss), {4 * ranks}), with grad inside it."
        )
    for obstacle in dict.fromkeys(section.obstacle for section in schedule.sections if section.obstacle):
        yield (
            f"The pipeline's stages will idle, since the microbatches must run one at a time: {obstacle}. "
            "The results are right."
        )


def _strays(schedule: StagedSchedule) -> list[str]:
    instrs = schedule.listing.nodes
    readers = readers_of(instrs)
    gathered = (zip(x.inputs, x.outputs, strict=True) for x in instrs if isinstance(x.action, Gather))
    return [
        stored_as(stored.layout)
        for stored, whole in itertools.chain.from_iterable(gathered)
        if whole.value.nbytes >= _LARGE
        and all(isinstance(x.action, Send) and x.origin.phase is Phase.FORWARD for x in readers[whole])
        if readers[whole]
    ]


def batch_on_stages(scheduled: Scheduled, layouts: Sequence[Layout | None]) -> Iterator[str]:
    """Yields a warning if the batch arrives split over a pipeline's axis."""
    axis, mesh = scheduled.assignment.stage_axis, scheduled.schedule.mesh
    batch = (x for x, role in zip(layouts, scheduled.assignment.roles, strict=True) if x and role is None)
    if any(len(x.states) == mesh.ndim and axis in x.split_axes for x in batch):
        yield (
            f"The batch is split over {mesh.names[axis or 0]}, along which the pipeline's stages lie, so "
            "each call gathers it, and each stage's rows count as more rows. If the stages load the same "
            "rows, leave that axis out of from_local's axes: pass axes=() if there is no other."
        )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + ", and more" * (len(names) > 3)


def _large_closures(scheduled: Scheduled) -> list[str]:
    trace = scheduled.traced.trace
    pairs = zip(trace.captured, trace.graph.inputs[len(scheduled.traced.signature.leaves) :], strict=False)
    return [f"{c.name} ({spell(v.shape, v.dtype)})" for c, v in pairs if v.nbytes >= _LARGE]


def _trained_though_frozen(scheduled: Scheduled) -> list[str]:
    """Returns the frozen parameters that the step moves by a gradient, other than by averaging in others."""
    trace, leaves = scheduled.traced.trace, scheduled.traced.signature.leaves
    graph = trace.graph
    owned = {i for i in trace.modules.owned if scheduled.assignment.roles[i] == ""}
    flagged = {i for i in owned if leaves[i].requires_grad}
    frozen = owned - flagged
    if not (flagged and frozen):
        return []
    flow = Dataflow(graph)
    trainable = {flow.family(graph.inputs[i]) for i in flagged}
    return [
        leaves[i].path
        for i, value in zip(scheduled.assignment.successors, graph.outputs, strict=False)
        if i is not None and i in frozen and value in flow.from_gradient
        if flow.family(value) is flow.family(graph.inputs[i]) and flow.family(value) not in trainable
    ]


class Retraces:
    """Counts a step's new traces by the argument that caused them."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._causes: defaultdict[str, list[int]] = defaultdict(list)  # the calls that each made a trace for
        self._warned: set[str] = set()
        self.calls = 0
        self.obstacle = ""  # what has kept a symbolic trace to one size, if anything has

    def note(self, before: Signature, now: Signature, stale: Change | None) -> None:
        """Counts a new trace, given the last one's signature. Warns once if one cause keeps recurring.

        `stale` is what has changed since the last trace for the same signature, if there is one.
        """
        if stale:
            change = f"something that it closes over changes: {_spell_change(stale)}"
            self._count(stale.name, _SHAPE_RETRACES, change, _IN_CLOSURE)
            return
        changed = [
            name for name, fact in now.facts.items() if before.facts.get(name) != fact and name != MODES
        ]
        if changed:
            name = changed[0]
            change = f"{name} changes, this time from {before.facts.get(name)} to {now.facts[name]}"
            if any(name == self._options.name(leaf.arg, leaf.keys) for leaf in now.leaves):
                change += f", and {self.obstacle}" if self.obstacle else ""
                remedy = "Make it contiguous." if "strides" in change else _SIZES
                self._count(self.obstacle or name, _SHAPE_RETRACES, change, remedy)
            else:
                self._count(name, _VALUE_RETRACES, change, _AS_TENSOR)
        elif before.statics != now.statics:
            change = "an argument is a new object on each call"
            self._count(change, _VALUE_RETRACES, change, _AS_TENSOR)

    def note_condition(self, obstacle: str, of_user: bool) -> None:
        """Counts a symbolic trace for sizes that failed a condition. Uneven splits take a few of those."""
        limit = _SHAPE_RETRACES if of_user else 2 * _SHAPE_RETRACES
        self._count(obstacle, limit, f"a size of its batch changes, and {obstacle}", _SIZES)

    def note_read(self, read: Read) -> None:
        """Counts a trace that was made because the batch gave this read a new answer."""
        change = f"what it reads of its batch at {read.source} changes"
        self._count(change, _SHAPE_RETRACES, change, _READ)

    def note_advance(self, state: Change) -> None:
        """Counts a trace that serves one call only."""
        self._count(state.name, _VALUE_RETRACES, f"it reads and advances {_spell_change(state)}", _ADVANCED)

    def _count(self, cause: str, limit: int, change: str, remedy: str) -> None:
        recent = self._causes[cause] = [*self._causes[cause], self.calls][-limit:]
        if (
            len(recent) == limit
            and self.calls - recent[0] <= limit * _CALLS_A_TRACE
            and cause not in self._warned
        ):
            self._warned.add(cause)
            warn(f"The step keeps retracing because {change}. {remedy}")


def _spell_change(change: Change) -> str:
    return f"{change.name}, this time {change.detail}" if change.detail else change.name
