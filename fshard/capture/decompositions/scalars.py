"""Calls that are given a 0-d tensor as a number or an index, which eager torch would read into Python.

A call that takes a number is run first with a number of the same kind, so that the dtype and the errors are
torch's own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.capture.recorder import Recorder
from fshard.compat.ops import Target
from fshard.compat.tensors import innermost, untransformed
from fshard.ir.graph import Value

torch.library.define("fshard::tie", "(Tensor copy, Tensor source, str maker) -> ()")
torch.library.impl("fshard::tie", "default", lambda copy, source, maker: None)

TIE = torch.ops.fshard.tie.default

_POSITIONS = (torch.int64, torch.int32, torch.int16, torch.int8)

# Takes the recorder, the function and its arguments. Returns NotImplemented to leave the call as it is.
Form = Callable[..., Any]

_FOREACH_KEYWORDS = {"alpha", "other", "scalar", "scalars", "value", "weight"}


def tie(copy: Tensor, source: Tensor, maker: str) -> None:
    """Notes that, outside a step, `maker` would have given `copy` the memory of `source`."""
    with untransformed(), torch.no_grad():
        TIE(innermost(copy), innermost(source), maker)


def record_tie(recorder: Recorder, op: Target, named: dict[str, Any]) -> None:
    recorder.memory.tie(
        named["copy"], named["source"], f"{named['maker']} at {recorder.builder.origin.source}"
    )


class _Pick(NamedTuple):
    """`x[index]` is `x[narrowing][rest]`."""

    narrowing: tuple[Any, ...]  # keeps one entry of one dimension
    rest: tuple[Any, ...]


@dataclass(frozen=True)
class _Read:
    x: Tensor
    index: Any
    positions: list[Value]
    result: Tensor


class Subscripts:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._reads: dict[int, _Read] = {}  # by the identity of the result

    def get(self, x: Tensor, index: Any) -> Tensor:
        if (pick := self._pick(x, index)) is None:
            return x[index]
        piece = x[pick.narrowing]
        tie(piece, x, "indexing with a 0-d tensor")
        result = self.get(piece, pick.rest)
        self._reads[id(result)] = _Read(x, index, self._positions(index), result)
        return result

    def set(self, x: Tensor, index: Any, value: Any) -> None:
        if (pick := self._pick(x, index)) is None:
            x[index] = value
            return
        read = self._reads.pop(id(value), None)
        if read and read.x is x and read.index is index and read.positions == self._positions(index):
            # The end of `x[i] += 1`, which puts the changed copy where it came from.
            self._recorder.memory.excuse(self._recorder.inputs.adopt(innermost(x)), innermost(value))
        piece = x[pick.narrowing]
        self.set(piece, pick.rest, value)
        x[pick.narrowing] = piece

    def select(self, input: Tensor, dim: Any, index: Any) -> Tensor:
        if not (self._is_unknown(index) and -input.ndim <= dim < input.ndim):
            return input.select(dim, index)
        return self.get(input, (*[slice(None)] * (dim % input.ndim), index))

    def _is_unknown(self, item: object) -> bool:
        scalar = isinstance(item, Tensor) and item.ndim == 0 and item.dtype in _POSITIONS
        return scalar and isinstance(item, Tensor) and self._recorder.known(innermost(item)) is None

    def _positions(self, index: Any) -> list[Value]:
        return [self._recorder.value_of(innermost(i)) for i in _items(index) if isinstance(i, Tensor)]

    def _pick(self, x: Tensor, index: Any) -> _Pick | None:
        items = _items(index)
        at = next((k for k, item in enumerate(items) if self._is_unknown(item)), None)
        if at is None:
            return None
        if sum(map(_dims_taken, items)) > x.ndim:
            raise IndexError(f"too many indices for tensor of dimension {x.ndim}")
        if any(item is ... for item in items[:at]):
            dim = x.ndim - sum(map(_dims_taken, items[at:]))
        else:
            dim = sum(map(_dims_taken, items[:at]))
        position = items[at].to(x.device, torch.int64).unsqueeze(0)
        return _Pick((*[slice(None)] * dim, position), (*items[:at], 0, *items[at + 1 :]))


def _items(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _dims_taken(item: Any) -> int:
    if item is None or item is ... or isinstance(item, bool):
        return 0
    if isinstance(item, (int, slice)):
        return 1
    tensor = torch.as_tensor(item)
    return tensor.ndim if tensor.dtype in (torch.bool, torch.uint8) else 1


def _is_scalar(item: object) -> bool:
    return isinstance(item, Tensor) and item.ndim == 0


def _one_like(z: Tensor) -> complex:
    return True if z.dtype == torch.bool else 1.0 if z.is_floating_point() else 1j if z.is_complex() else 1


def _wide(x: Any, dtype: torch.dtype) -> Any:
    """Returns `x` in the precision in which a kernel computes a result of this dtype."""
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    return x.to(wide) if isinstance(x, Tensor) else x


def _scaled(name: str, recorder: Recorder, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns `x + z * y`, where `y` is one operand, or the product or the quotient of two."""
    plain = name.removesuffix("_")
    key, *operands = ("value", "tensor1", "tensor2") if plain.startswith("addc") else ("alpha", "other")
    if not _is_scalar(kwargs.get(key)):
        return NotImplemented
    named = dict(zip(("input", *operands), args, strict=False)) | kwargs
    x, *ys = (named[operand] for operand in ("input", *operands))
    dtype = getattr(torch, plain)(x, *ys, **{key: _one_like(named[key])}).dtype
    term = _wide(named[key].detach(), dtype) * _wide(ys[0], dtype)
    if ys[1:]:
        term = term * _wide(ys[1], dtype) if plain == "addcmul" else term / _wide(ys[1], dtype)
    combine = "sub" if plain.startswith("sub") else "add"
    if name != plain:
        return getattr(x, f"{combine}_")(term)
    if named.get("out") is not None:
        return getattr(torch, combine)(x, term, out=named["out"])
    return getattr(torch, combine)(x, term).to(dtype)


