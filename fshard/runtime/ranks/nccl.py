"""Runs collectives on GPUs, through NCCL."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from fshard.compat.distributed import all_gather_single, reduce_scatter_single
from fshard.errors import MeshError
from fshard.ir.groups import NCCL_SUMS, Sizes, Waiter, nccl_route, reduce_stacked
from fshard.runtime.ranks.groups import reduce_gathered, then


class NativeGroup:
    """A `Group` of the backend's own collectives, on its own stream. Nothing here synchronises the host.

    A collective starts after the work already on the current stream, and `wait` orders that stream
    after it. Its tensors are held until then, so the caching allocator can't hand them out early.
    Each method issues one collective at most, however uneven the parts: see `nccl_route`.
    """

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self._process_group = process_group
        self.size, self.index = process_group.size(), process_group.rank()

    def _waiter(self, works: Iterable[dist.Work | None], what: str, *held: Tensor) -> Waiter:
        pending, tensors = [work for work in works if work is not None], list(held)

        def wait() -> None:
            try:
                for work in pending:
                    work.wait()
            except RuntimeError as error:
                raise MeshError(
                    f"Rank {dist.get_rank()} was waiting in {what}, which failed: {error}"
                ) from error
            pending.clear()
            tensors.clear()

        return wait

    def all_gather(self, whole: Tensor, part: Tensor, sizes: Sequence[int], what: str) -> Waiter:
        group, sizes = self._process_group, Sizes.of(sizes)
        if len(sizes.groups) == 1:
            works = [all_gather_single(_bytes(whole), _bytes(part), group)] if sizes.total else []
            return self._waiter(works, what, whole, part)
        route, start = nccl_route("all_gather", sizes, whole.dtype), sizes.offset(self.index)
        if route == "all_gather":
            padded, slot, unpadded = self._padded(whole.new_empty, sizes)
            unpadded.narrow(0, start, len(part)).copy_(part)
            work = all_gather_single(_bytes(padded), _bytes(padded[slot]), group)
            return _then_copy(self._waiter([work], what, padded), whole, unpadded)
        before, own, after = whole.tensor_split((start, start + len(part)))
        own.copy_(part)
        if route == "broadcast":
            work = dist.broadcast(_bytes(whole), group=group, async_op=True, group_src=sizes.first)
        else:  # as bytes, whose sum with zeros is exact, -0.0 and NaN included
            for others in (before, after):
                _bytes(others).zero_()
            work = dist.all_reduce(_bytes(whole), group=group, async_op=True)
        return self._waiter([work], what, whole)

    def reduce_scatter(self, part: Tensor, whole: Tensor, sizes: Sequence[int], what: str) -> Waiter:
        group, sizes = self._process_group, Sizes.of(sizes)
        route = nccl_route("reduce_scatter", sizes, whole.dtype)
        if route == "all_to_all":
            stacked = part.new_empty(self.size, len(part))

            def finish() -> None:
                part.copy_(reduce_stacked(stacked, "sum"))

            wait = self.all_to_all(stacked.view(-1), whole, [len(part)] * self.size, sizes, what)
            return then(wait, finish)
        if len(sizes.groups) == 1:
            works = [reduce_scatter_single(part, whole, group)] if sizes.total else []
            return self._waiter(works, what, part, whole)
        if route == "all_reduce":
            sums = torch.empty_like(whole)
            wait = self.all_reduce(sums, whole, "sum", what)
        else:
            padded, slot, sums = self._padded(whole.new_zeros, sizes)
            sums.copy_(whole)
            wait = self._waiter([reduce_scatter_single(padded[slot], padded, group)], what, padded)
        return _then_copy(wait, part, sums.narrow(0, sizes.offset(self.index), len(part)))

    def _padded(self, new: Callable[[int], Tensor], sizes: Sizes) -> tuple[Tensor, slice, Tensor]:
        """Returns a buffer with an equal slot for each rank, this rank's slot, and the parts' range."""
        assert sizes.lead is not None
        padded, start = new(self.size * sizes.largest), self.index * sizes.largest
        return padded, slice(start, start + sizes.largest), padded.narrow(0, sizes.lead, sizes.total)

    def all_reduce(self, out: Tensor, x: Tensor, kind: str, what: str) -> Waiter:
        if kind != "sum" or x.dtype not in NCCL_SUMS or not len(x):
            return reduce_gathered(self, out, x, kind, what)
        return self._waiter(
            [dist.all_reduce(out.copy_(x), group=self._process_group, async_op=True)], what, out
        )

    def all_to_all(
        self, out: Tensor, x: Tensor, receive: Sequence[int], send: Sequence[int], what: str
    ) -> Waiter:
        receive, send = ([size * x.itemsize for size in sizes] for sizes in (receive, send))
        work = dist.all_to_all_single(
            _bytes(out), _bytes(x), receive, send, self._process_group, async_op=True
        )
        return self._waiter([work], what, out, x)

    def swap(self, out: Tensor, x: Tensor, peer: int, what: str) -> Waiter:
        """Always a batch: a lone send or receive would run on another communicator than its peer's batch."""
        group = self._process_group
        halves = [(dist.irecv, out), (dist.isend, x)]
        batch = [
            dist.P2POp(fn, _bytes(data), group=group, group_peer=peer) for fn, data in halves if len(data)
        ]
        return self._waiter(dist.batch_isend_irecv(batch) if batch else (), what, out, x)


def _then_copy(wait: Waiter, target: Tensor, source: Tensor) -> Waiter:
    def copy() -> None:
        target.copy_(source)

    return then(wait, copy)


def _bytes(x: Tensor) -> Tensor:
    """Backends refuse some dtypes (int16, float8), so data that is only moved travels as bytes."""
    if len(x) <= 1:  # its stride can be anything
        x = x.as_strided(x.shape, (1,))
    return x.view(torch.uint8)
