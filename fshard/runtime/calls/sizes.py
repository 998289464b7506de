"""Compiles a step once for all the sizes that its batch takes, and finds the entry for each.

A step's first call is compiled at fixed sizes. When a size changes, the step is compiled once more with a
symbol for each size that has ever changed (`fshard.ir.sizes`). A later call that meets that compilation's
conditions only has the numbers filled in. The ranks see the same global shapes, and share their conditions,
so all of them reuse a compilation or none does.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from fshard.capture.signature import Signature, traced_strides
from fshard.ir import Shape, Split
from fshard.ir.resizing import Binding, Resizer, compiled
from fshard.ir.sizes import Size, Symbols
from fshard.ir.trace import Leaf
from fshard.passes.lower.inductor import Cache
from fshard.passes.lower.linking import link
from fshard.passes.lower.program import Program
from fshard.passes.pipeline import Scheduled, paused_collector
from fshard.runtime.calls.entry import Entry
from fshard.runtime.calls.executable import SymbolicExecutable
from fshard.runtime.calls.reads import Batch
from fshard.runtime.calls.watch import Watched
from fshard.runtime.tensors.flat_shard import TensorSpec

Form = tuple[Shape, Hashable, TensorSpec | None] | None
"""What may change with a tensor's sizes: its shape, strides and spec. None for a shard of a unit."""
Dim = tuple[int, int]
"""A leaf's number, and one of its dimensions."""

_KEPT_ENTRIES = 32  # for each compilation
_PATIENCE = 2  # compilations that pin a size, or fail, before its symbol is given up
_FREQUENT = 32, 1 / 8  # the calls, and the share of all, that earn a size its own run of Inductor


class History:
    """The sizes that the batch has had, over calls that are otherwise alike. It is equal on all ranks."""

    def __init__(self, shapes: Mapping[int, Shape]) -> None:
        self._first = {(i, dim): size for i, shape in shapes.items() for dim, size in enumerate(shape)}
        self._labels = dict(self._first)  # equal for dimensions that have always been equal
        self._changed: set[Dim] = set()
        self._pins: Counter[Dim] = Counter()
        self._failures = 0
        self.obstacle = ""  # why the last compilation served only one size, if it did
        self.searched: list[dict[Dim, int]] = []  # the sizes for which `auto` chose its present policy

    def changing(self, shapes: Mapping[int, Shape]) -> list[list[Dim]]:
        """Notes a call's sizes. Returns the dimensions to make symbolic, in a list for each symbol."""
        groups: dict[tuple[int, int], list[Dim]] = {}
        for dim, label in self._labels.items():
            size = shapes[dim[0]][dim[1]]
            groups.setdefault((label, size), []).append(dim)
            if size != self._first[dim]:
                self._changed.add(dim)
        self._labels = {dim: label for label, group in enumerate(groups.values()) for dim in group}
        return [
            group
            for (_, size), group in groups.items()
            if size > 1 and group[0] in self._changed and self._pins[group[0]] < _PATIENCE
        ]

    @property
    def is_hopeless(self) -> bool:
        return self._failures >= _PATIENCE

    def note_failure(self, cause: str) -> None:
        """Counts a call that could be compiled only at fixed sizes."""
        self._failures, self.obstacle = self._failures + 1, cause

    def note_pins(self, groups: Sequence[Sequence[Dim]], pinned: Mapping[int, str]) -> None:
        """Counts the symbols that a compilation has pinned, given the user's line for each."""
        self._failures = 0
        for symbol, group in enumerate(groups):
            for dim in group:
                self._pins[dim] = self._pins[dim] + 1 if symbol in pinned else 0
        self.obstacle = next((line for line in pinned.values() if line), self.obstacle)


def with_symbols(signature: Signature, groups: Sequence[Sequence[Dim]], symbols: Symbols) -> Signature:
    """Returns the signature with a new symbol for each group of dimensions."""
    shapes = {i: list(signature.leaves[i].shape) for group in groups for i, _ in group}
    for group in groups:
        symbol = symbols.new(signature.leaves[group[0][0]].shape[group[0][1]])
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


def require_broadcasts_alike(scheduled: Scheduled, program: Program) -> None:
    """Makes it a condition that no size becomes, or ceases to be, 0 or 1. Passes look for those by bytes."""
    shapes = [value.shape for op in scheduled.traced.trace.graph.ops for value in op.results]
    shapes += [var.shape for call in program.calls for var in call.outs if var is not None]
    for size in {size for shape in shapes for size in shape if type(size) is Size}:
        if size <= 1:
            int(size)


