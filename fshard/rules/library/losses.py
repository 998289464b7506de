"""Rules for losses. A mean over a split dimension has no strategy: it is decomposed into a sum."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Shard

from fshard.capture.decompositions.layers import CTC_LOSS, CTC_LOSS_BACKWARD
from fshard.kernels.cross_entropy import LINEAR_CROSS_ENTROPY, HeadSplit, linear_cross_entropy
from fshard.rules.base import OpInfo, Strategy, named, named_local, run_changed
from fshard.rules.build import (
    REPLICATED,
    SUM,
    Family,
    Strategies,
    aligned,
    broadcast,
    strategy,
    unstrided,
    widened,
)
from fshard.rules.library.indexing import positions
from fshard.rules.library.pointwise import pointwise

NO_REDUCTION, MEAN_REDUCTION, SUM_REDUCTION = range(3)

ELEMENTWISE = (
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits"
)
ELEMENTWISE_BACKWARD = (
    "mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward "
    "binary_cross_entropy_backward"
)


def _elementwise(info: OpInfo) -> Strategies:
    reduction = named(info)["reduction"]
    if reduction == NO_REDUCTION:
        yield from pointwise(info)
    elif reduction == SUM_REDUCTION:
        shape = broadcast(spec.shape for spec in info.inputs)
        for dim in range(len(shape)):
            yield Strategy(tuple(aligned(spec, shape, dim) for spec in info.inputs), (SUM,))


def _elementwise_backward(info: OpInfo) -> Strategies:
    if named(info)["reduction"] != MEAN_REDUCTION:
        yield from pointwise(info)


def _samples(info: OpInfo) -> list[tuple[Shard, Shard]]:
    """Returns each dimension of the scores but the classes, with the same dimension of the targets."""
    args = named(info)
    return [(Shard(dim + (dim > 0)), Shard(dim)) for dim in range(args["self"].ndim - 1)]


def _nll(info: OpInfo) -> Strategies:
    reduction = named(info)["reduction"]
    if reduction != MEAN_REDUCTION:
        for scores, target in _samples(info):
            loss = target if reduction == NO_REDUCTION else SUM
            yield strategy(info, (loss, SUM), self=scores, target=target)
    if _samples(info):
        yield strategy(info, (SUM, REPLICATED), _nll_of_own_classes, self=Shard(1))


def _nll_backward(info: OpInfo) -> Strategies:
    """Splits samples or classes. A mean is divided by the given `total_weight`, which is already global."""
    for scores, target in _samples(info):
        grad = target if named(info)["reduction"] == NO_REDUCTION else REPLICATED
        yield strategy(info, scores, grad_output=grad, self=scores, target=target)
    if _samples(info):
        yield strategy(info, Shard(1), _nll_backward_of_own_classes, self=Shard(1))


def _own_classes(info: OpInfo) -> dict[str, Any]:
    """Returns the arguments under which the op ignores the targets that other ranks hold."""
    args, scores = named_local(info), named(info)["self"]
    start, held = scores.offset(1), scores.local_shape[1]
    ignored = args["target"].long() == args["ignore_index"]
    target = positions(args["target"].long().masked_fill(ignored, 0), scores, 1).masked_fill(ignored, held)
    weight = None if args["weight"] is None else args["weight"][start : start + held]
    return {"target": target, "weight": weight, "ignore_index": held}


def _nll_of_own_classes(info: OpInfo, axis: str) -> tuple[Tensor, Tensor]:
    args, own = named_local(info), _own_classes(info)
    scores, target = args["self"], args["target"].long()
    if scores.numel():
        losses = run_changed(info, **own, reduction=NO_REDUCTION)[0]
    else:
        losses = scores.new_zeros(target.shape)
    if args["reduction"] == NO_REDUCTION:
        return losses, scores.new_zeros(())
    counted = target != args["ignore_index"]
    weights = counted if args["weight"] is None else widened(args["weight"])[target * counted] * counted
    loss, total = widened(losses).sum(), weights.sum()
    return (loss / total if args["reduction"] == MEAN_REDUCTION else loss).to(scores.dtype), total.to(scores)


def _nll_backward_of_own_classes(info: OpInfo, axis: str) -> Tensor:
    scores, own = named_local(info)["self"].contiguous(), _own_classes(info)
    return run_changed(info, self=scores, **own) if scores.numel() else torch.zeros_like(scores)


def _ctc(info: OpInfo) -> Strategies:
    """Splits the batch: dimension 1 of the scores and of their gradient, and dimension 0 of all else."""
    entries = dict.fromkeys(named(info), Shard(0)) | {"log_probs": Shard(1)}
    yield strategy(info, Shard(0 if info.op is CTC_LOSS else 1), **entries)


def _linear_cross_entropy(info: OpInfo) -> Strategies:
    """Splits rows, classes or features. It returns two numbers a row, then the three gradients."""
    rows, columns = Shard(0), Shard(1)
    by_row = dict.fromkeys(("input", "target", "picked_grad", "totals_grad"), rows)
    yield strategy(info, (rows, rows, rows, SUM, SUM), **by_row)
    yield strategy(info, (REPLICATED, REPLICATED, SUM, rows, rows), _of_own_classes, weight=rows, bias=rows)
    outputs = (REPLICATED, REPLICATED, columns, columns, REPLICATED)
    yield strategy(info, outputs, _of_own_features, input=columns, weight=columns)


def _of_own_classes(info: OpInfo, axis: str) -> tuple[Tensor | None, ...]:
    weight = named(info)["weight"]
    return linear_cross_entropy(
        **named_local(info), split=HeadSplit(axis, "classes", weight.offset(0), weight.shape[0])
    )


def _of_own_features(info: OpInfo, axis: str) -> tuple[Tensor | None, ...]:
    return linear_cross_entropy(**named_local(info), split=HeadSplit(axis, "features"))


LOSSES = Family(
    rules={
        ELEMENTWISE: _elementwise,
        ELEMENTWISE_BACKWARD: _elementwise_backward,
        "nll_loss_forward nll_loss2d_forward": _nll,
        "nll_loss_backward nll_loss2d_backward": _nll_backward,
        CTC_LOSS: _ctc,
        CTC_LOSS_BACKWARD: _ctc,
        LINEAR_CROSS_ENTROPY: _linear_cross_entropy,
    },
    lowerings={"nll_loss2d_backward": unstrided},
)
