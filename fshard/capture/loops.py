"""Makes a loop of a stretch of a step that has been traced once, if its next runs would record the same.

The stretch is traced like any other code, as a `Trial`. What would differ from trip to trip is only given
values of its own: the rows that it picks, and the storages that an earlier trial wrote to. If the trial shows
that a loop would be right, those values' ops are replaced with the loop's. If not, it simply was one run.

A few things show only later, such as a read of a tensor that has escaped from the body. Then
`MustUnrollError` has the step traced again, without loops.
"""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.capture.aliasing import Cell, View
from fshard.capture.closure.steadiness import Steadiness
from fshard.capture.closure.watcher import ClosureWatcher
from fshard.capture.constants import Constants
from fshard.capture.origins import refuse
from fshard.capture.randomness import Streams, Stretch
from fshard.capture.reads import Why
from fshard.capture.recorder import Args, Kwargs, Recorder
from fshard.compat.ops import Target
from fshard.compat.tracing import active_transforms, in_forward_ad, running_backward_pass
from fshard.errors import TraceError
from fshard.ir.builder import downstream, live_ops, twin
from fshard.ir.graph import Op, Origin, Value, find_in_call
from fshard.ir.loops import BEGIN, CARRY, CARRY_ON, END, PICK, TOTAL, TRIP_KEY
from fshard.ir.random import UNIFORM
from fshard.ir.simplify import Producers

aten = torch.ops.aten

_LAST_ROW = (1 << 63) - 1
_MOST_FAILURES = 3  # one to fill caches and find the buffers, and one to spare


class MustUnrollError(Exception):
    """The step needs more of a loop than its totals and its last state."""

    def __init__(self, undo: Callable[[], None]) -> None:
        super().__init__("a loop has to be unrolled")
        self.undo = undo  # takes back what the step has done to Python's state


@dataclass
class Script:
    """The trials that became loops in a step's first complete run. Its later runs make no others."""

    accepted: Collection[int] | None = None
    has_settled: bool = False  # a later run could have made another: the first had set some state for good


_script: ContextVar[Script | None] = ContextVar("fshard_loops", default=None)


@contextmanager
def making_loops() -> Iterator[Script]:
    """Lets the one step that is traced inside have loops."""
    token = _script.set(script := Script())
    try:
        yield script
    finally:
        _script.reset(token)


_closures: ContextVar[list[ClosureWatcher] | None] = ContextVar("fshard_closures", default=None)


@contextmanager
def noting_closures() -> Iterator[list[ClosureWatcher]]:
    """Lists the watcher of each run of a step that is traced inside, so that the runs can be undone."""
    closures: list[ClosureWatcher] = []
    token = _closures.set(closures)
    try:
        yield closures
    finally:
        _closures.reset(token)


class _WatchedConstants(Constants):
    """Notes the values whose contents it has given out. Those that come out of a loop are not known."""

    def __init__(self, producers: Producers, literals: Mapping[Value, Tensor]) -> None:
        super().__init__(producers, literals)
        self.read: set[Value] = set()
        self.has_loops = False

    def evaluate(self, value: Value, *, only_aten: bool = False) -> Tensor | None:
        real = None if self.follows_a_loop(value) else super().evaluate(value, only_aten=only_aten)
        if real is not None:
            self.read.add(value)
        return real

    def follows_a_loop(self, value: Value) -> bool:
        pending, seen = [value] * self.has_loops, {value}
        while pending:
            if (op := self._producers.get(pending.pop())) is None:
                continue
            if op.target in (BEGIN, TOTAL, CARRY):
                return True
            pending += set(op.inputs) - seen
            seen.update(op.inputs)
        return False


class LoopingRecorder(Recorder):
    """A recorder that notes which values the step reads into Python, since a loop's body may not."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        literals = ChainMap(self.inputs.literals, self.inputs.numbers)
        self.constants = self.watched = _WatchedConstants(self.builder.producers, literals)
        self.must_unroll = False

    def evaluate(
        self,
        target: Target,
        args: Args,
        why: Why,
        device: torch.device | None = None,
        kwargs: Kwargs | None = None,
    ) -> Any:
        for value in map(self.value_of, find_in_call(args, kwargs or {}, Tensor)):
            self.watched.read.add(value)
            self.must_unroll |= self.watched.follows_a_loop(value)
        if self.must_unroll:
            raise refuse(*why)  # which has the step traced again, without loops
        return super().evaluate(target, args, why, device, kwargs)


class Addition(NamedTuple):
    """`total = earlier + term`, or just `term`, as the body's last act."""

    total: Tensor
    term: Tensor
    earlier: Tensor | None


