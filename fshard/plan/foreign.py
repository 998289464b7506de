"""Tracing for a GPU on a machine that has none."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

_DROPOUT_POSITIONS: Mapping[object, int] = {
    F.scaled_dot_product_attention: 4,
    F.multi_head_attention_forward: 10,
}


def as_on(device: torch.device) -> AbstractContextManager[object]:
    """Makes the trace, which is the CPU's if `device` is absent, cost what the device's would."""
    return _FusedAttention() if device.type == "cuda" and not torch.cuda.is_available() else nullcontext()


class _FusedAttention(TorchFunctionMode):
    """The CPU's fused kernel has no dropout, which costs a GPU's no memory and little time."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _DROPOUT_POSITIONS and not kwargs.get("need_weights"):
            kwargs.pop("dropout_p", None)
            args = [0.0 if position == _DROPOUT_POSITIONS[func] else arg for position, arg in enumerate(args)]
        return func(*args, **kwargs)
