"""Self-attention on a sequence that is split evenly over a mesh axis. There are three ways to run it.

- `_Neighbours`: under a short window, each rank fetches the keys that its own queries reach.
- `_Heads`: if the ranks divide the key heads, each takes some heads of the whole sequence.
- `_Gathered`: otherwise each gathers the keys, a few heads at a time.

Each takes and returns a rank's own positions, so the backward pass fetches again what it needs. What is sent
depends only on shapes, and so the host never waits for a value.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fshard.ir.groups import Axis
from fshard.kernels.attention import Attention, Gradients, heads_last
from fshard.kernels.halo import fetch, overlap, padded, pieces, send_back
from fshard.kernels.masks import Mask

_MOST_GATHERED = 1 << 27  # bytes of keys and values, unless one head has more


@dataclass(frozen=True)
class SplitAttention:
    """One way to run `attention`. Its methods are those of `Attention`, on this rank's positions."""

    attention: Attention
    axis: Axis
    mask: Mask  # as it is known without its marks' values, which therefore decide nothing that is sent

    @staticmethod
    def of(attention: Attention, axis: Axis, key: Tensor) -> "SplitAttention":
        """Returns the way that sends least. All the axis's ranks pick the same."""
        mask = attention.mask
        if key.is_cpu:  # where reading the marks is no wait
            attention = replace(attention, mask=mask.surveyed())
        width, reach = -(-mask.keys // axis.size), sum(mask.reach)
        if reach <= width and 2 * reach < mask.keys:  # with more, the first rank would be left half idle
            return _Neighbours(attention, axis, mask)
        if key.shape[1] % axis.size == 0:
            return _Heads(attention, axis, mask)
        return (_Neighbours if 4 * reach <= mask.keys else _Gathered)(attention, axis, mask)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, sums: Tensor
    ) -> Gradients:
        raise NotImplementedError

    @property
    def length(self) -> int:
        return self.mask.keys

    @cached_property
    def held(self) -> list[range]:
        return pieces(self.length, self.axis.size)

    @property
    def own(self) -> range:
        return self.held[self.axis.index]

    @property
    def width(self) -> int:
        """The most positions that a rank holds. Padded to that, the pieces still lie end to end."""
        return len(self.held[0])


def _joined(key: Tensor, value: Tensor) -> Tensor:
    """Returns the two as one tensor to send, with the positions first."""
    return torch.cat([x.permute(2, 0, 1, 3) for x in (key, value)], -1)


def _parted(both: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the inverse of `_joined`, as views."""
    both = both.permute(1, 2, 0, 3)
    return both[..., : key.shape[-1]], both[..., key.shape[-1] :]


def _wide_zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))


class _Neighbours(SplitAttention):
    @cached_property
    def _reached(self) -> list[range]:
        (back, ahead), whole = self.mask.reach, range(self.length)
        return [overlap(range(x.start - back, x.stop + ahead), whole) if x else x for x in self.held]

    @property
    def _starts(self) -> tuple[int, int]:
        return self.own.start, self._reached[self.axis.index].start

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        both = fetch(_joined(key, value), 0, self.length, self._reached, self.axis)
        return self.attention.forward(query, *_parted(both, key), self._starts)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, sums: Tensor
    ) -> Gradients:
        both = fetch(_joined(key, value), 0, self.length, self._reached, self.axis)
        total = _wide_zeros(both)
        of_query, _, _ = self.attention.backward(
            grad, query, *_parted(both, key), out, sums, self._starts, _parted(total, key)
        )
        del both
        total = send_back(total, 0, self.length, self._reached, self.axis)
        of_key, of_value = (heads_last(x, x.shape[-1], key.dtype).copy_(x) for x in _parted(total, key))
        return of_query, of_key, of_value


class _Heads(SplitAttention):
    def _by_heads(self, x: Tensor) -> Tensor:
        """Swaps all the heads of this rank's positions for all the positions of its heads."""
        parts = padded(x, 2, self.width).unflatten(1, (self.axis.size, -1)).permute(1, 3, 0, 2, 4)
        return self.axis.all_to_all(parts.contiguous()).flatten(0, 1)[: self.length].permute(1, 2, 0, 3)

    def _by_positions(self, x: Tensor) -> Tensor:
        """Returns the inverse of `_by_heads`."""
        parts = (
            padded(x, 2, self.axis.size * self.width).unflatten(2, (-1, self.width)).permute(2, 0, 3, 1, 4)
        )
        received = self.axis.all_to_all(parts.contiguous())[:, :, : len(self.own)]
        return received.permute(1, 2, 0, 3, 4).flatten(2, 3).transpose(1, 2)

    def _of_own_heads(self, query: Tensor) -> Attention:
        heads = query.shape[1] // self.axis.size
        return self.attention.of_heads(self.axis.index * heads, heads)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = map(self._by_heads, (query, key, value))
        out, sums = self._of_own_heads(query).forward(q, k, v)
        del q, k, v
        return self._by_positions(out), self._by_positions(sums.unsqueeze(-1)).squeeze(-1)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, sums: Tensor
    ) -> Gradients:
        grad, q, k, v, out, sums = map(self._by_heads, (grad, query, key, value, out, sums.unsqueeze(-1)))
        grads = self._of_own_heads(query).backward(grad, q, k, v, out, sums.squeeze(-1))
        del grad, q, k, v, out, sums
        of_query, of_key, of_value = map(self._by_positions, grads)
        return of_query, of_key, of_value


