"""Takes what a fused attention kernel can do itself out of its operands: a causal mask, and repeated heads.

A model that is being traced can't ask whether its mask hides anything, so it builds the whole square. Then it
repeats its keys and values, because few kernels take both a mask and grouped heads. Here the mask is taken
apart into the conditions that must all hold. Constant ones are settled now, and the rest as the step runs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fshard.capture import graph_of
from fshard.capture.constants import Constants
from fshard.compat.attention import KERNELS
from fshard.ir.editor import Editor
from fshard.ir.graph import Op, Value
from fshard.ir.patterns import aten_name, match
from fshard.ir.simplify import RESHAPES, TRANSPOSES, constant_of
from fshard.ir.sizes import hint
from fshard.ir.trace import Trace
from fshard.kernels import ATTENTION, ATTENTION_BACKWARD, ATTENTION_BIAS
from fshard.kernels.attention import Causal, admits_later_keys, ever_fails

aten = torch.ops.aten

_FORWARD = {forward: name for name, (forward, _) in KERNELS.items()}
_LARGEST_CONSTANT = 1 << 26  # elements of a mask that is computed to see what it is
_SWAPPED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq"}

_FROM_BOOLEANS = ("where", "mask", 0, -math.inf)
_ALIGNED = ("slice", ("constant_pad_nd", "bias", "padding", ...), "dim", 0, ...)
_REPEATED = ("view", ("clone", ("expand", ("unsqueeze", "heads", "dim"), "shape"), ...), "merged")
_SHARED = ("view", ("expand", ("unsqueeze", "heads", "dim"), "shape"), "merged")  # one head needs no copy
_EXPANDED = (aten.expand.default, "source", ...)
_RESHAPED = (RESHAPES, "source", ...)
_BOTH = (("bitwise_and", "logical_and", "mul"), "left", "right")
_COMPARED = (tuple(_SWAPPED), "left", "right")
_SUMMED = ("sum", ("view", "grad", "shape"), "dims", ...)


@dataclass
class _Mask:
    """Where a query may see a key: all of these hold."""

    causal: Causal = "never"
    flags: list[Value] = field(default_factory=list)
    comparisons: list[tuple[str, Value, Value]] = field(default_factory=list)  # of a query's with a key's


class AttentionRewriter:
    """Rewrites the attention ops of one trace. Layers that share a mask share its analysis."""

    def __init__(self, editor: Editor, trace: Trace) -> None:
        self._editor, self._producers, self._allowed = editor, editor.producers, trace.attention_kernels
        self._lookup = editor.producers.get
        stop = len(trace.graph.inputs) - trace.random
        literals = trace.graph.inputs[stop - len(trace.literals) : stop]
        self._constants = Constants(editor.producers, dict(zip(literals, trace.literals, strict=True)))
        self._masks: dict[tuple[Value, int, int, bool], _Mask | None] = {}

    def rewrite(self, op: Op) -> None:
        """Replaces the op and its backward ops, if it is a fused attention that gains from it."""
        if op.target not in _FORWARD or 0 in op.results[0].shape:
            return
        named, kernel = op.arguments, _FORWARD[op.target]
        query, key, value = named["query"], named["key"], named["value"]
        backwards = self._backwards(op, KERNELS[kernel][1])
        if backwards is None or named.get("return_debug_mask") or key.shape[2] < 2:
            return
        if named["scale"] is not None and named["scale"] <= 0:  # a causal kernel would scale its -inf
            return
        bias = named.get("attn_mask") or named.get("attn_bias")
        mask = self._mask(bias, query.shape[2], key.shape[2], named["is_causal"])
        grouped = None if named["dropout_p"] else self._grouped(key, value, backwards)
        if mask is None or (bias is None and grouped is None):
            return
        key, value = grouped or (key, value)
        dropout, builder = named["dropout_p"], self._editor.at(op)
        kinds = tuple(
            (tuple(map(hint, x.shape)), x.dtype, x.device) for x in (query, named["key"], named["value"])
        )
        plain = (
            kernel
            if bias is None
            else _kernel_for(kinds, dropout, mask.causal != "never", self._allowed) or kernel
        )
        options = dropout, mask.causal, named["scale"], [plain, kernel]
        operands = query, key, value, self._bias(op, mask, query, key)
        results = builder.call_all(ATTENTION, *operands, *options)
        self._editor.replace(op.results[0], _present(results[0]))
        for backward in backwards:
            grads = self._editor.at(backward).call_all(
                ATTENTION_BACKWARD, backward.args[0], *operands, *results, *options
            )
            for k, (old, new) in enumerate(zip(backward.outputs, grads, strict=False)):
                if old is not None and self._editor.readers[old]:
                    self._replace_gradient(old, _present(new), summed=bool(k and grouped))

    def _backwards(self, op: Op, target: object) -> list[Op] | None:
        """Returns its backward ops. None if others read its saved results, or the mask has a gradient."""
        readers = self._editor.readers
        found = list(dict.fromkeys(reader for value in op.results[1:] for reader in readers[value]))
        backwards = [reader for reader in found if reader is not None and reader.target is target]
        forward = op.arguments
        for backward in backwards:
            named = backward.arguments
            shared = ("query", "key", "value", "attn_mask", "attn_bias", "is_causal", "scale", "dropout_p")
            if (
                any(named.get(name) != forward.get(name) for name in shared)
                or named["out"] is not op.results[0]
            ):
                return None
            if any(value and readers[value] for value in backward.outputs[3:]):
                return None
        return backwards if len(backwards) == len(found) else None

    def _grouped(self, key: Value, value: Value, backwards: list[Op]) -> tuple[Value, Value] | None:
        """Returns the keys and values before they were repeated, if their gradients are only summed back."""
        heads = [self._unrepeated(x) for x in (key, value)]
        if heads[0] is None or heads[1] is None or heads[0].shape[1] != heads[1].shape[1]:
            return None
        for backward in backwards:
            for grad, source in zip(backward.outputs[1:3], heads, strict=True):
                if grad and source and self._editor.readers[grad] and not self._sum_of(grad, source.shape[1]):
                    return None
        return heads[0], heads[1]

    def _unrepeated(self, x: Value) -> Value | None:
        found = match(_REPEATED, x, self._lookup) or match(_SHARED, x, self._lookup)
        if found is None or len(found["shape"]) != 5 or found["dim"] % 5 != 2:
            return None
        heads: Value = found["heads"]
        batch, count, groups, *rest = found["shape"]
        return (
            heads
            if heads.shape == (batch, count, *rest) and x.shape == (batch, count * groups, *rest)
            else None
        )

    def _sum_of(self, grad: Value, heads: int) -> Value | None:
        """Returns the sum over each group of a repeated tensor's gradient, if that is its only use."""
        view = self._editor.only_reader(grad)
        total = self._editor.only_reader(view.results[0]) if view and view.target in RESHAPES else None
        found = total and total.results and match(_SUMMED, total.results[0], self._lookup)
        if not total or not found or total.kwargs or list(found["dims"] or ()) != [2]:
            return None
        batch, repeated, *rest = grad.shape
        return total.results[0] if found["shape"] == [batch, heads, repeated // heads, *rest] else None

    def _replace_gradient(self, old: Value, new: Value, summed: bool) -> None:
        if not summed:
            self._editor.replace(old, new)
            return
        total = _present(self._sum_of(old, new.shape[1]))
        builder = self._editor.at(self._producers[total])
        self._editor.replace(total, builder.view(new, total.shape))
        for reader in self._editor.readers[total]:
            if reader and reader.target in RESHAPES and reader.results[0].shape == new.shape:
                self._editor.replace(reader.results[0], new)

    def _bias(self, op: Op, mask: _Mask, query: Value, key: Value) -> Value | None:
        if not mask.flags and not mask.comparisons:
            return None
        builder = self._editor.at(op)

        def padded(x: Value) -> Value:
            return builder.view(x, (*[1] * (4 - len(x.shape)), *x.shape))

        flags = [*map(padded, mask.flags)]
        flags = [builder.call(aten.expand.default, x, [*x.shape[:3], key.shape[2]]) for x in flags]
        of_queries = [padded(column) for _, column, _ in mask.comparisons]
        of_keys = [padded(row) for _, _, row in mask.comparisons]
        tests = [test for test, _, _ in mask.comparisons]
        return builder.call(ATTENTION_BIAS, flags, of_queries, of_keys, tests, mask.causal, query.dtype)

    def _mask(self, bias: Value | None, queries: int, keys: int, causal: bool) -> _Mask | None:
        """Returns the conditions of an additive mask. None if nothing is gained by taking it apart."""
        if bias is None:
            return _Mask("always" if causal else "never")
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

    def _taken_apart(self, bias: Value, queries: int, keys: int) -> _Mask | None:
        found = match(_FROM_BOOLEANS, bias, self._lookup)
        if found is None:
            square = bias.shape[-2:] == (queries, keys) and queries == keys
            if square and self._is_made_as_triangle(bias, "triu", 1, -math.inf):
                return _Mask("always")
            known = self._constant(bias)
            plain = known is not None and bool(((known == 0) | (known == -math.inf)).all())
            return (
                _Mask("always")
                if known is not None and plain and _is_triangle(known == 0, queries, keys)
                else None
            )
        conditions = list(dict.fromkeys(self._conjuncts(found["mask"])))
        others = [x for x in conditions if not self._is_causal(x, queries, keys)]
        causal = len(others) < len(conditions)
        mask = _Mask("always" if causal else "never")
        for condition in others:
            if self._is_true(condition, causal):
                continue
            if comparison := self._comparison(condition):
                mask.comparisons.append(comparison)
            elif causal or min((1, 1, *condition.shape)[-2:]) == 1:
                mask.flags.append(condition)
            else:
                return None
        by_order = [each for each in mask.comparisons if each[0] != "eq"]
        if (
            not causal
            and queries == keys
            and any(self._constant(x) is None for each in by_order for x in each[1:])
        ):
            mask.causal = "marked"  # as in a packed batch, where the order is that of the given positions
        return mask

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

    def _comparison(self, condition: Value) -> tuple[str, Value, Value] | None:
        """Returns it as a test of an integer of each query against one of each key, in that order."""
        found, test = match(_COMPARED, condition, self._lookup), aten_name(self._lookup(condition))
        if not found or not test or not all(isinstance(x, Value) for x in found.values()):
            return None
        left, right = found["left"], found["right"]
        for name, column, row in ((test, left, right), (_SWAPPED[test], right, left)):
            integers = column.dtype == row.dtype and column.dtype in (torch.int32, torch.int64)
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
        if op is None or value.dtype not in (torch.int32, torch.int64) or value.numel not in value.shape:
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

    def _is_made_as_triangle(self, value: Value, name: str, diagonal: int, fill: object) -> bool:
        """Whether it is `tril` or `triu` of a square that one number fills, perhaps cast or reshaped."""
        op = self._lookup(value)
        while op and (op.target in RESHAPES or (aten_name(op) == "_to_copy" and value.dtype == torch.bool)):
            op = self._lookup(op.inputs[0])
        if op is None or aten_name(op) != name or op.results[0].shape[-2:] != value.shape[-2:]:
            return False
        return bool(
            op.arguments["diagonal"] == diagonal and constant_of(op.inputs[0], self._producers) == fill
        )

    def _constant_comparison(self, condition: Value) -> tuple[str, Tensor, Tensor] | None:
        if (comparison := self._comparison(condition)) is None:
            return None
        column, row = map(self._constant, comparison[1:])
        return None if column is None or row is None else (comparison[0], column, torch.atleast_2d(row))

    def _is_causal(self, condition: Value, queries: int, keys: int) -> bool:
        """Whether it is a constant that is true on and below the diagonal, and nowhere else."""
        if condition.shape[-2:] != (queries, keys) or queries != keys:
            return False
        if (counting := self._comparison(condition)) is None:
            if self._is_made_as_triangle(condition, "tril", 0, 1):
                return True
            return (known := self._constant(condition)) is not None and _is_triangle(known, queries, keys)
        query, key = map(self._first_number, counting[1:])
        if query is not None and key is not None and (counting[0], query - key) in (("ge", 0), ("gt", 1)):
            return True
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


def _is_triangle(kept: Tensor, queries: int, keys: int) -> bool:
    square = kept.shape[-2:] == (queries, keys) and queries == keys
    return square and torch.equal(kept, torch.ones_like(kept).tril_())


def _present(value: Value | None) -> Value:
    assert value is not None
    return value


@lru_cache(maxsize=256)
def _kernel_for(
    kinds: tuple[Any, ...], dropout: float, causal: bool, allowed: frozenset[SDPBackend]
) -> str | None:
    """Returns the fused kernel that eager torch gives these operands with no mask and no padding, if any."""

    def attend(*tensors: Tensor) -> list[Tensor]:
        query, key, value = (x.requires_grad_() for x in tensors)
        grouped = query.shape[1] != key.shape[1]
        with torch.enable_grad(), sdpa_kernel([*allowed, SDPBackend.MATH]):
            return [
                F.scaled_dot_product_attention(query, key, value, None, dropout, causal, enable_gqa=grouped)
            ]

    graph = graph_of(attend, [Value(*kind) for kind in kinds])
    return next(
        (_FORWARD[op.target] for op in graph.ops if op.inputs[:3] == graph.inputs and op.target in _FORWARD),
        None,
    )
