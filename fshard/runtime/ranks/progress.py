"""Tracks how far a call has come through its collectives, and finishes them without its tensors.

A call is a sequence of events, the starts and the waits of its collectives, in the same order on every
rank. `Progress` counts them as they happen. `DryRun` lists them all, from a run that sends nothing.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.ir.groups import CountSizes, Group, RowSizes, Waiter


@dataclass(frozen=True)
class CollectiveStart:
    """A collective, with meta tensors for its buffers."""

    collective: Callable[..., Waiter]  # a method of a `Group`
    out: Tensor
    x: Tensor
    rest: Sequence[Any]


class _SizesFrom(NamedTuple):
    """In a dry run, stands for `RowSizes`: which counts they come from."""

    start: int  # the position of the counts' all-to-all
    side: int  # 0 for those that it sent, 1 for those that it received
    width: int


Event = CollectiveStart | int
"""A wait is the position of its start."""


class _Uncounted:
    """Lets the collectives outside a call through."""

    def start(self, collective: Callable[..., Waiter], *args: Any) -> Waiter:
        return collective(*args)


class Progress:
    """Counts the starts and waits of every `CountedGroup`, inside `with`."""

    def __init__(self) -> None:
        self.position = 0
        self._in_flight: dict[int, Waiter] = {}  # by the position of the start
        self._counts: dict[int, tuple[Tensor, Tensor]] = {}  # likewise, what each exchange of counts moves

    def __enter__(self) -> None:
        self._token = _CURRENT.set(self)

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._token)

    def start(self, collective: Callable[..., Waiter], *args: Any) -> Waiter:
        """Starts a collective. One that raises hasn't started: a group allocates before it sends."""
        self._in_flight[self.position] = collective(*args)
        if isinstance(args[2], CountSizes):
            self._counts[self.position] = args[2].counts
        self.position += 1
        return partial(self._wait, self.position - 1)

    def _wait(self, start: int) -> None:
        if wait := self._in_flight.pop(start, None):
            self.position += 1
            wait()

    def issue_the_rest(self, events: Sequence[Event], device: torch.device, may_start: bool) -> bool:
        """Goes through the remaining `events` on zeros, and says whether it reached their end.

        To need little memory it waits for each collective at once. Only an all-reduce keeps its place
        in the order, since its wait may send the second half.
        """
        early = {
            i
            for i, event in enumerate(events)
            if isinstance(event, CollectiveStart) and event.collective.__name__ != "all_reduce"
        }
        while True:
            for start in sorted(early.intersection(self._in_flight)):
                self._discard(start)
            if self.position >= len(events):
                return True
            if isinstance(event := events[self.position], int):
                self._discard(event)
                self.position += 1
            elif not (may_start and self._start_on_zeros(event, device)):
                return False

    def _start_on_zeros(self, event: CollectiveStart, device: torch.device) -> bool:
        try:
            rest, lengths = list(event.rest), [len(event.out), len(event.x)]
            if isinstance(rest[0], _SizesFrom):
                rest[:2] = map(self._sizes, rest[:2])
                lengths = [*map(sum, rest[:2])]
            out = event.out.new_empty(lengths[0], device=device)
            x = event.x.new_zeros(lengths[1], device=device)
            if isinstance(rest[0], CountSizes):  # it sends no rows, but must still take the others'
                rest[:2] = [CountSizes(*(t.view(len(rest[0]), -1) for t in (x, out)))] * 2
            self.start(event.collective, out, x, *rest)
        except (RuntimeError, MemoryError):
            return False
        return True

    def _sizes(self, source: _SizesFrom) -> list[int]:
        sizes: list[int] = (self._counts[source.start][source.side].sum(1) * source.width).tolist()
        return sizes

    def settle(self) -> None:
        """Waits for the collectives in flight, which every rank must have started."""
        for start in sorted(self._in_flight):
            self._discard(start)

    def _discard(self, start: int) -> None:
        if wait := self._in_flight.pop(start, None):
            with suppress(RuntimeError, MemoryError):  # in combining what has arrived, which nothing reads
                wait()


class DryRun(Progress):
    """Lists the events instead of letting them happen. Each collective gives zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []

    def start(self, collective: Callable[..., Waiter], *args: Any) -> Waiter:
        out, x, *rest = args
        if isinstance(rest[0], CountSizes):
            self._counts[len(self.events)] = rest[0].counts
        elif isinstance(rest[0], RowSizes):
            rest[:2] = map(self._source_of, rest[:2])
        buffers = (torch.empty(len(t), dtype=t.dtype, device="meta") for t in (out.zero_(), x))
        self.events.append(CollectiveStart(collective, next(buffers), next(buffers), rest))
        return partial(self.events.append, len(self.events) - 1)

    def _source_of(self, sizes: RowSizes) -> _SizesFrom:
        return next(
            _SizesFrom(start, side, sizes.width)
            for start, both in reversed(self._counts.items())
            for side, counts in enumerate(both)
            if counts is sizes.counts
        )


_UNCOUNTED = _Uncounted()
_CURRENT: ContextVar[Progress | _Uncounted] = ContextVar("fshard_progress", default=_UNCOUNTED)


class CountedGroup:
    """A `Group` whose collectives go through the current `Progress`, if there is one."""

    def __init__(self, group: Group) -> None:
        self._group, self.size, self.index = group, group.size, group.index

    def all_gather(self, whole: Tensor, part: Tensor, sizes: Sequence[int], what: str) -> Waiter:
        return _CURRENT.get().start(self._group.all_gather, whole, part, sizes, what)

    def reduce_scatter(self, part: Tensor, whole: Tensor, sizes: Sequence[int], what: str) -> Waiter:
        return _CURRENT.get().start(self._group.reduce_scatter, part, whole, sizes, what)

    def all_reduce(self, out: Tensor, x: Tensor, kind: str, what: str) -> Waiter:
        return _CURRENT.get().start(self._group.all_reduce, out, x, kind, what)

    def all_to_all(
        self, out: Tensor, x: Tensor, receive: Sequence[int], send: Sequence[int], what: str
    ) -> Waiter:
        return _CURRENT.get().start(self._group.all_to_all, out, x, receive, send, what)

    def swap(self, out: Tensor, x: Tensor, peer: int, what: str) -> Waiter:
        return _CURRENT.get().start(self._group.swap, out, x, peer, what)
