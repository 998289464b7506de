"""Finds the cached entry for a call's arguments, or builds it, once all the ranks agree on the call."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fshard.capture.signature import ambient_modes, snapshot, traced_strides
from fshard.compat.hooks import hooks_of
from fshard.compat.tensors import is_ordinary
from fshard.errors import RankMismatchError, TraceError, warn
from fshard.ir.random import draw_key
from fshard.passes.diagnostics import diagnose
from fshard.passes.lower import lower
from fshard.passes.lower.inductor import Cache
from fshard.passes.lower.linking import link
from fshard.passes.options import Options
from fshard.passes.pipeline import Scheduled, paused_collector
from fshard.runtime.calls import agreement
from fshard.runtime.calls.cache import TraceCache
from fshard.runtime.calls.entry import Entry
from fshard.runtime.calls.executable import Arena, Executable
from fshard.runtime.calls.reads import Batch, Exchange
from fshard.runtime.calls.watch import LateScalars, Watched
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.ranks.control import Fault, digest, report_instead_of_agreeing
from fshard.runtime.ranks.signals import counted_on
from fshard.runtime.tensors.donated import GONE
from fshard.runtime.tensors.flat_shard import FlatShard
from fshard.runtime.tensors.values import is_donated, spec_held
from fshard.trees import Structure, flatten


@dataclass(frozen=True)
class _AgreedCall:
    """A call that the ranks have agreed on."""

    entry: Entry
    lines: list[str]  # its signature
    code: int  # their digest
    plan: int  # a digest of its schedule
    answers: int  # a digest of what it read of the batch
    watched: Watched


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
        self._compiled: Cache | None = {} if compile else None
        self._what = f"the step {getattr(options.fn, '__name__', type(options.fn).__name__)}"
        self._known: dict[Hashable, list[_AgreedCall]] = {}
        self._built: dict[Scheduled, tuple[Executable, int]] = {}
        self._arena, self._late = Arena(), LateScalars()

    def prepare(self, comm: Communicator, arguments: object) -> Prepared:
        """Returns what it takes to call the step with `(args, kwargs)`."""
        try:
            items, structure = flatten(arguments)
            tensors, kinds = self._kinds(items, structure)
            key = (structure, kinds, ambient_modes(comm.device.type))
            calls = self._known.get(key, [])
            lines, code = (calls[0].lines, calls[0].code) if calls else (self._lines(items, structure), None)
            exchange = Exchange(comm.control, self._what, lines, code) if self._check_ranks else None
            batch = Batch(self._options, tensors, exchange)
            known = _find(calls, batch)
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
            known = None if self._traces.is_collective else known
            known = self._first_call(comm, known, key, lines, items, structure, tensors, batch)
            seed = seed if drawn else _draw(known)
        trace = known.entry.scheduled.traced.trace
        if trace.random and (unsettled or not self._check_ranks):
            _, seed = comm.control.agree(f"the random key of {self._what}", (), key=seed)
        if watching:
            self._late.start(known.watched.on_gpu(tensors))
        self._traces.touch(known.entry.scheduled)
        if trace.generator is not None:
            _reseed(trace.generator, comm.device)
        return Prepared(known.entry, items, tensors, batch.fed(trace) if trace.fed else (), seed)

    def _kinds(self, items: Sequence[Any], structure: Structure) -> tuple[list[Tensor], tuple[Hashable, ...]]:
        """Returns the tensors, and all that tells this call from another. It runs on every call."""
        tensors: list[Tensor] = []
        kinds: list[Hashable] = []
        for position, item in enumerate(items):
            if type(item) is FlatShard and item.buffer is not None:
                kinds += (item.spec, item.requires_grad and (hooks_of(item) or True))
            elif type(item) is Tensor and is_ordinary(item):
                kinds += (
                    item.shape,
                    item.dtype,
                    item.requires_grad and (hooks_of(item) or True),
                    item.is_contiguous() or traced_strides(item, True),
                )
            elif not isinstance(item, Tensor):
                kinds.append(snapshot(item))
                continue
            elif problem := _unusable(item):
                side, argument, *keys = structure.paths()[position]
                name = self._options.name(int(argument) if side == "0" else argument, tuple(keys))
                raise TraceError(f"The argument {name} {problem}")
            else:
                kinds += (
                    spec_held(item),
                    item.shape,
                    item.dtype,
                    item.requires_grad and (hooks_of(item) or True),
                    traced_strides(item, True),
                )
            tensors.append(item)
        return tensors, tuple(kinds)

    def _lines(self, items: Sequence[Any], structure: Structure) -> list[str]:
        """Returns the call's signature in words, for the ranks to compare."""
        signature = self._traces.signature(items, structure)
        specs = (
            (leaf, spec_held(items[position]))
            for leaf, position in zip(signature.leaves, signature.positions, strict=True)
        )
        layouts = [
            f"{self._options.name(leaf.arg, leaf.keys)} laid out as {spec or 'a plain tensor'}"
            for leaf, spec in specs
        ]
        return [*(f"{name} = {fact}" for name, fact in signature.facts.items()), *layouts]

    @paused_collector()
    def _first_call(
        self,
        comm: Communicator,
        known: _AgreedCall | None,
        key: Hashable,
        lines: list[str],
        items: Sequence[Any],
        structure: Structure,
        tensors: Sequence[Tensor],
        batch: Batch,
    ) -> _AgreedCall:
        """Builds the entry unless this rank has it, and compares it in full with the other ranks'."""
        checking = self._check_ranks and comm.control.size > 1
        try:
            with batch.together():
                scheduled = (
                    known.entry.scheduled if known else self._traces.scheduled(items, structure, batch)
                )
            new = known or self._build(comm, scheduled, lines, tensors)
            sums = agreement.checksums(scheduled, self._options, tensors) if checking else ()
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
        if known is None:
            if not scheduled.traced.trace.advances:
                self._known.setdefault(key, []).insert(0, new)
            self._built = {old: built for old, built in self._built.items() if self._traces.holds(old)}
            alive = (
                (old, [k for k in entries if k.entry.scheduled in self._built])
                for old, entries in self._known.items()
            )
            self._known = {old: entries for old, entries in alive if entries}
        return new

    def _build(
        self, comm: Communicator, scheduled: Scheduled, lines: list[str], tensors: Sequence[Tensor]
    ) -> _AgreedCall:
        if scheduled not in self._built:
            for warning in diagnose(scheduled):
                warn(warning)
            program = lower(
                scheduled.schedule, comm.coords, comm.device, functional=self._compiled is not None
            )
            linked = link(program, comm.device, self._compiled)
            executable = Executable(linked, comm, self._arena, self._check_ranks)
            self._built[scheduled] = executable, agreement.plan_code(scheduled)
        executable, plan = self._built[scheduled]
        incoming = [spec_held(x) for x in tensors]
        watched = Watched(scheduled, tensors)
        entry = Entry(scheduled, executable, incoming, self._options, comm)
        answers = digest(repr([read.answer for read in scheduled.traced.trace.reads]))
        return _AgreedCall(entry, lines, digest("\n".join((self._what, *lines))), plan, answers, watched)


def _find(calls: list[_AgreedCall], batch: Batch) -> _AgreedCall | None:
    """Returns the call whose trace's guards and reads hold, and puts it first for the next search."""
    for index, call in enumerate(calls):
        trace = call.entry.scheduled.traced.trace
        if trace.still_valid() and (not trace.reads or batch.fits(trace)):
            calls.insert(0, calls.pop(index))
            return call
    return None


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


def _draw(known: _AgreedCall) -> int:
    return draw_key() if known.entry.scheduled.traced.trace.random else 0


def _reseed(state: Tensor, device: torch.device) -> None:
    """Leaves the generators as the step's own `torch.manual_seed` would."""
    torch.set_rng_state(state)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(torch.initial_seed())
