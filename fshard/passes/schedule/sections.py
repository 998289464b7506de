"""Decides which instructions run inside a loop, and which once, before or after it.

An instruction's origin names its section. Later passes merge and move instructions only within a section.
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
    Send,
    ancestors,
    makers_of,
)


def in_sections(instrs: Sequence[Instruction]) -> list[Instruction]:
    """Returns the instructions by section. What is the same on every trip goes before its loop.

    What reads a total goes after it, such as the reduction of gradients that have been summed in place.
    """
    if all(instr.target is not BEGIN for instr in instrs):
        return list(instrs)
    repeated = set(_repeated(instrs)).difference(_needed_on_entry(instrs))
    ready: dict[LocalValue, int] = {}  # the first section that can read each
    placed = []
    for instr in instrs:
        earliest = max((ready.get(local, 0) for local in instr.inputs), default=0)
        section = max(earliest, instr.origin.section)
        if section % 2 and section > earliest and instr not in repeated:
            section -= 1
        ready.update(dict.fromkeys(instr.outputs, section + (instr.target in (TOTAL, CARRY_ON))))
        same = section == instr.origin.section
        placed.append(instr if same else replace(instr, origin=instr.origin._replace(section=section)))
    return sorted(placed, key=lambda instr: instr.origin.section)


def _repeated(instrs: Sequence[Instruction]) -> Iterator[Instruction]:
    """Yields the instructions that every trip runs, even if their inputs are the same.

    Apart from those with effects, they are there to save memory: the recomputation in a backward pass, and
    the gathers of `full_shard`, unless no other unit would take its turn.
    """
    gathered: defaultdict[int, set[str]] = defaultdict(set)
    for instr in instrs:
        if isinstance(instr.action, Gather):
            gathered[instr.origin.section].add(instr.action.unit.path)
    for instr in instrs:
        if isinstance(action := instr.action, Gather):
            others = (path for path in gathered[instr.origin.section] if not related(path, action.unit.path))
            if action.unit.strategy == "full_shard" and any(True for _ in others):
                yield instr
        elif not instr.effect.may.merge or (instr.origin.backward and _computes(instr)):
            yield instr


def _computes(instr: Instruction) -> bool:
    return not (instr.aliases or isinstance(instr.action, Send))


def _needed_on_entry(instrs: Sequence[Instruction]) -> Iterator[Instruction]:
    """Yields the instructions that count as a loop's, but make the values that it starts from."""
    initial: defaultdict[int, list[LocalValue]] = defaultdict(list)
    for instr in instrs:
        if isinstance(instr.action, Compute) and (position := entering(instr.action.op)) is not None:
            initial[instr.origin.section].append(instr.inputs[position])
    for section, values in initial.items():
        yield from ancestors(values, makers_of(x for x in instrs if x.origin.section == section), ())
