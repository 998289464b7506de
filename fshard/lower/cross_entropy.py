"""The backward pass of cross-entropy.

The gradient of the loss has one entry a row, so it needs no tensor the size of the logits.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fshard.lower.program import Builder, Call
from fshard.rules.library.losses import MEAN_REDUCTION

aten = torch.ops.aten


def fused_backward(call: Call, makers: Mapping[Any, Call]) -> list[Call] | None:
    """Calls in place of this one, if it is log-softmax's backward and the only reader of the loss's."""
    if call.fn is not aten._log_softmax_backward_data.default or not call.outs:
        return None
    first, out = makers.get(call.args[0]), call.outs[0]
    if first is None or out is None or first.fn is not aten.nll_loss_backward.default:
        return None
    grad, _, target, weight, reduction, ignored, total = first.args
    _, logp, dim, _ = call.args
    by_rows = len(out.shape) == 2 and dim % 2 == 1 and out.nbytes
    if not by_rows or weight is not None or logp.dtype != out.dtype or logp.dtype.itemsize < 4:
        return None
    code, rows = Builder(origin=call.origin, label=call.label), (out.shape[0], 1)
    scale = code.make(rows, out.dtype, _row_scales, grad, target, reduction, ignored, total)
    probabilities = code.make(out.shape, out.dtype, aten.exp.default, logp)
    scaled = code.make(out.shape, out.dtype, aten.mul.Tensor, probabilities, scale)
    out.bases = (scaled,)
    code.emit(_subtract_at_targets, (scaled, scale, target, ignored), (out,))
    code.calls[0].dense = code.calls[-1].dense = True
    return code.calls


def _row_scales(grad: Tensor, target: Tensor, reduction: int, ignored: int, total: Tensor) -> Tensor:
    scales = torch.where(target != ignored, grad / total if reduction == MEAN_REDUCTION else grad, 0)
    return scales.reshape(-1, 1).contiguous()


def _subtract_at_targets(x: Tensor, scale: Tensor, target: Tensor, ignored: int) -> Tensor:
    return x.scatter_add_(1, (target.long() * (target != ignored)).unsqueeze(1), -scale).contiguous()
