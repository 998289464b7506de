"""Indices that count through a dimension are recorded as views, gathers and scatters."""

import pytest
import torch
from torch import arange
from torch.func import grad, vmap

from tests.capture.interpreter import check

X = arange(60.0).view(3, 4, 5).sin()
PICKS = torch.tensor([[0, -1], [2, 2], [-3, 1]])

LINED_UP = [
    lambda i: (arange(3),),
    lambda i: (arange(3), i[:, 0]),
    lambda i: (arange(3)[:, None], i),
    lambda i: (arange(3), i.T.int()),
    lambda i: (arange(3), slice(None), i[:, 1]),
    lambda i: (arange(3)[:, None, None, None], (arange(4) + 0)[None, None, None]),
    lambda i: (arange(3), arange(4)[:, None], i[:, 0]),
    lambda i: (slice(None), arange(4)[:, None], i[1]),
    lambda i: (i[0, :1], arange(4)),
    lambda i: (arange(3), arange(3)),
]
GENERAL = [lambda i: (arange(2), i[0]), lambda i: (arange(-1, 2), i[:, 0]), lambda i: (arange(3), *i.T)]


@pytest.mark.parametrize("where", LINED_UP + GENERAL)
def test_reads_writes_and_gradients(where):
    def step(x, picks):
        written = x.clone()
        written[where(picks)] = 2.0
        written[where(picks)] += x[where(picks)]
        return x[where(picks)], written, grad(lambda x: x[where(picks)].square().sum())(x)

    names = {str(op.target) for op in check(step, X, PICKS).graph.ops}
    assert names.isdisjoint({"aten.index.Tensor", "aten.index_put.default"}) == (where in LINED_UP)


@pytest.mark.parametrize("padding", [None, 2])
def test_each_example_looks_up_its_own_table(padding):
    def loss(table, tokens):
        return torch.nn.functional.embedding(tokens, table, padding).square().sum()

    names = {str(op.target) for op in check(vmap(grad(loss)), X, PICKS.abs()).graph.ops}
    assert not any("embedding" in name for name in names)


def test_a_python_number_meets_one_scalar_for_each_example():
    check(vmap(lambda x: (0.1 / x.sum(), x.sum().half() * 2, x.long().sum() + 0.5)), X)
