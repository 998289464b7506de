"""Chooses each op's layouts, in a forward walk over the graph and then a backward one.

The forward walk gives each op, in order, the choice that is cheapest for its inputs as they lie. An op whose
rule can't take them is replaced by its decomposition, whose ops keep its origin.

The backward walk makes values directly in the layout that all their readers want. A replicated op whose
readers only slice its result runs on slices itself. That reaches back to the factories, which are then made
already split, and to pending sums, whose all-reduce becomes a reduce-scatter.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from fshard.capture import expand
from fshard.capture.selections import SELECTED
from fshard.compat.ops import Target, is_view, torch_decomposition
from fshard.errors import PolicyError
from fshard.ir import VARYING, WHOLE, Layout, MeshShape, Split, State, from_placements, to_placements
from fshard.ir.builder import draws, twin
from fshard.ir.graph import Graph, Op, Value
from fshard.ir.loops import LOOP_OPS
from fshard.ir.mesh import splits_rows
from fshard.ir.random import POSITIONS
from fshard.manual.linear import SETTLE
from fshard.passes.propagate.choices import (
    Choice,
    Execution,
    Fallback,
    Placed,
    RuleChooser,
    whole_option,
    with_option,
)
from fshard.passes.propagate.costs import Operand
from fshard.passes.propagate.experts import ROUTED, ExpertChooser
from fshard.passes.propagate.factored import with_explicit_broadcasts
from fshard.passes.propagate.flat import FULL_REDUCTIONS, FlatChooser, aligned_inputs, analyse
from fshard.passes.propagate.loops import choose_in_loop
from fshard.passes.propagate.markers import choose_marked, needs_no_exchange, reduce_replicas, replicas_summed
from fshard.policy import Assignment
from fshard.rules import Rule, own_decomposition

aten = torch.ops.aten

_DEEPEST_DECOMPOSITION = 12

_Demands = Mapping[Value, Sequence[Layout]]  # the layouts in which each value is read


def propagate(graph: Graph, assignment: Assignment, mesh: MeshShape, rules: Mapping[Target, Rule]) -> Placed:
    """Returns the graph with a choice for each op. `rules` are the user's own."""
    inputs = (*assignment.inputs, *[Layout.whole(mesh)] * (len(graph.inputs) - len(assignment.inputs)))
    wanted = assignment.outputs
    graph = with_explicit_broadcasts(
        graph, {x.shape for x, at in zip(graph.inputs, inputs, strict=True) if at.slot}
    )
    state = _Forward(graph, inputs, wanted, assignment, RuleChooser(mesh, rules))
    for op in graph.ops:
        state.visit(op)
    outputs = tuple(
        want or state.result_layout(value) for value, want in zip(graph.outputs, wanted, strict=True)
    )
    placed = Placed(
        replace(graph, ops=tuple(state.choices)), inputs, state.choices, outputs, tuple(state.fallbacks)
    )
    return _refine(placed, state.rules, state.flat)


