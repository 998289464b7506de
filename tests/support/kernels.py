"""Graphs for fused kernels, with their inputs, and ways to see which kernels a step runs."""

import contextlib
import math
from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fshard.capture import graph_of
from fshard.ir.builder import describe
from fshard.ir.random import UNIFORM
from fshard.kernels import IOTA, Fused

aten = torch.ops.aten


def arithmetic(x, y):
    size = x.abs() + 0.5
    powers = [size**exponent for exponent in (2, 3, 0.5, -0.5, -1)]
    slopes = [aten.tanh_backward(x, y), aten.sigmoid_backward(x, y), aten.threshold_backward(x, y, 0.25)]
    sums = [torch.add(x, y, alpha=3), x - y, 2 - x, torch.addcmul(x, y, y, value=-0.5), -x, x / (y.abs() + 1)]
    return [*powers, *slopes, *sums, size.sqrt(), size.rsqrt(), size.reciprocal(), x.relu(), x.clamp_min(0.1)]


def selections(x, y):
    tests = [x < y, x <= 0.1, x > 0.3, x >= y, x == y, x != x]
    chosen = torch.where(tests[0] & ~tests[1] | tests[2], x, y)
    return [
        *tests,
        chosen,
        x.masked_fill(tests[3], -math.inf),
        aten.native_dropout_backward(x, tests[0], 1.5),
    ]


def activations(x, y):
    slopes = [aten.silu_backward(y, x), aten.gelu_backward(y, x, approximate="tanh")]
    return [x.exp(), x.tanh(), x.sigmoid(), F.silu(x), F.gelu(x, approximate="tanh"), *slopes]


def cuda_functions(x, y):
    size = x.abs() + 0.5
    circular = [x.sin(), x.cos(), (x / 8).tan()]
    return [size.log(), size.log1p(), *circular, x.erf(), x.ceil(), F.gelu(x), aten.gelu_backward(y, x)]


def rms_norm(x, y):
    wide = (x + y).to(torch.promote_types(x.dtype, torch.float32))
    scale = (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
    return [x + y, scale, (wide * scale).to(x.dtype) * y]


def softmaxes(x, y):
    p = x.softmax(-1)
    hidden = x.masked_fill((y > 0) | (x.sum(-1, keepdim=True) > 1), -math.inf)
    totals = [hidden.logsumexp(-1, keepdim=True), aten._softmax_backward_data(y, p, -1, p.dtype)]
    return [p, aten._safe_softmax(hidden, -1), *totals]


def rotary(x, y):
    half = x.shape[-1] // 2
    turned = torch.cat([-x[..., half:], x[..., :half]], -1) * y
    return [x * y + turned, aten.slice_backward(turned[..., :half] * 2, x.shape, -1, half, 2**63 - 1, 1)]


def draws(x, y, key):
    strides = [math.prod(x.shape[dim + 1 :]) * 3 for dim in range(x.ndim - 1)]
    positions = IOTA(x.shape, [*strides, 1], 2**40, x.device)
    uniform = UNIFORM(positions, key, 2**61 + 5, x.dtype)
    kept = UNIFORM(positions, key, 0, torch.float32) < 0.9
    return [uniform, kept, x * kept * 1.25 + y, (UNIFORM(positions, key, 7, torch.float64) * 1000).long() + 3]


GRAPHS = [arithmetic, selections, activations, cuda_functions, rms_norm, softmaxes, rotary, draws]


def operands(fn, shape, dtype, layout="dense", device="cpu"):
    generator = torch.Generator().manual_seed(0)

    def random(*size):
        return torch.randn(size, generator=generator).to(device, dtype)

    x, y = random(*shape), random(*shape)
    if layout == "heads":  # as attention's are, beside a table that the rows share
        x, y = random(shape[1], shape[0], *shape[2:]).transpose(0, 1), random(shape[-1])
    elif layout == "columns":
        x = random(*shape[::-1]).permute(*reversed(range(len(shape))))
    elif layout == "unaligned":
        x, y = random(*shape[:-1], shape[-1] + 3)[..., 1:-2], random(*shape[:-1], 1).expand(shape)
    y = y.expand(shape)
    return [x, y, torch.tensor(-(2**62) - 11, device=device)] if fn is draws else [x, y]


def check_kernel(fn, inputs):
    """One launch must give what the ops give one by one."""
    kernel = Fused(graph_of(fn, [describe(x) for x in inputs]))
    with counting() as calls:
        got = kernel(*inputs)
    assert calls["fused"] == 1 and set(calls) <= {"fused", "empty_strided", "detach"}, calls
    tolerance = 4 * torch.finfo(inputs[0].dtype).eps
    for k, (ours, expected) in enumerate(zip(got, fn(*inputs), strict=True)):
        exact = fn is draws and k != 2
        limits = {"rtol": 0 if exact else tolerance, "atol": 0 if exact else tolerance}
        torch.testing.assert_close(
            ours, expected, equal_nan=True, msg=lambda text, k=k: f"{k}: {text}", **limits
        )


class _Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.seen = Counter(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls[func.overloadpacket.__name__] += 1
        self.seen.append((func, args, kwargs or {}, result))
        return result


@contextlib.contextmanager
def counting():
    """The ops that run, by name."""
    with _Counting() as mode:
        yield mode.calls


@contextlib.contextmanager
def watching():
    """The ops that run, as (op, args, kwargs, result)."""
    with _Counting() as mode:
        yield mode.seen


@contextlib.contextmanager
def at_any_size(chunk=5):
    """Fuses, recomputes and chunks tensors that would be too small to gain from it."""
    with (
        mock.patch("fshard.passes.lower.fusion.SMALLEST", 16),
        mock.patch("fshard.passes.schedule.remat._WORTH_BYTES", 64),
        mock.patch.multiple(
            "fshard.passes.rewrite.cross_entropy",
            FEWEST_LOGITS=1,
            FEWEST_CLASSES=1,
            FEWEST_TO_RECOMPUTE=1,
            _CPU_CHUNK=(chunk, 1),
            _GPU_CHUNK=(chunk, 1),
        ),
    ):
        yield
