"""Compiles a step once for all the sizes that its batch takes, and makes the entry for each.

A step's first call is compiled at fixed sizes. When a size changes, the step is compiled once more with a
symbol for each that has (`fshard.ir.sizes`). A later call that meets that compilation's conditions only has
the numbers filled in. The ranks share their conditions, so all of them reuse a compilation or none does.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from fshard.capture.signature import Signature, traced_strides
from fshard.errors import MeshError
from fshard.ir import Shape, Split
from fshard.ir.resizing import Binding, Resizer, check_resizable, compiled
from fshard.ir.sizes import Symbols, is_symbolic
from fshard.passes.lower.inductor import Cache
from fshard.passes.lower.ops import Handled
from fshard.passes.lower.program import Program
from fshard.passes.options import Options
from fshard.passes.pipeline import Scheduled
from fshard.runtime.calls.builder import EntryBuilder, Ready
from fshard.runtime.calls.cache import TraceCache
from fshard.runtime.calls.executable import SymbolicExecutable
from fshard.runtime.calls.reads import Batch
from fshard.runtime.calls.sizes import (
    Groups,
    History,
    declared_sizes,
    obstacle_at,
    with_symbols,
    without_sizes,
)
from fshard.runtime.calls.watch import Watched
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.ranks.control import digest
from fshard.runtime.tensors.flat_shard import TensorSpec
from fshard.trees import Structure

Form = tuple[Shape, Hashable, TensorSpec | None] | None
"""What may change with a tensor's sizes: its shape, strides and spec. None for a shard of a unit."""

_WHAT = "a compilation for changing sizes"
_DIFFERENT = "the ranks use the sizes in different ways"
_KEPT_ENTRIES = _KEPT_HISTORIES = 32
_FREQUENT = 32, 1 / 8  # the calls, and the share of all, that earn a size its own run of Inductor


class Arguments(NamedTuple):
    """The flattened arguments of a call."""

    items: list[Any]
    structure: Structure
    tensors: list[Tensor]  # among the items
    forms: tuple[Form, ...]  # of those


class SymbolicCall:
    """A compilation with symbolic sizes, and its entries for the sizes that were used last.

    `groups` are the dimensions of its first symbols. Reads of the batch give the others their values.
    """

    def __init__(
        self,
        first: Ready,
        forms: Sequence[Form],
        groups: Groups,
        hints: Sequence[int],
        conditions: Mapping[str, str],
        inductor: Cache | None,
    ) -> None:
        self.scheduled, self._first, self._hints, self._inductor = (
            first.entry.scheduled,
            first,
            hints,
            inductor,
        )
        self._sources = [group[0] for group in groups]
        self._leaves = {i: self.scheduled.traced.signature.leaves[i] for group in groups for i, _ in group}
        self._forms, self._conditions = self._without_sizes(forms), conditions
        self._holds = compiled(f"all([{', '.join(conditions)}])")
        self._resizer = Resizer()
        self._entries: OrderedDict[tuple[int, ...], Ready] = OrderedDict()
        self._uses: Counter[tuple[int, ...] | None] = Counter()  # of the kept entries, and under None of all
        self._with_inductor: set[tuple[int, ...]] = set()
        self.failed: str | None = None  # the user's line for the condition that the last call did not meet

    def ready(self, call: Arguments, batch: Batch) -> Ready | None:
        """Returns the entry for the call, if its tensors meet all the conditions. The guards must hold."""
        binding = self._binding(call, batch)
        if binding is None:
            return None
        sizes, symbolic = tuple(binding.sizes), self._first.entry.executable
        assert isinstance(symbolic, SymbolicExecutable)
        executable = None if sizes in self._entries else symbolic.at(sizes)
        if self._inductor is not None:
            self._uses.update((sizes, None))
            frequent = self._uses[sizes] >= max(_FREQUENT[0], _FREQUENT[1] * self._uses[None])
            if frequent and sizes not in self._with_inductor:
                executable = symbolic.fixed_at(sizes, self._inductor)
                self._with_inductor.add(sizes)
        if executable is not None:
            resize = partial(self._resizer.resized, binding=binding)
            entry = self._first.entry.resized(resize, executable, call.tensors)
            watched, answers = (
                Watched(self.scheduled, call.tensors),
                self._first.answers ^ abs(hash(sizes)) >> 2,
            )
            self._entries[sizes] = Ready(entry, self._first.plan, answers, watched)
            if len(self._entries) > _KEPT_ENTRIES:
                oldest, _ = self._entries.popitem(last=False)
                del self._uses[oldest]
                self._with_inductor.discard(oldest)
        self._entries.move_to_end(sizes)
        return self._entries[sizes]

    def _binding(self, call: Arguments, batch: Batch) -> Binding | None:
        self.failed, trace, tensors = None, self.scheduled.traced.trace, call.tensors
        if self._without_sizes(call.forms) != self._forms:
            return None
        given = [tensors[i].shape[dim] for i, dim in self._sources]
        binding = Binding([*given, *self._hints[len(given) :]])
        for i, leaf in self._leaves.items():
            expected = self._resizer.resized(leaf, binding)
            strides = traced_strides(tensors[i], i in trace.written)
            if (tensors[i].shape, strides) != (expected.shape, expected.strides):
                return None
        if trace.reads and not batch.fits(trace, binding):
            return None
        if binding.meets(self._holds):
            return binding
        self.failed = next(at for text, at in self._conditions.items() if not binding.meets(compiled(text)))
        return None

    def _without_sizes(self, forms: Sequence[Form]) -> list[object]:
        """Returns the forms, with only the mesh and the split dimensions of those that have symbols."""
        fixed: list[object] = list(forms)
        for i in self._leaves:
            spec = (forms[i] or (None,))[-1]
            states = spec.layout.states if spec else ()
            fixed[i] = spec and spec.comm, [s.dim if isinstance(s, Split) else s for s in states]
        return fixed


