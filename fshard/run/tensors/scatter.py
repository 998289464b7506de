"""Handing out a tensor that only the mesh's first rank holds."""

import torch
from torch import Tensor

from fshard.layout.pieces import piece_of
from fshard.run.ranks.comm import Communicator
from fshard.run.tensors.flat_shard import Form


def scatter(out: Tensor, whole: Tensor, form: Form, what: str) -> None:
    """Fill `out` with this rank's piece of the first rank's `whole`. The others' is not read."""
    comm, layout = form.comm, form.layout
    split = tuple(sorted({*layout.split_axes, *(layout.slot.segment.over if layout.slot else ())}))
    copied = tuple(axis for axis in range(comm.shape.ndim) if axis not in split)
    group = comm.group(split)
    if not any(comm.coords[axis] for axis in copied):
        peers = comm.shape.peers(split, comm.coords)
        outbox, send = out.new_empty(0), [0] * len(peers)
        if comm.coords == comm.shape.origin:
            pieces = [piece_of(_plain(whole), layout, coords) for coords in peers]
            outbox, send = torch.cat(pieces).to(comm.device), [len(piece) for piece in pieces]
        group.all_to_all(out, outbox, _from_first(len(out), len(peers)), send, what)()
    _broadcast(out, comm, copied, what)


def _broadcast(x: Tensor, comm: Communicator, axes: tuple[int, ...], what: str) -> None:
    group = comm.group(axes)
    if group.size > 1:
        group.all_gather(x, x[:0] if group.index else x, _from_first(len(x), group.size), what)()


def _from_first(numel: int, ranks: int) -> list[int]:
    return [numel] + [0] * (ranks - 1)


def _plain(x: Tensor) -> Tensor:
    return x.detach().resolve_conj().resolve_neg()
