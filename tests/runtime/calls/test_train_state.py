"""Parameters, optimizer state and counters, passed as one tree."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, grad_and_value

import fshard
from fshard import optim
from support import mesh, on_ranks

OPTIMIZER = optim.adamw(0.1)


def problem():
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))

    def train(state, x):
        grads = grad(lambda p: state["scale"] * functional_call(model, p, x).square().mean())(state["params"])
        updates, opt = OPTIMIZER.update(grads, state["opt"], state["params"])
        return state | {"params": optim.apply_updates(state["params"], updates), "opt": opt}

    return model, train, torch.randn(4, 4)


def state_of(params):
    return {"params": params, "opt": OPTIMIZER.init(params), "scale": torch.tensor(2.0)}


@on_ranks(2)
def test_the_numbers_beside_the_model_stay_readable():
    (model, train, x), policy = problem(), fshard.path_policy({"params.*": True})
    expected = state_of({name: p.detach() for name, p in model.named_parameters()})
    step = fshard.shard(train, mesh(dp=2), policy)
    for start in (expected, fshard.distribute(expected, mesh(dp=2), policy)):
        state = step(step(start, x), x)
        assert (int(state["opt"].step), state["scale"].item()) == (2, 2)
        assert isinstance(state["opt"].mu["0.weight"], fshard.FlatShard)
        torch.testing.assert_close(fshard.gather(state), train(train(expected, x), x))


@on_ranks(2)
def test_a_plans_policy_lays_out_the_model_alone_as_the_step_does():
    model, train, x = problem()
    policy = fshard.path_policy({"params.0": True, "params.1.weight": fshard.Place(tp=fshard.Shard(1))})
    grid = mesh(dp=1, tp=2)
    step = fshard.shard(train, grid, policy)
    plan = step.plan(state_of(dict(model.named_parameters())), x)
    params = fshard.distribute(model, grid, plan.policy)
    assert [str(p.form) for p in params.values()] == [
        str(p.form) for p in step(state_of(params), x)["params"].values()
    ]
    assert "6@tp" in str(params["1.weight"].form)
    assert fshard.shard(train, grid, plan.policy).plan(state_of(params), x).collectives == plan.collectives


def test_a_loss_in_place_of_the_gradients_is_named():
    params = {"w": torch.ones(2)}
    _, loss = grad_and_value(lambda p: p["w"].sum())(params)
    with pytest.raises(fshard.FshardError, match="returns the gradients first"):
        OPTIMIZER.update(loss, OPTIMIZER.init(params), params)
