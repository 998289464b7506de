"""Notes on each op of a traced graph what later passes need to know: its effect, phase, section and salt."""

from collections.abc import Container
from dataclasses import replace

from fshard.compat.ops import Target
from fshard.ir.builder import draws, live_ops
from fshard.ir.effects import Effect, is_seeded
from fshard.ir.graph import Graph, Op, Phase, Value
from fshard.ir.loops import BEGIN, END


def with_ruled_ops_pure(graph: Graph, ruled: Container[Target]) -> Graph:
    """Returns the graph in which custom ops that have a rule are pure, unless they say that they draw.

    A rule lets every rank run the op on its own piece, which is right only for an op with no effect.
    """
    pure = {
        op
        for op in graph.ops
        if op.effect is Effect.UNKNOWN and op.target in ruled and not is_seeded(op.target)
    }
    if not pure:
        return graph
    ops = [op.but(effect=Effect.PURE) if op in pure else op for op in graph.ops]
    return replace(graph, ops=tuple(live_ops(ops, graph.outputs)))


def with_sections(graph: Graph) -> Graph:
    """Returns the graph with the section of each op: before, in or after each loop."""
    section, ops = 0, []
    for op in graph.ops:
        section += op.target is BEGIN
        ops.append(op.but(origin=op.origin._replace(section=section)) if section else op)
        section += op.target is END
    return replace(graph, ops=tuple(ops))


def with_salts(graph: Graph) -> Graph:
    """Returns the graph with its drawing ops numbered. Every later pass, and rank, keeps the number.

    In a loop it is that of the first trip. Those of the later trips are left out.
    """
    salt, later_trips, ops = 0, 0, []
    for op in graph.ops:
        if op.target is BEGIN:
            later_trips = (op.args[0] - 1) * op.args[1]
        ops.append(op.but(origin=op.origin._replace(salt=salt)) if draws(op) else op)
        salt += later_trips if op.target is END else draws(op)
    return replace(graph, ops=tuple(ops))


def with_phases(graph: Graph) -> Graph:
    """Returns the graph with its weight gradients and its update told apart.

    Tracing knows only whether autograd ran an op, and so calls each forward or an input gradient.
    """
    gradients: dict[Value, Value | None] = {}  # the one gradient that a value leads to, or None for several
    finished = set(graph.outputs)  # read outside a backward pass, so a gradient if one makes it
    differentiated: set[Value] = set()  # a backward pass depends on these
    ops = []
    for op in reversed(graph.ops):
        origin, phase = op.origin, op.origin.phase
        if op.effect is Effect.NOTES:
            ops.append(op)
            continue
        if origin.backward:
            reached = {gradients[value] for value in op.results if value in gradients}
            reached.update(finished.intersection(op.results))
            only = reached.pop() if len(reached) == 1 else None
            for value in op.inputs:
                gradients[value] = only if gradients.get(value, only) is only else None
            differentiated.update(op.inputs)
            phase = Phase.INPUT_GRADIENT if only is None else Phase.WEIGHT_GRADIENT
        else:
            finished.update(op.inputs)
            if not differentiated.isdisjoint(op.results):
                differentiated.update(op.inputs)
            elif origin.sweep and not origin.module:
                phase = Phase.UPDATE
        ops.append(_in_phase(op, phase))
    return replace(graph, ops=tuple(reversed(ops)))


def _in_phase(op: Op, phase: Phase) -> Op:
    return op if op.origin.phase is phase else op.but(origin=op.origin._replace(phase=phase))