class _Forward:
    """The forward walk, and what it has decided so far."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Layout],
        outputs: Sequence[Layout | None],
        assignment: Assignment,
        rules: RuleChooser,
    ) -> None:
        self.mesh, self.rules, self.data_axes = rules.mesh, rules, assignment.data_axes
        self.stage_axis = assignment.stage_axis
        self.usage = analyse(graph, inputs, outputs)
        self.layouts = dict(zip(graph.inputs, inputs, strict=True))
        parameters = {
            value for value, role in zip(graph.inputs, assignment.roles, strict=False) if role == ""
        }
        self.flat = FlatChooser(self.usage, self.layouts, parameters, self.data_axes)
        self.experts = ExpertChooser(self.mesh)
        self.weights = set(parameters)  # and their views and casts
        self.moved: defaultdict[Value, set[Layout]] = defaultdict(set)
        self.choices: dict[Op, Choice] = {}
        self.drawn: dict[Value, Choice] = {}  # by the seeds of each attention with dropout
        self.fallbacks: dict[Fallback, None] = {}
        self.full_shard = {
            s for unit in assignment.units if unit.strategy == "full_shard" for s in unit.segments
        }

    def visit(self, op: Op, depth: int = 0) -> None:
        choice = self._choose(op, depth)
        if choice is not None:  # else other ops have been visited in its place
            self._record(op, choice)

    def _record(self, op: Op, choice: Choice) -> None:
        self.choices[op] = choice
        if draws(op):
            self.drawn.update((seed, choice) for seed in op.results if not seed.dtype.is_floating_point)
        self.layouts.update(zip(op.results, choice.outputs, strict=True))
        for value, layout in zip(op.inputs, choice.inputs, strict=True):
            if layout.states != self.layouts[value].states and not layout.slot:
                self.moved[value].add(layout)
        if len(op.inputs) == 1 and (is_view(op.target) or op.target is aten._to_copy.default):
            self._inherit(op)

    def _inherit(self, op: Op) -> None:
        """Notes that a view of a weight is a weight, and that one of a gathered value needs no gather."""
        (source,) = op.inputs
        if source in self.weights:
            self.weights.update(op.results)
        for axis in self.layouts[source].split_axes if is_view(op.target) else ():
            if any(layout.states[axis] is WHOLE for layout in self.moved.get(source, ())):
                for value in op.results:
                    self.moved[value].add(self.layouts[value].on(axis, WHOLE))

    def _choose(self, op: Op, depth: int) -> Choice | None:
        """Returns the op's choice, or None if it has visited other ops in its place."""
        have = [self.layouts[value] for value in op.inputs]
        if op.target is SETTLE:
            return self._settle(op, have[0])
        if op.origin.section % 2 and op.target in LOOP_OPS:
            return choose_in_loop(op, have, self.mesh)
        if needs_no_exchange(op, have, self.mesh):
            self._decompose(op, reduce_replicas, depth)
            return None
        if (choice := choose_marked(op, have, self.mesh, self.data_axes, self.stage_axis)) is not None:
            if (copies := replicas_summed(op, have, self.mesh)) == 1:
                return choice
            scaled = replace(op.inputs[0])
            self.visit(Op(aten.mul.Tensor, (op.inputs[0], copies), {}, (scaled,), op.origin), depth)
            self._record(op.with_inputs([scaled]), choice)
            return None
        if forward := next((self.drawn[value] for value in op.inputs if value in self.drawn), None):
            return self.rules.replaying(op, forward)
        if op.target in ROUTED and (choice := self.experts.choose(op, have, self._by_rule)):
            return choice
        if (choice := self.flat.broadcast(op)) is not None:
            return choice
        if (layout := self.flat.reduction_layout(op)) is not None:
            if op.target in FULL_REDUCTIONS:
                return self.flat.reduction(op, layout)
            if self._decompose(op, own_decomposition(op.target), depth):
                return None
        if all(state is WHOLE for layout in have for state in layout.states):
            return self.flat.elementwise(op, stays_pending=False) or self.rules.replicated(op)
        if self.rules.rule(op) is None:
            return self._without_rule(op, have, depth)
        choice = self._by_rule(op)
        stays_pending = any(
            axis in layout.pending_axes for layout in choice.outputs for axis in self.data_axes
        )
        if (flat := self.flat.elementwise(op, stays_pending)) is not None:
            return flat
        unsplit = any(
            a.states[i] != b.states[i] for a, b in zip(have, choice.inputs, strict=True) for i in a.split_axes
        )
        if unsplit and self._dealt_again(op, have[0], choice, depth):
            return None
        if (
            unsplit
            and op.target not in self.rules.user_rules
            and self._decompose(op, own_decomposition(op.target), depth)
        ):
            return None
        return choice

    def _dealt_again(self, op: Op, have: Layout, choice: Choice, depth: int) -> bool:
        """Splits a microbatch again if picking its rows gathers the batch, as when they don't divide."""
        strided = op.target is aten.slice.Tensor and op.arguments["dim"] == 0 and op.arguments["step"] > 1
        gathers = any(
            splits_rows(have.states[a]) and choice.inputs[0].states[a] is WHOLE for a in self.data_axes
        )
        if not (strided and gathers):
            return False
        rows = twin(op.results[0])
        self._record(op.but(outputs=(rows,)), choice)
        self.visit(Op(SELECTED, (rows, 0, True), {}, op.outputs, op.origin), depth)
        return True

    def _settle(self, op: Op, have: Layout) -> Choice:
        """Reduces a microbatch's gradient now under full_shard, else leaves it to be reduced at the end."""
        home = self.usage.home.get(op.inputs[0])
        now = home and home.slot and home.slot.segment in self.full_shard and home.slot.segment.ranks > 1
        layout = home if home and now and VARYING not in have.states else have
        return Choice(Execution.IDENTITY, (layout,), (layout,))

    def _by_rule(self, op: Op, but: int | None = None) -> Choice:
        """Returns the cheapest of its rule's choices. It leaves all whole on the axis `but`."""
        axes, uses = range(self.mesh.ndim), self.usage.uses
        operands = tuple(
            tuple(
                Operand(
                    value.nbytes,
                    WHOLE if axis == but else self.layouts[value].states[axis],
                    frozenset(layout.states[axis] for layout in self.moved.get(value, ())),
                    uses[value] <= 1,
                    value in self.weights and isinstance(self.layouts[value].states[axis], Split),
                )
                for value in op.inputs
            )
            for axis in axes
        )
        reductions = tuple(tuple(self._reduction_bytes(value, axis) for value in op.results) for axis in axes)
        goals = tuple(tuple(self._goal(value, axis) for value in op.results) for axis in axes)
        return self.rules.best(op, operands, reductions, goals)

    def _reduction_bytes(self, value: Value, axis: int) -> int:
        """Returns the bytes to reduce a value later: none for a gradient, which its unit reduces."""
        return 0 if axis in self.data_axes and self.usage.bound_for_slot(value) else 2 * value.nbytes

    def _goal(self, value: Value, axis: int) -> Split | None:
        states = self.usage.goal.get(value)
        state = states[axis] if states and axis not in self.data_axes else None
        return state if isinstance(state, Split) else None

    def _without_rule(self, op: Op, have: Sequence[Layout], depth: int) -> Choice | None:
        if any(layout.split_axes for layout in have):
            for lookup in (own_decomposition, torch_decomposition):
                if self._decompose(op, lookup(op.target), depth):
                    return None
            self.fallbacks[Fallback(op.target, op.origin.source)] = None
        return self.rules.replicated(op)

    def _decompose(self, op: Op, fn: Target | None, depth: int) -> bool:
        """Visits the ops of `fn` in place of `op`, writing `op`'s results. Returns whether it could."""
        expansion = expand(op, fn) if fn is not None and depth < _DEEPEST_DECOMPOSITION else None
        if expansion is None:
            return False
        ops = _spliced(op, *expansion, used=self.usage.uses)
        self.usage.uses.subtract(set(op.inputs))
        self.usage.follow(ops)
        self.usage.look_back(ops)
        for new in ops:
            self.visit(new, depth + 1)
        return True

    def result_layout(self, value: Value) -> Layout:
        """Lays out a result that replaces no leaf: as it lies, but summed, and cut as DTensor would."""
        layout = self.layouts[value]
        if VARYING in layout.states:
            raise PolicyError(
                "A value from inside shard_map was returned without going through its out_specs."
            )
        if layout.slot:
            return layout
        return from_placements(value.shape, to_placements(layout), self.mesh)


