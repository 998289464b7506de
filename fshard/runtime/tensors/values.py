"""Converts between the tensors that users hold (plain, `DTensor`, `FlatShard`) and a spec with a local piece.

`gather`, `to_local` and `as_dtensors` do so for whole trees.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.nn import Parameter

from fshard.compat.dtensors import like_dtensor, metadata_of
from fshard.compat.tensors import (
    in_transform,
    is_ordinary,
    local_of,
    make_dtensor,
    split_factor_of,
    strided_shard,
)
from fshard.errors import FshardError
from fshard.errors.arguments import checks_arguments
from fshard.ir import Cut, Layout, MeshShape, Segment, Shape, Split, from_placements, spell, to_placements
from fshard.ir.cut import chunk_sizes
from fshard.runtime.ranks.comm import communicator
from fshard.runtime.ranks.control import before_agreeing
from fshard.runtime.ranks.signals import uninterrupted
from fshard.runtime.tensors.donated import DonatedTensor, note_views, refuse_donated
from fshard.runtime.tensors.dtensor import guard_dtensors
from fshard.runtime.tensors.flat_shard import VIEWED, FlatBuffer, FlatShard, TensorSpec, make_spec, member_of
from fshard.runtime.tensors.relayout import copied_into, relayout
from fshard.trees import flatten, flatten_parts, refuse_opaque, tensors_in
from fshard.trees.packed import PackedTensor, rebuilt

T = TypeVar("T")

guard_dtensors()

_MOST_SPECS = 4096
_SPECS: dict[tuple[int, int, int], tuple[TensorSpec, object]] = {}
"""By the ids of a `DTensor`'s metadata, which each entry keeps alive. Each call asks for it many times."""


def spec_held(x: Tensor) -> TensorSpec | None:
    """Returns how `x` is sharded; None for a plain tensor. A `DTensor`'s layout never has a slot."""
    if isinstance(x, FlatShard):
        return x.spec
    if not isinstance(x, DTensor):
        return None
    metadata = metadata_of(x)
    key = id(metadata[0]), id(metadata[1]), id(metadata[2])
    if (known := _SPECS.get(key)) is None:
        if len(_SPECS) >= _MOST_SPECS:
            _SPECS.clear()
        comm, shape = communicator(x.device_mesh), tuple(x.shape)
        layout = _dtensor_layout(shape, tuple(x.placements), comm.shape)
        known = _SPECS[key] = make_spec(shape, x.dtype, layout, comm), metadata
    return known[0]


def local_held(x: Tensor) -> Tensor:
    """Returns this rank's piece of `x`, sharing its memory, with no autograd history."""
    local = piece_of(x)
    if isinstance(local, DonatedTensor):
        refuse_donated(f"This tensor ({spec_held(x) or spell(tuple(x.shape), x.dtype)})")
    return local.detach() if local.requires_grad else local


def piece_of(x: Tensor) -> Tensor:
    """Returns the very tensor in which `x` keeps this rank's piece. It may be a `DonatedTensor`."""
    return x.to_local() if isinstance(x, FlatShard) else local_of(x) if isinstance(x, DTensor) else x


def is_donated(x: Tensor) -> bool:
    """Returns whether the values of `x` are gone: a step took its memory, or failed while updating it."""
    return x.donated if isinstance(x, FlatShard) else isinstance(piece_of(x), DonatedTensor)


def whole_of(x: Tensor) -> Tensor:
    """Returns all of `x`, on every rank of its mesh. It may share the memory of `x`."""
    local, spec = local_held(x), spec_held(x)
    if spec is None:
        return local
    return relayout(
        local.to(spec.comm.device), spec.shape, spec.layout, Layout.whole(spec.comm.shape), spec.comm
    )


def _is_special_partial(placement: Placement) -> bool:
    """Returns whether it is the pending part of a norm or of a masked look-up, which is no plain sum."""
    return isinstance(placement, Partial) and type(placement) is not Partial


@lru_cache(maxsize=4096)
def _dtensor_layout(shape: Shape, placements: tuple[Placement, ...], mesh: MeshShape) -> Layout:
    """Returns a `DTensor`'s layout. The axes of FSDP2's strided shards cut the pieces of the others."""
    if any(map(_is_special_partial, placements)):
        raise FshardError(
            f"A DTensor with the placements {placements} has a reduction pending that only DTensor can "
            "finish. Call fshard.gather or .full_tensor() on it first."
        )
    strided = {axis: found for axis, p in enumerate(placements) if (found := split_factor_of(p))}
    layout = from_placements(
        shape, tuple(Replicate() if a in strided else p for a, p in enumerate(placements)), mesh
    )
    blocks: dict[int, list[int]] = {}
    for axis, (dim, factor) in strided.items():
        ranks = mesh.sizes[axis]
        coarse = blocks.get(dim) or chunk_sizes(shape[dim], factor)
        blocks[dim] = [size for block in coarse for size in chunk_sizes(block, ranks)]
        if ranks > 1:
            layout = layout.on(
                axis, Split(dim, Cut.of(ranks, ((k % ranks, n) for k, n in enumerate(blocks[dim]))))
            )
    return layout


