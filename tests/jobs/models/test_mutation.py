"""Steps written as ordinary PyTorch loops are: autograd, then updates in place."""

import copy

import pytest
import torch

import fshard
from support import mesh
from tests.jobs.models import small
from tests.jobs.models.checks import assert_matches, assert_plain_fsdp


def by_autograd_grad(loss_of, params, momenta, tokens):
    loss = loss_of(params, tokens)
    grads = torch.autograd.grad(loss, list(params.values()))
    with torch.no_grad():
        for (name, p), g in zip(params.items(), grads, strict=True):
            p.sub_(momenta[name].mul_(0.9).add_(g), alpha=0.1)
    return loss.detach()


def by_backward_and_foreach(loss_of, params, momenta, tokens):
    loss = loss_of(params, tokens)
    loss.backward()
    leaves, buffers = list(params.values()), list(momenta.values())
    torch.nn.utils.clip_grad_norm_(leaves, 0.5, foreach=True)
    with torch.no_grad():
        torch._foreach_lerp_(buffers, [p.grad for p in leaves], 0.1)
        torch._foreach_add_(leaves, buffers, alpha=-0.5)
    for p in leaves:
        p.grad = None
    return loss.detach()


def by_torch_optim(loss_of, params, momenta, tokens):
    optimizer = torch.optim.SGD(params.values(), lr=0.1, momentum=0.9, weight_decay=0.01)
    optimizer.state.update({p: {"momentum_buffer": momenta[name]} for name, p in params.items()})
    loss = loss_of(params, tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def train_in_place(update, distributed):
    loss_of, params = small.build()
    params = {name: p.requires_grad_() for name, p in params.items()}
    expected = copy.deepcopy(params), {name: torch.zeros_like(p) for name, p in params.items()}
    if distributed:
        params = fshard.distribute(params, mesh(dp=2), policy := fshard.path_policy({"blocks.*": True}))
    state = params, {name: torch.zeros_like(p) for name, p in params.items()}
    step = fshard.shard(
        lambda *args: update(loss_of, *args), mesh(dp=2), policy if distributed else small.BLOCKS
    )
    for _ in range(3):
        assert_matches(step(*state, small.tokens(5)), update(loss_of, *expected, small.tokens(5)), 1e-9)
        assert_matches(state, expected, 1e-9)
    if distributed:
        assert_plain_fsdp(step.plan(*state, small.tokens(5)), largest_sum=256)


@pytest.mark.parametrize("update", [by_autograd_grad, by_backward_and_foreach, by_torch_optim])
def test_sharded_state_is_updated_in_place(ranks, update):
    ranks(2).run(train_in_place, update, True)


def test_plain_state_is_updated_in_place(ranks):
    ranks(2).run(train_in_place, by_autograd_grad, False)
