"""Copying an optimizer's ops from leaf to leaf gives the graph that tracing each leaf gives."""

from unittest import mock

import pytest
import torch
from torch.func import grad

from fshard import optim
from fshard.capture import replay
from fshard.ir.inspection import lines_of
from fshard.ir.listing import GraphListing
from tests.capture.interpreter import check

ADAMW = optim.adamw(lambda step: 0.1 / (1 + step), mask=lambda path, p: path != "c")
OPTIMIZERS = {
    "adamw": ADAMW,
    "nesterov": optim.chain(optim.clip_by_global_norm(0.5), optim.sgd(0.1, momentum=0.9, nesterov=True)),
    "dampened": optim.sgd(0.1, momentum=0.9, dampening=0.5),
}


def leaves():
    tree = {name: torch.randn(3, 3) for name in "abcdefg"}
    return tree | {"h": torch.randn(3, 3).double(), "i": torch.randn(3, 3).cfloat(), "j": torch.randn(())}


def compare(fn, *args):
    """Returns how many calls were copied."""
    with mock.patch.object(replay, "_replay", wraps=replay._replay) as copied:
        quick = check(fn, *args)
    with mock.patch.object(replay, "running_recorder", lambda: None):
        slow = check(fn, *args)
    assert [*lines_of(GraphListing.of(quick.graph))] == [*lines_of(GraphListing.of(slow.graph))]
    return copied.call_count


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_graph_is_the_same(name):
    optimizer = OPTIMIZERS[name]

    def step(params, grads, state):
        odd = {"a": torch.ones(3, 3), "d": grads["b"], "e": params["e"], "f": grads["f"].t()}
        updates, state = optimizer.update(dict(sorted((grads | odd).items())), state, params)
        return optim.apply_updates(params, updates), state

    assert compare(step, leaves(), leaves(), optimizer.init(leaves()))


def test_an_update_that_is_differentiated_is_traced_in_full():
    def after(rate, params):
        updates, _ = optim.sgd(rate).update(params, optim.sgd(0.1).init(params), params)
        return sum(leaf.square().sum() for leaf in optim.apply_updates(params, updates).values())

    def by_autograd(rate, params):
        return torch.autograd.grad(after(rate, params), rate)

    params = {name: torch.randn(3) for name in "abc"}
    assert not compare(grad(after), torch.tensor(0.1), params)
    assert not compare(by_autograd, torch.tensor(0.1, requires_grad=True), params)
