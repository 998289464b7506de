"""The ops of `flex_attention`, which split over the batch, the heads and the queries.

A mod's operands are split with the scores wherever they vary along that dimension, and its indices are among
them. So no strategy needs to know which piece a rank holds.
"""

from collections.abc import Iterator
from typing import Any

from torch.distributed.tensor import Shard

from fshard.kernels.flex import COPY_BESIDE, FLEX_ATTENTION, FLEX_ATTENTION_BACKWARD, FLEX_BLOCK_COUNTS
from fshard.rules.base import Entry, OpInfo, Spec, Strategy, named
from fshard.rules.build import REPLICATED, SUM, Family, Strategies, batched, strategy

_HEADS, _QUERIES = 1, 2


def _beside(operand: Spec, dim: int) -> Entry:
    return REPLICATED if operand.shape[dim] == 1 else Shard(dim)


def _splits(info: OpInfo) -> Iterator[tuple[Shard, dict[str, Any]]]:
    """Yields the entry of the query, and those of all the arguments.

    Grouped queries have more heads than their keys, and are cut in proportion. One key head is shared.
    """
    args = named(info)
    for dim in (0, _HEADS, _QUERIES):
        shared = dim == _QUERIES or args["key"].shape[dim] == 1 < args["query"].shape[dim]
        entries: dict[str, Any] = dict.fromkeys(("query", "grad", "lse_grad", "out", "lse"), Shard(dim))
        entries |= dict.fromkeys(("key", "value"), REPLICATED if shared else Shard(dim))
        entries |= {
            name: [_beside(x, dim) for x in args[name]] for name in ("score_operands", "mask_operands")
        }
        yield Shard(dim), entries


def _attention(info: OpInfo) -> Strategies:
    return (strategy(info, query, **entries) for query, entries in _splits(info))


def _attention_backward(info: OpInfo) -> Strategies:
    for query, entries in _splits(info):
        learned = (entries["score_operands"][k] for k in named(info)["learned"])
        sources = (query, entries["key"], entries["value"], *learned)
        yield strategy(info, [SUM if entry is REPLICATED else entry for entry in sources], **entries)


def _block_counts(info: OpInfo) -> Strategies:
    for dim in (0, _HEADS):
        if info.inputs[dim].shape[dim] != 1:
            yield Strategy(tuple(_beside(x, dim) for x in info.inputs), (Shard(dim),))


FLEX = Family(
    rules={
        FLEX_ATTENTION: _attention,
        FLEX_ATTENTION_BACKWARD: _attention_backward,
        FLEX_BLOCK_COUNTS: _block_counts,
        COPY_BESIDE: batched(0),
    }
)
