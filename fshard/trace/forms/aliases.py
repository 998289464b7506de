"""Copies that stand for what eager torch makes as an alias. `Memory` refuses where the two would differ."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fshard.compat.functorch import innermost, untransformed
from fshard.graph import Target

if TYPE_CHECKING:
    from fshard.trace.recorder import Recorder

torch.library.define("fshard::tie", "(Tensor copy, Tensor source, str maker) -> ()")
torch.library.impl("fshard::tie", "default", lambda copy, source, maker: None)

TIE = torch.ops.fshard.tie.default


def tie(copy: Tensor, source: Tensor, maker: str) -> None:
    """Notes that, outside a step, `maker` would have given `copy` the memory of `source`."""
    with untransformed(), torch.no_grad():
        TIE(innermost(copy), innermost(source), maker)


def record(recorder: "Recorder", op: Target, named: dict[str, Any]) -> None:
    recorder.memory.tie(
        named["copy"], named["source"], f"{named['maker']} at {recorder.builder.origin.source}"
    )