@lru_cache(maxsize=1 << 16)
def _public_placements(spec: TensorSpec) -> tuple[Placement, ...] | None:
    """Returns the placements of the `DTensor` that holds `spec`'s local piece as it is, if there is one."""
    slot = spec.layout.slot
    placements = list(to_placements(spec.layout))
    if slot is None:
        return tuple(placements)
    if slot.segment.kind != "rows" or not slot.segment.over or slot.segment.home or not spec.shape:
        return None
    mesh = slot.segment.mesh
    rivals = [axis for axis, placement in enumerate(placements) if placement == Shard(0)]
    later = [axis for axis in rivals if axis > slot.segment.over[0]]
    if later and (
        len(rivals) > 1
        or later[0] < slot.segment.over[-1]
        or spec.shape[0] % mesh.count([*later, *slot.segment.over])
    ):
        return None
    for axis in slot.segment.over:
        placements[axis] = strided_shard(0, mesh.count(later)) if later else Shard(0)
    return tuple(placements)


def is_flat_shard(spec: TensorSpec) -> bool:
    """Returns whether users hold a tensor of this spec as a `FlatShard`."""
    slot = spec.layout.slot
    return slot is not None and bool(slot.segment.axes) and _public_placements(spec) is None


@lru_cache(maxsize=1 << 16)
def public_spec(spec: TensorSpec) -> TensorSpec | None:
    """Returns what `spec_held` says of the tensor that `wrap` makes."""
    if is_flat_shard(spec):
        return spec
    placements = _public_placements(spec) or to_placements(spec.layout)
    if all(isinstance(placement, Replicate) for placement in placements):
        return None
    return make_spec(
        spec.shape, spec.dtype, _dtensor_layout(spec.shape, placements, spec.comm.shape), spec.comm
    )


@lru_cache(maxsize=1 << 16)
def public_shape(spec: TensorSpec) -> Shape:
    """Returns the shape of the local tensor inside what `wrap` makes, unless that is a `FlatShard`."""
    public = public_spec(spec)
    return spec.shape if public is None else public.layout.piece_shape(spec.shape, spec.comm.coords)


@lru_cache(maxsize=1 << 16)
def dtensor_template(spec: TensorSpec) -> DTensor:
    """Returns a `DTensor` with no memory to speak of, from which `like_dtensor` copies its metadata."""
    shape, placements = public_shape(spec), _public_placements(spec) or to_placements(spec.layout)
    local = torch.empty((), dtype=spec.dtype, device=spec.comm.device).expand(shape)
    return make_dtensor(local, spec.comm.mesh, placements, spec.shape)


def wrap(local: Tensor, spec: TensorSpec, requires_grad: bool = False) -> Tensor:
    """Returns the tensor that users get for a piece. Without a slot, DTensor must cut as `spec` does."""
    if is_flat_shard(spec):
        return FlatShard.of(spec, local, requires_grad)
    if spec.layout.slot is not None:
        local = local.view(public_shape(spec)).detach()  # so that it holds no other tensor on the storage
    if public_spec(spec) is None:
        return local.detach().requires_grad_() if requires_grad else local
    return like_dtensor(local, dtensor_template(spec), requires_grad)


def wrap_member(buffer: FlatBuffer, spec: TensorSpec, requires_grad: bool = False) -> Tensor:
    """Returns the tensor that users get for one member of a flat buffer."""
    if is_flat_shard(spec):
        return FlatShard.within(buffer, spec, requires_grad)
    member = wrap(member_of(buffer, spec), spec, requires_grad)
    note_views(buffer.data, [piece_of(member)])
    return member


def local_in(x: Tensor, spec: TensorSpec) -> Tensor:
    """Returns this rank's piece of `x` in `spec`, moved if need be. It may share the memory of `x`."""
    held, local, comm = spec_held(x), local_held(x).resolve_conj().resolve_neg(), spec.comm
    if spec.layout.slot and lies_in(held, spec):
        return local.reshape(-1).to(comm.device)
    if held is spec and local.device == comm.device:
        return local
    source = Layout.whole(comm.shape)
    if held is not None and (held.comm is comm or held.comm.mesh == comm.mesh):
        source, local = held.layout, local.to(comm.device)
    elif held is not None:  # on another mesh
        local = whole_of(x).resolve_conj().resolve_neg()
    moved = relayout(local, spec.shape, source, spec.layout, comm)
    return moved.to(comm.device, non_blocking=comm.device.type != "cpu")


def lies_in(held: TensorSpec | None, spec: TensorSpec) -> bool:
    """Returns whether a tensor with the spec `held` has, on every rank, the piece that `spec` wants."""
    if held is public_spec(spec):
        return True
    have, want = held and held.layout.slot, spec.layout.slot
    if held is None or not have or not want or not is_flat_shard(spec) or held.comm.mesh != spec.comm.mesh:
        return False
    return have.index == want.index and congruent(have.segment, want.segment)


