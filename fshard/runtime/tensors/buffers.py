"""The one buffer that holds a run of leaves, and `gather`, `to_local` and `as_dtensors`, which read it."""

import bisect
import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor, Shard
from torch.nn import Parameter

from fshard.compat.tensors import in_transform, is_ordinary, make_dtensor, storage_id
from fshard.ir import Layout, Run, Segment, from_placements, to_placements
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.tensors.flat_shard import FlatBuffer, FlatShard, TensorSpec, member_of
from fshard.runtime.tensors.relayout import copied_into, relayout
from fshard.runtime.tensors.values import is_flat_shard, local_held, public_spec, spec_held, whole_of
from fshard.trees import flatten, refuse_opaque, tensors_in

# Under `no_shard` and "rows", users hold plain views of a buffer, which have no `buffer` to say so.
VIEWED: weakref.WeakKeyDictionary[UntypedStorage, Run] = weakref.WeakKeyDictionary()


def is_viewed(x: Any) -> bool:
    """Whether it is a plain tensor in one of our buffers, which a step that it is donated to overwrites."""
    plain = type(x) in (Tensor, Parameter) and is_ordinary(x) and not in_transform()
    return plain and x.untyped_storage() in VIEWED


def as_buffer(data: Tensor, run: Run, specs: Sequence[TensorSpec]) -> FlatBuffer:
    """A buffer of ours, ready for `wrap_member`."""
    if not all(map(is_flat_shard, specs)) and data.nbytes == data.untyped_storage().nbytes():
        VIEWED[data.untyped_storage()] = run
    return FlatBuffer(data, run)


def zeroed_buffer(run: Run, specs: Sequence[TensorSpec]) -> FlatBuffer:
    comm = specs[0].comm
    size = run.size(run.segment.rank(comm.coords))
    return as_buffer(torch.zeros(size, dtype=specs[0].dtype, device=comm.device), run, specs)


@lru_cache(maxsize=4096)
def congruent(first: Segment, second: Segment) -> bool:
    """Whether they differ at most in their members' names, as a teacher's and a student's do."""
    first, second = (
        replace(s, members=tuple(replace(m, path="") for m in s.members)) for s in (first, second)
    )
    return first == second


def lies_in(held: TensorSpec | None, spec: TensorSpec) -> bool:
    """Whether a tensor that is `held` so has, on every rank, the piece that `spec` calls for."""
    if held is public_spec(spec):
        return True
    have, want = held and held.layout.slot, spec.layout.slot
    if held is None or not have or not want or not is_flat_shard(spec) or held.comm.mesh != spec.comm.mesh:
        return False
    return have.index == want.index and congruent(have.segment, want.segment)


def part_of(buffer: FlatBuffer, run: Run, comm: Communicator) -> Tensor | None:
    """The range of `buffer` that holds `run`, if it holds all of it."""
    if buffer.run == run:
        return buffer.data
    if (
        not congruent(buffer.run.segment, run.segment)
        or not buffer.run.start <= run.start <= run.stop <= buffer.run.stop
    ):
        return None
    rank = run.segment.rank(comm.coords)
    return buffer.data.narrow(0, buffer.run.offset(run.start, rank), run.size(rank))


def rejoined(buffers: Collection[FlatBuffer], run: Run, comm: Communicator) -> FlatBuffer | None:
    """`run`, whose members lie in `buffers`, if those are all ranges of one buffer."""
    if not all(congruent(buffer.run.segment, run.segment) for buffer in buffers):
        return None
    rank, data = run.segment.rank(comm.coords), next(iter(buffers)).data
    origins = {
        (
            storage_id(buffer.data),
            int(buffer.data.storage_offset()) - run.segment.offset(buffer.run.start, rank),
        )
        for buffer in buffers
    }
    if len(origins) > 1:
        return None
    start = origins.pop()[1] + run.segment.offset(run.start, rank)
    return FlatBuffer(data.as_strided((run.size(rank),), (1,), start), run)


def layout_held(x: Tensor) -> Layout | None:
    """How `x` is laid out, with the slot that it has if it is still a view of one of our buffers."""
    spec = spec_held(x)
    if isinstance(x, FlatShard) or x.is_meta or (run := VIEWED.get(local_held(x).untyped_storage())) is None:
        return None if spec is None else spec.layout
    start, members = local_held(x).storage_offset(), run.segment.members
    first = bisect.bisect_left(run.indices, start, key=lambda index: run.offset(index, 0))
    at_start = itertools.takewhile(lambda index: run.offset(index, 0) == start, run.indices[first:])
    index = next((index for index in at_start if members[index].shape == x.shape), None)
    return (None if spec is None else spec.layout) if index is None else Layout.stored(run.segment, index)


