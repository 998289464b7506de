"""Make activations again in the backward pass instead of keeping them.

`Wrap(remat=True)` does that for a whole unit. Elsewhere it is done only where it is nearly free.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fshard.graph import is_view
from fshard.kernels import can_fuse
from fshard.policy import Unit
from fshard.policy.paths import enclosing
from fshard.propagate import Way
from fshard.rules import is_elementwise
from fshard.schedule.order import ancestors, needed, redone
from fshard.schedule.steps import Compute, Gather, Piece, Shift, Step
from fshard.trace import POSITIONS, UNIFORM

_WORTH_BYTES = 1 << 18
_SMALL = 16  # an operand this many times smaller than the result is worth keeping for it
_MOST_EFFORT, _UNFUSED_EFFORT = 16, 8  # in ops of a fused kernel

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


class _Remake(NamedTuple):
    efforts: dict[Step, int]  # the steps that it takes
    sources: set[Piece]  # what they start from


def _cheap_recipes(steps: Sequence[Step], outputs: Sequence[Piece]) -> dict[Piece, Step]:
    """Large elementwise results, where keeping what they are made from takes less memory than keeping them.

    An activation is made again from its operand, and a dropout mask from nothing. A fused kernel does that as
    it goes, so its chains may be long.
    """
    forward = [step for step in steps if not step.origin.backward]
    kept = {piece for step in steps if step.origin.backward for piece in step.inputs}
    returned = set(outputs)
    for step in reversed(forward):
        for readers in (kept, returned) if is_view(step.target) else ():
            readers.update(step.inputs if readers.intersection(step.outputs) else ())
    owners, needed_in = _turns(forward)
    recipes: dict[Piece, Step] = {}
    remakes: dict[Piece, _Remake] = {}  # of the pieces that are better made again than kept
    for step in forward:
        if is_view(step.target) and kept.issuperset(step.inputs):
            kept.update(step.outputs)  # it costs no memory of its own
        if (
            len(step.outputs) != 1
            or (out := step.outputs[0]) in returned
            or (effort := _effort(step)) is None
        ):
            continue
        if is_view(step.target) and step.inputs[0] not in remakes:
            continue
        parts = [remakes.get(piece) or _Remake({}, {piece}) for piece in step.inputs]
        remake = _Remake(
            {step: effort} | {k: v for part in parts for k, v in part.efforts.items()},
            {piece for part in parts for piece in part.sources},
        )
        if any(needed_in[out] - {owners[piece]} for piece in remake.sources if piece in owners):
            continue  # those weights would be gathered again in another unit's turn
        smaller = sum(piece.value.nbytes for piece in remake.sources) < out.value.nbytes
        saves = smaller or kept.issuperset(
            p for p in remake.sources if p.value.nbytes * _SMALL > out.value.nbytes
        )
        if is_view(step.target) or (saves and sum(remake.efforts.values()) <= _MOST_EFFORT):
            remakes[out] = remake
            if out in kept:
                recipes.update((redo.outputs[0], redo) for redo in remake.efforts)
                kept |= remake.sources
    return recipes


def _turns(forward: Sequence[Step]) -> tuple[dict[Piece, str], defaultdict[Piece, set[str]]]:
    """The unit of each gathered weight, and for each piece the units in whose turns it is read.

    A unit's turn lasts until another's weights are read.
    """
    owners: dict[Piece, str] = {}
    turns, turn = [], ""
    for step in forward:
        read = [owners[piece] for piece in step.inputs if piece in owners]
        if isinstance(step.action, Gather):
            owners.update(dict.fromkeys(step.outputs, step.action.unit.path))
        elif read and len(read) == len(step.inputs):
            owners.update(dict.fromkeys(step.outputs, read[0]))
        elif read:
            turn = read[0]
        turns.append(turn)
    needed_in: defaultdict[Piece, set[str]] = defaultdict(set)
    for step, turn in zip(reversed(forward), reversed(turns), strict=True):
        through = [needed_in[piece] for piece in step.outputs] if is_view(step.target) else [{turn}]
        for piece in step.inputs:
            needed_in[piece].update(*through)
    return owners, needed_in


def _effort(step: Step) -> int | None:
    """What it costs to run a step again, or None if that is not cheap."""
    if not isinstance(step.action, Compute) or step.action.choice.handled:
        return None
    op, large = step.action.op, step.outputs[0].value.nbytes >= _WORTH_BYTES
    if op.target is POSITIONS and step.outputs[0].layout.slot is None:
        return 0 if large else None
    if step.way is not Way.RULE:
        return None
    if is_view(op.target):
        return 0
    known = op.target is UNIFORM or getattr(op.target, "namespace", None) == "aten"
    if not (large and known and is_elementwise(op.target)):
        return None
    return 1 if can_fuse(op) else _UNFUSED_EFFORT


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
