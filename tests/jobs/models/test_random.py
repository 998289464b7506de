"""Random values through `shard` depend on the seed, and not on the mesh."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.func import grad_and_value, vmap
from torch.overrides import TorchFunctionMode

import fshard
from fshard import Place, Shard
from fshard.ir.random import UNIFORM
from support import gathers_the_batch, mesh
from tests.jobs.models import small
from tests.jobs.models.checks import assert_plain_fsdp

MESHES = [{"dp": 1}, {"dp": 2}, {"dp": 3}, {"dp": 2, "tp": 2}]
N = 4000


def shard(fn, **axes):
    return fshard.shard(fn, mesh(**axes), lambda node: None, params_argnums=())


def on_every_mesh(ranks, fn):
    return [result for axes in MESHES for result in ranks(math.prod(axes.values())).run(fn, axes)]


def loss_curve(axes):
    loss_of, params = small.build(dropout=0.3)
    optimizer = fshard.optim.adamw(0.02)

    def train_step(params, state, tokens):
        grads, loss = grad_and_value(loss_of)(params, tokens)
        updates, state = optimizer.update(grads, state, params)
        return fshard.optim.apply_updates(params, updates), state, loss

    policy = small.BLOCKS
    if "tp" in axes:
        places = {"**.up.*": Place(tp=Shard(0)), "**.down.weight": Place(tp=Shard(1))}
        policy = fshard.or_policy(fshard.path_policy(places), policy)
    step = fshard.shard(train_step, mesh(**axes), policy, donate_argnums=(0, 1))
    state, losses = optimizer.init(params), []
    for _ in range(10):
        params, state, loss = step(params, state, small.tokens(7))
        losses.append(loss.item())
    if axes == {"dp": 3}:
        assert_plain_fsdp(step.plan(params, state, small.tokens(7)))
    return losses


def test_a_model_with_dropout_has_one_loss_curve_on_every_mesh(ranks):
    first, *others = on_every_mesh(ranks, loss_curve)
    loss_of, params = small.build()
    assert first[-1] < first[0] != pytest.approx(loss_of(params, small.tokens(7)).item())
    assert all(curve == pytest.approx(first, rel=1e-8) for curve in others)


def draw_everything(axes):
    def fn(params, x):
        return {
            "rand": torch.rand_like(x),
            "randn": x + torch.randn(x.shape),
            "transposed": F.dropout(x.T),
            "channels": F.dropout1d(x[..., None]),
            "bernoulli": torch.bernoulli(x / 2),
            "randint": x + torch.randint(9, x.shape),
            "multinomial": torch.multinomial(x, 2),
            "replaced": torch.multinomial(x, 9, replacement=True),
            "categorical": torch.distributions.Categorical(logits=x).sample(),
            "shuffled": x.cumsum(0)[torch.randperm(len(x))],
            "scalar": torch.rand(()),
            "different": vmap(F.dropout, randomness="different")(x),
            "same": vmap(F.dropout, randomness="same")(x),
            "noised": {name: p + torch.randn_like(p) for name, p in params.items()},
        }

    step = fshard.shard(fn, mesh(**axes), lambda node: None)
    torch.manual_seed(dist.get_rank())  # only rank 0's counts
    return fshard.gather(step({"a": torch.zeros(5, 3), "b": torch.zeros(7)}, torch.ones(7, 6)))


@gathers_the_batch
def test_every_sampler_gives_the_same_values_on_every_mesh(ranks):
    first, *others = on_every_mesh(ranks, draw_everything)
    assert len(first["same"].unique(dim=0)) == 1 < len(first["different"].unique(dim=0))
    for other in others:
        torch.testing.assert_close(other, first, atol=1e-6, rtol=1e-6)


def use_the_generator():
    x, step, plain = torch.ones(4, 9), shard(torch.rand_like, dp=2), shard(torch.sin, dp=2)
    twice = shard(lambda x: torch.rand_like(x) + torch.randn_like(x), dp=2)
    start = torch.get_rng_state()
    step.plan(x)
    plain(x)
    assert torch.equal(torch.get_rng_state(), start)
    first = fshard.gather(step(x))
    middle = torch.get_rng_state()
    second = fshard.gather(step(x))
    assert not torch.equal(first, second)
    torch.set_rng_state(middle)
    assert torch.equal(fshard.gather(step(x)), second)
    for fn in (step, twice):  # one draw, whether or not the call traces, and however many ops are random
        torch.manual_seed(0)
        fn(x)
        assert torch.equal(torch.get_rng_state(), middle)
    torch.manual_seed(0)
    assert torch.equal(fshard.gather(step(x)), first)


def test_a_call_draws_one_key_and_a_saved_state_repeats_it(ranks):
    ranks(2).run(use_the_generator)


def draw_rows():
    def fn(x):
        return torch.randn_like(x), torch.randn_like(x), vmap(torch.randn_like, randomness="different")(x)

    step = shard(fn, dp=2)
    return torch.cat([draw for _ in range(2) for draw in fshard.gather(step(torch.ones(2, N)))])


def test_calls_ops_shards_and_examples_are_independent(ranks):
    rows, _ = ranks(2).run(draw_rows)
    error = 4 / math.sqrt(N)
    assert rows.mean(1).abs().max() < error and (rows.std(1) - 1).abs().max() < error
    assert (torch.corrcoef(rows) - torch.eye(12)).abs().max() < error


class CountDraws(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is UNIFORM:
            self.count += args[0].numel()
        return func(*args, **kwargs or {})


def count_draws():
    def fn(params, x):
        return {"w": params["w"] + torch.rand_like(params["w"])}, F.dropout(x) + torch.rand(x.shape)

    step, args = fshard.shard(fn, mesh(dp=2), lambda node: None), ({"w": torch.ones(8, 8)}, torch.ones(6, 10))
    step(*args)
    with CountDraws() as draws:
        step(*args)
    return draws.count


def test_a_rank_generates_only_its_own_piece(ranks):
    assert ranks(2).run(count_draws) == [(64 + 60 + 60) // 2] * 2


def draw_inside_shard_map():
    def body(x, w):
        summed = fshard.psum(x * F.dropout(w).mean(), "tp")
        return F.dropout(x), F.dropout(summed), torch.rand(1, N)

    rows, every = Place(dp=Shard(0)), Place(dp=Shard(0), tp=Shard(1))
    inner = fshard.shard_map(body, mesh(dp=2, tp=2), (rows, Place(tp=Shard(0))), (rows, rows, every))
    drawn = fshard.gather(shard(inner, dp=2, tp=2)(torch.ones(2, N), torch.ones(100)))
    return torch.cat([values.view(-1, N) for values in drawn])


def test_draws_in_shard_map_differ_between_shards_and_agree_between_replicas(ranks):
    rows = ranks(4).run(draw_inside_shard_map)[0]
    assert (torch.corrcoef(rows) - torch.eye(8)).abs().max() < 4 / math.sqrt(N)
