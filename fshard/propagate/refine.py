"""The backward pass: make values directly in the layout that all their readers want.

A replicated op whose readers only slice its result runs on slices itself. That reaches back to the
factories, which are then made already split, and to pending sums, whose all-reduce becomes a
reduce-scatter.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from fshard.graph import Op, Value, is_view
from fshard.layout import WHOLE, Layout, Split, State
from fshard.propagate.by_rule import RuleChooser, whole_option, with_option
from fshard.propagate.flat import FlatChooser
from fshard.propagate.result import Choice, Placed, Way
from fshard.propagate.usage import aligned_inputs
from fshard.trace import POSITIONS, draws

Demands = Mapping[Value, Sequence[Layout]]


def refine(placed: Placed, rules: RuleChooser, flat: FlatChooser) -> Placed:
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
        if op.results and not any(value in demands for value in op.results):
            continue
        choice = placed.choices[op]
        if choice.way is Way.RULE and not draws(op):
            choice = _flattened(op, demands, flat) or _narrowed(op, choice, demands, gathered, rules)
        choices[op] = choice
        for value, layout in zip(op.inputs, choice.inputs, strict=True):
            demands[value].append(layout)
    return replace(placed, graph=replace(placed.graph, ops=tuple(reversed(choices))), choices=choices)


def _flattened(op: Op, demands: Demands, flat: FlatChooser) -> Choice | None:
    """`op` on a flat range, if that is all that is read of it and no reduction is added or narrowed."""
    wanted = {layout for value in op.results for layout in demands.get(value, ())}
    if len(wanted) != 1 or (layout := wanted.pop()).slot is None:
        return None
    if op.target is POSITIONS:
        return Choice(Way.AS_TRACED, (), (layout,))
    aligned = aligned_inputs(op)
    if not aligned or op.target is torch.ops.aten._to_copy.default:
        return None
    if sum(bool(flat.layouts[value].pending_axes) for value in aligned) > 1:
        return None  # sum the gradients first, then reduce once
    return flat.in_layout(op, layout)


def _narrowed(
    op: Op, choice: Choice, demands: Demands, gathered: set[tuple[Value, int]], rules: RuleChooser
) -> Choice:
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
    """The counters of a random op need no rule: a rank can make any piece of them."""
    if op.target is not POSITIONS or wanted[0] is None:
        return choice
    return with_option(choice, axis, replace(whole_option(op), outputs=(wanted[0],)))
