"""Chooses expert parallelism: where a policy has split a routed weight by expert, the rows go to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fshard.ir import WHOLE, Cut, Layout, MeshShape, Split
from fshard.ir.cut import chunk_sizes
from fshard.ir.graph import Graph, Op, Value
from fshard.ir.mesh import splits_rows
from fshard.kernels.experts import ROUTED_LINEAR, ROUTED_OUTER
from fshard.passes.propagate.choices import Choice, with_option
from fshard.rules import Option

ROUTED = (ROUTED_LINEAR, ROUTED_OUTER)


def experts_of(op: Op) -> int:
    """Returns how many experts a routed op has."""
    return (op.inputs[1] if op.target is ROUTED_LINEAR else op.results[0]).shape[0]


def dispatch_axis(op: Op, choice: Choice) -> int | None:
    """Returns the axis along which a routed op's rows travel, if they do."""
    weight = choice.inputs[1] if op.target is ROUTED_LINEAR else choice.outputs[0]
    return next((axis for axis, state in enumerate(weight.states) if splits_rows(state)), None)


@dataclass
class ExpertChooser:
    """Remembers how each index was first dispatched, so that its other products and gradients follow."""

    mesh: MeshShape
    _dispatched: dict[tuple[Value, int], tuple[int, Split]] = field(default_factory=dict)

    def choose(self, op: Op, have: Sequence[Layout], by_rule: Callable[[Op, int], Choice]) -> Choice | None:
        """Returns the choice of a routed op whose experts are split. `by_rule` decides all axes but one."""
        key, is_linear = (op.inputs[2], experts_of(op)), op.target is ROUTED_LINEAR
        axis, rows = self._dispatched.get(key, (None, None))
        if is_linear and (placed := self._placed_axis(have[1], key[1])) != axis:
            axis, rows = placed, None
        if axis is None:
            return None
        choice = by_rule(op, axis)
        rows = rows or self._rows(op, have, choice, axis)
        self._dispatched[key] = axis, rows
        experts = Split(0, Cut.even(key[1], self.mesh.sizes[axis]))
        option = Option((rows, experts, rows), (rows,)) if is_linear else Option((rows,) * 3, (experts,))
        return with_option(choice, axis, option)

    def _placed_axis(self, weight: Layout, experts: int) -> int | None:
        sizes = enumerate(self.mesh.sizes)
        return next((a for a, ranks in sizes if weight.states[a] == Split(0, Cut.even(experts, ranks))), None)

    def _rows(self, op: Op, have: Sequence[Layout], choice: Choice, axis: int) -> Split:
        """Returns the rows' split on `axis`: as they lie, or else an equal share of what each rank holds."""
        for layout in (have[0], have[2]):
            if isinstance(state := layout.states[axis], Split) and state.dim == 0:
                return state
        ranks = self.mesh.sizes[axis]
        others = self.mesh.count(a for a, s in enumerate(choice.inputs[2].states) if s is not WHOLE)
        sizes = chunk_sizes(op.inputs[2].shape[0], others * ranks)
        return Split(0, Cut.of(ranks, ((k % ranks, size) for k, size in enumerate(sizes))))


def routed_weights(graph: Graph) -> set[Value]:
    """Returns the values that routed weights are views or casts of, if those have the experts first too."""
    found, producers = set(), {value: op for op in graph.ops for value in op.results}
    for op in graph.ops:
        if op.target is ROUTED_LINEAR:
            weight = op.inputs[1]
            while weight in producers and len(producers[weight].inputs) == 1:
                weight = producers[weight].inputs[0]
            if weight.shape[:1] == (experts_of(op),):
                found.add(weight)
    return found
