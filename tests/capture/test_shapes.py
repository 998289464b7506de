"""The shape cache, and the view that each fake remembers, never stand in for something else."""

import pytest
import torch
from torch.func import grad

from fshard.capture import shapes
from fshard.compat.fakes import Fakes
from tests.capture.interpreter import check, traced


def test_a_repeated_layer_runs_no_shape_function(monkeypatch):
    calls, call = [], Fakes.call
    monkeypatch.setattr(Fakes, "call", lambda self, fn, *rest: (calls.append(fn), call(self, fn, *rest))[1])

    def count(layers):
        def loss(x):
            for _ in range(layers):
                x = torch.view_as_real(torch.view_as_complex((x @ x.t()).view(4, 2, 2)) * 2).flatten(1)
            return x.sum()

        calls.clear()
        shapes._shared.clear()
        traced(grad(loss), torch.ones(4, 4))
        return len(calls)

    assert 0 < count(9) <= count(3)


def test_a_later_trace_infers_only_what_a_setting_may_have_changed(monkeypatch):
    def fn(x):
        return torch.conv1d(x.sin()[None], x[..., None]), x.long() * 0.5

    shapes._shared.clear()
    traced(fn, torch.ones(4, 4))
    calls, call = [], Fakes.call
    monkeypatch.setattr(Fakes, "call", lambda self, fn, *rest: (calls.append(fn), call(self, fn, *rest))[1])
    check(fn, torch.ones(4, 4))
    assert calls == [torch.ops.aten.convolution.default]
    torch.set_default_dtype(torch.float64)
    try:
        check(fn, torch.ones(4, 4, dtype=torch.float32))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: [x.long() + 1, x.long() + 1.0, x.bool() + True, x.bool() + 1],
        lambda x: [x.sum([0]), x.sum([0, 1]), x.sum([0], keepdim=True), x.sum([0], dtype=torch.float64)],
        lambda x: [torch.cat([x, x], 1), torch.cat([x, x]), torch.cat([x, x, x])],
        lambda x: [x[0].unsqueeze(0) + 0, x[1].unsqueeze(0) + 0],
    ],
)
def test_calls_that_are_nearly_alike_get_their_own_results(fn):
    check(fn, torch.randn(2, 3))


def test_a_fake_follows_data_that_is_assigned_in_a_backward_hook():
    def fn(x):
        y, other = x * 2, x.detach() + 1
        y.register_hook(lambda _: setattr(other, "data", other.data.t()))
        torch.autograd.grad(y.sum(), x)
        return other * 3

    check(fn, torch.randn(2, 3, requires_grad=True))


def test_a_view_that_no_mode_sees_still_shares_its_writes():
    def fn(x):
        y = x + 1
        y.as_subclass(torch.Tensor).mul_(2)
        return y

    check(fn, torch.randn(2, 3))
