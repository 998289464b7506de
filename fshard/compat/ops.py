"""Looks up ops, what their schemas say about aliasing and mutation, and torch's decompositions of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

Target = Callable[..., Any]
"""What an op calls: an `OpOverload`, or a plain function where ATen has no functional op."""

PACK_PADDED: Target = torch._pack_padded_sequence
PAD_PACKED: Target = torch._pad_packed_sequence

_C: Any = torch._C
_OPTIONS = frozenset({"dtype", "layout", "device", "pin_memory"})
_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})


@dataclass(frozen=True)
class Schema:
    namespace: str
    name: str  # without the overload
    arguments: tuple[str, ...]
    defaults: Mapping[str, Any]
    written: tuple[str, ...]  # the arguments that it changes
    outs: tuple[str, ...]  # those among them that only receive results
    returned: tuple[str | None, ...]  # for each result, the written argument that it is
    view: bool
    tags: frozenset[torch.Tag]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.arguments, args, strict=False)), **kwargs}


def is_op(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


@cache
def schema_of(op: Any) -> Schema:
    schema = op._schema
    namespace, name = schema.name.split("::")
    written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    by_alias = {frozenset(a.alias_info.before_set): a.name for a in written}
    aliased = any(result.alias_info for result in schema.returns)
    return Schema(
        namespace=namespace,
        name=name,
        arguments=tuple(a.name for a in schema.arguments),
        defaults={a.name: a.default_value for a in schema.arguments if a.has_default_value()},
        written=tuple(a.name for a in written),
        outs=tuple(a.name for a in written if a.kwarg_only and namespace == "aten"),
        returned=tuple(
            r.alias_info and by_alias.get(frozenset(r.alias_info.before_set)) for r in schema.returns
        ),
        view=(aliased and not written) or (namespace == "aten" and name in _UNDECLARED_VIEWS),
        tags=frozenset(op.tags),
    )


def with_tensors(op: Any, args: Sequence[Any]) -> tuple[Any, ...]:
    """Returns arguments that the op accepts. A mode gets TorchScript's constant tensors as numbers."""
    if not is_op(op) or _C._should_allow_numbers_as_tensors(schema_of(op).name):
        return tuple(args)
    return tuple(
        torch.scalar_tensor(x, dtype=cast(torch.dtype, type(x)), device="cpu")
        if isinstance(x, int | float | complex) and isinstance(declared.type, _C.TensorType)
        else x
        for x, declared in zip(args, op._schema.arguments, strict=False)
    )


@cache
def functional_form(op: Any) -> Any | None:
    """Returns the op that returns what an in-place or `out=` op writes."""
    schema = schema_of(op)
    if schema.namespace != "aten" or not (schema.outs or schema.written == schema.arguments[:1]):
        return None
    if schema.outs:
        name = schema.name
    elif schema.name.startswith("__i"):
        name = "__" + schema.name[3:]
    elif schema.name.endswith("_"):
        name = schema.name[:-1]
    else:
        return None

    def signature(candidate: Any) -> list[tuple[str, bool]]:
        skipped = _OPTIONS.union(schema.outs) if schema.outs else ()
        return [(str(a.type), a.kwarg_only) for a in candidate._schema.arguments if a.name not in skipped]

    packet = getattr(torch.ops.aten, name, None)
    for overload in packet.overloads() if packet else ():
        candidate = getattr(packet, overload)
        known = _C._dispatch_has_kernel(candidate.name())
        if known and not schema_of(candidate).written and signature(candidate) == signature(op):
            return candidate
    return None


@cache
def definition(op: Any, device_type: str) -> Callable[..., Any] | None:
    """Returns the function that calls other ops in the place of an op with no kernel of its own."""
    if op.namespace == "prims":
        found: Callable[..., Any] | None = getattr(op, "impl_aten", None)
        return found
    if not _C._dispatch_has_kernel(op.name()):
        return None
    keys = (
        "CompositeImplicitAutograd",
        "CompositeExplicitAutograd",
        _C._dispatch_key_for_device(device_type),
    )
    implicit, *own = (_C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
    if not implicit or any(own):
        return None
    return lambda *args, **kwargs: op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def find_op(name: str) -> Target | None:
    """Returns the ATen op called "mm" or "sum.dim_IntList", if this version of torch has it."""
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
    return op if isinstance(op, OpOverload) else None


def aten_op(name: str) -> Any:
    """Returns an ATen op that every supported version of torch has."""
    op = find_op(name)
    assert op is not None, name
    return op


def aten_ops() -> list[Target]:
    """Returns every ATen op that changes none of its arguments."""
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    ops = (find_op(name.removeprefix("aten::")) for name in names)
    return [op for op in ops if isinstance(op, OpOverload) and not op._schema.is_mutable]


def overload_of(op: Any) -> Target | None:
    """Returns the overload that this is, or is the only one of, or that `custom_op` made for it."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, OpOverloadPacket) and op.overloads() == ["default"]:
        op = op.default
    return op if isinstance(op, OpOverload) else None


def has_tag(op: Target, tag: torch.Tag) -> bool:
    return isinstance(op, OpOverload) and tag in op.tags


@cache
def parameters(op: Target) -> Mapping[str, Any]:
    """Returns the names of the op's arguments, in order, with their defaults. Empty for a plain function."""
    if not isinstance(op, OpOverload):
        return {}
    return {argument.name: argument.default_value for argument in op._schema.arguments}


@cache
def _core_decompositions() -> Mapping[Any, Target]:
    return dict(core_aten_decompositions().items())


def torch_decomposition(op: Target) -> Target | None:
    """Returns the op in terms of other ops.

    Many of torch's formulas end in prims, which lead back to ATen.
    """
    if not isinstance(op, OpOverload):
        return None
    if op.namespace == "prims":
        in_aten: Target | None = getattr(op, "impl_aten", None)
        return in_aten
    if op._can_decompose():
        return op.decompose
    return _core_decompositions().get(op) or decomposition_table.get(op)


def run_without_data(op: Target, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Returns the op's result on stand-ins that have only its tensors' global shapes, dtypes and devices."""

    def stand_in(x: torch.Tensor) -> torch.Tensor:
        return torch.empty(tuple(x.shape), dtype=x.dtype, device=x.device)

    with FakeTensorMode():
        args, kwargs = tree_map_only(torch.Tensor, stand_in, (tuple(args), dict(kwargs)))
        return op(*args, **kwargs)


def packet_of(target: object) -> Any:
    """Returns `aten.sum` for any overload of it; None for a plain function."""
    return getattr(target, "overloadpacket", None)


def op_name(target: Target) -> str:
    """Returns a name for an op's target that is the same in every process: "aten.mm.default"."""
    if packet_of(target) is None:
        return getattr(target, "__name__", type(target).__name__)
    return str(target)


def is_view(target: object) -> bool:
    """Returns whether the op's results can share its first input's memory."""
    return bool(getattr(target, "is_view", False))
