"""Records a function that runs once for each leaf by copying the ops of its first call.

An optimizer makes about half of a step's ops, and makes the same ones for every leaf of one shape.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fshard.capture.recorder import Recorder
from fshard.capture.recording import running_recorder
from fshard.capture.shapes import Inferred
from fshard.compat.fakes import geometry_of
from fshard.compat.frames import Unwatched
from fshard.compat.tracing import is_transformed, no_function_modes
from fshard.ir.builder import twin
from fshard.ir.graph import Op, Value, substitute


class _Template(NamedTuple):
    inputs: Sequence[Value]
    ops: Sequence[Op]
    value: Value
    result: Inferred


def replayed(fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns `fn`, or while a step is traced a quicker function that records the same ops.

    `fn` may only compute with its arguments and with single numbers that it closes over, and must choose its
    ops by its tensors' shapes and dtypes, and its other arguments. Use the result at once, for one tree.
    """
    recorder = running_recorder()
    if recorder is None or recorder.variance.in_use or is_transformed():
        return fn
    templates: dict[Hashable, _Template] = {}

    def call(*args: object) -> Tensor:
        with Unwatched(), no_function_modes():
            key, inputs = _describe(recorder, args)
            if key in templates:
                return _replay(recorder, templates[key], inputs)
        first, elided = len(recorder.builder.ops), recorder.builder.elided
        result = fn(*args)
        if key is not None and recorder.builder.elided == elided:  # or the ops depend on how inputs were made
            with no_function_modes():
                if template := _template(recorder, inputs, recorder.builder.ops[first:], result):
                    templates[key] = template
        return result

    return call


def _describe(recorder: Recorder, args: Sequence[object]) -> tuple[Hashable, list[Value]]:
    """Returns a key for the call, or None if autograd or the closure must see it; and its tensors' values."""
    key: list[Hashable] = []
    inputs = []
    for arg in args:
        if arg is None or isinstance(arg, bool):
            key.append(arg)
        elif (
            isinstance(arg, Tensor) and recorder.fakes.owns(arg) and not _needs_grad(arg) and arg.numel() > 1
        ):
            inputs.append(recorder.value_of(arg))
            key.append((geometry_of(arg), inputs[-1].device))
        else:
            return None, []
    return (tuple(key) if len(set(inputs)) == len(inputs) else None), inputs


def _needs_grad(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _template(
    recorder: Recorder, inputs: Sequence[Value], ops: Sequence[Op], result: Tensor
) -> _Template | None:
    if not ops or result.requires_grad or not recorder.fakes.owns(result):
        return None
    value, own = recorder.value_of(result), {*inputs, *(value for op in ops for value in op.results)}
    closed = (x for op in ops for x in op.inputs if x not in own)
    if (
        value not in ops[-1].results
        or recorder.memory.find(result).parent
        or any(x.numel > 1 for x in closed)
    ):
        return None
    return _Template(inputs, ops, value, Inferred(geometry_of(result), value.device, value.strides))


def _replay(recorder: Recorder, template: _Template, inputs: Sequence[Value]) -> Tensor:
    builder = recorder.builder
    copies: dict[Value | None, Value | None] = dict(zip(template.inputs, inputs, strict=True))
    for op in template.ops:
        builder.origin = op.origin
        args, kwargs = substitute(op.args, op.kwargs, Value, [copies.get(x, x) for x in op.inputs])
        made = builder.add(op.target, args, kwargs, tuple([x and twin(x) for x in op.outputs]), op.effect)
        copies.update(zip(op.outputs, made, strict=True))
    return recorder.allocate(template.result, copies[template.value])
