"""A step gives the same results with its elementwise calls fused, and runs the kernels that it should."""

import hashlib
import os
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call, grad, grad_and_value

import fshard
from support.kernels import at_any_size, counting
from support.llama import Block, Config, Llama
from support.pool import mesh

WIDTH = 32


def halves_swapped(x):
    return torch.cat([-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]], -1)


def written_in_part(x, y):
    x = x * 1.5
    x[..., :8] += y[..., 8:16]
    return x


def by_heads(x, y):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    return (heads * heads.sigmoid() + 1).transpose(1, 2).flatten(2) - y


OPS = [
    lambda x, y, p: x + y,
    lambda x, y, p: x * y.tanh(),
    lambda x, y, p: F.silu(x) * p["gain"],
    lambda x, y, p: F.gelu(x, approximate="tanh") - y,
    lambda x, y, p: x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt(),
    lambda x, y, p: (x + y).softmax(-1),
    lambda x, y, p: x - y.sum(-1, keepdim=True) / WIDTH,
    lambda x, y, p: x + y.mean(1, keepdim=True),
    lambda x, y, p: x * y.mean(0).sigmoid(),
    lambda x, y, p: torch.where(x > 5 + y.abs(), y, x / 2),
    lambda x, y, p: halves_swapped(x) * 0.5 + y,
    lambda x, y, p: x @ p["weight"],
    lambda x, y, p: F.linear(x, p["weight"], p["gain"]) + y,
    lambda x, y, p: (x.mT * 2 + y.mT).mT,
    lambda x, y, p: x.flip(1) + y[:, :1],
    lambda x, y, p: (x.double() * 0.5).float() + y.detach(),
    lambda x, y, p: F.layer_norm(x, [WIDTH], p["gain"]) * y.sigmoid(),
    lambda x, y, p: written_in_part(x, y),
    lambda x, y, p: by_heads(x, y),
]


class Chain(torch.nn.Module):
    """Random ops, each on two of the latest values."""

    def __init__(self, rng):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        self.gain = torch.nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.ops = [
            (rng.choice(OPS), rng.choice([0, 0, 1]), rng.randrange(4)) for _ in range(rng.randint(3, 7))
        ]

    def forward(self, x):
        values = [x] * 4
        for op, first, second in self.ops:
            values.insert(0, op(values[first], values[second], {"weight": self.weight, "gain": self.gain}))
        return values[0] + values[1].tanh()