@lru_cache(maxsize=4096)
def congruent(first: Segment, second: Segment) -> bool:
    """Returns whether they differ at most in their members' names, as a teacher's and a student's do."""
    first, second = (
        replace(s, members=tuple(replace(m, path="") for m in s.members)) for s in (first, second)
    )
    return first == second


@checks_arguments()
def gather(tree: T) -> T:
    """Returns the tree with whole, plain tensors, on every rank. Every rank must call it.

    Donating `tree` later leaves the result as it is. A quantized weight comes as its library's own tensor.

    >>> import fshard, torch
    >>> mesh = fshard.make_mesh("cpu", dp=-1)
    >>> params = fshard.distribute({"w": torch.ones(2, 2)}, mesh, lambda node: None)
    >>> gather(params)["w"].tolist()
    [[1.0, 1.0], [1.0, 1.0]]
    """

    def whole(x: Tensor, spec: TensorSpec) -> Tensor:
        return _moved(x, spec, Layout.whole(spec.comm.shape))

    def own(x: Any) -> Any:
        if isinstance(x, DTensor) and any(map(_is_special_partial, x.placements)):
            communicator(x.device_mesh).control.agree("gather()", [str(x.placements)])
            return x.full_tensor().detach()
        return x.detach().clone() if _is_viewed(x) else x

    leaves, structure = flatten_parts(tree)
    owned: T = structure.unflatten([own(x) for x in leaves])
    return rebuilt(_map_sharded(owned, "gather()", whole))


@checks_arguments()
def to_local(tree: T) -> T:
    """Returns this rank's pieces, as plain tensors that share their memory. A `FlatShard`'s is 1-D.

    A quantized weight gives a dict, with a piece of each of its parts.

    >>> import fshard, torch
    >>> mesh = fshard.make_mesh("cpu", dp=-1)
    >>> params = fshard.distribute({"w": torch.ones(2, 2)}, mesh, lambda node: None)
    >>> to_local(params)
    {'w': tensor([1., 1., 1., 1.])}
    """

    def local(x: Any) -> Any:
        if isinstance(x, PackedTensor):
            return {name: local(part) for name, part in x.parts.items()}
        return local_held(x) if isinstance(x, (FlatShard, DTensor, DonatedTensor)) else x

    leaves, structure = flatten(tree)
    result: T = structure.unflatten([local(x) for x in leaves])
    return result


@checks_arguments()
def as_dtensors(tree: T) -> T:
    """Returns the tree with each `FlatShard` as a `DTensor`, split on a dimension by the unit's axes.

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
        for axis in spec.layout.slot.segment.axes if spec.shape else ():
            placements[axis] = Shard(0)
        target = from_placements(spec.shape, tuple(placements), spec.comm.shape)
        result = make_dtensor(_moved(x, spec, target), spec.comm.mesh, tuple(placements), spec.shape)
        return result.requires_grad_(x.requires_grad)

    return _map_sharded(tree, "as_dtensors()", convert)


@uninterrupted()
def _map_sharded(tree: T, what: str, change: Callable[[Tensor, TensorSpec], Tensor]) -> T:
    """Applies `change` to the sharded leaves, once the ranks are known to hold the same ones."""
    leaves, structure = flatten_parts(tree)
    specs = {
        i: spec for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and (spec := spec_held(leaf))
    }
    paths = structure.paths()
    comms = dict.fromkeys(spec.comm for spec in specs.values())
    with ExitStack() as guards:
        for comm in comms:
            guards.enter_context(before_agreeing(comm.control, what))
        for leaf, path in zip(leaves, paths, strict=True):
            if isinstance(leaf, Tensor):
                if is_donated(leaf):
                    refuse_donated(f"In {what}, {'.'.join(path) or 'the tensor'}")
            elif any(map(spec_held, tensors_in(leaf))):
                refuse_opaque(leaf, f"In {what}, {'.'.join(path) or 'the tree'}")
    for comm in comms:
        comm.control.agree(
            what, [f"{'.'.join(paths[i])}: {spec}" for i, spec in specs.items() if spec.comm is comm]
        )
    changed = [change(leaf, specs[i]) if i in specs else leaf for i, leaf in enumerate(leaves)]
    result: T = structure.unflatten(changed)
    return result


def _moved(x: Tensor, spec: TensorSpec, target: Layout) -> Tensor:
    return copied_into(local_held(x), spec.shape, spec.layout, target, spec.comm)


def _is_viewed(x: Any) -> bool:
    """Returns whether `x` is a plain view of a flat buffer, which a step overwrites if it is donated."""
    plain = type(x) in (Tensor, Parameter) and is_ordinary(x) and not in_transform()
    return plain and x.untyped_storage() in VIEWED
