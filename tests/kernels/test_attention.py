"""Attention in blocks and on a split sequence, with threads for ranks, against the formula."""

import itertools
import math
from collections import Counter
from unittest import mock

import pytest
import torch

from fshard.ir.groups import find_axis
from fshard.kernels import ATTENTION_MARKS
from fshard.kernels.attention import Attention
from fshard.kernels.context import SplitAttention
from fshard.kernels.halo import fetch, pieces, send_back
from fshard.kernels.masks import COMPARISONS, REAL_KEY, Mask
from fshard.rules.threads import AXIS, run_ranks

CPU = ["cpu", "cpu"]


def on_ranks(count, body):
    found = run_ranks(lambda coords: body(find_axis(AXIS)), [(rank,) for rank in range(count)], 0)
    return [found[rank,] for rank in range(count)]


def conditions(length, heads):
    index = torch.arange(length).expand(2, 1, 1, -1)
    documents = torch.stack([index[0] // 7, (index[0] + 2) // 9])
    real = index >= torch.tensor([6, 0]).view(2, 1, 1, 1)  # so some queries see nothing
    noise = torch.randint(4, (1, heads, 1, length))
    return {
        "none": [],
        "padded": [(REAL_KEY, real.mT, real)],
        "packed": [("eq", documents.mT, documents), (REAL_KEY, real.mT, real | (index % 2 == 0))],
        "ordered": [("ge", index.mT, index), ("eq", documents.mT, documents)],
        "by head": [("lt", noise.mT, noise.flip(-1))],
    }


def mask_and_square(length, causal, window, tested, tile=4):
    distance = torch.arange(length)[:, None] - torch.arange(length)
    square = (distance >= 0) | (not causal)
    for limit, reach in zip(window, (distance, -distance), strict=True):
        square = square & ((reach <= limit) | (limit < 0))
    for test, column, row in tested:
        square = square & (row if test == REAL_KEY else COMPARISONS[test](column, row))
    tests, columns, rows = zip(*tested, strict=True) if tested else ((), (), ())
    marks = ATTENTION_MARKS(columns, rows) if tested else None
    return Mask(length, length, causal, window, marks, tests, tile), square


def operands_and_results(length, heads, key_heads, square):
    """The gradient, query, key and value; then the output and the three gradients."""
    grad, *given = (torch.randn(2, n, length, 4).double() for n in (heads, heads, key_heads, key_heads))

    def formula(query, key, value):
        key, value = (x.repeat_interleave(heads // key_heads, 1) for x in (key, value))
        weights = (query @ key.mT / 2).exp() * square
        return weights / weights.sum(-1, keepdim=True).clamp(min=1e-100) @ value

    out, backward = torch.func.vjp(formula, *given)
    return (grad, *given), (out, *backward(grad))


def both_passes(attention, grad, *operands):
    out, sums = attention.forward(*operands)
    return out, *attention.backward(grad, *operands, out, sums)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [(-1, -1), (5, -1), (9, 2)])
def test_blocks_add_up_to_the_whole(causal, window):
    for tested in conditions(19, 4).values():
        mask, square = mask_and_square(19, causal, window, tested)
        given, expected = operands_and_results(19, 4, 2, square)
        for known in (mask, mask.surveyed()):  # a GPU's ranks don't survey a split sequence
            torch.testing.assert_close(both_passes(Attention(known, None, CPU), *given), expected)


@pytest.mark.parametrize(("ranks", "length", "key_heads"), [(2, 11, 2), (3, 13, 2), (4, 5, 3)])
def test_a_split_sequence_gives_the_same(ranks, length, key_heads):
    cases = [(True, (-1, -1)), (False, (-1, -1)), (True, (2, -1)), (False, (1, 4))]
    for (causal, window), tested in itertools.product(cases, conditions(length, 6).values()):
        mask, square = mask_and_square(length, causal, window, tested)
        given, expected = operands_and_results(length, 6, key_heads, square)

        def body(axis, mask=mask, given=given):
            own = [x[:, :, pieces(length, ranks)[axis.index]] for x in given]
            return both_passes(SplitAttention.of(Attention(mask, None, CPU), axis, own[2]), *own)

        with mock.patch("fshard.kernels.context._MOST_GATHERED", 2 * 2 * length * 8 * 8):  # two heads
            got = [torch.cat(parts, 2) for parts in zip(*on_ranks(ranks, body), strict=True)]
        torch.testing.assert_close(got, expected)


def test_many_blocks_in_bfloat16_are_as_accurate_as_one():
    mask, square = mask_and_square(128, True, (100, -1), [])
    given, expected = operands_and_results(128, 2, 2, square)

    def errors(tile):
        attention = Attention(Mask(128, 128, True, mask.window, tile=tile), None, CPU)
        got = both_passes(attention, *(x.bfloat16() for x in given))
        return torch.stack([(x - y).norm() for x, y in zip(got, expected, strict=True)])

    assert (errors(8) < 1.3 * errors(128)).all()


def area(blocks):
    return sum(len(block.queries) * len(block.keys) / (1 + block.causal) for block in blocks)


def test_empty_blocks_are_skipped_and_only_tiles_get_a_bias():
    whole, documents = range(256), (torch.arange(256) // 32).view(1, 1, 1, -1)
    packed, _ = mask_and_square(256, True, (-1, -1), [("eq", documents.mT, documents)], tile=16)
    windowed, _ = mask_and_square(256, True, (31, -1), [], tile=16)
    assert area(packed.surveyed().blocks(whole, whole, causal_rows=True)) == 8 * 32 * 32 / 2
    assert area(windowed.blocks(whole, whole, causal_rows=True)) <= 256 * (32 + 8)
    for mask in (packed, windowed):
        biases = [mask.kept(block, "cpu") for block in mask.blocks(whole, whole, causal_rows=True)]
        assert max(x.numel() for x in biases if x is not None) <= 16 * 16


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_do_equal_work_under_a_causal_mask(ranks):
    work, blocks, x = Counter(), Attention._blocks, torch.randn(1, 1, 48 // ranks, 4)

    def counted(*args):
        work[find_axis(AXIS).index] += area(found := blocks(*args))
        return found

    attention = Attention(Mask(48, 48, causal=True), None, CPU)
    with mock.patch.object(Attention, "_blocks", counted):
        on_ranks(ranks, lambda axis: SplitAttention.of(attention, axis, x).forward(x, x, x))
    assert list(work.values()) == [48 * 48 / 2 / ranks] * ranks


def test_layers_share_one_survey_of_their_marks():
    mask, _ = mask_and_square(19, True, (-1, -1), conditions(19, 1)["packed"])
    assert mask.surveyed().survey is mask.surveyed().survey


def test_any_ranges_are_fetched_and_sent_back():
    x, wanted = torch.arange(7.0), [range(1, 7), range(0), range(3), range(5, 6), range(2, 7)]

    def body(axis):
        got = fetch(x[list(pieces(7, 5)[axis.index])], 0, 7, wanted, axis)
        return got.tolist(), send_back(got, 0, 7, wanted, axis)

    fetched, sums = zip(*on_ranks(5, body), strict=True)
    assert list(fetched) == list(map(list, wanted))
    assert torch.cat(sums).tolist() == [math.fsum(i for span in wanted if i in span) for i in range(7)]