def check_program(seed, size, compile=False):
    """Returns how many fused kernels it has."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = torch.nn.Sequential(Chain(rng), Chain(rng))

    def loss(params, x):
        y = functional_call(model, params, x)
        return (y.tanh() * x).mean(), (y, y.square() + 1)

    def fn(params, x):
        grads, results = grad_and_value(loss, has_aux=True)(params, x)
        return {name: p - grads[name].tanh() / 10 for name, p in params.items()}, grads, results

    axis, wrap = rng.choice(["dp", "dp", "tp"]), fshard.Wrap(remat=rng.random() < 0.3)
    places = {"*.weight": fshard.Place(tp=fshard.Shard(rng.randrange(2)))} if axis == "tp" else {}
    policy = fshard.or_policy(fshard.path_policy(places), fshard.path_policy({"0": wrap, "1": wrap}))
    step = fshard.shard(fn, mesh(**{axis: size}), policy, donate_argnums=(0,) * (seed % 2), compile=compile)
    whole = {name: p.detach().clone() for name, p in model.named_parameters()}
    params, x = (
        fshard.distribute(model, mesh(**{axis: size}), policy),
        torch.randn(rng.choice([2, 5]), 3, WIDTH),
    )
    given = x.clone()
    for _ in range(2):
        with at_any_size():
            params, *got = step(params, x)
        whole, *expected = fn(whole, x)
        torch.testing.assert_close(fshard.gather((params, got)), (whole, expected), rtol=1e-3, atol=1e-4)
    assert torch.equal(x, given)
    with counting() as calls:
        step(params, x)
    return calls["fused"]


def check_grouping(seeds, size):
    """Each group runs op by op, so that many programs cost no compilation."""
    with mock.patch.dict(os.environ, FSHARD_KERNELS="0"):
        for seed in seeds:
            check_program(seed, size)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_random_programs_in_groups(ranks, size):
    ranks(size).run(check_grouping, range(100 * size, 100 * size + 6), size)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "size", "compile"), [(0, 1, False), (1, 1, False), (3, 3, False), (5, 1, True)]
)
def test_random_programs_in_kernels(ranks, seed, size, compile):
    assert ranks(size).run(check_program, seed, size, compile, timeout=300)[0] > 2


def llama_calls():
    torch.manual_seed(0)
    model = Llama(Config(width=128, layers=1, vocab=64, kv_heads=2, rotary=True))
    fn = grad_and_value(lambda p, batch: functional_call(model, p, batch))
    step = fshard.shard(fn, mesh(dp=1), fshard.ModuleWrapPolicy({Block}))
    args = {name: p.detach() for name, p in model.named_parameters()}, tuple(torch.randint(64, (2, 4, 256)))
    step(*args)
    with counting() as calls:
        got = step(*args)
    torch.testing.assert_close(fshard.gather(got), fn(*args))
    return calls


def test_norms_rotary_and_the_gated_mlp_leave_no_elementwise_op(ranks):
    (calls,) = ranks(1).run(llama_calls)
    assert 0 < calls["fused"] <= 16, calls
    assert not calls.keys() & {"silu", "silu_backward", "rsqrt", "pow", "cat", "slice_backward"}, calls


def draws(params, x):
    """Exact arithmetic on small integers, so that every bit is the same on any machine."""
    masks = F.dropout(x * params["scale"], 0.5), F.dropout1d(x, 0.75), torch.bernoulli(x / 8)
    return *masks, torch.rand_like(x), torch.randint_like(x, 1000), torch.rand(x.shape, dtype=torch.float64)


def digest_of_draws(size, compile):
    def fn(params, x):
        return draws(params, x), grad(lambda p: draws(p, x)[0].sum())(params)

    step = fshard.shard(fn, mesh(dp=size), lambda node: None, compile=compile)
    args = {"scale": torch.arange(515.0)}, (torch.arange(6 * 70 * 515) % 7).float().view(6, 70, 515)
    torch.manual_seed(7)
    values, grads = fshard.gather(step(*args))
    with counting() as calls:
        step(*args)
    data = b"".join(x.contiguous().numpy().tobytes() for x in (*values, grads["scale"]))
    return hashlib.sha256(data).hexdigest()[:16], calls


@pytest.mark.parametrize(
    ("size", "compile"), [(1, False), (3, False), pytest.param(2, True, marks=pytest.mark.slow)]
)
def test_draws_are_fused_and_keep_the_values_of_the_first_release(ranks, size, compile):
    for digest, calls in ranks(size).run(digest_of_draws, size, compile, timeout=300):
        assert digest == "afb41d2b6b81844c"
        assert calls["fused"] and not any("xor" in name for name in calls), calls


def check_norms():
    def loss(p, x):
        return (F.group_norm(x, 2, p["gain"], p["gain"].cos()) * x.sin()).square().sum()

    def penalty(p, x):
        return grad(loss, argnums=1)(p, x).square().sum()

    torch.manual_seed(0)
    args = {"gain": torch.randn(4, dtype=torch.float64)}, torch.randn(6, 4, 5, dtype=torch.float64)
    for fn in (grad(loss, argnums=(0, 1)), grad(penalty)):
        step = fshard.shard(fn, mesh(dp=3), lambda node: None)
        torch.testing.assert_close(fshard.gather(step(*args)), fn(*args))
    step = fshard.shard(grad(loss), mesh(dp=3), lambda node: None)
    step(*args)
    with counting() as calls:
        step(*args)
    assert calls["native_group_norm_backward"] == 1, calls


def test_a_norm_gets_its_fused_backward_kernel_and_still_has_second_derivatives(ranks):
    ranks(3).run(check_norms)


def check_table_read_whole_and_sliced():
    def fn(p, x, table):
        half = table[..., :64]
        early = x * half + 1
        return ((torch.cat([early @ p["weight"], x], -1) * table)[..., :64] * half + x) * early

    args = {"weight": torch.randn(64, 64) / 8}, torch.randn(2, 256, 64), torch.randn(1, 256, 128)
    result = fshard.shard(fn, mesh(dp=1), lambda node: None)(*args)
    torch.testing.assert_close(fshard.gather(result), fn(*args), rtol=1e-4, atol=1e-4)


def test_a_chain_is_not_made_again_before_a_slice_that_it_reads(ranks):
    ranks(1).run(check_table_read_whole_and_sliced)
