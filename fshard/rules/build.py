"""The vocabulary that the built-in rules are written in."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import Partial, Replicate, Shard

from fshard.compat.ops import find_op, parameters
from fshard.graph import Target, find
from fshard.layout import Shape
from fshard.rules.base import Entry, Handler, OpInfo, Rule, Spec, Strategy
from fshard.rules.call import Call, changed, named, results

T = TypeVar("T")
Strategies = Iterator[Strategy]

REPLICATED = Replicate()
SUM, MAX, MIN = Partial(), Partial("max"), Partial("min")


def table(entries: Mapping[str, T]) -> dict[Target, T]:
    """A table by op, from one by space-separated ATen names. Ops that this torch lacks are left out."""
    return {op: value for names, value in entries.items() for name in names.split() if (op := find_op(name))}


def strategy(
    info: OpInfo,
    outputs: Entry | Sequence[Entry],
    handler: Handler | None = None,
    /,
    **inputs: Entry | Sequence[Entry],
) -> Strategy:
    """A strategy from entries by argument name. Other tensors are replicated; absent ones are skipped.

    One entry stands for all the tensors of a list, or for all the outputs.
    """
    entries: list[Entry] = []
    for name, value in (*zip(parameters(info.op), info.args, strict=False), *info.kwargs.items()):
        given = inputs.get(name, REPLICATED)
        entries += given if isinstance(given, Sequence) else [given for _ in find((value,), Spec)]
    wanted = outputs if isinstance(outputs, Sequence) else [outputs] * len(info.outputs)
    present = (entry for entry, spec in zip(wanted, info.outputs, strict=False) if spec is not None)
    return Strategy(tuple(entries), tuple(present), handler)


def uniform(info: OpInfo, inputs: Entry, outputs: Entry | None = None) -> Strategy:
    """The same entry for every input, and the same (by default, that one) for every output."""
    return Strategy((inputs,) * len(info.inputs), (outputs or inputs,) * len(results(info)))


def broadcast(shapes: Iterable[Shape]) -> Shape:
    return tuple(torch.broadcast_shapes(*shapes))


def aligned(spec: Spec | None, shape: Shape, dim: int) -> Entry:
    """The entry of a tensor that is broadcast to `shape`, when that is split on `dim`."""
    if spec is None:
        return REPLICATED
    own = dim - len(shape) + spec.ndim
    return Shard(own) if own >= 0 and spec.shape[own] == shape[dim] else REPLICATED


def wrap(dims: int | Sequence[int], ndim: int) -> list[int]:
    """Dimensions counted from the front."""
    return [dim % max(ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims)]


def other_dims(info: OpInfo, used: Collection[int]) -> Strategies:
    """Split all the tensors alike, on any dimension that the op doesn't use."""
    return (uniform(info, Shard(dim)) for dim in range(info.inputs[0].ndim) if dim not in used)


def along(argument: str) -> Rule:
    """The rule of an op that works along the dimensions that this argument names."""
    return lambda info: other_dims(info, wrap(named(info)[argument], info.inputs[0].ndim))


def batched(trailing: int) -> Rule:
    """The rule of an op that works on the last `trailing` dimensions."""
    return lambda info: (uniform(info, Shard(dim)) for dim in range(info.inputs[0].ndim - trailing))


def keeps_sums(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether converting addends, and then summing them, is as good as converting their sum."""
    if source == target:
        return source != torch.bool
    inexact = all(dtype.is_floating_point or dtype.is_complex for dtype in (source, target))
    return inexact and target.itemsize > source.itemsize > 1 and torch.promote_types(source, target) == target


def linear(info: OpInfo, *names: str) -> Strategies:
    """Pass on a pending sum that is in all the named arguments (by default, in all) at once."""
    return _passing(info, SUM, names, keeps_sums)


def moves(info: OpInfo, *names: str) -> Strategies:
    """Pass any pending reduction through an op that only moves the named arguments' elements."""
    yield from linear(info, *names)
    for kind in (MAX, MIN):
        yield from _passing(info, kind, names, lambda old, new: old == new and not new.is_complex)


def _passing(
    info: OpInfo, kind: Partial, names: Sequence[str], exact: Callable[[torch.dtype, torch.dtype], bool]
) -> Strategies:
    found = strategy(info, kind, **dict.fromkeys(names, kind)) if names else uniform(info, kind)
    pending = [spec for spec, entry in zip(info.inputs, found.inputs, strict=True) if entry is kind]
    if pending and all(exact(spec.dtype, out.dtype) for spec in pending for out in results(info)[:1]):
        yield found


def local_shape(info: OpInfo) -> list[int]:
    """The shape of this rank's piece of the first result."""
    return list(results(info)[0].local_shape)


def is_whole(spec: Spec) -> bool:
    return spec.local_shape == spec.shape


def sized(info: OpInfo) -> Call:
    """The lowering of an op that is told the shape of its result."""
    name = next(name for name in ("input_sizes", "input_size", "size") if name in parameters(info.op))
    return changed(info, **{name: local_shape(info)})


def on_contiguous(op: Target, *args: Any, **kwargs: Any) -> Any:
    return op(*(x.contiguous() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)


def contiguous(call: Call) -> Call:
    op, args, kwargs = call
    return on_contiguous, (op, *args), kwargs


def unstrided(info: OpInfo) -> Call:
    """The lowering of a kernel that refuses strided tensors, or reads them as if they were not."""
    return contiguous(changed(info))
