"""Finds the ops that have a rule and still gather the batch, so that a rank's work grows with the mesh."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fshard.compat.ops import Target, is_view, op_name
from fshard.ir import Layout, MeshShape, Split, spell
from fshard.ir.graph import Op, Phase, Value
from fshard.ir.resizing import at_hints
from fshard.ir.sizes import hint, is_symbolic
from fshard.kernels.experts import ROUTED_OUTER
from fshard.kernels.flex import FLEX_OPS
from fshard.passes.propagate.choices import Choice, Execution, Placed
from fshard.policy import Assignment
from fshard.rules.library import FAMILIES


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
    """Returns the first such op of each of the user's lines that has no fallback."""
    layouts, reported = placed.layouts(), {fallback.source for fallback in placed.fallbacks}
    batches = [_Batch(axis, ranks, layouts) for axis, ranks in enumerate(mesh.sizes)]
    # An optimizer's state that mirrors no parameter, such as Adafactor's, is split as a batch is.
    state_only = {placed.graph.inputs[i] for i in assignment.successors if i is not None}
    state_only -= {x for op in placed.graph.ops if op.origin.phase is not Phase.UPDATE for x in op.inputs}
    for value, layout, role in zip(placed.graph.inputs, placed.inputs, assignment.roles, strict=False):
        if value in state_only:
            continue
        for batch, state in zip(batches, layout.states, strict=True):
            if role is None and isinstance(state, Split) and hint(value.shape[state.dim]) > 1:
                batch.rows[value] = hint(value.shape[state.dim])
                batch.by_position |= state.dim > 0
    batches = [batch for batch in batches if batch.rows]
    found: dict[str, BatchGather] = {}
    for op in placed.graph.ops:
        choice, source = placed.choices[op], op.origin.source
        gathered = {batch.axis: x for batch in batches if (x := batch.visit(op, choice))}
        if gathered and choice.execution is Execution.RULE and source not in reported:
            value = next(iter(gathered.values()))
            what = spell(at_hints(value.shape), value.dtype)
            found.setdefault(source, BatchGather(op.target, source, what, mesh.named(gathered)))
    return tuple(found.values())


@dataclass
class _Batch:
    """Follows the values that have a part for each example, where one axis splits the examples."""

    axis: int
    ranks: int
    layouts: Mapping[Value, Layout]
    by_position: bool = False  # it splits each sequence
    rows: dict[Value, int] = field(default_factory=dict)  # for each, those of the argument that it stems from
    turned: set[Value] = field(
        default_factory=set
    )  # split by something else, so a sum over that has all rows

    def visit(self, op: Op, choice: Choice) -> Value | None:
        """Notes the op's results. Returns the operand that it works on whole, if it does."""
        reads = [(x, layout.states[self.axis]) for x, layout in zip(op.inputs, choice.inputs, strict=True)]
        split = [(x, state) for x, state in reads if x in self.rows and isinstance(state, Split)]
        for x, state in split if op.target is not ROUTED_OUTER else ():
            made = self.layouts[x].states[self.axis]
            turned = x in self.turned or (isinstance(made, Split) and made.dim != state.dim)
            self.turned.update(op.results if turned else ())
            for result, layout in zip(op.results, choice.outputs, strict=True):
                has_all = (turned and 2 * result.nbytes > x.nbytes) or _moves_rows(op, x, state, result)
                if isinstance(layout.states[self.axis], Split) or (has_all and not op.origin.backward):
                    self.rows.setdefault(result, self.rows[x])
        unsplit = [x for x, state in reads if x in self.rows and not isinstance(state, Split)]
        if (whole := max(unsplit, key=lambda x: x.nbytes, default=None)) is None:
            return None
        if op.target in FLEX_OPS and split:  # its queries stay split, as in any attention on a split sequence
            return None
        # A view is no work yet, and may be split again. Lengths and a mask's positions are little work.
        counts = all(
            not x.dtype.is_floating_point and (self.by_position or x.shape[1:] in ((), (1,))) for x in unsplit
        )
        if is_view(op.target) or counts:
            results = op.results if is_view(op.target) or not op.origin.backward else ()
            large = (x for x in results if x.shape and hint(x.numel) * self.ranks > hint(whole.numel))
            self.rows.update(dict.fromkeys(large, self.rows[whole]))
            return None
        # The work is shared if something else is split: a placed weight, or the batch, which this then isn't.
        others = ((x, state) for x, state in reads if self.rows.get(x) != self.rows[whole])
        shared = any(isinstance(s, Split) and s == self.layouts[x].states[self.axis] for x, s in others)
        return None if shared else whole


def _moves_rows(op: Op, x: Value, state: Split, result: Value) -> bool:
    """Returns whether a pending result only has the examples in new places, as indexing gives them."""
    if op.target in FAMILIES["matmul"] or state.dim == len(x.shape) - 1:
        return False
    return len(result.shape) > 1 and _are_same(result.shape[-1], x.shape[-1]) and 2 * result.nbytes > x.nbytes


def _are_same(a: int, b: int) -> bool:
    """A length that happens to equal a width must not be pinned for the sake of a warning."""
    return a is b if is_symbolic(a) or is_symbolic(b) else a == b
