"""What an op's schema says about aliasing and mutation, and which ops are its relatives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import torch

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
    """Arguments that the op accepts. A dispatch mode gets TorchScript's constant tensors as numbers."""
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
    """The op that returns what an in-place or `out=` op writes."""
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
    """For an op with no kernel of its own, the function that calls other ops in its place."""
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
