"""Collects changes to a graph, and makes the new graph from them.

An op that no change touches stays the same object, and costs only a few look-ups.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from fshard.compat.ops import Target
from fshard.ir.builder import Builder
from fshard.ir.effects import Effect
from fshard.ir.graph import Graph, Op, Value, freeze


class Editor:
    """`producers` and `readers` describe the graph as it was. Its outputs have `None` as a reader.

    An op that may not be dropped stays, and those of unknown effect keep their order.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._builder = graph, Builder()
        self.producers = {value: op for op in graph.ops for value in op.results}
        readers: defaultdict[Value, list[Op | None]] = defaultdict(list)
        for op in graph.ops:
            for value in op.inputs:
                if not (known := readers[value]) or known[-1] is not op:
                    known.append(op)
        for value in graph.outputs:
            readers[value].append(None)
        self.readers = readers
        unknown = [op for op in graph.ops if op.effect is Effect.UNKNOWN]
        self._follows = {later: earlier for earlier, later in itertools.pairwise(unknown)}
        self._replaced: dict[Value, Value] = {}
        self._anchors: list[tuple[int, Op]] = []  # the new ops from each position on go before that old op

    def at(self, anchor: Op) -> Builder:
        """Returns a builder whose ops take the origin of `anchor`, and its place unless needed earlier."""
        self._anchors.append((len(self._builder.ops), anchor))
        self._builder.origin = anchor.origin
        return self._builder

    def find_or_call(self, target: Target, *args: Any, **kwargs: Any) -> Value:
        """Returns the result of a call on values, which goes at the latest anchor unless the graph has it."""
        first = next(arg for arg in args if isinstance(arg, Value))
        for op in self.readers.get(first, ()):
            alike = op and op.target is target and (op.args, op.kwargs) == (args, kwargs)
            if op and alike and op.effect.may.merge and freeze(op.args) == freeze(args):
                return op.results[0]
        return self._builder.call(target, *args, **kwargs)

    def replace(self, old: Value, new: Value) -> None:
        """Makes all that read `old` read `new`."""
        assert (old.shape, old.dtype) == (new.shape, new.dtype), (old, new)
        if old is not new:
            self._replaced[old] = new

    def producer(self, value: Value) -> Op | None:
        """Returns the op, old or new, that makes the value or what has replaced it."""
        value = self._current(value)
        return self.producers.get(value) or self._builder.producers.get(value)

    def only_reader(self, value: Value) -> Op | None:
        readers = self.readers.get(value, ())
        return readers[0] if len(readers) == 1 else None

    def depends(self, values: Iterable[Value], op: Op) -> bool:
        """Returns whether any of the values, as the graph now stands, has to wait for `op`."""
        return op in self._ancestors(map(self.producer, values), set())

    def result(self) -> Graph:
        """Returns the graph with the replacements made, and without the ops that they leave unread."""
        if not self._replaced:
            return self._graph
        added: dict[Op, list[Op]] = {}
        stops = [*(start for start, _ in self._anchors[1:]), len(self._builder.ops)]
        for (start, anchor), stop in zip(self._anchors, stops, strict=False):
            added.setdefault(anchor, []).extend(self._builder.ops[start:stop])
        touched = {*added, *(reader for old in self._replaced for reader in self.readers[old])}
        done, replaced = self._unread(), self._replaced.keys()
        ops: list[Op] = []
        for old in self._graph.ops:
            if old in touched:
                for op in self._ancestors([*added.get(old, ()), old], done):
                    same = replaced.isdisjoint(op.inputs)
                    ops.append(op if same else op.with_inputs(map(self._current, op.inputs)))
            elif old not in done:
                done.add(old)
                ops.append(old)
        return Graph(self._graph.inputs, tuple(ops), tuple(map(self._current, self._graph.outputs)))

    def _current(self, value: Value) -> Value:
        while value in self._replaced:
            value = self._replaced[value]
        return value

    def _unread(self) -> set[Op]:
        """Returns the ops, old and new, that the replacements leave without a use."""
        gained = Counter(self._current(value) for op in self._builder.ops for value in set(op.inputs))
        for old in self._replaced:
            gained[old] -= len(self.readers[old])
            gained[self._current(old)] += len(self.readers[old])
        unread: set[Op] = set()
        pending = [*self._builder.ops, *map(self.producers.get, self._replaced)]
        for op in pending:
            if op is None or op in unread or not op.effect.may.drop:
                continue
            if not any(len(self.readers[value]) + gained[value] for value in op.results):
                unread.add(op)
                for value in set(op.inputs):
                    gained[self._current(value)] -= 1
                    pending.append(self.producer(value))
        return unread

    def _ancestors(self, ops: Iterable[Op | None], done: set[Op]) -> Iterator[Op]:
        """Yields these ops and all that they wait for, in a valid order, but for those already `done`."""
        stack = [(op, False) for op in reversed(list(ops))]
        while stack:
            op, ready = stack.pop()
            if op is not None and ready:
                yield op
            elif op is not None and op not in done:
                done.add(op)
                stack.append((op, True))
                stack += [(self.producer(value), False) for value in reversed(op.inputs)]
                stack.append((self._follows.get(op), False))
