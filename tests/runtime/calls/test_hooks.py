"""A hook on a tensor acts in a step as it does on one device."""

import pytest
import torch

import fshard
from support import gathers_the_batch, mesh, on_ranks

WRAPS = [fshard.Wrap(), fshard.Wrap("no_shard"), fshard.Wrap(layout="rows")]


def descend(p, x):
    (x @ p["w"]).square().mean().backward()
    with torch.no_grad():
        if p["w"].grad is not None:
            p["w"] -= 0.1 * p["w"].grad
            p["w"].grad = None
    return p


def update_and_clear(w):
    w.data.sub_(w.grad.sign())
    w.grad = None


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(3)
def test_hooks_on_an_argument_come_and_go(wrap):
    policy, mask = fshard.path_policy({"": wrap}), torch.tensor([1.0, 0.0])
    theirs = {"w": torch.randn(4, 2, requires_grad=True)}
    first = theirs["w"].register_hook(lambda g: g * mask)  # `distribute` keeps it
    ours, step = (
        fshard.distribute(theirs, mesh(dp=3), policy),
        fshard.shard(descend, mesh(dp=3), policy, donate_argnums=0),
    )
    changes = [
        lambda p: None,
        lambda p: mask.copy_(torch.tensor([0.0, 2.0])),
        lambda p: first.remove(),
        lambda p: p["w"].register_hook(torch.neg),
        lambda p: p["w"].register_post_accumulate_grad_hook(update_and_clear),
    ]
    for change, x in zip(changes, torch.randn(len(changes), 5, 4), strict=True):
        change(ours), change(theirs)
        ours, theirs = step(ours, x), descend(theirs, x)
        torch.testing.assert_close(fshard.gather(ours), theirs)


@gathers_the_batch
@on_ranks(2)
def test_a_hook_on_a_closed_over_tensor_or_on_the_batch():
    def fn(p, x):
        return torch.autograd.grad((x * w).square().sum(), (w, x))

    w, x = torch.randn(3, requires_grad=True), torch.randn(4, 3, requires_grad=True)
    step = fshard.shard(fn, mesh(dp=2), lambda node: None)
    for hooked in (w, x):
        step({}, x)
        with hooked.register_hook(lambda g: g.cumsum(0)):
            torch.testing.assert_close(fshard.gather(step({}, x)), fn({}, x))
        torch.testing.assert_close(fshard.gather(step({}, x)), fn({}, x))
