"""New tensors laid out as given ones, down to the buffers that a step takes without copying."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fshard.compat.tensors import like_dtensor, storage_id
from fshard.layout import Run
from fshard.run.tensors.blocks import VIEWED
from fshard.run.tensors.flat_shard import Block, FlatShard, Form, member_of
from fshard.run.tensors.values import local_held


def blanks_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """No two of them overlap, even where those given do. Their values are unset."""
    shards = iter(_flat_shards([x for x in tensors if isinstance(x, FlatShard)]))
    views = _Views()
    return [
        next(shards) if isinstance(x, FlatShard) else _wrapped(views.like(local_held(x)), x) for x in tensors
    ]


def _flat_shards(shards: Sequence[FlatShard]) -> list[FlatShard]:
    """Neighbours share a buffer. A slot that comes again, as for an optimizer's moment, starts another."""
    seen: Counter[Hashable] = Counter()
    groups: defaultdict[Hashable, dict[int, int]] = defaultdict(dict)
    for position, x in enumerate(shards):
        slot = x.form.layout.slot
        assert slot is not None
        buffer = (x.block, slot.segment, x.dtype, x.form.comm)
        seen[buffer, slot.index] += 1
        groups[buffer, seen[buffer, slot.index]][slot.index] = position
    blanks: dict[int, FlatShard] = {}
    for members in groups.values():
        forms = [shards[position].form for position in members.values()]
        block = _block(dict(zip(members, forms, strict=True)))
        for position, form in zip(members.values(), forms, strict=True):
            blanks[position] = FlatShard.within(block, form, shards[position].requires_grad)
    return [blanks[position] for position in range(len(shards))]


def _block(members: Mapping[int, Form]) -> Block:
    """A buffer for these slots. Steps compute on the padding too, so that is zeroed."""
    first = members[min(members)]
    assert first.layout.slot is not None
    comm, run = first.comm, Run(first.layout.slot.segment, min(members), max(members) + 1)
    size = run.size(run.segment.rank(comm.coords))
    block, end = Block(torch.empty(size, dtype=first.dtype, device=comm.device), run), 0
    for index in sorted(members):
        member = member_of(block, members[index])
        block.data[end : member.storage_offset()].zero_()
        end = int(member.storage_offset()) + len(member)
    block.data[end:].zero_()
    return block


class _Views:
    """Under `no_shard` and "rows", leaves are plain views of a unit's buffer, and so are their blanks."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, tuple[Tensor, list[range]]] = {}

    def like(self, local: Tensor) -> Tensor:
        storage = local.untyped_storage()
        run = None if local.is_meta else VIEWED.get(storage)
        if run is None or not local.is_contiguous():
            return torch.empty_like(local, device="cpu" if local.is_meta else local.device)
        start, key = int(local.storage_offset()), (storage_id(local), local.dtype)
        stop = start + local.numel()
        if key not in self._buffers or any(start < r.stop and r.start < stop for r in self._buffers[key][1]):
            self._buffers[key] = local.new_zeros(storage.nbytes() // local.itemsize), []
            VIEWED[self._buffers[key][0].untyped_storage()] = run
        buffer, taken = self._buffers[key]
        taken.append(range(start, stop))
        return buffer[start:stop].view(local.shape)


def _wrapped(local: Tensor, like: Tensor) -> Tensor:
    if isinstance(like, DTensor):
        return like_dtensor(local, like, like.requires_grad)
    if isinstance(like, torch.nn.Parameter):
        return torch.nn.Parameter(local, like.requires_grad)
    return local.detach().requires_grad_(like.requires_grad)
