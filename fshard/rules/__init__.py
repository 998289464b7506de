"""Op rules: how each op may be split on one mesh axis, and what a rank then runs.

In: one call of an op, as an `OpInfo`. Out: its `Option`s on an axis, and the call on one rank's pieces.
Rules choose nothing: propagation does. `base` and `build` are what rules are written with, `library` has the
built-in ones, `bind` cuts their strategies into options, and `check` tests a rule against its op.
May import: `kernels`, `manual` and the folders before them.
"""

from fshard.rules.base import Entry, Factor, Handler, OpInfo, Rule, Spec, Strategy, describe, unwrap
from fshard.rules.bind import Option, compatible, options
from fshard.rules.build import einsum_rule
from fshard.rules.check import check_rule
from fshard.rules.library.pointwise import is_elementwise
from fshard.rules.registry import localize, own_decomposition, rule_for, vacant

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
    "describe",
    "einsum_rule",
    "is_elementwise",
    "localize",
    "options",
    "own_decomposition",
    "rule_for",
    "unwrap",
    "vacant",
]
