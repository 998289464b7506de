"""The dispatch mode that turns each ATen call on fake tensors into functional ops."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from fshard.capture.advice import PLAIN_OPS, READS_DATA, STATIC_SHAPES, remedy_for_read
from fshard.capture.aliasing import EXPLICIT, Storages, steps_of
from fshard.capture.constants import Checks, Constants
from fshard.capture.inputs import Inputs
from fshard.capture.origins import Origins, refuse
from fshard.capture.shapes import Inferred, ShapeCache
from fshard.compat import tracing
from fshard.compat.fakes import NEEDS_DATA, NO_FAKE_KERNEL, Fakes, change_geometry, geometry_of
from fshard.compat.ops import Schema, Target, definition, functional_form, is_op, schema_of
from fshard.compat.tensors import storage_id
from fshard.ir.builder import Builder, Outputs, describe
from fshard.ir.effects import Effect, effect_of
from fshard.ir.graph import Value, find, find_in_call, leaves_of, map_arguments, map_call

Axes = frozenset[tuple[str, int]]  # names and sizes

_AGREE = frozenset({"all_reduce", "all_gather"})
_DIFFER = frozenset({"reduce_scatter", "all_to_all", "permute", "axis_index"})


class Variance:
    def __init__(self) -> None:
        self._axes: dict[int, Axes] = {}  # by storage
        self._entered: Axes = frozenset()

    def of_draw(self, like: list[Tensor]) -> Axes:
        return self._of(like) if like else self._entered

    def note(self, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = schema.name if schema.namespace == "fshard" else ""
        if not (self._axes or name):
            return
        axes = self._of(find_in_call(args, kwargs, Tensor))
        if name == "enter":
            split = {(axis, size) for axis, dim, size in zip(*args[1:4], strict=True) if dim >= 0}
            axes, self._entered = axes | split, self._entered | split
        elif name == "leave":
            left = set(zip(args[1], args[3], strict=True))
            axes, self._entered = axes - left, self._entered - left
        elif name in _AGREE | _DIFFER:
            axis = {args[:2] if name == "axis_index" else args[1:3]}
            axes = axes - axis if name in _AGREE else axes | axis
        if axes:
            for tensor in find([result], Tensor):
                self._axes[storage_id(tensor)] = axes | self._of([tensor])

    def _of(self, tensors: Iterable[Tensor]) -> Axes:
        return frozenset().union(*(self._axes.get(storage_id(tensor), ()) for tensor in tensors))


aten = torch.ops.aten
_AS_STRIDED, _DETACH = aten.as_strided.default, aten.detach.default

Decomposer = Callable[["Recorder", Target, dict[str, Any]], Any]
"""Records an op as other ops, given its arguments by name. Returns its result, or else NotImplemented."""


class Recorder:
    def __init__(
        self,
        device: torch.device,
        decomposer_for: Callable[[Target], Decomposer | None],
        origins: Origins | None = None,
        salts: Callable[[], int] | None = None,
    ) -> None:
        self.device = device
        self.fakes = Fakes()
        self.builder = Builder(salts)
        self.memory = Storages(self.builder)
        self.inputs = Inputs(device, self.fakes, self.builder, self.memory)
        self.constants = Constants(self.builder.producers, self.inputs.literals)
        self.checks = Checks(self.builder, self.constants, self.inputs, self.memory)
        self.variance = Variance()
        self.attention_kernels = frozenset(SDPBackend.__members__.values())
        self.shapes = ShapeCache(self.fakes)
        self._origins, self._decomposer_for = origins, decomposer_for
        self._interceptor = tracing.Interceptor(self._intercept)
        self._depth = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self.fakes.active(), self._interceptor:
            yield

    def value_of(self, tensor: Tensor) -> Value:
        return self.memory.read(self.memory.find(self.inputs.adopt(tensor)))

    def inline(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """From inside a call, records the ops of `fn` in its place."""
        with self._interceptor:
            return fn(*args, **kwargs)

    def _intercept(self, op: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_op(op):
            raise refuse(f"{op} can't be traced", PLAIN_OPS)
        schema = schema_of(op)
        if schema.namespace in ("c10d", "_c10d_functional"):
            raise refuse(f"The step calls {op}", "Write it as single-device code, or use fshard.shard_map.")
        if schema.namespace in ("prim", "profiler"):
            with tracing.no_function_modes():
                return op(*args, **kwargs)
        if self._origins and not self._depth:
            self.builder.origin = self._origins.current()
        self._depth += 1
        try:
            with tracing.no_function_modes():
                result = self._dispatch(op, schema, args, kwargs)
                self.variance.note(schema, args, kwargs, result)
                return result
        finally:
            self._depth -= 1

    def _dispatch(self, op: Target, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not all(map(self.fakes.owns, find_in_call(args, kwargs, Tensor))):
            if op is aten.lift_fresh.default:
                return self.inputs.literal(args[0])
            if torch.Tag.inplace_view in schema.tags and not self.fakes.owns(args[0]):
                raise refuse(
                    f"{op} reshapes a closed-over tensor in place", "Use the op that returns a view."
                )
            args, kwargs = map_call(args, kwargs, Tensor, self.inputs.adopt)
        if decompose := self._decomposer_for(op):
            result = self.inline(decompose, self, op, schema.bind(args, kwargs))
            if result is not NotImplemented:
                return result
        if body := definition(op, self.device.type):
            return self.inline(body, *args, **kwargs)
        if schema.written:
            return record_write(self, op, args, kwargs)
        if schema.view:
            return self._record_view(op, args, kwargs)
        return self.record(op, args, kwargs)

    def record(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Records a call that changes nothing and returns new tensors."""
        effect = effect_of(target, args, kwargs)
        try:
            result: Any = None if effect is Effect.CHECKS else self.shapes.infer(target, args, kwargs)
        except NEEDS_DATA:
            return self._evaluate(target, args, kwargs)
        except NO_FAKE_KERNEL as error:
            remedy = "Give it a shape function with torch.library.register_fake."
            raise refuse(f"The result of {target} has no known shape", remedy) from error
        if isinstance(result, Inferred):
            (value,) = self._add(target, args, kwargs, (result.new_value(),))
            return self._allocate(result, value)
        if is_op(target) and "output_mask" in schema_of(target).arguments:
            mask = schema_of(target).bind(args, kwargs)["output_mask"]
            result = tuple(item if wanted else None for item, wanted in zip(result, mask, strict=True))
        leaves = () if result is None else leaves_of(result)
        outputs = tuple([leaf.new_value() if isinstance(leaf, Inferred) else None for leaf in leaves])
        if not any(outputs) and effect.may.drop:
            return result
        values = filter(None, self._add(target, args, kwargs, outputs))
        return map_arguments(result, Inferred, lambda leaf: self._allocate(leaf, next(values)))

    def _add(
        self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Outputs
    ) -> Outputs:
        return self.builder.add(target, *map_call(args, kwargs, Tensor, self.value_of), outputs)

    def _allocate(self, inferred: Inferred, value: Value | None) -> Tensor:
        """Returns a fake in new memory, even where a shape function hands back its input or a part of it."""
        assert value is not None
        geometry = inferred.geometry
        if geometry.offset:
            geometry = geometry._replace(offset=0)
        fake = self.fakes.make(geometry, inferred.device)
        self.memory.allocate(fake, geometry, value)
        return fake

    def _record_view(self, op: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        parent = self.memory.find(args[0])
        storage = parent.cell.storage
        inferred = self.shapes.infer(op, args, kwargs)
        result = map_arguments(inferred, Inferred, lambda x: self.fakes.make(x.geometry, x.device, storage))
        if op is _AS_STRIDED:
            self.value_of(result)
        elif op is _DETACH:  # the commonest view, and the same as its parent
            self.memory.read(parent)
        elif leaves := leaves_of(inferred):
            op, args = EXPLICIT.get(op, op), (self.memory.read(parent), *args[1:])
            outputs = [leaf.new_value() for leaf in leaves]
            values = self.builder.add(op, args, kwargs, tuple(outputs))
            for leaf, step, value in zip(leaves, steps_of(op, args, outputs), values, strict=True):
                parent.derive(leaf.geometry, step, value)
        return result

    def known(self, tensor: Tensor) -> Tensor | None:
        """The real contents of a tensor, if it depends only on Python data."""
        return self.constants.evaluate(self.value_of(tensor))

    def contents(self, tensor: Tensor, problem: str, remedy: str) -> Tensor:
        """Like `known`, but refuses any other tensor."""
        real = self.known(tensor)
        if real is None:
            raise refuse(problem, remedy_for_read() or remedy)
        return real

    def _evaluate(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_op(target) and torch.Tag.dynamic_output_shape in schema_of(target).tags:
            why = f"The shape of the result of {target} depends on data", STATIC_SHAPES
        else:
            why = "The step reads a tensor's value into Python", READS_DATA
        device = find(args, Tensor)[0].device
        args, kwargs = map_call(args, kwargs, Tensor, lambda tensor: self.contents(tensor, *why))
        with tracing.plain_dispatch():
            result = target(*args, **kwargs)
        return map_arguments(result, Tensor, lambda real: self.inline(self.inputs.literal(real).to, device))


def record_write(recorder: "Recorder", op: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    schema, functional = schema_of(op), functional_form(op)
    if torch.Tag.inplace_view in schema.tags or schema.name in ("set_", "resize_", "resize_as_"):
        return _change_geometry(recorder, op, args, kwargs)
    if op in (aten.copy_.default, aten.fill_.Tensor):
        recorder.shapes.infer(op, args, kwargs)  # raises if the source doesn't fit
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
    change_geometry(op, args, kwargs)
    functional = functional_form(op)
    if functional and schema_of(functional).view and functional is not aten.as_strided.default:
        (step,) = steps_of(functional, (value, *args[1:]), [describe(tensor)])
        before.derive(geometry_of(tensor), step, None)
    elif nbytes == 0 and schema_of(op).name != "set_":
        recorder.memory.allocate(tensor, geometry_of(tensor), recorder.builder.full(describe(tensor), 0))
    elif before.cell.storage.nbytes() != nbytes:
        raise refuse("A tensor is grown in place", "Make a new tensor of the size that you need.")
    return tensor
