"""Rules for ops that treat each element alone: pointwise ops, factories and assertions.

A rank makes only its own piece of a factory's result. The trace spells `zeros`, `ones` and `empty` as `full`.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Shard

from fshard.compat.ops import Target, aten_op, has_tag, is_op
from fshard.errors.arguments import checks_arguments
from fshard.ir import Spans
from fshard.rules.base import Call, OpInfo, Rule, Strategy, changed, named, results
from fshard.rules.build import (
    MIN,
    Family,
    Strategies,
    aligned,
    aten_set,
    is_whole,
    linear,
    moves,
    sized,
)

_NOT_ELEMENTWISE = (torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output)
_SCRATCH_BUFFER = aten_set("log_sigmoid_forward log_sigmoid_backward")  # which is empty on CUDA


def pointwise(info: OpInfo) -> Strategies:
    outputs = results(info)
    shape = outputs[0].shape if outputs else ()
    for dim in range(len(shape)):
        inputs = tuple(aligned(spec, shape, dim) for spec in info.inputs)
        if any(isinstance(entry, Shard) for entry in inputs):
            yield Strategy(inputs, tuple(aligned(spec, shape, dim) for spec in outputs))


def _linear_in(*choices: str) -> Rule:
    """Returns a pointwise rule that is linear in each choice: space-separated names of tensors, together."""

    def rule(info: OpInfo) -> Strategies:
        yield from pointwise(info)
        args = named(info)
        for names in map(str.split, choices):
            if all(args[name] in info.inputs for name in names) and args.get("rounding_mode") is None:
                yield from linear(info, *names)

    return rule


def _identity(info: OpInfo) -> Strategies:
    yield from pointwise(info)
    yield from moves(info)


def _masked_fill(info: OpInfo) -> Strategies:
    yield from pointwise(info)
    if named(info)["value"] == 0:
        yield from linear(info, "self")


POINTWISE = Family(
    rules={
        "clone _to_copy": _identity,
        "add.Tensor sub.Tensor rsub.Tensor": _linear_in("self other"),
        "mul.Tensor": _linear_in("self", "other"),
        "neg mul.Scalar div.Scalar div.Tensor div.Tensor_mode _conj _conj_physical": _linear_in("self"),
        "where.self": _linear_in("self other"),
        "masked_fill.Scalar": _masked_fill,
        "masked_fill.Tensor complex polar floor_divide": pointwise,
        "elu hardswish hardsigmoid hardtanh leaky_relu gelu softplus mish softshrink hardshrink": pointwise,
        "threshold _prelu_kernel _prelu_kernel_backward native_dropout_backward": pointwise,
        "elu_backward gelu_backward hardshrink_backward hardsigmoid_backward hardswish_backward": pointwise,
        "hardtanh_backward leaky_relu_backward mish_backward silu_backward softplus_backward": pointwise,
        "softshrink_backward threshold_backward log_sigmoid_forward log_sigmoid_backward": pointwise,
    }
)


@checks_arguments()
def is_elementwise(op: Target) -> bool:
    """Returns whether the op gives the same values when it runs on any range of its flattened inputs."""
    return is_op(op) and _is_elementwise(op)


@cache
def _is_elementwise(op: Target) -> bool:
    if op in POINTWISE.rules:
        return op not in _SCRATCH_BUFFER
    return has_tag(op, torch.Tag.pointwise) and not any(has_tag(op, tag) for tag in _NOT_ELEMENTWISE)


def _any_piece(info: OpInfo) -> Strategies:
    return (Strategy((), (Shard(dim),)) for dim in range(results(info)[0].ndim))


def arange_piece(spans: Spans, *args: Any, **kwargs: Any) -> Tensor:
    """Returns parts of a whole range, which round as it does."""
    whole = torch.arange(*args, **kwargs)
    return torch.cat([whole[:0], *(whole[start:stop] for start, stop in spans)])


def _arange(info: OpInfo) -> Call:
    (output,), args = results(info), named(info)
    if output.held is None or is_whole(output):
        return changed(info)
    start, step, (spans,) = args.get("start", 0), args.get("step", 1), output.held
    options = {name: args[name] for name in ("layout", "device", "pin_memory")} | {"dtype": output.dtype}
    if len(spans) == 1 and output.dtype == torch.int64 and isinstance(start + step, int):
        first, last = (start + step * index for index in spans[0])
        return aten_op("arange.start_step"), (first, last, step), options
    return arange_piece, (spans, start, args["end"], step), {"dtype": output.dtype, "device": args["device"]}


_RANGES = "arange arange.start arange.start_step"

FACTORIES = Family(rules={f"full {_RANGES}": _any_piece}, lowerings={"full": sized, _RANGES: _arange})


def _assertion(info: OpInfo) -> Strategies:
    """Lets each rank check its own share of a pending `all`, which is true if every share is."""
    if info.inputs[0].dtype == torch.bool:
        yield Strategy((MIN,), ())


CHECKS = Family(rules={"_assert_async _assert_async.msg": _assertion})
