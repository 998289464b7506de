"""Looks up an op's rule and its decomposition, and what one rank then calls."""

import math
from collections.abc import Sequence

import torch

from fshard.compat.ops import Target
from fshard.errors.arguments import checks_arguments
from fshard.ir import Pending, Split
from fshard.rules.base import Call, OpInfo, Rule, results
from fshard.rules.bind import Option
from fshard.rules.decompositions import DECOMPOSITIONS
from fshard.rules.library import LOWERINGS, RULES
from fshard.rules.library.layers import is_opaque
from fshard.rules.library.pointwise import is_elementwise, pointwise
from fshard.rules.library.quantized import quantized_rule

Fill = float | int | bool


@checks_arguments()
def rule_for(op: Target) -> Rule | None:
    """Returns the built-in rule. Any op that is tagged pointwise has one, custom ops included."""
    return RULES.get(op) or (pointwise if is_elementwise(op) else quantized_rule(op))


@checks_arguments()
def own_decomposition(op: Target) -> Target | None:
    """Returns a function to trace in place of the op where its rule can't take the inputs' splits.

    It has the op's signature, and returns `NotImplemented` for calls that it can't help.
    """
    return DECOMPOSITIONS.get(op)


@checks_arguments()
def localize(info: OpInfo) -> Call:
    """Returns the call that computes this rank's piece, with the same specs standing for its tensors."""
    lowering = LOWERINGS.get(info.op)
    return lowering(info) if lowering else (info.op, info.args, dict(info.kwargs))


@checks_arguments()
def vacant(info: OpInfo, chosen: Sequence[Option]) -> list[Fill] | None:
    """Returns what to fill each result with if this rank has no share in the op; None if the op must run.

    Many kernels refuse empty input. A handler always runs, since its peers wait for it.
    """
    if any(option.handler for option in chosen):
        return None
    outputs = results(info)
    for option in chosen:
        states = zip(option.inputs + option.outputs, (*info.inputs, *outputs), strict=True)
        if not any(isinstance(state, Split) and not spec.local_shape[state.dim] for state, spec in states):
            continue
        carries = any(isinstance(state, Pending) for state in option.inputs)
        fills: list[Fill] = []
        for state, spec in zip(option.outputs, outputs, strict=True):
            if 0 in spec.local_shape or is_opaque(info, spec):
                fills.append(0)
            elif isinstance(state, Pending) and not carries:
                fills.append(identity_of(state.kind, spec.dtype))
        if len(fills) == len(outputs):
            return fills
    return None


def identity_of(kind: str, dtype: torch.dtype) -> Fill:
    """Returns the value that leaves a reduction of this kind unchanged."""
    if kind not in ("max", "min"):
        return 1 if kind == "product" else 0
    if dtype == torch.bool:
        return kind == "min"
    if dtype.is_floating_point:
        return math.inf if kind == "min" else -math.inf
    limits = torch.iinfo(dtype)
    return limits.max if kind == "min" else limits.min
