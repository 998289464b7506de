"""Keeps what a call's taps note. Afterwards it looks for the first NaN, and runs the callbacks on rank 0.

A rank keeps only its own piece of each value, on the CPU, and only if no other replica does. The pieces go
to rank 0 a few callbacks at a time, so no other rank ever holds a whole value.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fshard.errors import FshardError
from fshard.ir import Shape, Spans, Split
from fshard.ir.resizing import Binding, Resizer
from fshard.ir.sizes import SYMBOLIC
from fshard.ir.taps import JOURNAL, Callback, Probe, Reading, Shown, Site
from fshard.passes.pipeline import Scheduled
from fshard.passes.taps import purposes_in
from fshard.runtime.calls.recovery import is_recoverable
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.ranks.control import all_or_none
from fshard.runtime.tensors.values import gather

T = TypeVar("T")

_WHAT = "a step's debug callbacks"
_BATCH_BYTES = 1 << 24  # of the values that rank 0 takes at once, unless one callback has more

_muted = ContextVar("fshard_muted", default=False)


@contextmanager
def muted() -> Iterator[None]:
    """Keeps callbacks from running."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def is_muted() -> bool:
    return _muted.get()


class _When(NamedTuple):
    """One run of a tap. These sort in program order."""

    section: int
    trip: int
    number: int


class _Piece(NamedTuple):
    """What one rank holds of a value."""

    data: Tensor  # as bytes, since pickle can't load a tensor of a newer dtype, such as float8
    dtype: torch.dtype
    shape: Shape  # of the whole
    spans: tuple[Spans, ...]
    start: int | None  # of `data` in the flattened `spans`, if it is only a range of them


class _Summary(NamedTuple):
    """What some ranks' journals hold."""

    shown: dict[_When, int]  # with the bytes of the whole value
    nans: frozenset[_When]
    trusted: frozenset[_When] | None  # what each rank that failed had got to. The rest may be built on zeros

    def merged(self, other: "_Summary") -> "_Summary":
        limits = [x for x in (self.trusted, other.trusted) if x is not None]
        trusted = frozenset.intersection(*limits) if limits else None
        return _Summary(self.shown | other.shown, self.nans | other.nans, trusted)


