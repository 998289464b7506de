"""A unit's reduction on one rank: gradients go into its buffer as they are made, and are then summed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fshard.group import Group, Wait
from fshard.layout import Run
from fshard.lower.flights import Flights
from fshard.lower.frame import Frame, run_of
from fshard.lower.labels import unit_name
from fshard.lower.program import Kind, Var
from fshard.schedule.bundles import runs_among
from fshard.schedule.steps import Piece, Reduce, Step


def _reduce_scatter(group: Group, part: Tensor, whole: Tensor, sizes: Sequence[int], what: str) -> Wait:
    return group.reduce_scatter(part, whole, sizes, what)


def _all_reduce(group: Group, out: Tensor, x: Tensor, what: str) -> Wait:
    return group.all_reduce(out, x, "sum", what)


@dataclass(frozen=True, eq=False)
class _Bucket:
    """The part of a reduction that is one buffer: gradients bound for consecutive slots."""

    action: Reduce
    sources: tuple[Piece, ...]
    results: tuple[Piece, ...]

    @property
    def run(self) -> Run:
        return run_of(self.results)

    @property
    def wire(self) -> torch.dtype:
        """The dtype in which the ranks sum it."""
        stored = self.results[0].value.dtype
        return self.action.unit.summed_in(stored) if self.action.axes else stored


class Reductions:
    def __init__(self, frame: Frame, flights: Flights, steps: Iterable[Step]) -> None:
        self._frame, self._code, self._flights = frame, frame.code, flights
        self._buckets: dict[Step, list[_Bucket]] = {}
        self._inboxes: dict[_Bucket, Var] = {}
        self._bound_for: dict[Piece, list[tuple[_Bucket, int]]] = {}
        # A gradient that is ready long before its unit's others (the head's, say) waits in its own memory.
        self._early: set[Piece] = set()
        made: dict[Piece, int] = {}  # after how many reductions
        count = 0
        for step in steps:
            made.update(dict.fromkeys(step.outputs, count))
            if not isinstance(step.action, Reduce):
                continue
            self._buckets[step] = _buckets(step, step.action)
            if step.inputs[0].layout.slot is None:
                early = [piece for piece in step.inputs if made.get(piece, count) < count - 1]
                if 3 * sum(p.value.nbytes for p in early) < 2 * sum(p.value.nbytes for p in step.outputs):
                    self._early.update(early)
                count += 1
                for bucket in self._buckets[step]:
                    for i, source in enumerate(bucket.sources):
                        self._bound_for.setdefault(source, []).append((bucket, i))

    def direct(self, piece: Piece) -> Var | None:
        """The place to compute `piece` straight into, if it is bound for just one. It is then delivered."""
        if len(self._bound_for.get(piece, ())) != 1 or piece in self._early:
            return None
        bucket, i = self._bound_for[piece][0]
        if self._silent(bucket, i) or bucket.wire != piece.value.dtype:
            return None
        if (window := self._window(bucket, i)) is not None:
            del self._bound_for[piece]
        return window

    def made(self, piece: Piece) -> None:
        if piece not in self._early:
            self._deliver(piece)

    def start(self, step: Step, action: Reduce) -> None:
        reason = f"the gradients of {unit_name(action.unit.path)}"
        for bucket in self._buckets[step]:
            self._reduce(step, bucket, f"the reduction of {reason}")
        kind: Kind = "all_reduce" if step.inputs[0].layout.slot else "reduce_scatter"
        self._flights.announce(step, kind, action.axes, action.unit, reason)

    def _inbox(self, bucket: _Bucket) -> Var:
        """The buffer that its gradients are written to: their slots themselves, if nothing is summed."""
        if bucket not in self._inboxes:
            device = bucket.results[0].value.device
            self._inboxes[bucket] = (
                self._code.empty(sum(bucket.run.sizes), bucket.wire, device, scratch=True)
                if bucket.action.axes
                else self._frame.destination(bucket.results)
            )
        return self._inboxes[bucket]

    def _silent(self, bucket: _Bucket, i: int) -> bool:
        """Whether this rank adds zeros, because the value is summed already on an axis of the reduction."""
        due = {*bucket.action.axes, *bucket.results[i].layout.pending_axes}
        return any(self._frame.coords[axis] for axis in due.difference(bucket.sources[i].layout.pending_axes))

    def _window(self, bucket: _Bucket, i: int) -> Var | None:
        """Where member `i` goes, if that is one contiguous range for all of it."""
        run = bucket.run
        if run.segment.ranks > 1 and (run.segment.kind == "rows" or not bucket.action.axes):
            return None
        start = run.whole_offset(bucket.results[i].slot.index)
        return self._code.window(self._inbox(bucket), start, self._frame.shape(bucket.sources[i]))

    def _deliver(self, piece: Piece) -> None:
        """Copy a value into the reductions that it is bound for, so that its own memory can go."""
        for bucket, i in self._bound_for.pop(piece, ()):
            for target, source in self._copies(bucket, i, self._frame.var(piece)):
                if self._silent(bucket, i):
                    self._code.do(Tensor.zero_, target)
                else:
                    self._code.do(Tensor.copy_, target, source)

    def _copies(self, bucket: _Bucket, i: int, x: Var) -> list[tuple[Var, Var]]:
        """The windows of the inbox that member `i` fills, each with its part of `x`."""
        if window := self._window(bucket, i):
            return [(window, x)]
        frame, code, run, result = self._frame, self._code, bucket.run, bucket.results[i]
        inbox = self._inbox(bucket)
        if bucket.action.axes:
            ranges = frame.rows(inbox, run, result)
        else:
            ranges = [(frame.member(inbox, run, result), *run.segment.piece(result.slot.index, frame.coords))]
        flat = code.alias((math.prod(x.shape),), torch.reshape, x, (-1,))
        return [
            (target, code.alias(target.shape, torch.narrow, flat, 0, start, stop - start))
            for target, start, stop in ranges
        ]

    def _reduce(self, step: Step, bucket: _Bucket, what: str) -> None:
        frame, code, axes, value = self._frame, self._code, bucket.action.axes, bucket.results[0].value
        in_slots = bucket.sources[0].layout.slot is not None
        for source in bucket.sources:
            self._deliver(source)
        whole = frame.joined(bucket.sources) if in_slots else self._inbox(bucket)
        if not axes:
            return
        assert whole.dtype is not None
        recast = whole.dtype != value.dtype
        if recast:
            part = code.empty(frame.size(bucket.run), whole.dtype, value.device, scratch=True)
        else:
            part = frame.destination(bucket.results)

        def then() -> None:
            if recast:
                code.do(Tensor.copy_, frame.destination(bucket.results), part)

        if in_slots:
            self._flights.launch(step, _all_reduce, axes, (part, whole, what), whole.nbytes, then)
        else:
            args = (part, whole, bucket.run.sizes, what)
            self._flights.launch(step, _reduce_scatter, axes, args, whole.nbytes, then)


def _buckets(step: Step, action: Reduce) -> list[_Bucket]:
    return [
        _Bucket(action, tuple(step.inputs[i] for i in run), tuple(step.outputs[i] for i in run))
        for run in runs_among(step.outputs)
    ]
