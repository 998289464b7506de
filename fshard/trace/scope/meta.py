"""Closed-over tensors on the meta device, which a plan may use, though a real call can't.

A model that was built there has such buffers until `distribute` fills them in, on the mesh's device.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fshard.compat.tracing import is_fake, no_function_modes
from fshard.trace.inputs import Inputs


@dataclass
class Allowance:
    granted: bool
    used: bool = False  # so the trace is not one that a real call would have made


_allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


@contextmanager
def allowing_meta(granted: bool) -> Iterator[Allowance]:
    """Says whether the traces made inside may close over meta tensors."""
    token = _allowance.set(allowance := Allowance(granted))
    try:
        yield allowance
    finally:
        _allowance.reset(token)


def excuse() -> bool:
    """Whether the step may use a meta tensor. If so, notes that it did."""
    if (allowance := _allowance.get()) is None:
        return False
    allowance.used = allowance.granted
    return allowance.granted


def on_device(inputs: Inputs) -> AbstractContextManager[object]:
    """Where meta tensors are allowed, a step that takes a device from one gets the mesh's."""
    allowance = _allowance.get()
    return _OnDevice(inputs) if allowance and allowance.granted else nullcontext()


class _OnDevice(TorchFunctionMode):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self._inputs = inputs

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        position = _template(func)
        if position is not None and position < len(args) and isinstance(x := args[position], Tensor):
            with no_function_modes():
                if not is_fake(x) and x.is_meta and excuse():
                    args = (*args[:position], self._inputs.adopt(x), *args[position + 1 :])
        return func(*args, **(kwargs or {}))


def _template(func: Callable[..., Any]) -> int | None:
    """The position of an argument whose device the call reads before the dispatcher sees it."""
    name = getattr(func, "__name__", "")
    if name in ("to", "type_as"):
        return 1
    getter = name == "__get__" and getattr(getattr(func, "__self__", None), "__name__", "") == "device"
    return 0 if getter or name.startswith("new_") or name.endswith("_like") else None
