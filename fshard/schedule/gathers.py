"""One gather for each use of a unit.

Under `full_shard`, uses that are far apart get a gather each. Views and casts of a gathered weight
are then made again from the new copy: the old ones would keep the first gather's buffer alive.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from fshard.graph import Origin
from fshard.policy import Unit
from fshard.propagate import Way
from fshard.rules import is_elementwise
from fshard.schedule.order import ancestors, depths, in_order, redone
from fshard.schedule.steps import Compute, Gather, Piece, Step

_FAR = 24  # steps between two uses in one direction of the pass


@dataclass(eq=False)
class _Use:
    """A stretch of the step during which one gather of a unit stays alive."""

    unit: Unit
    origin: Origin
    again: bool
    last: int = 0
    backward: bool = False
    interrupted: bool = False  # by a use of a unit that is neither above nor below this one
    copies: dict[Piece, Piece] = field(default_factory=dict)
    members: list[Step] = field(default_factory=list)


def gather_units(
    steps: Sequence[Step], outputs: Sequence[Piece], roles: Mapping[Piece, str | None]
) -> tuple[list[Step], list[Piece]]:
    computed = depths(steps, {s for s in steps if isinstance(s.action, Gather) and s.inputs[0] not in roles})
    recipes: dict[Piece, Step] = {}
    keys: dict[Piece, tuple[Unit, Hashable]] = {}  # which gather a weight, or a view of one, comes from
    uses: dict[tuple[str, Hashable], _Use] = {}
    open_uses: list[_Use] = []
    result: list[Step | _Use] = []
    end = Step(Gather(Unit("", (), 0, "", ())), tuple(outputs), (), steps[-1].origin if steps else Origin())
    for position, step in enumerate([*steps, end]):
        if step is not end and (key := _weight_key(step, keys, roles, computed)):
            recipes.update(dict.fromkeys(step.outputs, step))
            keys.update(dict.fromkeys(step.outputs, key))
            continue
        copies = {}
        for piece in step.inputs:
            if piece not in keys:
                continue
            unit, role = keys[piece]
            use = uses.get((unit.path, role))
            if use is None or (use.interrupted and _far(use, position, step.origin)):
                use = uses[unit.path, role] = _Use(unit, step.origin, again=use is not None)
                result.append(use)
            use.last, use.backward, use.interrupted = position, step.origin.backward, False
            open_uses = _interrupt(open_uses, use)
            for recipe in list(ancestors([piece], recipes, use.copies)):
                again = redone(recipe, use.copies)
                (use.members if isinstance(recipe.action, Gather) else result).append(again)
            copies[piece] = use.copies[piece]
        result.append(step.reading(copies))
    *body, last = [_gather(item) if isinstance(item, _Use) else item for item in result]
    return in_order(body), list(last.inputs)


def _weight_key(
    step: Step,
    keys: Mapping[Piece, tuple[Unit, Hashable]],
    roles: Mapping[Piece, str | None],
    computed: Mapping[Step, int],
) -> tuple[Unit, Hashable] | None:
    """Which gather the step's results come from, if it is a gather or only dresses up what one gave."""
    action = step.action
    if isinstance(action, Gather):
        role = (computed[step], step.origin.sweep) if step in computed else roles[step.inputs[0]]
        return action.unit, role
    if not step.inputs or not step.outputs or any(piece not in keys for piece in step.inputs):
        return None
    first, *others = (keys[piece] for piece in step.inputs)
    if any(unit is not first[0] or role != first[1] for unit, role in others):
        return None
    if not isinstance(action, Compute):
        return first if step.aliases else None
    target = action.op.target
    cheap = step.way is Way.RULE and (is_elementwise(target) or target is torch.ops.aten.cat.default)
    return first if (cheap or step.aliases) and not action.choice.handled else None


def _far(use: _Use, position: int, origin: Origin) -> bool:
    return use.unit.strategy == "full_shard" and (
        use.backward != origin.backward or position - use.last > _FAR
    )


def _interrupt(open_uses: list[_Use], current: _Use) -> list[_Use]:
    """Mark the uses that `current` interrupts, and return those still open."""
    for use in open_uses:
        use.interrupted = not _related(use.unit.path, current.unit.path)
    return [use for use in open_uses if not use.interrupted and use is not current] + [current]


def _related(first: str, second: str) -> bool:
    outer, inner = sorted((first, second), key=len)
    return not outer or f"{inner}.".startswith(f"{outer}.")


def _gather(use: _Use) -> Step:
    reason = f"{'again ' if use.again else ''}for the {'backward' if use.origin.backward else 'forward'} pass"
    inputs = tuple(member.inputs[0] for member in use.members)
    outputs = tuple(member.outputs[0] for member in use.members)
    return Step(Gather(use.unit, reason), inputs, outputs, use.origin)
