"""Traces functions of trees, and runs the graphs on real tensors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import optree
import torch
from torch import Tensor

from fshard.capture import trace
from fshard.ir.graph import Value, leaves_of, map_call
from fshard.ir.trace import Leaf, Trace
from fshard.passes.rewrite.gradients import simplify_gradients

aten = torch.ops.aten


def traced(fn: Callable[..., Any], *args: Any, device: str = "cpu") -> Trace:
    paths, tensors, spec = optree.tree_flatten_with_path(args)
    leaves = [
        Leaf(path[0], tuple(map(str, path[1:])), tuple(t.shape), t.dtype, t.requires_grad)
        for path, t in zip(paths, tensors, strict=True)
    ]
    result = trace(
        lambda flat: optree.tree_leaves(fn(*spec.unflatten(flat))), leaves, torch.device(device), [fn]
    )
    return replace(result, graph=simplify_gradients(result.graph))


def run(result: Trace, *args: Any, key: int = 0) -> list[Tensor]:
    """The step's results. Applies its writes, and checks every op's declared shapes and dtypes."""
    inputs = [*optree.tree_leaves(args), *(item.read() for item in result.captured), *result.literals]
    inputs += [torch.tensor(key)] * result.random
    known = {value: t.detach().clone() for value, t in zip(result.graph.inputs, inputs, strict=True)}
    for op in result.graph.ops:
        call_args, kwargs = map_call(op.args, op.kwargs, Value, lambda value: known[value].contiguous())
        for value, tensor in zip(op.outputs, leaves_of(op.target(*call_args, **kwargs)), strict=False):
            if value is not None:
                assert (tensor.shape, tensor.dtype) == (value.shape, value.dtype), op.target
                assert not tensor.is_conj() and not tensor.is_neg()
                known[value] = tensor
    outputs = [known[value] for value in result.graph.outputs]
    count = len(outputs) - len(result.written)
    for position, final in zip(result.written, outputs[count:], strict=True):
        inputs[position].detach().copy_(final)
    return outputs[:count]


def check(fn: Callable[..., Any], *args: Any, **tolerances: Any) -> Trace:
    """Asserts that the graph gives eager's results and leaves the arguments as eager does."""
    ours, theirs = (
        optree.tree_map(lambda t: t.detach().clone().requires_grad_(t.requires_grad), args) for _ in range(2)
    )
    result = traced(fn, *ours)
    actual = run(result, *ours)
    torch.testing.assert_close(actual, optree.tree_leaves(fn(*theirs)), **tolerances)
    torch.testing.assert_close(ours, theirs, **tolerances)
    return result


def targets(result: Trace) -> list[str]:
    return [str(op.target).removeprefix("aten.").removesuffix(".default") for op in result.graph.ops]
