"""Finds the ops that have a rule and still gather the batch, so that a rank's work grows with the mesh."""

from dataclasses import dataclass

from fshard.compat.ops import Target, is_view, op_name
from fshard.ir import WHOLE, MeshShape, Split, spell
from fshard.ir.graph import Value
from fshard.kernels.experts import ROUTED_OUTER
from fshard.passes.propagate.choices import Execution, Placed
from fshard.policy import Assignment


@dataclass(frozen=True)
class BatchGather:
    """An op that reads all of a tensor which the ranks of `axes` had computed from their own examples."""

    op: Target
    source: str
    what: str
    axes: tuple[str, ...]

    def __str__(self) -> str:
        return f"{op_name(self.op)} at {self.source} gathers {self.what} over {','.join(self.axes)}"


def batch_gathers(placed: Placed, assignment: Assignment, mesh: MeshShape) -> tuple[BatchGather, ...]:
    """Returns the first such op of each of the user's lines that has no fallback.

    A gather doesn't count if the op is split another way instead, as by a placed weight: its work is shared.
    """
    layouts = placed.layouts()
    batch: set[tuple[Value, int]] = {
        (value, axis)
        for value, layout, role in zip(placed.graph.inputs, placed.inputs, assignment.roles, strict=False)
        if role is None
        for axis in layout.split_axes
    }
    axes, reported = sorted({axis for _, axis in batch}), {fallback.source for fallback in placed.fallbacks}
    found: dict[str, BatchGather] = {}
    for op in placed.graph.ops:
        choice, gathered = placed.choices[op], dict[Value, list[int]]()
        for axis in axes:
            reads = [(x, at.states[axis]) for x, at in zip(op.inputs, choice.inputs, strict=True)]
            whole = [x for x, state in reads if (x, axis) in batch and state is WHOLE]
            if any((x, axis) in batch and isinstance(state, Split) for x, state in reads):
                made = zip(op.results, choice.outputs, strict=True) if op.target is not ROUTED_OUTER else ()
                batch.update((x, axis) for x, at in made if isinstance(at.states[axis], Split))
            if whole and is_view(op.target):  # no work yet: it may be split again, or be just a few rows
                share = whole[0].nbytes // mesh.sizes[axis]
                batch.update((x, axis) for x in op.results if x.nbytes > share)
            elif whole and not any(
                (x, axis) not in batch and isinstance(state, Split) and state == layouts[x].states[axis]
                for x, state in reads
            ):
                gathered.setdefault(max(whole, key=lambda x: x.nbytes), []).append(axis)
        if gathered and choice.execution is Execution.RULE and op.origin.source not in reported:
            value, over = next(iter(gathered.items()))
            what = spell(value.shape, value.dtype)
            found.setdefault(
                op.origin.source, BatchGather(op.target, op.origin.source, what, mesh.named(over))
            )
    return tuple(found.values())
