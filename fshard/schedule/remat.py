"""Make activations again in the backward pass instead of keeping them.

`Wrap(remat=True)` does that for a whole unit. Elsewhere it is done only where it is nearly free.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fshard.graph import is_view
from fshard.policy import Unit
from fshard.policy.paths import enclosing
from fshard.propagate import Way
from fshard.rules import is_elementwise
from fshard.schedule.order import ancestors, needed, redone
from fshard.schedule.steps import Compute, Gather, Piece, Shift, Step

_WORTH_BYTES = 1 << 18
_LONGEST_CHAIN = 2

Region = tuple[str, int]  # a unit's path, and the backward pass that its forward steps lead to


def rematerialize(steps: Sequence[Step], outputs: Sequence[Piece], units: Sequence[Unit]) -> list[Step]:
    paths = {unit.path for unit in units if unit.remat}
    steps = _recomputed(steps, outputs, _unit_recipes(steps, paths)) if paths else steps
    return _recomputed(steps, outputs, _cheap_recipes(steps, outputs))


def _unit_recipes(steps: Sequence[Step], paths: set[str]) -> dict[Piece, Step]:
    regions = _regions(steps, paths)
    recipes = {piece: step for step in regions for piece in step.outputs}
    for step in steps:  # what a region hands on is kept: the next one starts from it
        for piece in step.inputs if not step.origin.backward else ():
            if piece in recipes and regions.get(step) != regions[recipes[piece]]:
                del recipes[piece]
    return recipes


def _cheap_recipes(steps: Sequence[Step], outputs: Sequence[Piece]) -> dict[Piece, Step]:
    """Large elementwise results whose operands the backward pass keeps anyway, such as an activation's."""
    forward = [step for step in steps if not step.origin.backward]
    kept = {piece for step in steps if step.origin.backward for piece in step.inputs}
    returned = set(outputs)
    for step in reversed(forward):
        for readers in (kept, returned) if is_view(step.target) else ():
            readers.update(step.inputs if readers.intersection(step.outputs) else ())
    recipes: dict[Piece, Step] = {}
    depth: dict[Piece, int] = {}  # how many ops it takes to make again
    for step in forward:
        if is_view(step.target) and kept.issuperset(step.inputs):
            kept.update(step.outputs)  # it costs no memory of its own
        if step.way is not Way.RULE or len(step.outputs) != 1 or (out := step.outputs[0]) not in kept:
            continue
        below = max((depth.get(piece, 0) for piece in step.inputs), default=0)
        if is_view(step.target):
            if below:
                recipes[out], depth[out] = step, below
        elif (
            _is_cheap(step)
            and out not in returned
            and below < _LONGEST_CHAIN
            and kept.issuperset(step.inputs)
        ):
            recipes[out], depth[out] = step, below + 1
    return recipes


def _is_cheap(step: Step) -> bool:
    assert isinstance(step.action, Compute)
    target = step.action.op.target
    ours = getattr(target, "namespace", None) == "aten" and not step.action.choice.handled
    return ours and is_elementwise(target) and step.outputs[0].value.nbytes >= _WORTH_BYTES


def _recomputed(steps: Sequence[Step], outputs: Sequence[Piece], recipes: dict[Piece, Step]) -> list[Step]:
    copies: defaultdict[int, dict[Piece, Piece]] = defaultdict(dict)
    result = []
    for step in steps:
        made = copies[step.origin.sweep] if step.origin.backward else {}
        for recipe in list(ancestors(step.inputs, recipes, made)) if step.origin.backward else ():
            origin = replace(recipe.origin, backward=True, sweep=step.origin.sweep)
            result.append(replace(redone(recipe, made), origin=origin))
        result.append(step.reading(made))
    return needed(result, outputs)


def _regions(steps: Sequence[Step], paths: set[str]) -> dict[Step, Region]:
    """The forward steps of each unit: by module, or else from the first use of its weights to the last."""
    forward = [step for step in steps if not step.origin.backward]
    owners = {module: enclosing(module, paths) for module in {step.origin.module for step in forward}}
    regions = {
        step: (path, step.origin.sweep)
        for step in forward
        if (path := owners[step.origin.module]) is not None
    }
    without_module = paths.difference(owners.values())
    weights: dict[Piece, str] = {}
    spans: dict[Region, list[int]] = {}
    for position, step in enumerate(forward):
        read = {weights[piece] for piece in step.inputs if piece in weights}
        if isinstance(step.action, Gather) and step.action.unit.path in without_module:
            weights.update(dict.fromkeys(step.outputs, step.action.unit.path))
        elif read and len(step.inputs) == 1:
            weights.update(dict.fromkeys(step.outputs, read.pop()))
        for path in sorted(read):
            spans.setdefault((path, step.origin.sweep), []).append(position)
    for region, positions in spans.items():
        regions.update(dict.fromkeys(forward[positions[0] : positions[-1] + 1], region))
    return {step: region for step, region in regions.items() if _repeatable(step)}


def _repeatable(step: Step) -> bool:
    if isinstance(step.action, Shift):
        return step.outputs[0].value.numel > 1
    return isinstance(step.action, Compute) and step.way not in (Way.FLAT_MAP, Way.FLAT_REDUCE)
