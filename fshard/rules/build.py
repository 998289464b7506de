"""The vocabulary that rules are written in, einsum formulas included."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Replicate, Shard

from fshard.compat.ops import Target, find_op, parameters
from fshard.errors import RuleError
from fshard.errors.arguments import checks_arguments
from fshard.ir import Shape
from fshard.ir.graph import find
from fshard.rules.base import (
    Call,
    Entry,
    Handler,
    Lowering,
    OpInfo,
    Rule,
    Spec,
    Strategy,
    changed,
    named,
    results,
    spell_call,
)

T = TypeVar("T")
Strategies = Iterator[Strategy]

REPLICATED = Replicate()
SUM, MAX, MIN = Partial(), Partial("max"), Partial("min")

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def aten_set(names: str) -> frozenset[Target]:
    """Returns the ATen ops with these space-separated names. Those that this torch lacks are left out."""
    return frozenset(table({names: None}))


def table(entries: Mapping[Any, T]) -> dict[Target, T]:
    """Returns a table by op, from one whose keys are ops, or names as `aten_set` takes them."""
    return {
        op: value
        for key, value in entries.items()
        for op in (map(find_op, key.split()) if isinstance(key, str) else [key])
        if op is not None
    }


class Family:
    """The rules of some related ops, and the lowerings of those that a rank can't call as they were traced.

    Both are given as `table` takes them.
    """

    def __init__(self, rules: Mapping[Any, Rule], lowerings: Mapping[Any, Lowering] | None = None) -> None:
        self.rules, self.lowerings = table(rules), table(lowerings or {})


def strategy(
    info: OpInfo,
    outputs: Entry | Sequence[Entry],
    handler: Handler | None = None,
    /,
    **inputs: Entry | Sequence[Entry],
) -> Strategy:
    """Returns a strategy from entries by argument name. Other tensors are replicated, absent ones skipped.

    One entry stands for all the tensors of a list, or for all the outputs.
    """
    entries: list[Entry] = []
    for name, value in (*zip(parameters(info.op), info.args, strict=False), *info.kwargs.items()):
        given = inputs.get(name, REPLICATED)
        entries += given if isinstance(given, Sequence) else [given for _ in find((value,), Spec)]
    wanted = outputs if isinstance(outputs, Sequence) else [outputs] * len(info.outputs)
    present = (entry for entry, spec in zip(wanted, info.outputs, strict=False) if spec is not None)
    return Strategy(tuple(entries), tuple(present), handler)


def uniform(info: OpInfo, inputs: Entry, outputs: Entry | None = None) -> Strategy:
    """Returns a strategy with one entry for every input, and one (by default, the same) for every output."""
    return Strategy((inputs,) * len(info.inputs), (outputs or inputs,) * len(results(info)))


def broadcast(shapes: Iterable[Shape]) -> Shape:
    return tuple(torch.broadcast_shapes(*shapes))


def aligned(spec: Spec | None, shape: Shape, dim: int) -> Entry:
    """Returns the entry of a tensor that is broadcast to `shape`, when that is split on `dim`."""
    if spec is None:
        return REPLICATED
    own = dim - len(shape) + spec.ndim
    return Shard(own) if own >= 0 and spec.shape[own] == shape[dim] else REPLICATED


def wrap(dims: int | Sequence[int], ndim: int) -> list[int]:
    """Returns the dimensions counted from the front."""
    return [dim % max(ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims)]


def other_dims(info: OpInfo, used: Collection[int]) -> Strategies:
    """Splits all the tensors alike, on any dimension that the op doesn't use."""
    return (uniform(info, Shard(dim)) for dim in range(info.inputs[0].ndim) if dim not in used)


def along(argument: str) -> Rule:
    """Returns the rule of an op that works along the dimensions that this argument names."""
    return lambda info: other_dims(info, wrap(named(info)[argument], info.inputs[0].ndim))


def batched(trailing: int) -> Rule:
    """Returns the rule of an op that works on the last `trailing` dimensions."""
    return lambda info: (uniform(info, Shard(dim)) for dim in range(info.inputs[0].ndim - trailing))


def widened(x: Tensor) -> Tensor:
    """Returns half-precision values as float32, and others as they are."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def keeps_sums(source: torch.dtype, target: torch.dtype) -> bool:
    """Returns whether converting addends, and then summing them, is as good as converting their sum."""
    if source == target:
        return source != torch.bool
    inexact = all(dtype.is_floating_point or dtype.is_complex for dtype in (source, target))
    return inexact and target.itemsize > source.itemsize > 1 and torch.promote_types(source, target) == target


def linear(info: OpInfo, *names: str) -> Strategies:
    """Passes on a pending sum that is in all the named arguments (by default, in all) at once."""
    return _passing(info, SUM, names, keeps_sums)


def moves(info: OpInfo, *names: str) -> Strategies:
    """Passes any pending reduction through an op that only moves the named arguments' elements."""
    yield from linear(info, *names)
    for kind in (MAX, MIN):
        yield from _passing(info, kind, names, lambda old, new: old == new and not new.is_complex)


