"""The matcher, on ops and on calls."""

import math

import pytest
import torch

from fshard.ir.builder import Builder
from fshard.ir.graph import Value
from fshard.ir.patterns import Application, Named, match, match_call, matches
from fshard.passes.lower.program import Emitter, Program, Var, sole_makers

aten = torch.ops.aten


@pytest.fixture
def builder():
    return Builder()


X, Y = (Value((2, 2), torch.float32, torch.device("cpu")) for _ in range(2))


def test_a_head_is_a_name_a_target_or_several(builder):
    out = builder.call(aten.sub.Tensor, X, Y)
    for head in ("sub", aten.sub.Tensor, ("div", "sub"), (aten.mm.default, aten.sub.Tensor)):
        assert match((head, "a", "b"), out, builder.producers.get) == {"a": X, "b": Y}
    for head in ("div", aten.sub.Scalar, ("div", aten.mm.default)):
        assert match((head, "a", "b"), out, builder.producers.get) is None
    assert match(("sub", "a", "b"), X, builder.producers.get) is None


def test_a_name_that_recurs_is_one_value(builder):
    square, product = (builder.call(aten.mul.Tensor, X, other) for other in (X, Y))
    assert match(("mul", "x", "x"), square, builder.producers.get) == {"x": X}
    assert match(("mul", "x", "x"), product, builder.producers.get) is None


def test_a_later_operand_decides_the_order_of_an_earlier_product(builder):
    out = builder.call(aten.sub.Tensor, builder.call(aten.mul.Tensor, X, Y), X)
    assert matches(("sub", ("mul", "a", "b"), "b"), out, builder.producers.get) == [{"a": Y, "b": X}]


def test_a_scaled_sum_has_one_order_and_its_keyword_must_be_matched(builder):
    out, lookup = builder.call(aten.add.Tensor, X, Y, alpha=2), builder.producers.get
    assert matches(("add", "a", "b", {"alpha": "k"}), out, lookup) == [{"a": X, "b": Y, "k": 2}]
    assert matches(("add", "a", ...), out, lookup) == [{"a": X}]
    for pattern in (("add", "a", "b"), ("add", "a", "b", {"alpha": 3}), ("add", "a", "b", "c", ...)):
        assert match(pattern, out, lookup) is None


def test_a_number_matches_a_tensor_that_is_filled_with_it(builder):
    filled = builder.call(aten.expand.default, builder.full(Value((), X.dtype, X.device), -math.inf), [2, 2])
    out = builder.call(aten.maximum.default, X, filled)
    assert match(("maximum", "x", -math.inf), out, builder.producers.get) == {"x": X}
    assert match(("maximum", "x", 0), out, builder.producers.get) is None


def test_lists_and_inner_results_are_captured(builder):
    total = builder.call(aten.sum.dim_IntList, X, [0])
    out, lookup = builder.call(aten.neg.default, total), builder.producers.get
    found = match(("neg", Named("total", ("sum", "x", "dims"))), out, lookup)
    assert found == {"x": X, "dims": [0], "total": total}
    assert match(("neg", ("sum", "x", ("neg", "y"))), out, lookup) is None


def test_a_name_matches_no_other_namespace():
    makers = {"y": Application(torch.ops.prims.neg.default, ("x",), {})}
    assert match(("neg", "x"), "y", makers.get) is None


@pytest.mark.parametrize("shared", [False, True])
def test_the_lookup_limits_a_match_on_calls(shared):
    code, x = Emitter(), Var((2,), torch.float32)
    inner = code.make(x.shape, x.dtype, aten.exp.default, x)
    out = code.make(x.shape, x.dtype, aten.neg.default, inner)
    program = Program((x,), tuple(code.calls), (out, inner) if shared else (out,))
    found = match_call(("neg", ("exp", "x")), code.calls[-1], sole_makers(program).get)
    assert found == (None if shared else {"x": x})
