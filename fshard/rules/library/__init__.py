"""The built-in rules, a family to a module.

Each module has a table of `RULES` and, for ops that take sizes as arguments, one of `LOWERINGS`.
A strategy without a handler must hold for any subset of its index, and together with any other
strategy of the same op on another axis.
"""

from collections.abc import Mapping

from fshard.graph import Target
from fshard.rules.base import Rule
from fshard.rules.call import Lowering
from fshard.rules.library import (
    attention,
    checks,
    convolution,
    embedding,
    embedding_bag,
    factories,
    indexing,
    joining,
    losses,
    matmul,
    norms,
    pointwise,
    recurrent,
    reductions,
    scans,
    scatter,
    segments,
    slicing,
    softmax,
    views,
)

FAMILIES: Mapping[str, Mapping[Target, Rule]] = {
    "pointwise": pointwise.RULES,
    "reductions": reductions.RULES,
    "scans": scans.RULES,
    "matmul": matmul.RULES,
    "views": views.RULES,
    "factories": factories.RULES,
    "slicing": slicing.RULES,
    "joining": joining.RULES,
    "indexing": indexing.RULES,
    "scatter": scatter.RULES,
    "embedding": embedding.RULES,
    "embedding_bag": embedding_bag.RULES,
    "segments": segments.RULES,
    "softmax": softmax.RULES,
    "norms": norms.RULES,
    "losses": losses.RULES,
    "convolution": convolution.RULES,
    "attention": attention.RULES,
    "recurrent": recurrent.RULES,
    "checks": checks.RULES,
}

RULES: Mapping[Target, Rule] = {op: rule for family in FAMILIES.values() for op, rule in family.items()}

LOWERINGS: Mapping[Target, Lowering] = {
    **scans.LOWERINGS,
    **matmul.LOWERINGS,
    **losses.LOWERINGS,
    **views.LOWERINGS,
    **factories.LOWERINGS,
    **slicing.LOWERINGS,
    **joining.LOWERINGS,
    **embedding_bag.LOWERINGS,
    **segments.LOWERINGS,
    **norms.LOWERINGS,
    **convolution.LOWERINGS,
}
