"""The lines of random programs. Each takes a value, and returns a function and its further operands."""

import math
import random
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

import fshard


class Unsuitable(Exception):
    """The line can't take this value."""


@dataclass
class Draw:
    rng: random.Random
    new: Any  # the program's author, who supplies operands

    def dim(self, x):
        need(x.ndim)
        return self.rng.randrange(-x.ndim, x.ndim)

    def pick(self, *choices):
        return self.rng.choice(choices)


def need(condition):
    if not condition:
        raise Unsuitable


def unary(d, x):
    name = d.pick("tanh", "neg", "sigmoid", "square", "clone", "cos", "contiguous")
    return (lambda x: getattr(x, name)(),)


def scalar(d, x):
    name = d.pick("add", "mul", "div", "sub")
    return (lambda x: getattr(x, name)(1.5),)


def binary(d, x):
    name = d.pick("add", "add", "mul", "mul", "sub")
    return lambda x, y: getattr(x, name)(y), d.new.like(x)


def masked(d, x):
    fill = d.pick(0.0, 2.0, None)
    return (
        lambda x, y: torch.where(y > 0.123, x, y) if fill is None else x.masked_fill(y > 0.123, fill),
        d.new.like(x),
    )


def cast(d, x):
    """Rounding to a grid first keeps narrow sums exact."""
    dtype = d.pick(torch.float32, torch.bfloat16, torch.int32, torch.bool)
    return (
        lambda x: (
            x + (x.detach() * 1.37 + 0.011).floor().to(dtype).sum(-1, keepdim=True, dtype=torch.float64) / 8
        ),
    )


def linear(d, x):
    need(x.ndim)
    width = d.new.size()
    bias = [d.new.parameter(width)] if d.pick(True, False) else []
    return F.linear, d.new.parameter(width, x.shape[-1]), *bias


def gram(d, x):
    need(x.ndim >= 2)
    inner = d.pick(True, False)
    return (lambda x: x.mT @ x.tanh() if inner else x @ x.mT,)


def reshape(d, x):
    rest, shape = x.numel(), []
    need(rest)
    for _ in range(d.rng.randint(0, 3)):
        shape.append(d.pick(*(n for n in range(1, min(rest, 12) + 1) if rest % n == 0)))
        rest //= shape[-1]
    shape.insert(d.rng.randint(0, len(shape)), rest)
    return (lambda x: x.reshape(shape),)


def flatten(d, x):
    need(x.ndim >= 2)
    start = d.rng.randrange(x.ndim - 1)
    return (lambda x: x.flatten(start, start + 1),)


def permute(d, x):
    order = d.rng.sample(range(x.ndim), x.ndim)
    return (lambda x: x.permute(order),)


def expand(d, x):
    dim, size = d.rng.randint(0, x.ndim), d.new.size()
    return (lambda x: x.unsqueeze(dim).expand(*x.shape[:dim], size, *x.shape[dim:]),)


def reduce(d, x):
    name, keep = d.pick("sum", "sum", "mean", "var", "logsumexp"), d.pick(True, False)
    dims = d.pick([d.dim(x)], [d.dim(x)], list(range(x.ndim)))
    need(name == "sum" or (x.numel() and math.prod(x.shape[dim] for dim in dims) > 1))
    return (lambda x: getattr(x, name)(dims, keepdim=keep),)


def extreme(d, x):
    """Noise breaks ties, which rounding would otherwise decide."""
    name, dim = d.pick("amax", "amin", "max", "sort", "cummax"), d.dim(x)

    def op(x, noise):
        result = getattr(x + noise, name)(dim)
        return result if isinstance(result, torch.Tensor) else result.values + result.indices

    return op, d.new.data(*x.shape)


def along(d, x):
    name, dim = d.pick("softmax", "log_softmax", "cumsum", "flip"), d.dim(x)
    return (lambda x: getattr(x, name)(dim),)


def layer_norm(d, x):
    need(x.ndim and x.numel())
    return lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b, 0.1), *(
        d.new.parameter(x.shape[-1]) for _ in "wb"
    )


def batch_norm(d, x):
    """Flattening resets the strides: on some permuted ones, torch's CPU kernel gives a wrong gradient."""
    need(x.ndim >= 2 and x.numel())

    def op(x, w):
        y = F.batch_norm(x.flatten().view(x.shape), None, None, w, training=True, eps=0.1)
        return y.flatten().view(x.shape)

    return op, d.new.parameter(x.shape[1])


