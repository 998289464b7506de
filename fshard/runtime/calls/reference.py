"""Runs a step on one device, for `verify`, and puts back what it changes beyond its arguments."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fshard.capture.call import Traced, locate, replay, trace_call
from fshard.capture.closure.reach import Reach
from fshard.capture.closure.watcher import ClosureWatcher
from fshard.capture.loops import noting_closures
from fshard.capture.reads import reading
from fshard.capture.selections import SELECTED
from fshard.capture.signature import Signature
from fshard.compat.bindings import binding
from fshard.compat.hooks import hooks_of
from fshard.compat.tracing import plain_dispatch
from fshard.ir.graph import Graph, Value, leaves_of, map_call
from fshard.ir.taps import tap
from fshard.manual.linear import SETTLE, SPREAD
from fshard.manual.ops import constrain
from fshard.passes.options import Options
from fshard.runtime.calls.reads import PlannedBatch
from fshard.runtime.tensors.values import gather, local_held, spec_held
from fshard.trees import flatten, flatten_parts, is_packed

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Runner = Callable[[Arguments], Any]

_MARKERS = (SELECTED, SETTLE, SPREAD, constrain)


def tensors_of(tree: object) -> list[Tensor]:
    """Returns a tree's tensors as a trace numbers them."""
    return [x for x in flatten_parts(tree)[0] if isinstance(x, Tensor)]


def copied(tree: Any, change: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    """Returns the tree with new containers, and a new tensor for each distinct one."""
    leaves, structure = flatten(tree)
    copies: dict[int, Tensor] = {}
    for x in leaves:
        if is_packed(x):  # a frozen weight, which only a sharded step could take
            copies[id(x)] = x.clone() if any(map(spec_held, tensors_of(x))) else x
        elif isinstance(x, Tensor) and id(x) not in copies:
            copies[id(x)] = change(x.detach()).requires_grad_(x.requires_grad)
            if hooks := x.requires_grad and hooks_of(x):
                hooks.register(copies[id(x)])
    return structure.unflatten([copies.get(id(x), x) for x in leaves])


def gradients_near(fn: Callable[..., Any]) -> list[tuple[Tensor, Tensor | None]]:
    """Returns the `.grad` of each tensor that a step can reach. Even to prepare a call may replace one."""
    reach = Reach(presume_calls=True)
    reach.walk("", fn)
    return _gradients(reach.seen.values())


def _gradients(items: Iterable[object]) -> list[tuple[Tensor, Tensor | None]]:
    return [(x, x.grad) for x in items if isinstance(x, Tensor) and x.requires_grad and x.is_leaf]


class ClosedOver:
    """The tensors that a traced call closes over, as they are before it runs."""

    def __init__(self, traced: Traced, gradients: Sequence[tuple[Tensor, Tensor | None]]) -> None:
        trace, first = traced.trace, len(traced.signature.leaves)
        tensors: list[Any] = [captured.read() for captured in trace.captured]
        written = [(trace.captured[i - first], tensors[i - first]) for i in trace.written if i >= first]
        self.written = [captured for captured, x in written if captured.read() is x]  # not a new `.grad`
        self.is_sharded = any(map(spec_held, tensors))
        self._saved = [(x, local_held(x).clone()) for _, x in written]
        self._gradients = [*_gradients(tensors), *gradients]
        self._restore_gradients()

    def restore(self) -> None:
        with torch.no_grad():
            for x, saved in self._saved:
                local = local_held(x)
                (local if local.shape == saved.shape else x.resize_(saved.shape)).copy_(saved)
        self._restore_gradients()

    def _restore_gradients(self) -> None:
        for x, gradient in self._gradients:
            if x.grad is not gradient:
                x.grad = gradient


@contextmanager
def same_generators(device: torch.device) -> Iterator[None]:
    """Puts torch's generators back afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield


@contextmanager
def python_state_kept(fn: Callable[..., Any], arguments: Arguments) -> Iterator[None]:
    """Takes back the assignments and the draws of a step that runs eagerly inside."""
    closure = ClosureWatcher([fn, *(x for x in flatten(arguments)[0] if not isinstance(x, Tensor))], ())
    try:
        with closure.watching():
            yield
    finally:
        closure.undo()


class Interpreter:
    """Runs a step's trace op by op, with no rule, rewrite or loop. It draws what the sharded step does."""

    def __init__(self, options: Options, arguments: Arguments, device: torch.device, seed: int) -> None:
        items, structure = flatten_parts(arguments)
        signature = Signature.of(items, structure, options, device.type)
        batch = PlannedBatch(options, [items[position] for position in signature.positions])
        with reading(batch), noting_closures() as closures:
            self._traced = trace_call(options, signature, items, device)
        for closure in reversed(closures if self._traced.trace.advances else ()):
            closure.undo()
        self._fed, self._key = batch.fed(self._traced.trace), torch.tensor(seed, device="cpu")

    def __call__(self, arguments: Arguments) -> Any:
        traced, trace = self._traced, self._traced.trace
        items = flatten_parts(arguments)[0]
        objects = locate(arguments, traced.edited)
        tensors = [items[position] for position in traced.signature.positions]
        tensors += [captured.read() for captured in trace.captured]
        inputs = [*gather(tensors), *self._fed, *trace.literals, self._key]
        with torch.no_grad():
            with plain_dispatch():
                outputs = [x.clone() for x in _run(trace.graph, inputs)]
            for i, final in zip(trace.written, outputs[len(traced.positions) :], strict=True):
                if spec_held(tensors[i]) is None:
                    (
                        tensors[i] if tensors[i].shape == final.shape else tensors[i].resize_(final.shape)
                    ).copy_(final)
        results = list(traced.template)
        for position, output in zip(traced.positions, outputs, strict=False):
            results[position] = output
        returned, edits = traced.structure.unflatten(results)
        replay(objects, traced.edited, edits)
        return returned


def _run(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    known = {value: x.to(value.device) for value, x in zip(graph.inputs, inputs, strict=False)}
    ops = [op for op in graph.ops if op.target is not tap]
    reads = Counter([*graph.outputs, *(value for op in ops for value in op.inputs)])
    for op in ops:
        args, kwargs = map_call(op.args, op.kwargs, Value, lambda value: known[value].contiguous())
        result = args[0] if op.target in _MARKERS else binding(op.target, args)(*args, **kwargs)
        known.update((value, x) for value, x in zip(op.outputs, leaves_of(result), strict=False) if value)
        reads.subtract(op.inputs)
        for value in {value for value in op.inputs if not reads[value]}:
            del known[value]
    return [known[value] for value in graph.outputs]
