"""`from_local`: each rank's own batch as one global batch.

A steady call is one exchange of a fixed size. Each rank predicts every rank's rows from its own: that
they are as they were the last time that it had these, or else all equal. The ranks compare digests of
their predictions, and only if those differ do they tell each other their shapes. With `pad`, they
first agree on the lengths, in `padding.py`.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from fshard.errors import MeshError, RankMismatchError
from fshard.errors.arguments import checks_arguments
from fshard.ir import Coords, Layout, MeshShape, Shape, from_placements, spell
from fshard.ir.cut import intersect
from fshard.runtime.ranks.comm import Communicator, communicator
from fshard.runtime.ranks.control import all_or_none, before_agreeing, digest
from fshard.runtime.ranks.signals import uninterrupted
from fshard.runtime.tensors.checksums import checksum
from fshard.runtime.tensors.flat_shard import make_spec
from fshard.runtime.tensors.padding import longest_lengths, paddings
from fshard.runtime.tensors.values import spec_held, wrap
from fshard.trees import Path, flatten, refuse_opaque

T = TypeVar("T")

_WHAT = "from_local()"
_REMEMBERED = 64  # uneven batches


class _Summary(NamedTuple):
    """What a rank says of one of its tensors."""

    shape: Shape
    sharded: bool
    checksum: int  # 0 unless another rank must hold the same values


@dataclass(frozen=True)
class _RowCounts:
    """How many rows a tensor has on all the ranks together, and which of them must move."""

    total: int
    code: int = 0  # a digest of each rank's count, if they differ
    receive: Sequence[int] = ()  # from each rank. Empty if no row moves anywhere
    send: Sequence[int] = ()


_UNEVEN: dict[tuple[Communicator, tuple[int, ...], tuple[int, ...]], list[_RowCounts]] = {}
"""By the joined axes and this rank's own row counts."""


@checks_arguments()
@uninterrupted()
def from_local(
    tree: T,
    mesh: DeviceMesh,
    axes: str | Sequence[str] | None = None,
    *,
    pad: Mapping[str, float] | Mapping[int, float] | None = None,
    multiple: int = 1,
) -> T:
    """Joins the ranks' batches on dim 0, in rank order over `axes`.

    Sizes may differ on dim 0, in which case rows move so that the pieces are `DTensor`'s. Ranks that
    differ only along other axes must pass the same values, as must all ranks for a 0-d tensor.

    Args:
        pad: A fill for each tensor that may also differ on dim 1, by the last key of its path. Each is
            padded on the right, to its own longest among the ranks.
        multiple: What the padded lengths are rounded up to.

    >>> import fshard, torch
    >>> mesh = fshard.make_mesh("cpu", dp=-1)
    >>> len(from_local(torch.ones(4, 16), mesh)) == 4 * mesh.size()
    True
    >>> batch = from_local({"labels": torch.tensor([[7, 8, 9]])}, mesh, pad={"labels": -100}, multiple=4)
    >>> fshard.gather(batch)["labels"][0]
    tensor([   7,    8,    9, -100])
    """
    comm = communicator(mesh)
    joined = _joined_axes(comm, axes)
    replicas = comm.shape.count(joined) < comm.control.size
    with before_agreeing(comm.control, _WHAT):
        leaves, structure = flatten(tree)
        tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        paths = structure.paths()
        for i in range(len(leaves)):
            if i not in tensors:
                refuse_opaque(leaves[i], f"In from_local, {_spelled(paths[i])}")
        padded = paddings(leaves, paths, pad, multiple)
        summaries = {i: _summary(x, replicas) for i, x in tensors.items()}
        for i, x in tensors.items():
            if not summaries[i].sharded:
                leaves[i] = x.detach().to(comm.device, non_blocking=comm.device.type != "cpu")
                leaves[i] = leaves[i].contiguous() if x.ndim else leaves[i]
    lines = [f"axes {comm.shape.named(joined)}"]
    for i, x in tensors.items():
        padding = f" with {padded[i]}" if i in padded else ""
        lines.append(f"{_spelled(paths[i])}: a {x.ndim}-d tensor of {x.dtype}{padding}")
    if padded:
        lengths = longest_lengths([tensors[i].shape[1] for i in padded], comm.control, _WHAT, lines)
        with before_agreeing(comm.control, _WHAT):
            for i, longest in zip(padded, lengths, strict=True):
                if not summaries[i].sharded:
                    leaves[i] = padded[i].apply(leaves[i], longest)
                    summaries[i] = summaries[i]._replace(shape=tuple(leaves[i].shape))
    named = [(paths[i], x) for i, x in tensors.items()]
    rows = _agree_on_rows(named, [*summaries.values()], lines, joined, comm)
    for (i, x), its_rows in zip(tensors.items(), rows, strict=True):
        if x.ndim:
            leaves[i] = _join(leaves[i], its_rows, joined, comm, x.requires_grad)
    result: T = structure.unflatten(leaves)
    return result


def _spelled(path: Path) -> str:
    return ".".join(path) or "the batch"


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


def _summary(x: Tensor, replicas: bool) -> _Summary:
    sharded = spec_held(x) is not None
    return _Summary(tuple(x.shape), sharded, checksum(x) if not sharded and (replicas or not x.ndim) else 0)


