"""Lets ranks agree, and fail together, on the CPU and before any tensor moves.

Everything here follows the rounds of a dissemination barrier: a rank sends to those 1 to 7 places after
it, then 8 to 56, then 64 to 448, and so on. So it talks to O(log n) ranks, and always to the same ones.
"""

import hashlib
import operator
import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fshard.errors import FshardError, RankMismatchError
from fshard.runtime.ranks.gloo import PairwiseGroup
from fshard.runtime.ranks.signals import HOW_TO_STOP, current_hold, suspect_alone

T = TypeVar("T")

_FAN_OUT = 8
_MESSAGE = struct.Struct("9q")
_MODULUS = 1 << 62
_SIGNAL_SKEW_SECONDS = 0.5  # by which one signal may reach two ranks apart


def digest(text: str) -> int:
    """Returns a 62-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()) >> 2


class Difference(NamedTuple, Generic[T]):
    """Rank 0's value, and the lowest rank that has another."""

    first: T
    rank: int
    other: T


def _tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


class _Round:
    """An exchange of `_MESSAGE`s with the ranks that are a multiple of `stride` away."""

    def __init__(self, group: PairwiseGroup, stride: int) -> None:
        self._group, self.stride = group, stride
        hops = range(stride, min(stride * _FAN_OUT, group.size), stride)
        self.sources = [(group.index - hop) % group.size for hop in hops]
        self.targets = [(group.index + hop) % group.size for hop in hops]
        self._outbox, *self._inboxes = (bytearray(_MESSAGE.size) for _ in range(len(hops) + 1))
        self._receives = list(zip(self.sources, map(_tensor, self._inboxes), strict=True))
        self._sends = [(peer, _tensor(self._outbox)) for peer in self.targets]

    def swap(self, numbers: Sequence[int], what: str) -> list[tuple[int, ...]]:
        """Returns the sources' nine numbers, nearest first."""
        _MESSAGE.pack_into(self._outbox, 0, *numbers)
        self._group.exchange(self._receives, self._sends, what)()
        return [*map(_MESSAGE.unpack, self._inboxes)]

    def swap_objects(self, value: T, what: str) -> list[T]:
        mine = _tensor(bytearray(pickle.dumps(value)))
        theirs = [bytearray(numbers[0]) for numbers in self.swap([len(mine)] * 9, what)]
        receives = zip(self.sources, map(_tensor, theirs), strict=True)
        self._group.exchange(receives, [(peer, mine) for peer in self.targets], what)()
        return [*map(pickle.loads, theirs)]


