"""A fused kernel gives what its ops give: the CPU's, and CUDA's source compiled for the host."""

import math
import warnings
from unittest import mock

import pytest
import torch

import fshard
from fshard.capture import graph_of
from fshard.ir.builder import describe
from fshard.kernels import Fused, build
from support import host_cuda
from support.kernels import (
    GRAPHS,
    activations,
    check_kernel,
    counting,
    cuda_functions,
    draws,
    operands,
    rms_norm,
    rotary,
    softmaxes,
)

LAYOUTS = ["heads", "columns", "unaligned"]


def fused(fn, *inputs):
    return Fused(graph_of(fn, [describe(x) for x in inputs]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fn", [fn for fn in GRAPHS if fn is not cuda_functions])
def test_on_the_cpu(fn, dtype):
    check_kernel(fn, operands(fn, (3, 5, 42), dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("fn", GRAPHS)
def test_the_cuda_source(fn, dtype):
    with host_cuda.emulated():
        check_kernel(fn, operands(fn, (3, 3, 48), dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fn", [rms_norm, rotary, draws])
def test_any_strides(fn, layout):
    inputs = operands(fn, (3, 5, 32), torch.float32, layout)
    check_kernel(fn, inputs)
    with host_cuda.emulated():
        check_kernel(fn, inputs)


@pytest.mark.parametrize("shape", [(1, 2), (2, 1031), (2, 9000), (70, 12)], ids=str)
@pytest.mark.parametrize("fn", [softmaxes, draws])
def test_rows_for_a_warp_and_for_a_block(fn, shape):
    with host_cuda.emulated():
        check_kernel(fn, operands(fn, shape, torch.float32))


@pytest.mark.parametrize("fn", [rms_norm, draws])
def test_several_threads(fn):
    torch.set_num_threads(3)
    try:
        check_kernel(fn, operands(fn, (7, 20_011), torch.float32))
    finally:
        torch.set_num_threads(1)


def test_the_cpus_own_exp_and_tanh_over_all_floats():
    x = torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)
    x = torch.cat([x, torch.tensor([math.inf, -math.inf, 0.0, -0.0, 88.72, 88.73, -103.9, -104.1])])
    got = fused(lambda x: [x.exp(), x.tanh()], x)(x)
    for ours, exact in zip(got, (x.double().exp(), x.double().tanh()), strict=True):
        torch.testing.assert_close(ours, exact.float(), rtol=4e-7, atol=2e-45, equal_nan=True)


@pytest.mark.parametrize("fn", [activations, softmaxes, rms_norm])
def test_nan_and_infinity_spread_as_in_aten(fn):
    x, y = operands(fn, (3, 5, 42), torch.float32)
    x[0, 0, 3], x[0, 1, 41], x[0, 2, 0], x[0, 3] = math.nan, math.inf, -math.inf, -math.inf
    check_kernel(fn, [x, y])


@pytest.mark.parametrize("fn", [rms_norm, rotary])
def test_an_output_can_take_an_inputs_memory(fn):
    for backend in (warnings.catch_warnings(), host_cuda.emulated()):
        x, y = operands(fn, (3, 5, 32), torch.float32)
        expected, kernel = fn(x, y), fused(fn, x, y)
        with backend:
            got = kernel(x, y, out=[x, *[None] * (len(expected) - 2), y])
        assert got[0] is x and got[-1] is y
        torch.testing.assert_close(got, expected)


def test_outputs_lie_as_the_input_does():
    x, y = operands(rotary, (3, 5, 32), torch.float32, "heads")
    assert {out.stride() for out in fused(rotary, x, y)(x, y)} == {x.stride()}


def test_layers_and_lengths_share_one_kernel():
    with mock.patch.object(build, "kernel_for", wraps=build.kernel_for) as built:
        for length, factor in ((8, 0.5), (13, 0.25)):
            x = torch.ones(length, 16 * length)
            fused(lambda x, factor=factor: [x * factor + x.sum(1, keepdim=True)], x)(x)
    assert built.call_count == 2 and len({call.args[0] for call in built.call_args_list}) == 1


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_aten_runs_and_says_so_once(monkeypatch, tmp_path, compiler):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "_unbuildable", set())
    monkeypatch.setattr(build, "_for_host", build._for_host.__wrapped__)
    with pytest.warns(
        fshard.FshardWarning, match=f"(?s)one by one in ATen.*C\\+\\+ compiler.*{compiler}"
    ) as caught:
        for fn in (draws, rotary):
            inputs = operands(fn, (3, 5, 32), torch.float32, "heads")
            torch.testing.assert_close(fused(fn, *inputs)(*inputs), fn(*inputs), rtol=0, atol=0)
    assert len(caught) == 1


def test_the_switch_turns_them_off_quietly(monkeypatch):
    monkeypatch.setenv("FSHARD_KERNELS", "0")
    inputs = operands(rms_norm, (3, 5, 32), torch.float32)
    kernel = fused(rms_norm, *inputs)
    with counting() as calls:
        torch.testing.assert_close(kernel(*inputs), rms_norm(*inputs))
    assert calls["rsqrt"] == 2 and not calls["fused"]
