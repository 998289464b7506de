"""`from_local`: each rank's own batch as one global batch."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from fshard.errors import MeshError, RankMismatchError
from fshard.layout import Coords, Shape, from_placements, spell
from fshard.layout.cut import intersect
from fshard.run.ranks.comm import Communicator, communicator
from fshard.run.tensors.flat_shard import form_of
from fshard.run.tensors.raw import checksum
from fshard.run.tensors.values import form_held, wrap
from fshard.trees import flatten, refuse_opaque

T = TypeVar("T")


class _Offer(NamedTuple):
    """What a rank says of one of its tensors."""

    shape: Shape
    sharded: bool
    checksum: int  # 0 unless another rank must hold the same values


def from_local(tree: T, mesh: DeviceMesh, axes: str | Sequence[str] | None = None) -> T:
    """Join the ranks' batches on dim 0, in rank order over `axes`.

    Sizes may differ on dim 0, in which case rows move so that the pieces are `DTensor`'s. Ranks that
    differ only along other axes must pass the same values, as must all ranks for a 0-d tensor.

    >>> import fshard, torch
    >>> mesh = fshard.make_mesh("cpu", dp=-1)
    >>> len(from_local(torch.ones(4, 16), mesh)) == 4 * mesh.size()
    True
    """
    comm = communicator(mesh)
    joined = _joined_axes(comm, axes)
    leaves, structure = flatten(tree)
    tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    paths = [".".join(path) or "the batch" for path in structure.paths()]
    for i in range(len(leaves)):
        if i not in tensors:
            refuse_opaque(leaves[i], f"In from_local, {paths[i]}")
    lines = [f"{paths[i]}: a {x.ndim}-d tensor of {x.dtype}" for i, x in tensors.items()]
    comm.host.agree("from_local()", [f"axes {comm.shape.named(joined)}", *lines])
    replicas = comm.shape.count(joined) < comm.host.size

    def offer(x: Tensor) -> _Offer:
        sharded = form_held(x) is not None
        return _Offer(tuple(x.shape), sharded, checksum(x) if not sharded and (replicas or not x.ndim) else 0)

    mine = [offer(x) for x in tensors.values()]
    shared = comm.host.share(mine, "from_local()")
    everyone = list(itertools.product(*map(range, comm.shape.sizes)))
    if len(shared) < len(everyone):  # a fake process group
        shared *= len(everyone)
    offers = [dict(zip(everyone, column, strict=True)) for column in zip(*shared, strict=True)]
    rows = [
        _rows(paths[i], x, by_rank, joined, comm)
        for (i, x), by_rank in zip(tensors.items(), offers, strict=True)
    ]
    for (i, x), counts in zip(tensors.items(), rows, strict=True):
        local = x.detach().to(comm.device, non_blocking=comm.device.type != "cpu")
        leaves[i] = _join(local, counts, joined, comm, x.requires_grad) if x.ndim else local
    result: T = structure.unflatten(leaves)
    return result


def _joined_axes(comm: Communicator, axes: str | Sequence[str] | None) -> tuple[int, ...]:
    names = comm.shape.names
    if axes is None and len(names) > 1:
        raise MeshError(
            f"from_local needs axes= on the mesh {comm.shape}: the axes whose ranks hold different rows."
        )
    chosen = names if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)
    if unknown := [name for name in chosen if name not in names]:
        raise MeshError(f"from_local was given the axis {unknown[0]!r}, but the mesh is {comm.shape}.")
    return tuple(axis for axis, name in enumerate(names) if name in chosen)


def _rows(
    path: str, x: Tensor, offers: dict[Coords, _Offer], joined: tuple[int, ...], comm: Communicator
) -> list[int]:
    """How many rows each rank along the joined axes has."""
    first = offers[comm.shape.origin]
    by_position: dict[int, tuple[int, _Offer]] = {}
    for rank, (coords, offer) in enumerate(offers.items()):
        if offer.sharded:
            raise MeshError(f"from_local takes plain tensors, but {path} is already sharded on rank {rank}.")
        if offer.shape[1:] != first.shape[1:]:
            raise RankMismatchError(
                f"from_local joins batches on dim 0, but {path} is {spell(first.shape, x.dtype)} on rank 0 "
                f"and {spell(offer.shape, x.dtype)} on rank {rank}. Pad every rank's batch to the same "
                "length."
            )
        twin, same = by_position.setdefault(comm.shape.index(joined, coords) if x.ndim else 0, (rank, offer))
        if same != offer:
            remedy = (
                f"They differ only along axes other than {comm.shape.named(joined)}, so give them the same "
                "batch."
                if x.ndim
                else "A 0-d tensor has no rows to join: pass the same one everywhere, or give it a dimension."
            )
            raise RankMismatchError(
                f"In from_local, {path} differs between ranks {twin} and {rank}. {remedy}"
            )
    return [offer.shape[0] for _, (_, offer) in sorted(by_position.items())] if x.ndim else []


def _join(
    local: Tensor, rows: list[int], joined: tuple[int, ...], comm: Communicator, requires_grad: bool
) -> Tensor:
    shape, mesh = (sum(rows), *local.shape[1:]), comm.shape
    layout = from_placements(
        shape, tuple(Shard(0) if a in joined else Replicate() for a in range(mesh.ndim)), mesh
    )
    wanted = [layout.spans(shape, coords)[0] for coords in mesh.peers(joined, comm.coords)]
    held = [((a, b),) if a < b else () for a, b in itertools.pairwise(itertools.accumulate(rows, initial=0))]
    if held != wanted:
        group, width = comm.group(joined), math.prod(shape[1:])
        receive = [width * sum(b - a for a, b in intersect(spans, wanted[group.index])) for spans in held]
        send = [width * sum(b - a for a, b in intersect(spans, held[group.index])) for spans in wanted]
        moved = local.new_empty(layout.piece_shape(shape, comm.coords))
        group.all_to_all(moved.view(-1), local.contiguous().view(-1), receive, send, "from_local()")()
        local = moved
    return wrap(local.contiguous(), form_of(shape, local.dtype, layout, comm), requires_grad)
