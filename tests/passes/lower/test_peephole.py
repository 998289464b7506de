"""Each local rewrite, on a program that is written by hand."""

import pytest
import torch

from fshard.compat.ops import op_name
from fshard.passes.lower.codegen import to_python
from fshard.passes.lower.peephole import tidy
from fshard.passes.lower.program import Emitter, Program, Var

aten = torch.ops.aten


def tidied(write, *tensors):
    """The calls that are left of those that `write` makes. They must give the same results."""
    code, inputs = Emitter(), tuple(Var(tuple(x.shape), x.dtype) for x in tensors)
    outputs = write(code, *inputs)
    before = Program(inputs, tuple(code.calls), outputs)
    after = tidy(before, torch.device("cpu"), all_draws=False)
    torch.testing.assert_close(to_python(after)([*tensors]), to_python(before)([*tensors]))
    return [op_name(call.fn).removeprefix("aten.").split(".")[0] for call in after.calls]


def alike(code, fn, x, *args, **kwargs):
    return code.make(x.shape, x.dtype, fn, x, *args, **kwargs)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("product first", ["addmm"]),
        ("product last", ["addmm"]),
        ("scaled", ["mm", "add"]),
        ("read twice", ["mm", "add"]),
        ("apart", ["mm", "sin", "add"]),
    ],
)
def test_a_product_joins_the_sum_right_after_it(case, expected):
    def write(code, x, y):
        product = alike(code, aten.mm.default, x, y)
        terms = product, alike(code, aten.sin.default, y) if case == "apart" else y
        options = {"alpha": 2} if case == "scaled" else {}
        out = alike(code, aten.add.Tensor, *terms[:: -1 if case == "product last" else 1], **options)
        return (out, product) if case == "read twice" else (out,)

    assert tidied(write, torch.randn(3, 3), torch.randn(3, 3)) == expected


def test_reshapes_cancel_across_an_elementwise_call():
    def write(code, x):
        folded = code.alias((2, 2, 4), aten.reshape.default, alike(code, aten.mm.default, x, x), (2, 2, 4))
        flat = code.alias((4, 4), aten.reshape.default, alike(code, aten.sin.default, folded), (4, 4))
        return (alike(code, aten.mm.default, flat, x),)

    assert tidied(write, torch.randn(4, 4)) == ["mm", "sin", "mm"]


def test_only_a_tensor_of_unknown_strides_is_made_contiguous():
    def write(code, x):
        return tuple(
            code.alias(x.shape, torch.Tensor.contiguous, y) for y in (x, alike(code, aten.mm.default, x, x))
        )

    assert tidied(write, torch.randn(3, 3)) == ["mm", "contiguous"]


@pytest.mark.parametrize("weighted", [False, True])
def test_the_backward_of_an_unweighted_cross_entropy_has_no_dense_loss_gradient(weighted):
    def write(code, grad, logp, target, total, weight):
        operands = grad, logp, target, weight if weighted else None, 1, -100, total
        of_loss = code.make(logp.shape, logp.dtype, aten.nll_loss_backward.default, *operands)
        return (alike(code, aten._log_softmax_backward_data.default, of_loss, logp, 1, logp.dtype),)

    tensors = (
        torch.tensor(1.5),
        torch.randn(3, 5).log_softmax(1),
        torch.tensor([4, -100, 0]),
        torch.tensor(2.0),
    )
    assert ("nll_loss_backward" in tidied(write, *tensors, torch.rand(5))) == weighted