@dataclass(frozen=True)
class Outcome:
    """What the ranks have made of a symbolic compilation."""

    failure: str = ""
    conditions: Mapping[str, str] = field(default_factory=dict)  # each with the user's line, if it has one
    pinned: Mapping[int, str] = field(default_factory=dict)  # likewise, by symbol

    def merged(self, other: "Outcome") -> "Outcome":
        return Outcome(
            max(self.failure, other.failure),
            {**other.conditions, **self.conditions},
            {**other.pinned, **self.pinned},
        )


class Sized(NamedTuple):
    """A compilation at one call's sizes."""

    entry: Entry
    watched: Watched


class SymbolicCall:
    """A compilation with symbolic sizes, and its entries for the sizes that were used last.

    `groups` are the dimensions of its first symbols. Reads of the batch give the others their values.
    """

    def __init__(
        self,
        entry: Entry,
        executable: SymbolicExecutable,
        forms: Sequence[Form],
        groups: Sequence[Sequence[Dim]],
        hints: Sequence[int],
        conditions: Mapping[str, str],
        inductor: Cache | None,
    ) -> None:
        self.scheduled, self._entry, self._executable = entry.scheduled, entry, executable
        self._sources, self._hints, self._inductor = [group[0] for group in groups], hints, inductor
        self._leaves = {i: self.scheduled.traced.signature.leaves[i] for group in groups for i, _ in group}
        self._forms, self._conditions = self._without_sizes(forms), conditions
        self._holds = compiled(f"all([{', '.join(conditions)}])")
        self._resizer = Resizer()
        self._entries: OrderedDict[tuple[int, ...], Sized] = OrderedDict()
        self._uses: Counter[tuple[int, ...] | None] = Counter()  # of the kept entries, and under None of all
        self.obstacle = ""  # the user's line behind the condition that the last call failed, if it did

    def sizes_of(self, forms: Sequence[Form], tensors: Sequence[Tensor], batch: Batch) -> Binding | None:
        """Returns the value of each symbol, if the call's tensors meet all the conditions."""
        self.obstacle, trace = "", self.scheduled.traced.trace
        if self._without_sizes(forms) != self._forms:
            return None
        given = [tensors[i].shape[dim] for i, dim in self._sources]
        binding = Binding([*given, *self._hints[len(given) :]])
        for i, leaf in self._leaves.items():
            strides = traced_strides(tensors[i], i in trace.written)
            expected = self._resizer.resized(leaf, binding)
            if (tensors[i].shape, strides) != (expected.shape, expected.strides):
                return None
        if trace.reads and not batch.fits(trace, binding):
            return None
        try:
            if binding.evaluate(self._holds):
                return binding
        except (ArithmeticError, TypeError):  # as one does that follows another which has failed
            pass
        self.obstacle = next(line for text, line in self._conditions.items() if not _meets(binding, text))
        return None

    def at(self, binding: Binding, forms: Sequence[Form], tensors: Sequence[Tensor]) -> Sized:
        """Returns the entry for a call that has these sizes."""
        sizes, executable = tuple(binding.sizes), None
        if sizes not in self._entries:
            executable = self._executable.at(sizes)
        if self._inductor is not None:
            self._uses.update((sizes, None))
            if self._uses[sizes] >= max(_FREQUENT[0], _FREQUENT[1] * self._uses[None]):
                del self._uses[sizes]
                with paused_collector():
                    executable = self._fixed_at(sizes) or executable
        if executable is not None:
            entry = self._entry.resized(lambda x: self._resizer.resized(x, binding), executable, tensors)
            self._entries[sizes] = Sized(entry, Watched(self.scheduled, tensors))
            if len(self._entries) > _KEPT_ENTRIES:
                del self._uses[self._entries.popitem(last=False)[0]]
        self._entries.move_to_end(sizes)
        return self._entries[sizes]

    def _without_sizes(self, forms: Sequence[Form]) -> list[object]:
        """Returns the forms, with only the mesh and the split dimensions of those that have symbols."""
        fixed: list[object] = list(forms)
        for i in self._leaves:
            spec = (forms[i] or (None,))[-1]
            states = spec.layout.states if spec else ()
            fixed[i] = spec and spec.comm, [s.dim if isinstance(s, Split) else s for s in states]
        return fixed


def _meets(binding: Binding, condition: str) -> bool:
    try:
        return bool(binding.evaluate(compiled(condition)))
    except (ArithmeticError, TypeError):
        return False
