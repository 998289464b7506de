"""The graph equals eager, and is spelled one lean way."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, jacrev, jvp, vmap

from fshard.capture import is_tracing
from support.cases import CASES
from tests.capture.interpreter import check, run, targets, traced

X = torch.linspace(-2, 3, 24, dtype=torch.float64).view(2, 3, 4).sin()
W = torch.linspace(-1, 2, 16, dtype=torch.float64).view(4, 4).cos()


@pytest.mark.parametrize("name", CASES)
def test_cases_match_eager(name):
    case = CASES[name]()
    result = check(case.step, case.params, case.batch)
    assert not result.written and not result.random


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: x.detach().clone().double()[:].expand(2, 3, 4) * 1 / 1, []),
        (lambda x: x.transpose(0, 1).permute(1, 0, 2), []),
        (lambda x: x.view(-1).unsqueeze(0).reshape(6, -1), ["view"]),
        (lambda x: x.sin() + x.sin(), ["sin", "add.Tensor"]),
        (lambda x: (x.cos(), x.sin())[1], ["sin"]),
        (lambda x: torch.zeros_like(x.sin()), ["full"]),
        (lambda x: x.sin().copy_(x.cos()), ["cos"]),
        (lambda x: x.sin().fill_(2), ["full"]),
        (lambda x: x * torch.tensor(3.0), ["full", "mul.Tensor"]),
        (lambda x: x.mT.contiguous(), ["transpose.int", "clone"]),
        (lambda x: x.sum(0, keepdim=True).view(3, 4), ["sum.dim_IntList"]),
    ],
)
def test_canonical_form(fn, expected):
    assert targets(check(fn, X)) == expected


def test_numbers_that_compare_equal_are_not_merged():
    check(lambda n: (n + 2, n + 2.0, 1 / (n * 0.0), 1 / (n * -0.0), n * 1.0), torch.arange(1, 4))


def test_a_weight_gradient_is_made_in_the_weights_own_layout():
    result = check(lambda w, x: grad(lambda w: F.linear(x, w).sin().sum())(w), W, X)
    assert targets(result)[-1] == "mm"
    assert result.graph.outputs[0].strides is None


@pytest.mark.parametrize(("fn", "fused"), [(F.silu, "silu_backward"), (F.mish, "mish_backward")])
def test_activation_backward_is_fused(fn, fused):
    assert targets(check(grad(lambda x, y: (fn(x) * y).sum()), X, X + 1)) == [fused]
    check(grad(lambda x: grad(lambda x: fn(x).sum())(x).square().sum()), X)


@pytest.mark.parametrize("residual", [0, 1])
@pytest.mark.parametrize("dims", [1, 2])
def test_rms_norm_backward_takes_four_ops(residual, dims):
    def loss(x, y):
        normed = F.rms_norm(x, x.shape[-dims:])
        return ((normed + x if residual else normed) * y).sum()

    assert len(check(grad(loss), X, X + 1).graph.ops) == 5 + 4


def test_lazy_conjugation_is_explicit():
    z = torch.complex(W, W.t() + 1)
    check(lambda z: (z.conj() @ z, z.conj().imag + 1, z.mH * 2), z)
    check(grad(lambda z: (z * z.mH).abs().sum()), z)


def test_checks_of_data_are_kept():
    result = check(torch.linalg.cholesky, W @ W.t() + torch.eye(4))
    with pytest.raises(torch.linalg.LinAlgError):
        run(result, -torch.eye(4, dtype=torch.float64))


def attend(x):
    return F.scaled_dot_product_attention(x[None], x[None].sin(), x[None].cos(), is_causal=True).sin().sum()


def twice_by_autograd(x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(attend(x), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "fn",
    [
        grad(lambda x: grad(attend)(x).square().sum()),
        lambda x: vmap(grad(attend))(torch.stack([x, 2 * x])),
        lambda x: jvp(grad(attend), (x,), (x.cos(),)),
        twice_by_autograd,
    ],
)
def test_attention_under_nested_transforms(fn):
    result = traced(fn, X)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        expected = fn(X)
    torch.testing.assert_close(run(result, X), list(expected) if isinstance(expected, tuple) else [expected])


def test_first_order_attention_stays_fused():
    assert any("flash_attention" in name for name in targets(check(grad(attend), X)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: copy.deepcopy(x).sin_() + x,
        torch.compile(torch.sin, backend="eager"),
        jacrev(lambda x: x.softmax(-1)[0]),
        grad(lambda x: F.group_norm(x, 3).sin().sum()),
        grad(lambda x: (F.one_hot(x.argmax(-1), 4) * x).sum()),
        grad(lambda x: F.interpolate(x, scale_factor=2, mode="linear").sin().sum()),
        grad(lambda x: torch.distributions.Normal(x, 2.0).log_prob(x.sin()).sum()),
        torch.inference_mode()(lambda x: F.linear(x.reshape(6, 4), W).to(torch.float32).softmax(0)),
    ],
)
def test_assorted_functions(fn):
    check(fn, X)


def test_recurrent_layers_are_unrolled():
    model = nn.LSTM(4, 4)
    loss = grad(lambda p, x: torch.func.functional_call(model, p, x)[0].sum())
    check(loss, dict(model.named_parameters()), X.float())


def test_autocast_becomes_casts():
    fn = torch.autocast("cpu", torch.bfloat16)(lambda x, w: x @ w)
    assert targets(check(fn, W.float(), W.float())) == ["_to_copy", "_to_copy", "mm"]


def test_python_may_branch_on_constants():
    def fn(x):
        steps = torch.arange(4) * torch.tensor([1, 0, 1, 1])
        assert steps.tolist() == [0, 0, 2, 3] and steps.numpy().sum() == 5
        return x[..., steps > 0] * steps.max().item() if steps.any() else x

    check(fn, X)


def test_a_step_for_cuda_traces_with_or_without_a_gpu():
    result = traced(grad(lambda x: x[1:].sin().sum()), X, device="cuda")
    assert "cos" in targets(result)
    assert result.graph.outputs[0].device.type == ("cuda" if torch.cuda.is_available() else "cpu")


def test_flags_hold_only_while_tracing():
    seen = []
    traced(lambda x: seen.append((is_tracing(), torch.compiler.is_compiling())), X)
    assert seen == [(True, True)]
    assert not is_tracing() and not torch.compiler.is_compiling()
