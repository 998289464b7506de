"""A 0-d tensor where torch takes a number."""

import itertools

import pytest
import torch
from torch.func import grad

from fshard.errors import TraceError
from tests.capture.interpreter import check, run, traced

X = torch.arange(1.0, 25).view(2, 3, 4)
ARITHMETIC = [
    lambda x, y, z: (torch.add(x, y, alpha=z), x.sub(other=y, alpha=z), x.add(2, alpha=z)),
    lambda x, y, z: (x.addcmul(y, y, value=z), torch.addcmul(x, tensor2=x, tensor1=y, value=z)),
    lambda x, y, z: torch.addcdiv(x, x, y, value=z),
    lambda x, y, z: x.add_(y, alpha=z).subtract_(y, alpha=z + 1).addcmul_(y, y, value=z),
    lambda x, y, z: x.addcdiv_(y, y + 1, value=-z),
    lambda x, y, z: torch.add(y, y, alpha=z, out=x),
    lambda x, y, z: (torch.full((2, 3), z), torch.full_like(x, z), y.new_full((), fill_value=z)),
]


@pytest.mark.parametrize("fn", ARITHMETIC)
def test_values_dtypes_and_errors_are_eagers(fn):
    dtypes = [torch.float32, torch.bfloat16, torch.int32]
    for x, y, z in itertools.product(dtypes, dtypes, [torch.tensor(3), torch.tensor(0.5).double()]):
        args = X.to(x), X[0].to(y).expand(2, 3, 4) + 1, z
        try:
            fn(*(arg.clone() for arg in args))
        except RuntimeError:
            with pytest.raises((RuntimeError, ValueError)):
                run(traced(fn, *args), *args)
        else:
            check(fn, *args)


@pytest.mark.parametrize(
    "fn",
    [
        lambda xs, z: torch._foreach_add(xs, xs, alpha=z),
        lambda xs, z: torch._foreach_sub_(xs, [x + 1 for x in xs], alpha=z),
        lambda xs, z: torch._foreach_add_(xs, z, alpha=2),
        torch._foreach_sub,
        lambda xs, z: torch._foreach_addcmul_(xs, xs, xs, value=z),
        lambda xs, z: torch._foreach_addcdiv(xs, xs, xs, value=z),
        lambda xs, z: torch._foreach_addcdiv_(xs, xs, xs, torch.stack([z, 2 * z])),
        lambda xs, z: torch._foreach_lerp_(xs, [-x for x in xs], z),
        torch._foreach_minimum,
    ],
)
def test_foreach(fn):
    check(fn, [X, X[0].double()], torch.tensor(0.25))


def assign(index):
    def fn(x, i):
        x = x * 1
        x[index(i)] = 7
        x[index(i - 1)] *= x[index(i)].clone() + x.detach().mean()
        return x

    return fn


INDICES = [
    lambda i: i,
    lambda i: (..., i, None),
    lambda i: (None, slice(None), i.int(), slice(1, 3)),
    lambda i: (i, 1, i + 1),
    lambda i: (i, slice(None), [0, 2]),
    lambda i: (torch.arange(6).view(2, 3) > 2, i),
]


@pytest.mark.parametrize("index", INDICES)
def test_indexing(index):
    for i in (torch.tensor(1), torch.tensor(-1)):
        check(lambda x, i: x[index(i)], X, i)
        check(assign(index), X, i)
    check(grad(lambda x, i: x[index(i)].square().sum() + assign(index)(x, i).sum()), X, i)


def test_select_and_an_index_out_of_range():
    result = check(lambda x, i: x.select(-2, i), X, torch.tensor(2))
    with pytest.raises(IndexError):
        run(result, X, torch.tensor(3))


@pytest.mark.parametrize("fn", [lambda x, i: x[i].add_(1), lambda x, i: (x[i], x.zero_())[0]])
def test_a_write_that_a_view_would_show_is_refused(fn):
    with pytest.raises(TraceError, match=r"indexing with a 0-d tensor .* makes a copy"):
        traced(fn, X, torch.tensor(1))
    check(lambda x: fn(x, torch.tensor(1)), X)
