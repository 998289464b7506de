"""Finds the cached entry for a call's arguments, or builds it, once all the ranks agree on the call."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fshard.capture.signature import ambient_modes, snapshot, traced_strides
from fshard.compat.hooks import hooks_of
from fshard.compat.tensors import is_ordinary
from fshard.errors import RankMismatchError, TraceError
from fshard.ir.random import draw_key
from fshard.passes.options import Options
from fshard.passes.pipeline import paused_collector
from fshard.runtime.calls import agreement
from fshard.runtime.calls.builder import EntryBuilder, Ready
from fshard.runtime.calls.cache import TraceCache
from fshard.runtime.calls.entry import Entry
from fshard.runtime.calls.notice import Notice
from fshard.runtime.calls.reads import Batch, Exchange
from fshard.runtime.calls.symbolic import Arguments, Form, SymbolicCall, SymbolicCompiler
from fshard.runtime.calls.watch import LateScalars
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.ranks.control import Fault, report_instead_of_agreeing
from fshard.runtime.ranks.signals import counted_on
from fshard.runtime.tensors.donated import GONE
from fshard.runtime.tensors.flat_shard import FlatShard
from fshard.runtime.tensors.values import is_donated, spec_held
from fshard.trees import flatten_parts


@dataclass
class _Family:
    """The compilations for calls that differ only in the sizes of their tensors. The last used come first."""

    spelling: agreement.Spelling
    fixed: dict[tuple[Form, ...], list[Ready]] = field(default_factory=dict)
    symbolic: list[SymbolicCall] = field(default_factory=list)

    def find(self, call: Arguments, batch: Batch) -> Ready | None:
        """Returns the entry whose trace's guards, reads and conditions hold."""
        calls = self.fixed.get(call.forms, [])
        for index, ready in enumerate(calls):
            trace = ready.entry.scheduled.traced.trace
            if trace.still_valid() and (not trace.reads or batch.fits(trace)):
                calls.insert(0, calls.pop(index))
                return ready
        for index, each in enumerate(self.symbolic):
            if each.scheduled.traced.trace.still_valid() and (found := each.ready(call, batch)):
                self.symbolic.insert(0, self.symbolic.pop(index))
                return found
        return None

    def forget_all_but(self, traces: TraceCache) -> bool:
        """Drops what belongs to traces that are no longer kept. Returns whether anything is left."""
        kept = (
            (forms, [x for x in xs if traces.holds(x.entry.scheduled)]) for forms, xs in self.fixed.items()
        )
        self.fixed = {forms: calls for forms, calls in kept if calls}
        self.symbolic = [each for each in self.symbolic if traces.holds(each.scheduled)]
        return bool(self.fixed or self.symbolic)


class Prepared(NamedTuple):
    """A call that is ready to run."""

    entry: Entry
    items: list[Any]  # the leaves of its arguments
    tensors: list[Tensor]  # among those
    fed: Sequence[Tensor]  # by the trace's reads
    seed: int


