"""Sharded calls follow the Python state that their step reads, advances or seeds."""

import itertools
import random
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad_and_value
from torch.utils.checkpoint import checkpoint

import fshard
from fshard import FshardWarning, RankMismatchError
from support import mesh, on_ranks

SCALE = 1.0


def sharded(fn, policy=lambda node: None, **options):
    return fshard.shard(fn, mesh(dp=torch.distributed.get_world_size()), policy, **options)


def same(ours, theirs):
    torch.testing.assert_close(fshard.gather(ours), theirs, rtol=1e-4, atol=1e-5)


class Block(nn.Linear):
    temperature = 1.0

    def forward(self, x):
        y = self.activation(super().forward(x)) / self.temperature
        return x + self.drop(y) if self.options["residual"][0] else y


def changing_state(seed):
    torch.manual_seed(seed)
    rng, settings = random.Random(seed), SimpleNamespace(loss=SimpleNamespace(power=2), steps=0)
    model = nn.Sequential(*(Block(4, 4) for _ in range(2)))
    for block in model:
        block.activation, block.drop, block.options = torch.tanh, nn.Dropout(0.0), {"residual": [True]}
    params, x, reduce = (
        {name: p.detach() for name, p in model.named_parameters()},
        torch.randn(5, 4),
        torch.mean,
    )

    def rebind():
        nonlocal reduce
        reduce = rng.choice([torch.mean, torch.sum, lambda y: y.max()])

    changes = [
        rebind,
        lambda: globals().update(SCALE=rng.choice([1.0, 2.0])),
        lambda: setattr(rng.choice([Block, *model]), "temperature", rng.choice([0.5, 1.0, 2.0])),
        lambda: setattr(rng.choice(model), "activation", rng.choice([torch.tanh, F.gelu])),
        lambda: setattr(rng.choice(model).drop, "p", rng.choice([0.0, 1.0])),
        lambda: rng.choice(model).train(rng.random() < 0.5),
        lambda: rng.choice(model).options["residual"].insert(0, rng.random() < 0.5),
        lambda: rng.choice(model).register_forward_hook(lambda module, args, y: y + 1),
        lambda: setattr(settings, "loss", SimpleNamespace(power=rng.choice([2, 4]))),
        lambda: setattr(settings, "steps", settings.steps + 1),
    ]
    fn = grad_and_value(lambda p, x: reduce(functional_call(model, p, x) ** settings.loss.power) * SCALE)
    step = sharded(fn, fshard.ModuleWrapPolicy({Block}))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The step keeps retracing")
        for _ in range(12):
            same(step(params, x), fn(params, x))
            for change in rng.sample(changes, rng.randint(0, 2)):
                change()


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_random_changes_between_calls_give_one_devices_result(ranks, size):
    ranks(size).run(changing_state, size)


@on_ranks(2)
def test_a_value_that_keeps_changing_is_named():
    gate = nn.Sequential(nn.LeakyReLU())
    step = sharded(lambda p, x: gate(x))
    with pytest.warns(FshardWarning, match=r"gate\.0\.negative_slope, this time from 7 to 8.*0-d tensor"):
        for gate[0].negative_slope in range(9):
            same(step({}, -torch.ones(2)), gate(-torch.ones(2)))


@on_ranks(3)
def test_advanced_state_is_named_and_a_plan_takes_no_turn():
    numbers, owner = itertools.count(1), SimpleNamespace(t=0)

    def fn(p):
        owner.t += 1
        return p["w"].sum() * owner.t

    p, step = {"w": torch.ones(2)}, sharded(fn)
    step.plan(p)
    with pytest.warns(FshardWarning, match=r"advances owner\.t, this time from 2 to 3"):
        assert [step(p).item() for _ in range(3)] == [2, 4, 6]
    owner.t = 0
    assert (step(p).item(), owner.t) == (2, 1)
    step = sharded(lambda p: p["w"].sum() * next(numbers))
    assert [step(p).item() for _ in range(2)] == [2, 4]


@on_ranks(2)
def test_a_python_result_that_differs_on_the_first_call():
    owner = SimpleNamespace(started=False)

    def fn(p):
        before, owner.started = owner.started, True
        return p["w"].sum(), before

    step = sharded(fn)
    assert [step({"w": torch.ones(2)})[1] for _ in range(3)] == [False, True, True]