class Journal:
    """The notes of one call on this rank. `sizes` are the values of a symbolic schedule's symbols."""

    def __init__(self, scheduled: Scheduled, comm: Communicator, sizes: Sequence[int]) -> None:
        self._purposes, self._stage_axis = (
            purposes_in(scheduled.traced.trace),
            scheduled.assignment.stage_axis,
        )
        self._comm, self._sizes = comm, sizes
        self._shown: dict[_When, int] = {}
        self._pieces: dict[_When, _Piece] = {}
        self._flags: dict[_When, Tensor] = {}
        self._finished = False
        self._due: dict[_When, int] | None = None  # the taps whose callbacks are to run, once the ranks agree

    def kept_by(self, call: Callable[[], T]) -> T:
        """Returns the result of `call`, whose taps write here."""
        token = JOURNAL.set(self)
        try:
            result = call()
        finally:
            JOURNAL.reset(token)
        self._finished = True
        return result

    def note(self, x: Tensor | None, trip: int, site: Site, reading: Reading) -> None:
        when = _When(reading.section, trip, site.number)
        if x is None:
            self._shown[when] = 0
        elif not reading.shows:
            self._flags[when] = x.isnan().any()
        elif not is_muted():
            if piece := self._piece(x, reading):
                self._pieces[when] = piece
            self._shown[when] = math.prod(reading.shape) * x.itemsize

    def _piece(self, x: Tensor, reading: Reading) -> _Piece | None:
        """Returns a copy of this rank's piece, unless a lower rank's stands for it, as in `shard_map` too."""
        layout, coords, shape = reading.layout, self._comm.coords, reading.shape
        assert layout is not None
        parting = (self._stage_axis, *(layout.slot.segment.over if layout.slot else ()))
        for axis, state in enumerate(layout.states):
            if coords[axis] and axis not in parting and not isinstance(state, Split):
                return None
        start = layout.slot.segment.piece(layout.slot.index, coords)[0] if layout.slot else None
        data = torch.empty(x.nbytes, dtype=torch.uint8, device="cpu")
        data.view(x.dtype).view(x.shape).copy_(x)
        return _Piece(data, x.dtype, shape, layout.spans(shape, coords), start)

    def close(self) -> None:
        """Pools the ranks' journals, and raises on all if one has a NaN."""
        control, reached = self._comm.control, frozenset((*self._shown, *self._flags))
        mine = _Summary(self._shown, frozenset(self._nans()), None if self._finished else reached)
        shown, nans, trusted = control.reduce(mine, _Summary.merged, _WHAT)
        if trusted is not None:
            shown, nans = {when: shown[when] for when in shown.keys() & trusted}, nans & trusted
        first = min((when for when in nans if self._probe(when).alarms), default=None)
        self._due = {when: shown[when] for when in sorted(shown) if first is None or when < first}
        if first is not None:
            raise FshardError(self._explain(first, nans))

    def _nans(self) -> Iterator[_When]:
        for device in {flag.device for flag in self._flags.values()}:  # one wait for each
            flags = {when: flag for when, flag in self._flags.items() if flag.device == device}
            yield from itertools.compress(flags, torch.stack([*flags.values()]).tolist())

    def _probe(self, when: _When) -> Probe:
        probe = self._purposes[when.number]
        assert isinstance(probe, Probe)
        return probe

    def _explain(self, first: _When, nans: frozenset[_When]) -> str:
        """Follows a NaN back to the op or the input that it started from."""
        same_run = {x.number: x for x in nans if x.section != first.section or x.trip == first.trip}
        source = first
        while earlier := [same_run[k] for k in self._probe(source).sources if k in same_run]:
            source = min(earlier)
        trip = f"\nIt was trip {first.trip} of the loop over microbatches." * (first.section % 2)
        return f"{self._probe(source).blame}{trip}\ncheck_nans has left the step's arguments as they were."

    def salvage(self, error: Exception) -> None:
        """Runs the callbacks that came before the step's failure, if the ranks can still talk."""
        if not is_recoverable(error):
            return
        with suppress(FshardError, RuntimeError):  # the connections are closed
            self._comm.control.agree(_WHAT, ())
            if self._due is None:
                try:
                    self.close()
                except FshardError as nan:
                    error.add_note(f"Before that, {nan}" if self._due is not None else str(nan))
            try:
                self._run_callbacks()
            except Exception as other:
                error.add_note(f"A debug callback failed too. {type(other).__name__}: {other}")

    def call_back(self, result: object) -> None:
        """Runs the callbacks. If one raises, all ranks do, with the step's result in the error."""
        try:
            self._run_callbacks()
        except Exception as error:
            error.add_note("The step itself has finished. What it returned is this error's `step_result`.")
            vars(error)["step_result"] = result
            raise

    def _run_callbacks(self) -> None:
        if not self._due or is_muted():
            return
        with all_or_none(self._comm.control, _WHAT) as check:
            for k, batch in enumerate(self._batches(self._due)):
                if k:
                    check()
                mine = {x: self._pieces.pop(x) for taps in batch for x in taps if x in self._pieces}
                if ranks := self._comm.control.collect(mine, _WHAT):
                    for taps in batch:
                        self._call(taps, ranks)

    def _shown_at(self, when: _When) -> Shown:
        shown = self._purposes[when.number]
        assert isinstance(shown, Shown)
        return shown

    def _batches(self, due: dict[_When, int]) -> Iterator[list[list[_When]]]:
        """Yields the taps of each run of a callback, some runs at a time, but for a run that lacks one."""
        batch: list[list[_When]] = []
        nbytes = 0
        for (callback, _), group in itertools.groupby(due, lambda x: (self._shown_at(x).callback, x.trip)):
            if len(taps := list(group)) < callback.tensors:
                continue
            batch.append(taps)
            if (nbytes := nbytes + sum(map(due.__getitem__, taps))) >= _BATCH_BYTES:
                yield batch
                batch, nbytes = [], 0
        if batch:
            yield batch

    def _call(self, taps: Sequence[_When], ranks: Sequence[dict[_When, _Piece]]) -> None:
        callback = self._shown_at(taps[0]).callback
        leaves = self._python_values(callback)
        for when in taps:
            _, leaf, dims = self._shown_at(when)
            if leaf is not None:
                leaves[leaf] = _joined([x.pop(when) for x in ranks if when in x]).permute(dims).contiguous()
        try:
            with callback.variables.restored():
                callback.fn(*gather(callback.unflatten(leaves)))  # which rebuilds quantized weights
        except Exception as error:
            error.add_note(f"It comes from the debug callback at {callback.source}.")
            raise

    def _python_values(self, callback: Callback) -> list[Any]:
        resizer, binding = Resizer(), Binding(self._sizes)
        sized = (*SYMBOLIC, torch.Size)
        return [resizer.resized(x, binding) if type(x) in sized else x for x in callback.leaves]


def _joined(pieces: Sequence[_Piece]) -> Tensor:
    """Returns the whole value."""
    shape, dtype = pieces[0].shape, pieces[0].dtype
    if len(pieces) == 1:
        return pieces[0].data.view(dtype).view(shape)
    whole, by_spans = torch.empty(shape, dtype=dtype, device="cpu"), operator.attrgetter("spans")
    for spans, group in itertools.groupby(sorted(pieces, key=by_spans), by_spans):
        ranges = sorted(group, key=lambda piece: piece.start or 0)
        lengths = [[stop - start for start, stop in each] for each in spans]
        local = torch.cat([piece.data for piece in ranges]).view(dtype).view([*map(sum, lengths)])
        offsets = [itertools.accumulate(each, initial=0) for each in lengths]
        for block in itertools.product(*map(zip, spans, offsets)):
            source = tuple(slice(offset, offset + stop - start) for (start, stop), offset in block)
            whole[tuple(slice(*span) for span, _ in block)] = local[source]
    return whole
