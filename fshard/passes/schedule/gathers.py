"""Merges the gathers of single parameters into one for each use of their unit.

Under `full_shard`, uses that are far apart get a gather each. Views and casts of a gathered weight
are then made again from the new copy: the old ones would keep the first gather's buffer alive.

The first unit of a loop's forward pass is the last of its backward pass, and the next trip would wait for its
gather with nothing to do. So that one is gathered before the loop, and kept.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from fshard.ir.graph import Origin
from fshard.passes.propagate import Execution
from fshard.passes.schedule.instructions import (
    Compute,
    Gather,
    Instruction,
    LocalValue,
    ancestors,
    depths,
    in_order,
    redone,
)
from fshard.policy import Unit
from fshard.rules import is_elementwise

_FAR = 24  # instructions between two uses in one direction of the pass


@dataclass(eq=False)
class _Use:
    """A stretch of the step during which one gather of a unit stays alive."""

    unit: Unit
    origin: Origin
    again: bool
    last: int = 0
    backward: bool = False
    section: int = 0  # like `last` and `backward`, of its latest reader
    interrupted: bool = False  # by a use of a unit that is neither above nor below this one
    copies: dict[LocalValue, LocalValue] = field(default_factory=dict)
    members: list[Instruction] = field(default_factory=list)


def gather_units(
    instrs: Sequence[Instruction], outputs: Sequence[LocalValue], roles: Mapping[LocalValue, str | None]
) -> tuple[list[Instruction], list[LocalValue]]:
    """Returns the instructions and the outputs. `roles` tells which inputs are gathered together."""
    computed = depths(
        instrs,
        {instr for instr in instrs if isinstance(instr.action, Gather) and instr.inputs[0] not in roles},
    )
    recipes: dict[LocalValue, Instruction] = {}
    keys: dict[LocalValue, tuple[Unit, Hashable]] = {}  # which gather a weight, or a view of one, comes from
    uses: dict[tuple[str, Hashable], _Use] = {}
    open_uses: list[_Use] = []
    firsts: dict[int, _Use] = {}  # by section, the first of its uses to be interrupted
    result: list[Instruction | _Use] = []
    end = Instruction(
        Gather(Unit("", (), 0, "", ())), tuple(outputs), (), instrs[-1].origin if instrs else Origin()
    )
    for position, instr in enumerate([*instrs, end]):
        if instr is not end and (key := _weight_key(instr, keys, roles, computed)):
            recipes.update(dict.fromkeys(instr.outputs, instr))
            keys.update(dict.fromkeys(instr.outputs, key))
            continue
        copies = {}
        for local in instr.inputs:
            if local not in keys:
                continue
            unit, role = keys[local]
            use = uses.get((unit.path, role))
            section = instr.origin.section
            if use and section % 2 and instr.origin.backward and use is firsts.get(section):
                use.origin = use.origin._replace(section=min(use.origin.section, section - 1))
            elif use is None or (use.interrupted and _far(use, position, instr.origin)):
                use = uses[unit.path, role] = _Use(unit, instr.origin, again=use is not None)
                result.append(use)
            use.last, use.backward, use.interrupted = position, instr.origin.backward, False
            use.section, before, open_uses = section, open_uses, _interrupt(open_uses, use)
            if section % 2 and (
                first := next((x for x in before if x.interrupted and x.section == section), None)
            ):
                firsts.setdefault(section, first)
            for recipe in list(ancestors([local], recipes, use.copies)):
                again = redone(recipe, use.copies)
                (use.members if isinstance(recipe.action, Gather) else result).append(again)
            copies[local] = use.copies[local]
        result.append(instr.reading(copies))
    *body, last = [_gather(item) if isinstance(item, _Use) else item for item in result]
    return in_order(body), list(last.inputs)


def _weight_key(
    instr: Instruction,
    keys: Mapping[LocalValue, tuple[Unit, Hashable]],
    roles: Mapping[LocalValue, str | None],
    computed: Mapping[Instruction, int],
) -> tuple[Unit, Hashable] | None:
    """Returns which gather the results come from, if they are gathered weights or cheaply made from them."""
    action = instr.action
    if isinstance(action, Gather):
        when = instr.origin.sweep, instr.origin.section
        role = (computed[instr], when) if instr in computed else roles[instr.inputs[0]]
        return action.unit, (role, instr.origin.stage)
    if not instr.effect.may.repeat:
        return None
    if not instr.inputs or not instr.outputs or any(local not in keys for local in instr.inputs):
        return None
    first, *others = (keys[local] for local in instr.inputs)
    if any(unit is not first[0] or role != first[1] for unit, role in others):
        return None
    if not isinstance(action, Compute):
        return first if instr.aliases else None
    target = action.op.target
    cheap = instr.execution is Execution.RULE and (
        is_elementwise(target) or target is torch.ops.aten.cat.default
    )
    return first if (cheap or instr.aliases) and not action.choice.handled else None


def _far(use: _Use, position: int, origin: Origin) -> bool:
    return use.unit.strategy == "full_shard" and (
        use.section != origin.section or use.backward != origin.backward or position - use.last > _FAR
    )


def _interrupt(open_uses: list[_Use], current: _Use) -> list[_Use]:
    """Marks the uses that `current` interrupts, and returns those still open."""
    for use in open_uses:
        use.interrupted = not related(use.unit.path, current.unit.path)
    return [use for use in open_uses if not use.interrupted and use is not current] + [current]


def related(first: str, second: str) -> bool:
    """Returns whether one of two units lies within the other."""
    outer, inner = sorted((first, second), key=len)
    return not outer or f"{inner}.".startswith(f"{outer}.")


def _gather(use: _Use) -> Instruction:
    reason = f"{'again ' if use.again else ''}for the {'backward' if use.origin.backward else 'forward'} pass"
    inputs = tuple(member.inputs[0] for member in use.members)
    outputs = tuple(member.outputs[0] for member in use.members)
    origin = use.origin._replace(stage=use.members[0].origin.stage)
    return Instruction(Gather(use.unit, reason), inputs, outputs, origin)