class Dispatcher:
    """Keeps one step's entries, by all that tells one call from another."""

    def __init__(self, options: Options, traces: TraceCache, compile: bool, check_ranks: bool) -> None:
        self._options, self._traces, self._check_ranks = options, traces, check_ranks
        self._what = f"the step {getattr(options.fn, '__name__', type(options.fn).__name__)}"
        self._families: dict[Hashable, _Family] = {}
        self._builder, self._late = EntryBuilder(options, compile, check_ranks), LateScalars()
        self._symbolic = SymbolicCompiler(options, traces, self._builder)
        self.notice = Notice(self._what)  # the caller stops it, after the entry has run

    def prepare(self, comm: Communicator, arguments: object) -> Prepared:
        """Returns what it takes to call the step with `(args, kwargs)`."""
        try:
            call, kinds = self._flattened(arguments)
            tensors, key = call.tensors, (call.structure, kinds, ambient_modes(comm.device.type))
            family = self._families.get(key) or self._new_family(call)
            lines, code = family.spelling.of(call.forms, tensors)
            exchange = Exchange(comm.control, self._what, lines, code) if self._check_ranks else None
            batch = Batch(self._options, tensors, exchange)
            known = family.find(call, batch)
            watching = self._check_ranks and comm.control.size > 1
            detail = 0
            if known and watching:
                detail = known.plan ^ known.answers ^ known.watched.code(tensors) ^ self._late.code()
        except RankMismatchError:  # all have heard of it
            raise
        except Exception as error:
            if self._check_ranks:  # the others must not wait for a rank that has given up
                report_instead_of_agreeing(comm.control, self._what, error)
            raise
        unsettled, seed = batch.agree(known is None, _draw(known) if known else 0, detail)
        if known is None or unsettled:
            drawn = known is not None
            known = self._first_call(comm, known, key, family, call, batch)
            seed = seed if drawn else _draw(known)
        trace = known.entry.scheduled.traced.trace
        if trace.random and (unsettled or not self._check_ranks):
            _, seed = comm.control.agree(f"the random key of {self._what}", (), key=seed)
        if watching:
            self._late.start(known.watched.on_gpu(tensors))
        self._traces.touch(known.entry.scheduled)
        if trace.generator is not None:
            _reseed(trace.generator, comm.device)
        return Prepared(known.entry, call.items, tensors, batch.fed(trace) if trace.fed else (), seed)

    def _flattened(self, arguments: object) -> tuple[Arguments, tuple[Hashable, ...]]:
        """Returns the arguments, and all but their forms that tells one call from another."""
        items, structure = flatten_parts(arguments)
        tensors: list[Tensor] = []
        kinds: list[Hashable] = []
        forms: list[Form] = []
        for position, item in enumerate(items):
            if type(item) is FlatShard and item.buffer is not None:
                kinds += (item.spec, item.requires_grad and (hooks_of(item) or True))
                forms.append(None)
            elif type(item) is Tensor and is_ordinary(item):
                kinds += (item.dtype, item.requires_grad and (hooks_of(item) or True))
                forms.append((item.shape, None if item.is_contiguous() else traced_strides(item, True), None))
            elif not isinstance(item, Tensor):
                kinds.append(snapshot(item))
                continue
            elif problem := _unusable(item):
                side, argument, *keys = structure.paths()[position]
                name = self._options.name(int(argument) if side == "0" else argument, tuple(keys))
                raise TraceError(f"The argument {name} {problem}")
            else:
                kinds += (item.dtype, item.requires_grad and (hooks_of(item) or True))
                forms.append((item.shape, traced_strides(item, True), spec_held(item)))
            tensors.append(item)
        return Arguments(items, structure, tensors, tuple(forms)), tuple(kinds)

    def _new_family(self, call: Arguments) -> _Family:
        signature = self._traces.signature(call.items, call.structure)
        return _Family(agreement.Spelling(self._what, self._options, signature, call.forms, call.tensors))

    @paused_collector()
    def _first_call(
        self,
        comm: Communicator,
        known: Ready | None,
        key: Hashable,
        family: _Family,
        call: Arguments,
        batch: Batch,
    ) -> Ready:
        """Builds the entry unless this rank has it, and compares it in full with the other ranks'."""
        checking = self._check_ranks and comm.control.size > 1
        if comm.control.index == 0:
            self.notice.start()
        if known and (self._traces.is_collective or known not in family.fixed.get(call.forms, ())):
            known = None  # all ranks make these together
        try:
            with batch.together():
                symbolic, new = self._symbolic.compile(comm, call, batch, family.symbolic) or (None, known)
                scheduled = (
                    new.entry.scheduled if new else self._traces.scheduled(call.items, call.structure, batch)
                )
            new = new or self._builder.fixed(comm, scheduled, call.tensors)
            sums = agreement.checksums(scheduled, self._options, call.tensors) if checking else ()
            report = agreement.Report(None, new.plan, (*sums, (LateScalars.NAME, self._late.take())))
        except BaseException as error:
            if checking:
                agreement.compare(
                    comm.control, self._what, agreement.Report(Fault.of(comm.control, error)), None
                )
                counted_on(None)
            raise
        if checking:
            agreement.compare(comm.control, self._what, report, scheduled)
        self._symbolic.note(scheduled)
        if symbolic:
            family.fixed.pop(call.forms, None)  # a rank that still has one must not prefer it
        if new is not known and not scheduled.traced.trace.advances:
            if symbolic:
                family.symbolic.insert(0, symbolic)
            else:
                family.fixed.setdefault(call.forms, []).insert(0, new)
        self._builder.forget_all_but(self._traces)
        families = self._families | {key: family}
        self._families = {old: each for old, each in families.items() if each.forget_all_but(self._traces)}
        return new


def _unusable(x: Tensor) -> str | None:
    """Returns why a step can't take this tensor, if it can't."""
    if is_donated(x):
        return f"{GONE}. Pass the value that the step returned, or load a checkpoint."
    if isinstance(x, FlatShard):
        return None
    if x.is_meta:
        return "is on the meta device, so it has no values. Get them from fshard.distribute."
    if not is_ordinary(x):
        return "is not a dense tensor. Convert it to one."
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not isinstance(x, DTensor):
        return f"is a {type(x).__name__}, whose ops fshard can't trace. Pass the plain tensors that it wraps."
    return None


def _draw(known: Ready) -> int:
    return draw_key() if known.entry.scheduled.traced.trace.random else 0


def _reseed(state: Tensor, device: torch.device) -> None:
    """Leaves the generators as the step's own `torch.manual_seed` would."""
    torch.set_rng_state(state)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(torch.initial_seed())
