"""The multiplications and additions of the ops that arithmetic bounds. Memory traffic bounds the rest."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fshard.graph import Target, packet_of
from fshard.rules.call import by_name

aten = torch.ops.aten

_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1, aten.addbmm: 1}  # the left operand


def flops(target: Target, args: Sequence[Any], kwargs: Mapping[str, Any], numel: int) -> float:
    """For a call on anything that has shapes, whose first result has `numel` elements."""
    packet = packet_of(target)
    if packet is None:
        return 0.0
    if packet in _PRODUCTS:
        left, right = args[_PRODUCTS[packet] : _PRODUCTS[packet] + 2]
        return 2.0 * math.prod(left.shape) * int(right.shape[-1])
    if packet is aten.convolution:
        x, weight, transposed = args[0], args[1], args[6]
        return 2.0 * (math.prod(x.shape) if transposed else numel) * int(math.prod(weight.shape[1:]))
    if packet is aten.convolution_backward:
        grad, x, weight, transposed, wanted = args[0], args[1], args[2], args[7], args[10]
        each = 2.0 * math.prod((x if transposed else grad).shape) * math.prod(weight.shape[1:])
        return float(each * sum(wanted[:2]))
    if "scaled_dot_product" in packet.__name__:
        return _attention(by_name(target, args, kwargs), backward="backward" in packet.__name__)
    return 0.0


def _attention(named: Mapping[str, Any], backward: bool) -> float:
    """A fused kernel has two products, and five going back. It skips the blocks that a causal mask hides."""
    query, key, value = (named[name].shape for name in ("query", "key", "value"))
    scores = math.prod(query[:-1]) * key[-2]
    depth = 3 * query[-1] + 2 * value[-1] if backward else query[-1] + value[-1]
    return float(2 * scores * depth / (2 if named.get("is_causal") else 1))
