"""Makes activations again in the backward pass instead of keeping them.

`Wrap(remat=True)` does that for a whole unit. Elsewhere it is done only where it is nearly free.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fshard.compat.ops import is_view
from fshard.ir.graph import Phase
from fshard.ir.random import POSITIONS, UNIFORM
from fshard.kernels import can_fuse
from fshard.kernels.experts import COUNT_ROWS, EXCHANGE_COUNTS, SORT_RECEIVED, SORT_ROWS
from fshard.passes.propagate import Execution
from fshard.passes.schedule.instructions import (
    Compute,
    Gather,
    Instruction,
    LocalValue,
    Reshard,
    ancestors,
    needed,
    redone,
)
from fshard.policy import Unit
from fshard.policy.paths import enclosing
from fshard.rules import is_elementwise
from fshard.rules.build import aten_set

_WORTH_BYTES = 1 << 18
_SMALL = 16  # an operand this many times smaller than the result is worth keeping for it
_MOST_EFFORT, _UNFUSED_EFFORT = 16, 8  # in ops of a fused kernel
# A choice that was made again might differ, if its scores were rounded otherwise, and would be counted again.
_ROUTING = (
    *aten_set("topk argmax argmin max.dim min.dim"),
    SORT_ROWS,
    COUNT_ROWS,
    EXCHANGE_COUNTS,
    SORT_RECEIVED,
)

_Scope = tuple[str, int]  # a unit's path, and the backward pass that its forward instructions lead to


def rematerialize(
    instrs: Sequence[Instruction], outputs: Sequence[LocalValue], units: Sequence[Unit]
) -> list[Instruction]:
    """Returns the instructions with copies of forward ones before the backward ones that read them."""
    paths = {unit.path for unit in units if unit.remat}
    instrs = _recomputed(instrs, outputs, _unit_recipes(instrs, paths)) if paths else instrs
    return _recomputed(instrs, outputs, _cheap_recipes(instrs, outputs))


def _unit_recipes(instrs: Sequence[Instruction], paths: set[str]) -> dict[LocalValue, Instruction]:
    scopes = _scopes(instrs, paths)
    recipes = {local: instr for instr in scopes if instr.target not in _ROUTING for local in instr.outputs}
    for instr in instrs:  # what a scope hands on is kept: the next one starts from it
        for local in () if instr.origin.backward or instr.is_tap else instr.inputs:
            if local in recipes and scopes.get(instr) != scopes[recipes[local]]:
                del recipes[local]
    return recipes


class _Remake(NamedTuple):
    """How to make a value again."""

    efforts: dict[Instruction, int]  # the instructions that it takes
    sources: set[LocalValue]  # what they start from


def _cheap_recipes(
    instrs: Sequence[Instruction], outputs: Sequence[LocalValue]
) -> dict[LocalValue, Instruction]:
    """Returns the makers of large elementwise results whose operands take less memory to keep.

    An activation is made again from its operand, and a dropout mask from nothing. A fused kernel does that as
    it goes, so its chains may be long.
    """
    forward = [instr for instr in instrs if not (instr.origin.backward or instr.is_tap)]
    kept = {local for instr in instrs if instr.origin.backward for local in instr.inputs}
    returned = set(outputs)
    for instr in reversed(forward):
        for readers in (kept, returned) if is_view(instr.target) else ():
            readers.update(instr.inputs if readers.intersection(instr.outputs) else ())
    owners, needed_in = _turns(forward)
    recipes: dict[LocalValue, Instruction] = {}
    remakes: dict[LocalValue, _Remake] = {}  # of the values that are better made again than kept
    for instr in forward:
        if is_view(instr.target) and kept.issuperset(instr.inputs):
            kept.update(instr.outputs)  # it costs no memory of its own
        if (
            len(instr.outputs) != 1
            or (out := instr.outputs[0]) in returned
            or (effort := _effort(instr)) is None
        ):
            continue
        if is_view(instr.target) and instr.inputs[0] not in remakes:
            continue
        parts = [remakes.get(local) or _Remake({}, {local}) for local in instr.inputs]
        remake = _Remake(
            {instr: effort} | {k: v for part in parts for k, v in part.efforts.items()},
            {local for part in parts for local in part.sources},
        )
        if any(needed_in[out] - {owners[local]} for local in remake.sources if local in owners):
            continue  # those weights would be gathered again in another unit's turn
        smaller = sum(local.value.nbytes for local in remake.sources) < out.value.nbytes
        saves = smaller or kept.issuperset(
            p for p in remake.sources if p.value.nbytes * _SMALL > out.value.nbytes
        )
        if is_view(instr.target) or (saves and sum(remake.efforts.values()) <= _MOST_EFFORT):
            remakes[out] = remake
            if out in kept:
                recipes.update((redo.outputs[0], redo) for redo in remake.efforts)
                kept |= remake.sources
    return recipes


def _turns(forward: Sequence[Instruction]) -> tuple[dict[LocalValue, str], defaultdict[LocalValue, set[str]]]:
    """Returns the unit of each gathered weight, and for each value the units in whose turns it is read.

    A unit's turn lasts until another's weights are read.
    """
    owners: dict[LocalValue, str] = {}
    turns, turn = [], ""
    for instr in forward:
        read = [owners[local] for local in instr.inputs if local in owners]
        if isinstance(instr.action, Gather):
            owners.update(dict.fromkeys(instr.outputs, instr.action.unit.path))
        elif read and len(read) == len(instr.inputs):
            owners.update(dict.fromkeys(instr.outputs, read[0]))
        elif read:
            turn = read[0]
        turns.append(turn)
    needed_in: defaultdict[LocalValue, set[str]] = defaultdict(set)
    for instr, turn in zip(reversed(forward), reversed(turns), strict=True):
        through = [needed_in[local] for local in instr.outputs] if is_view(instr.target) else [{turn}]
        for local in instr.inputs:
            needed_in[local].update(*through)
    return owners, needed_in


def _effort(instr: Instruction) -> int | None:
    """Returns what it costs to run an instruction again, or None if that is not cheap."""
    if not isinstance(instr.action, Compute) or instr.action.choice.handled or not instr.effect.may.repeat:
        return None
    op, large = instr.action.op, instr.outputs[0].value.nbytes >= _WORTH_BYTES
    if op.target is POSITIONS and instr.outputs[0].layout.slot is None:
        return 0 if large else None
    if instr.execution is not Execution.RULE:
        return None
    if is_view(op.target):
        return 0
    known = op.target is UNIFORM or getattr(op.target, "namespace", None) == "aten"
    if not (large and known and is_elementwise(op.target)):
        return None
    return 1 if can_fuse(op) else _UNFUSED_EFFORT


def _recomputed(
    instrs: Sequence[Instruction], outputs: Sequence[LocalValue], recipes: dict[LocalValue, Instruction]
) -> list[Instruction]:
    copies: defaultdict[int, dict[LocalValue, LocalValue]] = defaultdict(dict)
    result = []
    for instr in instrs:
        made = copies[instr.origin.sweep] if instr.origin.backward else {}
        for recipe in list(ancestors(instr.inputs, recipes, made)) if instr.origin.backward else ():
            sweep, stage = instr.origin.sweep, instr.origin.stage
            origin = recipe.origin._replace(phase=Phase.INPUT_GRADIENT, sweep=sweep, stage=stage)
            result.append(replace(redone(recipe, made), origin=origin))
        result.append(instr.reading(made))
    return needed(result, outputs)


def _scopes(instrs: Sequence[Instruction], paths: set[str]) -> dict[Instruction, _Scope]:
    """Returns each unit's forward instructions: by module, or from its weights' first use to the last."""
    forward = [instr for instr in instrs if not (instr.origin.backward or instr.is_tap)]
    owners = {module: enclosing(module, paths) for module in {instr.origin.module for instr in forward}}
    scopes = {
        instr: (path, instr.origin.sweep)
        for instr in forward
        if (path := owners[instr.origin.module]) is not None
    }
    without_module = paths.difference(owners.values())
    weights: dict[LocalValue, str] = {}
    spans: dict[_Scope, list[int]] = {}
    for position, instr in enumerate(forward):
        read = {weights[local] for local in instr.inputs if local in weights}
        if isinstance(instr.action, Gather) and instr.action.unit.path in without_module:
            weights.update(dict.fromkeys(instr.outputs, instr.action.unit.path))
        elif read and len(instr.inputs) == 1:
            weights.update(dict.fromkeys(instr.outputs, read.pop()))
        for path in sorted(read):
            spans.setdefault((path, instr.origin.sweep), []).append(position)
    for scope, positions in spans.items():
        scopes.update(dict.fromkeys(forward[positions[0] : positions[-1] + 1], scope))
    return {instr: scope for instr, scope in scopes.items() if _repeatable(instr)}


def _repeatable(instr: Instruction) -> bool:
    if isinstance(instr.action, Reshard):
        return instr.outputs[0].value.numel > 1
    if not isinstance(instr.action, Compute) or not instr.effect.may.repeat:
        return False
    return instr.execution not in (Execution.FLAT_MAP, Execution.FLAT_REDUCE)
