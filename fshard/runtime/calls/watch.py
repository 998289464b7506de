"""Sums up the small plain tensors of each call, which must stay equal on all ranks after the first one."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.passes.pipeline import Scheduled
from fshard.runtime.tensors.checksums import checksum, memory_of
from fshard.runtime.tensors.values import spec_held

_LARGEST_BATCH = 1 << 18  # bytes
_LARGEST_SETTING = 64  # elements of a tensor that is not split, such as a learning rate or a loss's weights


class Watched:
    """The inputs of an entry whose values the ranks compare on every call."""

    def __init__(self, scheduled: Scheduled, arguments: Sequence[Tensor]) -> None:
        trace, layouts = scheduled.traced.trace, scheduled.assignment.inputs
        plain = [(i, x, layouts[i]) for i, x in enumerate(arguments) if spec_held(x) is None]
        settings = [
            i for i, x, layout in plain if x.numel() <= (_LARGEST_SETTING if layout.slot is None else 1)
        ]
        batch = [i for i, x, it in plain if it.split_axes and not it.slot and x.nbytes <= _LARGEST_BATCH]
        self._arguments = sorted({*settings, *batch})
        # One that the step writes to may be a running total, which only the rank that logs it resets.
        written, closed_over = set(trace.written), enumerate(trace.captured, len(arguments))
        self._closed_over = [
            x for i, x in closed_over if trace.graph.inputs[i].numel <= _LARGEST_SETTING and i not in written
        ]
        # What the step itself advances on a GPU may differ in its last bits, as atomic sums do.
        advanced = {*written, *scheduled.assignment.successors}
        self._scalars = [i for i in settings if arguments[i].ndim == 0 and i not in advanced]

    def code(self, arguments: Sequence[Tensor]) -> int:
        """Returns a checksum of those that are on the CPU."""
        closed_over: list[Any] = [captured.read() for captured in self._closed_over]
        return code_on_cpu([*[arguments[i] for i in self._arguments], *closed_over])

    def on_gpu(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        return [arguments[i] for i in self._scalars if arguments[i].is_cuda]


class LateScalars:
    """Brings 0-d GPU tensors to the host for the next call to compare, so that this one needn't wait."""

    NAME = "A 0-d GPU tensor among the arguments of the call before this one"

    def __init__(self) -> None:
        self._copies: list[Tensor] = []
        self._copied: torch.cuda.Event | None = None

    def start(self, scalars: Sequence[Tensor]) -> None:
        self._copies = [x.detach().to("cpu", non_blocking=True) for x in scalars]
        self._copied = torch.cuda.current_stream(scalars[0].device).record_event() if scalars else None

    def code(self) -> int:
        """Returns the checksum of the last call's, which were copied before any of its kernels ran."""
        if self._copied is None:
            return 0
        self._copied.synchronize()
        return code_on_cpu(self._copies)

    def take(self) -> int:
        """Returns `code` for the last time, so that a difference is reported once."""
        code = self.code()
        self.start(())
        return code


def code_on_cpu(tensors: Sequence[Tensor]) -> int:
    """Returns one checksum of those that are on the CPU."""
    crc = 0
    for x in tensors:
        if x.is_cpu and x.numel():
            as_stored = x.is_contiguous() and not (x.is_conj() or x.is_neg())
            crc = zlib.crc32(memory_of(x) if as_stored else checksum(x).to_bytes(4), crc)
    return crc
