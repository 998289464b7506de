"""Ops whose every output element depends only on the same element of their broadcast inputs."""

import torch
from torch.distributed.tensor import Shard

from fshard.compat.ops import has_tag
from fshard.graph import Target
from fshard.rules.base import OpInfo, Rule, Strategy
from fshard.rules.build import Strategies, aligned, linear, moves, table
from fshard.rules.call import named, results


def pointwise(info: OpInfo) -> Strategies:
    outputs = results(info)
    shape = outputs[0].shape if outputs else ()
    for dim in range(len(shape)):
        inputs = tuple(aligned(spec, shape, dim) for spec in info.inputs)
        if any(isinstance(entry, Shard) for entry in inputs):
            yield Strategy(inputs, tuple(aligned(spec, shape, dim) for spec in outputs))


def _linear_in(*choices: str) -> Rule:
    """A pointwise op that is linear in each choice: the space-separated names of tensors, together."""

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


RULES = table(
    {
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

_NOT_ELEMENTWISE = (torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output)
_SCRATCH_BUFFER = table({"log_sigmoid_forward log_sigmoid_backward": None})  # which is empty on CUDA


def is_elementwise(op: Target) -> bool:
    """Whether the op gives the same values when it is run on any one range of its flattened inputs."""
    if op in RULES:
        return op not in _SCRATCH_BUFFER
    return has_tag(op, torch.Tag.pointwise) and not any(has_tag(op, tag) for tag in _NOT_ELEMENTWISE)