def _foreach(name: str, recorder: Recorder, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Makes one call for each tensor."""
    plain, given = name.removesuffix("_"), [*args, *(v for key, v in kwargs.items() if key != "alpha")]
    numbers = [*given[1:], kwargs.get("alpha")]  # addcmul's may also come as a 1-d tensor
    if not (
        args and kwargs.keys() <= _FOREACH_KEYWORDS and any(isinstance(number, Tensor) for number in numbers)
    ):
        return NotImplemented
    count, results = len(args[0]), []
    columns = [
        item if isinstance(item, (list, tuple, Tensor)) and not _is_scalar(item) else [item] * count
        for item in given
    ]
    method = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
    for row in map(list, zip(*columns, strict=True)):
        options = {"alpha": kwargs["alpha"]} if "alpha" in kwargs else {}
        if plain.startswith("addc"):
            options["value"] = row.pop()
        call = getattr(Tensor, method)
        result = FORMS[call](recorder, call, *row, **options) if call in FORMS else NotImplemented
        results.append(call(*row, **options) if result is NotImplemented else result)
    return tuple(results) if name == plain else args[0]


def _full(position: int, recorder: Recorder, func: Any, *args: Any, **kwargs: Any) -> Any:
    z = args[position] if len(args) > position else kwargs.get("fill_value")
    if not isinstance(z, Tensor) or z.ndim or z.is_complex():
        return NotImplemented
    needs_grad = kwargs.pop("requires_grad", False)
    ones = func(*args[:position], **kwargs | {"fill_value": _one_like(z)})
    _require_fit(recorder, z, ones.dtype)
    z = z.detach().to(ones.device, ones.dtype)
    result = ones.mul_(z) if "out" in kwargs else ones * z
    return result.requires_grad_() if needs_grad else result


def _largest(dtype: torch.dtype) -> float:
    inexact = dtype.is_floating_point or dtype.is_complex
    return 1 if dtype == torch.bool else torch.finfo(dtype).max if inexact else torch.iinfo(dtype).max


def _require_fit(recorder: Recorder, z: Tensor, dtype: torch.dtype) -> None:
    if dtype == torch.bool or (limit := _largest(dtype)) >= _largest(z.dtype):
        return
    if dtype.is_floating_point or dtype.is_complex:
        fits = ~z.isfinite() | (z.abs() <= limit)
    else:
        fits = (z >= -float(limit + 1)) & (z <= float(limit))
    recorder.checks.require(fits, f"The fill value cannot be converted to {dtype} without overflow")


def _in_place_too(names: str) -> list[str]:
    return [name + suffix for name in names.split() for suffix in ("", "_")]


FORMS: dict[object, Form] = {
    **{
        getattr(owner, name): partial(_scaled, name)
        for name in _in_place_too("add sub subtract addcmul addcdiv")
        for owner in (torch, Tensor)
        if hasattr(owner, name)
    },
    **{
        getattr(torch, f"_foreach_{name}"): partial(_foreach, name)
        for name in _in_place_too("add sub addcmul addcdiv lerp clamp_min clamp_max maximum minimum")
    },
    torch.full: partial(_full, 1),
    torch.full_like: partial(_full, 1),
    Tensor.new_full: partial(_full, 2),
}
