"""Causal ring attention: each rank keeps its own queries while the keys and values go round a ring.

No rank ever holds the whole sequence, or a score matrix wider than its own piece. The backward pass
is not written here: it is the transpose of the forward one, and goes round the other way.
This shows `shard_map`: to split a model's sequence, `in_specs` is enough, as in long_context.py.

    python examples/ring_attention.py --ranks 2 --length 512
"""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import grad_and_value

import fshard
from fshard import Place, Shard

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
Params = dict[str, Tensor]

HEADS, WIDTH = 4, 32
SEQUENCE = Place(cp=Shard(2))  # of [batch, heads, positions, features]


def ring_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention for this rank's positions, with the softmax built up one block of keys at a time."""
    ranks, rank, length = fshard.psum(1, "cp"), fshard.axis_index("cp"), q.shape[2]
    ring = [(source, (source + 1) % ranks) for source in range(ranks)]
    positions = torch.arange(length, device=q.device)
    peak = torch.full_like(q[..., :1], -torch.inf)
    total, out = torch.zeros_like(peak), torch.zeros_like(q)
    for hop in range(ranks):
        if hop:
            k, v = fshard.ppermute((k, v), "cp", ring)
        owner = (rank - hop) % ranks
        future = owner * length + positions > rank * length + positions[:, None]
        scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(future, -torch.inf)
        new_peak = torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
        weights, decay = (scores - new_peak).exp(), (peak - new_peak).exp()
        peak, total, out = new_peak, total * decay + weights.sum(-1, keepdim=True), out * decay + weights @ v
    return out / total


def whole_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def make_step(attention: Attention) -> Callable[[Params, Tensor], tuple[Params, Tensor]]:
    """The gradients and the loss of one attention layer that learns to reproduce its input."""

    def loss(params: Params, x: Tensor) -> Tensor:
        q, k, v = (F.linear(x, params[name]).unflatten(-1, (HEADS, -1)).transpose(1, 2) for name in "qkv")
        y = F.linear(attention(q, k, v).transpose(1, 2).flatten(2), params["o"])
        return F.mse_loss(y, x)

    step: Callable[[Params, Tensor], tuple[Params, Tensor]] = grad_and_value(loss)
    return step


def compare(length: int) -> str:
    """Check ring attention against one device, alone and inside a sharded step, and report on it."""
    mesh = fshard.make_mesh(cp=-1)
    torch.manual_seed(0)
    params = {name: torch.randn(WIDTH, WIDTH).double() * WIDTH**-0.5 for name in "qkvo"}
    x = torch.randn(2, length, WIDTH).double()
    q, k, v = torch.randn(3, 2, HEADS, length, WIDTH // HEADS).double()
    attention = fshard.shard_map(ring_attention, mesh, in_specs=SEQUENCE, out_specs=SEQUENCE)

    alone = fshard.gather(attention(q, k, v))
    torch.testing.assert_close(alone, whole_attention(q, k, v), check_device=False)

    step = fshard.shard(make_step(attention), mesh, lambda node: None, in_specs={1: Place(cp=Shard(1))})
    sharded = fshard.gather(step(params, x))
    torch.testing.assert_close(sharded, make_step(whole_attention)(params, x), check_device=False)
    return f"{step.plan(params, x)}\nThe output, the loss and the gradients match one device."


def main() -> None:
    parser = argparse.ArgumentParser(description="Check causal ring attention against one device.")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--length", type=int, default=512, help="positions; a multiple of the ranks")
    options = parser.parse_args()
    print(fshard.launch(compare, options.ranks, options.length)[0])


if __name__ == "__main__":
    main()
