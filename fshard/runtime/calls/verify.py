"""Runs a call sharded and on one device, both on copies of its arguments, and compares the results.

Every rank runs the whole step for itself, and so also checks its own copy of each replicated result.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.capture.loops import noting_closures
from fshard.capture.quantized import layers_as_traced
from fshard.errors import FshardError, MeshError, TraceError
from fshard.ir.builder import draws
from fshard.ir.random import UNIFORM
from fshard.manual import ops
from fshard.passes.options import Options
from fshard.passes.pipeline import Scheduled
from fshard.runtime.calls.differences import (
    Comparison,
    Difference,
    Entry,
    Precision,
    Report,
    disturbed,
    worst,
)
from fshard.runtime.calls.dispatch import Prepared
from fshard.runtime.calls.journal import muted
from fshard.runtime.calls.reference import (
    Arguments,
    ClosedOver,
    Interpreter,
    Runner,
    copied,
    gradients_near,
    python_state_kept,
    same_generators,
    tensors_of,
)
from fshard.runtime.calls.shard_map import on_whole_values
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.ranks.control import all_or_none
from fshard.runtime.tensors.values import gather, is_donated
from fshard.trees import flatten, flatten_parts

_WHAT = "verify()"
_PAIRS = 3  # of runs with opposite disturbances, at most
_TF32_EPS = 2.0**-10

Outcome = dict[str, Entry]


class _Way(NamedTuple):
    """A way to run the step on whole values."""

    runner: Callable[[], Runner]
    is_eager: bool
    alone: bool = True  # or else the bodies of `shard_map` run between the ranks
    note: str = ""


def verify(
    options: Options,
    comm: Communicator,
    arguments: Arguments,
    prepare: Callable[[Arguments], Prepared],
    run: Callable[[Prepared, Arguments], Any],
) -> Report:
    """Returns the report for a step, whose calls are a `prepare` and then a `run`."""
    gradients = gradients_near(options.fn)
    with muted():
        with same_generators(comm.device), noting_closures() as closures:
            if any(map(is_donated, tensors_of(arguments))):
                prepare(arguments)  # which names it
            own = copied(arguments)
            prepared = prepare(own)
        scheduled = prepared.entry.scheduled
        for closure in reversed(closures if scheduled.traced.trace.advances else ()):
            if iterators := closure.reads.iterators():
                raise TraceError(
                    f"verify runs the step more than once, but it takes items from {iterators[0]}. Call "
                    "next() outside the step."
                )
            closure.undo()
        verifier = _Verifier(options, comm, scheduled, arguments, ClosedOver(scheduled.traced, gradients))
        return verifier.report(verifier.outcome(partial(run, prepared), own, nullcontext()), prepared.seed)


class _Verifier:
    def __init__(
        self,
        options: Options,
        comm: Communicator,
        scheduled: Scheduled,
        arguments: Arguments,
        closed: ClosedOver,
    ) -> None:
        self._options, self._comm, self._scheduled = options, comm, scheduled
        self._closed, self._precision = closed, _precision(scheduled, comm.device)
        self._ops = scheduled.traced.trace.graph.ops
        self._maps = any(op.target in (ops.enter, ops.leave) for op in self._ops)
        leaves, structure = flatten(arguments)
        wholes = dict(zip(map(id, leaves), gather(leaves), strict=True))
        for x in leaves:
            if isinstance(x, Tensor) and x.requires_grad and wholes[id(x)] is not x:
                wholes[id(x)].requires_grad_()
        self._whole: Arguments = structure.unflatten([wholes[id(x)] for x in leaves])

    def report(self, sharded: Outcome, seed: int) -> Report:
        way, runner, expected = self._reference(seed)
        missing = Entry("nothing")
        paths = [*sharded, *(path for path in expected if path.startswith("result") and path not in sharded)]
        comparisons = {
            path: Comparison(
                path, sharded.get(path, missing).value, expected.get(path, missing), self._precision
            )
            for path in paths
        }
        del sharded
        for pair in range(_PAIRS + 1):
            own = [comparison.difference() for comparison in comparisons.values()]
            self._comm.control.agree(_WHAT, paths)
            differences: list[Difference] = self._comm.control.reduce(own, worst, _WHAT)
            if pair == _PAIRS or (pair and all(each.excess <= 1 or each.detail for each in differences)):
                break
            for sign in (1, -1):
                generator = torch.Generator(self._comm.device)
                generator.manual_seed(pair)
                change = partial(disturbed, size=sign * self._precision.disturbance, generator=generator)
                with suppress(Exception):  # the step may check its data, which are now a little off
                    other = self._whole_outcome(way, runner, change)
                    for path, comparison in comparisons.items():
                        comparison.see_disturbed(other.get(path))
        differences.sort(key=lambda each: (-each.excess, -each.largest))
        return Report(tuple(differences), tuple(self._notes(way, bool(Report(tuple(differences))))))

    def _notes(self, way: _Way, agrees: bool) -> Iterator[str]:
        if way.note:
            yield way.note
        if self._maps and way.alone and not agrees:
            yield "On one device a shard_map's axes each have size 1, so its body must not assume another."
        if any(map(draws, self._ops)) and not agrees:
            yield "The dropout in fused attention draws other values on each mesh. Verify with it turned off."

    def _ways(self, seed: int) -> Iterator[_Way]:
        """Yields the most independent of fshard first."""
        fn, device = self._options.fn, self._comm.device

        def eager() -> Runner:
            return lambda arguments: fn(*arguments[0], **arguments[1])

        def interpreter() -> Runner:
            return Interpreter(self._options, self._whole, device, seed)

        is_random = self._scheduled.traced.trace.random or any(op.target is UNIFORM for op in self._ops)
        if not (is_random or self._closed.is_sharded):
            yield _Way(eager, is_eager=True)
        why = "draws random values" if is_random else "does not run in eager torch"
        yield _Way(
            interpreter, is_eager=False, note=f"The step {why}, so one device ran its trace, op by op."
        )
        if self._maps and not is_random:
            note = "A shard_map does not run on axes of size 1, so its body ran between the ranks, unchecked."
            yield _Way(eager, is_eager=True, alone=False, note=note)

    def _reference(self, seed: int) -> tuple[_Way, Runner, Outcome]:
        """Returns the first way that works on all ranks, and its outcome."""
        errors = []
        for way in self._ways(seed):
            try:
                with all_or_none(self._comm.control, _WHAT):
                    with on_whole_values(way.alone), same_generators(self._comm.device):
                        runner = way.runner()
                    return way, runner, self._whole_outcome(way, runner, torch.clone)
            except Exception as error:
                if isinstance(error, MeshError) and not self._maps:
                    raise
                errors.append(error)
        raise FshardError(f"verify could not run the step on one device: {errors[0]!r}") from errors[0]

    def _whole_outcome(self, way: _Way, runner: Runner, change: Callable[[Tensor], Tensor]) -> Outcome:
        before = copied(self._whole, lambda x: change(x.to(self._comm.device)))
        arguments = copied(before) if self._scheduled.traced.trace.written else copied(before, lambda x: x)
        kept = python_state_kept(self._options.fn, arguments) if way.is_eager else nullcontext()
        with on_whole_values(way.alone):
            return self.outcome(runner, arguments, kept, before)

    def outcome(
        self, runner: Runner, arguments: Arguments, kept: AbstractContextManager[None], before: object = ()
    ) -> Outcome:
        """Runs the step. Returns, whole and by path, its results and what it has changed in place."""
        traced, tensors = self._scheduled.traced, tensors_of(before)
        given = tensors_of(arguments)
        try:
            with same_generators(self._comm.device), kept, layers_as_traced():
                result = runner(arguments)
                closed = copied(gather([captured.read() for captured in self._closed.written]))
        finally:
            self._closed.restore()
        outcome, successors = Outcome(), iter(self._scheduled.assignment.successors)
        leaves, structure = flatten_parts(gather(result))
        for path, leaf in zip(structure.paths(), leaves, strict=True):
            i = next(successors, None) if isinstance(leaf, Tensor) else None
            old = tensors[i] if i is not None and i < len(tensors) else None
            outcome[".".join(("result", *path))] = Entry(leaf, old)
        written = [i for i in traced.trace.written if i < len(given) and not is_donated(given[i])]
        for i, x in zip(written, gather([given[i] for i in written]), strict=True):
            leaf = traced.signature.leaves[i]
            outcome[f"argument {self._options.name(leaf.arg, leaf.keys)}"] = Entry(
                x, tensors[i] if tensors else None
            )
        if traced.edited:  # its containers have other leaves now
            leaves, structure = flatten_parts(arguments)
            known = set(map(id, given))
            for path, leaf in zip(structure.paths(), leaves, strict=True):
                if id(leaf) not in known:
                    outcome[f"argument {'.'.join(path[1:])}"] = Entry(gather(leaf))
        for k, (captured, x) in enumerate(zip(self._closed.written, closed, strict=True)):
            name = f"closed-over {captured.name}"
            outcome[f"{name} ({k})" if name in outcome else name] = Entry(x)
        return outcome


def _precision(scheduled: Scheduled, device: torch.device) -> Precision:
    graph = scheduled.traced.trace.graph
    dtypes = {value.dtype for op in graph.ops for value in op.results}
    dtypes.update(unit.reduce_dtype for unit in scheduled.assignment.units if unit.reduce_dtype)
    rounding = [
        torch.finfo(x).eps for x in dtypes if (x.is_floating_point and x.itemsize > 1) or x.is_complex
    ]
    if device.type == "cuda" and torch.float32 in dtypes:
        convolves = any(op.target is torch.ops.aten.convolution.default for op in graph.ops)
        if torch.backends.cuda.matmul.fp32_precision == "tf32" or convolves:
            rounding.append(_TF32_EPS)
    return Precision(max(rounding, default=torch.finfo(torch.float64).eps))
