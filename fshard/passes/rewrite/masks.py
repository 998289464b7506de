"""Takes an attention mask apart into the conditions that must all hold.

Those that depend only on the distance from a query to a key become a causal mask or a window. Other constant
ones are dropped if they hide nothing, and the rest are left for the step to test as it runs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fshard.capture.constants import Constants
from fshard.ir import Shape
from fshard.ir.graph import Value
from fshard.ir.patterns import aten_name, match
from fshard.ir.simplify import RESHAPES, TRANSPOSES, Producers, constant_of, dim_order
from fshard.ir.sizes import Window, hint, is_symbolic
from fshard.ir.trace import Trace
from fshard.kernels.masks import admits_later_keys, ever_fails
from fshard.passes.rewrite.bands import Bands

aten = torch.ops.aten

Comparison = tuple[str, Value, Value]  # a test, an integer of each query, and one of each key

_LARGEST_CONSTANT = 1 << 26  # elements of a mask that is computed to see what it is
_SWAPPED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq"}
_INTEGERS = (torch.int32, torch.int64)

_FROM_BOOLEANS = ("where", "mask", 0, -math.inf)
_ALIGNED = ("slice", ("constant_pad_nd", "bias", "padding", ...), "dim", 0, ...)
_EXPANDED = (aten.expand.default, "source", ...)
_RESHAPED = (RESHAPES, "source", ...)
_BOTH = (("bitwise_and", "logical_and", "mul"), "left", "right")
_COMPARED = (tuple(_SWAPPED), "left", "right")
_BREAKS_SO_FAR = ("cumsum", ("ne", ("sub", "later", "earlier"), 1), "dim")
_PREPENDED = ("cat", "parts", "dim")


@dataclass
class Conditions:
    """Where a query may see a key: all of these hold."""

    causal: bool = False
    flags: list[Value] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    window: list[int] = field(default_factory=lambda: [-1, -1])  # as a `Mask` has it
    distances: list[Comparison] = field(default_factory=list)  # those that the window stands for
    bands: list[Value] = field(default_factory=list)  # likewise, of the conditions that are no comparison

    def narrow(self, side: int, most: int) -> None:
        """Lets a query see no further than `most` on one side: 0 for back, and 1 for ahead."""
        self.window[side] = most if self.window[side] < 0 else min(most, self.window[side])


class _Line(NamedTuple):
    """A value that has the elements of `source`, in the same order, plus a number."""

    source: Value
    added: int


class MaskAnalysis:
    """Analyses the masks of one trace. Layers that share a mask share its analysis."""

    def __init__(self, producers: Producers, trace: Trace) -> None:
        self._producers, self._lookup = producers, producers.get
        stop = len(trace.graph.inputs) - trace.random
        literals = trace.graph.inputs[stop - len(trace.literals) : stop]
        self._constants = Constants(producers, dict(zip(literals, trace.literals, strict=True)))
        self._bands = Bands(producers, self._first_number)
        self._masks: dict[tuple[Value, int, int, bool], Conditions | None] = {}

    def of(self, bias: Value | None, queries: int, keys: int, causal: bool) -> Conditions | None:
        """Returns the conditions of an additive mask. None if nothing is gained by taking it apart."""
        if bias is None:
            return Conditions(causal)
        while True:  # past what sdpa does to suit a kernel
            expanded, aligned = (match(pattern, bias, self._lookup) for pattern in (_EXPANDED, _ALIGNED))
            if expanded:
                bias = expanded["source"]
            elif aligned and aligned["bias"].shape == bias.shape and not any(aligned["padding"][::2]):
                bias = aligned["bias"]
            else:
                break
        key = bias, queries, keys, causal
        if key not in self._masks:
            self._masks[key] = None if causal else self._taken_apart(bias, queries, keys)
        return self._masks[key]

    def _taken_apart(self, bias: Value, queries: int, keys: int) -> Conditions | None:
        found = match(_FROM_BOOLEANS, bias, self._lookup)
        if found is None:
            square = bias.shape[-2:] == (queries, keys) and queries == keys
            if square and self._hides_later_keys(bias):
                return Conditions(causal=True)
            known = self._constant(bias)
            plain = known is not None and bool(((known == 0) | (known == -math.inf)).all())
            return (
                Conditions(causal=True)
                if known is not None and plain and _is_triangle(known == 0, queries, keys)
                else None
            )
        conditions = list(dict.fromkeys(self._conjuncts(found["mask"])))
        compared = {x: each for x in conditions if (each := self._comparison(x))}
        documents = {x: source for x in compared if (source := self._counting_within(compared[x]))}
        conditions = [x for x in conditions if x not in documents or not self._counts(documents[x][0], keys)]
        limits = {x: self._limit(compared[x], [*documents.values()]) for x in compared}
        windows = {x: w for x in conditions if x not in compared and (w := self._window(x, queries, keys))}
        conditions = [x for x in conditions if x not in windows]
        others = [
            x
            for x in conditions
            if not (queries == keys and limits.get(x) == (1, 0)) and not self._is_causal(x, queries, keys)
        ]
        mask = Conditions(causal=len(others) < len(conditions))
        for condition, (back, ahead) in windows.items():
            mask.causal |= (causal := bool(ahead == 0 and queries == keys))
            for side, (most, length) in enumerate([(back, queries), (math.inf if causal else ahead, keys)]):
                if most < math.inf and (is_symbolic(length) or most < length - 1):
                    mask.narrow(side, int(most))
                    mask.bands.append(condition)
        for condition in others:
            if self._is_true(condition, mask.causal):
                continue
            if limit := limits.get(condition):
                mask.narrow(*limit)
                mask.distances.append(compared[condition])
            elif condition in compared:
                mask.comparisons.append(compared[condition])
            elif mask.causal or min((1, 1, *condition.shape)[-2:]) == 1:
                mask.flags.append(condition)
            else:
                return None
        return mask

    def _window(self, condition: Value, queries: int, keys: int) -> tuple[float, float] | None:
        """Returns how far back and ahead a query sees, if the condition is a band around its own position."""
        band = self._bands.of(condition) if condition.shape[-2:] == (queries, keys) else None
        return (band.most, -band.least) if band and band.least <= 0 <= band.most else None

    def _limit(self, comparison: Comparison, counting: list[tuple[Value, Shape]]) -> tuple[int, int] | None:
        """Returns it as a side of a window, 0 for back and 1 for ahead, and how far that reaches.

        `counting` has values that count up by one from any query to any key that the mask lets it see.
        """
        test, column, row = comparison
        query, key = self._first_number(column), self._first_number(row)
        if query is None or key is None:
            (source, query), (other, key) = self._line(column), self._line(row)
            if source is not other or any((source, _leading(x)) not in counting for x in (column, row)):
                return None
        side = int(test in ("ge", "gt"))
        most = (query - key if side else key - query) - (test in ("gt", "lt"))
        return None if test == "eq" or is_symbolic(most) or most < 0 else (side, most)

    def _counting_within(self, comparison: Comparison) -> tuple[Value, Shape] | None:
        """Returns `x`, if the comparison says that no step of `x` between a query and a key differs from 1.

        That is how documents are told apart by their positions. With it go the sizes of the batch and heads.
        """
        test, column, row = comparison
        line = self._line(column)
        if test != "eq" or line != self._line(row) or _leading(column) != _leading(row):
            return None
        found, shape = match(_BREAKS_SO_FAR, line.source, self._lookup), line.source.shape
        if not found or not self._is_last(found["dim"], shape) or shape[-1] != row.shape[-1]:
            return None
        later, earlier = (self._slice_of(found[name]) for name in ("later", "earlier"))
        if not later or not earlier or later != (earlier[0], 1) or earlier[1] != 0:
            return None
        joined = match(_PREPENDED, later[0], self._lookup)
        if not joined or not self._is_last(joined["dim"], shape) or len(joined["parts"]) != 2:
            return None
        first, positions = joined["parts"]
        fits = first.shape[-1] == 1 and positions.shape == shape and positions.dtype == later[0].dtype
        return (
            (self._line(positions).source, _leading(row)) if fits and positions.dtype in _INTEGERS else None
        )

    def _counts(self, positions: Value, length: int) -> bool:
        """Whether each row of this length is known to count up by one, and so to be one document."""
        found = match(_EXPANDED, positions, self._lookup)
        row = found["source"] if found else positions
        fits = row.numel == length and row.shape[-1:] == positions.shape[-1:] == (length,)
        return fits and self._first_number(row) is not None

    @staticmethod
    def _is_last(dim: int, shape: Shape) -> bool:
        return dim in (-1, len(shape) - 1)

    def _slice_of(self, value: object) -> tuple[Value, int] | None:
        """Returns what it is a stretch of, along the last dimension, and where it starts."""
        op = self._lookup(value) if isinstance(value, Value) else None
        if op is None or aten_name(op) != "slice":
            return None
        named, source = op.arguments, op.inputs[0]
        taken = Window.of(source.shape[-1], named["start"], named["end"], named["step"])
        fits = self._is_last(named["dim"], source.shape) and taken.step == 1
        return (source, taken.start) if fits and taken.length == source.shape[-1] - 1 else None

    def _line(self, value: Value) -> _Line:
        """Returns the value as a `_Line` of the earliest source that it has."""
        op = self._lookup(value)
        if op and aten_name(op) == "gather" and op.inputs[0].shape == value.shape:
            alone = value.shape and value.shape[op.args[1]] == 1  # as where a batch of one row is indexed
            return self._line(op.inputs[0]) if alone else _Line(value, 0)
        if op is None or len(op.inputs) != 1 or op.args[0] is not op.inputs[0]:
            return _Line(value, 0)
        source, name = op.inputs[0], aten_name(op)
        if op.target in TRANSPOSES:
            order = [
                dim for dim in dim_order(op.target, len(value.shape), op.args[1:]) if source.shape[dim] != 1
            ]
            return self._line(source) if order == sorted(order) else _Line(value, 0)
        if op.target in RESHAPES or (name in ("expand", "clone") and source.numel == value.numel):
            return self._line(source)
        if name in ("add", "sub") and len(op.args) == 2 and not op.kwargs and source.dtype == value.dtype:
            line = self._line(source)
            return line._replace(added=line.added + (op.args[1] if name == "add" else -op.args[1]))
        return _Line(value, 0)

    def _conjuncts(self, mask: Value) -> Iterator[Value]:
        """Yields masks that broadcast to this one's shape, and whose conjunction it is."""
        found = match(_BOTH, mask, self._lookup) or match(_EXPANDED, mask, self._lookup)
        if not found and (reshaped := match(_RESHAPED, mask, self._lookup)):
            source, plane = reshaped["source"], mask.shape[-2:]
            found = reshaped if source.shape[-2:] == plane and source.numel == math.prod(plane) else None
        if found and all(isinstance(x, Value) and x.dtype == torch.bool for x in found.values()):
            for x in found.values():
                yield from self._conjuncts(x)
        else:
            yield mask

    def _comparison(self, condition: Value) -> Comparison | None:
        """Returns it as a test of an integer of each query against one of each key, in that order."""
        found, test = match(_COMPARED, condition, self._lookup), aten_name(self._lookup(condition))
        if not found or not test or not all(isinstance(x, Value) for x in found.values()):
            return None
        left, right = found["left"], found["right"]
        for name, column, row in ((test, left, right), (_SWAPPED[test], right, left)):
            integers = column.dtype == row.dtype and column.dtype in _INTEGERS
            is_column = len(column.shape) > 1 and column.shape[-2] > 1 == column.shape[-1]
            if integers and is_column and (1, 1, *row.shape)[-2] == 1 < (1, *row.shape)[-1]:
                return name, column, row
        return None

    def _constant(self, value: Value) -> Tensor | None:
        large = hint(value.numel) > _LARGEST_CONSTANT
        return None if large else self._constants.evaluate(value, only_aten=True)

    def _first_number(self, value: Value) -> int | None:
        """Returns the first element of a value that is known to count up by one, in any single dimension."""
        op = self._lookup(value)
        if op is None or value.dtype not in _INTEGERS or value.numel not in value.shape:
            return None
        if aten_name(op) == "arange":
            first: int = op.arguments.get("start", 0)
            return first if op.arguments.get("step", 1) == 1 and isinstance(first, int) else None
        if len(op.inputs) != 1 or op.inputs[0].numel != value.numel:
            return None
        if (start := self._first_number(op.inputs[0])) is None:
            return None
        if aten_name(op) in ("add", "sub") and op.args[0] is op.inputs[0] and not op.kwargs:
            added: int = op.args[1] if aten_name(op) == "add" else -op.args[1]
            return start + added if len(op.args) == 2 else None
        return start if op.target in (*RESHAPES, *TRANSPOSES) or aten_name(op) == "_to_copy" else None

    def _hides_later_keys(self, bias: Value) -> bool:
        """Whether it is `triu(1)` of a square of -inf, perhaps reshaped."""
        op = self._lookup(bias)
        while op and op.target in RESHAPES:
            op = self._lookup(op.inputs[0])
        if op is None or aten_name(op) != "triu" or op.results[0].shape[-2:] != bias.shape[-2:]:
            return False
        return bool(op.arguments["diagonal"] == 1 and constant_of(op.inputs[0], self._producers) == -math.inf)

    def _constant_comparison(self, condition: Value) -> tuple[str, Tensor, Tensor] | None:
        if (comparison := self._comparison(condition)) is None:
            return None
        column, row = map(self._constant, comparison[1:])
        return None if column is None or row is None else (comparison[0], column, torch.atleast_2d(row))

    def _is_causal(self, condition: Value, queries: int, keys: int) -> bool:
        """Whether it is a constant that is true on and below the diagonal, and nowhere else."""
        if condition.shape[-2:] != (queries, keys) or queries != keys:
            return False
        if self._comparison(condition) is None:
            return (known := self._constant(condition)) is not None and _is_triangle(known, queries, keys)
        if (comparison := self._constant_comparison(condition)) is None or comparison[0] == "eq":
            return False
        return not ever_fails(*comparison, causal=True) and not admits_later_keys(*comparison)

    def _is_true(self, condition: Value, causal: bool) -> bool:
        """Whether it is a constant that hides nothing, or under a causal mask nothing more."""
        if self._comparison(condition) is not None:
            comparison = self._constant_comparison(condition)
            return comparison is not None and not ever_fails(*comparison, causal)
        known = self._constant(condition)
        return bool(constant_of(condition, self._producers) or (known is not None and known.all()))


def _leading(value: Value) -> Shape:
    """Returns the sizes that it has for the batch and the heads."""
    return (1, 1, 1, *value.shape)[-4:-2]


def _is_triangle(kept: Tensor, queries: int, keys: int) -> bool:
    square = kept.shape[-2:] == (queries, keys) and queries == keys
    return square and torch.equal(kept, torch.ones_like(kept).tril_())
