"""Where communication buffers go in the arena."""

import itertools
import random

import pytest
import torch

from fshard.passes.lower.memory import pack_arena
from fshard.passes.lower.program import Var


def packed(buffers):
    """The arena's size in KiB, for buffers of (KiB, first call, last call). No two may collide."""
    spans = {Var((size, 1024), torch.uint8): (first, last) for size, first, last in buffers}
    offsets, total = pack_arena(spans)
    for a, b in itertools.combinations(spans, 2):
        if spans[a][0] <= spans[b][1] and spans[b][0] <= spans[a][1]:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]
    assert all(offsets[var] + var.nbytes <= total for var in spans)
    return total // 1024


def test_the_root_units_late_buffers_leave_no_hole():
    """The end of a backward pass. Placed by size and then by start, these need 120."""
    blocks = [(30, 0, 4), (30, 1, 6), (15, 2, 7), (30, 3, 10), (15, 5, 11)]
    assert packed([*blocks, (24, 8, 12), (12, 9, 13)]) == 30 + 30 + 15 + 30


@pytest.mark.parametrize("seed", range(10))
def test_buffers_that_are_live_together_never_overlap(seed):
    rng = random.Random(seed)
    buffers = [
        (rng.randint(1, 40), first, first + rng.randint(0, 6)) for first in rng.choices(range(30), k=30)
    ]
    assert packed(buffers) < sum(size for size, _, _ in buffers)
