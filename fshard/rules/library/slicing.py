"""Rules for slicing, joining, padding, repeating and reordering."""

from collections.abc import Sequence

from torch.distributed.tensor import Shard

from fshard.compat.ops import aten_op
from fshard.ir.sizes import Window, gcd, is_symbolic
from fshard.rules.base import Call, Entry, Factor, OpInfo, Spec, Strategy, changed, named, results
from fshard.rules.build import (
    REPLICATED,
    Family,
    Strategies,
    along,
    aten_set,
    batched,
    local_shape,
    moves,
    other_dims,
    sized,
    uniform,
    wrap,
)
from fshard.rules.library.sequence import shift

_MAX_BLOCKS = 16
"""Blocks of a dimension are each split alike only if they are few: more would scatter the pieces."""

_TAKES = aten_set("slice.Tensor select.int")


def _is_at_most(blocks: int, most: int) -> bool:
    return not is_symbolic(blocks) and blocks <= most


def _sides(info: OpInfo) -> tuple[Spec, Spec]:
    """Returns the whole tensor and the part of it."""
    (output,) = results(info)
    return (info.inputs[0], output) if info.op in _TAKES else (output, info.inputs[-1])


def _relating(info: OpInfo, whole: Entry, part: Entry) -> Strategy:
    if info.op in _TAKES:
        return Strategy((whole,), (part,))
    return Strategy((*(whole for _ in info.inputs[1:]), part), (whole,))


def _window(info: OpInfo) -> tuple[int, Window]:
    """Returns the dimension that is sliced, and the indices of it that are taken."""
    args, (whole, _) = named(info), _sides(info)
    (dim,) = wrap(args["dim"], whole.ndim)
    return dim, Window.of(whole.shape[dim], args["start"], args["end"], args["step"])


def _slice(info: OpInfo) -> Strategies:
    (dim, taken), (whole, part) = _window(info), _sides(info)
    if part.shape != (*whole.shape[:dim], taken.length, *whole.shape[dim + 1 :]):
        return
    yield from other_dims(info, [dim])
    size = whole.shape[dim]
    if taken.length and taken.step == 1:
        block = gcd(size, taken.start, taken.length)
        if _is_at_most(size // block, _MAX_BLOCKS):
            yield _relating(info, Factor(dim, outer=size // block), Factor(dim, outer=taken.length // block))
    elif taken.length and taken.length * taken.step == size:
        yield _relating(info, Factor(dim, inner=taken.step), Shard(dim))
    yield from shift(info)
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

SLICING = Family(
    rules={_SLICES: _slice, "select.int select_backward select_scatter": _select},
    lowerings={_SLICES: _local_slice, "select_backward": sized},
)


def _end_to_end(whole: Spec, parts: Sequence[Spec], joined: int) -> list[tuple[Entry, tuple[Entry, ...]]]:
    """Returns the entries of a tensor and of its parts. `cat` allows an empty 1-D part among any others."""
    found: list[tuple[Entry, tuple[Entry, ...]]] = [
        (Shard(dim), tuple(Shard(dim) if part.ndim == whole.ndim else REPLICATED for part in parts))
        for dim in range(whole.ndim)
        if dim != joined
    ]
    sizes = [part.shape[joined] if part.ndim == whole.ndim else 0 for part in parts]
    block = gcd(*sizes)
    if block and _is_at_most(sum(sizes) // block, max(_MAX_BLOCKS, len(parts))):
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
    yield from shift(info)
    if args["value"] == 0:
        yield from moves(info)


def _flip(info: OpInfo) -> Strategies:
    yield from along("dims")(info)
    yield from moves(info)


def _roll(info: OpInfo) -> Strategies:
    """Splits the dimensions that aren't rolled. If none is named, the flattened tensor is."""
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

JOINING = Family(
    rules={
        "cat": _cat,
        _SPLITS: _split,
        "stack": _stack,
        "unbind.int": _unbind,
        "constant_pad_nd": _constant_pad,
        "flip": _flip,
        "roll": _roll,
        "repeat": _repeat,
        "tril triu": _triangle,
    },
    lowerings={_SPLITS: _local_split},
)
