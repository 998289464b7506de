"""Takes what a fused attention kernel can do itself out of its operands: a causal mask, and repeated heads.

A model that is being traced can't ask whether its mask hides anything, so it builds the whole square. Then it
repeats its keys and values, because few kernels take both a mask and grouped heads. Here the mask gives way
to the conditions that `masks.py` finds in it, and the keys to their source.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fshard.capture import graph_of
from fshard.compat.attention import KERNELS
from fshard.ir.builder import Builder
from fshard.ir.editor import Editor
from fshard.ir.graph import Op, Value
from fshard.ir.patterns import aten_name, match
from fshard.ir.simplify import RESHAPES
from fshard.ir.sizes import hint
from fshard.ir.trace import Trace
from fshard.kernels import ATTENTION, ATTENTION_BACKWARD, ATTENTION_BIAS, ATTENTION_MARKS
from fshard.kernels.masks import REAL_KEY
from fshard.passes.rewrite.masks import Conditions, MaskAnalysis

aten = torch.ops.aten

_FORWARD = {forward: name for name, (forward, _) in KERNELS.items()}
_CPU_TILE, _GPU_TILE = 512, 4096

_REPEATED = ("view", ("clone", ("expand", ("unsqueeze", "heads", "dim"), "shape"), ...), "merged")
_SHARED = ("view", ("expand", ("unsqueeze", "heads", "dim"), "shape"), "merged")  # one head needs no copy
_SUMMED = ("sum", ("view", "grad", "shape"), "dims", ...)


class _Masking(NamedTuple):
    """The arguments of `ATTENTION` that give its mask."""

    bias: Value | None
    marks: Value | None
    tests: list[str]
    window: list[int]


class AttentionRewriter:
    """Rewrites the attention ops of one trace. `device` decides the size of a tile."""

    def __init__(self, editor: Editor, trace: Trace, device: torch.device) -> None:
        self._editor, self._producers, self._allowed = editor, editor.producers, trace.attention_kernels
        self._lookup, self._device = editor.producers.get, device
        self._masks = MaskAnalysis(editor.producers, trace)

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
        mask = self._masks.of(bias, query.shape[2], key.shape[2], named["is_causal"])
        grouped = None if named["dropout_p"] else self._grouped(key, value, backwards)
        # The efficient kernel pads its log-sum-exps, so that they can't be split as the queries are.
        gains = bias is not None or grouped or kernel == "efficient"
        if mask is None or not gains:
            return
        dropout, builder = named["dropout_p"], self._editor.at(op)
        key, value = (_as_dtype(builder, x, query.dtype) for x in grouped or (key, value))
        kinds = tuple(
            (tuple(map(hint, x.shape)), x.dtype, x.device) for x in (query, named["key"], named["value"])
        )
        plain = kernel if bias is None else _kernel_for(kinds, dropout, mask.causal, self._allowed) or kernel
        bias, marks, tests, window = self._operands_of(op, mask, query, key)
        options = dropout, mask.causal, named["scale"], [plain, kernel], tests, window, self._tile(window)
        operands = query, key, value, bias, marks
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
        if _is_cast(cast := self._lookup(x)):  # autocast's, after the model has repeated its heads
            x = cast.inputs[0]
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
        if _is_cast(view):
            view = self._editor.only_reader(view.results[0])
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
        new = _as_dtype(builder, new, total.dtype)
        self._editor.replace(total, builder.view(new, total.shape))
        for reader in self._editor.readers[total]:
            if reader and reader.target in RESHAPES and reader.results[0].shape == new.shape:
                self._editor.replace(reader.results[0], new)

    def _operands_of(self, op: Op, mask: Conditions, query: Value, key: Value) -> _Masking:
        """Returns the mask as marks and a window, or as a bias if the kernel must take all of it at once."""
        builder, queries, keys = self._editor.at(op), query.shape[2], key.shape[2]

        def spread(x: Value, rows: int | None, columns: int) -> Value:
            x = builder.view(x, (*[1] * (4 - len(x.shape)), *x.shape))
            return builder.call(aten.expand.default, x, [*x.shape[:2], rows or x.shape[2], columns])

        planes = [(1, 1, *x.shape)[-2:] for x in mask.flags]
        at_once = op.arguments["dropout_p"] or queries == 1 or any(1 not in plane for plane in planes)
        comparisons = [*mask.comparisons, *(mask.distances if at_once else ())]
        for flag, (rows, _) in zip(() if at_once else mask.flags, planes, strict=False):
            true = builder.full(Value((), torch.bool, flag.device), True)
            comparisons.append((REAL_KEY, true, flag) if rows == 1 else ("eq", flag, true))
        tests = [test for test, _, _ in comparisons]
        of_queries = [spread(column, queries, 1) for _, column, _ in comparisons]
        of_keys = [spread(row, 1, keys) for _, _, row in comparisons]
        if not at_once:
            marks = builder.call(ATTENTION_MARKS, of_queries, of_keys) if tests else None
            return _Masking(None, marks, tests, mask.window)
        flags = [spread(x, None, keys) for x in dict.fromkeys([*mask.flags, *mask.bands])]
        given = flags, of_queries, of_keys, tests, mask.causal, query.dtype
        return _Masking(builder.call(ATTENTION_BIAS, *given) if flags or tests else None, None, [], [-1, -1])

    def _tile(self, window: Sequence[int]) -> int:
        """Returns the side of a block with a bias. A short window would hide most of a large one."""
        tile = _CPU_TILE if self._device.type == "cpu" else _GPU_TILE
        return max(tile // 2, 1) if 0 <= max(window) <= tile // 2 else tile


def _is_cast(op: Op | None) -> TypeGuard[Op]:
    """Whether it only changes one floating dtype for another."""
    if op is None or aten_name(op) != "_to_copy":
        return False
    before, after = op.inputs[0], op.results[0]
    return before.device == after.device and before.dtype.is_floating_point and after.dtype.is_floating_point


def _as_dtype(builder: Builder, x: Value, dtype: torch.dtype) -> Value:
    return builder.convert(x, Value(x.shape, dtype, x.device))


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
