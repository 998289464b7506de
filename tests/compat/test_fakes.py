"""What libraries do to a tensor, apart from calling ops on it, works on a fake too."""

import copy

import pytest
import torch
from torch.func import grad

from fshard.errors import TraceError
from tests.capture.interpreter import check, traced

X = torch.arange(12.0).view(3, 4)


def views_in_inference_mode(x):
    with torch.inference_mode():
        made = x.view(-1).t()[1:].detach() * x.as_strided((1,), (1,))
    return made.view(1, -1) + made[1:].is_inference()


def with_copied_attributes(x):
    y = x * 2
    y.__dict__.update(copy.deepcopy(x.__dict__))
    y.memo = y.family = "tag"
    return y + 1


def through_its_storage(x):
    storage = x.untyped_storage()
    storage.data_ptr()
    return x.new_empty(0).set_(storage, 1, (4,), (2,)) + storage.nbytes()


def times_an_imaginary_number(x):
    return grad(lambda y: torch.fft.irfft(torch.fft.rfft(y) * 2j).square().sum())(x)


@pytest.mark.parametrize(
    "fn", [views_in_inference_mode, with_copied_attributes, through_its_storage, times_an_imaginary_number]
)
def test_a_fake_behaves_as_a_real_tensor(fn):
    check(fn, X)


def test_make_fx_is_refused():
    with pytest.raises(TraceError, match=r"linearize.*\n.*\nUse torch.func.jvp"):
        traced(lambda x: torch.func.linearize(lambda y: y.sin().sin(), x)[1](x), X)
