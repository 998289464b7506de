"""Decides which sizes of a step's batch to make symbolic: those that have changed, or are sure to.

All that it goes by is equal on all ranks, since they see the same global shapes and share their outcomes.
"""

import math
from collections import Counter
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fshard.capture.signature import Signature, StepFunction
from fshard.ir import Shape
from fshard.ir.sizes import Symbols
from fshard.ir.trace import Leaf
from fshard.policy import Policy

Dim = tuple[int, int]
"""A leaf's number, and one of its dimensions."""
Groups = Sequence[Sequence[Dim]]
"""The dimensions of each symbol."""

_PATIENCE = 2  # compilations that pin a size, or fail, before its symbol is left out


class WithChangingSizes:
    """A step that says which sizes will change, so that its first trace serves them all, however they grow.

    `names` gives those of a leaf, by dimension. Equal sizes with one name share a symbol.
    """

    def __init__(self, fn: Callable[..., Any], names: Callable[[Leaf], Mapping[int, Hashable]]) -> None:
        self.fn, self.names, self.__name__ = fn, names, fn.__name__

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args)


def declared_sizes(signature: Signature, function: StepFunction) -> dict[Dim, Hashable]:
    """Returns the name of each size that the step says will change."""
    if not isinstance(fn := function.fn, WithChangingSizes):
        return {}
    return {(i, dim): name for i, leaf in enumerate(signature.leaves) for dim, name in fn.names(leaf).items()}


def without_sizes(signature: Signature, function: StepFunction) -> Hashable:
    """Returns a key that is equal for calls that differ only in the sizes of what is not a parameter."""
    leaves = (
        (leaf.dtype, leaf.requires_grad, leaf.shape if leaf.arg in function.params else len(leaf.shape))
        for leaf in signature.leaves
    )
    return signature.structure, signature.statics, signature.modes, tuple(leaves)


class History:
    """The sizes that the batch has had, over the calls that needed a compilation and are otherwise alike."""

    def __init__(self, signature: Signature, declared: Mapping[Dim, Hashable]) -> None:
        self.declared = declared
        self._first = self._sizes = _sizes_of(signature)
        self._labels = {**self._first, **declared}  # equal for dimensions that have always been equal
        self._changed = set(declared)
        self._pins: Counter[Dim | None] = Counter()  # under None, of the counts that the step reads
        self._failures = self._compilations = 0
        self._searched: list[tuple[Policy, Mapping[Dim, int]]] = []
        self.obstacle = ""  # why a compilation has served only one size, if one has

    def changing(self, signature: Signature) -> Groups:
        """Notes a call's sizes, and returns the dimensions to make symbolic."""
        self._sizes, self._compilations = _sizes_of(signature), self._compilations + 1
        if self._compilations.bit_count() == 1:  # sizes may have been pinned by chance, so try now and then
            self._pins, self._failures = self._pins & Counter(self._pins.keys()), min(self._failures, 1)
        groups: dict[tuple[Hashable, int], list[Dim]] = {}
        for dim, size in self._sizes.items():
            groups.setdefault((self._labels[dim], size), []).append(dim)
            if size != self._first[dim]:
                self._changed.add(dim)
        self._labels = {dim: label for label, group in enumerate(groups.values()) for dim in group}
        return [
            group
            for (_, size), group in groups.items()
            if size > 1 and group[0] in self._changed and self._pins[group[0]] < _PATIENCE
        ]

    def is_worth_trying(self, groups: Groups, counts_changed: bool) -> bool:
        """Returns whether a symbolic compilation may serve more than this call."""
        gains = bool(groups) or (counts_changed and self._pins[None] < _PATIENCE)
        return gains and self._failures < _PATIENCE

    def note_failure(self, cause: str) -> None:
        """Counts a call that could be compiled only at fixed sizes."""
        self._failures, self.obstacle = self._failures + 1, f"it fails with symbolic sizes ({cause})"

    def note_success(self, groups: Groups, symbols: int, pinned: Mapping[int, str]) -> None:
        """Counts the symbols that a compilation has pinned, given the user's line for each."""
        self._failures = 0
        for symbol, group in enumerate(groups):
            for dim in group:
                self._pins[dim] = self._pins[dim] + 1 if symbol in pinned else 0
        self._pins[None] = self._pins[None] + 1 if pinned.keys() >= set(range(len(groups), symbols)) else 0
        if pinned:
            self.obstacle = obstacle_at(max(pinned.values()))

    def note_search(self, policy: Policy) -> None:
        """Notes that `auto` has chosen the policy for the last call's sizes."""
        self._searched = [*(pair for pair in self._searched if pair[0] == policy), (policy, self._sizes)]

    def searched(self) -> tuple[Policy, Mapping[Dim, int]] | None:
        """Returns the policy that `auto` found to fit sizes no smaller than the last call's, and those."""
        larger = (p for p in self._searched[::-1] if all(n <= p[1][dim] for dim, n in self._sizes.items()))
        return next(larger, None)


def obstacle_at(line: str) -> str:
    """Returns the words for a condition on the sizes, given the user's line, which a pass's has none of."""
    return f"{line or 'the way in which it is split'} depends on the size"


def _sizes_of(signature: Signature) -> dict[Dim, int]:
    return {(i, dim): n for i, leaf in enumerate(signature.leaves) for dim, n in enumerate(leaf.shape)}


def with_symbols(
    signature: Signature, groups: Groups, symbols: Symbols, unbounded: Container[Dim]
) -> Signature:
    """Returns the signature with a new symbol for each group of dimensions."""
    shapes = {i: list(signature.leaves[i].shape) for group in groups for i, _ in group}
    for group in groups:
        symbol = symbols.new(
            signature.leaves[group[0][0]].shape[group[0][1]], group[0], group[0] not in unbounded
        )
        for i, dim in group:
            shapes[i][dim] = symbol
    leaves = (_with_shape(x, tuple(shapes[i])) if i in shapes else x for i, x in enumerate(signature.leaves))
    return replace(signature, leaves=tuple(leaves))


def _with_shape(leaf: Leaf, shape: Shape) -> Leaf:
    """Returns the leaf at another shape, with its dimensions in the same order in memory."""
    if (old := leaf.strides) is None:
        return replace(leaf, shape=shape)
    order = [dim for dim in sorted(range(len(shape)), key=old.__getitem__) if old[dim]]
    strides = [
        math.prod(shape[inner] for inner in order[: order.index(dim)]) if old[dim] else 0
        for dim in range(len(shape))
    ]
    return replace(leaf, shape=shape, strides=tuple(strides))
