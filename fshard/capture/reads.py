"""Answers a step's questions about its batch while it is traced, and keeps them for later calls to ask.

A step *reads* when it takes a value into Python, or makes a tensor whose shape depends on data. If the
operands come from the batch and constants alone, the ops that lead to them are run on the real batch. The
trace then holds for every batch that gives the same answer. The answer is only what Python saw: a truth
value, a number, or a shape. The tensors that have that shape are *fed* to the graph, as inputs. In a trace
with symbolic sizes, such shapes and ints are symbols too.
"""

import hashlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fshard.capture.advice import remedy_for_read
from fshard.capture.constants import Constants, run_ops
from fshard.capture.inputs import Inputs
from fshard.capture.origins import refuse
from fshard.compat.fakes import is_fake
from fshard.compat.ops import Target, aten_op, is_op, op_name, schema_of
from fshard.compat.tracing import plain_dispatch
from fshard.errors import TraceError
from fshard.ir.builder import Builder, draws
from fshard.ir.effects import Effect
from fshard.ir.graph import Graph, Op, Value, find, leaves_of, map_arguments, map_call
from fshard.ir.sizes import Size, current_symbols
from fshard.ir.trace import Captured, Leaf, Read

aten = torch.ops.aten

_COUNTING, _MOST_COUNTS = (aten_op("_local_scalar_dense.default"), Tensor.item, Tensor.tolist), 32
_ONLY_THE_BATCH = "Only what is computed from the batch and constants can be read."
_ON_META = "Pass real values: the plan depends on them."


class Source(Protocol):
    """The real tensors of the call that is being traced, by their number among its leaves."""

    def name(self, leaf: Leaf) -> str: ...

    def is_parameter(self, leaf: Leaf) -> bool: ...

    def has_values(self, index: int) -> bool: ...

    def whole(self, index: int) -> Tensor:
        """Returns all of a leaf, on the CPU. It may communicate."""


_source: ContextVar[Source | None] = ContextVar("source", default=None)


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Lets the traces made inside read the batch of `source`."""
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)


class Why(NamedTuple):
    """What to say if a read is refused."""

    problem: str
    remedy: str


def answer_of(result: Any, only_shapes: bool) -> Hashable:
    """Returns a key that is equal for two results that Python could not tell apart."""
    if isinstance(result, Value):
        return result.shape
    if isinstance(result, Tensor):
        return tuple(result.shape) if only_shapes else (tuple(result.shape), _digest_of(result))
    if isinstance(result, (list, tuple)):
        return tuple([answer_of(part, only_shapes) for part in result])
    return result if type(result) in (int, Size) else repr(result)  # NaN equals itself, -0.0 is not 0.0


def _fed_value(real: Tensor, call: Op, code: bytes, device: torch.device) -> Value:
    """Returns the graph's input for a tensor whose shape depends on the batch. Equal sizes share a symbol."""
    shape = [*real.shape]
    if symbols := current_symbols():
        stop = 1 if call.target is aten.nonzero.default else None
        shape[:stop] = [symbols.new(size, (code, size)) for size in shape[:stop]]
    return Value(tuple(shape), real.dtype, device)


def _with_symbols(result: Any, source: Hashable) -> Any:
    """Returns an int, or nested lists of them, with a symbol for each if the trace is symbolic."""
    if isinstance(result, list):
        return [_with_symbols(part, (source, k)) for k, part in enumerate(result)]
    return symbols.new(result, source) if (symbols := current_symbols()) else result


def _are_counts(call: Op, result: Any) -> bool:
    """Returns whether the call gives a few ints. `int()` gives no symbolic one, whatever it is handed."""
    parts = leaves_of(result)
    return call.target in _COUNTING and len(parts) <= _MOST_COUNTS and all(type(x) is int for x in parts)


def _digest_of(x: Tensor) -> bytes:
    plain = x.resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format)
    return hashlib.blake2b(plain.view(torch.uint8).numpy().data, digest_size=16).digest()


