"""All of `torch.func` through sharded parameters, attention included."""

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

import fshard
from support import mesh
from tests.jobs.models import small
from tests.jobs.models.checks import assert_matches, other_traffic

BIAS = "blocks.0.norm.bias"


def direction(params):
    return {name: p.cos() for name, p in params.items()}


def each(loss_of):
    return lambda params, tokens: vmap(lambda row: loss_of(params, row[None]))(tokens)


def along_bias(fn, params, tokens):
    return lambda bias: fn(params | {BIAS: bias}, tokens)


def penalty(loss_of):
    return lambda params, tokens: fshard.optim.global_norm(grad(loss_of)(params, tokens))


TRANSFORMS = {
    "vjp": lambda f, p, x: vjp(lambda p: each(f)(p, x), p)[1](x[:, 0].double())[0],
    "jvp": lambda f, p, x: jvp(lambda p: f(p, x), (p,), (direction(p),)),
    "jacrev": lambda f, p, x: jacrev(each(f))(p, x),
    "jacfwd": lambda f, p, x: jacfwd(along_bias(each(f), p, x))(p[BIAS]),
    "hessian": lambda f, p, x: hessian(along_bias(f, p, x))(p[BIAS]),
    "forward over reverse": lambda f, p, x: jvp(lambda p: grad(f)(p, x), (p,), (direction(p),))[1],
    "reverse over reverse": lambda f, p, x: grad(penalty(f))(p, x),
    "ensemble": lambda f, p, x: vmap(f, (0, None))({k: torch.stack([v, v / 2]) for k, v in p.items()}, x),
}


def match(name):
    loss_of, params = small.build()
    batch = small.tokens(5)
    step = fshard.shard(lambda p, x: TRANSFORMS[name](loss_of, p, x), mesh(dp=2), small.BLOCKS)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = TRANSFORMS[name](loss_of, params, batch)
    assert_matches(step(params, batch), expected, 1e-9)
    if name not in ("jacrev", "ensemble"):
        plan = step.plan(params, batch)
        assert {c.kind for c in other_traffic(plan)} <= {"all_reduce"}, str(plan)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_match_one_device(ranks, name):
    ranks(2).run(match, name)


def per_sample_gradients():
    loss_of, params = small.build()
    fn, batch = vmap(grad(lambda p, row: loss_of(p, row[None])), (None, 0)), small.tokens(5)
    step = fshard.shard(fn, mesh(dp=2), small.BLOCKS)
    grads = step(params, batch)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_matches(grads, fn(params, batch), 1e-9)
    assert {g.placements for g in grads.values()} == {(fshard.Shard(0),)}
    plan = step.plan(params, batch)
    assert all(c.kind == "all_gather" and c.unit is not None for c in plan.collectives), str(plan)


def test_per_sample_gradients_stay_on_their_rank(ranks):
    ranks(2).run(per_sample_gradients)
