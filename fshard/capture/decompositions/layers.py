"""Batch norm, the CTC loss and attention, with no hidden writes, shapes that depend on data, or squares."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fshard.capture.reads import Why
from fshard.capture.recorder import Recorder
from fshard.compat.ops import Target, aten_op, schema_of
from fshard.ir.sizes import hint

_LARGE_SQUARE = 512 * 512  # scores of one head

BATCH_NORM_FORWARD = frozenset(
    {
        "native_batch_norm",
        "_native_batch_norm_legit",
        "_native_batch_norm_legit_no_training",
        "_batch_norm_with_update",
        "_batch_norm_no_update",
        "cudnn_batch_norm",
        "miopen_batch_norm",
    }
)
BATCH_NORM_BACKWARD = frozenset(
    {"cudnn_batch_norm_backward", "miopen_batch_norm_backward", "batch_norm_backward"}
)


def batch_norm_forward(recorder: object, op: Target, named: dict[str, Any]) -> tuple[Tensor, ...]:
    schema = schema_of(op)
    x, running_mean, running_var = named["input"], named.get("running_mean"), named.get("running_var")
    training = named.get("training", schema.name == "_batch_norm_with_update")
    momentum: Any = named.get("momentum", named.get("exponential_average_factor"))
    eps = named.get("eps", named.get("epsilon"))
    dims = [0, *range(2, x.ndim)]
    channels = [-1, *[1] * (x.ndim - 2)]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))

    if training:
        mean = wide.mean(dims)
        centered = wide - mean.view(channels)
        var = (centered * centered).mean(dims)
        count = math.prod(x.shape[dim] for dim in dims)
        if running_mean is not None:
            running_mean.copy_(torch.lerp(running_mean.to(mean.dtype), mean, momentum))
        if running_var is not None:
            unbiased = var * (count / (count - 1) if count > 1 else math.nan)
            running_var.copy_(torch.lerp(running_var.to(var.dtype), unbiased, momentum))
    else:
        mean, var = named["running_mean"].to(wide.dtype, copy=True), named["running_var"].to(wide.dtype)
        centered = wide - mean.view(channels)

    invstd = torch.rsqrt(var + eps)
    weight, bias = named["weight"], named["bias"]
    out = centered * (invstd if weight is None else invstd * weight).view(channels)
    if bias is not None:
        out = out + bias.view(channels)
    if x.device.type == "cpu":  # this kernel saves statistics in its parameters' dtype, and only in training
        dtype = next(t for t in (weight, running_mean, x) if t is not None).dtype
        mean, invstd = (t.to(dtype) if training else t.new_zeros(0, dtype=dtype) for t in (mean, invstd))
    reserve = x.new_zeros(0, dtype=torch.uint8)
    return (out.to(x.dtype), mean, invstd, reserve)[: len(schema.returned)]


def batch_norm_backward(recorder: object, op: Target, named: dict[str, Any]) -> Any:
    return torch.ops.aten.native_batch_norm_backward.default(
        named.get("grad_output", named.get("grad_out")),
        *(
            named[name]
            for name in ("input", "weight", "running_mean", "running_var", "save_mean", "save_var")
        ),
        named.get("update", True),
        named.get("eps", named.get("epsilon")),
        named.get("output_mask", [True] * 3),
    )


_OPERANDS = ("log_probs", "targets", "input_lengths", "target_lengths")
_SCHEMA = ", ".join(f"Tensor {name}" for name in _OPERANDS)

torch.library.define("fshard::ctc_loss", f"({_SCHEMA}, int blank, bool zero_infinity) -> (Tensor, Tensor)")
torch.library.define(
    "fshard::ctc_loss_backward",
    f"(Tensor grad, {_SCHEMA}, Tensor losses, Tensor log_alpha, int blank, bool zero_infinity) -> Tensor",
)


def _loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    """Runs the kernel, and fills out `log_alpha`, which it sizes by the data and leaves partly unwritten."""
    lengths = input_lengths.tolist(), target_lengths.tolist()
    losses, log_alpha = aten_op("_ctc_loss")(log_probs, targets, *lengths, *options)
    log_alpha = F.pad(log_alpha, (0, 2 * targets.shape[1] + 1 - log_alpha.shape[2]))
    _, steps, states = (torch.arange(size, device=log_alpha.device) for size in log_alpha.shape)
    late = steps[:, None] >= input_lengths.to(steps.device)[:, None, None]
    beyond = states > 2 * target_lengths.to(steps.device)[:, None, None]
    return losses, log_alpha.masked_fill_(late | beyond, -torch.inf)


def _loss_backward(grad: Tensor, log_probs: Tensor, targets: Tensor, *rest: Any) -> Tensor:
    input_lengths, target_lengths, losses, log_alpha, *options = rest
    lengths = input_lengths.tolist(), target_lengths.tolist()
    log_alpha = log_alpha[..., : 2 * max(lengths[1]) + 1].contiguous()
    operands = grad.contiguous(), log_probs, targets, *lengths, losses.contiguous(), log_alpha
    result: Tensor = aten_op("_ctc_loss_backward")(*operands, *options)
    return result.contiguous()


def _fake_loss(log_probs: Tensor, targets: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    steps, batch = log_probs.shape[:2]
    return log_probs.new_empty(batch), log_probs.new_empty(batch, steps, 2 * targets.shape[1] + 1)


torch.library.impl("fshard::ctc_loss", "default", _loss)
torch.library.impl("fshard::ctc_loss_backward", "default", _loss_backward)
torch.library.register_fake("fshard::ctc_loss", _fake_loss)
torch.library.register_fake("fshard::ctc_loss_backward", lambda grad, x, *_: x.new_empty(x.shape))

CTC_LOSS = torch.ops.fshard.ctc_loss.default
CTC_LOSS_BACKWARD = torch.ops.fshard.ctc_loss_backward.default


def with_tensor_lengths(args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Returns the arguments of `ctc_loss`. Lengths in a list could not be split with the batch."""
    named = dict(zip(_OPERANDS, args, strict=False)) | kwargs
    log_probs, targets, *lengths = (named.pop(name) for name in _OPERANDS)
    return [log_probs, targets, *map(torch.as_tensor, lengths), *args[len(_OPERANDS) :]], named


