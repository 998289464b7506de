"""`routed_linear` on one device, against a copy of the weight for each row."""

import pytest
import torch
from torch.func import grad, jvp, vmap

import fshard
from fshard import routed_linear
from fshard.kernels import experts


def copied(x, weight, index):
    return (weight[index.long()] * x.unsqueeze(1)).sum(2, dtype=x.dtype)


def operands(rows=7, dtype=torch.float64, width=4):
    generator = torch.Generator().manual_seed(rows)
    x, weight = (
        (torch.randn(shape, generator=generator) * 2).to(dtype) for shape in [(rows, width), (5, 3, width)]
    )
    return x, weight, torch.randint(-5, 4, (rows,), generator=generator)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int64])
@pytest.mark.parametrize(("rows", "width"), [(0, 4), (1, 4), (40, 4), (9, 1), (9, 0)])
def test_each_row_meets_its_expert(rows, width, dtype):
    x, weight, index = operands(rows, dtype, width)
    close = {"rtol": 2e-2, "atol": 0.1} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(routed_linear(x, weight, index.char()), copied(x, weight, index), **close)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("transposed", [False, True])
def test_derivatives_of_both_modes_and_the_second_order(dtype, transposed):
    x, weight, index = operands(4, torch.float64, 2)
    x, weight = (t * (1 + 0.5j) if dtype.is_complex else t for t in (x, weight[:, :2]))
    weight = weight.mT.contiguous().mT if transposed else weight
    arguments = x.requires_grad_(), weight.requires_grad_(), index
    assert torch.autograd.gradcheck(routed_linear, arguments, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(routed_linear, arguments, fast_mode=True)


@pytest.mark.parametrize(
    "in_dims", [(0, None, 0), (0, None, None), (None, 1, None), (0, 0, 0), (None, None, 1)]
)
def test_under_vmap_of_grad(in_dims):
    given = [
        t if d is None else torch.stack([t, t.flip(0)], d) for t, d in zip(operands(), in_dims, strict=True)
    ]

    def transformed(fn):
        return vmap(grad(lambda *args: fn(*args).sin().sum(), (0, 1)), in_dims)(*given)

    torch.testing.assert_close(transformed(routed_linear), transformed(copied))


def test_jvp_of_the_weight_alone():
    x, weight, index = operands()
    got, expected = (
        jvp(lambda w, fn=fn: fn(x, w, index), (weight,), (weight.cos(),)) for fn in (routed_linear, copied)
    )
    torch.testing.assert_close(got, expected)


def test_it_follows_autocast():
    x, weight, index = operands(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        got = routed_linear(x, weight, index)
    assert torch.equal(got, routed_linear(x.bfloat16(), weight.bfloat16(), index))


def test_bad_arguments_are_named():
    x, weight, index = operands()
    for arguments in [
        (x[0], weight, index),
        (x, weight.mT, index),
        (x.float(), weight, index),
        (x, weight, x[:, 0]),
    ]:
        with pytest.raises(fshard.ArgumentError, match=r"routed_linear takes x\[rows, in\].* but got"):
            routed_linear(*arguments)
    with pytest.raises(IndexError, match="has 5 experts, but got the index 5"):
        routed_linear(x, weight, torch.full_like(index, 5))


@pytest.mark.parametrize("transposed", [False, True])
def test_the_grouped_kernel_gets_the_operands_that_it_needs(monkeypatch, transposed):
    """torch's op runs on the CPU too, with the same checks of sizes and strides."""
    torch.manual_seed(0)
    x, weight, index = torch.randn(9, 8), torch.randn(4, 8, 8), torch.tensor([3, 0, 0, 3, 1, 0, 3, 3, 1])
    weight = weight.mT if transposed else weight
    monkeypatch.setattr(experts, "_has_grouped_kernel", lambda *_: True)
    monkeypatch.setattr(experts, "_capability", lambda _: 10)
    got, expected = (
        grad(lambda x, w, fn=fn: fn(x, w, index).sin().sum(), (0, 1))(x, weight)
        for fn in (routed_linear, copied)
    )
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
