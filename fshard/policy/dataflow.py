"""What the graph says about each leaf, where names alone would mislead."""

from collections.abc import Iterator, Sequence

import torch

from fshard.ir.graph import Graph, Op, Value
from fshard.rules import is_elementwise

_aten = torch.ops.aten


class Dataflow:
    """Facts about a graph's values, found in linear time.

    Attributes:
        from_gradient: The values that depend on a backward op.
        used: The values that the model computes with. They reach an op that mixes or broadcasts their
            elements, by a path that doesn't depend on a gradient. An optimizer's moments never do.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.from_gradient: set[Value] = set()
        self.used: set[Value] = set()
        self._parents: dict[Value, Value] = {}
        self._originals: dict[Value, Value] = {}
        links: list[tuple[Value, Value]] = []
        for op in graph.ops:
            if _makes_gradient(op) or not self.from_gradient.isdisjoint(op.inputs):
                self.from_gradient.update(op.results)
            if op.target is _aten.clone.default:
                self._originals[op.results[0]] = self.original(op.inputs[0])
            for value, result in _uses(op):
                if result is not None:
                    self._parents[self.family(result)] = self.family(value)
                if value in self.from_gradient:
                    continue
                if result is None:
                    self.used.add(value)
                else:
                    links.append((value, result))
        for value, result in reversed(links):
            if result in self.used:
                self.used.add(value)

    def family(self, value: Value) -> Value:
        """One value that stands for all those joined to `value` by elementwise ops of the same shape."""
        while (parent := self._parents.get(value, value)) is not value:
            self._parents[value] = grandparent = self._parents.get(parent, parent)
            value = grandparent
        return value

    def original(self, value: Value) -> Value:
        """The value that this one is a plain copy of, or itself."""
        return self._originals.get(value, value)


def _makes_gradient(op: Op) -> bool:
    """Whether the op is in a backward pass, or makes the zeros that stand for an unused leaf's gradient."""
    return op.origin.backward or (op.origin.sweep > 0 and op.target is _aten.full.default)


def _uses(op: Op) -> Iterator[tuple[Value, Value | None]]:
    """Each input with each result that it feeds element by element, or with None if it is mixed."""
    results: Sequence[Value] = op.results
    keeps_elements = is_elementwise(op.target)
    for value in op.inputs:
        if keeps_elements and all(result.shape == value.shape for result in results):
            yield from ((value, result) for result in results)
        else:
            yield value, None