class ControlPlane:
    """Exchanges small Python values between ranks. Without a group, this rank is the only one.

    Every entry point that communicates opens with `agree`, whose messages have one fixed size. So ranks that
    are in different calls find that out. Call the other methods only after an `agree`.
    """

    def __init__(self, group: PairwiseGroup | None) -> None:
        self._group = group
        self.size, self.index = (group.size, group.index) if group else (1, 0)
        self._rounds: list[_Round] = []
        while group and (stride := _FAN_OUT ** len(self._rounds)) < self.size:
            self._rounds.append(_Round(group, stride))

    def aside(self) -> "ControlPlane":
        """Returns the same ranks, for one thread in the background."""
        return ControlPlane(self._group and self._group.aside())

    def within(self, timeout: timedelta) -> "ControlPlane":
        """Returns the same ranks, with another timeout."""
        return ControlPlane(self._group and self._group.within(timeout))

    def disconnect(self) -> None:
        if self._group is not None:
            self._group.disconnect(peer for each in self._rounds for peer in (*each.sources, *each.targets))

    def agree(
        self,
        what: str,
        lines: Sequence[str],
        code: int | None = None,
        flag: int = 0,
        key: int = 0,
        detail: int = 0,
        balance: int | None = None,
    ) -> tuple[int, int]:
        """Checks that all ranks are in the call `what` and have the same `lines`, whose digest is `code`.

        Returns the largest `flag`, and the `key` of the first rank. Neither may be negative. Ranks that
        differ in `detail`, or whose `balance`s don't add up to zero, raise the flag instead of an error,
        so that the caller can find the cause.
        """
        if self._group is None:
            return flag, key
        if code is None:
            code = digest("\n".join((what, *lines)))
        if hold := current_hold():
            hold.disconnect = self.disconnect
        unsignalled = not (hold and hold.pending)
        largest = [code, -code, detail, -detail, flag, 0 if self.index else key, unsignalled]
        sums = ((balance or 0) % _MODULUS, 0)
        for round_ in self._rounds:
            heard = round_.swap([*largest, *sums], what)
            largest = [*map(max, largest, *heard)]
            if balance is not None:
                sums = self._added([sums, *(numbers[-2:] for numbers in heard)], round_.stride)
        if largest[0] != -largest[1]:
            call = (what, *lines)
            calls = self.compare(call, what) or Difference(call, 0, call)
            if _only_one_saves(calls) and self._handle_signals(what):
                return self.agree(what, lines, code, flag, key, detail, balance)
            raise RankMismatchError(_mismatch(calls))
        if hold and not largest[6]:
            hold.everywhere = True
        return max(largest[4], largest[2] != -largest[3] or sums[1] != 0), largest[5]

    def _handle_signals(self, what: str) -> bool:
        """Runs the handlers of the signals that ranks hold, and returns whether any rank had one.

        A signal that comes as a step begins finds some ranks before it, and they save. The others, which
        have done nothing yet, join them through this.
        """
        if (hold := current_hold()) and not what.startswith("save"):
            hold.wait(_SIGNAL_SKEW_SECONDS)
        if not self.reduce(bool(hold and hold.pending), operator.or_, what):
            suspect_alone()
            return False
        if hold:
            hold.let_through()
        return True

    def _added(self, sums: Sequence[Sequence[int]], stride: int) -> tuple[int, int]:
        """Returns the next round's sums, from those of this rank and of its sources.

        Each rank has two: over the `stride` ranks that end with it, and over the last `size % stride` of
        those. The last round takes the second from its farthest source, so that no rank counts twice.
        """
        whole = self.size // stride
        if stride * _FAN_OUT < self.size:
            whole %= _FAN_OUT
        rest = sum(pair[0] for pair in sums[:whole]) + sum(pair[1] for pair in sums[whole : whole + 1])
        return sum(pair[0] for pair in sums) % _MODULUS, rest % _MODULUS

    def reduce(self, value: T, merge: Callable[[T, T], T], what: str) -> T:
        """Merges the ranks' values, on every rank. They come in any order, and some more than once."""
        for round_ in self._rounds:
            for theirs in round_.swap_objects(value, what):
                value = merge(value, theirs)
        return value

    def compare(self, value: T, what: str) -> Difference[T] | None:
        """Returns how the ranks' values differ, if they do. No message holds more than two of them."""
        (_, first), *others = self.reduce([(self.index, value)], _first_two, what)
        return Difference(first, *others[0]) if others else None

    def share(self, value: T, what: str) -> list[T]:
        """Returns every rank's `value`. Its cost grows with their number, so keep it out of steady calls."""
        values = self.reduce({self.index: value}, operator.or_, what)
        return [values[rank] for rank in range(self.size)]

    def collect(self, value: T, what: str) -> list[T]:
        """Returns every rank's `value` on the first rank, and an empty list on the others."""
        if self._group is None:
            return [value]
        parts = [pickle.dumps(value)]  # of this rank and those that follow it
        for stride in (round_.stride for round_ in self._rounds):
            if place := self.index % (stride * _FAN_OUT):
                data = _tensor(bytearray(pickle.dumps(parts)))
                length = torch.tensor([len(data)], device="cpu")
                self._group.exchange([], [(self.index - place, length), (self.index - place, data)], what)()
                return []
            peers = range(self.index + stride, min(self.index + stride * _FAN_OUT, self.size), stride)
            lengths = torch.empty(len(peers), 1, dtype=torch.int64, device="cpu")
            self._group.exchange(zip(peers, lengths, strict=True), [], what)()
            theirs = [bytearray(length) for [length] in lengths.tolist()]
            self._group.exchange(zip(peers, map(_tensor, theirs), strict=True), [], what)()
            parts += [part for data in theirs for part in pickle.loads(data)]
        return [value, *map(pickle.loads, parts[1:])]


