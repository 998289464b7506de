"""What the backends' groups share, the group of one rank, and a group as a mesh axis."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fshard.ir.groups import Group, Waiter, reduce_stacked


def parts_of(whole: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    """Splits `whole` into a view for each rank."""
    return whole.split_with_sizes(list(sizes))


def then(first: Waiter, second: Waiter) -> Waiter:
    """Returns a waiter that calls both."""

    def wait() -> None:
        first()
        second()

    return wait


def reduce_gathered(group: Group, out: Tensor, x: Tensor, kind: str, what: str) -> Waiter:
    """Starts an all-reduce of any dtype and kind: every rank reduces all the values, in the same order."""
    stacked = x.new_empty(group.size, len(x))

    def finish() -> None:
        out.copy_(reduce_stacked(stacked, kind))

    return then(group.all_gather(stacked.view(-1), x, [len(x)] * group.size, what), finish)


class SoloGroup:
    """The `Group` of one rank, which needs no process group."""

    size, index = 1, 0

    def all_gather(self, whole: Tensor, part: Tensor, sizes: Sequence[int], what: str) -> Waiter:
        whole.copy_(part)
        return lambda: None

    def reduce_scatter(self, part: Tensor, whole: Tensor, sizes: Sequence[int], what: str) -> Waiter:
        return self.all_gather(part, whole, sizes, what)

    def all_reduce(self, out: Tensor, x: Tensor, kind: str, what: str) -> Waiter:
        return self.all_gather(out, x, (), what)

    def all_to_all(
        self, out: Tensor, x: Tensor, receive: Sequence[int], send: Sequence[int], what: str
    ) -> Waiter:
        return self.all_gather(out, x, (), what)

    def swap(self, out: Tensor, x: Tensor, peer: int, what: str) -> Waiter:
        return self.all_gather(out, x, (), what)


class MeshAxis:
    """Gives handlers and `shard_map` bodies an `Axis`, from a group of real ranks."""

    def __init__(self, group: Group, name: str) -> None:
        self._group, self._name = group, name
        self.size, self.index = group.size, group.index

    def all_reduce(self, x: Tensor, kind: str) -> Tensor:
        out = x.new_empty(x.shape)
        self._group.all_reduce(out.view(-1), _flat(x), kind, f"an all_reduce over {self._name}")()
        return out

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size, *x.shape)
        self._group.all_gather(
            out.view(-1), _flat(x), [x.numel()] * self.size, f"an all_gather over {self._name}"
        )()
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape[1:])
        sizes = [out.numel()] * self.size
        self._group.reduce_scatter(out.view(-1), _flat(x), sizes, f"a reduce_scatter over {self._name}")()
        return out

    def all_to_all(self, x: Tensor) -> Tensor:
        out, sizes = x.new_empty(x.shape), [x.numel() // self.size] * self.size
        self._group.all_to_all(out.view(-1), _flat(x), sizes, sizes, f"an all_to_all over {self._name}")()
        return out

    def permute(self, x: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        links = set(pairs)
        receive = [x.numel() * ((rank, self.index) in links) for rank in range(self.size)]
        send = [x.numel() * ((self.index, rank) in links) for rank in range(self.size)]
        out = torch.zeros_like(x, memory_format=torch.contiguous_format)
        inbox, outbox = out.view(-1)[: sum(receive)], _flat(x)[: sum(send)]
        self._group.all_to_all(inbox, outbox, receive, send, f"a permute over {self._name}")()
        return out


def _flat(x: Tensor) -> Tensor:
    return x.resolve_conj().contiguous().view(-1)
