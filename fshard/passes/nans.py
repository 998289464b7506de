"""Adds the probes of `check_nans` to a trace, before any rewrite hides the ops that the user wrote.

One function of torch's may make a NaN and mask it again, as the gradient of a norm does at zero. So a value
raises the alarm only if it leaves the call that made it. The values inside are probed just to find the op.
"""

import linecache
from collections.abc import Iterator
from dataclasses import replace

from fshard.capture.call import Traced
from fshard.capture.signature import StepFunction
from fshard.compat.ops import is_op, is_view, op_name, schema_of
from fshard.ir.graph import Graph, Op, Origin, Phase, Value
from fshard.ir.loops import END, TOTAL
from fshard.ir.taps import Probe, Reading, Site, tap, tap_op
from fshard.passes.annotate import with_phases

# These only move or convert their operands' elements.
_COPIES = frozenset(
    {
        *("_to_copy", "clone", "cat", "stack", "pick", "carry", "carry_on"),
        *("enter", "leave", "constrain", "settle", "spread", "selected"),
    }
)
_PHASES = {Phase.FORWARD: "the forward pass", Phase.UPDATE: "the update"}


def with_probes(traced: Traced, function: StepFunction) -> Traced:
    """Returns the call with a probe on each input, and after each op that could make a NaN."""
    graph = traced.trace.graph
    probes, leaving = _Probes(), _leaving(graph)
    for value, name in zip(graph.inputs, _input_names(traced, function), strict=False):
        if _can_be_nan(value):
            probes.add(value, Origin(), Probe(f"A NaN came into the step with {name}.", alarms=False), None)
    totals: list[tuple[Op, Origin]] = []  # which exist only once their loop has ended
    for op, phased in zip(graph.ops, with_phases(graph).ops, strict=True):
        probes.append(op)
        if op.target is TOTAL:
            totals.append((op, phased.origin))
        elif op.target is END:
            for total, origin in totals:
                probes.follow(total, origin, set(total.results))
            totals = []
        else:
            probes.follow(op, phased.origin, leaving)
    return replace(traced, trace=replace(traced.trace, graph=replace(graph, ops=tuple(probes.ops))))


class _Probes:
    """The ops so far, with their probes."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._taps = 0
        # For each value, the quiet probes that a NaN in it may come from, with their calls if any.
        self._sources: dict[Value, dict[int, int | None]] = {}

    def append(self, op: Op) -> None:
        self.ops.append(op.but(origin=op.origin._replace(call=None)))
        self._taps += op.target is tap

    def add(self, value: Value, origin: Origin, probe: Probe, call: int | None) -> None:
        self._sources[value] = {} if probe.alarms else {self._taps: call}
        self.append(tap_op(value, None, Site(purpose=probe), Reading(shows=False), origin))

    def follow(self, op: Op, phased: Origin, leaving: set[Value]) -> None:
        """Probes the op's results, unless they are copies of what has been probed."""
        sources = {k: call for value in op.inputs for k, call in self._sources.get(value, {}).items()}
        copies = is_view(op.target) or (is_op(op.target) and schema_of(op.target).name in _COPIES)
        for value in filter(_can_be_nan, op.results):
            if copies and (value not in leaving or all(call is None for call in sources.values())):
                self._sources[value] = sources
            else:
                probe = Probe(_blame(op, phased), value in leaving, tuple(sources))
                self.add(value, op.origin, probe, _call_of(op))


def _can_be_nan(value: Value) -> bool:
    return value.dtype.is_floating_point or value.dtype.is_complex


def _call_of(op: Op) -> int:
    return op.origin.call.number if op.origin.call else 0


def _leaving(graph: Graph) -> set[Value]:
    """Returns the values that another call reads. What a function saves for its backward pass stays in it."""
    makers = {value: op for op in graph.ops for value in op.results}
    leaving = set(graph.outputs)
    for op in graph.ops:
        for value in op.inputs:
            maker = makers.get(value, op)
            is_saved = op.origin.backward and not maker.origin.backward
            if op.target is tap or (_call_of(maker) != _call_of(op) and not is_saved):
                leaving.add(value)
    return leaving


def _input_names(traced: Traced, function: StepFunction) -> Iterator[str]:
    trace = traced.trace
    yield from (f"the argument {function.name(leaf.arg, leaf.keys)}" for leaf in traced.signature.leaves)
    yield from (f"the closed-over tensor {captured.name}" for captured in trace.captured)
    yield from ["a tensor that it selects from its batch"] * len(trace.fed)
    yield from ["a tensor that it builds from Python data"] * len(trace.literals)


def _blame(op: Op, origin: Origin) -> str:
    call, phase = origin.call, _PHASES.get(origin.phase, "the backward pass")
    if op.target is TOTAL:
        return f"The sum over accumulate's microbatches made a NaN, at {origin.source}."
    if call is None:
        return f"{op_name(op.target)} made a NaN in {phase}, at {origin.source}."
    node, module = (
        f" of {call.node}" * bool(call.node),
        f", in the module {origin.module}" * bool(origin.module),
    )
    code = linecache.getline(call.file, call.line).strip()
    where = f"at {call.file}:{call.line}" + (f":\n    {code}" if code else ".")
    return f"{call.op} made a NaN in {phase}{node}{module}, {where}"
