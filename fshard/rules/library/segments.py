"""`segment_reduce`. The segments lie along `axis`, the last dimension of their lengths or offsets."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Partial, Shard

from fshard.graph import Target
from fshard.layout import Spans
from fshard.rules.base import OpInfo
from fshard.rules.build import MAX, MIN, SUM, Strategies, strategy, table, uniform, wrap
from fshard.rules.call import Call, Lowering, changed, named
from fshard.rules.library.offsets import local_offsets, require

EXTREMES = {"max": MAX, "amax": MAX, "min": MIN, "amin": MIN}
_ACCUMULATED = {"sum": SUM, "prod": Partial("product")}


def _axis(info: OpInfo) -> int:
    args = named(info)
    return wrap(args["axis"], args["data"].ndim)[0]


def _other_dims(info: OpInfo) -> Strategies:
    axis = _axis(info)
    yield from (uniform(info, Shard(dim)) for dim in range(axis))
    for entry in map(Shard, range(axis + 1, named(info)["data"].ndim)):
        yield strategy(info, entry, data=entry, grad=entry, output=entry)


def _forward(info: OpInfo) -> Strategies:
    """A mean, and an `initial` value that must count only once, are rewritten."""
    args = named(info)
    yield from _other_dims(info)
    kinds = EXTREMES | (_ACCUMULATED if args["initial"] is None else {})
    if args["reduce"] in kinds:
        yield strategy(info, kinds[args["reduce"]], data=Shard(_axis(info)))


def _backward(info: OpInfo) -> Strategies:
    yield from _other_dims(info)
    if named(info)["reduce"] == "sum":
        yield strategy(info, Shard(_axis(info)), data=Shard(_axis(info)))


def on_own_elements(op: Target, held: Spans, count: int, *args: Any, **kwargs: Any) -> Any:
    lengths: Tensor | None = kwargs.pop("lengths", None)
    offsets: Tensor | None = kwargs.pop("offsets", None)
    if offsets is None:
        assert lengths is not None
        offsets = F.pad(lengths.cumsum(-1), (1, 0))
        if len(args) == 2 and not kwargs.get("unsafe"):  # only the forward op checks
            valid = (lengths >= 0) & (offsets[..., -1:] == count)
            require(valid, "segment_reduce's lengths must not be negative, and must sum to data.size(axis).")
    return op(*args, offsets=local_offsets(offsets, held), **kwargs)


def _lowered(info: OpInfo) -> Call:
    data, axis = named(info)["data"], _axis(info)
    op, args, kwargs = changed(info, axis=axis)
    if data.local_shape[axis] == data.shape[axis]:
        return op, args, kwargs
    return on_own_elements, (op, data.held[axis], data.shape[axis], *args), kwargs


RULES = table({"segment_reduce": _forward, "_segment_reduce_backward": _backward})

LOWERINGS: dict[Target, Lowering] = dict.fromkeys(RULES, _lowered)