@dataclass
class Attempts:
    """What the failed trials of one body have shown."""

    failures: int = 0
    written: dict[Cell, None] = field(default_factory=dict)  # storages from outside the body


class Loops:
    """The loops of one run of a step."""

    def __init__(self, recorder: LoopingRecorder, streams: Streams, closure: ClosureWatcher) -> None:
        self._recorder, self._streams, self.closure = recorder, streams, closure
        self._script, self._trials, self._is_open = _script.get(), 0, False
        self._accepted: dict[int, Steadiness] = {}  # by the number of the trial
        if (closures := _closures.get()) is not None:
            closures.append(closure)

    @contextmanager
    def trial(self, attempts: Attempts, roots: Sequence[object]) -> Iterator["Trial | None"]:
        """Traces one run of a body, which can reach `roots`. Gives None if it can't be a loop's."""
        transformed = active_transforms() or in_forward_ad() or running_backward_pass() is not None
        if self._script is None or self._is_open or transformed or attempts.failures >= _MOST_FAILURES:
            yield None
            return
        self._trials, self._is_open = self._trials + 1, True
        script, number = self._script, self._trials

        def may_loop() -> bool:
            steady, allowed = state.is_steady(), script.accepted is None or number in script.accepted
            script.has_settled |= steady and not allowed
            return steady and allowed

        try:
            state = Steadiness(self.closure, roots)
            with self._streams.stretch() as stretch:
                trial = Trial(self._recorder, attempts, stretch, may_loop)
                yield trial
        finally:
            self._is_open = False
        if trial.is_loop:
            self._accepted[self._trials] = state
        else:
            attempts.failures += 1

    def check_so_far(self) -> None:
        """Raises if the step has asked for something that a loop can't give."""
        if not (self._recorder.must_unroll or any(x.has_read_back() for x in self._accepted.values())):
            return
        if iterators := self.closure.reads.iterators():
            raise TraceError(
                f"The step takes items from {iterators[0]}, and has to be traced twice, since it uses more "
                "of accumulate's microbatches than their average. Call next() before accumulate, or outside "
                "the step."
            )
        raise MustUnrollError(self.closure.undo)

    def finish(self, outputs: Sequence[Value]) -> None:
        """Raises unless the loops are right, now that the step is over."""
        self._recorder.must_unroll |= bool(self._accepted) and _escapes(self._recorder.builder.ops, outputs)
        self.check_so_far()
        if self._script is not None and self._script.accepted is None:
            self._script.accepted = set(self._accepted)


