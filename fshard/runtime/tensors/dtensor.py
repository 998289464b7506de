"""Keeps a `DTensor` from passing one rank's share off as the whole value.

Results are of `DTensor`'s own class, so this steps into that class, for tensors on a mesh that fshard has
used. Reading values into Python is refused unless this rank holds all of them; a refusal needs no other
rank, so one rank alone may try. An op that must move an operand first checks that every rank is in it.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from fshard.compat.dtensors import before_moving_operands, handle_op, like_dtensor, override, take_contents
from fshard.compat.ops import Target, aten_op
from fshard.compat.tensors import local_of, make_dtensor, set_data
from fshard.errors import FshardError
from fshard.ir import spell
from fshard.ir.graph import find_in_call
from fshard.runtime.ranks.comm import communicator_in_use
from fshard.runtime.tensors.corrections import CORRECTED, agree_to_move, replicated, run_corrected
from fshard.runtime.tensors.flat_shard import VIEWED

_READS = tuple(aten_op(f"{name}.default") for name in ("_local_scalar_dense", "item", "is_nonzero"))


def guard_dtensors() -> None:
    """Puts this module's checks and methods in place. Call it once."""
    for op in (*_READS, *CORRECTED):
        handle_op(op, _handle)
    before_moving_operands(_agree_to_move)
    override("tolist", _is_ours, _tolist)
    override("numpy", _is_ours, _numpy)
    override("__format__", _is_ours, _format)
    override("data", _is_ours, _set_data)
    override("__deepcopy__", _lies_in_a_buffer, _deepcopy)
    override("__reduce_ex__", _lies_in_a_buffer, _reduce)
    torch.serialization.add_safe_globals([_restore])


def _has_data(local: Tensor) -> bool:
    """Returns False for the fakes that a compiler traces with."""
    return type(local) in (Tensor, torch.nn.Parameter) and not local.is_meta


def _is_ours(x: DTensor) -> bool:
    return communicator_in_use(x.device_mesh) is not None and _has_data(local_of(x))


def _lies_in_a_buffer(x: DTensor) -> bool:
    """Returns whether it is stored as "rows". torch can't copy or pickle a piece that starts mid-storage."""
    return _is_ours(x) and local_of(x).untyped_storage() in VIEWED


def _handle(op: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _is_ours(find_in_call(args, kwargs, DTensor)[0]):
        return op(*args, **kwargs)
    return op(_readable(args[0], "Reading a number")) if op in _READS else run_corrected(op, args, kwargs)


def _agree_to_move(
    local: Tensor, mesh: DeviceMesh, source: Sequence[Placement], target: Sequence[Placement]
) -> None:
    if _has_data(local):
        agree_to_move(mesh, source, target)


def _readable(x: DTensor, action: str) -> Tensor:
    """Returns the whole value, if every rank has it."""
    if any(
        size > 1 and not p.is_replicate() for size, p in zip(x.device_mesh.shape, x.placements, strict=True)
    ):
        raise FshardError(
            f"{action} needs all of this DTensor ({spell(tuple(x.shape), x.dtype)}, {x.placements}), but "
            "this rank holds only its share. Call fshard.gather on it on every rank, and read the result; or "
            "compute the number inside the step."
        )
    return local_of(x).detach()


def _tolist(x: DTensor) -> Any:
    return _readable(x, "tolist()").tolist()


def _numpy(x: DTensor, *, force: bool = False) -> Any:
    return _readable(x, "numpy()").requires_grad_(x.requires_grad).numpy(force=force)


def _format(x: DTensor, spec: str) -> str:
    return format(_readable(x, "Formatting a number"), spec) if spec or not x.ndim else repr(x)


def _set_data(x: DTensor, value: Tensor) -> None:
    """Does `x.data = value`, which torch drops. A plain tensor stands for the whole value."""
    if not isinstance(value, DTensor):
        if not _has_data(value):
            raise FshardError(
                f".data of a DTensor can't be set to this {type(value).__name__}. Gather it first."
            )
        whole = make_dtensor(value.detach(), x.device_mesh, replicated(x), tuple(value.shape))
        value = whole.redistribute(placements=x.placements)  # each rank takes its piece
    source = like_dtensor(local_of(value).detach(), value)
    set_data(x, source)
    take_contents(x, source)


def _deepcopy(x: DTensor, memo: dict[int, object]) -> Tensor:
    copy = like_dtensor(local_of(x).detach().clone(), x, x.requires_grad)
    vars(copy).update(deepcopy(vars(x), memo))
    copy.grad = deepcopy(x.grad, memo) if x.is_leaf else None
    return copy


def _reduce(x: DTensor, protocol: object) -> tuple[Any, ...]:
    layout = x.device_mesh, tuple(x.placements), tuple(x.shape)
    return _restore, (local_of(x).detach(), *layout, dist.get_rank(), x.requires_grad)


def _restore(
    local: Tensor,
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    shape: tuple[int, ...],
    rank: int,
    requires_grad: bool,
) -> Tensor:
    """Unpickles the piece that `rank` held. Files name this function, so it must stay where it is."""
    if dist.is_initialized() and dist.get_world_size() > 1 and rank != dist.get_rank():
        theirs, mine = ((mesh.mesh == each).nonzero().flatten().tolist() for each in (rank, dist.get_rank()))
        if not mine or any(
            a != b and not p.is_replicate() for a, b, p in zip(theirs, mine, placements, strict=True)
        ):
            raise FshardError(
                f"Rank {dist.get_rank()} is loading a DTensor that rank {rank} pickled, which holds only "
                "that rank's piece. Use fshard.save and fshard.load, or gather the tree before torch.save."
            )
    comm = communicator_in_use(mesh)
    return make_dtensor(local, comm.mesh if comm else mesh, placements, shape).requires_grad_(requires_grad)
