import itertools
import random

import pytest
import torch

from fshard.ir import WHOLE, Cut, Layout, Pending, Split
from fshard.ir.layout import moves_between
from fshard.runtime.ranks.comm import communicator
from fshard.runtime.tensors.relayout import relayout
from support import mesh

ROWS, COLUMNS, RECUT = Split(0, Cut.even(6, 2)), Split(1, Cut.even(4, 2)), Split(0, Cut(2, (4, 2)))
SUM, MAX = Pending(), Pending("max")


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ([ROWS], [ROWS], []),
        ([WHOLE], [ROWS], ["slice"]),
        ([WHOLE], [SUM], ["mask"]),
        ([ROWS], [WHOLE], ["all_gather"]),
        ([ROWS], [COLUMNS], ["all_to_all"]),
        ([ROWS], [RECUT], ["all_to_all"]),
        ([SUM], [ROWS], ["reduce_scatter"]),
        ([SUM], [WHOLE], ["all_reduce"]),
        ([MAX], [ROWS], ["all_reduce", "slice"]),
        ([SUM, SUM], [WHOLE, WHOLE], ["all_reduce"]),
        ([ROWS, SUM], [WHOLE, WHOLE], ["all_reduce", "all_gather"]),
        ([SUM, SUM], [WHOLE, ROWS], ["reduce_scatter", "all_reduce"]),
        ([ROWS, WHOLE], [WHOLE, COLUMNS], ["slice", "all_gather"]),
    ],
)
def test_the_cheapest_collectives_in_the_cheapest_order(source, target, expected):
    assert [move.kind for move in moves_between(Layout(tuple(source)), Layout(tuple(target)))] == expected


def draw_state(rng, shape, ranks, pending):
    dim = rng.randrange(len(shape))
    scattered = Cut.of(ranks, [(rng.randrange(ranks), 1) for _ in range(shape[dim])])
    strided = Cut.even(shape[dim] // 2, ranks).tile(2, 1) if shape[dim] % 2 == 0 else scattered
    splits = [Split(dim, cut) for cut in (Cut.even(shape[dim], ranks), scattered, strided)]
    return rng.choice([WHOLE, *splits, *pending])


def piece(x, layout, coords):
    for dim, spans in enumerate(layout.spans(tuple(x.shape), coords)):
        x = x.index_select(dim, torch.tensor([i for span in spans for i in range(*span)], dtype=torch.int64))
    return x


def random_moves(axes):
    comm, rng = communicator(mesh(**axes)), random.Random(0)
    sizes = tuple(axes.values())
    for _ in range(150):
        shape = tuple(rng.choice([0, 1, 2, 3, 4, 6, 7]) for _ in range(rng.randint(1, 3)))
        kind = rng.choice([SUM, SUM, MAX])
        source = Layout(tuple(draw_state(rng, shape, n, [kind]) for n in sizes))
        target = Layout(tuple(draw_state(rng, shape, n, []) for n in sizes))
        owners = list(itertools.product(*(range(sizes[axis]) for axis in source.pending_axes)))
        parts = torch.randint(-9, 9, (len(owners), *shape)).double()
        own = parts[owners.index(tuple(comm.coords[axis] for axis in source.pending_axes))]
        whole = parts.sum(0) if kind == SUM else parts.amax(0)
        moved = relayout(piece(own, source, comm.coords), shape, source, target, comm)
        assert torch.equal(moved, piece(whole, target, comm.coords)), (shape, source, target)


@pytest.mark.parametrize(("size", "axes"), [(2, {"dp": 2}), (3, {"dp": 3}), (4, {"dp": 2, "tp": 2})])
def test_moves_between_random_layouts_keep_the_values(ranks, size, axes):
    ranks(size).run(random_moves, axes)
