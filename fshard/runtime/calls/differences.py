"""Judges how far a sharded step's results are from one device's, and reports that.

No fixed tolerance suits every result: Adam turns a gradient that is only rounding noise into a full update.
So a result may differ by a few times as much as it changes on one device when the arguments are disturbed in
their last bits.
"""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.capture.signature import spell_static
from fshard.ir import spell

_LISTED = 10
_ULPS = 4


class Precision(NamedTuple):
    """The coarsest rounding in a step."""

    eps: float

    @property
    def disturbance(self) -> float:
        """By how much to disturb the arguments. Half precision has no bits to spare."""
        return self.eps if self.eps > 1e-4 else 16 * self.eps

    @property
    def margin(self) -> int:
        return 3 if self.eps > 1e-4 else 8


class Entry(NamedTuple):
    """A result, and the argument whose next value it is, if any."""

    value: Any
    before: Tensor | None = None


class Difference(NamedTuple):
    """How one result differs. It agrees if `excess` is at most 1."""

    path: str
    largest: float  # among its elements
    relative: float  # the norm of the difference, over that of one device's result
    excess: float  # the difference, over what rounding explains
    detail: str = ""


@dataclass(frozen=True)
class Report:
    """What `verify` found. It is true if the results agree. The largest differences come first."""

    differences: tuple[Difference, ...]
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return all(each.excess <= 1 for each in self.differences)

    def __repr__(self) -> str:
        wrong, total = sum(each.excess > 1 for each in self.differences), len(self.differences)
        verdict = f"differs from one device in {wrong} of" if wrong else "agrees with one device in all"
        listed = self.differences[:_LISTED]
        width = max(map(len, ("path", *(each.path for each in listed))))
        rows = (
            f"{x.path:{width}}  {x.largest:9.2e}  {x.relative:9.2e}  {x.excess:12.3g}  {x.detail}".rstrip()
            for x in listed
        )
        head = f"{'path':{width}}    largest   relative  of tolerance"
        return "\n".join((f"The sharded step {verdict} {total} results.", head, *rows, *self.notes))


class _Size(NamedTuple):
    largest: float
    norm: float

    @staticmethod
    def of(x: Tensor) -> "_Size":
        """Returns the size of the finite elements."""
        x = x.abs().nan_to_num(0, 0, 0)
        largest = x.max().item() if x.numel() else 0.0
        return _Size(largest, largest and largest * torch.linalg.vector_norm(x / largest).item())


class Comparison:
    """Compares one result of the sharded step with one device's."""

    def __init__(self, path: str, sharded: Any, expected: Entry, precision: Precision) -> None:
        self._path, self._precision = path, precision
        self._mismatch, self._remark = _mismatch(sharded, expected.value), ""
        self._expected = expected if isinstance(sharded, Tensor) and not self._mismatch else None
        self._error = self._size = self._floor = self._noise = _Size(0, 0)
        if self._expected is None:
            return
        value = _wide(expected.value)
        self._error, self._size = _Size.of(_wide(sharded).to(value.device) - value), _Size.of(value)
        if not value.isfinite().all():
            self._remark = "not finite, on both"
        if _is_inexact(sharded):  # an update is judged by how far it moves its argument
            change = min(self._size, _Size.of(_change(expected)), key=lambda size: size.norm)
            own, coarse = torch.finfo(sharded.dtype).eps, precision.eps
            parts = zip(self._size, change, strict=True)
            self._floor = _Size(*(_ULPS * max(own * size, coarse * moved) for size, moved in parts))

    def see_disturbed(self, other: Entry | None) -> None:
        """Takes note of the result for disturbed arguments."""
        if self._expected is None or other is None or _kind(other.value) != _kind(self._expected.value):
            return
        plain = _Size.of(_wide(other.value) - _wide(self._expected.value))
        noise = min(plain, _Size.of(_change(other) - _change(self._expected)), key=lambda size: size.norm)
        self._noise = _Size(*map(max, self._noise, noise))

    def difference(self) -> Difference:
        if self._mismatch:
            return Difference(self._path, math.inf, math.inf, math.inf, self._mismatch)
        parts = zip(self._error, self._floor, self._noise, strict=True)
        excess = max(_ratio(error, floor + self._precision.margin * noise) for error, floor, noise in parts)
        relative = _ratio(self._error.norm, self._size.norm)
        return Difference(self._path, self._error.largest, relative, excess, self._remark)


def worst(some: Sequence[Difference], others: Sequence[Difference]) -> list[Difference]:
    """Returns the larger of two ranks' differences for each result."""
    return [max(pair, key=lambda x: (x.excess, x)) for pair in zip(some, others, strict=True)]


def disturbed(x: Tensor, size: float, generator: torch.Generator) -> Tensor:
    """Returns a copy that is off by up to a fraction `size`. Whole numbers may be counts, and stay."""
    if not x.is_floating_point() or x.itemsize < 2 or type(x) is not Tensor or torch.equal(x, x.round()):
        return x.clone()
    noise = torch.empty(x.shape, device=x.device).uniform_(-1, 1, generator=generator).mul_(size)
    return x.clone().addcmul_(x.nan_to_num(0, 0, 0), noise)


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _wide(x: Tensor) -> Tensor:
    return x.detach().to(
        torch.complex128 if x.is_complex() else torch.float64 if _is_inexact(x) else torch.int64
    )


def _change(entry: Entry) -> Tensor:
    value, before = _wide(entry.value), entry.before
    return value if before is None or _kind(before) != _kind(entry.value) else value - _wide(before)


def _kind(x: Any) -> str:
    return spell(tuple(x.shape), x.dtype) if isinstance(x, Tensor) else reprlib.repr(x)


def _mismatch(sharded: Any, expected: Any) -> str:
    """Returns how they differ, if that is by more than an amount."""
    if not (isinstance(sharded, Tensor) and isinstance(expected, Tensor)):
        alike = isinstance(sharded, Tensor) == isinstance(expected, Tensor)
        if alike and (sharded is expected or spell_static(sharded) == spell_static(expected)):
            return ""
    elif _kind(sharded) == _kind(expected):
        one, other = _wide(sharded).to(expected.device), _wide(expected)
        odd = ~(one.isfinite() & other.isfinite()) & (one != other) & ~(one.isnan() & other.isnan())
        return f"NaN or infinite on one side only, in {int(odd.sum())} elements" if odd.any() else ""
    return f"{_kind(sharded)}, but {_kind(expected)} on one device"
