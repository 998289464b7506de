"""Replaces a linear layer, its cross-entropy and their backward pass with one op that holds no logits.

The pattern, of which nothing else may read any part:

    logits = mm(input, weight) or addmm(bias, input, weight)
    scores = logits, through casts, scalings, a tanh cap, and reshapes and slices of the rows
    nll_loss(log_softmax(scores)), and for label smoothing the sum of each row of the log-softmax

If the loss's gradient doesn't depend on the loss, one op gives both. Otherwise the logits are computed twice.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fshard.ir.builder import Builder
from fshard.ir.editor import Editor
from fshard.ir.graph import Op, Value
from fshard.ir.patterns import aten_name, match
from fshard.ir.simplify import RESHAPES, constant_of
from fshard.ir.sizes import Window, hint
from fshard.kernels import LINEAR_CROSS_ENTROPY

aten = torch.ops.aten

FEWEST_LOGITS, FEWEST_CLASSES = 1 << 19, 256  # below either, they cost little
FEWEST_TO_RECOMPUTE = 1 << 24  # logits that are worth a second matmul
# The fewest rows, and the logits, of a chunk. A matmul with fewer rows would wait for memory.
_CPU_CHUNK, _GPU_CHUNK = (256, 1 << 21), (2048, 1 << 27)
_NO_REDUCTION, _MEAN = 0, 1

_LINEAR = (("addmm", "bias", "input", "weight"), ("mm", "input", "weight"))
_SMOOTHING = ("add", ("expand", "totals_grad", "shape"), ("nll_loss_backward", "grad", ...))


@dataclass
class _Chain:
    """The ops between the logits and the softmax, or between their gradients, from the softmax's side."""

    ops: list[Op] = field(default_factory=list)
    factors: list[float] = field(default_factory=lambda: [1.0])  # up to the tanh; then beyond it
    tanh: Value | None = None  # its result

    def take(self, editor: Editor, op: Op, classes: int) -> bool:
        """Adds the op, if it is one that the pattern allows."""
        name = aten_name(op)
        if len(op.results) != 1 or not op.inputs:
            return False
        x, out = op.inputs[0], op.results[0]
        if (
            any(v.shape[-1:] != (classes,) or not v.dtype.is_floating_point for v in (x, out))
            or min(x.dtype.itemsize, out.dtype.itemsize) < 2  # a cast to float8 quantizes
            or x.device != out.device
        ):
            return False
        if name in ("mul", "div") and not op.kwargs and op.args[0] is x and x.shape == out.shape:
            number = constant_of(op.args[1], editor.producers) if len(op.inputs) > 1 else op.args[1]
            if not isinstance(number, (int, float)) or not number or not math.isfinite(number):
                return False
            self.factors[-1] *= number if name == "mul" else 1 / number
        elif name in ("tanh", "tanh_backward") and self.tanh is None:
            self.tanh = out if name == "tanh" else op.inputs[1]
            self.factors.append(1.0)
        elif name not in ("_to_copy", "clone", "slice", "slice_backward") and op.target not in RESHAPES:
            return False
        self.ops.append(op)
        return True

    def slices(self) -> list[tuple[Any, ...]]:
        """Returns each slice's whole shape, dimension and indices."""
        found = []
        for op in self.ops:
            if aten_name(op) in ("slice", "slice_backward"):
                whole = max(op.inputs[0].shape, op.results[0].shape)
                dim, *bounds = _slice_of(op)
                found.append((whole, dim % len(whole), Window.of(whole[dim], *bounds)))
        return found


@dataclass
class _Backward:
    """The pattern's ops in the backward pass."""

    softmax: Op
    loss: Op  # nll_loss_backward
    totals_grad: Value | None
    chain: _Chain
    grads: dict[str, Value]  # of "input", "weight" or "transposed", and "bias"


def rewrite_cross_entropy(editor: Editor, softmax: Op, device: torch.device) -> None:
    """Replaces the pattern around the op, if that is its log-softmax. `device` decides the chunks' size."""
    if (
        softmax.target is not aten._log_softmax.default
        or len(softmax.results[0].shape) != 2
        or softmax.args[1] % 2 != 1
    ):
        return
    logp = softmax.results[0]
    classes = logp.shape[1]
    if hint(logp.numel) < FEWEST_LOGITS or classes < FEWEST_CLASSES:
        return
    readers = _by_name(
        editor.readers[logp], ("nll_loss_forward", "sum", "nll_loss_backward", "_log_softmax_backward_data")
    )
    if (
        readers is None
        or (loss := readers.get("nll_loss_forward")) is None
        or loss.args[1].dtype != torch.int64
    ):
        return
    totals = readers.get("sum")
    if totals and (totals.kwargs or totals.args[1:] not in (([1],), ([-1],))):
        return
    chain, logits = _Chain(), softmax.inputs[0]
    while (source := editor.producers.get(logits)) and chain.take(editor, source, classes):
        logits = source.inputs[0]
    linear = next(filter(None, (match(pattern, logits, editor.producers.get) for pattern in _LINEAR)), None)
    if linear is None or ("bias" in linear and linear["bias"].shape != (classes,)):
        return
    backward = None
    if len(readers) > 1 + bool(totals) and not (backward := _backward_of(editor, readers, chain, linear)):
        return
    inside = {softmax, *chain.ops, *(backward.chain.ops if backward else ())}
    if not all(inside.issuperset(editor.readers[op.inputs[0]]) for op in (softmax, *chain.ops)):
        return
    _Replacement(editor, softmax, loss, totals, chain, linear, device).apply(backward)


