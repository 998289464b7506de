"""The built-in rules, a family to a module.

Each module has a table of `RULES` and, for ops that take sizes as arguments, one of `LOWERINGS`.
A strategy without a handler must hold for any subset of its index, and together with any other
strategy of the same op on another axis.
"""

from collections.abc import Mapping

from fshard.compat.ops import Target
from fshard.rules.base import Lowering, Rule
from fshard.rules.library.embedding import (
    EMBEDDING_BAG_LOWERINGS,
    EMBEDDING_BAG_RULES,
    EMBEDDING_RULES,
    SEGMENTS_LOWERINGS,
    SEGMENTS_RULES,
)
from fshard.rules.library.indexing import INDEXING_RULES, SCATTER_RULES
from fshard.rules.library.layers import (
    ATTENTION_RULES,
    CONVOLUTION_LOWERINGS,
    CONVOLUTION_RULES,
    NORMS_LOWERINGS,
    NORMS_RULES,
    RECURRENT_RULES,
)
from fshard.rules.library.losses import LOSSES_LOWERINGS, LOSSES_RULES
from fshard.rules.library.matmul import MATMUL_LOWERINGS, MATMUL_RULES
from fshard.rules.library.pointwise import CHECKS_RULES, FACTORIES_LOWERINGS, FACTORIES_RULES, POINTWISE_RULES
from fshard.rules.library.reductions import REDUCTIONS_RULES, SCANS_LOWERINGS, SCANS_RULES, SOFTMAX_RULES
from fshard.rules.library.slicing import JOINING_LOWERINGS, JOINING_RULES, SLICING_LOWERINGS, SLICING_RULES
from fshard.rules.library.views import VIEWS_LOWERINGS, VIEWS_RULES

FAMILIES: Mapping[str, Mapping[Target, Rule]] = {
    "pointwise": POINTWISE_RULES,
    "reductions": REDUCTIONS_RULES,
    "scans": SCANS_RULES,
    "matmul": MATMUL_RULES,
    "views": VIEWS_RULES,
    "factories": FACTORIES_RULES,
    "slicing": SLICING_RULES,
    "joining": JOINING_RULES,
    "indexing": INDEXING_RULES,
    "scatter": SCATTER_RULES,
    "embedding": EMBEDDING_RULES,
    "embedding_bag": EMBEDDING_BAG_RULES,
    "segments": SEGMENTS_RULES,
    "softmax": SOFTMAX_RULES,
    "norms": NORMS_RULES,
    "losses": LOSSES_RULES,
    "convolution": CONVOLUTION_RULES,
    "attention": ATTENTION_RULES,
    "recurrent": RECURRENT_RULES,
    "checks": CHECKS_RULES,
}

RULES: Mapping[Target, Rule] = {op: rule for family in FAMILIES.values() for op, rule in family.items()}

LOWERINGS: Mapping[Target, Lowering] = {
    **SCANS_LOWERINGS,
    **MATMUL_LOWERINGS,
    **LOSSES_LOWERINGS,
    **VIEWS_LOWERINGS,
    **FACTORIES_LOWERINGS,
    **SLICING_LOWERINGS,
    **JOINING_LOWERINGS,
    **EMBEDDING_BAG_LOWERINGS,
    **SEGMENTS_LOWERINGS,
    **NORMS_LOWERINGS,
    **CONVOLUTION_LOWERINGS,
}