def _passing(
    info: OpInfo, kind: Partial, names: Sequence[str], exact: Callable[[torch.dtype, torch.dtype], bool]
) -> Strategies:
    found = strategy(info, kind, **dict.fromkeys(names, kind)) if names else uniform(info, kind)
    pending = [spec for spec, entry in zip(info.inputs, found.inputs, strict=True) if entry is kind]
    if pending and all(exact(spec.dtype, out.dtype) for spec in pending for out in results(info)[:1]):
        yield found


def local_shape(info: OpInfo) -> list[int]:
    """Returns the shape of this rank's piece of the first result."""
    return list(results(info)[0].local_shape)


def is_whole(spec: Spec) -> bool:
    return spec.local_shape == spec.shape


def sized(info: OpInfo) -> Call:
    """Lowers an op that is told the shape of its result."""
    name = next(name for name in ("input_sizes", "input_size", "size") if name in parameters(info.op))
    return changed(info, **{name: local_shape(info)})


def on_contiguous(op: Target, *args: Any, **kwargs: Any) -> Any:
    return op(*(x.contiguous() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)


def contiguous(call: Call) -> Call:
    op, args, kwargs = call
    return on_contiguous, (op, *args), kwargs


def unstrided(info: OpInfo) -> Call:
    """Lowers an op whose kernel refuses strided tensors, or reads them as if they were not."""
    return contiguous(changed(info))


@checks_arguments()
def einsum_rule(formula: str) -> Rule:
    """Returns the rule of an op that computes this einsum of its tensors, so is linear in each of them.

    Any index may be split. One that the result lacks leaves a pending sum.

    >>> import torch
    >>> from fshard.rules import unwrap
    >>> info = unwrap(torch.ops.aten.dot.default, (torch.ones(4), torch.ones(4)), {})
    >>> next(iter(einsum_rule("k,k->")(info))).outputs
    (Partial(sum),)
    """
    left, arrow, right = formula.replace(" ", "").partition("->")
    operands = left.split(",")
    if not arrow or not all(_TERM.fullmatch(term) for term in (*operands, right)):
        raise RuleError(f"{formula!r} is not an einsum formula. Write one like 'mk,kn->mn' or '...k,k->...'.")
    letters = right.replace("...", "")
    if len(set(letters)) < len(letters) or not set(letters) <= set(left):
        raise RuleError(f"In {formula!r}, each index of the result must appear once, and in some operand.")

    def rule(info: OpInfo) -> Strategies:
        outputs = results(info)
        terms = [_labels(term, spec) for term, spec in zip(operands, info.inputs, strict=False)]
        result = _labels(right, outputs[0]) if len(outputs) == 1 else None
        fitting = [term for term in terms if term is not None]
        if result is None or not len(fitting) == len(operands) == len(info.inputs):
            raise RuleError(
                f"einsum_rule({formula!r}) doesn't fit {spell_call(info)}. It needs one term for each "
                "tensor in, one for the tensor out, and one index for each dimension."
            )
        return contraction(fitting, info.inputs, result, outputs[0])

    return rule


def contraction(
    terms: Sequence[Sequence[str]], operands: Sequence[Spec], result: Sequence[str], output: Spec
) -> Strategies:
    """Yields the strategies of a product of `operands`, whose dimensions are labelled by `terms`."""
    pairs = list(zip(terms, operands, strict=True))
    for label in dict.fromkeys(label for term in terms for label in term):
        if any(term.count(label) > 1 for term in terms):
            continue
        sizes = [spec.shape[term.index(label)] if label in term else None for term, spec in pairs]
        size = next((size for size in sizes if size not in (None, 1)), 1)
        inputs = [
            Shard(term.index(label)) if own == size else REPLICATED
            for term, own in zip(terms, sizes, strict=True)
        ]
        yield Strategy(tuple(inputs), (Shard(result.index(label)) if label in result else SUM,))
    for position, spec in enumerate(operands):
        if keeps_sums(spec.dtype, output.dtype):
            entries: list[Entry] = [SUM if k == position else REPLICATED for k in range(len(operands))]
            yield Strategy(tuple(entries), (SUM,))


def _labels(term: str, spec: Spec) -> list[str] | None:
    """Returns a label for each dimension. Those under an ellipsis are numbered from the right."""
    before, ellipsis, after = term.partition("...")
    hidden = spec.ndim - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        return None
    return [*before, *(str(k) for k in range(hidden, 0, -1)), *after]
