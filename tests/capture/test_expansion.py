from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch._decomp import decomposition_table

from fshard.capture import expand
from tests.capture.interpreter import run, targets, traced

X = torch.linspace(-2, 3, 12).view(3, 4)


@pytest.mark.parametrize(
    "fn", [lambda x: F.layer_norm(x.half(), (4,)), torch.var_mean, lambda x: x.roll(1, 0), torch.tril, F.glu]
)
def test_decompositions_give_the_same_values_in_aten_ops(fn):
    result = traced(fn, X)
    *before, op = result.graph.ops
    ops, outputs = expand(op, decomposition_table[op.target])
    renamed = dict(zip(op.outputs, outputs, strict=True))
    graph = replace(result.graph, ops=(*before, *ops), outputs=tuple(map(renamed.get, result.graph.outputs)))
    expanded = replace(result, graph=graph)
    torch.testing.assert_close(run(expanded, X), run(result, X))
    assert all(step.origin == op.origin for step in ops)
    assert not any("prims" in name for name in targets(expanded))


def test_identical_calls_are_traced_once_and_read_their_own_inputs():
    calls = []

    def difference(a, b):
        calls.append(None)
        return a - b

    for op in traced(lambda x, y: (x * x, y * x), X, X).graph.ops:
        (step,), outputs = expand(op, difference)
        assert (step.inputs, step.outputs) == (op.inputs, outputs)
    assert len(calls) == 1


def test_an_input_may_stand_for_the_output():
    (op,) = traced(torch.sin, X).graph.ops
    assert expand(op, torch.clone) == ([], op.inputs)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: NotImplemented,
        lambda x: x * x.sum().item(),
        lambda x: x[0],
        torch.sin_,
        torch.rand_like,
        X.add,
    ],
)
def test_unusable_functions_give_none(fn):
    assert expand(traced(torch.sin, X).graph.ops[0], fn) is None
