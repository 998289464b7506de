"""The user's line behind each op and each refusal, and advice for constructs that can't be traced."""

import contextlib
import inspect
import linecache
import os
import re
import sys
import traceback
from bisect import bisect_right
from functools import cache
from types import FrameType

import optree
import torch

from fshard.compat.tensors import next_node_number
from fshard.compat.tracing import FAKE_MODULE, running_backward_pass, running_node_number
from fshard.errors import TraceError
from fshard.ir.graph import Origin, Phase

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(optree.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
)


@cache
def is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES)


def _user_line() -> tuple[str, int]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("<unknown>", 0)


def refuse(problem: str, remedy: str) -> TraceError:
    """An error that shows the user's running line."""
    filename, line = _user_line()
    code = linecache.getline(filename, line).strip()
    return TraceError(f"{problem}, at {filename}:{line}" + (f":\n    {code}\n" if code else ". ") + remedy)


class Origins:
    """Says where the running op comes from."""

    def __init__(self) -> None:
        self.module = ""
        self._passes: set[int] = set()
        self._node_numbers: list[int] = []  # the nodes below each number were made by the op at its index
        self._makers: list[Origin] = []

    def current(self) -> Origin:
        backward_pass = running_backward_pass()
        if backward_pass is None:
            filename, line = _user_line()
            origin = Origin(
                f"{os.path.basename(filename)}:{line}", self.module, Phase.FORWARD, len(self._passes)
            )
        else:
            self._passes.add(backward_pass)
            forward = self._forward()
            origin = Origin(forward.source, forward.module, Phase.INPUT_GRADIENT, len(self._passes) - 1)
        number = next_node_number()
        if not self._node_numbers or number > self._node_numbers[-1]:
            self._node_numbers.append(number)
            self._makers.append(origin)
        return origin

    def _forward(self) -> Origin:
        node = running_node_number()
        index = len(self._makers) if node is None else bisect_right(self._node_numbers, node)
        if index < len(self._makers):
            return self._makers[index]
        filename, line = _user_line()
        return Origin(f"{os.path.basename(filename)}:{line}", self.module)


_CHECKPOINTING = (
    "torch.func.grad can't differentiate through torch.utils.checkpoint, which Hugging Face's gradient "
    "checkpointing uses too. Turn it off (model.gradient_checkpointing_disable() and "
    "model.disable_input_require_grads()), and have the policy return Wrap(remat=True) for the blocks "
    "to recompute."
)
_INPUT_HOOK = (
    "The model has a hook that makes its embeddings require a gradient, which torch.func.grad refuses. "
    "Remove it with model.disable_input_require_grads(). Turning gradient checkpointing on installs the "
    "hook, and turning it off may leave it. If that is still on, call model.gradient_checkpointing_disable() "
    "too, and have the policy return Wrap(remat=True) for the blocks to recompute."
)
_GENERATE = (
    "generate() decides from the data when to stop, so it can't be traced. Call it outside the step, "
    "after model.load_state_dict(fshard.gather(params))."
)
_SCHEDULE = (
    "A learning-rate schedule receives the step count as a 0-d tensor, which has no data while the step is "
    "traced. Write it with torch.where, torch.clamp and torch.cos in place of if, min and math.cos, or "
    "build it from fshard.optim's schedules."
)
_EXPERTS = (
    "This implementation of a mixture of experts doesn't work under torch.func. "
    'Load the model with experts_implementation="batched_mm".'
)
_OLD_FUNCTION = (
    "The step calls an autograd.Function that has no setup_context, which torch.func refuses. Give it one, "
    "or take the gradient with torch.autograd.grad or loss.backward(), which work inside a sharded step."
)
_META = (
    "The step mixes in a tensor on the meta device, which has no data. Take the device from one of the "
    "step's arguments, not from a model that was built on the meta device."
)


def advice_for(error: RuntimeError) -> str | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = {frame.f_globals.get("__name__") for frame in frames}
    functions = {frame.f_code.co_name for frame in frames}
    refused_by_transform = "setup_context" in str(error) or "saved tensor hooks" in str(error)
    if "requires_grad_()" in str(error) and any(
        name.startswith("make_inputs_require_grad") for name in functions
    ):
        return _INPUT_HOOK
    if refused_by_transform and "torch.utils.checkpoint" in modules:
        return _CHECKPOINTING
    if refused_by_transform and "transformers.integrations.moe" in modules:
        return _EXPERTS
    if "must override the setup_context" in str(error):
        return _OLD_FUNCTION
    if "device" in str(error) and re.search(r"\bmeta\b", str(error)) and FAKE_MODULE in modules:
        return _META
    return None


def remedy_for_read() -> str | None:
    """What to do instead of reading a tensor's data, if the running code is of a well-known kind."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if module.startswith("transformers.") and code.co_name == "generate":
            return _GENERATE
        if module.startswith("fshard.optim.") and code.co_name == "_rate_at":
            return _SCHEDULE
    return None


def needs_math_attention(error: RuntimeError) -> bool:
    """Whether the step wants a derivative that fused attention lacks."""
    message = str(error)
    return "_scaled_dot_product" in message and ("derivative" in message or "forward AD" in message)