def _spliced(op: Op, ops: list[Op], results: Sequence[Value | None], used: Mapping[Value, int]) -> list[Op]:
    """Returns `ops`, made to write the used outputs of `op`, without those that only the others need."""
    made = {value for new in ops for value in new.results}
    renamed: dict[Value, Value] = {}
    copies = []
    for old, new in zip(op.outputs, results, strict=True):
        if old is None or not used[old]:
            continue
        assert new is not None, op
        if new in made and new not in renamed:
            renamed[new] = old
        else:
            copies.append(Op(aten.view.default, (new, list(old.shape)), {}, (old,), op.origin))
    live = {value for value in op.results if used[value]}
    kept = []
    for part in reversed([*ops, *copies]):
        outputs = tuple(value and renamed.get(value, value) for value in part.outputs)
        if live.intersection(outputs) or not part.results:
            kept.append(part.with_inputs(renamed.get(v, v) for v in part.inputs).but(outputs=outputs))
            live.update(kept[-1].inputs)
    return kept[::-1]


def _refine(placed: Placed, rules: RuleChooser, flat: FlatChooser) -> Placed:
    """Walks backwards: drops the ops that nothing reads, and narrows the others to what is read."""
    layouts = flat.layouts
    gathered = {
        (value, axis)
        for op, choice in placed.choices.items()
        for value, layout in zip(op.inputs, choice.inputs, strict=True)
        for axis in layouts[value].split_axes
        if layout.states[axis] is WHOLE
    }
    for op in placed.graph.ops:  # a view of a gathered value can be made from that
        if is_view(op.target) and len(op.inputs) == 1:
            source = op.inputs[0]
            shared = [axis for axis in layouts[source].split_axes if (source, axis) in gathered]
            gathered.update((value, axis) for value in op.results for axis in shared)
    demands: defaultdict[Value, list[Layout]] = defaultdict(list)
    for value, layout in zip(placed.graph.outputs, placed.outputs, strict=True):
        demands[value].append(layout)
    choices = {}
    for op in reversed(placed.graph.ops):
        if op.effect.may.drop and not any(value in demands for value in op.results):
            continue
        choice = placed.choices[op]
        if choice.execution is Execution.RULE and not draws(op):
            choice = _flattened(op, demands, flat) or _narrowed(op, choice, demands, gathered, rules)
        choices[op] = choice
        for value, layout in zip(op.inputs, choice.inputs, strict=True):
            demands[value].append(layout)
    return replace(placed, graph=replace(placed.graph, ops=tuple(reversed(choices))), choices=choices)


