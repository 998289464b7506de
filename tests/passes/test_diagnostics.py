"""The warnings about a schedule, which need no ranks."""

import torch
from torch import nn
from torch.func import functional_call, grad

import fshard
from fshard.passes.diagnostics import diagnose
from fshard.trees import flatten


def warnings_of(fn, *args):
    step = fshard.shard(fn, fshard.abstract_mesh(dp=2), lambda node: None)
    return list(diagnose(step._traces.scheduled(*flatten((args, {})))))


def test_only_a_large_closed_over_tensor_is_named():
    def warnings_for(rows):
        table = torch.zeros(rows, 4)
        return warnings_of(lambda p, x: table[x] * p, torch.ones(4), torch.zeros(2, dtype=torch.int64))

    assert not warnings_for(8)
    [warning] = warnings_for(1 << 18)
    assert "closes over large tensors" in warning and "f32[262144, 4]" in warning


def test_a_frozen_parameter_that_the_step_trains_is_named():
    model = nn.Linear(4, 4)

    def step(params, x):
        grads = grad(lambda p: functional_call(model, p, x).square().sum())(params)
        return {name: p - grads[name] for name, p in params.items()}

    assert not warnings_of(step, dict(model.named_parameters()), torch.ones(2, 4))
    model.bias.requires_grad_(False)
    [warning] = warnings_of(step, dict(model.named_parameters()), torch.ones(2, 4))
    assert "requires_grad is False: bias." in warning