def _agree_on_rows(
    named: Sequence[tuple[Path, Tensor]],
    mine: list[_Summary],
    lines: Sequence[str],
    joined: tuple[int, ...],
    comm: Communicator,
) -> list[_RowCounts]:
    """Returns each tensor's rows. If the ranks' batches can't be joined, it raises on all of them."""
    mesh, own = comm.shape, tuple(s.shape[0] if s.shape else 0 for s in mine)
    key = (comm, joined, own)
    rows = _UNEVEN.get(key) or [_RowCounts(count * mesh.count(joined)) for count in own]
    common = [(r.total, r.code, s.shape[1:] if s.shape else s) for r, s in zip(rows, mine, strict=True)]
    unsettled, _ = comm.control.agree(
        _WHAT,
        lines,
        flag=any(s.sharded for s in mine),
        detail=digest(repr(common)),
        balance=_balance(mine, joined, comm),
    )
    if not unsettled:
        return rows
    shared = comm.control.share(mine, _WHAT)
    everyone = list(itertools.product(*map(range, mesh.sizes)))
    if len(shared) < len(everyone):  # a fake process group
        shared *= len(everyone)
    rows = [
        _deal(_counts(path, x, dict(zip(everyone, column, strict=True)), joined, mesh), joined, comm)
        for (path, x), column in zip(named, zip(*shared, strict=True), strict=True)
    ]
    _UNEVEN.pop(key, None)
    if any(r.code for r in rows):
        _UNEVEN[key] = rows
    if len(_UNEVEN) > _REMEMBERED:
        del _UNEVEN[next(iter(_UNEVEN))]
    return rows


def _balance(mine: list[_Summary], joined: tuple[int, ...], comm: Communicator) -> int | None:
    """Returns this rank's term of a sum that is zero if all ranks match their replicas, if they have any.

    The first of each set of replicas subtracts its digest once for each of the others, which add theirs.
    """
    mesh = comm.shape
    others = [axis for axis in range(mesh.ndim) if axis not in joined]
    if mesh.count(others) == 1:
        return None
    code = digest(repr((mesh.index(joined, comm.coords), mine)))
    return code if mesh.index(others, comm.coords) else code * (1 - mesh.count(others))


def _counts(
    keys: Path, x: Tensor, summaries: dict[Coords, _Summary], joined: tuple[int, ...], mesh: MeshShape
) -> list[int]:
    """Returns how many rows each rank along the joined axes has."""
    path, first = _spelled(keys), summaries[mesh.origin]
    by_position: dict[int, tuple[int, _Summary]] = {}
    for rank, (coords, summary) in enumerate(summaries.items()):
        if summary.sharded:
            raise MeshError(f"from_local takes plain tensors, but {path} is already sharded on rank {rank}.")
        if summary.shape[1:] != first.shape[1:]:
            raise RankMismatchError(
                f"from_local joins batches on dim 0, but {path} is {spell(first.shape, x.dtype)} on rank 0 "
                f"and {spell(summary.shape, x.dtype)} on rank {rank}. "
                + _how_to_pad(keys, first.shape, summary.shape)
            )
        twin, same = by_position.setdefault(mesh.index(joined, coords) if x.ndim else 0, (rank, summary))
        if same != summary:
            remedy = (
                f"They differ only along axes other than {mesh.named(joined)}, so give them the same batch."
                if x.ndim
                else "A 0-d tensor has no rows to join: pass the same one everywhere, or give it a dimension."
            )
            raise RankMismatchError(
                f"In from_local, {path} differs between ranks {twin} and {rank}. {remedy}"
            )
    return [summary.shape[0] for _, (_, summary) in sorted(by_position.items())] if x.ndim else []


def _how_to_pad(path: Path, shape: Shape, other: Shape) -> str:
    if shape[2:] != other[2:]:
        return "Pad every rank's batch to the same sizes after dim 1: pad= lengthens only that dimension."
    if not path:
        return "Pad it to the longest by naming it: from_local({'x': x}, mesh, pad={'x': fill})."
    return f"Pad it to the longest by giving its fill: pad={{{path[-1]!r}: fill}}."


def _deal(counts: list[int], joined: tuple[int, ...], comm: Communicator) -> _RowCounts:
    """Returns the moves that give each rank the rows that `DTensor` would."""
    mesh, total = comm.shape, sum(counts)
    if len(set(counts)) <= 1:
        return _RowCounts(total)
    layout, code = _layout((total,), joined, mesh), digest(repr(counts))
    wanted = [layout.spans((total,), coords)[0] for coords in mesh.peers(joined, comm.coords)]
    starts = itertools.accumulate(counts, initial=0)
    held = [((a, b),) if a < b else () for a, b in itertools.pairwise(starts)]
    if held == wanted:
        return _RowCounts(total, code)
    index = mesh.index(joined, comm.coords)
    receive = [sum(b - a for a, b in intersect(spans, wanted[index])) for spans in held]
    send = [sum(b - a for a, b in intersect(spans, held[index])) for spans in wanted]
    return _RowCounts(total, code, receive, send)


def _layout(shape: Shape, joined: tuple[int, ...], mesh: MeshShape) -> Layout:
    placements = tuple(Shard(0) if axis in joined else Replicate() for axis in range(mesh.ndim))
    return from_placements(shape, placements, mesh)


def _join(
    local: Tensor, rows: _RowCounts, joined: tuple[int, ...], comm: Communicator, requires_grad: bool
) -> Tensor:
    shape = (rows.total, *local.shape[1:])
    layout = _layout(shape, joined, comm.shape)
    if rows.send:
        with all_or_none(comm.control, _WHAT):
            moved = local.new_empty(layout.piece_shape(shape, comm.coords))
        receive, send = ([n * math.prod(shape[1:]) for n in counts] for counts in (rows.receive, rows.send))
        comm.group(joined).all_to_all(moved.view(-1), local.view(-1), receive, send, _WHAT)()
        local = moved
    return wrap(local, make_spec(shape, local.dtype, layout, comm), requires_grad)
