"""A fused kernel's dropout mask depends on its piece, so the backward op must have the forward op's."""

import torch

import fshard
from fshard.ir.builder import draws
from fshard.passes.propagate import sweeps as forward


def loss(params, x):
    q = params["q"]
    out = torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, None, True, 0.5)[0]
    return (out * x).sum(), out.cumsum(0)  # one reader wants it split, and one whole


def test_both_passes_have_the_same_pieces(monkeypatch):
    found, refine = [], forward._refine
    monkeypatch.setattr(forward, "_refine", lambda *args: found.append(refine(*args)) or found[-1])
    step = fshard.shard(torch.func.grad(loss, has_aux=True), fshard.abstract_mesh(dp=2), lambda node: None)
    step.plan({"q": torch.empty(8, 4, 16, 8)}, torch.empty(8, 4, 16, 8))
    first, second = (choice for op, choice in found[0].choices.items() if draws(op))
    assert first.outputs[0] == second.outputs[0]
