"""How a program's flat-sharded inputs and results are grouped into buffers."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from fshard.ir import Run
from fshard.passes.schedule.instructions import LocalValue


@dataclass(frozen=True, eq=False)
class Bundle:
    """Inputs, or outputs, that cross the program's edge as one buffer."""

    run: Run
    dtype: torch.dtype
    positions: tuple[int, ...]  # one for each member of the run


def _by_segment(pieces: Sequence[LocalValue], keys: Sequence[Hashable]) -> Iterable[dict[int, int]]:
    """The positions of the pieces by slot index, for each segment, key and dtype. A repeat starts another."""
    repeats: Counter[Hashable] = Counter()
    groups: defaultdict[Hashable, dict[int, int]] = defaultdict(dict)
    for position, (piece, key) in enumerate(zip(pieces, keys, strict=True)):
        if (slot := piece.layout.slot) is not None:
            kind = piece.value.dtype, key
            repeats[slot, kind] += 1
            groups[slot.segment, kind, repeats[slot, kind]][slot.index] = position
    return groups.values()


def consecutive(pieces: Sequence[LocalValue], keys: Sequence[Hashable]) -> list[Bundle]:
    """The pieces that have slots, as the longest runs that have one key and dtype."""
    bundles = []
    for members in _by_segment(pieces, keys):
        for _, run in itertools.groupby(enumerate(sorted(members)), lambda item: item[1] - item[0]):
            indices = [index for _, index in run]
            positions = tuple(members[index] for index in indices)
            first = pieces[positions[0]]
            bundles.append(
                Bundle(Run(first.slot.segment, indices[0], indices[-1] + 1), first.value.dtype, positions)
            )
    return bundles


def runs_among(pieces: Sequence[LocalValue]) -> list[tuple[int, ...]]:
    """The positions of the pieces, by run of consecutive slots."""
    return [bundle.positions for bundle in consecutive(pieces, [None] * len(pieces))]


def segments_among(pieces: Sequence[LocalValue]) -> list[list[int]]:
    """The positions of the pieces, by segment and dtype, in the order of their slots."""
    return [[members[i] for i in sorted(members)] for members in _by_segment(pieces, [None] * len(pieces))]


def reusable(
    inputs: Sequence[Bundle],
    outputs: Sequence[Bundle],
    successors: Sequence[int | None],
    donated: Sequence[bool],
) -> Mapping[Bundle, Bundle]:
    """For each output bundle, the donated input bundle that it replaces member for member, if any."""
    free: dict[Hashable, Bundle] = {
        (b.run, b.dtype, b.positions): b for b in inputs if all(donated[position] for position in b.positions)
    }
    found = {}
    for bundle in outputs:
        replaced = tuple(successors[position] for position in bundle.positions)
        if (old := free.pop((bundle.run, bundle.dtype, replaced), None)) is not None:
            found[bundle] = old
    return found