class Trial:
    """One run of a body, which `repeat` may turn into a loop."""

    def __init__(
        self, recorder: LoopingRecorder, attempts: Attempts, stretch: Stretch, is_steady: Callable[[], bool]
    ) -> None:
        self._recorder, self._attempts, self._stretch = recorder, attempts, stretch
        self._builder, self._memory, self._is_steady = recorder.builder, recorder.memory, is_steady
        self._first, self._picks, self.is_loop = len(self._builder.ops), dict[View, Tensor](), False
        self._picked: set[Op] = set()
        self._carried: dict[Cell, Op] = {}
        for cell in attempts.written:
            initial = self._memory.read(cell.base)
            maker = self._builder.producers.get(initial)
            origin = self._builder.origin._replace(module=maker.origin.module if maker else "")
            op = self._carried[cell] = self._unmerged(aten.clone.default, (initial,), initial, origin)
            self._memory.write(cell.base, op.results[0])
        self._versions = self._memory.versions()

    def pick(self, x: Tensor, start: int, step: int) -> Tensor:
        """Returns `x[start::step]`, for which each later trip starts one row further on."""
        rows = x[start::step]
        like, view = self._recorder.value_of(rows), self._memory.find(rows)
        if view not in self._picks:
            args = (self._recorder.value_of(x), 0, start, _LAST_ROW, step)
            self._picked.add(op := self._unmerged(aten.slice.Tensor, args, like, self._builder.origin))
            self._picks[view] = self._recorder.inputs.fake_for(op.results[0], rows.stride())
            self._memory.mirror(self._picks[view], rows)
        return self._picks[view]

    def _unmerged(self, target: Any, args: tuple[Any, ...], like: Value, origin: Origin) -> Op:
        """Appends an op whose result no other op has, though it may be equal to one."""
        self._append(op := Op(target, args, {}, (twin(like),), origin))
        return op

    def _append(self, op: Op) -> None:
        self._builder.ops.append(op)
        self._builder.producers.update(dict.fromkeys(op.results, op))

    def repeat(self, trips: int, additions: Sequence[Addition]) -> bool:
        """Makes this run the first of `trips`, and each total their sum, if that is right. Says if it did."""
        ops = self._builder.ops[self._first :]
        if not (self._carries_all_writes(ops) and self._draws_alike() and self._is_blind(ops)):
            return False
        if (
            any(x.earlier is not None and x.earlier.dtype != x.term.dtype for x in additions)
            or not self._is_steady()
        ):
            return False
        value_of = self._recorder.value_of
        operands = [(value_of(term), None if old is None else value_of(old)) for _, term, old in additions]
        trip = self._rewrite(self._builder.ops[self._first :], trips)
        for cell, op in self._carried.items():
            args = (op.results[0], self._memory.read(cell.base))
            self._memory.write(cell.base, self._unmerged(CARRY_ON, args, args[0], op.origin).results[0])
        for addition, (term, earlier) in zip(additions, operands, strict=True):
            total = self._unmerged(TOTAL, (term, earlier), term, self._builder.origin)
            self._memory.write(self._memory.find(addition.total), total.results[0])
            if addition.total.requires_grad:  # its history is that of one trip
                addition.total.register_hook(self._differentiated)
        self._append(Op(END, (trip,), {}, (), self._builder.origin))
        self._stretch.repeats = trips
        self.is_loop = self._recorder.watched.has_loops = True
        return True

    def _differentiated(self, gradient: Tensor) -> None:
        self._recorder.must_unroll = True

    def _carries_all_writes(self, ops: Sequence[Op]) -> bool:
        """Returns whether it wrote to no older storages but the carried ones. The next trial carries those.

        A sum of gradients is not carried, since every trip would have to finish its reduction.
        """
        closed = (item.fake for item in self._recorder.inputs.closed.values())
        adopted = {self._memory.find(fake).cell: 0 for fake in (*closed, *self._picks.values())}
        written = [cell for cell, version in (adopted | self._versions).items() if cell.version != version]
        gradients = downstream(ops, (x for op in ops if op.origin.backward for x in op.results))
        if any(cell.tie or cell.source or cell.base.value in gradients for cell in written) or any(
            view.cell in self._carried or view.cell in written for view in self._picks
        ):
            self._attempts.failures = _MOST_FAILURES
            return False
        self._attempts.written.update(dict.fromkeys(written))
        return all(cell in self._carried for cell in written)

    def _draws_alike(self) -> bool:
        """Returns whether its draws go on from those before it, and none is merged with an earlier op."""
        earlier = (op.args[2] for op in self._builder.ops[: self._first] if op.target is UNIFORM)
        return self._stretch.is_unbroken() and self._stretch.salts.isdisjoint(earlier)

    def _is_blind(self, ops: Sequence[Op]) -> bool:
        """Returns whether Python has seen no value that would be another on the next trip.

        What is known of a draw with the call's key holds for any draw, as that it is less than 1.
        """
        key = self._recorder.inputs.key
        seeded = (op for op in ops if op.target is UNIFORM and op.args[1] is not key)
        sources = (op.results[0] for op in (*self._picked, *self._carried.values(), *seeded))
        return self._recorder.watched.read.isdisjoint(downstream(ops, sources))

    def _rewrite(self, ops: Sequence[Op], trips: int) -> Value:
        """Replaces the run's ops with those of a loop's body. Returns the number of the trip."""
        draws, kernel_draws = self._stretch.advance()
        trip, carries = Value((), torch.int64, torch.device("cpu")), set(self._carried.values())
        del self._builder.ops[self._first :]
        self._append(Op(BEGIN, (trips, kernel_draws), {}, (trip,), (ops[0] if ops else self._builder).origin))
        for op in ops:
            if op in self._picked:
                x, _, start, _, step = op.args
                self._append(Op(PICK, (x, trip, start, step), {}, op.outputs, op.origin))
            elif op in carries:
                self._append(Op(CARRY, op.args, {}, op.outputs, op.origin))
            elif op.target is UNIFORM:
                positions, key = op.inputs
                shifted = self._unmerged(TRIP_KEY, (key, trip, op.args[2], draws), key, op.origin)
                self._append(op.with_inputs((positions, *shifted.results)))
            else:
                self._append(op)
        return trip


def _escapes(ops: Sequence[Op], outputs: Sequence[Value]) -> bool:
    """Returns whether a value that differs from trip to trip is needed outside its loop."""
    varying, escaped, inside = set[Value](), set[Value](), False
    for op in live_ops(ops, outputs):
        if not escaped.isdisjoint(op.inputs):
            return True
        inside |= op.target is BEGIN
        if op.target is END:
            varying, escaped, inside = set(), escaped | varying, False
        varies = not (op.effect.may.merge and varying.isdisjoint(op.inputs))
        if inside and varies and op.target not in (TOTAL, CARRY_ON):
            varying.update(op.results)
    return not escaped.isdisjoint(outputs)
