"""The `.grad` of closed-over tensors and of arguments."""

import pytest
import torch
from torch import nn

import fshard
from fshard.errors import TraceError
from support import mesh
from tests.capture.interpreter import check, traced
from tests.capture.replay import X, follows_eager


def leaves(model, x):
    model(x).square().sum().backward()


def accumulates(model, x):
    leaves(model, x)
    return model.bias.grad.clone()


def zeroes_first(model, x):
    model.zero_grad()
    return accumulates(model, x)


def zeroes_in_place(model, x):
    model.zero_grad(set_to_none=False)
    return accumulates(model, x)


def zeroes_last(model, x):
    return accumulates(model, x), model.zero_grad()


def only_zeroes(model, x):
    model.zero_grad()


def halves(model, x):
    leaves(model, x)
    model.weight.grad = model.weight.grad / 2


STEPS = [leaves, accumulates, zeroes_first, zeroes_in_place, zeroes_last, only_zeroes, halves]


@pytest.mark.parametrize("between", [lambda m: None, nn.Module.zero_grad, lambda m: leaves(m, X)])
@pytest.mark.parametrize("fn", STEPS)
def test_closed_over_gradients_are_those_of_eager_torch(fn, between):
    def build():
        model = nn.Linear(3, 2)

        def after():
            found = [p.grad if p.grad is None else p.grad.clone() for p in model.parameters()]
            between(model)
            return found

        return lambda x: fn(model, x), after

    assert len(follows_eager(build).traces) <= 2


def test_the_leaf_behind_a_closed_over_tensor():
    def build():
        weight = torch.ones(3, requires_grad=True)
        view = weight[None]
        return lambda x: (x * view).sum().backward(), lambda: weight.grad

    follows_eager(build)


def through_shard():
    for fn in (leaves, zeroes_first, zeroes_last, only_zeroes):
        ours, theirs = (torch.manual_seed(0) and nn.Linear(3, 2) for _ in range(2))
        step = fshard.shard(lambda x, fn=fn, m=ours: fn(m, x), mesh(dp=2), lambda _: None, params_argnums=())
        for call in range(4):
            torch.testing.assert_close(fshard.gather(step(X + call)), fn(theirs, X + call))
            torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)
            if call:
                leaves(ours, X), leaves(theirs, X)


def test_closed_over_gradients_cover_the_global_batch(ranks):
    ranks(2).run(through_shard)


def test_an_arguments_gradient_must_be_used():
    params = {"w": torch.ones(3, requires_grad=True), "b": torch.ones(3, requires_grad=True)}

    def backward(p, x):
        (x * p["w"] + p["b"]).sum().backward()

    def cleared(p, x):
        p["w"].grad = p["b"].grad = None
        return backward(p, x), p["w"].grad

    with pytest.raises(TraceError, match=r"\.grad of argument 0 b and never uses it"):
        traced(backward, params, X)
    used = check(lambda p, x: (backward(p, x), p["w"].grad), params, X)
    assert used.reads_grad == used.leaves_grad == (0, 1)
    assert not check(cleared, params, X).reads_grad
