"""Numbers a trace's taps, and keeps them out of propagation, so that they change no other op's layouts."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from fshard.capture.selections import SELECTED
from fshard.capture.signature import compared_by_contents
from fshard.errors import TraceError
from fshard.ir import WHOLE, Layout, Pending
from fshard.ir.builder import twin
from fshard.ir.effects import Effect
from fshard.ir.graph import Graph, Op, Value
from fshard.ir.loops import BEGIN, END
from fshard.ir.taps import Purpose, Shown, Site, tap, tap_op
from fshard.ir.trace import Change, Trace
from fshard.passes.propagate import Choice, Execution, Placed
from fshard.passes.propagate.flat import analyse

_NO_DIMENSION = -1


@dataclass(frozen=True)
class _Tapped(Trace):
    purposes: tuple[Purpose, ...] = ()


def purposes_in(trace: Trace) -> Sequence[Purpose]:
    """Returns what each of the trace's taps is for, by the number of its site."""
    return trace.purposes if isinstance(trace, _Tapped) else ()


def with_taps_listed(trace: Trace, arguments: Sequence[object]) -> Trace:
    """Returns the trace with each tap numbered and given its loop's trip, and its purpose in a table."""
    ops: list[Op] = []
    purposes: list[Purpose] = []
    trip = None
    for op in trace.graph.ops:
        trip = op.results[0] if op.target is BEGIN else None if op.target is END else trip
        if op.target is tap:
            x, _, site, reading = op.args
            ops.append(tap_op(x, trip, Site(len(purposes)), reading, op.origin))
            purposes.append(site.purpose)
        else:
            ops.append(op)
    if not purposes:
        return trace
    callbacks = dict.fromkeys(x.callback for x in purposes if isinstance(x, Shown))
    by_contents = {id(x) for item in arguments for x in compared_by_contents(item)}
    for callback in callbacks:
        callback.variables.keep_rebound()
        for owner in callback.owners:
            if id(owner) in by_contents:
                raise TraceError(
                    f"The callback at {callback.source} is, or is bound to, a {type(owner).__name__} among "
                    "the step's arguments. Calls and ranks compare that by its contents, which a callback "
                    "changes on rank 0 alone. Close over it, or pass one of its methods as the argument, "
                    "such as `logger.__call__`."
                )
    guarded = trace.change

    def change() -> Change | None:
        return guarded() or next((Change(x) for each in callbacks if (x := each.rebound()) is not None), None)

    tapped = replace(trace, graph=replace(trace.graph, ops=tuple(ops)), change=change)
    return _Tapped(**vars(tapped), purposes=tuple(purposes))


def around_taps(graph: Graph, propagate: Callable[[Graph], Placed]) -> Placed:
    """Propagates the graph without its taps, and then has each read its value as that lies."""
    tapped = {op.args[0] for op in graph.ops if op.target is tap}
    if not tapped:
        return propagate(graph)
    others = [op for op in graph.ops if op.target is not tap]
    tapped.difference_update([None], graph.inputs)
    unread = tapped.difference(graph.outputs, *(op.inputs for op in others))
    while True:
        placed = propagate(replace(graph, ops=_stand_ins(graph.ops, unread)))
        if not (lost := tapped - placed.layouts().keys()):  # a decomposition may not read all its operands
            return _with_taps(placed, graph.ops)
        assert unread.isdisjoint(lost)
        unread |= lost


def _stand_ins(ops: Sequence[Op], unread: Collection[Value]) -> tuple[Op, ...]:
    """Returns the ops without taps. A marker that takes any layout keeps the `unread` values alive."""
    return tuple(
        Op(SELECTED, (op.args[0], _NO_DIMENSION, False), {}, (twin(op.args[0]),), op.origin, Effect.NOTES)
        if op.target is tap
        else op
        for op in ops
        if op.target is not tap or op.args[0] in unread
    )


def _with_taps(placed: Placed, traced: Sequence[Op]) -> Placed:
    """Puts the taps back among the ops, some of which have been replaced by others with their results."""
    layouts, homes = placed.layouts(), analyse(placed.graph, placed.inputs, placed.outputs).home
    positions = {key: k for k, op in enumerate(traced) for key in (op, *op.results)}
    waiting = deque((k, op) for k, op in enumerate(traced) if op.target is tap)
    choices: dict[Op, Choice] = {}

    def put_back(before: int) -> None:
        while waiting and waiting[0][0] < before:
            op = waiting.popleft()[1]
            x, trip, site, reading = op.args
            layout = x and _layout_read(x, layouts[x], homes.get(x), reading.shows)
            reading = replace(reading, section=op.origin.section, shape=x.shape if x else (), layout=layout)
            op = tap_op(x, trip, site, reading, op.origin)
            inputs = tuple(layout if value is x else layouts[value] for value in op.inputs)
            choices[op] = Choice(Execution.AS_TRACED, inputs, ())

    for op in placed.graph.ops:
        if op.effect is not Effect.NOTES:
            put_back(max(positions.get(key, 0) for key in (op, *op.results)))
            choices[op] = placed.choices[op]
    put_back(len(traced))
    return replace(placed, graph=replace(placed.graph, ops=tuple(choices)), choices=choices)


def _layout_read(x: Value, made: Layout, home: Layout | None, shows: bool) -> Layout:
    """A pending sum is reduced first: a gradient into its slot, so that no rank holds all of it.

    A probe looks at each rank's own terms, except in a single number, where infinities may cancel.
    """
    if not made.pending_axes or not (shows or x.numel == 1):
        return made
    if home is not None and x.numel > 1 and all(s is WHOLE or s == Pending() for s in made.states):
        return home
    return Layout(tuple(WHOLE if isinstance(state, Pending) else state for state in made.states))
