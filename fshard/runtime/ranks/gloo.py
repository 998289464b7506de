"""Runs collectives on the CPU, as Gloo's sends and receives."""

import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from fshard.errors import MeshError
from fshard.ir.cut import chunk_sizes
from fshard.ir.groups import Waiter
from fshard.runtime.ranks.groups import parts_of, reduce_gathered, then

DATA_TAG = 0x66736864  # keeps our messages apart from the user's own on the same process group
CONTROL_TAG = DATA_TAG + 2  # a check between the ranks never pairs with a tensor
_UNUSED_TAG = DATA_TAG + 4
# Gloo's words for a rank that stays silent. "Timed out connecting" is for one that refuses.
_SILENCE = re.compile(r"timed out (?!connecting)|(connect|wait) timeout", re.IGNORECASE)
_GRACE, _INSTANT = timedelta(seconds=0.1), timedelta(milliseconds=1)
_SMALL_BYTES = 1 << 16

Messages = Iterable[tuple[int, Tensor]]


class PairwiseGroup:
    """A `Group` of direct sends, which beat Gloo's own collectives and show who didn't answer.

    `ranks` are ranks of `process_group`, so one process group serves every subset of the mesh.
    """

    def __init__(
        self, process_group: dist.ProcessGroup, ranks: Sequence[int], timeout: timedelta, tag: int = DATA_TAG
    ) -> None:
        self._process_group, self._ranks, self._timeout, self._tag = process_group, ranks, timeout, tag
        self.size = len(ranks)
        self.index = ranks.index(process_group.rank())

    @cached_property
    def _peers(self) -> list[int]:
        return [(self.index + hop) % self.size for hop in range(1, self.size)]

    def aside(self) -> "PairwiseGroup":
        """Returns the same ranks, for another thread: its messages never pair with this group's."""
        return PairwiseGroup(self._process_group, self._ranks, self._timeout, self._tag + 1)

    def within(self, timeout: timedelta) -> "PairwiseGroup":
        return PairwiseGroup(self._process_group, self._ranks, timeout, self._tag)

    def exchange(self, receives: Messages, sends: Messages, what: str) -> Waiter:
        works = []
        for post, messages in ((self._process_group.recv, receives), (self._process_group.send, sends)):
            for peer, tensor in messages:
                if tensor.numel():
                    try:
                        works.append((peer, post([tensor], self._ranks[peer], self._tag)))
                    except RuntimeError as error:
                        raise self._lost(peer, what, error) from error

        def wait() -> None:
            start = time.monotonic()
            for peer, work in works:
                waited = time.monotonic() - start  # a late peer doesn't earn a stalled one more time
                left = self._timeout if waited < 0.1 else max(self._timeout - timedelta(0, waited), _GRACE)
                try:
                    work.wait(left)
                except RuntimeError as error:
                    raise self._lost(peer, what, error) from error
            works.clear()

        return wait

    def disconnect(self, peers: Iterable[int] | None = None) -> None:
        """Closes all the connections of the process group, which Gloo does when a wait times out.

        That takes one open connection, to any of `peers`.
        """
        inbox = torch.empty(1, device="cpu")
        for peer in self._peers if peers is None else peers:
            with suppress(RuntimeError):
                self._process_group.recv([inbox], self._ranks[peer], _UNUSED_TAG).wait(_INSTANT)

    def _lost(self, peer: int, what: str, error: RuntimeError) -> MeshError:
        rank = dist.get_global_rank(self._process_group, self._ranks[peer])
        if _SILENCE.search(str(error)):
            cause = f"it didn't answer within the mesh's timeout of {self._timeout.total_seconds():g} s"
        else:
            cause = "the connection closed: it has exited, or given up waiting for another rank"
        return MeshError(
            f"Rank {dist.get_rank()} was waiting for rank {rank} in {what}, but {cause}. "
            f"Look for the first error in the output of rank {rank}."
        )

    def all_gather(self, whole: Tensor, part: Tensor, sizes: Sequence[int], what: str) -> Waiter:
        parts = parts_of(whole, sizes)
        wait = self.exchange([(p, parts[p]) for p in self._peers], [(p, part) for p in self._peers], what)
        if parts[self.index].data_ptr() != part.data_ptr():
            parts[self.index].copy_(part)
        return wait

    def reduce_scatter(self, part: Tensor, whole: Tensor, sizes: Sequence[int], what: str) -> Waiter:
        parts = parts_of(whole, sizes)
        inboxes = [part, *(torch.empty_like(part) for _ in self._peers[1:])]

        def finish() -> None:
            for addend in (parts[self.index], *inboxes[1:]):
                part.add_(addend)

        sends = [(p, parts[p]) for p in self._peers]
        return then(self.exchange(zip(self._peers, inboxes, strict=True), sends, what), finish)

    def all_reduce(self, out: Tensor, x: Tensor, kind: str, what: str) -> Waiter:
        if kind == "sum" and self.size == 2:  # a + b and b + a are equal to the bit

            def add() -> None:
                out.add_(x)

            return then(self.exchange([(1 - self.index, out)], [(1 - self.index, x)], what), add)
        if kind != "sum" or x.nbytes <= _SMALL_BYTES:
            return reduce_gathered(self, out, x, kind, what)
        sizes = chunk_sizes(len(x), self.size)
        part = parts_of(out, sizes)[self.index]

        def spread() -> None:
            self.all_gather(out, part, sizes, what)()

        return then(self.reduce_scatter(part, x, sizes, what), spread)

    def all_to_all(
        self, out: Tensor, x: Tensor, receive: Sequence[int], send: Sequence[int], what: str
    ) -> Waiter:
        inboxes, outboxes = parts_of(out, receive), parts_of(x, send)
        wait = self.exchange(
            [(p, inboxes[p]) for p in self._peers], [(p, outboxes[p]) for p in self._peers], what
        )
        inboxes[self.index].copy_(outboxes[self.index])
        return wait

    def swap(self, out: Tensor, x: Tensor, peer: int, what: str) -> Waiter:
        return self.exchange([(peer, out)], [(peer, x)], what)
