"""Slices and selections, and the ops that put them back."""

import math

from torch.distributed.tensor import Shard

from fshard.graph import Target
from fshard.rules.base import Entry, Factor, OpInfo, Spec, Strategy
from fshard.rules.build import Strategies, local_shape, moves, other_dims, sized, table, wrap
from fshard.rules.call import Call, Lowering, changed, named, results

MAX_BLOCKS = 16
"""Blocks of a dimension are each split alike only if they are few: more would scatter the pieces."""

_TAKES = table({"slice.Tensor select.int": None})


def _sides(info: OpInfo) -> tuple[Spec, Spec]:
    """The whole tensor and the part of it."""
    (output,) = results(info)
    return (info.inputs[0], output) if info.op in _TAKES else (output, info.inputs[-1])


def _relating(info: OpInfo, whole: Entry, part: Entry) -> Strategy:
    if info.op in _TAKES:
        return Strategy((whole,), (part,))
    return Strategy((*(whole for _ in info.inputs[1:]), part), (whole,))


def _window(info: OpInfo) -> tuple[int, range]:
    """The dimension that is sliced, and the indices of it that are taken."""
    args, (whole, _) = named(info), _sides(info)
    (dim,) = wrap(args["dim"], whole.ndim)
    return dim, range(whole.shape[dim])[args["start"] : args["end"] : args["step"]]


def _slice(info: OpInfo) -> Strategies:
    (dim, taken), (whole, part) = _window(info), _sides(info)
    if part.shape != (*whole.shape[:dim], len(taken), *whole.shape[dim + 1 :]):
        return
    yield from other_dims(info, [dim])
    size = whole.shape[dim]
    if taken and taken.step == 1:
        block = math.gcd(size, taken.start, len(taken))
        if size <= block * MAX_BLOCKS:
            yield _relating(info, Factor(dim, outer=size // block), Factor(dim, outer=len(taken) // block))
    elif taken and len(taken) * taken.step == size:
        yield _relating(info, Factor(dim, inner=taken.step), Shard(dim))
    yield from moves(info)


def _local_slice(info: OpInfo) -> Call:
    (dim, taken), (whole, part) = _window(info), _sides(info)
    changes: dict[str, object] = {"input_sizes": local_shape(info)} if "input_sizes" in named(info) else {}
    size, held = whole.shape[dim], whole.local_shape[dim]
    if held != size and taken.step == 1:
        start = taken.start * held // size
        changes |= {"start": start, "end": start + part.local_shape[dim]}
    elif held != size:
        changes |= {"start": taken.start, "end": held}
    return changed(info, **changes)


def _select(info: OpInfo) -> Strategies:
    whole, part = _sides(info)
    (used,) = wrap(named(info)["dim"], whole.ndim)
    if part.shape == whole.shape[:used] + whole.shape[used + 1 :]:
        yield from (_relating(info, Shard(dim + (dim >= used)), Shard(dim)) for dim in range(part.ndim))
        yield from moves(info)


_SLICES = "slice.Tensor slice_backward slice_scatter"

RULES = table({_SLICES: _slice, "select.int select_backward select_scatter": _select})

LOWERINGS: dict[Target, Lowering] = table({_SLICES: _local_slice, "select_backward": sized})