@on_ranks(2)
def test_a_setting_at_any_depth_of_an_argument():
    settings = inner = SimpleNamespace(rate=1.0)
    for _ in range(12):
        settings = type("Level", (), {})()
        settings.inner, inner = inner, settings

    def innermost(level):
        return innermost(level.inner) if hasattr(level, "inner") else level

    step = sharded(lambda p, settings: p["w"].sum() * innermost(settings).rate)
    for innermost(settings).rate in (1.0, 2.0, 1.0):
        assert step({"w": torch.ones(2)}, settings) == 2 * innermost(settings).rate


@on_ranks(2)
def test_a_change_on_one_rank_is_harmless_or_refused():
    owner, rank, x = SimpleNamespace(scale=2, limit=5), torch.distributed.get_rank(), torch.ones(2)
    for policy in (lambda node: None, fshard.auto()):
        step = sharded(lambda p, x: x.sum() * min(owner.scale, owner.limit), policy)
        owner.scale, owner.limit = 2, 5
        assert step({}, x) == 4
        owner.limit = 5 + rank
        assert step({}, x) == 4
        owner.scale = 2 + rank
        with pytest.raises(RankMismatchError):
            step({}, x)
        owner.scale = 3
        assert step({}, x) == 6


def noise(x):
    return x + torch.randn_like(x), F.dropout(x, 0.5)


@on_ranks(3)
def test_a_seed_counts_inside_the_step_as_it_does_before_it():
    def seeded(p, x, seed):
        early = torch.rand_like(x)
        torch.manual_seed(seed)
        return early, noise(x)

    inside, before, x = sharded(seeded), sharded(lambda p, x: noise(x)), torch.ones(7, 5)
    earlier = []
    for seed in (3, 4, 3):
        torch.manual_seed(seed)
        expected = fshard.gather(before({}, x)), torch.rand(3)
        torch.rand(len(earlier))
        early, late = fshard.gather(inside({}, x, seed))
        torch.testing.assert_close((late, torch.rand(3)), expected, rtol=0, atol=0)
        assert not any(torch.equal(early, other) for other in earlier)
        earlier.append(early)


@on_ranks(2)
def test_a_generator_state_that_the_step_restores():
    saved, x = [None], torch.zeros(6)
    inside = sharded(lambda p, x: (torch.set_rng_state(saved[0]), torch.rand_like(x))[1])
    before = sharded(lambda p, x: torch.rand_like(x))
    torch.manual_seed(0)
    for _ in range(2):
        saved[0] = torch.get_rng_state()
        expected = fshard.gather(before({}, x))
        assert torch.equal(fshard.gather(inside({}, x)), expected)


@on_ranks(2)
def test_a_seed_that_the_step_takes_back():
    def fn(p, x):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            fixed = torch.rand_like(x)
        x = x.detach().requires_grad_()
        y = checkpoint(F.dropout, x, use_reentrant=False)
        return fixed, y.detach(), torch.autograd.grad(y.sum(), x)[0]

    step = sharded(fn)
    first, second = (fshard.gather(step({}, torch.ones(8, 8))) for _ in range(2))
    assert torch.equal(first[0], second[0]) and not torch.equal(first[1], second[1])
    assert torch.equal(second[1], second[2])


@on_ranks(2)
def test_a_seed_in_each_of_many_layers():
    class Noisy(nn.Linear):
        def forward(self, x):
            torch.manual_seed(self.seed)
            return super().forward(x) * 0 + x + torch.rand_like(x)

    model = nn.Sequential(*(Noisy(3, 3) for _ in range(14)))
    for index, layer in enumerate(model):
        layer.seed = index // 9
    step = sharded(lambda p, x: functional_call(model, p, x), fshard.ModuleWrapPolicy({Noisy}))
    draw, x, draws = sharded(lambda p, x: torch.rand_like(x)), torch.zeros(4, 3), []
    for seed in (0, 1):
        torch.manual_seed(seed)
        draws.append(fshard.gather(draw({}, x)))
    same(step(dict(model.named_parameters()), x), 9 * draws[0] + 5 * draws[1])
