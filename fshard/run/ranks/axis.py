"""One mesh axis, for the collectives of handlers and `shard_map`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fshard.group import Group


class MeshAxis:
    """`Axis` on real ranks."""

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