def _code(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


class _Made(NamedTuple):
    """A read, with what a repeat of it returns and what a refusal of it says."""

    read: Read
    result: Any
    refusal: str  # the problem and the user's line
    remedy: str


class Reader:
    """The reads of one run of a step. Until `allow` is called, it refuses all."""

    def __init__(self, builder: Builder, constants: Constants, inputs: Inputs) -> None:
        self._builder, self._constants, self._inputs = builder, constants, inputs
        self._source: Source | None = None
        self._leaves: dict[Value, tuple[int, Leaf]] = {}
        self._made: dict[bytes, _Made] = {}
        self._real: dict[Value, Tensor] = {}
        self._codes: dict[Value, bytes] = {}  # equal, in any trace, for values that are computed alike
        self._lent: list[tuple[Tensor, Hashable, TraceError]] = []
        self.fed: list[Value] = []

    def allow(self, values: Sequence[Value], leaves: Sequence[Leaf]) -> None:
        """Lets the step read these arguments, if the call has real ones."""
        self._source, self._leaves = _source.get(), dict(zip(values, enumerate(leaves), strict=True))

    def has_fed(self, target: Target, operand: Value) -> bool:
        """Returns whether the step has already read the shape of `target(operand)`."""
        calls = (made.read.ops[-1] for made in self._made.values())
        return any(call.target is target and call.inputs == (operand,) for call in calls)

    def ask(self, call: Op, why: Why, feed_to: torch.device | None = None) -> Any:
        """Returns the real result of a call on values. With `feed_to`, each tensor in it is a new input."""
        if self._source is None or remedy_for_read():
            raise refuse(why.problem, remedy_for_read() or why.remedy)
        ops, roots = self._slice(call.inputs)
        for op in () if any(map(self._obstacle, roots)) else ops:
            if cause := _needs_the_program(op):
                raise refuse(why.problem, _depends_on(cause, why.remedy))
        read = self._with_roots(Read((*ops, call)), roots, why)
        with plain_dispatch():
            for op in ops:
                self._codes.update((x, _code(self._code_of(op), k)) for k, x in enumerate(op.outputs) if x)
            code = _code(self._code_of(call), feed_to is None)
            if code in self._made:
                return map_arguments(self._made[code].result, Value, lambda x: x)  # in new lists
            for value, index in read.leaves.items():
                self._real[value] = self._source.whole(index)
            self._real |= {value: get().detach().cpu() for value, get in read.closed.items()}
            self._real |= read.literals
            result = run_ops(read.ops, self._real)
            if counts := _are_counts(call, result):
                result = _with_symbols(result, code)
            fed: list[Value] = []
            if feed_to is not None:
                reals = find([result], Tensor)
                result = map_arguments(result, Tensor, lambda real: _fed_value(real, call, code, feed_to))
                fed = find([result], Value)
                self._real.update(zip(fed, reals, strict=True))
                self._codes.update((value, _code(code, k)) for k, value in enumerate(fed))
                self.fed += fed
            answer, counts = answer_of(result, feed_to is not None), counts or bool(fed)
        read = replace(
            read, source=call.origin.source, code=code, answer=answer, counts=counts, fed=tuple(fed)
        )
        self._made[code] = _Made(read, result, str(refuse(why.problem, "")), why.remedy)
        return map_arguments(result, Value, lambda x: x)

    def can_read(self, value: Value) -> bool:
        """Returns whether the value depends only on the batch and constants."""
        return self._source is not None and not any(map(self._obstacle, self._slice([value])[1]))

    def lend(self, copy: Tensor) -> None:
        """Notes that the step has the memory of a tensor's copy. A write to it would miss the tensor."""
        problem = "The step writes to the array that it takes from a tensor"
        self._lent.append((copy, answer_of(copy, False), refuse(problem, "Write to a copy of the array.")))

    def closed_over(self) -> set[Value]:
        """Returns the closed-over tensors that the reads need."""
        return {value for made in self._made.values() for value in made.read.closed}

    def outline(self) -> list[object]:
        """Returns what is equal for two runs that read the same."""
        return [(code, made.read.answer) for code, made in self._made.items()]

    def finish(self, captured: Mapping[Value, Captured], written: Collection[Value]) -> tuple[Read, ...]:
        """Returns the reads in order. Refuses those of closed-over tensors that the step has `written`."""
        for copy, before, error in self._lent:
            if answer_of(copy, False) != before:
                raise error
        reads = []
        for made in self._made.values():
            for value in made.read.closed:
                if value in written:
                    raise _refusal(made, f"{captured[value].name}, which the step writes to")
            reads.append(replace(made.read, closed={x: captured[x].read for x in made.read.closed}))
        return tuple(reads)

    def refuse_state(
        self, graph: Graph, paths: Sequence[tuple[str, ...]], finals: Mapping[Value, Value]
    ) -> None:
        """Refuses the reads of arguments that the step advances, which would differ on every call.

        `paths` are those of the results, and `finals` has the last value of each input that is written to.
        """
        if self._source is None or not self._made:
            return
        leaves = {value: leaf for value, (_, leaf) in self._leaves.items()}
        parameters = {value for value, leaf in leaves.items() if self._source.is_parameter(leaf)}
        state = _State(graph, leaves, dict(zip(paths, graph.outputs, strict=False)), finals, parameters)
        first = {value: made for made in reversed(self._made.values()) for value in made.read.leaves}
        for value, made in first.items():
            if state.is_advanced(value):
                raise _refusal(made, f"{self._source.name(leaves[value])}, which the step advances")

    def _slice(self, wanted: Iterable[Value]) -> tuple[list[Op], list[Value]]:
        """Returns the ops that lead to the values, in order, and the graph's inputs that they start from."""
        ops: list[Op] = []
        roots: list[Value] = []
        done: set[Value] = set()
        pending = list(wanted)
        while pending:
            top = pending[-1]
            if top in done:
                pending.pop()
            elif (op := self._producer(top)) is None:
                roots.append(top)
                done.add(top)
            elif missing := [x for x in op.inputs if x not in done]:
                pending += missing
            else:
                ops.append(op)
                done.update(op.results)
        return ops, roots

    def _producer(self, value: Value) -> Op | None:
        """Returns the op that makes a value: if it can, one that needs no mesh and no random key."""
        if (op := self._builder.producers.get(value)) is None:
            return None
        if (outcome := self._constants.certain(op)) is not None:
            return Op(aten.full.default, (list(op.results[0].shape), outcome), {}, op.outputs)
        if _own_name(op) == "constrain":
            return Op(aten.alias.default, op.args[:1], {}, op.outputs)
        return op

    def _obstacle(self, root: Value) -> str | None:
        """Returns the name of an input that must not be read."""
        assert self._source is not None
        if root in self._codes or root in self._inputs.literals or root in self._inputs.numbers:
            return None
        if root in self._leaves:
            leaf = self._leaves[root][1]
            return f"the parameter {self._source.name(leaf)}" if self._source.is_parameter(leaf) else None
        if root is self._inputs.key:
            return "a random draw"
        item = next((item for item in self._inputs.closed.values() if item.value is root), None)
        if item is None or is_fake(item.tensor):
            return "a tensor that has no values until the step runs"
        learned = item.tensor.requires_grad
        return f"a closed-over tensor that requires grad, first used at {item.source}" if learned else None

    def _with_roots(self, read: Read, roots: Sequence[Value], why: Why) -> Read:
        """Returns the read with where each of its inputs comes from, and gives those their codes."""
        assert self._source is not None
        if causes := list(filter(None, map(self._obstacle, roots))):
            cause = next((cause for cause in causes if cause.startswith("the parameter")), causes[0])
            raise refuse(why.problem, _depends_on(cause, why.remedy))
        tensors = {item.value: item.tensor for item in self._inputs.closed.values()}
        leaves, closed, literals = {}, {}, {}
        with plain_dispatch():
            for root in roots:
                literal = self._inputs.literals.get(root, self._inputs.numbers.get(root))
                if root in self._leaves:
                    leaves[root], leaf = self._leaves[root]
                    if not self._source.has_values(leaves[root]):
                        raise _on_meta(why, self._source.name(leaf))
                    self._codes[root] = _code("leaf", leaves[root])
                elif literal is not None:
                    literals[root] = literal.cpu()
                    self._codes[root] = _code(root.dtype, answer_of(literals[root], False))
                elif root in tensors:
                    if tensors[root].is_meta:
                        raise _on_meta(why, "a closed-over tensor")
                    closed[root] = tensors[root].detach
                    self._codes[root] = _code("closed", list(tensors).index(root))
        return replace(read, leaves=leaves, closed=closed, literals=literals)

    def _code_of(self, op: Op) -> bytes:
        args, kwargs = map_call(op.args, op.kwargs, Value, self._codes.__getitem__)
        return _code(op_name(op.target), map_call(args, kwargs, torch.device, lambda _: None))


def _own_name(op: Op) -> str | None:
    return (
        schema_of(op.target).name if is_op(op.target) and schema_of(op.target).namespace == "fshard" else None
    )


def _needs_the_program(op: Op) -> str | None:
    """Returns the name of an op's results, if only the step's program may compute them."""
    if draws(op):
        return "a random draw"
    if op.effect is Effect.COMMUNICATES or _own_name(op) in ("enter", "leave"):
        return "a value inside shard_map"
    return f"{op_name(op.target)}, which is not declared pure" if op.effect is Effect.UNKNOWN else None


def _depends_on(cause: str, remedy: str) -> str:
    return f"It depends on {cause}. {_ONLY_THE_BATCH} {remedy}"


def _refusal(made: _Made, cause: str) -> TraceError:
    return TraceError(made.refusal + _depends_on(cause, made.remedy))


def _on_meta(why: Why, name: str) -> TraceError:
    return refuse(why.problem, f"It depends on {name}, which is on the meta device. {_ON_META}")


class _State(NamedTuple):
    """Tells a step's state from its batch, both of which are arguments."""

    graph: Graph
    leaves: Mapping[Value, Leaf]
    results: Mapping[tuple[str, ...], Value]  # by path
    finals: Mapping[Value, Value]
    parameters: Collection[Value]

    def is_advanced(self, value: Value) -> bool:
        """Returns whether the step makes the leaf's next value. A batch may be edited, or returned."""
        leaf = self.leaves[value]
        if value in self.finals:
            return not leaf.shape or not self._inputs_of(self.finals[value]).isdisjoint(self.parameters)
        for path, result in self.results.items():
            if result is value or not _alike(result, value):
                continue
            if not leaf.keys:  # a counter
                if not leaf.shape and self._inputs_of(result) & self.leaves.keys() == {value}:
                    return True
            elif path[-len(leaf.keys) :] == leaf.keys and self._returns(leaf.arg, path[: -len(leaf.keys)]):
                inputs = self._inputs_of(result)
                learns = not inputs.isdisjoint(self.parameters) or self._is_named_as_a_parameter(leaf)
                if value in inputs and (learns or not leaf.shape):
                    return True
        return False

    def _is_named_as_a_parameter(self, leaf: Leaf) -> bool:
        others = map(self.leaves.__getitem__, self.parameters)
        return any(x.shape == leaf.shape and f".{leaf.path}".endswith(f".{x.path}") for x in others)

    def _returns(self, argument: int | str, prefix: tuple[str, ...]) -> bool:
        """Returns whether a part of the result, at `prefix`, is shaped as the whole argument."""
        return bool(prefix) and all(
            _alike(self.results.get((*prefix, *leaf.keys)), value)
            for value, leaf in self.leaves.items()
            if leaf.arg == argument
        )

    def _inputs_of(self, value: Value) -> set[Value]:
        needed = {value}
        for op in reversed(self.graph.ops):
            if not needed.isdisjoint(op.results):
                needed.update(op.inputs)
        return needed


def _alike(one: Value | None, other: Value) -> bool:
    return one is not None and (one.shape, one.dtype) == (other.shape, other.dtype)
