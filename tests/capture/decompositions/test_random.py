"""Random ops have the right distributions, and depend only on the key and the position."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.utils.checkpoint import checkpoint

from fshard.errors import TraceError
from fshard.ir.random import POSITIONS, UNIFORM
from tests.capture.interpreter import run, traced

N = 40_000
ONES = torch.ones(N)


def sample(fn, *args, key=7):
    result = traced(fn, *args)
    assert result.random
    return run(result, *args, key=key)


@pytest.mark.parametrize(
    ("fn", "mean", "variance"),
    [
        (torch.rand_like, 0.5, 1 / 12),
        (lambda x: torch.rand(N, dtype=torch.float64), 0.5, 1 / 12),
        (lambda x: x.clone().uniform_(-1, 3), 1, 16 / 12),
        (torch.randn_like, 0, 1),
        (lambda x: torch.randn(N, dtype=torch.complex64).real, 0, 0.5),
        (lambda x: torch.normal(x, 2 * x), 1, 4),
        (lambda x: torch.normal(3.0, 0.5, (N,)), 3, 0.25),
        (lambda x: torch.bernoulli(x * 0.3), 0.3, 0.21),
        (lambda x: x.clone().bernoulli_(), 0.5, 0.25),
        (lambda x: F.dropout(x, 0.2), 1, 0.25),
        (lambda x: torch.native_dropout(x, 0.2, True)[0], 1, 0.25),
        (lambda x: torch.randint(2, 8, (N,)), 4.5, 35 / 12),
        (lambda x: torch.randint_like(x, 2), 0.5, 0.25),
        (lambda x: x.long().random_() / 2**63, 0.5, 1 / 12),
        (lambda x: x.clone().exponential_(2), 0.5, 0.25),
        (lambda x: x.clone().geometric_(0.5), 2, 2),
        (lambda x: x.clone().log_normal_(1, 2).log(), 1, 4),
        (lambda x: x.clone().cauchy_().atan(), 0, math.pi**2 / 12),
        (lambda x: F.rrelu(-x, 0.1, 0.3, training=True), -0.2, 0.04 / 12),
        (lambda x: torch.multinomial(torch.tensor([1.0, 0, 3]), N, replacement=True), 1.5, 0.75),
        (lambda x: torch.multinomial(torch.tensor([1.0, 0, 3]).expand(N, 3), 1), 1.5, 0.75),
    ],
)
def test_distributions(fn, mean, variance):
    (values,) = sample(fn, ONES)
    eager = fn(ONES)
    assert (values.shape, values.dtype) == (eager.shape, eager.dtype)
    assert values.double().mean().item() == pytest.approx(mean, abs=4 * math.sqrt(variance / N))
    assert values.double().var().item() == pytest.approx(variance, rel=0.06)


def test_draws_are_independent_between_ops_keys_and_neighbours():
    a, b = sample(lambda x: (torch.rand(N), torch.rand(N)), ONES, key=0)
    (c,) = sample(torch.rand_like, ONES, key=1)
    rows = torch.stack([a, b, c, a.roll(1), a.roll(-1) - c.roll(1)])
    assert (torch.corrcoef(rows) - torch.eye(5)).abs().max() < 4 / math.sqrt(N)


def test_a_piece_equals_that_piece_of_the_whole():
    positions, key = POSITIONS([300, 300], torch.device("cpu")), torch.tensor(-5)
    whole = UNIFORM(positions, key, 3, torch.bfloat16)
    assert whole.min() == 0 and whole.max() < 1
    for piece in (slice(7, 200), slice(0, 0)):
        assert torch.equal(UNIFORM(positions[:, piece], key, 3, torch.bfloat16), whole[:, piece])


def test_randperm():
    (order,) = sample(lambda x: torch.randperm(50), ONES)
    assert order.tolist() != sorted(order.tolist()) == list(range(50))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap(randomness):
    (rows,) = sample(vmap(lambda x: F.dropout(x) + torch.randn(50), randomness=randomness), torch.ones(2, 50))
    assert torch.equal(*rows) == (randomness == "same")


def test_backward_and_recomputation_use_the_forward_mask():
    def recomputed(x):
        y = checkpoint(F.dropout, x.requires_grad_(), use_reentrant=False)
        return y, *torch.autograd.grad(y.sum(), x)

    assert torch.equal(*sample(recomputed, torch.ones(100)))
    assert torch.equal(*sample(grad(lambda x: ((y := F.dropout(x)).sum(), y), has_aux=True), torch.ones(100)))


def test_tracing_neither_uses_nor_changes_the_generator():
    torch.manual_seed(1)
    state = torch.get_rng_state()
    first = sample(F.dropout, ONES)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(2)
    assert torch.equal(*first, *sample(F.dropout, ONES))


def test_layer_drop_traces_only_when_it_is_off():
    assert not traced(lambda x: x if torch.rand([]) < 0.0 else -x, ONES).random
    with pytest.raises(TraceError, match=r"torch\.where"):
        traced(lambda x: x if torch.rand([]) < 0.1 else -x, ONES)


@pytest.mark.parametrize("fn", [torch.poisson, lambda x: torch.rand(3, generator=torch.Generator())])
def test_unsupported_randomness_is_refused(fn):
    with pytest.raises(TraceError, match=r"test_random\.py|interpreter\.py"):
        traced(fn, ONES)
