"""In-place ops, on views too, give what they give in eager torch."""

import random

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad

from tests.capture.interpreter import check, targets

X = torch.linspace(-2, 3, 48, dtype=torch.float64).view(4, 3, 4).sin()

VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x.movedim(0, -1),
    lambda x: x[1:] if len(x) > 1 else x,
    lambda x: x[..., ::2],
    lambda x: x[-1] if x.ndim > 1 else x,
    lambda x: x.unsqueeze(1),
    lambda x: x.reshape(-1),
    lambda x: x.chunk(2, -1)[-1],
    lambda x: x.unbind(-1)[0] if x.ndim > 1 else x,
    lambda x: x.diagonal() if x.ndim > 1 else x,
    lambda x: x.expand(2, *x.shape)[1],
    lambda x: x.unfold(0, 2, 1)[0] if len(x) > 1 else x,
    lambda x: x.as_strided(x.shape[::-1], x.stride()[::-1]),
    lambda x: x.clone(),
]
WRITES = [
    lambda x, y: x.add_(y.mean()),
    lambda x, y: x.mul_(0.5),
    lambda x, y: x.copy_(y.sum()),
    lambda x, y: x.fill_(0.25),
    lambda x, y: x.masked_fill_(x > 0.1, -1.0),
    lambda x, y: x.copy_(x.flip(0)),
]


def program(seed, x):
    choose = random.Random(seed).choice
    pool = [x]
    for _ in range(5):
        pool += [choose(VIEWS)(choose(pool))]
        pool += [choose(VIEWS)(pool[-1])]
        choose(WRITES)(choose(pool), choose(pool))
    return pool


@pytest.mark.parametrize("seed", range(30))
def test_random_programs(seed):
    check(lambda x: program(seed, x), X)


@pytest.mark.parametrize("seed", range(10))
def test_gradients_through_writes_to_views(seed):
    def loss(x):
        choose, y = random.Random(seed).choice, x * 2
        for _ in range(3):
            choose(WRITES[:4])(choose(VIEWS[:7])(choose(VIEWS[:7])(y)), x)
        return y.sin().sum()

    assert not any("as_strided" in name for name in targets(check(grad(loss), X)))


def test_the_gradient_of_a_slice_assignment_needs_no_indexing():
    def loss(x):
        y = x.sin().clone()
        y[:, 1:, 0] *= 3
        return y.square().sum()

    assert not any("index" in name for name in targets(check(grad(loss), X)))


@torch.library.custom_op("fshard_tests::accumulate", mutates_args=("total",))
def accumulate(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    return total.add_(x) * 2


accumulate.register_fake(lambda x, total: torch.empty_like(x))


def assign_data(x):
    x.data = x.data * 2
    x.data[0].add_(1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.add(x[0], 1, out=x[1]),
        lambda x: torch.sum(x, 0, out=x.new_empty(0)),
        lambda x: torch.max(x, 1, out=(x.new_empty(4, 4), x.new_empty(0, dtype=torch.long))),
        lambda x: torch.arange(4, out=x[0, 0]),
        lambda x: (x[0].t_().unsqueeze_(0)[0, 1].zero_(), x + 1),
        lambda x: x.float().add_(x).lt_(0.5),
        lambda x: x.__setitem__(x > 0, 2.0),
        lambda x: x.__setitem__((slice(None), x[0, :, 0] > -0.9), torch.arange(4.0).double()),
        lambda x: x.view(torch.int64)[0].bitwise_and_(1 << 62),
        lambda x: torch.view_as_complex(x.view(-1, 2)).conj()[1:].mul_(1 + 2j).resolve_conj(),
        lambda x: x.as_strided((3, 3), (1, 2), 5) + 0,
        lambda x: x.as_strided((2, 2), (7, 3), 1).neg_(),
        lambda x: torch.as_strided_scatter(x, x[0, :2, :2], (2, 2), (1, 5)),
        lambda x: torch._foreach_addcdiv_(list(x[:2]), list(x[2:]), list(x[2:] + 3), [0.5, 2.0]),
        lambda x: (torch._foreach_norm(list(x)), torch._foreach_maximum_(list(x), 0.1)),
        lambda x: x[0].polygamma_(1),
        lambda x: accumulate(x[0], x[1]),
        assign_data,
    ],
)
def test_writes(fn):
    check(fn, X)


def test_only_changed_arguments_are_written():
    assert check(lambda a, b, c: (a.clone().add_(1), b[0].add_(c[0])), X, X, X).written == (1,)


@pytest.mark.parametrize("foreach", [False, True])
def test_backward_and_a_torch_optimizer(foreach):
    def step(w, x):
        (x @ w).sin().sum().backward()
        nn.utils.clip_grad_norm_([w], 0.5, foreach=foreach)
        torch.optim.AdamW([w], foreach=foreach).step()

    assert check(step, X[:, 0].clone().requires_grad_(), X).written == (0,)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics(kind, dtype, training):
    model = kind(3, affine=True, track_running_stats=True, dtype=dtype).train(training)

    def step(params, buffers, x):
        return grad(lambda p, b: (functional_call(model, (p, b), x) * x).sum())(params, buffers)

    tolerances = {"atol": 0.1, "rtol": 0.05} if dtype == torch.bfloat16 else {}
    result = check(
        step, dict(model.named_parameters()), dict(model.named_buffers()), X.to(dtype), **tolerances
    )
    assert bool(result.written) == training


def test_batch_variance_survives_a_large_mean():
    check(
        lambda x: nn.functional.batch_norm(x, None, None, training=True), X.float() + 1000, atol=1e-2, rtol=0
    )
