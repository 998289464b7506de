"""Elementwise chains that are alike across a segment's members become one kernel on the flat buffer."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from fshard.graph import Value, freeze, substitute
from fshard.propagate import Way
from fshard.schedule.order import merged
from fshard.schedule.steps import Compute, Kernel, Piece, Step, readers_of


def fuse_updates(
    steps: Sequence[Step], outputs: Sequence[Piece], sources: Mapping[Piece, Hashable]
) -> list[Step]:
    """`sources` tells which inputs lie in one buffer."""
    labels, levels = _labels(steps, sources), _levels(steps)
    readers, returned = readers_of(steps), set(outputs)
    chains: defaultdict[Hashable, defaultdict[int, list[Step]]] = defaultdict(lambda: defaultdict(list))
    for step, level in levels.items():
        slot = step.outputs[0].slot
        chains[slot.segment, level, step.origin.sweep][slot.index].append(step)

    def exported(step: Step, chain: Sequence[Step]) -> bool:
        return step.outputs[0] in returned or any(reader not in chain for reader in readers[step.outputs[0]])

    def signature(chain: Sequence[Step]) -> object:
        return [(labels[step.outputs[0]], exported(step, chain)) for step in chain]

    kernels: dict[Step, Step] = {}
    groups = []
    for by_member in chains.values():
        for run in _alike(by_member, signature):
            group = [step for chain in run for step in chain]
            made = tuple(step.outputs[0] for chain in run for step in chain if exported(step, chain))
            inner = {step.outputs[0] for step in group}
            read = tuple(
                dict.fromkeys(piece for step in group for piece in step.inputs if piece not in inner)
            )
            kernels[group[0]] = Step(Kernel(tuple(map(tuple, run))), read, made, group[0].origin)
            groups.append(group)
    return merged(steps, groups, lambda group: [kernels[group[0]]])


def _labels(steps: Sequence[Step], sources: Mapping[Piece, Hashable]) -> dict[Piece, int]:
    """Numbers that are equal for members made in the same way from the same buffers."""
    numbers: defaultdict[Hashable, int] = defaultdict(itertools.count().__next__)
    labels = {piece: numbers[source] for piece, source in sources.items()}
    repeats: Counter[Hashable] = Counter()
    for step in steps:
        for piece in step.outputs:
            if piece.layout.slot is None:
                continue
            recipe: Hashable = (step, piece.value.dtype)
            if isinstance(step.action, Compute) and step.way is Way.FLAT_MAP:
                op = step.action.op
                operands = [("member", labels[p]) if p.layout.slot else p for p in step.inputs]
                args, kwargs = substitute(op.args, op.kwargs, Value, operands)
                recipe = (op.target, freeze(args), freeze(tuple(kwargs.items())), piece.value.dtype)
            repeats[recipe, piece.slot] += 1
            labels[piece] = numbers[recipe, repeats[recipe, piece.slot]]
    return labels


def _levels(steps: Sequence[Step]) -> dict[Step, int]:
    """For each flat op, how often the longest path from it leaves the flat ops. One level can merge."""
    below: dict[Piece, int] = {}  # the level that a flat op needs, to make this piece
    beyond: dict[Piece, int] = {}  # the largest level among its readers
    levels = {}
    for step in reversed(steps):
        flat = step.way is Way.FLAT_MAP
        level = max(((below if flat else beyond).get(piece, 0) for piece in step.outputs), default=0)
        if flat:
            levels[step] = level
        for piece in step.inputs:
            beyond[piece] = max(beyond.get(piece, 0), level)
            below[piece] = max(below.get(piece, 0), level + (not flat))
    return dict(reversed(levels.items()))


def _alike(
    by_member: Mapping[int, list[Step]], signature: Callable[[Sequence[Step]], object]
) -> Iterator[list[list[Step]]]:
    """Runs of consecutive members whose chains have one signature."""
    ordered = enumerate(sorted(by_member.items()))
    for _, run in itertools.groupby(ordered, lambda item: (item[1][0] - item[0], signature(item[1][1]))):
        yield [chain for _, (_, chain) in run]
