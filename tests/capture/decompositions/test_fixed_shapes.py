"""Ops whose kernels have shapes that depend on data inside, though their results don't."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad

from fshard.errors import TraceError
from tests.capture.interpreter import check, traced


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(len(shape)))


@pytest.mark.parametrize(
    ("shape", "mask", "source"),
    [
        ((3, 4, 2), (3, 4, 1), (12, 2)),
        ((3, 4, 2), (3, 4, 2), (5, 5)),
        ((3, 4, 2), (3, 1, 1), (27,)),
        ((3, 4, 2), (4, 1), (24,)),
        ((3, 4), (), (12,)),
        ((4,), (3, 4), (12,)),
        ((), (), ()),
        ((0, 2), (0, 1), (0,)),
    ],
)
def test_masked_scatter(shape, mask, source):
    def loss(x, source, mask):
        return (x.masked_scatter(mask, source) * x.cos()).sin().sum()

    for picks in (draw(*mask) > 0, draw(*mask) > 9):
        args = draw(*shape), draw(*source), picks
        check(lambda x, source, mask: x.masked_scatter(mask, source), *args)
        check(grad(loss, (0, 1)), *args)
    check(
        grad(lambda *args: grad(loss, 1)(*args).square().sum()), draw(*shape), draw(*source), draw(*mask) > 0
    )


def test_masked_scatter_in_place_and_from_nothing():
    x = draw(3, 4)
    check(lambda x, mask: x.t().masked_scatter_(mask.t(), x.flip(0)), x, x > 0)
    check(lambda x, mask: x.masked_scatter(mask, x[:0]), x, x > 9)


TARGETS = torch.tensor([[1, 2, 2, 0], [3, 0, 0, 0], [1, 1, 4, 0]])
FRAMES, LABELS = [6, 4, 3], [3, 1, 3]  # the last can't be aligned


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_ctc_loss(reduction):
    def step(x, *rest):
        loss = F.ctc_loss(x.log_softmax(-1), *rest, reduction=reduction, zero_infinity=True)
        return loss, torch.autograd.grad(loss.square().sum(), x)

    x = draw(6, 3, 5).requires_grad_()
    check(step, x, TARGETS, torch.tensor(FRAMES), torch.tensor(LABELS).int())
    check(lambda x, y: step(x, y, FRAMES, LABELS), x, TARGETS)
    check(lambda x, y: step(x, y, FRAMES, LABELS), x, TARGETS[TARGETS > 0])
    check(step, x[:, 0], TARGETS[0, :3], torch.tensor(6), torch.tensor(3))


def test_concatenated_ctc_targets_need_known_lengths():
    with pytest.raises(TraceError, match="Pad the targets"):
        traced(F.ctc_loss, draw(6, 3, 5), TARGETS[TARGETS > 0], torch.tensor(FRAMES), torch.tensor(LABELS))
