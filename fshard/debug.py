"""Shows a step's values on every call. A plain `print` runs only while the step is traced, and has none."""

import builtins
import functools
import string
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fshard.capture.callbacks import record_callback
from fshard.capture.functions import PLACEHOLDER
from fshard.capture.origins import refuse
from fshard.capture.recording import running_loops, running_recorder
from fshard.compat.debugging import unwrapped
from fshard.compat.tensors import untransformed
from fshard.compat.tracing import no_function_modes
from fshard.errors import ArgumentError
from fshard.errors.arguments import checks_arguments
from fshard.runtime.calls.journal import is_muted
from fshard.runtime.ranks.control import ControlPlane, all_or_none
from fshard.runtime.tensors.values import gather, spec_held, whole_of
from fshard.trees import flatten, flatten_parts

__all__ = ["callback", "print"]


@checks_arguments()
def callback(fn: Callable[..., object], /, *values: Any) -> None:
    """Calls `fn(*values)` on rank 0, with whole tensors, each time that one device would get here.

    The values may be pytrees. Each tensor is a copy on the CPU, with no autograd history and with the
    dimensions of `vmap` first. In a sharded step, the callbacks run in program order as the call ends.
    Outside one, every rank must call this if a value is sharded.

    >>> seen = []
    >>> def loss(x):
    ...     callback(seen.append, x * x)
    ...     return (x * x).sum()
    >>> _ = torch.func.grad(loss)(torch.tensor([1.0, 2.0]))
    >>> seen
    [tensor([1., 4.])]
    """
    if not callable(fn):
        raise ArgumentError(f"debug.callback takes the function first, but got a {type(fn).__name__}.")
    recorder, loops = running_recorder(), running_loops()
    if recorder is not None and loops is not None:
        record_callback(recorder, loops, fn, values)
    elif not is_muted():
        _call_now(fn, values)


@checks_arguments()
def print(text: str, /, **values: Any) -> None:
    """Prints `text.format(**values)` on rank 0, with whole tensors, as `callback` would.

    >>> print("loss {loss:.2f} of {rows} rows", loss=torch.tensor(0.125), rows=8)
    loss 0.12 of 8 rows
    """
    _check_fields(text, values)
    is_bare = running_recorder() is not None and sys._getframe(2).f_globals.get("print") is print
    if is_bare and not all(isinstance(leaf, Tensor) for leaf in flatten(values)[0]):
        raise refuse(
            "debug.print is called by the name of Python's print, whose arguments no guard watches",
            "Import debug from fshard, and call debug.print.",
        )
    callback(functools.partial(_print, text), values)


def _check_fields(text: object, values: dict[str, Any]) -> None:
    """Raises now, on every rank, what `format` would raise on rank 0 after the step."""
    if not isinstance(text, str):
        raise ArgumentError(
            f"debug.print takes a format string, not a {type(text).__name__}: debug.print('{{x}}', x=x)."
        )
    if PLACEHOLDER in text:
        raise refuse(
            "debug.print's text is an f-string of a tensor, which has no value yet",
            "Drop the f, and name the tensor: debug.print('{x}', x=x).",
        )
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(text) if field is not None]
    except ValueError as error:
        raise ArgumentError(f"debug.print's text {text!r} is not a format string: {error}.") from None
    for field in fields:
        if field.partition(".")[0].partition("[")[0] not in values:
            raise ArgumentError(
                f"debug.print's text has the field {{{field}}}, but the values are named "
                f"{', '.join(values) or 'nothing'}. Give each by keyword: debug.print('{{x}}', x=x)."
            )


class _Formatter(string.Formatter):
    """Applies a spec such as `.4f` to each element of a tensor that has dimensions, where torch raises."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec and isinstance(value, Tensor) and value.ndim:
            return f"[{', '.join(self.format_field(row, format_spec) for row in value)}]"
        return format(value, format_spec)


def _print(text: str, values: dict[str, Any]) -> None:
    builtins.print(_Formatter().vformat(text, (), values), flush=True)


def _call_now(fn: Callable[..., object], values: tuple[Any, ...]) -> None:
    leaves, structure = flatten_parts(values)
    tensors = {k: unwrapped(leaf) for k, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    specs = [spec for x, _ in tensors.values() if (spec := spec_held(x))]
    control = specs[0].comm.control if specs else ControlPlane(None)
    control.agree("debug.callback", [*map(str, specs)])
    is_first = control.index == 0 if specs else not (dist.is_initialized() and dist.get_rank())
    with untransformed():
        for k, (x, dims) in tensors.items():
            with torch.no_grad():
                whole = whole_of(x) if spec_held(x) else x
            with no_function_modes():
                leaves[k] = whole.detach().permute(dims).to("cpu", copy=True) if is_first else None
        with all_or_none(control, "debug.callback"):
            if is_first:
                fn(*gather(structure.unflatten(leaves)))
