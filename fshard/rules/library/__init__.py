"""The built-in rules, in families of related ops.

To add a rule, add a line to a family's `rules`, such as `"mv": einsum_rule("mk,k->m")`. If the op's arguments
hold global sizes, add one to its `lowerings` that makes them local.

A strategy without a handler must hold for any subset of its index, and together with any other strategy of
the same op on another axis. May import: `rules.base`, `rules.build` and the folders before `rules`.
"""

from collections.abc import Mapping

from fshard.compat.ops import Target
from fshard.rules.base import Lowering, Rule
from fshard.rules.library import (
    embedding,
    experts,
    flex,
    indexing,
    layers,
    losses,
    matmul,
    pointwise,
    reductions,
    slicing,
    views,
)

_FAMILIES = {
    "pointwise": pointwise.POINTWISE,
    "reductions": reductions.REDUCTIONS,
    "scans": reductions.SCANS,
    "matmul": matmul.MATMULS,
    "experts": experts.EXPERTS,
    "views": views.VIEWS,
    "factories": pointwise.FACTORIES,
    "slicing": slicing.SLICING,
    "joining": slicing.JOINING,
    "indexing": indexing.INDEXING,
    "scatter": indexing.SCATTERS,
    "embedding": embedding.EMBEDDINGS,
    "embedding_bag": embedding.BAGS,
    "segments": embedding.SEGMENTS,
    "softmax": reductions.SOFTMAX,
    "norms": layers.NORMS,
    "losses": losses.LOSSES,
    "convolution": layers.CONVOLUTIONS,
    "attention": layers.ATTENTION_KERNELS,
    "flex_attention": flex.FLEX,
    "recurrent": layers.RECURRENT,
    "checks": pointwise.CHECKS,
}

FAMILIES: Mapping[str, Mapping[Target, Rule]] = {name: family.rules for name, family in _FAMILIES.items()}
RULES: Mapping[Target, Rule] = {op: rule for rules in FAMILIES.values() for op, rule in rules.items()}
LOWERINGS: Mapping[Target, Lowering] = {
    op: lower for family in _FAMILIES.values() for op, lower in family.lowerings.items()
}
