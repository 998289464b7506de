"""Tracks the mesh axes along which each tensor inside `shard_map` may differ between ranks.

A draw that is shaped like a tensor differs along the same axes, so dropout is fresh on each shard and
equal on replicas. One that is made from a shape alone differs along every axis that splits an argument.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from fshard.compat.ops import Schema
from fshard.compat.tensors import storage_id
from fshard.ir.graph import find, find_in_call

Axes = frozenset[tuple[str, int]]  # names and sizes

_AGREE = frozenset({"all_reduce", "all_gather"})
_DIFFER = frozenset({"reduce_scatter", "all_to_all", "permute", "axis_index"})


class Variance:
    def __init__(self) -> None:
        self.in_use = False  # until then, no call needs to be noted
        self._axes: dict[int, Axes] = {}  # by storage
        self._entered: Axes = frozenset()

    @staticmethod
    def is_changed_by(schema: Schema) -> bool:
        """Returns whether the op can make a tensor differ between ranks."""
        return schema.namespace == "fshard" and schema.name in ("enter", *_DIFFER)

    def of_draw(self, like: list[Tensor]) -> Axes:
        """Returns the axes along which a draw differs: as its operands do, or else all that are split."""
        return self._of(like) if like else self._entered

    def note(self, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Notes the axes of a call's results."""
        name = schema.name if schema.namespace == "fshard" else ""
        if not (self._axes or name):
            return
        axes = self._of(find_in_call(args, kwargs, Tensor))
        if name == "enter":
            split = {(axis, size) for axis, dim, size in zip(*args[1:4], strict=True) if dim >= 0}
            axes, self._entered = axes | split, self._entered | split
        elif name == "leave":
            left = set(zip(args[1], args[3], strict=True))
            axes, self._entered = axes - left, self._entered - left
        elif name in _AGREE | _DIFFER:
            axis = {args[:2] if name == "axis_index" else args[1:3]}
            axes = axes - axis if name in _AGREE else axes | axis
        if axes:
            for tensor in find([result], Tensor):
                self._axes[storage_id(tensor)] = axes | self._of([tensor])

    def _of(self, tensors: Iterable[Tensor]) -> Axes:
        return frozenset().union(*(self._axes.get(storage_id(tensor), ()) for tensor in tensors))
