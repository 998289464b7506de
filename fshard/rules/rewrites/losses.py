"""Mean losses as sums, divided by the global count."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fshard.graph import Target, map_arguments
from fshard.rules.build import table
from fshard.rules.call import amend, by_name
from fshard.rules.library.losses import (
    ELEMENTWISE,
    ELEMENTWISE_BACKWARD,
    MEAN_REDUCTION,
    NO_REDUCTION,
    SUM_REDUCTION,
)
from fshard.rules.precision import widened


def _elementwise(op: Target, *args: Any, **kwargs: Any) -> Any:
    if by_name(op, args, kwargs)["reduction"] != MEAN_REDUCTION:
        return NotImplemented
    _, args, kwargs = amend(op, args, kwargs, reduction=NO_REDUCTION)
    losses = op(*args, **kwargs)
    return (widened(losses).sum() / losses.numel()).to(losses.dtype)


def _elementwise_backward(op: Target, *args: Any, **kwargs: Any) -> Any:
    given = by_name(op, args, kwargs)
    if given["reduction"] != MEAN_REDUCTION:
        return NotImplemented
    grad = widened(given["grad_output"]) / given["self"].numel()
    wide = map_arguments(args, Tensor, widened)
    _, args, kwargs = amend(op, wide, kwargs, grad_output=grad, reduction=SUM_REDUCTION)
    return op(*args, **kwargs).to(given["self"].dtype)


def _nll(op: Target, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    """The count is of the targets that aren't ignored, each with its class's weight."""
    if reduction != MEAN_REDUCTION or x.ndim < 2:
        return NotImplemented
    if x.dtype in (torch.float32, torch.float64):
        loss, total = op(x, target, weight, SUM_REDUCTION, ignored)
        return loss / total, total
    loss = op(x, target, weight, NO_REDUCTION, ignored)[0].sum(dtype=torch.float32)
    counted = target.long() != ignored
    total = (counted if weight is None else widened(weight)[target.long() * counted] * counted).sum()
    return (loss / total).to(x.dtype), total.to(x.dtype)


_BY_OP: dict[Target, Target] = table(
    {
        ELEMENTWISE: _elementwise,
        ELEMENTWISE_BACKWARD: _elementwise_backward,
        "nll_loss_forward nll_loss2d_forward": _nll,
    }
)

REWRITES: dict[Target, Target] = {op: partial(rewrite, op) for op, rewrite in _BY_OP.items()}
