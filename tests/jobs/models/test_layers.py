"""The composite layers of `torch.nn`."""

import pytest
import torch
from torch import nn
from torch.func import functional_call

import fshard
from support import mesh
from tests.jobs.models.checks import assert_matches, assert_plain_fsdp


def padded(x):
    return (x, x.cos()), {"src_key_padding_mask": (x[..., 0] > 0.5) & (torch.arange(4) > 0)}


def transformer(batch_first):
    return nn.Transformer(6, 2, 1, 1, 10, dropout=0.0, batch_first=batch_first)


LAYERS = {
    "transformer": (lambda: transformer(batch_first=True), padded),
    "lstm": (lambda: nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True), None),
    "gru": (lambda: nn.GRU(6, 3), lambda x: ((x.transpose(0, 1),), {})),
    "group norm": (lambda: nn.Sequential(nn.Conv1d(4, 6, 3), nn.GroupNorm(2, 6), nn.Mish()), None),
    "instance norm": (
        lambda: nn.Sequential(nn.ConvTranspose1d(4, 3, 2), nn.InstanceNorm1d(3, affine=True)),
        None,
    ),
}


def match(name):
    make, arguments = LAYERS[name]
    model, x = make().double(), torch.randn(5, 4, 6, dtype=torch.float64)

    def fn(params, x):
        out = functional_call(model, params, *(arguments(x) if arguments else (x,)))
        loss = (out[0] if isinstance(out, tuple) else out).sin().mean()
        return dict(zip(params, torch.autograd.grad(loss, list(params.values())), strict=True))

    params, step = dict(model.named_parameters()), fshard.shard(fn, mesh(dp=2), lambda node: None)
    assert_matches(step(params, x), fn(params, x), 1e-9)
    assert_plain_fsdp(step.plan(params, x))


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_match_with_only_the_collectives_of_fsdp(ranks, name):
    ranks(2).run(match, name)
