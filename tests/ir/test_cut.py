"""Cuts, against the plain list of each index's owner."""

import random

import pytest
import torch

from fshard.ir import Cut, Layout, MeshShape, Split, spell
from fshard.ir.cut import chunk_sizes


def owners(cut):
    by_index = {i: rank for rank in range(cut.ranks) for span in cut.spans(rank) for i in range(*span)}
    return [by_index[i] for i in range(cut.length)]


def drawn():
    """Cuts, each with the owners that it was made from."""
    rng = random.Random(0)
    for _ in range(400):
        ranks, outer = rng.randint(1, 4), rng.randint(1, 3)
        pieces = [(rng.randrange(ranks), rng.randint(0, 3)) for _ in range(rng.randint(0, 5))]
        yield rng, Cut.of(ranks, pieces, outer), [owner for owner, n in pieces for _ in range(n)] * outer


def test_a_cut_deals_out_each_index_once():
    for _, cut, expected in drawn():
        assert owners(cut) == expected
        assert [cut.count(rank) for rank in range(cut.ranks)] == [*map(expected.count, range(cut.ranks))]
        assert cut.contiguous == (expected == sorted(expected))


def test_equal_ownership_gives_equal_cuts():
    for _, cut, expected in drawn():
        assert Cut.of(cut.ranks, [(owner, 1) for owner in expected]) == cut


def test_tile_repeats_and_widens_and_untile_undoes_it():
    for rng, cut, expected in drawn():
        outer, inner = rng.randint(1, 3), rng.randint(1, 3)
        tiled = cut.tile(outer, inner)
        assert owners(tiled) == [owner for owner in expected for _ in range(inner)] * outer
        assert not expected or tiled.untile(outer, inner) == cut


def test_untile_finds_nothing_false():
    for rng, cut, expected in drawn():
        outer, inner = rng.randint(1, 3), rng.randint(1, 3)
        if (smaller := cut.untile(outer, inner)) is not None:
            assert owners(smaller.tile(outer, inner)) == expected


def test_within_keeps_the_owners_of_the_held_indices():
    for rng, cut, expected in drawn():
        other = Cut.of(2, [(rng.randrange(2), 1) for _ in expected])
        held = other.spans(0)
        assert owners(cut.within(held)) == [expected[i] for span in held for i in range(*span)]


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_even_cuts_are_torchs_chunks(ranks):
    for length in range(1, 12):
        sizes = [len(chunk) for chunk in torch.arange(length).chunk(ranks)]
        assert chunk_sizes(length, ranks) == (*sizes, *[0] * (ranks - len(sizes)))


@pytest.mark.parametrize(
    ("sizes", "expected"), [((3, 2), "5@tp"), ((4, 1), "5@tp(4,1)"), ((2, 2, 2, 0, 0, 0), "6@tp(2,2,...,0)")]
)
def test_only_unusual_sizes_are_spelled(sizes, expected):
    layout = Layout((Split(0, Cut(len(sizes), sizes)),))
    assert (
        spell((sum(sizes),), torch.float32, layout, MeshShape(("tp",), (len(sizes),))) == f"f32[{expected}]"
    )
