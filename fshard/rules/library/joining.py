"""Joining, parting, padding, repeating and reordering."""

import math
from collections.abc import Sequence

from torch.distributed.tensor import Shard

from fshard.compat.ops import aten_op
from fshard.graph import Target
from fshard.rules.base import Entry, Factor, OpInfo, Spec, Strategy
from fshard.rules.build import (
    REPLICATED,
    Strategies,
    along,
    batched,
    moves,
    other_dims,
    table,
    uniform,
    wrap,
)
from fshard.rules.call import Call, Lowering, named, results
from fshard.rules.library.slicing import MAX_BLOCKS


def _end_to_end(whole: Spec, parts: Sequence[Spec], joined: int) -> list[tuple[Entry, tuple[Entry, ...]]]:
    """The entries of a tensor and of its parts. `cat` allows an empty 1-D part among any others."""
    found: list[tuple[Entry, tuple[Entry, ...]]] = [
        (Shard(dim), tuple(Shard(dim) if part.ndim == whole.ndim else REPLICATED for part in parts))
        for dim in range(whole.ndim)
        if dim != joined
    ]
    sizes = [part.shape[joined] if part.ndim == whole.ndim else 0 for part in parts]
    block = math.gcd(*sizes)
    if block and sum(sizes) <= block * max(MAX_BLOCKS, len(parts)):
        entries = tuple(Factor(joined, outer=size // block) if size else REPLICATED for size in sizes)
        found.append((Factor(joined, outer=sum(sizes) // block), entries))
    return found


def _cat(info: OpInfo) -> Strategies:
    (output,) = results(info)
    for whole, parts in _end_to_end(output, info.inputs, *wrap(named(info)["dim"], output.ndim)):
        yield Strategy(parts, (whole,))
    yield from moves(info)


def _split(info: OpInfo) -> Strategies:
    (source,) = info.inputs
    for whole, parts in _end_to_end(source, results(info), *wrap(named(info)["dim"], source.ndim)):
        yield Strategy((whole,), parts)
    yield from moves(info)


def _local_split(info: OpInfo) -> Call:
    dim = named(info)["dim"]
    sizes = [spec.local_shape[dim] for spec in results(info)]
    return aten_op("split_with_sizes"), (info.inputs[0], sizes, dim), {}


def _stack(info: OpInfo) -> Strategies:
    (output,) = results(info)
    (new,) = wrap(named(info)["dim"], output.ndim)
    yield from (uniform(info, Shard(dim), Shard(dim + (dim >= new))) for dim in range(output.ndim - 1))
    yield from moves(info)


def _unbind(info: OpInfo) -> Strategies:
    ndim = info.inputs[0].ndim
    (gone,) = wrap(named(info)["dim"], ndim)
    yield from (uniform(info, Shard(dim + (dim >= gone)), Shard(dim)) for dim in range(ndim - 1))
    yield from moves(info)


def _constant_pad(info: OpInfo) -> Strategies:
    args, ndim = named(info), info.inputs[0].ndim
    yield from other_dims(info, [ndim - 1 - k // 2 for k, amount in enumerate(args["pad"]) if amount])
    if args["value"] == 0:
        yield from moves(info)


def _flip(info: OpInfo) -> Strategies:
    yield from along("dims")(info)
    yield from moves(info)


def _roll(info: OpInfo) -> Strategies:
    """Without dimensions, it rolls the flattened tensor."""
    return _flip(info) if named(info)["dims"] else moves(info)


def _repeat(info: OpInfo) -> Strategies:
    repeats = named(info)["repeats"]
    added = len(repeats) - info.inputs[0].ndim
    for dim, count in enumerate(repeats[added:]):
        if count:
            yield uniform(info, Shard(dim), Factor(added + dim, outer=count))
    yield from moves(info)


def _triangle(info: OpInfo) -> Strategies:
    yield from batched(2)(info)
    yield from moves(info)


_SPLITS = "split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes"

RULES = table(
    {
        "cat": _cat,
        _SPLITS: _split,
        "stack": _stack,
        "unbind.int": _unbind,
        "constant_pad_nd": _constant_pad,
        "flip": _flip,
        "roll": _roll,
        "repeat": _repeat,
        "tril triu": _triangle,
    }
)

LOWERINGS: dict[Target, Lowering] = table({_SPLITS: _local_split})
