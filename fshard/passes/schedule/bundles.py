"""Groups a program's flat-sharded inputs and results into buffers."""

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


def _by_segment(values: Sequence[LocalValue], keys: Sequence[Hashable]) -> Iterable[dict[int, int]]:
    """Returns the values' positions by slot, for each segment, key and dtype. A repeat starts another."""
    repeats: Counter[Hashable] = Counter()
    groups: defaultdict[Hashable, dict[int, int]] = defaultdict(dict)
    for position, (local, key) in enumerate(zip(values, keys, strict=True)):
        if (slot := local.layout.slot) is not None:
            kind = local.value.dtype, key
            repeats[slot, kind] += 1
            groups[slot.segment, kind, repeats[slot, kind]][slot.index] = position
    return groups.values()


def consecutive(values: Sequence[LocalValue], keys: Sequence[Hashable]) -> list[Bundle]:
    """Returns the values that have slots, as the longest runs that have one key and dtype."""
    bundles = []
    for members in _by_segment(values, keys):
        for _, run in itertools.groupby(enumerate(sorted(members)), lambda item: item[1] - item[0]):
            indices = [index for _, index in run]
            positions = tuple(members[index] for index in indices)
            first = values[positions[0]]
            bundles.append(
                Bundle(Run(first.slot.segment, indices[0], indices[-1] + 1), first.value.dtype, positions)
            )
    return bundles


def runs_among(values: Sequence[LocalValue]) -> list[tuple[int, ...]]:
    """Returns the positions of the values, by run of consecutive slots."""
    return [bundle.positions for bundle in consecutive(values, [None] * len(values))]


def segments_among(values: Sequence[LocalValue]) -> list[list[int]]:
    """Returns the positions of the values, by segment and dtype, in the order of their slots."""
    return [[members[i] for i in sorted(members)] for members in _by_segment(values, [None] * len(values))]


def reusable(
    inputs: Sequence[Bundle],
    outputs: Sequence[Bundle],
    successors: Sequence[int | None],
    donated: Sequence[bool],
) -> Mapping[Bundle, Bundle]:
    """Returns the donated input bundle that each output bundle replaces member for member, if any."""
    free: dict[Hashable, Bundle] = {
        (b.run, b.dtype, b.positions): b for b in inputs if all(donated[position] for position in b.positions)
    }
    found = {}
    for bundle in outputs:
        replaced = tuple(successors[position] for position in bundle.positions)
        if (old := free.pop((bundle.run, bundle.dtype, replaced), None)) is not None:
            found[bundle] = old
    return found
