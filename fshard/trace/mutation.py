"""Ops that write to their arguments, as functional ops followed by writes."""

from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fshard.compat.schemas import functional_form, schema_of
from fshard.graph import Target, find, leaves_of, map_arguments
from fshard.trace.origins import refuse
from fshard.trace.values import describe
from fshard.trace.views import steps_of

if TYPE_CHECKING:
    from fshard.trace.recorder import Recorder

aten = torch.ops.aten


def record(recorder: "Recorder", op: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    schema, functional = schema_of(op), functional_form(op)
    if torch.Tag.inplace_view in schema.tags or schema.name in ("set_", "resize_", "resize_as_"):
        return _change_geometry(recorder, op, args, kwargs)
    if op in (aten.copy_.default, aten.fill_.Tensor):
        op(*args, **kwargs)
        source = args[1]
        if isinstance(source, Tensor):
            store(recorder, args[0], source)
        else:
            recorder.inline(args[0].fill_, source)
        return args[0]
    named = schema.bind(args, kwargs)
    written = list(find([named[name] for name in schema.written], Tensor))
    returned: list[Any] = []
    if functional is None:
        *returned, results = recorder.record(_on_copies(op), args, kwargs)
    elif schema.outs:
        accepted = schema_of(functional).arguments
        options = {name: item for name, item in kwargs.items() if name not in schema.outs}
        if "device" in accepted:
            options["device"] = written[0].device
        if "dtype" in accepted[len(args) :] and options.get("dtype") is None and "norm" not in schema.name:
            options["dtype"] = written[0].dtype
        results = leaves_of(recorder.inline(functional, *args, **options))
        if torch.Tag.pointwise in schema_of(functional).tags:
            _check_casts(results[0], written[0])
    else:
        results = [recorder.inline(functional, *args, **kwargs)]
        if (results[0].shape, results[0].dtype) != (args[0].shape, args[0].dtype):
            _check_fits(results[0], args[0])
    for tensor, result in zip(written, results, strict=True):
        if tensor.shape != result.shape:
            recorder.inline(tensor.resize_, result.shape)
        store(recorder, tensor, result)
    answer = [named[name] if name else returned[index] for index, name in enumerate(schema.returned)]
    return tuple(answer) if len(answer) > 1 else answer[0] if answer else None


def store(recorder: "Recorder", destination: Tensor, source: Tensor) -> None:
    value = recorder.builder.convert(recorder.value_of(source), describe(destination))
    recorder.memory.write(recorder.memory.find(destination), value)


def _check_fits(result: Tensor, destination: Tensor) -> None:
    """Raises what eager torch raises."""
    if result.shape != destination.shape:
        shapes = list(destination.shape), list(result.shape)
        raise RuntimeError("output with shape {} doesn't match the broadcast shape {}".format(*shapes))
    _check_casts(result, destination)


def _check_casts(result: Tensor, destination: Tensor) -> None:
    if not torch.can_cast(result.dtype, destination.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the output type {destination.dtype}")


@cache
def _on_copies(op: Target) -> Target:
    """A pure function that returns the op's results, then a list of the tensors that it wrote."""
    schema = schema_of(op)

    def call(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        named = dict(zip(schema.arguments, args, strict=False)) | kwargs
        copies = {name: map_arguments(named.get(name), Tensor, torch.clone) for name in schema.written}
        named |= {name: copy for name, copy in copies.items() if name in named}
        result = op(*(named[name] for name in schema.arguments[: len(args)]), **{k: named[k] for k in kwargs})
        results = result if len(schema.returned) > 1 else [result][: len(schema.returned)]
        fresh = [None if name else item for name, item in zip(schema.returned, results, strict=True)]
        return *fresh, list(find(copies.values(), Tensor))

    call.__name__ = call.__qualname__ = f"{schema.namespace}.{schema.name}"
    return call


def _change_geometry(
    recorder: "Recorder", op: Target, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    tensor: Tensor = args[0]
    before = recorder.memory.find(tensor)
    value, nbytes = recorder.memory.read(before), before.cell.storage.nbytes()
    op(*args, **kwargs)
    functional = functional_form(op)
    if functional and schema_of(functional).view and functional is not aten.as_strided.default:
        (step,) = steps_of(functional, (value, *args[1:]), [describe(tensor)])
        recorder.memory.derive(tensor, before, step, None)
    elif nbytes == 0 and schema_of(op).name != "set_":
        recorder.memory.allocate(tensor, recorder.builder.full(describe(tensor), 0))
    elif before.cell.storage.nbytes() != nbytes:
        raise refuse("A tensor is grown in place", "Make a new tensor of the size that you need.")
    return tensor
