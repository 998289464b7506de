"""Where torch and transformers assert something of a tensor's data, and what they would say."""

import contextlib
import sys
from collections.abc import Callable
from types import FrameType

import torch
from torch import Tensor

ASSERT: Callable[[object, object], None] = torch._assert
# Their result decides whether to raise only where `complaint` says so.
VERDICTS = frozenset({torch._is_all_true, Tensor._is_all_true, Tensor.__bool__})

_VALIDATORS = ("Geometric.__init__", "ContinuousBernoulli.__init__")
_SYMMETRY = ("_PositiveDefinite.check", "_PositiveSemidefinite.check")


def complaint(is_relay: Callable[[FrameType], bool]) -> str | None:
    """What the caller of one of the `VERDICTS` raises if that is false. None if it may do anything else.

    `is_relay` tells the frames that lie between that caller and here.
    """
    frame = sys._getframe(1)
    while frame.f_back is not None and is_relay(frame):
        frame = frame.f_back
    module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
    if (module, name) == ("torch", "_assert"):
        return str(frame.f_locals["message"])
    if (module, name) == ("torch", "_check_tensor_all_with"):
        return _message(frame)
    return _invalid(frame) if module.startswith("torch.distributions.") else None


def _message(frame: FrameType) -> str:
    """transformers leaves its message out while tracing, so that is taken from its own frame."""
    message, outer = frame.f_locals["message"], frame.f_back and frame.f_back.f_back
    if message is None and outer and outer.f_code.co_name == "torch_compilable_check":
        message = outer.f_locals.get("msg")
    if message is not None:
        with contextlib.suppress(Exception):  # it is written for a failure, and may read the data
            return str(message() if callable(message) else message)
    return "Expected cond to be True, but got False"


def _invalid(frame: FrameType) -> str | None:
    name, local = frame.f_code.co_qualname, frame.f_locals
    kind = type(local.get("self")).__name__
    if name == "Distribution.__init__":
        return f"Expected parameter {local['param']} of {kind} to satisfy {local['constraint']}"
    if name == "Distribution._validate_sample":
        return f"Expected the value to be within the support of {kind}, {local['support']}"
    if name in _VALIDATORS:
        return f"The parameter probs of {kind} has invalid values"
    return _invalid(frame.f_back) if name in _SYMMETRY and frame.f_back else None
