"""What a rule is given and what it returns, and how an op's call is taken apart for it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement

from fshard.compat.ops import Target, parameters, run_without_data
from fshard.errors import RuleError
from fshard.errors.arguments import checks_arguments
from fshard.ir import MeshShape, Shape, Spans, from_placements, spell
from fshard.ir.cut import count_in
from fshard.ir.graph import Value, find_in_call, leaves_of, substitute


@dataclass(frozen=True, eq=False)
class Spec:
    """A tensor in an op's call: its global shape and dtype and, for handlers, this rank's piece."""

    shape: Shape
    dtype: torch.dtype
    held: tuple[Spans, ...] | None = field(default=None, repr=False)  # None: all of it

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def local_shape(self) -> Shape:
        if self.held is None:
            return self.shape
        return tuple(map(count_in, self.held))

    def offset(self, dim: int) -> int:
        """Returns the global index at which this rank's piece starts on `dim`."""
        return self.held[dim][0][0] if self.held and self.held[dim] else 0


@dataclass(frozen=True)
class OpInfo:
    """One call of an op, taken apart by `unwrap`."""

    op: Target
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec | None, ...]  # the leaves of the result; None where it holds no tensor
    local_args: tuple[Any, ...] = ()
    local_kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Factor:
    """Like `Shard(dim)`, where the dimension is `outer` x the index that is split x `inner`.

    Flattening [B, T] splits T as `Shard(1)` going in and `Factor(0, outer=B)` coming out.
    """

    dim: int
    outer: int = 1
    inner: int = 1


Entry = Placement | Factor
Handler = Callable[[OpInfo, str], Any]


@dataclass(frozen=True)
class Strategy:
    """One way to run an op on one mesh axis: an entry for each tensor in, and each tensor out.

    All its `Shard` and `Factor` entries are one index, cut at the same places. Without a `handler`,
    each rank runs the op on its own pieces. A handler is only given contiguous pieces of that index.
    """

    inputs: Sequence[Entry]
    outputs: Sequence[Entry]
    handler: Handler | None = None


class EvenStrategy(Strategy):
    """A built-in strategy whose split entries are each cut as `Shard` would, whatever their lengths.

    Its handler can therefore tell what every other rank holds.
    """


Rule = Callable[[OpInfo], Iterable[Strategy]]

Call = tuple[Target, tuple[Any, ...], dict[str, Any]]
Lowering = Callable[[OpInfo], Call]
"""Gives the call that a rank makes in place of the op, as when its arguments hold global sizes."""

_TENSORS = cast(type, (Value, Tensor, Spec))


@checks_arguments()
def describe(
    op: Target,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    inputs: Sequence[Spec],
    outputs: Sequence[Spec | None],
    local: Sequence[Tensor] | None = None,
) -> OpInfo:
    """Returns the call with its tensors or graph values replaced, in order, by `inputs`, and by `local`."""
    spec_args, spec_kwargs = substitute(args, kwargs, _TENSORS, inputs)
    local_args, local_kwargs = ((), {}) if local is None else substitute(args, kwargs, _TENSORS, local)
    return OpInfo(op, spec_args, spec_kwargs, tuple(inputs), tuple(outputs), local_args, local_kwargs)


@checks_arguments()
def unwrap(op: Target, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> OpInfo:
    """Takes apart a call on plain tensors, `DTensor`s and `FlatShard`s, without running it.

    >>> import torch
    >>> info = unwrap(torch.ops.aten.sum.dim_IntList, (torch.ones(2, 3), [1]), {})
    >>> info.inputs[0].shape, info.outputs[0].shape
    ((2, 3), (2,))
    """
    kwargs = kwargs or {}
    tensors = tensors_of(args, kwargs)
    try:
        result = run_without_data(op, args, kwargs)
    except Exception as error:
        raise RuleError(
            f"The shapes that {op} returns can't be found from its arguments: {error}\n"
            "Check the arguments. A custom op needs torch.library.register_fake."
        ) from error
    local = [x.to_local() if hasattr(x, "to_local") else x for x in tensors]
    return describe(op, args, kwargs, [spec_of(x) for x in tensors], output_specs(result), local)


def tensors_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    return find_in_call(args, kwargs, Tensor)


def spec_of(x: Tensor) -> Spec:
    shape = tuple(x.shape)
    if isinstance(x, DTensor) and (coords := x.device_mesh.get_coordinate()) is not None:
        mesh = MeshShape(tuple(map(str, range(len(coords)))), tuple(x.device_mesh.shape))
        layout = from_placements(shape, tuple(x.placements), mesh)
        return Spec(shape, x.dtype, layout.spans(shape, tuple(coords)))
    return Spec(shape, x.dtype)


def leaves(result: object) -> list[Tensor | None]:
    """Returns the parts of an op's result in order, with None for each that is no tensor."""
    return [part if isinstance(part, Tensor) else None for part in leaves_of(result)]


def output_specs(result: object) -> list[Spec | None]:
    return [None if x is None else spec_of(x) for x in leaves(result)]


def results(info: OpInfo) -> list[Spec]:
    """Returns the specs of the tensors that the op returns."""
    return [spec for spec in info.outputs if spec is not None]


def named(info: OpInfo) -> dict[str, Any]:
    """Returns every argument by its name in the op's schema, defaults included."""
    return by_name(info.op, info.args, info.kwargs)


def named_local(info: OpInfo) -> dict[str, Any]:
    """Returns what `named` does, with this rank's pieces for the tensors."""
    return by_name(info.op, info.local_args, info.local_kwargs)


def by_name(op: Target, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = parameters(op)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def amend(op: Target, args: Sequence[Any], kwargs: Mapping[str, Any], /, **changes: Any) -> Call:
    """Returns the call with some arguments, named as in the schema, changed."""
    positional = tuple(changes.pop(name, value) for name, value in zip(parameters(op), args, strict=False))
    return op, positional, {**kwargs, **changes}


def changed(info: OpInfo, /, **changes: Any) -> Call:
    return amend(info.op, info.args, info.kwargs, **changes)


def run_changed(info: OpInfo, /, **changes: Any) -> Any:
    """Runs the op on this rank's pieces, with some arguments changed."""
    op, args, kwargs = amend(info.op, info.local_args, info.local_kwargs, **changes)
    return op(*args, **kwargs)


def spell_call(info: OpInfo) -> str:
    def show(item: object) -> str:
        if isinstance(item, Spec):
            return spell(item.shape, item.dtype)
        return f"[{', '.join(map(show, item))}]" if isinstance(item, (list, tuple)) else repr(item)

    parts = [*map(show, info.args), *(f"{name}={show(value)}" for name, value in info.kwargs.items())]
    return f"{info.op}({', '.join(parts)})"
