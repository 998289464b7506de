"""The check, on every call, that a trace still describes what the step closes over."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from fshard.compat.tracing import is_wrapper_subclass, module_registries
from fshard.trace.scope.holders import ATOMS, CONTAINERS, Holder
from fshard.trace.scope.reach import Reach


def _kind(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.dtype, x.is_contiguous() or x.stride(), x.requires_grad


def _size(item: Any) -> int | None:
    """A dict's numbers and strings don't count, since adding one moves no other entry."""
    if isinstance(item, dict):
        return sum(not isinstance(entry, ATOMS) for entry in dict.values(item))
    return len(item) if isinstance(item, CONTAINERS) else None


def _ancestors(holders: Iterable[Holder]) -> list[Holder]:
    found: dict[int, Holder] = {}
    for holder in holders:
        parent = holder.parent
        while parent is not None and id(parent) not in found:
            found[id(parent)], parent = parent, parent.parent
    return list(found.values())


def validity(reach: Reach, tensors: Sequence[tuple[Tensor, list[Holder]]]) -> Callable[[], bool]:
    """For the tensors that the graph reads, each with all its holders: the step may read any of them."""
    modules, modes = list(reach.modules), list(reach.modes)
    links = [(place, module) for module in modules for place in reach.holders_of(module)]
    kinds = [(holders[0], _kind(tensor), tensor.is_meta) for tensor, holders in tensors]
    twins = [(holders[0], other) for _, holders in tensors for other in holders[1:]]
    sizes = []
    for parent in _ancestors([*(place for place, _ in links), *(h for _, hs in tensors for h in hs)]):
        item = parent.read()
        if (size := _size(item)) is not None:
            sizes.append((parent, size))
        if not isinstance(item, (type, nn.Module)):
            twins += [(parent, other) for other in reach.holders_of(item) if other is not parent]
    registries = [table for module in modules for table in module_registries(module)]
    empty, filled = [table for table in registries if not table], [table for table in registries if table]
    keys = list(chain.from_iterable(filled))

    def still_valid() -> bool:
        if any(place.read() is not module for place, module in links):
            return False
        if [module.training for module in modules] != modes:
            return False
        if any(empty) or list(chain.from_iterable(filled)) != keys:
            return False
        for holder, kind, was_meta in kinds:
            now = holder.read()
            if not isinstance(now, Tensor) or is_wrapper_subclass(now) or _kind(now) != kind:
                return False
            if now.is_meta and not was_meta:  # a trace of a meta tensor is only for plans, and stays good
                return False
        if any(one.read() is not other.read() for one, other in twins):
            return False
        return all(_size(holder.read()) == size for holder, size in sizes)

    return still_valid
