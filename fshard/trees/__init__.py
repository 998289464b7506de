"""Pytrees. Dicts keep their order, `None` is a leaf, and dataclasses and mappings are containers.

In: any Python object. Out: its leaves, and a `Structure` that rebuilds it. A quantized
weight is one leaf, until `packed.py` takes it apart. May import: `errors` and `compat`.
"""

from fshard.trees.opaque import holds_tensor, refuse_opaque, tensors_in
from fshard.trees.packed import flatten_parts, is_packed
from fshard.trees.structure import (
    Path,
    Structure,
    broadcast_prefix,
    combine,
    flatten,
    leaves_like,
    one_level,
    partition,
    tree_leaves,
    tree_map,
    without_addresses,
)

__all__ = [
    "Path",
    "Structure",
    "broadcast_prefix",
    "combine",
    "flatten",
    "flatten_parts",
    "holds_tensor",
    "is_packed",
    "leaves_like",
    "one_level",
    "partition",
    "refuse_opaque",
    "tensors_in",
    "tree_leaves",
    "tree_map",
    "without_addresses",
]
