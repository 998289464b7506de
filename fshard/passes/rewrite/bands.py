"""Recognises, from how it is made, a mask that depends only on the distance from a query back to a key.

Such a mask is never computed to find that out, so its size doesn't matter.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from fshard.ir.graph import Op, Value
from fshard.ir.patterns import aten_name
from fshard.ir.simplify import RESHAPES, Producers, constant_of
from fshard.ir.sizes import is_symbolic


class Band(NamedTuple):
    """True where `least <= query - key <= most`."""

    least: float = -math.inf
    most: float = math.inf

    def within(self, other: "Band") -> "Band":
        return Band(max(self.least, other.least), min(self.most, other.most))


class _Distance(NamedTuple):
    """`sign * (query - key) + offset`."""

    sign: int
    offset: int

    def band(self, test: str, number: int) -> Band:
        """Returns where it compares so with the number."""
        bound = (number - (test == "lt") + (test == "gt") - self.offset) * self.sign
        return Band(most=bound) if (test in ("lt", "le")) == (self.sign > 0) else Band(least=bound)


class Bands:
    """`first_number` gives the first element of a value that counts up by one, or None for any other."""

    def __init__(self, producers: Producers, first_number: Callable[[Value], int | None]) -> None:
        self._producers, self._first_number = producers, first_number

    def of(self, mask: Value) -> Band | None:
        """Returns the band in which a plane of queries by keys is not zero, if it is one."""
        op = self._producers.get(mask)
        if op is None or len(mask.shape) < 2 or 1 in mask.shape[-2:]:
            return None
        name = aten_name(op)
        if name in ("lt", "le", "gt", "ge"):
            return self._compared(op, name)
        if len(op.inputs) != 1 or op.inputs[0].shape[-2:] != mask.shape[-2:]:
            return Band() if constant_of(mask, self._producers) == 1 else None
        if (inner := self.of(op.inputs[0])) is None:
            return None
        if name in ("tril", "triu") and not is_symbolic(diagonal := op.arguments["diagonal"]):
            return inner.within(Band(least=-diagonal) if name == "tril" else Band(most=-diagonal))
        if name in ("bitwise_not", "logical_not") and mask.dtype == torch.bool:
            if inner.least == -math.inf and inner.most < math.inf:
                return Band(least=inner.most + 1)
            return Band(most=inner.least - 1) if inner.least > -math.inf and inner.most == math.inf else None
        return inner if op.target in RESHAPES or name in ("_to_copy", "expand", "clone") else None

    def _compared(self, op: Op, test: str) -> Band | None:
        left, right = op.args[:2]
        if isinstance(right, Value):
            return (distance := self._difference(left, right)) and distance.band(test, 0)
        maker = self._producers.get(left)
        if type(right) is not int or maker is None:
            return None
        if aten_name(maker) != "abs":
            return (distance := self._subtracted(maker)) and distance.band(test, right)
        if test in ("gt", "ge") or not (distance := self._subtracted(self._producers.get(maker.inputs[0]))):
            return None
        reach = right - (test == "lt")
        return distance.band("le", reach).within(distance.band("ge", -reach))

    def _subtracted(self, op: Op | None) -> _Distance | None:
        if op is None or aten_name(op) != "sub" or len(op.inputs) != 2 or op.arguments["alpha"] != 1:
            return None
        return self._difference(*op.inputs)

    def _difference(self, left: Value, right: Value) -> _Distance | None:
        """Returns `left - right`, if one counts the queries and the other the keys."""
        first, second = self._first_number(left), self._first_number(right)
        if first is None or second is None or is_symbolic(first - second):
            return None
        sides = tuple(
            "query" if plane == (x.numel, 1) else "key" if plane == (1, x.numel) else None
            for x in (left, right)
            for plane in [(1, 1, *x.shape)[-2:]]
        )
        if set(sides) != {"query", "key"}:
            return None
        return _Distance(1 if sides[0] == "query" else -1, first - second)
