"""Skipped updates, and loss scaling beside `torch.amp.GradScaler`."""

import pytest
import torch
from torch.func import grad
from torch.testing import assert_close

import fshard
from fshard import ArgumentError, optim
from fshard.trees import tree_leaves
from support import mesh, on_ranks


def bits(tree):
    return [x.reshape(-1).view(torch.uint8).tolist() for x in tree_leaves(fshard.gather(tree))]


@on_ranks(3)
def test_one_bad_element_on_one_rank_changes_no_bit_on_any():
    halves = optim.partitioned(
        lambda path, p: path == "w", optim.adamw(0.1), optim.from_torch(torch.optim.NAdam)
    )
    plain = optim.chain(optim.clip_by_global_norm(1.0), halves)
    guarded = optim.apply_if_finite(plain)

    def train_step(params, state, x, poison, transform=guarded):
        grads = grad(lambda p: (x @ p["w"].T + p["b"]).square().mean() + (p["b"] * poison).sum())(params)
        updates, state = transform.update(grads, state, params)
        return optim.apply_updates(params, updates), state

    whole, x = {"w": torch.randn(7, 4), "b": torch.tensor([-0.0, 0.0, 1, 2, 3, 4, 5])}, torch.randn(6, 4)
    params = fshard.distribute(whole, mesh(dp=3), lambda node: None)
    step = fshard.shard(
        train_step, mesh(dp=3), lambda node: None, donate_argnums=(0, 1), in_specs={3: fshard.Place()}
    )
    carried, expected = (params, guarded.init(params)), (whole, plain.init(whole))
    for value in (torch.nan, 0.0, torch.inf, -torch.inf, 0.0):
        before, poison = bits(carried), torch.tensor([0.0] * 6 + [value])
        carried = step(*carried, x, poison)
        assert (bits(carried) == before) == (value != 0)
        if value == 0:
            expected = train_step(*expected, x, poison, plain)
    assert_close(tree_leaves(fshard.gather(carried)), tree_leaves(expected))


def test_large_finite_gradients_and_other_leaves_pass():
    guarded = optim.apply_if_finite(optim.scale(1.0))
    grads = [torch.full((4,), 3e38), torch.full((9,), 6e4).half(), torch.tensor([1j]), torch.arange(2), None]
    assert_close(guarded.update(grads, ())[0], grads)
    skipped = guarded.update([*grads, torch.tensor([complex(0, torch.nan)])], ())[0]
    assert not any(skipped[i].any() for i in (0, 1, 2, 5))


def test_state_that_is_no_tensor_cannot_be_kept_back():
    counting = optim.Transform(lambda params: {"n": 0}, lambda u, s, p=None: (u, {"n": s["n"] + 1}))
    with pytest.raises(ArgumentError, match=r"changes state\.n"):
        optim.apply_if_finite(counting).update([torch.ones(1)], {"n": 0})


@pytest.mark.parametrize(
    "options", [{}, {"init_scale": 2e38, "growth_factor": 1.7, "backoff_factor": 0.3, "growth_interval": 2}]
)
def test_the_scale_is_gradscalers_to_the_bit(options):
    scaler, transform = torch.amp.GradScaler("cpu", **options), optim.loss_scale(optim.sgd(0.5), **options)
    p, params = torch.zeros(1, requires_grad=True), [torch.zeros(1)]
    optimizer, state = torch.optim.SGD([p], 0.5), transform.init(params)
    for slope in (0.1, 0.2, 0.3, torch.inf, 0.1, torch.nan, *[0.1] * 12):
        optimizer.zero_grad()
        scaler.scale((p * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        updates, state = transform.update([state.scale * torch.tensor([slope])], state, params)
        params = optim.apply_updates(params, updates)
        assert (float(state.scale), int(state.streak)) == (scaler.get_scale(), scaler._get_growth_tracker())
        assert torch.equal(params[0], p)


@on_ranks(3)
def test_float16_training_follows_gradscaler():
    def loss(params, x):
        return ((x.half() @ params["up"].half()).tanh() @ params["down"].half()).float().square().mean()

    def train_step(params, state, x):
        updates, state = transform.update(grad(lambda p: loss(p, x) * state.scale)(params), state, params)
        return optim.apply_updates(params, updates), state

    options = {
        "init_scale": 2.0**24,
        "growth_factor": 2.0**16,
        "backoff_factor": 2.0**-16,
        "growth_interval": 3,
    }
    transform = optim.loss_scale(optim.chain(optim.clip_by_global_norm(1.0), optim.sgd(0.05, 0.9)), **options)
    expected = {"up": torch.randn(5, 7), "down": torch.randn(7, 5)}
    params = fshard.distribute(expected, mesh(dp=3), lambda node: None)
    step, state = fshard.shard(train_step, mesh(dp=3), lambda node: None), transform.init(params)
    scaler = torch.amp.GradScaler("cpu", **options)
    optimizer = torch.optim.SGD([p.requires_grad_() for p in expected.values()], 0.05, 0.9)
    for x in torch.randn(20, 6, 5):
        params, state = step(params, state, x)
        optimizer.zero_grad()
        scaler.scale(loss(expected, x)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(expected.values(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        assert float(state.scale) == scaler.get_scale()
    assert 10 < int(state.inner[1].step) < 19
    assert_close(fshard.gather(params), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    "options", [{"init_scale": 0}, {"growth_factor": 1}, {"backoff_factor": 1}, {"growth_interval": 0}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        optim.loss_scale(optim.sgd(), **options)
