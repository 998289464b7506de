"""Where buffers go in the arena, and which results overwrite an operand."""

import itertools
import random

import pytest
import torch

from fshard.passes.lower.codegen import to_python
from fshard.passes.lower.memory import in_place, pack_arena
from fshard.passes.lower.program import Emitter, Program, Var

aten = torch.ops.aten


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


@pytest.mark.parametrize("kept", [None, "product", "view"])
def test_a_result_overwrites_an_operand_only_if_nothing_reads_its_memory_later(kept):
    code, x = Emitter(), Var((3, 3), torch.float32)
    product = code.make(x.shape, x.dtype, aten.mm.default, x, x)
    later = {None: [], "product": [product], "view": [code.alias(x.shape, aten.t.default, product)]}[kept]
    out = code.make(
        x.shape, x.dtype, aten.exp.default, code.make(x.shape, x.dtype, aten.sin.default, product)
    )
    before = Program((x,), tuple(code.calls), (out, *later))
    after = in_place(before)
    assert ["out" in call.kwargs for call in after.calls[-2:]] == [kept is None, True]
    assert (after.outputs[0].roots() == [product]) == (kept is None)
    data = torch.randn(3, 3)
    torch.testing.assert_close(to_python(after)([data]), to_python(before)([data]))


def test_an_input_is_never_overwritten():
    code, x = Emitter(), Var((3,), torch.float32)
    out = code.make(x.shape, x.dtype, aten.sin.default, code.alias(x.shape, torch.Tensor.contiguous, x))
    assert not any(call.kwargs for call in in_place(Program((x,), tuple(code.calls), (out,))).calls)
