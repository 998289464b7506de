"""Traces a `score_mod` or a `mask_mod` into a `Mod` and its operands.

The function runs once, on tensors that stand for one score and its indices. Calls that depend on those become
the mod's. All others are the step's own ops, so that `slopes.exp()[h]` takes one `exp`, and autograd follows
it. So is a lookup by a plain index, such as `documents[b, q]`: it is a view, which stays split as it is.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fshard.capture.origins import refuse
from fshard.capture.reads import Why
from fshard.capture.recorder import Recorder
from fshard.compat.flex import in_custom_forward
from fshard.compat.frames import Unwatched
from fshard.compat.tensors import innermost, storage_id
from fshard.ir.builder import downstream
from fshard.ir.flex import SCORE_DIMS, Device, Mod, ModCall, Ref, look_up, map_nested, name_of, nested_leaves
from fshard.ir.graph import Value
from fshard.ir.random import UNIFORM
from fshard.ir.sizes import hint, is_symbolic

Function = Callable[..., Any]

_POSITIONS = (torch.int64, torch.int32, torch.int16, torch.int8)
_SHIFTS = ("add", "sub", "__add__", "__radd__", "__sub__")
_ARITHMETIC = "add sub mul div truediv floordiv floor_divide mod remainder pow lt le gt ge eq ne"
_TAKE_TENSORS = {form.format(name) for name in _ARITHMETIC.split() for form in ("{}", "__{}__", "__r{}__")}
_IN_PLACE = {
    f"__i{name}__": f"__{name}__"
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}
_PURE = "Write it with torch's own ops, as a function of its arguments and of tensors that it only reads."


class TracedMod(NamedTuple):
    name: str
    operands: list[Tensor]


@dataclass(eq=False)
class _Term:
    """A tensor as one score sees it: an operand, or a result of a call on terms."""

    example: Tensor
    operand: Tensor | None = None
    dim: int | None = None  # of the scores, if it is the index along that


@dataclass
class _Call:
    function: Function
    arguments: Any  # the positional and the named ones, with terms for tensors
    results: list[_Term] = field(default_factory=list)


def trace_mod(
    recorder: Recorder, function: Function, indices: Sequence[Tensor], score: torch.dtype | None = None
) -> TracedMod:
    """Traces a `mask_mod` or, given the scores' dtype, a `score_mod`.

    `indices` are b, h, q and kv, as operands. A `score_mod` takes the scores before its operands.
    """
    tracer = _Tracer(recorder, "mask_mod" if score is None else "score_mod", indices)
    scores = [] if score is None else [tracer.new_term((), score)]
    with torch.autocast(recorder.device.type, enabled=False), tracer:
        result = function(*(term.example for term in (*scores, *tracer.indices)))
    if not isinstance(result, Tensor) or result.ndim or (score is None and result.dtype != torch.bool):
        kind = type(result).__name__
        got = f"a {result.dtype} tensor of shape {list(result.shape)}" if isinstance(result, Tensor) else kind
        due = "boolean tensor" if score is None else "tensor"
        raise refuse(f"A {tracer.kind} returns {got}", f"Return a {due} with no dimensions.")
    return tracer.finish(scores, tracer.term_of(result))


class _Tracer(TorchFunctionMode):
    def __init__(self, recorder: Recorder, kind: str, indices: Sequence[Tensor]) -> None:
        self._recorder, self.kind, self._start = recorder, kind, len(recorder.builder.ops)
        self._sizes = [index.shape[dim] for dim, index in enumerate(indices)]
        self._differentiates = torch.is_grad_enabled()
        self._terms: dict[int, tuple[Tensor, _Term]] = {}  # by the id of the tensor, which this keeps alive
        self._stand_ins: list[Value] = []
        self._calls: list[_Call] = []
        self.indices = [self.new_term((), index.dtype, index, dim) for dim, index in enumerate(indices)]

    def new_term(
        self, shape: Sequence[int], dtype: torch.dtype, operand: Tensor | None = None, dim: int | None = None
    ) -> _Term:
        """Returns a term whose example no op makes. The ops that read that are all dropped."""
        self._stand_ins.append(Value(tuple(shape), dtype, self._recorder.device))
        term = _Term(self._recorder.inputs.fake_for(self._stand_ins[-1]), operand, dim)
        self._terms[id(term.example)] = term.example, term
        return term

    def term_of(self, x: Tensor) -> _Term:
        """Returns the tensor's term. One from outside the mod is an operand that each score sees whole."""
        if id(x) in self._terms:
            return self._terms[id(x)][1]
        return self._as_term(x.to(self._recorder.device)[(None,) * SCORE_DIMS])

    def _as_term(self, operand: Tensor) -> _Term:
        return self.new_term(operand.shape[SCORE_DIMS:], operand.dtype, operand)

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(id(x) in self._terms for x in nested_leaves((args, kwargs))):
            return func(*args, **kwargs)
        is_custom = self._differentiates and in_custom_forward()
        if is_custom or getattr(func, "namespace", None) == "higher_order":
            raise refuse(f"A {self.kind} calls an autograd.Function or a higher-order op", _PURE)
        with Unwatched():
            return self._handle(func, getattr(func, "__name__", ""), args, kwargs)

    def _handle(self, func: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "__getitem__":
            return self._subscript(*args)
        if name in ("__setitem__", "__set__") or kwargs.get("out") is not None or kwargs.get("inplace"):
            raise refuse(f"A {self.kind} writes to a tensor", _PURE)
        if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
            return self._in_place(_IN_PLACE.get(name, name[:-1]), args, kwargs)
        if name in _TAKE_TENSORS and len(args) == 2:
            x, y = args
            adds_zero = name in _SHIFTS and type(y) is int and y == 0 and not kwargs
            if adds_zero and (term := self.term_of(x)).dim is not None:  # an offset of 0 leaves it plain
                return self.new_term((), x.dtype, term.operand, term.dim).example
            if is_symbolic(y):  # as an operand, it serves all sizes
                dtype = torch.result_type(x, hint(y))
                args = x, torch.full((), y, dtype=dtype, device=self._recorder.device)
        return self._call(func, *args, **kwargs)

    def _call(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Adds a call to the mod, and returns its result on the examples."""
        ops = self._recorder.builder.ops
        start = len(ops)
        why = Why(
            f"A {self.kind} reads a score or an index into Python, or takes a shape from one",
            "Use torch.where for a branch, and &, | and ~ for and, or and not.",
        )
        with self._recorder.without_reads(why):
            result = func(*args, **kwargs)
        if not all(op.effect.may.drop for op in ops[start:]):
            raise refuse(f"A {self.kind} checks its data, or calls a custom op that may have effects", _PURE)
        tensors = [x for x in nested_leaves(result) if isinstance(x, Tensor)]
        if not tensors or (args and result is args[0]):  # a question about the dtype, or a needless cast
            return result
        call = _Call(func, map_nested((args, kwargs), self._argument), [_Term(x) for x in tensors])
        self._calls.append(call)
        for x, term in zip(tensors, call.results, strict=True):
            if self._differentiates and not torch.is_grad_enabled():
                self._calls.append(_Call(Tensor.detach, ((term,), {}), [_Term(x)]))
            self._terms[id(x)] = x, term if self._calls[-1] is call else self._calls[-1].results[0]
        return result

    def _argument(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return self.term_of(item)
        if is_symbolic(item):
            return float(item) if isinstance(item, float) else int(item)
        return Device() if isinstance(item, torch.device) else item

    def _in_place(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Has a tensor of the mod's stand for the result of the op's pure form from now on."""
        target = args[0]
        if id(target) not in self._terms or not hasattr(Tensor, name):
            raise refuse(f"A {self.kind} writes to a tensor", _PURE)
        memory = storage_id(innermost(target))
        if any(x is not target and storage_id(innermost(x)) == memory for x, _ in self._terms.values()):
            raise refuse(f"A {self.kind} writes to a tensor that has views", _PURE)
        result = self._handle(getattr(Tensor, name), name, args, kwargs)
        self._terms[id(target)] = target, self.term_of(self._call(Tensor.to, result, target.dtype))
        return target

    def _subscript(self, x: Tensor, index: Any) -> Any:
        """Returns `x[index]`. As in eager torch, its ints and 0-d tensors each select first."""
        items = index if isinstance(index, tuple) else (index,)
        spanned = sum(item is not None and item is not ... for item in items)
        if spanned > x.ndim or any(map(_is_mask, items)):
            return self._call(Tensor.__getitem__, x, index)
        picks, rest, dim = {}, [], 0
        for item in items:
            if _is_position(item):
                picks[dim] = item
            else:
                rest.append(item)
            dim += x.ndim - spanned if item is ... else item is not None
        picked = self._pick(self.term_of(x), picks) if picks else x
        return self._call(Tensor.__getitem__, picked, tuple(rest)) if rest else picked

    def _pick(self, table: _Term, picks: dict[int, Any]) -> Any:
        """Selects on each dimension in `picks`: in a view of the operand where it can, else in the mod."""
        operand = table.operand
        left: dict[int, Tensor] = {}
        for dim, pick in sorted(picks.items(), reverse=True):
            view = None if operand is None else self._view(operand, SCORE_DIMS + dim, pick)
            if view is not None:
                operand, left = view, {later - 1: index for later, index in left.items()}
            elif isinstance(pick, Tensor):
                left[dim] = pick
            else:
                left[dim] = torch.full((), pick, device=self._recorder.device)
        x = (table if operand is None else self._as_term(operand)).example
        return self._call(look_up, x, tuple(left), *left.values()) if left else x

    def _view(self, operand: Tensor, dim: int, pick: Any) -> Tensor | None:
        if not isinstance(pick, Tensor):
            return operand.select(dim, pick)
        along = self._terms[id(pick)][1].dim if id(pick) in self._terms else None
        if along is None or operand.shape[along] != 1:
            return None
        size, length = operand.shape[dim], self._sizes[along]
        if size == 1:  # torch's kernels broadcast it, which transformers relies on
            return operand.squeeze(dim)
        if size < length:
            raise IndexError(f"A {self.kind} takes index {length - 1} of a dimension with size {size}")
        operand = operand.narrow(dim, 0, length) if size > length else operand
        return operand.transpose(along, dim).squeeze(dim)

    def finish(self, scores: Sequence[_Term], result: _Term) -> TracedMod:
        """Returns the calls and the operands that the result depends on."""
        needed, calls = {result: None}, []
        for call in reversed(self._calls):
            if any(term in needed for term in call.results):
                calls.append(call)
                needed |= {x: None for x in nested_leaves(call.arguments) if isinstance(x, _Term)}
        calls.reverse()
        operands = {term: term.operand for term in needed if term.operand is not None}
        self._check(list(operands.values()))
        order = [*scores, *operands, *(term for call in calls for term in call.results)]
        refs = {term: Ref(index) for index, term in enumerate(order)}
        listed = (
            ModCall(call.function, *map_nested(call.arguments, lambda x: refs[x] if type(x) is _Term else x))
            for call in calls
        )
        return TracedMod(name_of(Mod(tuple(listed), refs[result])), list(operands.values()))

    def _check(self, operands: Sequence[Tensor]) -> None:
        values = [self._recorder.value_of(innermost(x)) for x in operands]
        ops = self._recorder.builder.ops[self._start :]
        if any(op.target is UNIFORM for op in ops):
            raise refuse(f"A {self.kind} draws random values", "Draw them outside it, and index them.")
        if not downstream(ops, self._stand_ins).isdisjoint(values):
            raise refuse(f"A {self.kind} passes its arguments through a transform, such as vmap", _PURE)


def _is_position(item: object) -> bool:
    if isinstance(item, Tensor):
        return item.ndim == 0 and item.dtype in _POSITIONS
    return isinstance(item, int) and not isinstance(item, bool)


def _is_mask(item: object) -> bool:
    return isinstance(item, (bool, list)) or getattr(item, "dtype", None) in (torch.bool, torch.uint8)