@dataclass(frozen=True)
class _Outcome:
    """What the ranks have made of a symbolic compilation."""

    failure: str = ""
    code: int = 0  # a digest of the schedule, and of what the symbols stand for
    conditions: Mapping[str, str] = field(default_factory=dict)  # each with the user's line, if it has one
    pinned: Mapping[int, str] = field(default_factory=dict)  # likewise, by symbol

    def merged(self, other: "_Outcome") -> "_Outcome":
        return _Outcome(
            max(self.failure, other.failure) or ("" if self.code == other.code else _DIFFERENT),
            self.code,
            {**other.conditions, **self.conditions},
            {**other.pinned, **self.pinned},
        )


class SymbolicCompiler:
    """Makes one step's symbolic compilations. All ranks call it together, when any lacks an entry."""

    def __init__(self, options: Options, traces: TraceCache, builder: EntryBuilder) -> None:
        self._options, self._traces, self._builder = options, traces, builder
        self._histories: dict[Hashable, History] = {}  # the last used comes last
        self._failure = ""  # of the last attempt
        self._reads_counts = self._advanced = False  # of any trace so far, and of the last one

    def compile(
        self, comm: Communicator, call: Arguments, batch: Batch, earlier: Sequence[SymbolicCall]
    ) -> tuple[SymbolicCall, Ready] | None:
        """Returns a new compilation and the call's entry, or None if the call is for one at fixed sizes."""
        signature, self._failure = self._traces.signature(call.items, call.structure), ""
        history = self._history(signature)
        groups = history.changing(signature)
        self._traces.retraces.obstacle = history.obstacle
        if not (history.is_worth_trying(groups, self._reads_counts) and self._all_want(comm, groups, batch)):
            return None
        if self._traces.is_collective and not history.searched():  # `auto` must see that its policy fits
            return None
        symbols = Symbols()
        try:
            first, outcome = self._attempt(comm, call, batch, signature, groups, symbols, history)
            if first is not None and not outcome.failure:
                inductor = self._builder.inductor
                symbolic = SymbolicCall(
                    first, call.forms, groups, symbols.hints, outcome.conditions, inductor
                )
                if ready := symbolic.ready(call, batch):
                    history.note_success(groups, len(symbols.hints), outcome.pinned)
                    self._note_cause(signature, batch, earlier, symbolic.scheduled)
                    return symbolic, ready
            self._failure = outcome.failure or "an argument's strides don't follow from its sizes"
            for undo in reversed(symbols.undoings):
                undo()
            return None
        finally:
            symbols.undoings.clear()  # they hold all that the step could reach

    def _attempt(
        self,
        comm: Communicator,
        call: Arguments,
        batch: Batch,
        signature: Signature,
        groups: Groups,
        symbols: Symbols,
        history: History,
    ) -> tuple[Ready | None, _Outcome]:
        """Returns this rank's entry at the hints, if it could make one, and the outcome on all the ranks."""
        first, (policy, limits) = None, history.searched() or (self._options.policy, {})
        try:
            with batch.together(), symbols.in_use():
                scheduled = self._traces.symbolic(
                    with_symbols(signature, groups, symbols, history.declared), call.items, batch, policy
                )
                first = self._builder.symbolic(comm, scheduled, call.tensors)
                _require_resizable(scheduled, first.entry.executable.program(), symbols)
                for k, group in enumerate(groups if limits else ()):
                    symbols.require(f"s{k} <= {min(limits[dim] for dim in group)}")
                code = digest(repr((first.plan, symbols.sources)))
                mine = _Outcome("", code, symbols.conditions, symbols.pinned())
        except (MeshError, KeyboardInterrupt):
            raise
        except BaseException as error:  # a trace at fixed sizes raises it again, if the step is to blame
            mine = _Outcome(f"{type(error).__name__}: {error}".partition("\n")[0][:200])
        return first, comm.control.reduce(mine, _Outcome.merged, _WHAT)

    def note(self, scheduled: Scheduled) -> None:
        """Takes note of what the call was compiled to, whichever way, once all ranks have agreed on it."""
        trace, history = scheduled.traced.trace, next(reversed(self._histories.values()))
        self._reads_counts |= any(read.counts for read in trace.reads)
        self._advanced = trace.advances is not None
        if self._failure:
            history.note_failure(self._failure)
        if chosen := self._traces.chosen(scheduled):
            history.note_search(chosen.policy)

    def _history(self, signature: Signature) -> History:
        key = without_sizes(signature, self._options)
        known = self._histories.pop(key, None)
        history = self._histories[key] = known or History(signature, declared_sizes(signature, self._options))
        if len(self._histories) > _KEPT_HISTORIES:
            del self._histories[next(iter(self._histories))]
        return history

    def _all_want(self, comm: Communicator, groups: Groups, batch: Batch) -> bool:
        """Returns whether some size or count has changed, and no rank's last trace served one call."""
        changed = bool(groups or (batch.missed and batch.missed.counts))
        return comm.control.agree(_WHAT, (), flag=2 if self._advanced else changed)[0] == 1

    def _note_cause(
        self, signature: Signature, batch: Batch, earlier: Sequence[SymbolicCall], new: Scheduled
    ) -> None:
        """Counts the trace. Call it after the last exchange, since a warning may be raised as an error."""
        retraces = self._traces.retraces
        if state := new.traced.trace.advances:
            retraces.note_advance(state)
        if not earlier:
            return
        changes = [each.scheduled.traced.trace.change() for each in earlier]
        if all(changes):
            retraces.note(signature, signature, changes[0])
        elif batch.missed:
            retraces.note_read(batch.missed)
        elif (line := next((each.failed for each in earlier if each.failed is not None), None)) is not None:
            retraces.note_condition(obstacle_at(line), of_user=bool(line))


def _require_resizable(scheduled: Scheduled, program: Program, symbols: Symbols) -> None:
    """Raises if a size is out of a resizer's reach. Adds the conditions that passes test only by `nbytes`.

    Those are that no size becomes 0 or 1, or ceases to be.
    """
    check_resizable(scheduled.traced.template, symbols.hints, "a result")
    handlers = [call.fn.handler for call in program.calls if isinstance(call.fn, Handled)]
    check_resizable(handlers, symbols.hints, "a rule's handler")
    shapes = [value.shape for op in scheduled.traced.trace.graph.ops for value in op.results]
    shapes += [var.shape for call in program.calls for var in call.outs if var is not None]
    for size in {size for shape in shapes for size in shape if is_symbolic(size)}:
        if size <= 1:
            int(size)
