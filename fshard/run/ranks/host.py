"""How ranks agree, on the CPU, before any tensor moves."""

import hashlib
import pickle
from collections.abc import Sequence
from typing import TypeVar

import torch

from fshard.errors import RankMismatchError
from fshard.run.ranks.gloo import PairwiseGroup

T = TypeVar("T")

_FAN_OUT = 8


def digest(text: str) -> int:
    """A 62-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()) >> 2


class Host:
    """Every entry point that communicates opens with `agree`, whose messages have one fixed size.

    So ranks that are in different calls find that out, and never pair a check with a tensor.
    """

    def __init__(self, group: PairwiseGroup | None) -> None:
        self._group = group
        self.size, self.index = (group.size, group.index) if group else (1, 0)

    def aside(self) -> "Host":
        """The same ranks, for one thread in the background."""
        return Host(self._group and self._group.aside())

    def agree(
        self,
        what: str,
        lines: Sequence[str],
        code: int | None = None,
        flag: int = 0,
        key: int = 0,
        detail: int = 0,
    ) -> tuple[int, int]:
        """Check that all ranks are in the call `what` and have the same `lines`, whose digest is `code`.

        Returns the largest `flag`, and the `key` of the first rank. Neither may be negative. Ranks that
        differ in `detail` raise the flag instead of an error, so that the caller can find the cause.
        """
        if self._group is None:
            return flag, key
        if code is None:
            code = digest("\n".join((what, *lines)))
        largest = self._largest([code, -code, detail, -detail, flag, 0 if self.index else key], what)
        if largest[0] != -largest[1]:
            raise RankMismatchError(_difference(self.share((what, *lines), what)))
        return max(largest[4], largest[2] != -largest[3]), largest[5]

    def _largest(self, values: list[int], what: str) -> list[int]:
        assert self._group is not None
        step = 1
        while step < self.size:  # each round multiplies the ranks heard from by the fan-out
            hops = range(step, min(step * _FAN_OUT, self.size), step)
            mine = torch.tensor(values, dtype=torch.int64, device="cpu")
            inboxes = [((self.index - hop) % self.size, torch.empty_like(mine)) for hop in hops]
            sends = [((self.index + hop) % self.size, mine) for hop in hops]
            self._group.exchange(inboxes, sends, what)()
            values = list(map(max, values, *(inbox.tolist() for _, inbox in inboxes)))
            step *= _FAN_OUT
        return values

    def share(self, value: T, what: str) -> list[T]:
        """Every rank's `value`. Call it only after an `agree`."""
        if self._group is None:
            return [value]
        mine = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        lengths = torch.empty(self.size, dtype=torch.int64, device="cpu")
        self._group.all_gather(lengths, torch.tensor([len(mine)], device="cpu"), [1] * self.size, what)()
        sizes: list[int] = lengths.tolist()
        data = bytearray(sum(sizes))
        self._group.all_gather(torch.frombuffer(data, dtype=torch.uint8), mine, sizes, what)()
        values, start = [], 0
        for size in sizes:
            values.append(pickle.loads(data[start : start + size]))
            start += size
        return values

    def collect(self, value: T, what: str) -> list[T]:
        """`share`, for large values that only the first rank needs. The others get an empty list."""
        if self._group is None:
            return [value]
        mine = bytearray(pickle.dumps(value))
        sizes = self.share(len(mine), what)
        if self.index:
            self._group.exchange([], [(0, torch.frombuffer(mine, dtype=torch.uint8))], what)()
            return []
        theirs = {peer: bytearray(sizes[peer]) for peer in range(1, self.size)}
        inboxes = [(peer, torch.frombuffer(data, dtype=torch.uint8)) for peer, data in theirs.items()]
        self._group.exchange(inboxes, [], what)()
        return [value, *map(pickle.loads, theirs.values())]


def _difference(calls: Sequence[Sequence[str]]) -> str:
    first = calls[0]
    rank, other = next(((r, call) for r, call in enumerate(calls) if call != first), (0, first))
    if other[0] != first[0]:
        return (
            f"Rank 0 is in {first[0]}, but rank {rank} is in {other[0]}. "
            "Every rank must make the same fshard calls in the same order."
        )
    pairs = zip((*first, "nothing more"), (*other, "nothing more"), strict=False)
    mine, theirs = next(((a, b) for a, b in pairs if a != b), ("one signature", "another"))
    return (
        f"The ranks disagree in {first[0]}: rank 0 has {mine}, but rank {rank} has {theirs}. "
        "Pass the same trees, shapes, dtypes and Python values on every rank. A plain tensor is the whole "
        "value: if each rank has its own batch, join them with fshard.from_local."
    )