def _by_name(ops: Sequence[Op | None], names: Sequence[str]) -> dict[str, Op] | None:
    """Returns the ops by name, if each has another of these names."""
    found = {name: op for op in ops if op and (name := aten_name(op)) in names and name}
    return found if len(found) == len(ops) else None


def _slice_of(op: Op) -> tuple[Any, ...]:
    """Returns the dimension, start, end and step."""
    given = op.args[2:] if aten_name(op) == "slice_backward" else op.args[1:]
    return (*given, *(0, None, None, 1)[len(given) :])


def _backward_of(
    editor: Editor, readers: dict[str, Op], forward: _Chain, linear: dict[str, Value]
) -> _Backward | None:
    loss, softmax = readers.get("nll_loss_backward"), readers.get("_log_softmax_backward_data")
    if loss is None or softmax is None or loss.args[1:6] != readers["nll_loss_forward"].args:
        return None
    grad, totals_grad = softmax.args[0], None
    if grad is not loss.results[0]:
        found = match(_SMOOTHING, grad, editor.producers.get)
        if found is None or editor.only_reader(loss.results[0]) is not editor.producers[grad]:
            return None
        totals_grad = found["totals_grad"]
        if totals_grad.shape != (grad.shape[0], 1):
            return None
    if editor.only_reader(grad) is not softmax:
        return None
    chain, grad = _Chain(), softmax.results[0]
    while (
        (reader := editor.only_reader(grad))
        and reader.inputs[0] is grad
        and chain.take(editor, reader, grad.shape[-1])
    ):
        grad = reader.results[0]
    if chain.tanh is not forward.tanh or chain.slices() != forward.slices():
        return None
    if any(aten_name(op) == "slice" for op in chain.ops) or any(
        aten_name(op) == "slice_backward" for op in forward.ops
    ):
        return None
    grads = _linear_grads(editor, grad, linear)
    return None if grads is None else _Backward(softmax, loss, totals_grad, chain, grads)


def _linear_grads(editor: Editor, grad: Value, linear: dict[str, Value]) -> dict[str, Value] | None:
    """Returns the gradients that are made from that of the logits, if nothing else is."""
    x, weight = linear["input"], linear["weight"]
    if grad.shape != (x.shape[0], weight.shape[1]) or grad.dtype != x.dtype:
        return None

    def transposes(a: Value, b: Value) -> bool:
        return any(
            (match(("t", "x"), one, editor.producers.get) or {}).get("x") is other
            for one, other in ((a, b), (b, a))
        )

    grads: dict[str, Value] = {}
    pending = list(editor.readers[grad])
    for op in pending:
        name = aten_name(op)
        if op is None:
            return None
        if name == "t" and op.inputs[0] is grad:
            pending += editor.readers[op.results[0]]
            continue
        if name == "sum" and op.args[:2] == (grad, [0]) and not op.kwargs:
            role = "bias"
        elif name == "mm" and op.args[0] is grad and transposes(op.args[1], weight):
            role = "input"
        elif name == "mm" and transposes(op.args[0], grad) and op.args[1] is x:
            role = "weight"
        elif name == "mm" and transposes(op.args[0], x) and op.args[1] is grad:
            role = "transposed"
        else:
            return None
        if grads.setdefault(role, op.results[0]) is not op.results[0]:
            return None
    return grads


