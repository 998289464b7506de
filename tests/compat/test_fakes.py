"""What libraries do to a tensor, apart from calling ops on it, works on a fake too."""

import copy

import pytest
import torch
from torch.autograd import forward_ad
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


@pytest.mark.parametrize("alias", [lambda x: x, torch.detach, torch.clone, lambda x: x[1:], lambda x: x[:1]])
def test_questions_about_memory_get_eagers_answers(alias):
    def fn(x):
        y = alias(x)
        storages = x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
        return torch.tensor([x.is_set_to(y), x.data_ptr() == y.data_ptr(), storages])

    check(fn, X)


def test_a_constant_can_be_mapped_in_python():
    check(lambda x: x.sum() + torch.arange(3.0).apply_(lambda v: 2**v), X)


@pytest.mark.parametrize("export", [lambda x: x, torch.utils.dlpack.to_dlpack])
def test_dlpack_is_refused(export):
    with pytest.raises(TraceError, match=r"no data|__dlpack__"):
        traced(lambda x: torch.from_dlpack(export(x[1:])) + 1, X)


@pytest.mark.parametrize(
    "fn",
    [lambda d: 1 + d, lambda d: 2 / (d + 9), lambda d: d.clone().mul_(2)[0], lambda d: (d * 1j + 1).abs()],
)
def test_dual_numbers_meet_python_numbers(fn):
    def derivatives(x):
        x = x.detach().requires_grad_()
        with forward_ad.dual_level():
            y, tangent = forward_ad.unpack_dual(fn(forward_ad.make_dual(x, x.cos())))
        return y, tangent, torch.autograd.grad(tangent.sum(), x)

    check(derivatives, X)


def test_make_fx_is_refused():
    with pytest.raises(TraceError, match=r"linearize.*\n.*\nUse torch.func.jvp"):
        traced(lambda x: torch.func.linearize(lambda y: y.sin().sin(), x)[1](x), X)
