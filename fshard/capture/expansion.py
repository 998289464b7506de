"""Records a pure function as ops, for the passes: a decomposition in one op's place, or a whole graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.capture.decompositions.table import decomposer_for
from fshard.capture.recorder import Recorder
from fshard.compat.ops import Target, is_op, schema_of
from fshard.compat.tracing import plain_dispatch
from fshard.ir.builder import Outputs, live_ops, signature, twin
from fshard.ir.graph import Graph, Op, Value, find, leaves_of, map_call, substitute

_Template = tuple[list[Value], list[Op], Outputs]

_TEMPLATES: dict[Any, _Template | None] = {}
_MAX_TEMPLATES = 4096


def expand(op: Op, fn: Target) -> tuple[list[Op], Outputs] | None:
    """Returns the ops of `fn(*op.args, **op.kwargs)`, and the values that stand for `op.outputs`.

    None if `fn` returns NotImplemented, or is not a pure function of the op's inputs that can be traced.
    """
    key = fn, signature(op.target, op.args, op.kwargs), tuple(v and (v.shape, v.dtype) for v in op.outputs)
    if key not in _TEMPLATES:
        if len(_TEMPLATES) >= _MAX_TEMPLATES:
            _TEMPLATES.clear()
        _TEMPLATES[key] = _record(op, fn)
    template = _TEMPLATES[key]
    if template is None:
        return None
    inputs, parts, outputs = template
    renamed = dict(zip(inputs, op.inputs, strict=True))
    ops = []
    for part in parts:
        renamed.update((value, twin(value)) for value in part.results)
        args, kwargs = map_call(part.args, part.kwargs, Value, renamed.__getitem__)
        ops.append(Op(part.target, args, kwargs, tuple(v and renamed[v] for v in part.outputs), op.origin))
    return ops, tuple(value and renamed[value] for value in outputs)


def graph_of(fn: Target, inputs: Sequence[Value]) -> Graph:
    """Returns the ops of a pure function that takes these tensors and returns a list of new ones."""
    recorder = Recorder(inputs[0].device, decomposer_for)
    fakes = [recorder.inputs.fake_for(value, value.strides) for value in inputs]
    with plain_dispatch(), recorder.recording():
        results = fn(*fakes)
    outputs = tuple(map(recorder.value_of, results))
    return Graph(tuple(inputs), tuple(live_ops(recorder.builder.ops, outputs)), outputs)


def _record(op: Op, fn: Target) -> _Template | None:
    recorder = Recorder(find((op.outputs, op.inputs), Value)[0].device, decomposer_for)
    inputs = [twin(value) for value in op.inputs]
    fakes = [recorder.inputs.fake_for(value) for value in inputs]
    args, kwargs = substitute(op.args, op.kwargs, Value, fakes)
    try:
        with plain_dispatch(), torch.no_grad(), recorder.recording():
            result = fn(*args, **kwargs)
    except Exception:  # a decomposition may reject its arguments with any error
        return None
    results = leaves_of(result) if op.outputs else []
    if result is NotImplemented or len(results) != len(op.outputs):
        return None
    outputs: list[Value | None] = []
    for wanted, tensor in zip(op.outputs, results, strict=True):
        if wanted is None:
            outputs.append(None)
        elif wanted.numel == 0:
            outputs.append(recorder.builder.full(wanted, 0))
        elif isinstance(tensor, Tensor) and tensor.shape == wanted.shape:
            outputs.append(recorder.builder.convert(recorder.value_of(tensor), wanted))
        else:
            return None
    if any(recorder.value_of(fake) is not value for fake, value in zip(fakes, inputs, strict=True)):
        return None
    ops = live_ops(recorder.builder.ops, outputs)
    known = {None, *inputs, *(value for part in ops for value in part.results)}
    if not known.issuperset([*outputs, *(value for part in ops for value in part.inputs)]):
        return None
    if any(is_op(part.target) and schema_of(part.target).namespace == "prims" for part in ops):
        return None
    return inputs, ops, tuple(outputs)