def local_in(x: Tensor, spec: TensorSpec) -> Tensor:
    """This rank's piece of any tensor in `spec`, moving it if need be. It may share the memory of `x`."""
    held, local, comm = spec_held(x), local_held(x).resolve_conj().resolve_neg(), spec.comm
    if spec.layout.slot and lies_in(held, spec):
        return local.reshape(-1).to(comm.device)
    source = Layout.whole(comm.shape)
    if held is not None and (held.comm is comm or held.comm.mesh == comm.mesh):
        source, local = held.layout, local.to(comm.device)
    elif held is not None:  # on another mesh
        local = whole_of(x).resolve_conj().resolve_neg()
    moved = relayout(local, spec.shape, source, spec.layout, comm)
    return moved.to(comm.device, non_blocking=comm.device.type != "cpu")


def packed_buffer(tensors: Sequence[Tensor], specs: Sequence[TensorSpec], run: Run) -> FlatBuffer:
    """A new buffer with a copy of this rank's range of each tensor."""
    buffer = zeroed_buffer(run, specs)
    for x, spec in zip(tensors, specs, strict=True):
        member_of(buffer, spec).copy_(local_in(x, spec))
    return buffer


T = TypeVar("T")


def _map_sharded(tree: T, what: str, change: Callable[[Tensor, TensorSpec], Tensor]) -> T:
    """Apply `change` to the sharded leaves, once the ranks are known to hold the same ones."""
    leaves, structure = flatten(tree)
    specs = {
        i: spec for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and (spec := spec_held(leaf))
    }
    paths = structure.paths()
    for i, leaf in enumerate(leaves):
        if i in specs:
            local_held(leaf)  # a donated leaf raises before anything moves
        elif any(map(spec_held, tensors_in(leaf))):
            refuse_opaque(leaf, f"In {what}, {'.'.join(paths[i]) or 'the tree'}")
    for comm in dict.fromkeys(spec.comm for spec in specs.values()):
        comm.control.agree(
            what, [f"{'.'.join(paths[i])}: {spec}" for i, spec in specs.items() if spec.comm is comm]
        )
    changed = [change(leaf, specs[i]) if i in specs else leaf for i, leaf in enumerate(leaves)]
    result: T = structure.unflatten(changed)
    return result


def _moved(x: Tensor, spec: TensorSpec, target: Layout) -> Tensor:
    return copied_into(local_held(x), spec.shape, spec.layout, target, spec.comm)


def gather(tree: T) -> T:
    """The tree with whole, plain tensors, on every rank. Every rank must call it.

    Donating `tree` later leaves the result as it is.

    >>> import fshard, torch
    >>> mesh = fshard.make_mesh("cpu", dp=-1)
    >>> params = fshard.distribute({"w": torch.ones(2, 2)}, mesh, lambda node: None)
    >>> gather(params)["w"].tolist()
    [[1.0, 1.0], [1.0, 1.0]]
    """

    def whole(x: Tensor, spec: TensorSpec) -> Tensor:
        return _moved(x, spec, Layout.whole(spec.comm.shape))

    leaves, structure = flatten(tree)
    own: T = structure.unflatten([x.detach().clone() if is_viewed(x) else x for x in leaves])
    return _map_sharded(own, "gather()", whole)


def to_local(tree: T) -> T:
    """This rank's pieces, as plain tensors that share their memory. A `FlatShard`'s is 1-D.

    >>> import fshard, torch
    >>> mesh = fshard.make_mesh("cpu", dp=-1)
    >>> params = fshard.distribute({"w": torch.ones(2, 2)}, mesh, lambda node: None)
    >>> to_local(params)
    {'w': tensor([1., 1., 1., 1.])}
    """
    leaves, structure = flatten(tree)
    result: T = structure.unflatten(
        [local_held(x) if isinstance(x, (FlatShard, DTensor)) else x for x in leaves]
    )
    return result


def as_dtensors(tree: T) -> T:
    """The tree with each `FlatShard` as a `DTensor`, split on a dimension by the unit's axes.

    Other leaves are not copied, so donating `tree` gives up their memory too.

    >>> import fshard, torch
    >>> mesh = fshard.make_mesh("cpu", dp=-1)
    >>> params = fshard.distribute({"w": torch.ones(2, 2)}, mesh, lambda node: None)
    >>> as_dtensors(params)["w"].placements
    (Shard(dim=0),)
    """

    def convert(x: Tensor, spec: TensorSpec) -> Tensor:
        if spec.layout.slot is None:
            return x
        placements = list(to_placements(spec.layout))
        for axis in spec.layout.slot.segment.over if spec.shape else ():
            placements[axis] = Shard(0)
        target = from_placements(spec.shape, tuple(placements), spec.comm.shape)
        result = make_dtensor(_moved(x, spec, target), spec.comm.mesh, tuple(placements), spec.shape)
        return result.requires_grad_(x.requires_grad)

    return _map_sharded(tree, "as_dtensors()", convert)
