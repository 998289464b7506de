"""Dequantizes a weight anew for each op that reads it, so that only its packed form lasts.

A trace makes each value once. Autograd saves a dequantized weight for the backward pass, and where a library
dequantizes it again, the two are merged. Either way, every layer's would be in memory at once.
"""

from collections.abc import Sequence
from dataclasses import replace

from fshard.ir.builder import live_ops, twin
from fshard.ir.effects import Effect
from fshard.ir.graph import Graph, Op, Value
from fshard.ir.trace import Leaf
from fshard.rules.library.quantized import quantized_rule


def with_late_unpacking(graph: Graph, leaves: Sequence[Leaf]) -> Graph:
    """Returns the graph with a copy of the ops that unpack a weight just before each reader of the result."""
    kernels = {op for op in graph.ops if op.effect is Effect.UNKNOWN and quantized_rule(op.target)}
    packed = {value for value, leaf in zip(graph.inputs, leaves, strict=False) if leaf.part_of}
    if not kernels and not packed:
        return graph
    makers: dict[Value, Op] = {}  # of the values that depend on packed parts, and else only on constants
    constants: set[Value] = set()
    ops: list[Op] = []

    def remade(value: Value, reader: Op, copies: dict[Value, Value]) -> Value:
        if value in makers and value not in copies:
            maker = makers[value]
            copy = maker.with_inputs([remade(x, reader, copies) for x in maker.inputs])
            outputs = tuple(x and twin(x) for x in maker.outputs)
            origin = reader.origin._replace(source=maker.origin.source)
            ops.append(copy := copy.but(outputs=outputs, origin=origin, effect=Effect.UNPACKS))
            copies.update(zip(maker.results, copy.results, strict=True))
        return copies.get(value, value)

    for traced in graph.ops:
        op = traced.but(effect=Effect.PURE) if traced in kernels else traced
        varying = [x for x in op.inputs if x not in constants]
        if op.effect is Effect.PURE and not varying:
            constants.update(op.results)
        elif op.effect is Effect.PURE and all(x in packed or x in makers for x in varying):
            makers.update(dict.fromkeys(op.results, op))
        elif any(x in makers for x in varying):
            copies: dict[Value, Value] = {}
            op = op.with_inputs([remade(x, op, copies) for x in op.inputs])
        ops.append(op)
    return replace(graph, ops=tuple(live_ops(ops, graph.outputs)))
