"""The CTC loss, as ops whose shapes don't depend on the lengths of the targets."""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fshard.compat.ops import aten_op
from fshard.compat.tracing import plain_dispatch
from fshard.graph import Target

if TYPE_CHECKING:
    from fshard.trace.recorder import Recorder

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
    """The kernel sizes `log_alpha` by the longest target, and leaves parts of it unwritten."""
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
    """The arguments of `ctc_loss`. Lengths in a list could not be split with the batch."""
    named = dict(zip(_OPERANDS, args, strict=False)) | kwargs
    log_probs, targets, *lengths = (named.pop(name) for name in _OPERANDS)
    return [log_probs, targets, *map(torch.as_tensor, lengths), *args[len(_OPERANDS) :]], named


def forward(recorder: "Recorder", op: Target, named: dict[str, Any]) -> Any:
    return CTC_LOSS(*_operands(recorder, named), named["blank"], named["zero_infinity"])


def backward(recorder: "Recorder", op: Target, named: dict[str, Any]) -> Any:
    rest = (named[name] for name in ("neg_log_likelihood", "log_alpha", "blank", "zero_infinity"))
    return CTC_LOSS_BACKWARD(named["grad"], *_operands(recorder, named), *rest)


def _operands(recorder: "Recorder", named: dict[str, Any]) -> tuple[Tensor, ...]:
    log_probs, targets = named["log_probs"], named["targets"]
    lengths = [torch.as_tensor(named[name]).reshape(-1) for name in _OPERANDS[2:]]
    if log_probs.ndim != 3 or targets.ndim not in (1, 2):
        raise RuntimeError("ctc_loss takes log_probs of shape [T, B, C], and targets of shape [B, S].")
    if targets.ndim == 1:
        targets = targets[None] if len(lengths[1]) == 1 else _padded(recorder, targets, lengths[1])
    if any(len(x) != log_probs.shape[1] for x in (targets, *lengths)):
        raise RuntimeError("ctc_loss's targets, input_lengths and target_lengths must be of size batch_size.")
    if named["targets"].ndim == 1 and len(targets) == 1:
        recorder.checks.require(
            lengths[1] == targets.shape[1], "ctc_loss's target is not of its given length"
        )
    return log_probs, targets, *lengths


def _padded(recorder: "Recorder", targets: Tensor, lengths: Tensor) -> Tensor:
    """Concatenated targets, one to a row."""
    why = "The shape of ctc_loss's workspace depends on data", "Pad the targets to the shape [batch, length]."
    real = recorder.contents(lengths, *why)
    with plain_dispatch():
        sizes = real.tolist()
    return torch.stack([F.pad(row, (0, max(sizes) - len(row))) for row in targets.split(sizes)])
