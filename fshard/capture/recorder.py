"""The dispatch mode that turns each ATen call on fake tensors into functional ops.

A call is recorded in one of five ways: as the ops of one of fshard's decompositions, as those of torch's own
definition, as a functional op and a store, as a view, or as itself. This is the tracer's inner loop, so
the way is chosen once for each op, and the last two walk a call's arguments only once.
"""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from fshard.capture.advice import PLAIN_OPS, READS_DATA, STATIC_SHAPES
from fshard.capture.aliasing import Storages, View
from fshard.capture.constants import Checks, Constants, run_ops
from fshard.capture.inputs import Inputs
from fshard.capture.origins import Origins, refuse
from fshard.capture.reads import Reader, Why
from fshard.capture.shapes import Inferred, ShapeCache
from fshard.capture.variance import Variance
from fshard.capture.views import EXPLICIT, view_ops_of
from fshard.compat.fakes import (
    NEEDS_DATA,
    NO_FAKE_KERNEL,
    Fake,
    Fakes,
    as_view_of,
    change_geometry,
    geometry_of,
)
from fshard.compat.ops import Target, definition, functional_form, is_op, schema_of
from fshard.compat.tracing import Interceptor, no_function_modes, plain_dispatch
from fshard.ir.builder import Builder, Turn, describe
from fshard.ir.effects import Effect, effect_of
from fshard.ir.graph import Op, Origin, Value, find, freeze, leaves_of, map_arguments, map_call

aten = torch.ops.aten

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Decomposer = Callable[["Recorder", Target, Kwargs], Any]
"""Records an op as other ops, given its arguments by name. Returns its result, or else NotImplemented."""
_Handler = Callable[[Target, Args, Kwargs], Any]


