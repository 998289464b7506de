"""Data that eager torch rejects is rejected when the step runs."""

import pytest
import torch
import torch.nn.functional as F
from torch import distributions
from torch.func import grad, vmap

from tests.capture.interpreter import check, run, targets, traced

NAN, INF = float("nan"), float("inf")
GOOD = [[0.25, 0.75], [1.0, 0.0]]


def multinomial(count, replacement=False):
    return lambda p: torch.multinomial(p, count, replacement)


def gaussian(covariance):
    return distributions.MultivariateNormal(covariance[0], covariance, validate_args=True).mean


CASES = [
    *(
        (fn, GOOD, [[0.5, 0.5], row], "multinomial")
        for fn in (multinomial(1), multinomial(3, True))
        for row in ([NAN, 1], [-1, 2], [0, 0], [INF, 1])
    ),
    *((lambda i: F.one_hot(i, 3), [0, 2], [0, bad], "one_hot") for bad in (3, -1)),
    *((torch.bernoulli, [0.0, 1.0], [0.5, bad], "bernoulli") for bad in (1.5, -0.1, NAN)),
    (lambda p: torch.empty(3, 2).bernoulli_(p), [0.0, 1.0], [0.5, 2], "bernoulli"),
    (lambda std: torch.normal(0.0, std), [0.0, 1.0], [1.0, -1], "std >= 0"),
    (lambda std: torch.normal(std, std), [0.0, 1.0], [1.0, NAN], "std >= 0"),
    (lambda x: x.masked_scatter(x > 0, x[:1]), [1.0, 0], [1.0, 1], "fewer elements"),
    (lambda z: torch.full((2,), z, dtype=torch.int8), 127, 300, "overflow"),
    (lambda z: torch.full((2,), z, dtype=torch.int64), 2.5, NAN, "overflow"),
    (lambda x: torch._check_tensor_all(x > 0, lambda: f"{x.min():.1f} is low"), [1.0], [0.0], "is low"),
    (lambda x: torch._check_tensor_all(x > 0, lambda: x.min().item()), [1.0], [0.0], "Expected cond"),
    (lambda x: torch._assert(x.sum() > 0, "too low"), [1.0], [0.0], "too low"),
    (grad(lambda x: (torch._check_tensor_all(x > 0), x.sum())[1]), [1.0], [0.0], "Expected cond"),
    (vmap(lambda x: (torch._check_tensor_all(x > 0), x)[1]), [1.0, 1], [1.0, 0], "Expected cond"),
    (lambda x: distributions.Normal(x, x, validate_args=True).mean, [1.0], [-1.0], "scale of Normal"),
    (lambda x: distributions.Geometric(x, validate_args=True).mean, [0.5], [0.0], "probs of Geometric"),
    (lambda x: distributions.Exponential(1.0, validate_args=True).log_prob(x), [1.0], [-1.0], "support"),
    (gaussian, [[2.0, 1], [1, 2]], [[2.0, 0], [1, 2]], "covariance_matrix"),
]


@pytest.mark.parametrize(("fn", "good", "bad", "message"), CASES)
def test_bad_data_raises_as_the_step_runs(fn, good, bad, message):
    good = torch.tensor(good)
    bad = torch.tensor(bad, dtype=good.dtype)
    fn(good)
    with pytest.raises((RuntimeError, ValueError, AssertionError)):
        fn(bad)
    result = traced(fn, good)
    run(result, good)
    with pytest.raises(RuntimeError, match=message):
        run(result, bad)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.bernoulli_(1.5),
        lambda x: x.normal_(0, -1),
        lambda x: x.log_normal_(0, 0),
        lambda x: x.exponential_(-1),
        lambda x: x.geometric_(2),
        lambda x: x.cauchy_(0, -1),
        lambda x: x.uniform_(1, 0),
        lambda x: x.random_(3, 3),
        lambda x: torch.randint(3, 1, (2,)),
        lambda x: F.one_hot(x, 2),
    ],
)
def test_bad_numbers_raise_while_tracing(fn):
    for call in (fn, lambda x: traced(fn, x)):
        with pytest.raises(RuntimeError):
            call(torch.ones(2))


@pytest.mark.parametrize(
    "fn",
    [
        F.dropout,
        F.dropout1d,
        F.alpha_dropout,
        torch.randn_like,
        lambda x: torch.bernoulli(torch.full(x.shape, 0.15)),
        lambda x: torch.bernoulli(1 - 0.1 * torch.ones_like(x)),
        lambda x: torch.normal(x, torch.tensor(2.0).expand_as(x)),
    ],
)
def test_constants_need_no_check(fn):
    assert "_assert_async.msg" not in targets(traced(fn, torch.ones(2, 3)))


def test_a_branch_on_all_true_is_no_check():
    check(lambda x: x if torch._is_all_true(torch.arange(2) > 0) else -x, torch.ones(2))


def test_formatting_gives_a_placeholder_for_data_alone():
    seen = []

    def log(x):
        seen.append(f"{x.sum():.2f} {x.sum()} {torch.arange(4).sum():03d}")
        return x.sum()

    traced(grad(log), torch.ones(2))
    assert seen == ["<traced tensor> <traced tensor> 006"]
