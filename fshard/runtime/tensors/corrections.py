"""Runs an op on `DTensor`s, mending the ones that they get wrong, or that fail on one rank alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fshard.compat.dtensors import like_dtensor
from fshard.compat.ops import Target, schema_of
from fshard.compat.tensors import local_of, make_dtensor
from fshard.ir.cut import chunk_sizes
from fshard.ir.graph import find_in_call, map_call
from fshard.rules.registry import identity_of
from fshard.runtime.ranks.comm import communicator_in_use

aten = torch.ops.aten

_MEAN = 1  # as the `reduction` of a loss
_EXTREMES = {
    aten.max.default: "max",
    aten.min.default: "min",
    aten.amax.default: "max",
    aten.amin.default: "min",
}
_NEED_ELEMENTS = frozenset({"argmax", "argmin", "aminmax", "max", "min", "linalg_vector_norm"})
_NEED_A_POSITIVE_DIM = frozenset({"cumsum", "cumprod", "logcumsumexp", "argmax", "argmin"})
_LOSSES = (
    *(
        "mse_loss",
        "smooth_l1_loss",
        "huber_loss",
        "soft_margin_loss",
        "nll_loss_forward",
        "nll_loss2d_forward",
    ),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)

CORRECTED: tuple[Target, ...] = (
    *_EXTREMES,
    *(
        getattr(aten, name).default
        for name in {*_NEED_ELEMENTS, *_NEED_A_POSITIVE_DIM, *_LOSSES} - {"max", "min"}
    ),
    *(aten.max.dim, aten.min.dim, aten.convolution.default),
    *(aten.sum.default, aten.sum.dim_IntList),
    *(getattr(op, overload) for op in (aten.any, aten.all) for overload in ("default", "dim", "dims")),
)


def run_corrected(op: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns the result of one of the `CORRECTED` ops."""
    schema, x = schema_of(op), args[0]
    if not isinstance(x, DTensor) or not x.ndim or not x.numel():
        return op(*args, **kwargs)
    if schema.name in _NEED_A_POSITIVE_DIM and len(args) > 1 and args[1] is not None:
        args = (x, args[1] + x.ndim if -x.ndim <= args[1] < 0 else args[1], *args[2:])
    if schema.name in ("any", "all"):
        return _decided(op(*args, **kwargs), "max" if schema.name == "any" else "min")
    if op in _EXTREMES:
        return op(_never_empty(x, _dims(x, schema.bind(args, kwargs)), _EXTREMES[op]), *args[1:], **kwargs)
    if _needs_whole_operands(op, args, kwargs):
        args, kwargs = map_call(args, kwargs, DTensor, _whole)
    return op(*args, **kwargs)


def agree_to_move(mesh: DeviceMesh, source: Sequence[Placement], target: Sequence[Placement]) -> None:
    """Checks that every rank is in this op, if it has to send pieces of an operand."""
    sends = any(old != new and not old.is_replicate() for old, new in zip(source, target, strict=True))
    if sends and (comm := communicator_in_use(mesh)) is not None:
        comm.control.agree("an op that needs the other ranks' pieces of a DTensor", ())


def _whole(x: DTensor) -> DTensor:
    agree_to_move(x.device_mesh, x.placements, replicated(x))
    return like_dtensor(local_of(x).detach(), x).redistribute(placements=replicated(x))


def replicated(x: DTensor) -> tuple[Placement, ...]:
    return (Replicate(),) * x.device_mesh.ndim


def _piece_sizes(x: DTensor) -> dict[int, set[int]]:
    """Returns the sizes that the ranks have of each dimension that is split."""
    sizes: dict[int, set[int]] = {}
    for ranks, p in zip(x.device_mesh.shape, x.placements, strict=True):
        if isinstance(p, Shard):
            sizes[p.dim] = {
                n for size in sizes.get(p.dim, {x.shape[p.dim]}) for n in chunk_sizes(size, ranks)
            }
    return sizes


def _is_uneven(x: DTensor) -> bool:
    return any(len(sizes) > 1 for sizes in _piece_sizes(x).values())


def _dims(x: DTensor, named: dict[str, Any]) -> list[int]:
    """Returns the dimensions that the call reduces."""
    dims = named.get("dim")
    return [dim % x.ndim for dim in ([dims] if isinstance(dims, int) else dims or range(x.ndim))]


def _needs_whole_operands(op: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    schema = schema_of(op)
    if schema.name in _NEED_ELEMENTS:
        sizes = _piece_sizes(args[0])
        return any(0 in sizes.get(dim, ()) for dim in _dims(args[0], schema.bind(args, kwargs)))
    if schema.name == "sum":  # a pending norm passes for a pending sum
        return any(isinstance(p, Partial) and type(p) is not Partial for p in args[0].placements)
    if schema.name == "convolution":  # only a split of the batch needs nothing from the neighbours
        batch, *weights = find_in_call(args, kwargs, DTensor)
        return bool(_piece_sizes(batch).keys() - {0}) or any(map(_piece_sizes, weights))
    if "reduction" in schema.arguments and schema.bind(args, kwargs)["reduction"] == _MEAN:
        # The mean of the ranks' means is right only if each has as many terms.
        return "ignore_index" in schema.arguments or any(map(_is_uneven, find_in_call(args, kwargs, DTensor)))
    return False


def _decided(found: DTensor, kind: str) -> DTensor:
    """Returns the result of `any` or `all` with no reduction pending, as torch does from 2.14.

    As a pending sum, `any` would count the ranks once it became a number.
    """
    pending = tuple(Partial(kind) if p.is_partial() else p for p in found.placements)
    target = tuple(Replicate() if p.is_partial() else p for p in pending)
    agree_to_move(found.device_mesh, pending, target)
    votes = make_dtensor(local_of(found), found.device_mesh, pending, tuple(found.shape))
    return votes.redistribute(placements=target)


def _never_empty(x: DTensor, dims: Sequence[int], kind: str) -> DTensor:
    """Returns `x`, with an element that can't be the extreme in place of an empty piece."""
    local = local_of(x)
    shape = [size or int(dim in dims) for dim, size in enumerate(local.shape)]
    return x if local.numel() else like_dtensor(local.new_full(shape, identity_of(kind, x.dtype)), x)
