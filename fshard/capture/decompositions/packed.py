"""Packed sequences, whose kernels read the lengths from memory.

They are recorded as selections from the padded form, so a trace depends only on the longest length and on
the sum of the lengths. A recurrent layer runs on the padded form, where the batch can be split, and a row
keeps its state past its end.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fshard.capture.advice import STATIC_SHAPES
from fshard.capture.reads import Why
from fshard.capture.recorder import Recorder
from fshard.compat.ops import PACK_PADDED
from fshard.compat.tensors import innermost


def pack(recorder: Recorder, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Returns the data and the batch sizes of `pack_padded_sequence`, for sorted lengths."""
    padded = input.transpose(0, 1) if batch_first else input
    why = Why("The shape of a packed sequence depends on data", STATIC_SHAPES)
    operands = innermost(lengths), padded.shape[0], padded.shape[1]
    batch_sizes = recorder.evaluate(_batch_sizes, operands, why, torch.device("cpu"))
    return padded[_positions(_running(batch_sizes, padded.shape[1], input.device))], batch_sizes


def _batch_sizes(lengths: Tensor, steps: int, rows: int) -> Tensor:
    """Returns how many rows run at each step. torch's own kernel checks the lengths."""
    sizes: Tensor = PACK_PADDED(torch.empty(steps, rows, device="cpu"), lengths, False)[1]
    if sizes.shape[0] > steps:
        raise RuntimeError(f"A sequence has the length {sizes.shape[0]}, but the input has {steps} steps.")
    return sizes


def pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    """Returns the padded tensor and the lengths of `pad_packed_sequence`, in sorted order."""
    rows, steps = int(batch_sizes[0]), total_length if total_length > 0 else batch_sizes.shape[0]
    padded = data.new_full((steps, rows, *data.shape[1:]), padding_value)
    padded = padded.index_put(_positions(_running(batch_sizes, rows, data.device)), data)
    lengths = _running(batch_sizes, rows, batch_sizes.device).sum(0)
    return padded.transpose(0, 1) if batch_first else padded, lengths


def is_packed(args: Sequence[Any]) -> bool:
    """Returns whether these arguments of `torch.lstm` or its like have batch sizes in place of a state."""
    return len(args) > 3 and isinstance(args[3], (list, tuple))


def recur(
    func: Callable[..., Any],
    data: Tensor,
    batch_sizes: Tensor,
    hx: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Returns what `func` does for a packed sequence: the output, then each part of the last state."""
    first = [hx] if isinstance(hx, Tensor) else list(hx)
    running = _running(batch_sizes, first[0].shape[1], data.device)
    positions, directions = _positions(running), 1 + bidirectional
    x = data.new_zeros((*running.shape, data.shape[1])).index_put(positions, data)
    masks, count, last = running[:, None, :, None].unbind(0), len(weights) // (layers * directions), []
    for layer in range(layers):
        steps, halves = list(zip(x.split(1), masks, strict=True)), []
        for cell in range(layer * directions, (layer + 1) * directions):
            order = -1 if cell % directions else 1
            state, own = [part[cell : cell + 1] for part in first], weights[cell * count : (cell + 1) * count]
            outputs = []
            for step, mask in steps[::order]:
                given = state[0] if isinstance(hx, Tensor) else state
                output, *new = func(step, given, own, has_biases, 1, 0.0, train, False, False)
                state = [torch.where(mask, a, b) for a, b in zip(new, state, strict=True)]
                outputs.append(output)
            halves.append(torch.cat(outputs[::order]))
            last.append(state)
        x = torch.cat(halves, -1)
        if dropout and train and layer + 1 < layers:
            x = F.dropout(x, dropout)
    return x[positions], *(torch.cat(parts) for parts in zip(*last, strict=True))


def _running(batch_sizes: Tensor, rows: int, device: torch.device) -> Tensor:
    """Returns, for each step and row, whether the row has not ended."""
    return torch.arange(rows, device=device) < batch_sizes.to(device)[:, None]


def _positions(mask: Tensor) -> tuple[Tensor, ...]:
    return mask.nonzero().unbind(1)
