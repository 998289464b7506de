"""Explains well-known ways in which a step fails to trace.

What is particular to a third-party library lives elsewhere, and is handed in through `register_library`.
"""

import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import NamedTuple, TypeVar

from fshard.compat.fakes import FAKE_MODULE

T = TypeVar("T")
Frames = Sequence[FrameType]

READS_DATA = (
    "Branch with torch.where(condition, a, b), keep numbers as 0-d tensors, or return the tensor and read "
    "it outside the step. To look at a value, use fshard.debug.print or fshard.debug.callback."
)
PLAIN_OPS = "Use plain ops: torch.where to branch, a Python loop to repeat."
STATIC_SHAPES = (
    "Keep the full shape and mask instead, as in torch.where(mask, x, 0).sum() / mask.sum(), or use an op "
    "of fixed size such as topk or scatter_add."
)
_CHECKPOINTING = (
    "torch.func.grad can't differentiate through torch.utils.checkpoint. Turn it off, and have the policy "
    "return Wrap(remat=True) for the blocks to recompute."
)
_SCHEDULE = (
    "A learning-rate schedule receives the step count as a 0-d tensor, which has no data while the step is "
    "traced. Write it with torch.where, torch.clamp and torch.cos in place of if, min and math.cos, or "
    "build it from fshard.optim's schedules."
)
_OLD_FUNCTION = (
    "The step calls an autograd.Function that has no setup_context, which torch.func refuses. Give it one, "
    "or take the gradient with torch.autograd.grad or loss.backward(), which work inside a sharded step."
)
_RAW_MEMORY = (
    "The step reaches for a tensor's memory, through DLPack or compiled code, but tensors have no data while "
    "it is traced. Use torch ops, or wrap that code in a custom op with torch.library.custom_op."
)
_META = (
    "The step mixes in a tensor on the meta device, which has no data. Take the device from one of the "
    "step's arguments, not from a model that was built on the meta device."
)


class Library(NamedTuple):
    """What a third-party library adds to the tracer's messages. Each function may return None."""

    advice_for: Callable[[RuntimeError, Frames], str | None]  # given the frames of the error's traceback
    remedy_for_read: Callable[[Frames], str | None]  # given the running frames, innermost first
    omitted_message: Callable[[Frames], object]  # that it did not pass to the torch check that is running
    prepare: Callable[[], None] = lambda: None  # runs before each trace


_libraries: list[Library] = []


def register_library(library: Library) -> None:
    """Has the tracer ask `library` before it gives its own advice."""
    _libraries.append(library)


def prepare_libraries() -> None:
    """Lets each library get ready for a trace."""
    for library in _libraries:
        library.prepare()


def module_of(frame: FrameType) -> str:
    """Returns the name of the Python module whose code the frame runs."""
    return str(frame.f_globals.get("__name__", ""))


def is_refused_by_transform(error: RuntimeError) -> bool:
    """Returns whether torch.func has met an old-style autograd.Function, or a hook on saved tensors."""
    return "setup_context" in str(error) or "saved tensor hooks" in str(error)


def advice_for(error: RuntimeError) -> str | None:
    """Returns what to tell the user in place of an error of torch's, if it has a well-known cause."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if advice := _first(library.advice_for(error, frames) for library in _libraries):
        return advice
    modules, message = set(map(module_of, frames)), str(error)
    if is_refused_by_transform(error) and "torch.utils.checkpoint" in modules:
        return _CHECKPOINTING
    if "must override the setup_context" in message:
        return _OLD_FUNCTION
    if "Cannot access data pointer" in message or "its data is not allocated yet" in message:
        return _RAW_MEMORY
    if "device" in message and re.search(r"\bmeta\b", message) and FAKE_MODULE in modules:
        return _META
    return None


def remedy_for_read() -> str | None:
    """Returns what to do instead of reading a tensor's data, if the running code is of a well-known kind."""
    frames = _running_frames()
    if any(module_of(f).startswith("fshard.optim.") and f.f_code.co_name == "rate_at" for f in frames):
        return _SCHEDULE
    return _first(library.remedy_for_read(frames) for library in _libraries)


def omitted_message() -> object:
    """Returns the message that a library left out of the running check, or a function that makes it."""
    frames = _running_frames()
    return _first(library.omitted_message(frames) for library in _libraries)


def _running_frames() -> Frames:
    """Returns the step's own frames. Its caller may be a library too, as under `hf_generate`."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return list(itertools.takewhile(lambda frame: module_of(frame) != "fshard.capture.tracer", frames))


def _first(answers: Iterable[T | None]) -> T | None:
    return next((answer for answer in answers if answer is not None), None)