def ctc_forward(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    return CTC_LOSS(*_operands(recorder, named), named["blank"], named["zero_infinity"])


def ctc_backward(recorder: Recorder, op: Target, named: dict[str, Any]) -> Any:
    rest = (named[name] for name in ("neg_log_likelihood", "log_alpha", "blank", "zero_infinity"))
    return CTC_LOSS_BACKWARD(named["grad"], *_operands(recorder, named), *rest)


def _operands(recorder: Recorder, named: dict[str, Any]) -> tuple[Tensor, ...]:
    log_probs, targets = named["log_probs"], named["targets"]
    lengths = [torch.as_tensor(named[name]).reshape(-1) for name in _OPERANDS[2:]]
    if log_probs.ndim != 3 or targets.ndim not in (1, 2):
        raise RuntimeError("ctc_loss takes log_probs of shape [T, B, C], and targets of shape [B, S].")
    if targets.ndim == 1:
        targets = targets[None] if len(lengths[1]) == 1 else _padded(recorder, targets, lengths[1])
    if any(x.shape[0] != log_probs.shape[1] for x in (targets, *lengths)):
        raise RuntimeError("ctc_loss's targets, input_lengths and target_lengths must be of size batch_size.")
    if named["targets"].ndim == 1 and targets.shape[0] == 1:
        recorder.checks.require(
            lengths[1] == targets.shape[1], "ctc_loss's target is not of its given length"
        )
    return log_probs, targets, *lengths


def _padded(recorder: Recorder, targets: Tensor, lengths: Tensor) -> Tensor:
    """Returns concatenated targets, one to a row. Past its length, a row has any of them."""
    remedy = "Pad the targets to the shape [batch, length]."
    why = Why("The shape of ctc_loss's workspace depends on data", remedy)
    longest = recorder.evaluate(Tensor.item, (lengths.max(),), why)
    if not recorder.evaluate(Tensor.__bool__, (lengths.sum() == targets.shape[0],), why):
        raise RuntimeError("ctc_loss's concatenated targets must have as many elements as their lengths say.")
    lengths = lengths.to(targets.device)
    positions = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(longest, device=targets.device)
    return targets[positions.clamp(max=targets.shape[0] - 1)]


def fit_for_fusion(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Calls attention on a long sequence in a form that a fused kernel takes, so that it holds no square.

    Those kernels need a dimension of heads, and a mask of two or four.
    The CPU's also needs values as wide as the keys.
    """
    if not query.ndim == key.ndim == value.ndim > 2 or hint(query.shape[-2] * key.shape[-2]) <= _LARGE_SQUARE:
        return attend(query, key, value, *args, **kwargs)
    named = dict(zip(("attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
    if query.ndim == 3 and not named.get("enable_gqa"):
        if (mask := named.get("attn_mask")) is not None and mask.ndim == 3:
            named["attn_mask"] = mask.unsqueeze(1)
        return fit_for_fusion(attend, *(x.unsqueeze(1) for x in (query, key, value)), **named).squeeze(1)
    if query.ndim == 4 and (mask := named.get("attn_mask")) is not None and mask.ndim == 3:
        named["attn_mask"] = mask.unsqueeze(0)
    depth, width = query.shape[-1], value.shape[-1]
    if depth == width or depth != key.shape[-1] or not (depth and query.is_cpu):
        return attend(query, key, value, **named)
    if named.get("scale") is None:
        named["scale"] = depth**-0.5
    widest = max(depth, width)
    padded = (
        x if x.shape[-1] == widest else F.pad(x, (0, widest - x.shape[-1])) for x in (query, key, value)
    )
    return attend(*padded, **named)[..., :width].contiguous()