class Recorder:
    """Builds a graph from the calls made within `recording()`, and answers them with fakes."""

    def __init__(
        self,
        device: torch.device,
        decomposer_for: Callable[[Target], Decomposer | None],
        origins: Origins | None = None,
        turns: Callable[[bool], Turn] | None = None,
    ) -> None:
        self.device = device
        self.fakes = Fakes()
        self.builder = Builder(turns)
        self.memory = Storages(self.builder)
        self.inputs = Inputs(device, self.fakes, self.builder, self.memory)
        self.constants = Constants(
            self.builder.producers, ChainMap(self.inputs.literals, self.inputs.numbers)
        )
        self.checks = Checks(self.builder, self.constants, self.inputs, self.memory)
        self.reader = Reader(self.builder, self.constants, self.inputs)
        self.variance = Variance()
        self.attention_kernels = frozenset(SDPBackend.__members__.values())
        self._shapes = ShapeCache(self.fakes, self.inputs.adopt)
        self._origins, self._decomposer_for = origins, decomposer_for
        self._interceptor = Interceptor(self._intercept)
        self._handlers: dict[int, _Handler] = {}  # by id, as an op hashes slowly. `schema_of` keeps it alive
        self._nested = False
        self._why_unreadable: Why | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self.fakes.active(), self._interceptor:
            yield

    @contextmanager
    def without_reads(self, why: Why) -> Iterator[None]:
        """Refuses every read of a tensor's contents, for this reason."""
        before, self._why_unreadable = self._why_unreadable, why
        try:
            yield
        finally:
            self._why_unreadable = before

    def value_of(self, tensor: Tensor) -> Value:
        """Returns the value that the tensor holds now."""
        return self.memory.read(self._view_of(tensor))

    def running_origin(self) -> Origin:
        """Returns where the step is now."""
        return self._origins.current() if self._origins else self.builder.origin

    def inline(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Records the ops of `fn` in the place of the running call."""
        return self._interceptor.resume(fn, args, kwargs)

    def known(self, tensor: Tensor) -> Tensor | None:
        """Returns the real contents of a tensor, if it depends only on Python data."""
        return self.constants.evaluate(self.value_of(tensor))

    def contents(self, tensor: Tensor, problem: str, remedy: str) -> Tensor:
        """Returns the real contents of a tensor that depends only on the batch and constants."""
        real: Tensor = self.evaluate(aten.alias.default, (tensor,), Why(problem, remedy))
        return real

    def evaluate(
        self,
        target: Target,
        args: Args,
        why: Why,
        device: torch.device | None = None,
        kwargs: Kwargs | None = None,
    ) -> Any:
        """Returns the result of a call on the real contents of tensors, which must be as `contents` says.

        With a `device`, the tensors in it come as fakes on that, and the trace depends only on their shapes.
        """
        if self._why_unreadable:
            raise refuse(*self._why_unreadable)
        call = Op(target, *map_call(args, kwargs or {}, Tensor, self.value_of), (), self.running_origin())
        known = {x: real for x in call.inputs if (real := self.constants.evaluate(x)) is not None}
        if not known.keys() >= set(call.inputs):
            return map_arguments(self.reader.ask(call, why, device), Value, self.inputs.fake_for)
        with plain_dispatch():
            result = run_ops([call], known)
        if device is None:
            return result
        return map_arguments(result, Tensor, lambda real: self._literal_on(real, device))

    def _literal_on(self, real: Tensor, device: torch.device) -> Tensor:
        value = self.value_of(self.inputs.literal(real))
        return self.inputs.fake_for(self.builder.convert(value, replace(value, device=device)))

    def _intercept(self, op: Target, args: Args, kwargs: Kwargs) -> Any:
        handler = self._handlers.get(id(op))
        if handler is None:
            handler = self._handlers[id(op)] = self._handler_for(op)
        nested, self._nested = self._nested, True
        try:
            with no_function_modes():
                if self._origins and not nested and handler is not _pass_through:
                    self.builder.origin = self._origins.current(op)
                result = handler(op, args, kwargs)
                if self.variance.in_use:
                    self.variance.note(schema_of(op), args, kwargs, result)
                return result
        finally:
            self._nested = nested

    def _handler_for(self, op: Target) -> _Handler:
        if not is_op(op):
            raise refuse(f"{op} can't be traced", PLAIN_OPS)
        schema = schema_of(op)
        if schema.namespace in ("c10d", "_c10d_functional"):
            raise refuse(f"The step calls {op}", "Write it as single-device code, or use fshard.shard_map.")
        if schema.namespace in ("prim", "profiler"):
            return _pass_through
        self.variance.in_use |= Variance.is_changed_by(schema)
        handler: _Handler
        if body := definition(op, self.device.type):
            handler = partial(self._record_definition, body)
        elif schema.written:
            handler = self._record_write
        elif op is aten.lift_fresh.default:
            handler = self._record_literal
        elif op is aten.detach.default:
            handler = self._record_detach
        elif op is aten.as_strided.default:
            handler = self._record_as_strided
        elif schema.view:
            handler = partial(self._record_view, EXPLICIT.get(op, op))
        else:
            handler = self.record
        decompose = self._decomposer_for(op)
        return partial(self._record_decomposition, decompose, handler) if decompose else handler

    def _record_decomposition(
        self, decompose: Decomposer, otherwise: _Handler, op: Target, args: Args, kwargs: Kwargs
    ) -> Any:
        args, kwargs = self._adopted(op, args, kwargs)
        result = self.inline(decompose, self, op, schema_of(op).bind(args, kwargs))
        return otherwise(op, args, kwargs) if result is NotImplemented else result

    def _record_definition(self, body: Target, op: Target, args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = self._adopted(op, args, kwargs)
        return self.inline(body, *args, **kwargs)

    def _record_write(self, op: Target, args: Args, kwargs: Kwargs) -> Any:
        if op in (aten.resize_.default, aten.resize_as_.default) and not self.fakes.owns(args[0]):
            shape = args[1].shape if isinstance(args[1], Tensor) else args[1]
            return self.inline(_resize_closed_over, self, args[0], tuple(shape))
        args, kwargs = self._adopted(op, args, kwargs)
        if op in (aten.copy_.default, aten.fill_.Tensor):  # raises if the source doesn't fit
            self._shapes.infer(self._on_values(op, args, kwargs)[0], op, args, kwargs)
        return _write(self, op, args, kwargs)

    def _record_literal(self, op: Target, args: Args, kwargs: Kwargs) -> Any:
        if self.fakes.owns(args[0]):
            return self._record_detach(op, args, kwargs)
        return self.inputs.literal(args[0])

    def _record_detach(self, op: Target, args: Args, kwargs: Kwargs) -> Tensor:
        view = self._view_of(args[0])
        self.memory.read(view)
        with as_view_of(args[0]):
            return self._fake_for(view)

    def _record_as_strided(self, op: Target, args: Args, kwargs: Kwargs) -> Tensor:
        """Its meaning depends on the storage, so it is recorded as views of the tensor that fills that."""
        cell = self._view_of(args[0]).cell
        inferred = self._shapes.infer(self._on_values(op, args, kwargs)[0], op, args, kwargs)
        with as_view_of(args[0]):
            result = self.fakes.make(inferred.geometry, cell.device, cell.storage)
        self.value_of(result)
        return result

    def _record_view(self, target: Target, op: Target, args: Args, kwargs: Kwargs) -> Any:
        if not isinstance(args[0], Tensor):  # autograd conjugates the number in `x * 1j`
            with plain_dispatch():
                number = op(torch.scalar_tensor(args[0], dtype=torch.complex128), *args[1:]).resolve_conj()
            return self.inputs.literal(number)
        parent = self._view_of(args[0])
        key, operands, options = self._on_values(op, args, kwargs)
        inferred = self._shapes.infer(key, op, args, kwargs)
        leaves = [inferred] if type(inferred) is Inferred else inferred
        if not leaves:
            return inferred
        outputs = [leaf.new_value() for leaf in leaves]
        values = self.builder.add(target, operands, options, tuple(outputs))
        made = zip(leaves, view_ops_of(target, operands, outputs), values, strict=True)
        with as_view_of(args[0]):
            fakes = [self._fake_for(parent.derive(leaf.geometry, how, value)) for leaf, how, value in made]
        return type(inferred)(fakes) if leaves is inferred else fakes[0]

    def record(self, target: Target, args: Args, kwargs: Kwargs) -> Any:
        """Records a call that changes nothing and returns new tensors."""
        effect = effect_of(target, args, kwargs)
        key, operands, options = self._on_values(target, args, kwargs)
        try:
            result: Any = None if effect is Effect.CHECKS else self._shapes.infer(key, target, args, kwargs)
        except NEEDS_DATA:
            return self._evaluate(target, *map_call(args, kwargs, Tensor, self.inputs.adopt))
        except NO_FAKE_KERNEL as error:
            remedy = "Give it a shape function with torch.library.register_fake."
            raise refuse(f"The result of {target} has no known shape", remedy) from error
        if type(result) is Inferred:
            (value,) = self.builder.add(target, operands, options, (result.new_value(),), effect)
            return self.allocate(result, value)
        if is_op(target) and "output_mask" in schema_of(target).arguments:
            mask = schema_of(target).bind(args, kwargs)["output_mask"]
            result = tuple(item if wanted else None for item, wanted in zip(result, mask, strict=True))
        leaves = () if result is None else leaves_of(result)
        outputs = tuple([leaf.new_value() if isinstance(leaf, Inferred) else None for leaf in leaves])
        if not any(outputs) and effect.may.drop:
            return result
        values = filter(None, self.builder.add(target, operands, options, outputs, effect))
        return map_arguments(result, Inferred, lambda leaf: self.allocate(leaf, next(values)))

    def _evaluate(self, target: Target, args: Args, kwargs: Kwargs) -> Any:
        if is_op(target) and torch.Tag.dynamic_output_shape in schema_of(target).tags:
            why = Why(f"The shape of the result of {target} depends on data", STATIC_SHAPES)
        else:
            why = Why("The step reads a tensor's value into Python", READS_DATA)
        return self.evaluate(target, args, why, find(args, Tensor)[0].device, kwargs)

    def _adopted(self, op: Target, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Returns the arguments with a fake for each closed-over tensor."""
        schema = schema_of(op)
        if schema.written and torch.Tag.inplace_view in schema.tags and not self.fakes.owns(args[0]):
            raise refuse(f"{op} reshapes a closed-over tensor in place", "Use the op that returns a view.")
        return map_call(args, kwargs, Tensor, self.inputs.adopt)

    def _on_values(self, target: Target, args: Args, kwargs: Kwargs) -> tuple[Hashable, Args, Kwargs]:
        """Returns the call's key in the shape cache, and its arguments with a value for each tensor."""
        key: list[Any] = [id(target), torch.get_default_dtype()]
        operands = tuple(self._values(args, key))
        if kwargs:
            key += kwargs
            kwargs = dict(zip(kwargs, self._values(kwargs.values(), key), strict=True))
        return tuple(key), operands, kwargs

    def _values(self, items: Iterable[Any], key: list[Any]) -> list[Any]:
        """Returns the items with a value for each tensor, and appends a description of each to `key`."""
        values = list(items)
        for position, item in enumerate(values):
            if type(item) is int:
                key.append(item)
            elif isinstance(item, Tensor):
                view = self._view_of(item)
                key += view.geometry, view.cell.device
                values[position] = self.memory.read(view)
            elif isinstance(item, (list, tuple)):
                key.append(list)
                parts = self._values(item, key)
                values[position] = parts if isinstance(item, list) else tuple(parts)
                key.append(...)
            else:
                key.append(freeze(item))
        return values

    def _view_of(self, tensor: Tensor) -> View:
        if type(tensor) is Fake and tensor.fake_family is self.fakes and tensor.fake_memo is not None:
            view: View = tensor.fake_memo
            return view
        return self.memory.find(self.inputs.adopt(tensor))

    def _fake_for(self, view: View) -> Tensor:
        fake = self.fakes.make(view.geometry, view.cell.device, view.cell.storage)
        fake.fake_memo = view
        return fake

    def allocate(self, inferred: Inferred, value: Value | None) -> Tensor:
        """Returns a fake in new memory, even where a shape function hands back its input or a part of it."""
        assert value is not None
        geometry = inferred.geometry
        if geometry.offset:
            geometry = geometry._replace(offset=0)
        fake = self.fakes.make(geometry, inferred.device)
        self.memory.allocate(fake, geometry, value)
        return fake


def _pass_through(op: Target, args: Args, kwargs: Kwargs) -> Any:
    return op(*args, **kwargs)


def _write(recorder: Recorder, op: Target, args: Args, kwargs: Kwargs) -> Any:
    """Records an op that writes to its arguments as a functional op, and stores its results."""
    schema, functional = schema_of(op), functional_form(op)
    if torch.Tag.inplace_view in schema.tags or schema.name in ("set_", "resize_", "resize_as_"):
        return _change_geometry(recorder, op, args, kwargs)
    if op in (aten.copy_.default, aten.fill_.Tensor):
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


def store(recorder: Recorder, destination: Tensor, source: Tensor) -> None:
    """Records `destination.copy_(source)`."""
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
    """Returns a pure function that returns the op's results, then a list of the tensors that it wrote."""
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


def _resize_closed_over(recorder: Recorder, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Records the first elements in the new shape. The call resizes the real tensor as it writes it back."""
    old = recorder.inputs.adopt(tensor)
    if old.shape == shape:
        return tensor
    if not old.is_contiguous():
        raise refuse("A closed-over tensor that isn't contiguous is resized", "Make it contiguous first.")
    new = torch.zeros(shape, dtype=old.dtype, device=old.device)
    if kept := min(old.numel(), new.numel()):
        new.view(-1)[:kept] = old.view(-1)[:kept]
    recorder.memory.tie(new, old, f"resize_ at {recorder.builder.origin.source}")
    recorder.inputs.resize(tensor, new)
    return tensor


def _change_geometry(recorder: Recorder, op: Target, args: Args, kwargs: Kwargs) -> Tensor:
    tensor: Fake = args[0]
    before = recorder.memory.find(tensor)
    value, nbytes = recorder.memory.read(before), before.cell.storage.nbytes()
    change_geometry(op, args, kwargs)
    functional = functional_form(op)
    if functional and schema_of(functional).view and functional is not aten.as_strided.default:
        (view_op,) = view_ops_of(functional, (value, *args[1:]), [describe(tensor)])
        before.derive(geometry_of(tensor), view_op, None)
    elif nbytes == 0 and schema_of(op).name != "set_":
        recorder.memory.allocate(tensor, geometry_of(tensor), recorder.builder.full(describe(tensor), 0))
    elif before.cell.storage.nbytes() != nbytes:
        raise refuse("A tensor is grown in place", "Make a new tensor of the size that you need.")
    return tensor
