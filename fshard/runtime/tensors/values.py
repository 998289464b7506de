"""Between the tensors that users hold (plain, `DTensor`, `FlatShard`) and a layout with a local piece."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fshard.compat.tensors import like_dtensor, local_of, make_dtensor, split_factor_of, strided_shard
from fshard.ir import Cut, Layout, MeshShape, Shape, Split, from_placements, to_placements
from fshard.ir.cut import chunk_sizes
from fshard.runtime.ranks.comm import communicator
from fshard.runtime.tensors.flat_shard import Block, FlatShard, Form, form_of, member_of
from fshard.runtime.tensors.relayout import relayout


def form_held(x: Tensor) -> Form | None:
    """How `x` is sharded; None for a plain tensor. A `DTensor`'s layout never has a slot."""
    if isinstance(x, FlatShard):
        return x.form
    if not isinstance(x, DTensor):
        return None
    comm, shape = communicator(x.device_mesh), tuple(x.shape)
    return form_of(shape, x.dtype, dtensor_layout(shape, tuple(x.placements), comm.shape), comm)


def local_held(x: Tensor) -> Tensor:
    """This rank's piece of `x`, sharing its memory, with no autograd history."""
    if isinstance(x, FlatShard):
        return x.to_local()
    local = local_of(x) if isinstance(x, DTensor) else x
    return local.detach() if local.requires_grad else local


def whole_of(x: Tensor) -> Tensor:
    """All of `x`, on every rank of its mesh. It may share the memory of `x`."""
    local, form = local_held(x), form_held(x)
    if form is None:
        return local
    return relayout(
        local.to(form.comm.device), form.shape, form.layout, Layout.whole(form.comm.shape), form.comm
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
        blocks[dim] = [size for block in coarse for size in chunk_sizes(block, ranks)]
        if ranks > 1:
            layout = layout.on(
                axis, Split(dim, Cut.of(ranks, ((k % ranks, n) for k, n in enumerate(blocks[dim]))))
            )
    return layout


@lru_cache(maxsize=1 << 16)
def public_placements(form: Form) -> tuple[Placement, ...] | None:
    """The placements of the `DTensor` that holds `form`'s local piece as it is, if there is one."""
    slot = form.layout.slot
    placements = list(to_placements(form.layout))
    if slot is None:
        return tuple(placements)
    if slot.segment.kind != "rows" or not slot.segment.over or not form.shape:
        return None
    mesh = slot.segment.mesh
    rivals = [axis for axis, placement in enumerate(placements) if placement == Shard(0)]
    later = [axis for axis in rivals if axis > slot.segment.over[0]]
    if later and (
        len(rivals) > 1
        or later[0] < slot.segment.over[-1]
        or form.shape[0] % mesh.count([*later, *slot.segment.over])
    ):
        return None
    for axis in slot.segment.over:
        placements[axis] = strided_shard(0, mesh.count(later)) if later else Shard(0)
    return tuple(placements)


def is_flat_shard(form: Form) -> bool:
    """Whether users hold this form as a `FlatShard`."""
    slot = form.layout.slot
    return slot is not None and bool(slot.segment.over) and public_placements(form) is None


@lru_cache(maxsize=1 << 16)
def public_form(form: Form) -> Form | None:
    """What `form_held` says of the tensor that `wrap` makes."""
    if is_flat_shard(form):
        return form
    placements = public_placements(form) or to_placements(form.layout)
    if all(isinstance(placement, Replicate) for placement in placements):
        return None
    return form_of(form.shape, form.dtype, dtensor_layout(form.shape, placements, form.comm.shape), form.comm)


@lru_cache(maxsize=1 << 16)
def public_shape(form: Form) -> Shape:
    """The shape of the local tensor inside what `wrap` makes, unless that is a `FlatShard`."""
    public = public_form(form)
    return form.shape if public is None else public.layout.piece_shape(form.shape, form.comm.coords)


@lru_cache(maxsize=1 << 16)
def dtensor_template(form: Form) -> DTensor:
    shape, placements = public_shape(form), public_placements(form) or to_placements(form.layout)
    local = torch.empty((), dtype=form.dtype, device=form.comm.device).expand(shape)
    return make_dtensor(local, form.comm.mesh, placements, form.shape)


def wrap(local: Tensor, form: Form, requires_grad: bool = False) -> Tensor:
    """The tensor that users get for this rank's piece. Without a slot, DTensor must cut as `form` does."""
    if is_flat_shard(form):
        return FlatShard.of(form, local, requires_grad)
    if form.layout.slot is not None:
        local = local.view(public_shape(form))
    if public_form(form) is None:
        return local.detach().requires_grad_() if requires_grad else local
    return like_dtensor(local, dtensor_template(form), requires_grad)


def wrap_member(block: Block, form: Form, requires_grad: bool = False) -> Tensor:
    """`wrap`, for a member of a flat buffer."""
    if is_flat_shard(form):
        return FlatShard.within(block, form, requires_grad)
    return wrap(member_of(block, form), form, requires_grad)
