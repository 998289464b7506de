"""What an op does besides computing its results, and so what a pass may do with it."""

import enum
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from fshard.compat.ops import Target, is_op, schema_of

_KNOWN_NAMESPACES = ("aten", "prims", "fshard")
_CHECKS = ("_assert_async", "_linalg_check_errors", "carry_on", "end_loop")  # and what else must happen
_LOOPS = ("begin_loop", "carry", "total")
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute", "axis_index")
_DISPATCHES = ("exchange_counts", "exchange_rows")


class _Freedoms(NamedTuple):
    merge: bool  # with an equal op on the same inputs
    drop: bool  # if nothing reads its results
    hoist: bool  # out of the step, to run once, if its inputs are constants
    repeat: bool  # in the backward pass, in place of keeping its results
    reorder: bool = True  # with others of its effect


class Effect(enum.Enum):
    """An op's effect. A pass asks `effect.may` before it merges, drops, hoists or repeats the op."""

    PURE = _Freedoms(merge=True, drop=True, hoist=True, repeat=True)
    # Fused attention with dropout. Each has a seed of its own, which a repeat of it gets too.
    DRAWS = _Freedoms(merge=False, drop=True, hoist=False, repeat=True)
    # A step in dequantizing a weight. Each reader has its own, so that the result is never kept.
    UNPACKS = _Freedoms(merge=False, drop=True, hoist=True, repeat=True)
    CHECKS = _Freedoms(merge=True, drop=False, hoist=False, repeat=False)
    # Every rank runs the same passes on the same graph, so they merge, drop and repeat the same ones.
    COMMUNICATES = _Freedoms(merge=True, drop=True, hoist=False, repeat=True)
    LOOPS = _Freedoms(merge=False, drop=True, hoist=False, repeat=False)  # its result depends on other trips
    UNKNOWN = _Freedoms(merge=False, drop=False, hoist=False, repeat=False, reorder=False)
    NOTES = _Freedoms(merge=False, drop=False, hoist=False, repeat=False)  # a tap: see `ir/taps.py`

    def __init__(self, *freedoms: bool) -> None:
        self.may = _Freedoms(*freedoms)


def effect_of(target: Target, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Effect:
    """Returns the effect of a call. That of a custom op is unknown, unless it is tagged as pointwise.

    >>> effect_of(torch.ops.aten.relu.default, (), {}).name
    'PURE'
    """
    effect, has_dropout = _effect_of(target)
    return Effect.DRAWS if has_dropout and schema_of(target).bind(args, kwargs)["dropout_p"] else effect


def is_seeded(target: Target) -> bool:
    """Returns whether the op says that it draws from a generator."""
    return is_op(target) and torch.Tag.nondeterministic_seeded in schema_of(target).tags


@lru_cache(maxsize=4096)
def _effect_of(target: Target) -> tuple[Effect, bool]:
    """Returns the op's effect without dropout, and whether it takes a dropout rate."""
    if not is_op(target):  # fshard's own formula, where ATen has no functional op
        return Effect.PURE, False
    schema = schema_of(target)
    if schema.namespace not in _KNOWN_NAMESPACES:
        effect = (
            Effect.PURE if torch.Tag.pointwise in schema.tags and not is_seeded(target) else Effect.UNKNOWN
        )
    elif schema.namespace == "fshard" and schema.name in (*_COLLECTIVES, *_DISPATCHES):
        effect = Effect.COMMUNICATES
    elif schema.namespace == "fshard" and schema.name in _LOOPS:
        effect = Effect.LOOPS
    else:
        effect = Effect.CHECKS if schema.name in _CHECKS else Effect.PURE
    return effect, "dropout_p" in schema.arguments
