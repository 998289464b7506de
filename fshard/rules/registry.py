"""What fshard knows about an op: its rule, its rewrite, its decomposition."""

from fshard.compat.ops import torch_decomposition
from fshard.graph import Target
from fshard.rules.base import Rule
from fshard.rules.library import RULES
from fshard.rules.library.pointwise import is_elementwise, pointwise
from fshard.rules.rewrites import REWRITES


def rule_for(op: Target) -> Rule | None:
    """The built-in rule. Any op that is tagged pointwise has one, custom ops included."""
    return RULES.get(op) or (pointwise if is_elementwise(op) else None)


def rewrite_for(op: Target) -> Target | None:
    """A function to trace in place of the op when its rule can't take the inputs as they are split.

    It has the op's signature, and returns `NotImplemented` for calls that it can't help.
    """
    return REWRITES.get(op)


def decomposition_for(op: Target) -> Target | None:
    """torch's formula for the op, to trace if it has no rule. It may return `NotImplemented`."""
    return torch_decomposition(op)