def _flattened(op: Op, demands: _Demands, flat: FlatChooser) -> Choice | None:
    """Runs `op` on a flat range, if that is all that is read of it and no reduction is added or narrowed."""
    wanted = {layout for value in op.results for layout in demands.get(value, ())}
    if len(wanted) != 1 or (layout := wanted.pop()).slot is None:
        return None
    if op.target is POSITIONS:
        return Choice(Execution.AS_TRACED, (), (layout,))
    aligned = aligned_inputs(op)
    if not aligned or op.target is aten._to_copy.default:
        return None
    if sum(bool(flat.layouts[value].pending_axes) for value in aligned) > 1:
        return None  # sum the gradients first, then reduce once
    return flat.in_layout(op, layout)


def _narrowed(
    op: Op, choice: Choice, demands: _Demands, gathered: set[tuple[Value, int]], rules: RuleChooser
) -> Choice:
    """Returns `choice`, changed on each axis on which all the readers want the results another way."""
    for axis, ranks in enumerate(rules.mesh.sizes):
        asked = [{layout.states[axis] for layout in demands.get(value, ())} for value in op.results]
        if ranks == 1 or any(len(states) > 1 for states in asked):
            continue
        wanted: tuple[State | None, ...] = tuple(next(iter(states), None) for states in asked)
        option = choice.options[axis]
        if all(state is WHOLE for state in (*option.inputs, *option.outputs)):
            if any(isinstance(state, Split) for state in wanted):
                choice = rules.producing(op, choice, axis, wanted) or _positions(op, choice, axis, wanted)
        elif is_view(op.target) and (op.inputs[0], axis) in gathered and set(wanted) <= {WHOLE, None}:
            choice = with_option(choice, axis, whole_option(op))
    return choice


def _positions(op: Op, choice: Choice, axis: int, wanted: tuple[State | None, ...]) -> Choice:
    """Makes only the wanted piece of a random op's counters, which need no rule."""
    if op.target is not POSITIONS or wanted[0] is None:
        return choice
    return with_option(choice, axis, replace(whole_option(op), outputs=(wanted[0],)))
