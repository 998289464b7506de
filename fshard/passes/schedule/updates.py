"""Merges elementwise chains that are alike across a segment's members into one update of the flat buffer."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from fshard.ir.graph import Value, freeze, substitute
from fshard.passes.propagate import Execution
from fshard.passes.schedule.instructions import (
    Compute,
    FlatUpdate,
    Instruction,
    LocalValue,
    merged,
    readers_of,
)


def fuse_updates(
    instrs: Sequence[Instruction], outputs: Sequence[LocalValue], sources: Mapping[LocalValue, Hashable]
) -> list[Instruction]:
    """Returns the instructions with `FlatUpdate`s. `sources` tells which inputs lie in one buffer."""
    labels, levels = _labels(instrs, sources), _levels(instrs)
    readers, returned = readers_of(instrs), set(outputs)
    chains: defaultdict[Hashable, defaultdict[int, list[Instruction]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for instr, level in levels.items():
        slot = instr.outputs[0].slot
        chains[slot.segment, level, instr.origin.sweep, instr.origin.scope][slot.index].append(instr)

    def exported(instr: Instruction, chain: Sequence[Instruction]) -> bool:
        return instr.outputs[0] in returned or any(
            reader not in chain for reader in readers[instr.outputs[0]]
        )

    def signature(chain: Sequence[Instruction]) -> object:
        return [(labels[instr.outputs[0]], exported(instr, chain)) for instr in chain]

    updates: dict[Instruction, Instruction] = {}
    groups = []
    for by_member in chains.values():
        for run in _alike(by_member, signature):
            group = [instr for chain in run for instr in chain]
            made = tuple(instr.outputs[0] for chain in run for instr in chain if exported(instr, chain))
            inner = {instr.outputs[0] for instr in group}
            read = tuple(
                dict.fromkeys(local for instr in group for local in instr.inputs if local not in inner)
            )
            updates[group[0]] = Instruction(FlatUpdate(tuple(map(tuple, run))), read, made, group[0].origin)
            groups.append(group)
    return merged(instrs, groups, lambda group: [updates[group[0]]])


def _labels(instrs: Sequence[Instruction], sources: Mapping[LocalValue, Hashable]) -> dict[LocalValue, int]:
    """Returns numbers that are equal for members made in the same way from the same buffers."""
    numbers: defaultdict[Hashable, int] = defaultdict(itertools.count().__next__)
    labels = {local: numbers[source] for local, source in sources.items()}
    repeats: Counter[Hashable] = Counter()
    for instr in instrs:
        for local in instr.outputs:
            if local.layout.slot is None:
                continue
            recipe: Hashable = (instr, local.value.dtype)
            if isinstance(instr.action, Compute) and instr.execution is Execution.FLAT_MAP:
                op = instr.action.op
                operands = [("member", labels[p]) if p.layout.slot else p for p in instr.inputs]
                args, kwargs = substitute(op.args, op.kwargs, Value, operands)
                recipe = (op.target, freeze(args), freeze(tuple(kwargs.items())), local.value.dtype)
            repeats[recipe, local.slot] += 1
            labels[local] = numbers[recipe, repeats[recipe, local.slot]]
    return labels


def _levels(instrs: Sequence[Instruction]) -> dict[Instruction, int]:
    """Returns how often the longest path from each flat op leaves the flat ops. One level can merge."""
    below: dict[LocalValue, int] = {}  # the level that a flat op needs, to make this value
    beyond: dict[LocalValue, int] = {}  # the largest level among its readers
    levels, ordered_level = {}, 0
    for instr in reversed(instrs):
        flat = instr.execution is Execution.FLAT_MAP
        level = max(((below if flat else beyond).get(local, 0) for local in instr.outputs), default=0)
        if flat:
            levels[instr] = level
        elif instr.keeps_order:
            level = ordered_level = max(level, ordered_level)
        for local in instr.inputs:
            beyond[local] = max(beyond.get(local, 0), level)
            below[local] = max(below.get(local, 0), level + (not flat))
    return dict(reversed(levels.items()))


def _alike(
    by_member: Mapping[int, list[Instruction]], signature: Callable[[Sequence[Instruction]], object]
) -> Iterator[list[list[Instruction]]]:
    """Yields the runs of consecutive members whose chains have one signature."""
    ordered = enumerate(sorted(by_member.items()))
    for _, run in itertools.groupby(ordered, lambda item: (item[1][0] - item[0], signature(item[1][1]))):
        yield [chain for _, (_, chain) in run]
