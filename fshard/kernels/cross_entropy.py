"""A linear layer, its log-softmax and their gradients, a chunk of rows at a time.

Only one chunk's logits exist at once. Their gradient overwrites them, and goes straight into the products
for the input's and the weight's, so no matmul is repeated.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

import torch
from torch import Tensor

from fshard.capture import graph_of
from fshard.compat.bindings import define_op
from fshard.compat.ops import aten_op
from fshard.ir.builder import downstream
from fshard.ir.graph import Graph, Value
from fshard.kernels.formulas import IOTA
from fshard.kernels.fused import Fused
from fshard.manual import all_gather, psum


@dataclass(frozen=True)
class HeadSplit:
    """Which dimension of the weight a mesh axis splits, and where this rank's classes lie among all."""

    axis: str = ""
    dim: Literal["classes", "features", None] = None
    first_class: int = 0
    classes: int | None = None


_WHOLE = HeadSplit()


@dataclass(frozen=True)
class _Rows:
    """What is done to each row of logits. Tensors other than the logits have one column."""

    gain: float
    cap: float | None
    slope: float
    first_class: int
    classes: int
    ignore_index: int
    with_totals: bool

    def valid(self, target: Tensor) -> list[Tensor]:
        return [((target >= 0) & (target < self.classes)) | (target == self.ignore_index)]

    def _scores(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the logits as softmax gets them, the same before the cap's factor, and a target mask."""
        inner = logits.to(torch.promote_types(logits.dtype, torch.float32)) * self.gain
        inner = inner if self.cap is None else inner.tanh()
        hit = IOTA([logits.shape[1]], [1], self.first_class, logits.device) == target
        return inner * (1 if self.cap is None else self.cap), inner, hit

    def statistics(self, logits: Tensor, target: Tensor) -> list[Tensor]:
        """Returns the scores' log-sum-exp, the target's score, and their sum if that is wanted."""
        scores, _, hit = self._scores(logits, target)
        summed = [scores.masked_fill(~hit, 0), *[scores] * self.with_totals]
        return [scores.logsumexp(1, keepdim=True), *(x.sum(1, keepdim=True) for x in summed)]

    def gradient(self, logits: Tensor, target: Tensor, normalizer: Tensor, *grads: Tensor) -> list[Tensor]:
        scores, inner, hit = self._scores(logits, target)
        direct, total = torch.where(hit, grads[0], 0), grads[0]
        if len(grads) > 1:
            direct, total = direct + grads[1], total + grads[1] * self.classes
        grad = (direct - (scores - normalizer).exp() * total) * self.slope
        return [(grad if self.cap is None else grad * (1 - inner * inner)).to(logits.dtype)]

    def both(self, logits: Tensor, target: Tensor, *grads: Tensor) -> list[Tensor]:
        statistics = self.statistics(logits, target)
        return [*self.gradient(logits, target, statistics[0], *grads), *statistics]

    def run(self, method: Callable[..., list[Tensor]], logits: Tensor, *others: Tensor) -> list[Tensor]:
        """Runs a method as one kernel. A gradient takes the memory of the logits."""
        device = torch.device("cpu") if logits.is_meta else logits.device
        kernel = _kernel(method, self, tuple((tuple(x.shape), x.dtype) for x in (logits, *others)), device)
        spare = [None if method is _Rows.statistics else logits, *[None] * (len(kernel.graph.outputs) - 1)]
        return kernel(logits, *others, out=spare)


@lru_cache(maxsize=64)
def _kernel(method: Callable[..., Any], rows: _Rows, kinds: Sequence[Any], device: torch.device) -> Fused:
    """Returns the kernel for tensors of these shapes and dtypes. A new number of rows needs no new trace."""
    count = kinds[0][0][0]
    graph = _graph(
        method, rows, tuple(((min(count, 2), *shape[1:]), dtype) for shape, dtype in kinds), device
    )
    new = {x: replace(x, shape=(count, *x.shape[1:])) for x in downstream(graph.ops, graph.inputs)}
    ops = (
        op.with_inputs(new.get(x, x) for x in op.inputs).but(outputs=tuple(new.get(x, x) for x in op.results))
        for op in graph.ops
    )
    return Fused(Graph(tuple(new[x] for x in graph.inputs), tuple(ops), tuple(new[x] for x in graph.outputs)))


@lru_cache(maxsize=64)
def _graph(method: Callable[..., Any], rows: _Rows, kinds: Sequence[Any], device: torch.device) -> Graph:
    inputs = [Value(shape, dtype, device) for shape, dtype in kinds]
    return graph_of(lambda *tensors: method(rows, *tensors), inputs)


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    picked_grad: Tensor | None,
    totals_grad: Tensor | None,
    ignore_index: int,
    gain: float,
    cap: float | None,
    slope: float,
    chunk: int,
    output_mask: Sequence[bool],
    split: HeadSplit = _WHOLE,
) -> tuple[Tensor | None, ...]:
    """Computes `LINEAR_CROSS_ENTROPY`, for a whole head or for this rank's `split` of it."""
    count, classes = len(input), split.classes or len(weight)
    rows = _Rows(gain, cap, slope, split.first_class, classes, ignore_index, output_mask[1])
    if not target.is_meta:
        _check_targets(rows, target)
    wide = torch.promote_types(input.dtype, torch.float32)
    columns = [x.unsqueeze(1) for x in (target, picked_grad, totals_grad) if x is not None]
    chunks = max(-(-count // chunk), 1)
    size = -(-count // chunks)
    buffer = input.new_empty(size, len(weight))
    input_grad = input.new_empty(input.shape) if output_mask[2] else None
    weight_grad, bias_grad, found = None, None, []
    for start in range(0, max(count, 1), max(size, 1)):
        x = input[start : start + size]
        logits = _logits(x, weight, bias, buffer[: len(x)], split)
        grad, statistics = _through_softmax(rows, logits, [c[start : start + size] for c in columns], split)
        found.append(statistics)
        if input_grad is not None:
            torch.mm(grad, weight, out=input_grad[start : start + size])
        if output_mask[3]:
            weight_grad = _accumulated(weight_grad, grad.t(), x, wide if chunks > 1 else x.dtype)
        if output_mask[4]:
            bias_grad = grad.sum(0, dtype=wide) + (0 if bias_grad is None else bias_grad)
    del buffer, logits, grad
    normalizer, picked, *totals = (torch.cat(parts).squeeze(1) for parts in zip(*found, strict=True))
    return (
        picked - normalizer if output_mask[0] else None,
        totals[0] - classes * normalizer if totals else None,
        input_grad,
        *(None if x is None else x.to(input.dtype) for x in (weight_grad, bias_grad)),
    )


def _check_targets(rows: _Rows, target: Tensor) -> None:
    """Raises as `nll_loss` does: at once on the CPU, and in a kernel elsewhere."""
    (valid,) = _kernel(_Rows.valid, rows, ((tuple(target.shape), target.dtype),), target.device)(target)
    if not target.is_cpu:
        aten_op("_assert_async.msg")(valid.all(), "A target of cross_entropy is out of bounds.")
    elif not valid.all():
        raise IndexError(f"Target {int(target[~valid][0])} is out of bounds.")


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, split: HeadSplit) -> Tensor:
    if split.dim == "features":
        logits = psum(torch.mm(x, weight.t(), out=out), split.axis)
        return logits if bias is None else logits.add_(bias)
    return torch.mm(x, weight.t(), out=out) if bias is None else torch.addmm(bias, x, weight.t(), out=out)


def _through_softmax(
    rows: _Rows, logits: Tensor, columns: Sequence[Tensor], split: HeadSplit
) -> tuple[Tensor, list[Tensor]]:
    """Returns the gradient of the logits (or with none to pass on, themselves), and the rows' statistics."""
    target, *grads = columns
    if grads and split.dim != "classes":
        grad, *statistics = rows.run(_Rows.both, logits, *columns)
        return grad, statistics
    statistics = rows.run(_Rows.statistics, logits, target)
    if split.dim == "classes":
        normalizers, *sums = all_gather(torch.stack(statistics), split.axis).unbind(1)
        statistics = [normalizers.logsumexp(0), *(x.sum(0) for x in sums)]
    if not grads:
        return logits, statistics
    return rows.run(_Rows.gradient, logits, target, statistics[0], *grads)[0], statistics


def _accumulated(total: Tensor | None, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `total + a @ b` in `dtype`, in place. cuBLAS can sum a half-precision product into float32."""
    if a.dtype == dtype:
        return a @ b if total is None else total.addmm_(a, b)
    if a.is_cuda and torch.cuda.get_device_capability(a.device) >= (8, 0):
        return torch.mm(a, b, dtype) if total is None else torch.addmm(total, a, b, dtype, out=total)
    return (a @ b).to(dtype) if total is None else total.add_(a @ b)


def _shapes(input: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    wide = torch.promote_types(input.dtype, torch.float32)
    results = [input.new_empty(input.shape[:1], dtype=wide) for _ in range(2)]
    results += map(input.new_empty, (input.shape, weight.shape, weight.shape[:1]))
    return tuple(x if wanted else None for x, wanted in zip(results, rest[-1], strict=True))


LINEAR_CROSS_ENTROPY = define_op(
    "linear_cross_entropy(Tensor input, Tensor weight, Tensor? bias, Tensor target, Tensor? picked_grad, "
    "Tensor? totals_grad, int ignore_index, float gain, float? cap, float slope, int chunk, "
    "bool[5] output_mask) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    linear_cross_entropy,
    _shapes,
)
"""With `z = gain * linear(input, weight, bias)`, or `cap * tanh` of that, and `p = log_softmax(z)`, it gives:

- for each row, `p` at the target (which means nothing for an ignored one), and the sum of `p`;
- from the gradients of those two, the gradients of `input`, `weight` and `bias`.

`output_mask` says which are wanted. `slope` is the product of the backward pass's factors, which is
`gain * cap` unless the step scales its gradient. No more than `chunk` rows of logits exist at once.
"""