@dataclass
class _Replacement:
    """Builds the ops that replace a match."""

    editor: Editor
    softmax: Op
    loss: Op
    totals: Op | None
    chain: _Chain
    linear: dict[str, Value]
    device: torch.device

    def apply(self, backward: _Backward | None) -> None:
        editor, builder = self.editor, self.editor.at(self.loss)
        _, target, _, reduction, _ = self.loss.args
        wide = Value(
            target.shape, torch.promote_types(self.linear["input"].dtype, torch.float32), target.device
        )
        if torch.promote_types(self.softmax.results[0].dtype, wide.dtype) != wide.dtype:
            return
        weights = self._weights(builder, wide)
        total = builder.call(aten.sum.default, weights)
        if reduction != _NO_REDUCTION:
            editor.replace(self.loss.results[1], builder.convert(total, self.loss.results[1]))
        given = [x for x in (backward.loss.args[0], backward.totals_grad) if x] if backward else []
        together = backward is not None and not editor.depends(given, self.softmax)
        if backward and not together and hint(self.softmax.results[0].numel) < FEWEST_TO_RECOMPUTE:
            return
        results = self._gradients(backward, weights, total, with_loss=together) if backward else ()
        builder = editor.at(self.loss)
        picked, totals, *_ = (
            results
            if together
            else self._call(builder, None, None, [True, bool(self.totals), *[False] * 3], 1.0)
        )
        losses = builder.call(
            aten.where.self,
            self._counted(builder),
            builder.call(aten.mul.Tensor, picked, builder.call(aten.neg.default, weights)),
            builder.full(wide, 0),
        )
        if reduction != _NO_REDUCTION:
            losses = builder.call(aten.sum.default, losses)
        if reduction == _MEAN:
            losses = builder.call(aten.div.Tensor, losses, total)
        editor.replace(self.loss.results[0], builder.convert(losses, self.loss.results[0]))
        if self.totals and totals:
            editor.replace(self.totals.results[0], builder.convert(totals, self.totals.results[0]))

    def _counted(self, builder: Builder) -> Value:
        return builder.call(aten.ne.Scalar, self.loss.args[1], self.loss.args[4])

    def _weights(self, builder: Builder, like: Value) -> Value:
        """Returns each row's weight in the loss: its class's, or 1; and 0 if it is ignored."""
        counted, (_, target, by_class, _, _) = self._counted(builder), self.loss.args
        if by_class is None:
            return builder.convert(counted, like)
        weights = builder.call(
            aten.index_select.default, by_class, 0, builder.call(aten.mul.Tensor, target, counted)
        )
        return builder.call(aten.where.self, counted, builder.convert(weights, like), builder.full(like, 0))

    def _gradients(
        self, backward: _Backward, weights: Value, total: Value, with_loss: bool
    ) -> Sequence[Value | None]:
        builder, grads = self.editor.at(backward.softmax), backward.grads
        grad = backward.loss.args[0]
        grad = builder.convert(grad, Value(grad.shape, weights.dtype, grad.device))
        if self.loss.args[3] == _MEAN:
            grad = builder.call(aten.div.Tensor, grad, total)
        grad = builder.call(aten.mul.Tensor, builder.call(aten.neg.default, weights), grad)
        picked_grad = builder.call(aten.where.self, self._counted(builder), grad, builder.full(weights, 0))
        totals_grad = backward.totals_grad and builder.convert(backward.totals_grad, weights)
        wanted = [with_loss, with_loss and bool(self.totals), "input" in grads]
        wanted += ["weight" in grads or "transposed" in grads, "bias" in grads]
        results = self._call(builder, picked_grad, totals_grad, wanted, math.prod(backward.chain.factors))
        _, _, of_input, of_weight, of_bias = results
        made = {
            "input": of_input and _on_rows(builder, backward.chain.ops, of_input),
            "weight": of_weight,
            "transposed": of_weight and builder.call(aten.t.default, of_weight),
            "bias": of_bias,
        }
        for role, old in grads.items():
            new = made[role]
            assert new is not None
            self.editor.replace(old, builder.view(new, old.shape))
        return results

    def _call(
        self,
        builder: Builder,
        picked_grad: Value | None,
        totals_grad: Value | None,
        wanted: list[bool],
        slope: float,
    ) -> Sequence[Value | None]:
        x, weight = _on_rows(builder, self.chain.ops[::-1], self.linear["input"]), self.linear["weight"]
        found = match(("t", "weight"), weight, self.editor.producers.get)
        weight = found["weight"] if found else builder.call(aten.t.default, weight)
        rows, logits = _CPU_CHUNK if self.device.type == "cpu" else _GPU_CHUNK
        *cap, gain = self.chain.factors
        _, target, _, _, ignored = self.loss.args
        tensors = x, weight, self.linear.get("bias"), target, picked_grad, totals_grad
        chunk = max(rows, logits // weight.shape[0])
        return builder.call_all(
            LINEAR_CROSS_ENTROPY, *tensors, ignored, gain, cap[0] if cap else None, slope, chunk, wanted
        )


def _on_rows(builder: Builder, ops: Sequence[Op], x: Value) -> Value:
    """Applies the reshapes and slices among `ops` to a tensor with the same rows and another width."""
    for op in ops:
        shape = [*op.results[0].shape[:-1], x.shape[-1]]
        if op.target in RESHAPES:
            x = builder.view(x, shape)
        elif aten_name(op) == "slice":
            x = builder.call(op.target, x, *op.args[1:])
        elif aten_name(op) == "slice_backward":
            x = builder.call(op.target, x, shape, *op.args[2:])
    return x
