"""Decides which instructions run inside a loop, and which once, before or after it.

An instruction's origin names its stage. Later passes merge and move instructions only within a stage.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fshard.ir.loops import BEGIN, CARRY_ON, TOTAL, entering
from fshard.passes.schedule.gathers import related
from fshard.passes.schedule.instructions import (
    Compute,
    Gather,
    Instruction,
    LocalValue,
    ancestors,
    makers_of,
)


def in_stages(instrs: Sequence[Instruction]) -> list[Instruction]:
    """Returns the instructions by stage. What is the same on every trip goes before its loop.

    What reads a total goes after it, such as the reduction of gradients that have been summed in place.
    """
    if all(instr.target is not BEGIN for instr in instrs):
        return list(instrs)
    repeated = set(_repeated(instrs)).difference(_needed_on_entry(instrs))
    ready: dict[LocalValue, int] = {}  # the first stage that can read each
    staged = []
    for instr in instrs:
        earliest = max((ready.get(local, 0) for local in instr.inputs), default=0)
        stage = max(earliest, instr.origin.stage)
        if stage % 2 and stage > earliest and instr not in repeated:
            stage -= 1
        ready.update(dict.fromkeys(instr.outputs, stage + (instr.target in (TOTAL, CARRY_ON))))
        same = stage == instr.origin.stage
        staged.append(instr if same else replace(instr, origin=instr.origin._replace(stage=stage)))
    return sorted(staged, key=lambda instr: instr.origin.stage)


def _repeated(instrs: Sequence[Instruction]) -> Iterator[Instruction]:
    """Yields the instructions that every trip runs, even if their inputs are the same.

    Apart from those with effects, they are there to save memory: the recomputation in a backward pass, and
    the gathers of `full_shard`, unless no other unit would take its turn.
    """
    gathered: defaultdict[int, set[str]] = defaultdict(set)
    for instr in instrs:
        if isinstance(instr.action, Gather):
            gathered[instr.origin.stage].add(instr.action.unit.path)
    for instr in instrs:
        if isinstance(action := instr.action, Gather):
            others = (path for path in gathered[instr.origin.stage] if not related(path, action.unit.path))
            if action.unit.strategy == "full_shard" and any(True for _ in others):
                yield instr
        elif not instr.effect.may.merge or (instr.origin.backward and not instr.aliases):
            yield instr


def _needed_on_entry(instrs: Sequence[Instruction]) -> Iterator[Instruction]:
    """Yields the instructions that count as a loop's, but make the values that it starts from."""
    initial: defaultdict[int, list[LocalValue]] = defaultdict(list)
    for instr in instrs:
        if isinstance(instr.action, Compute) and (position := entering(instr.action.op)) is not None:
            initial[instr.origin.stage].append(instr.inputs[position])
    for stage, values in initial.items():
        yield from ancestors(values, makers_of(x for x in instrs if x.origin.stage == stage), ())