def _first_two(some: list[tuple[int, T]], more: list[tuple[int, T]]) -> list[tuple[int, T]]:
    """Returns the lowest of these ranks, and the lowest whose value differs, each with its value."""
    first, *others = sorted(some + more, key=lambda pair: pair[0])
    return [first, *[pair for pair in others if pair[1] != first[1]][:1]]


def _only_one_saves(calls: Difference[tuple[str, ...]]) -> bool:
    return calls.first[0].startswith("save") != calls.other[0].startswith("save")


def _mismatch(calls: Difference[tuple[str, ...]]) -> str:
    first, rank, other = calls
    if other[0] != first[0]:
        return (
            f"Rank 0 is in {first[0]}, but rank {rank} is in {other[0]}. "
            "Every rank must make the same fshard calls in the same order."
            + f" {HOW_TO_STOP}"
            * _only_one_saves(calls)
        )
    pairs = zip((*first, "nothing more"), (*other, "nothing more"), strict=False)
    mine, theirs = next(((a, b) for a, b in pairs if a != b), ("one signature", "another"))
    return (
        f"The ranks disagree in {first[0]}: rank 0 has {mine}, but rank {rank} has {theirs}. "
        "Pass the same trees, shapes, dtypes and Python values on every rank. A plain tensor is the whole "
        "value: if each rank has its own batch, join them with fshard.from_local."
    )


@dataclass(frozen=True)
class Fault:
    """One rank's error, as the others hear of it."""

    rank: int
    kind: type[FshardError] | None  # None for an error that is not one of fshard's own
    text: str

    @staticmethod
    def of(control: ControlPlane, error: BaseException) -> "Fault":
        text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        if isinstance(error, FshardError) and type(error).__module__ == FshardError.__module__:
            return Fault(control.index, type(error), text)
        return Fault(control.index, None, text)


def earlier(one: Fault | None, other: Fault | None) -> Fault | None:
    """Returns the fault of the lower rank."""
    return min(one, other, key=lambda fault: fault.rank) if one and other else one or other


def first_fault(control: ControlPlane, what: str, error: Exception | None) -> Fault | None:
    """Reports this rank's error, and returns the lowest rank's. Success is one small exchange."""
    if not control.agree(what, (), flag=error is not None)[0]:
        return None
    return control.reduce(None if error is None else Fault.of(control, error), earlier, what)


@contextmanager
def before_agreeing(control: ControlPlane, what: str) -> Iterator[None]:
    """Guards work that leads up to an `agree`: if it raises, the others' `agree` raises and quotes it."""
    try:
        yield
    except Exception as error:
        report_instead_of_agreeing(control, what, error)
        raise


def report_instead_of_agreeing(control: ControlPlane, what: str, error: Exception) -> None:
    """Makes the `agree` that the other ranks are in raise, and quote this rank's error."""
    with suppress(RankMismatchError):
        control.agree(what, [f"the error {error!r}"])


@contextmanager
def all_or_none(control: ControlPlane, what: str) -> Iterator[Callable[[], None]]:
    """Makes a block that raises on one rank raise on every rank.

    It gives a function that raises if another rank has failed: call that before each collective.
    """
    known_to_all = False

    def check() -> None:
        nonlocal known_to_all
        known_to_all = True
        if fault := first_fault(control, what, None):
            raise (fault.kind or FshardError)(f"Rank {fault.rank} failed in {what}. {fault.text}")
        known_to_all = False

    try:
        yield check
    except Exception as error:
        if not known_to_all:
            first_fault(control, what, error)
        raise
    check()
