"""Between the tensors that users hold (plain, `DTensor`, `FlatShard`) and a layout with a local piece."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fshard.compat.tensors import like_dtensor, local_of, make_dtensor, split_factor_of, strided_shard
from fshard.ir import Cut, Layout, MeshShape, Shape, Split, from_placements, to_placements
from fshard.ir.cut import chunk_sizes
from fshard.runtime.ranks.comm import communicator
from fshard.runtime.tensors.flat_shard import FlatBuffer, FlatShard, TensorSpec, make_spec, member_of
from fshard.runtime.tensors.relayout import relayout


def spec_held(x: Tensor) -> TensorSpec | None:
    """How `x` is sharded; None for a plain tensor. A `DTensor`'s layout never has a slot."""
    if isinstance(x, FlatShard):
        return x.spec
    if not isinstance(x, DTensor):
        return None
    comm, shape = communicator(x.device_mesh), tuple(x.shape)
    return make_spec(shape, x.dtype, dtensor_layout(shape, tuple(x.placements), comm.shape), comm)


def local_held(x: Tensor) -> Tensor:
    """This rank's piece of `x`, sharing its memory, with no autograd history."""
    if isinstance(x, FlatShard):
        return x.to_local()
    local = local_of(x) if isinstance(x, DTensor) else x
    return local.detach() if local.requires_grad else local


def whole_of(x: Tensor) -> Tensor:
    """All of `x`, on every rank of its mesh. It may share the memory of `x`."""
    local, spec = local_held(x), spec_held(x)
    if spec is None:
        return local
    return relayout(
        local.to(spec.comm.device), spec.shape, spec.layout, Layout.whole(spec.comm.shape), spec.comm
    )


@lru_cache(maxsize=4096)
def dtensor_layout(shape: Shape, placements: tuple[Placement, ...], mesh: MeshShape) -> Layout:
    """`from_placements`, and FSDP2's strided shards too: those axes cut the pieces of the others."""
    strided = {axis: found for axis, p in enumerate(placements) if (found := split_factor_of(p))}
    layout = from_placements(
        shape, tuple(Replicate() if a in strided else p for a, p in enumerate(placements)), mesh
    )
    blocks: dict[int, list[int]] = {}
    for axis, (dim, factor) in strided.items():
        ranks = mesh.sizes[axis]
        coarse = blocks.get(dim) or chunk_sizes(shape[dim], factor)
        blocks[dim] = [size for buffer in coarse for size in chunk_sizes(buffer, ranks)]
        if ranks > 1:
            layout = layout.on(
                axis, Split(dim, Cut.of(ranks, ((k % ranks, n) for k, n in enumerate(blocks[dim]))))
            )
    return layout


@lru_cache(maxsize=1 << 16)
def public_placements(spec: TensorSpec) -> tuple[Placement, ...] | None:
    """The placements of the `DTensor` that holds `spec`'s local piece as it is, if there is one."""
    slot = spec.layout.slot
    placements = list(to_placements(spec.layout))
    if slot is None:
        return tuple(placements)
    if slot.segment.kind != "rows" or not slot.segment.over or not spec.shape:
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
    """Whether users hold this form as a `FlatShard`."""
    slot = spec.layout.slot
    return slot is not None and bool(slot.segment.over) and public_placements(spec) is None


@lru_cache(maxsize=1 << 16)
def public_spec(spec: TensorSpec) -> TensorSpec | None:
    """What `spec_held` says of the tensor that `wrap` makes."""
    if is_flat_shard(spec):
        return spec
    placements = public_placements(spec) or to_placements(spec.layout)
    if all(isinstance(placement, Replicate) for placement in placements):
        return None
    return make_spec(
        spec.shape, spec.dtype, dtensor_layout(spec.shape, placements, spec.comm.shape), spec.comm
    )


@lru_cache(maxsize=1 << 16)
def public_shape(spec: TensorSpec) -> Shape:
    """The shape of the local tensor inside what `wrap` makes, unless that is a `FlatShard`."""
    public = public_spec(spec)
    return spec.shape if public is None else public.layout.piece_shape(spec.shape, spec.comm.coords)


@lru_cache(maxsize=1 << 16)
def dtensor_template(spec: TensorSpec) -> DTensor:
    shape, placements = public_shape(spec), public_placements(spec) or to_placements(spec.layout)
    local = torch.empty((), dtype=spec.dtype, device=spec.comm.device).expand(shape)
    return make_dtensor(local, spec.comm.mesh, placements, spec.shape)


def wrap(local: Tensor, spec: TensorSpec, requires_grad: bool = False) -> Tensor:
    """The tensor that users get for this rank's piece. Without a slot, DTensor must cut as `spec` does."""
    if is_flat_shard(spec):
        return FlatShard.of(spec, local, requires_grad)
    if spec.layout.slot is not None:
        local = local.view(public_shape(spec))
    if public_spec(spec) is None:
        return local.detach().requires_grad_() if requires_grad else local
    return like_dtensor(local, dtensor_template(spec), requires_grad)


def wrap_member(buffer: FlatBuffer, spec: TensorSpec, requires_grad: bool = False) -> Tensor:
    """`wrap`, for a member of a flat buffer."""
    if is_flat_shard(spec):
        return FlatShard.within(buffer, spec, requires_grad)
    return wrap(member_of(buffer, spec), spec, requires_grad)
