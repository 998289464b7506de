"""Ops that make a tensor from nothing. Each rank makes only its own piece.

The trace spells `zeros`, `ones`, `empty` and their kin as `full`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Shard

from fshard.compat.ops import aten_op
from fshard.graph import Target
from fshard.layout import Spans
from fshard.rules.base import OpInfo, Strategy
from fshard.rules.build import Strategies, is_whole, sized, table
from fshard.rules.call import Call, Lowering, changed, named, results


def _any_piece(info: OpInfo) -> Strategies:
    return (Strategy((), (Shard(dim),)) for dim in range(results(info)[0].ndim))


def arange_piece(spans: Spans, *args: Any, **kwargs: Any) -> Tensor:
    """Parts of a whole range, which round as it does."""
    whole = torch.arange(*args, **kwargs)
    return torch.cat([whole[:0], *(whole[start:stop] for start, stop in spans)])


def _arange(info: OpInfo) -> Call:
    (output,), args = results(info), named(info)
    if output.held is None or is_whole(output):
        return changed(info)
    start, step, (spans,) = args.get("start", 0), args.get("step", 1), output.held
    options = {name: args[name] for name in ("layout", "device", "pin_memory")} | {"dtype": output.dtype}
    if len(spans) == 1 and output.dtype == torch.int64 and isinstance(start + step, int):
        first, last = (start + step * index for index in spans[0])
        return aten_op("arange.start_step"), (first, last, step), options
    return arange_piece, (spans, start, args["end"], step), {"dtype": output.dtype, "device": args["device"]}


_RANGES = "arange arange.start arange.start_step"

RULES = table({f"full {_RANGES}": _any_piece})
LOWERINGS: dict[Target, Lowering] = table({"full": sized, _RANGES: _arange})