class _Gathered(SplitAttention):
    """Under a causal mask, ranks `r` and `ranks - 1 - r` swap the second halves of their queries.

    Of `2 * ranks` chunks, rank `r` then computes `2 * r` and `2 * ranks - 1 - 2 * r`: the same work for each.
    """

    @property
    def _kept(self) -> int:
        """How many of its first queries a rank computes itself."""
        return -(-self.width // 2) if self.mask.causal else self.width

    @cached_property
    def _shares(self) -> list[range]:
        """The queries that this rank computes: its own, and then any of its partner's."""
        partner = self.held[-1 - self.axis.index]
        return [self.own[: self._kept], partner[self._kept :]][: 1 + (self._kept < self.width)]

    def _swapped(self, x: Tensor, count: int) -> Tensor:
        pairs = list(enumerate(reversed(range(self.axis.size))))
        return self.axis.permute(padded(x, 2, self.width - self._kept), pairs)[:, :, :count]

    def _dealt(self, x: Tensor) -> list[Tensor]:
        """Returns a tensor of this rank's positions, for each of its shares."""
        return [
            x[:, :, : self._kept],
            *(self._swapped(x[:, :, self._kept :], len(s)) for s in self._shares[1:]),
        ]

    def _collected(self, parts: Sequence[Tensor]) -> Tensor:
        """Returns the inverse of `_dealt`, with the heads last in memory."""
        parts = [parts[0], *(self._swapped(x, len(self.own[self._kept :])) for x in parts[1:])]
        return torch.cat([x.transpose(1, 2) for x in parts], 1).transpose(1, 2)

    def _turns(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Attention, slice, slice]]:
        """Yields the attention of each group of heads, and where those lie in the query and in the key."""
        nbytes = len(key) * self.length * (key.shape[-1] + value.shape[-1]) * key.itemsize
        count, group = max(_MOST_GATHERED // nbytes, 1), query.shape[1] // key.shape[1]
        for first in range(0, key.shape[1], count):
            last = min(first + count, key.shape[1])
            attention = self.attention.of_heads(first * group, (last - first) * group)
            yield attention, slice(first * group, last * group), slice(first, last)

    def _gathered(self, key: Tensor, value: Tensor) -> Tensor:
        return self.axis.all_gather(padded(_joined(key, value), 0, self.width)).flatten(0, 1)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        queries = self._dealt(query)
        outs = [heads_last(x, value.shape[-1]) for x in queries]
        sums = [_wide_zeros(x[..., 0]) for x in queries]
        for attention, heads, key_heads in self._turns(query, key, value):
            keys = _parted(self._gathered(key[:, key_heads], value[:, key_heads])[: self.length], key)
            for k, share in enumerate(self._shares):
                outs[k][:, heads], sums[k][:, heads] = attention.forward(
                    queries[k][:, heads], *keys, (share.start, 0)
                )
            del keys
        del queries
        return self._collected(outs), self._collected(sums)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, sums: Tensor
    ) -> Gradients:
        dealt = list(zip(*map(self._dealt, (grad, query, out, sums)), strict=True))
        of_queries = [heads_last(share[1], query.shape[-1]) for share in dealt]
        of_key, of_value = (heads_last(x, x.shape[-1]) for x in (key, value))
        for attention, heads, key_heads in self._turns(query, key, value):
            both = self._gathered(key[:, key_heads], value[:, key_heads])
            total = _wide_zeros(both)
            keys, into = (_parted(x[: self.length], key) for x in (both, total))
            for share, tensors, of_query in zip(self._shares, dealt, of_queries, strict=True):
                grad, q, out, sums = (x[:, heads] for x in tensors)
                of_query[:, heads] = attention.backward(grad, q, *keys, out, sums, (share.start, 0), into)[0]
            del both, keys, into
            total = self.axis.reduce_scatter(total.unflatten(0, (-1, self.width)))
            of_key[:, key_heads], of_value[:, key_heads] = _parted(total[: len(self.own)], key)
        return self._collected(of_queries), of_key, of_value
