"""Finds what the graph says about each leaf, where names alone would mislead."""

from functools import cached_property

import torch

from fshard.ir.graph import Graph, Value
from fshard.rules import is_elementwise

_CLONE, _FULL = torch.ops.aten.clone.default, torch.ops.aten.full.default


class Dataflow:
    """Facts about a graph's values, found in one walk.

    A *family* is a set of values of one shape that elementwise ops join, such as a parameter, its gradient,
    its moments and its next value.

    Attributes:
        from_gradient: The values that depend on a backward op.
        used: The values that the model computes with. They reach an op that mixes or broadcasts their
            elements, by a path that doesn't depend on a gradient. An optimizer's moments never do.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.from_gradient: set[Value] = set()
        self.used: set[Value] = set()
        self._families: dict[Value, list[Value]] = {}  # its members share one list
        self._originals: dict[Value, Value] = {}
        from_gradient, used, families = self.from_gradient, self.used, self._families
        elementwise: dict[int, bool] = {}  # by id, since an op's hash is computed in Python
        feeds: list[tuple[Value, Value]] = []  # an input, and the result that it feeds element by element
        for op in graph.ops:
            target, inputs, results = op.target, op.inputs, op.results
            gradient = (
                not from_gradient.isdisjoint(inputs)
                or op.origin.backward
                or (target is _FULL and op.origin.sweep > 0)  # zeros, for the gradient of an unused leaf
            )
            if gradient:
                from_gradient.update(results)
            if (keeps_elements := elementwise.get(id(target))) is None:
                keeps_elements = elementwise[id(target)] = is_elementwise(target)
            if not keeps_elements or (len(results) > 1 and len({value.shape for value in results}) > 1):
                used.update(inputs)
                continue
            if target is _CLONE:
                self._originals[results[0]] = self.original(inputs[0])
            for result in results:
                family = None
                for value in inputs:
                    if len(value.shape) != len(result.shape) or value.shape != result.shape:  # pins no size
                        used.add(value)
                        continue
                    own = families.get(value) or families.setdefault(value, [value])
                    family = own if family is None or family is own else self._join(family, own)
                    if not gradient:
                        feeds.append((value, result))
                if family:
                    family.append(result)
                    families[result] = family
        used -= from_gradient
        for value, result in reversed(feeds):
            if result in used:
                used.add(value)

    def family(self, value: Value) -> Value:
        """Returns the one value that stands for the family of `value`."""
        members = self._families.get(value)
        return members[0] if members else value

    def original(self, value: Value) -> Value:
        """Returns the value that this one is a plain copy of, or itself."""
        return self._originals.get(value, value)

    def is_idle_or_trained(self, value: Value) -> bool:
        """Returns whether its family meets no other value, or holds a gradient. A batch's does neither."""
        members = self._families.get(value, [value])
        return self._combined.isdisjoint(members) or not self.from_gradient.isdisjoint(members)

    @cached_property
    def _combined(self) -> set[Value]:
        return {value for op in self.graph.ops if len(op.inputs) > 1 for value in op.inputs}

    def _join(self, first: list[Value], second: list[Value]) -> list[Value]:
        large, small = (first, second) if len(first) >= len(second) else (second, first)
        large += small
        for value in small:
            self._families[value] = large
        return large
