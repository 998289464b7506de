import math

import pytest
import torch
from torch import nn
from torch.func import grad
from torch.utils.checkpoint import checkpoint

from fshard import optim
from fshard.capture import is_tracing
from fshard.errors import TraceError
from tests.capture.interpreter import traced

X = torch.ones(3)
CLOSED = torch.tensor(2.0)


@pytest.mark.parametrize(
    ("fn", "remedy"),
    [
        (lambda x: x if x.sum() > 0 else -x, "torch.where"),
        (lambda x: x * x[0].item(), "torch.where"),
        (lambda x: x.tolist(), "outside the step"),
        (lambda x: x.numpy(), "outside the step"),
        (lambda x: x if torch.equal(x, -x) else -x, "torch.where"),
        (lambda x: x * float(CLOSED), "0-d tensors"),
        (lambda x: x * CLOSED.tolist(), "0-d tensors"),
        (lambda x: torch.tensor([CLOSED, x[0]]), "torch.stack"),
        (lambda x: torch.Tensor([CLOSED]), "0-d tensors"),
        (lambda x: x.clone().apply_(abs), "outside the step"),
        (lambda x: CLOSED.apply_(abs), "outside the step"),
        (lambda x: x[x > 0], "mask instead"),
        (lambda x: x.nonzero(), "mask instead"),
        (lambda x: x.tensor_split(x.long()), "as a list"),
        (lambda x: x.unique(), "mask instead"),
        (lambda x: x.repeat_interleave(x.long()), "mask instead"),
        (lambda x: setattr(CLOSED, "data", x[0]), "copy_"),
        (lambda x: CLOSED.unsqueeze_(0), "returns a view"),
    ],
)
def test_errors_give_the_line_and_a_remedy(fn, remedy):
    with pytest.raises(TraceError, match=remedy) as caught:
        traced(fn, X)
    assert f"test_errors.py:{fn.__code__.co_firstlineno}:" in str(caught.value)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_grad_points_to_remat(reentrant):
    with pytest.raises(TraceError, match=r"Wrap\(remat=True\)"):
        traced(grad(lambda x: checkpoint(torch.sin, x, use_reentrant=reentrant).sum()), X)


def test_an_old_style_function_under_grad_points_to_autograd():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x * 2)

    with pytest.raises(TraceError, match=r"torch\.autograd\.grad"):
        traced(grad(lambda x: Double.apply(x).sum()), X)


@pytest.mark.parametrize("transform", [lambda fn: fn, grad])
def test_cond_is_refused(transform):
    with pytest.raises(TraceError, match=r"(?s)cond can't be traced.*torch\.where"):
        traced(transform(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).sum()), X)


@pytest.mark.parametrize("schedule", [lambda i: min(1, i / 10), lambda i: math.cos(i / 10)])
def test_a_schedule_is_told_what_it_receives(schedule):
    adam = optim.adamw(schedule)
    with pytest.raises(TraceError, match="schedule receives the step count as a 0-d tensor"):
        traced(lambda x, state: adam.update([x], state, [x]), X, adam.init([X]))


def test_reshaping_an_argument_in_place_is_refused():
    with pytest.raises(TraceError, match="shape or dtype of argument 0"):
        traced(lambda x: x.unsqueeze_(0), X)


def test_the_steps_own_error_passes_and_nothing_is_left_installed():
    error = KeyError("mine")

    class Failing(nn.Module):
        def forward(self, x):
            raise error

    with pytest.raises(KeyError) as caught:
        traced(Failing(), X)
    assert caught.value is error
    assert not nn.modules.module._global_forward_pre_hooks and not nn.modules.module._global_forward_hooks
    assert not is_tracing() and type(torch.ones(1)) is torch.Tensor
