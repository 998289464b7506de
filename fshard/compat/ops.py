"""Looking up ops, their schemas and torch's decompositions of them."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode

from fshard.graph import Target, map_call


def find_op(name: str) -> Target | None:
    """The ATen op called "mm" or "sum.dim_IntList", if this version of torch has it."""
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
    return op if isinstance(op, OpOverload) else None


def aten_op(name: str) -> Any:
    """An ATen op that every supported version of torch has."""
    op = find_op(name)
    assert op is not None, name
    return op


def aten_ops() -> list[Target]:
    """Every ATen op that changes none of its arguments."""
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    ops = (find_op(name.removeprefix("aten::")) for name in names)
    return [op for op in ops if isinstance(op, OpOverload) and not op._schema.is_mutable]


def overload_of(op: Any) -> Target | None:
    """The overload that this is, or is the only one of, or that `torch.library.custom_op` made for it."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, OpOverloadPacket) and op.overloads() == ["default"]:
        op = op.default
    return op if isinstance(op, OpOverload) else None


def has_tag(op: Target, tag: torch.Tag) -> bool:
    return isinstance(op, OpOverload) and tag in op.tags


@cache
def parameters(op: Target) -> Mapping[str, Any]:
    """The names of the op's arguments, in order, with their defaults. Empty for a plain function."""
    if not isinstance(op, OpOverload):
        return {}
    return {argument.name: argument.default_value for argument in op._schema.arguments}


@cache
def _core_decompositions() -> Mapping[Any, Target]:
    return dict(core_aten_decompositions().items())


def torch_decomposition(op: Target) -> Target | None:
    """The op in terms of other ops. Many of torch's formulas end in prims, which lead back to ATen."""
    if not isinstance(op, OpOverload):
        return None
    if op.namespace == "prims":
        in_aten: Target | None = getattr(op, "impl_aten", None)
        return in_aten
    if op._can_decompose():
        return op.decompose
    return _core_decompositions().get(op) or decomposition_table.get(op)


def run_without_data(op: Target, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The op's result on stand-ins that have only its tensors' global shapes, dtypes and devices."""

    def stand_in(x: torch.Tensor) -> torch.Tensor:
        return torch.empty(tuple(x.shape), dtype=x.dtype, device=x.device)

    with FakeTensorMode():
        args, kwargs = map_call(args, kwargs, torch.Tensor, stand_in)
        return op(*args, **kwargs)
