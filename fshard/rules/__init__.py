"""Op rules: how each op may be split on one mesh axis, and what a rank then runs."""

from fshard.rules.base import Entry, Factor, Handler, OpInfo, Rule, Spec, Strategy, describe, unwrap
from fshard.rules.bind import Option, compatible, options
from fshard.rules.build import einsum_rule
from fshard.rules.check import check_rule
from fshard.rules.library.pointwise import is_elementwise
from fshard.rules.registry import decomposition_for, localize, rewrite_for, rule_for, vacant

__all__ = [
    "Entry",
    "Factor",
    "Handler",
    "OpInfo",
    "Option",
    "Rule",
    "Spec",
    "Strategy",
    "check_rule",
    "compatible",
    "decomposition_for",
    "describe",
    "einsum_rule",
    "is_elementwise",
    "localize",
    "options",
    "rewrite_for",
    "rule_for",
    "unwrap",
    "vacant",
]