def sliced(d, x):
    dim = d.dim(x) % x.ndim
    size = x.shape[dim]
    index = d.pick(slice(d.rng.randint(0, size // 2), d.pick(None, -1), d.pick(1, 2)), d.rng.randrange(size))
    return (lambda x: x[(*[slice(None)] * dim, index)],)


def assign(d, x):
    dim = d.dim(x)

    def op(x):
        y = x.clone()
        y.narrow(dim, 0, 1).mul_(2)
        return y

    return (op,)


def indexed(d, x):
    dim, name = d.dim(x), d.pick("index_select", "subscript", "gather", "scatter_add")
    need(x.numel())
    shape = [d.new.size()] if name in ("index_select", "subscript") else x.shape

    def op(x, index):
        if name == "subscript":
            return x[(*[slice(None)] * (dim % x.ndim), index)]
        return getattr(x, name)(dim, index, *([x.cos()] if name == "scatter_add" else []))

    return op, d.new.data(*shape, below=x.shape[dim])


def embedding(d, x):
    need(x.ndim == 2 and len(x))
    return lambda x, tokens: F.embedding(tokens, x), d.new.data(d.new.rows, d.new.size(), below=len(x))


def cross_entropy(d, x):
    need(x.ndim == 2 and x.numel())
    reduction = d.pick("mean", "sum", "none")
    return lambda x, y: F.cross_entropy(x, y, reduction=reduction, ignore_index=1), d.new.data(
        len(x), below=x.shape[1]
    )


def join(d, x):
    name, dim = d.pick("cat", "stack"), d.dim(x)
    return lambda x, y: getattr(torch, name)([x, y.expand_as(x)], dim), d.new.like(x)


def split(d, x):
    dim, count = d.dim(x), d.pick(2, 3)
    return (lambda x: torch.cat([part * k for k, part in enumerate(x.chunk(count, dim)[::-1], 1)], dim),)


def pad(d, x):
    need(x.ndim)
    value = d.pick(0.0, 1.0)
    return (lambda x: F.pad(x, (1, 2), value=value),)


def positions(d, x):
    need(x.ndim)
    return (lambda x: x * torch.arange(x.shape[-1]) / 4 + torch.ones_like(x),)


def constrain(d, x):
    place = d.new.place(x.ndim)
    return (lambda x: fshard.constrain(x, place),)


def size_branch(d, x):
    dim, k = d.dim(x), d.pick(2, 3, 4, 6, 9)
    test = d.pick(lambda n: n > k, lambda n: n % k == 0, lambda n: n == k, lambda n: n in {k, k + 3})
    return (lambda x: x.sin() if test(x.shape[dim]) else x + 1,)


def size_scale(d, x):
    dim = d.dim(x)
    scale = d.pick(
        *(lambda n: n, lambda n: 1 / (n + 1), lambda n: (n + 1) ** -0.5, math.sqrt, lambda n: n // 3 - n % 2),
        *(lambda n: int(n * 0.7), lambda n: min(n, 5), lambda n: len(str(n)), lambda n: math.ceil(n / 4)),
    )
    return (lambda x: x * scale(x.size(dim)) / 3,)


def window(d, x):
    dim, k = d.dim(x) % x.ndim, d.pick(2, 3, 5)
    index = d.pick(lambda n: slice(k), lambda n: slice(-k, None), lambda n: slice(n // 2, None, k - 1))
    return (lambda x: x[(*[slice(None)] * dim, index(x.shape[dim]))],)


def blocks(d, x):
    need(x.ndim)
    k = d.pick(2, 3)
    return (lambda x: F.pad(x, (0, -x.shape[-1] % k)).unflatten(-1, (-1, k)),)


def causal(d, x):
    need(x.ndim >= 2 and x.numel())
    reach = d.pick(3, 100)

    def op(x):
        at = torch.arange(x.shape[-2])
        seen = (at[:, None] >= at) & (at[:, None] - reach < at)
        heads = x.reshape(-1, 1, *x.shape[-2:])
        return F.scaled_dot_product_attention(heads, heads.cos(), heads, seen).view(x.shape)

    return (op,)


def selected(d, x):
    need(x.ndim)
    return lambda x, keep: x[keep > 0], d.new.data(x.shape[0])


SIZE_OPS = (size_branch, size_scale, window, blocks, causal, selected) * 2
OPS = (
    *(unary, scalar, masked, cast, gram, flatten, permute, expand, extreme, layer_norm, batch_norm, sliced),
    *(assign, indexed, embedding, cross_entropy, join, split, pad, positions),
    *(binary, linear, reshape, reduce, along, constrain) * 2,
)
