"""The geometry of a collective's buffer, against the segment's own account of each rank's pieces."""

import itertools
import math
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fshard.ir import WHOLE, Cut, Layout, Member, MeshShape, Pending, Run, Segment, Split
from fshard.ir.layout import moves_between
from fshard.passes.lower.codegen import to_python
from fshard.passes.lower.packing import Packing
from fshard.passes.lower.program import Emitter, Program, Var
from fshard.passes.lower.reshards import Redistribution


def segment_of(sizes, shapes, kind):
    members = tuple(Member(str(i), shape, (WHOLE,) * len(sizes)) for i, shape in enumerate(shapes))
    return Segment(MeshShape(tuple("abc"[: len(sizes)]), sizes), tuple(range(len(sizes))), members, 2, kind)


def test_each_rank_has_its_share_of_the_packed_runs():
    rng = random.Random(0)
    for _ in range(200):
        segment = segment_of((rng.randint(2, 40),), [(rng.choice([0, 1, 5, 60]),) for _ in range(6)], "flat")
        edges = sorted(rng.sample(range(7), 4))
        packing = Packing((Run(segment, *edges[:2]), Run(segment, *edges[2:])))
        held = [x for run in packing.runs for x in range(segment.starts[run.start], segment.starts[run.stop])]
        owners = [x // segment.shard_size for x in held]
        assert list(packing.sizes) == [owners.count(rank) for rank in range(segment.ranks)]


@pytest.mark.parametrize("sizes", [(5,), (64,), (3, 4), (2, 3, 2)])
def test_rows_are_a_few_strided_views(sizes):
    for shape in [(), (0, 3), (3, 0), *((rows, 3) for rows in (1, 7, 12, 23, 60, 131))]:
        segment = segment_of(sizes, [(5,), shape], "rows")
        member = torch.arange(2 * math.prod(shape))[::2]
        buffer, expected = (torch.full((segment.ranks, segment.shard_size), -1) for _ in range(2))
        for rank, coords in enumerate(itertools.product(*map(range, sizes))):
            start, stop = segment.piece(1, coords)
            expected[rank, segment.starts[1] :][: stop - start] = member[start:stop]
        code, inputs = Emitter(), (Var((buffer.numel(),), torch.int64), Var(member.shape, torch.int64))
        pairs = list(Packing((Run(segment, 0, 2),)).rows(code, inputs[0], 1, inputs[1], shape))
        for pair in pairs:
            code.do(torch.Tensor.copy_, *pair)
        to_python(Program(inputs, tuple(code.calls), ()))([buffer.view(-1), member])
        assert torch.equal(buffer, expected)
        assert len(pairs) <= 2 ** len(sizes)


class Counting(TorchDispatchMode):
    ops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops += 1
        return func(*args, **(kwargs or {}))


CUTS = {
    "even": lambda n: Cut.even(3 * n, n),
    "short at the end": lambda n: Cut.even(3 * n - 4, n),
    "strided": lambda n: Cut.even(2 * n, n).tile(3, 1),
    "concatenated": lambda n: Cut(n, (3,) * n + (1,) * n),
    "irregular": lambda n: Cut(n, tuple(1 + k % 3 for k in range(2 * n))),
}


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 3), (torch.float8_e4m3fn, 1), (torch.uint64, 1)]
)
@pytest.mark.parametrize("name", CUTS)
def test_an_activation_is_packed_by_the_same_ops_on_any_number_of_ranks(name, dtype, width):
    counts = []
    for ranks in (16, 256):
        cut = CUTS[name](ranks)
        x, split = torch.randint(16, (2, cut.length, width)).to(dtype), Layout((Split(1, cut),))
        scatter, gather = (
            Redistribution(moves_between(*ends)[0], tuple(x.shape), (0,), "")
            for ends in ((Layout((Pending(),)), split), (split, Layout((WHOLE,))))
        )
        with Counting() as mode:
            packed = scatter.pack(x)
            unpacked = gather.unpack(packed)
        parts = [torch.cat([x[:, :0], *(x[:, a:b] for a, b in cut.spans(r))], 1) for r in range(ranks)]
        assert packed.tolist() == [value for part in parts for value in part.flatten().tolist()]
        assert unpacked.tolist() == x.tolist()
        counts.append(mode.ops)
    assert counts[1] <= counts[0]
