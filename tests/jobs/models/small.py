"""A small transformer whose sizes divide no mesh evenly."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import fshard

VOCAB, WIDTH, LENGTH = 11, 8, 5


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 13), nn.Linear(13, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.dropout(self.down(self.dropout(F.silu(self.up(x)))))


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.blocks = nn.Sequential(Block(dropout), Block(dropout))

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embed(tokens)))
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


BLOCKS = fshard.ModuleWrapPolicy({Block})


def build(dropout=0.0, dtype=torch.float64):
    """The loss as a function of parameters and tokens, and the parameters."""
    torch.manual_seed(0)
    model = Model(dropout).to(dtype)
    params = {name: p.detach().clone() for name, p in model.named_parameters()}
    return lambda params, tokens: functional_call(model, params, tokens), params


def tokens(rows, length=LENGTH):
    return torch.randint(VOCAB, (rows, length), generator=torch.Generator().manual_seed(rows))
