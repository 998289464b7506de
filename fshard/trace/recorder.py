"""Turns each ATen call on fake tensors into functional ops."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from fshard.compat import tracing
from fshard.compat.schemas import Schema, definition, is_op, schema_of
from fshard.graph import Target, Value, find, leaves_of, map_arguments, map_call
from fshard.trace import mutation
from fshard.trace.advice import remedy_for_read
from fshard.trace.builder import DATA_CHECKS, Builder
from fshard.trace.checks import Checks
from fshard.trace.constants import Constants
from fshard.trace.forms.rewrites import rewrite_for
from fshard.trace.inputs import Inputs
from fshard.trace.memory import Memory
from fshard.trace.origins import Origins, refuse
from fshard.trace.shapes import Shapes
from fshard.trace.values import describe, describe_all
from fshard.trace.variance import Variance
from fshard.trace.views import EXPLICIT, steps_of

aten = torch.ops.aten

READS_DATA = (
    "Tensors have no data while the step is traced. Branch with torch.where(condition, a, b), keep numbers "
    "as 0-d tensors, or return the tensor and read it outside the step."
)
PLAIN_OPS = "Use plain ops: torch.where to branch, a Python loop to repeat."
_STATIC_SHAPES = (
    "Every shape must be known before the step runs. Keep the full shape and mask instead, as in "
    "torch.where(mask, x, 0).sum() / mask.sum(), or use an op of fixed size such as topk or scatter_add."
)


class Recorder:
    def __init__(
        self, device: torch.device, origins: Origins | None = None, salts: Callable[[], int] | None = None
    ) -> None:
        self.device = device
        self.fakes = tracing.Fakes()
        self.builder = Builder(salts)
        self.memory = Memory(self.builder)
        self.inputs = Inputs(device, self.fakes, self.builder, self.memory)
        self.constants = Constants(self.builder.producers, self.inputs.literals)
        self.checks = Checks(self.builder, self.constants, self.inputs, self.memory)
        self.variance = Variance()
        self.attention_kernels = frozenset(SDPBackend.__members__.values())
        self._shapes = Shapes(self.fakes)
        self._origins = origins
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
        if op is torch.ops.prim.device.default:
            return tracing.fake_device(args[0])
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
        if op is aten.lift_fresh.default and not self.fakes.owns(args[0]):
            return self.inputs.literal(args[0])
        if torch.Tag.inplace_view in schema.tags and not self.fakes.owns(args[0]):
            raise refuse(f"{op} reshapes a closed-over tensor in place", "Use the op that returns a view.")
        args, kwargs = map_call(args, kwargs, Tensor, self.inputs.adopt)
        if rewrite := rewrite_for(op):
            result = self.inline(rewrite, self, op, schema.bind(args, kwargs))
            if result is not NotImplemented:
                return result
        if body := definition(op, self.device.type):
            return self.inline(body, *args, **kwargs)
        if schema.written:
            return mutation.record(self, op, args, kwargs)
        if schema.view:
            return self._record_view(op, args, kwargs)
        return self.record(op, args, kwargs)

    def record(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Records a call that changes nothing and returns new tensors."""
        try:
            result: Any = None if target in DATA_CHECKS else self._shapes.call(target, args, kwargs)
        except tracing.NEEDS_DATA:
            return self._evaluate(target, args, kwargs)
        except tracing.NO_FAKE_KERNEL as error:
            remedy = "Give it a shape function with torch.library.register_fake."
            raise refuse(f"The result of {target} has no known shape", remedy) from error
        if is_op(target) and "output_mask" in schema_of(target).arguments:
            mask = schema_of(target).bind(args, kwargs)["output_mask"]
            result = tuple(item if wanted else None for item, wanted in zip(result, mask, strict=True))
        outputs = () if result is None else describe_all(result)
        if not any(outputs) and target not in DATA_CHECKS:
            return result
        values = self.builder.add(target, *map_call(args, kwargs, Tensor, self.value_of), outputs)
        supply = filter(None, values)
        return map_arguments(result, Tensor, lambda tensor: self._hold(tensor, next(supply)))

    def _hold(self, tensor: Tensor, value: Value) -> Tensor:
        if tensor.layout != torch.strided:
            raise refuse("Sparse tensors can't be traced", "Use dense ones, as in Embedding(sparse=False).")
        if self.memory.knows(tensor):  # some shape functions hand back their input
            tensor = self.fakes.make(value.shape, value.dtype, value.device, tensor.stride())
        self.memory.allocate(tensor, value)
        return tensor

    def _record_view(self, op: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        parent = self.memory.find(args[0])
        result = self._shapes.call(op, args, kwargs)
        if op is aten.as_strided.default:
            self.value_of(result)
        elif tensors := leaves_of(result):
            op, args = EXPLICIT.get(op, op), (self.memory.read(parent), *args[1:])
            outputs = [describe(tensor) for tensor in tensors]
            values = self.builder.add(op, args, kwargs, tuple(outputs))
            for tensor, step, value in zip(tensors, steps_of(op, args, outputs), values, strict=True):
                self.memory.derive(tensor, parent, step, value)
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
            why = f"The shape of the result of {target} depends on data", _STATIC_SHAPES
        else:
            why = "The step reads a tensor's value into Python", READS_DATA
        device = next(find(args, Tensor)).device
        args, kwargs = map_call(args, kwargs, Tensor, lambda tensor: self.contents(tensor, *why))
        with tracing.plain_dispatch():
            result = target(*args, **kwargs)
        return map_arguments(result, Tensor, lambda real: self.inline(self.inputs.literal(real).to, device))
