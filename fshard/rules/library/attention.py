"""Fused attention, split by batch or by heads. Tensors are [batch, heads, positions, features]."""

from collections.abc import Iterator

from torch.distributed.tensor import Shard

from fshard.compat.attention import KERNELS
from fshard.graph import Target
from fshard.kernels import ATTENTION, ATTENTION_BACKWARD, ATTENTION_BIAS
from fshard.rules.base import Entry, OpInfo, Rule, Spec
from fshard.rules.build import REPLICATED, SUM, Strategies, aligned, strategy
from fshard.rules.call import named
from fshard.rules.library.pointwise import pointwise

_LIKE_QUERY = ("query", "out", "logsumexp", "grad_out", "grad_out_")


def _splits(info: OpInfo) -> Iterator[tuple[Shard, Entry, dict[str, Entry]]]:
    """The entry of the query, that of the keys and values, and those of all the arguments.

    Grouped queries have more heads than their keys, and are cut in proportion. One key head is shared.
    """
    args = named(info)
    query, key, value = args["query"], args["key"], args["value"]
    if query.ndim != 4 or key.shape[:2] != value.shape[:2]:
        return
    scores = (*query.shape[:3], key.shape[2])
    for dim in (0, 1):
        shared = key.shape[dim] == 1 < query.shape[dim]
        if shared and dim == 0:
            continue
        keys = REPLICATED if shared else Shard(dim)
        masks = {name: aligned(args.get(name), scores, dim) for name in ("attn_mask", "attn_bias")}
        yield (
            Shard(dim),
            keys,
            {**dict.fromkeys(_LIKE_QUERY, Shard(dim)), "key": keys, "value": keys, **masks},
        )


def _forward(info: OpInfo) -> Strategies:
    if not named(info).get("return_debug_mask"):
        for query, _, inputs in _splits(info):
            outputs = [query if k < 2 else REPLICATED for k in range(len(info.outputs))]
            yield strategy(info, outputs, **inputs)


def _backward(info: OpInfo) -> Strategies:
    for query, keys, inputs in _splits(info):
        grads = [SUM if entry is REPLICATED else entry for entry in (keys, keys, inputs["attn_bias"])]
        yield strategy(info, (query, *grads), **inputs)


def _bias(info: OpInfo) -> Strategies:
    """Whether a mask hides anything is a question about whole rows and columns."""
    return (s for s in pointwise(info) if s.outputs[0] in (Shard(0), Shard(1)))


_PAIRS = (*KERNELS.values(), (ATTENTION, ATTENTION_BACKWARD))
_FORWARD: dict[Target, Rule] = {forward: _forward for forward, _ in _PAIRS}
RULES = _FORWARD | {backward: _backward for _, backward in _PAIRS} | {ATTENTION_BIAS: _bias}


def is_opaque(info: OpInfo, output: Spec) -> bool:
    """Whether this result is a kernel's note to its own backward op, such as a dropout seed.

    Each rank has its own. It is called replicated so that nothing ever moves it.
    """
    return info.op in _FORWARD and output in info.outputs[2:]
