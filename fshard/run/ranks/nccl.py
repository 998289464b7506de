"""Collectives on GPUs."""

import itertools
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from fshard.compat.collectives import all_gather_single, reduce_scatter_single
from fshard.errors import MeshError
from fshard.group import Wait, reduce_stacked
from fshard.run.ranks.groups import ranges_of, reduce_gathered, then

_NATIVE_SUMS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)


class NativeGroup:
    """NCCL: the backend's own collectives, on its own stream. Nothing here synchronises the host.

    A collective starts after the work already on the current stream, and `wait` orders that stream
    after it. Its tensors are held until then, so the caching allocator can't hand them out early.
    """

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self._process_group = process_group
        self.size, self.index = process_group.size(), process_group.rank()

    def _waiter(self, works: Iterable[dist.Work | None], what: str, *held: Tensor) -> Wait:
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

    def all_gather(self, whole: Tensor, part: Tensor, sizes: Sequence[int], what: str) -> Wait:
        group = self._process_group
        if len(set(sizes)) == 1:
            works = [all_gather_single(_bytes(whole), _bytes(part), group)] if sizes[0] else []
            return self._waiter(works, what, whole, part)
        ranges = ranges_of(whole, sizes)
        ranges[self.index].copy_(part)
        works = [
            dist.broadcast(_bytes(ranges[rank]), group=group, async_op=True, group_src=rank)
            for rank in itertools.compress(range(self.size), sizes)
        ]
        return self._waiter(works, what, whole)

    def reduce_scatter(self, part: Tensor, whole: Tensor, sizes: Sequence[int], what: str) -> Wait:
        if len(set(sizes)) == 1 and sizes[0] and whole.dtype in _NATIVE_SUMS:
            return self._waiter([reduce_scatter_single(part, whole, self._process_group)], what, part, whole)
        stacked = part.new_empty(self.size, len(part))

        def finish() -> None:
            part.copy_(reduce_stacked(stacked, "sum"))

        return then(self.all_to_all(stacked.view(-1), whole, [len(part)] * self.size, sizes, what), finish)

    def all_reduce(self, out: Tensor, x: Tensor, kind: str, what: str) -> Wait:
        if kind != "sum" or x.dtype not in _NATIVE_SUMS or not len(x):
            return reduce_gathered(self, out, x, kind, what)
        return self._waiter(
            [dist.all_reduce(out.copy_(x), group=self._process_group, async_op=True)], what, out
        )

    def all_to_all(
        self, out: Tensor, x: Tensor, receive: Sequence[int], send: Sequence[int], what: str
    ) -> Wait:
        receive, send = ([size * x.itemsize for size in sizes] for sizes in (receive, send))
        work = dist.all_to_all_single(
            _bytes(out), _bytes(x), receive, send, self._process_group, async_op=True
        )
        return self._waiter([work], what, out, x)


def _bytes(x: Tensor) -> Tensor:
    """Backends refuse some dtypes (int16, float8), so data that is only moved travels as bytes."""
    if len(x) <= 1:  # its stride can be anything
        x = x.as_strided(x.shape, (1,))
    return x.view(torch.uint8)
