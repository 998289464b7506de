"""Collects changes to a graph, and makes the new graph from them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from fshard.ir.builder import Builder, live_ops
from fshard.ir.graph import Graph, Op, Value


class Editor:
    """`producers` and `readers` describe the graph as it was. Its outputs have `None` as a reader."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._builder = graph, Builder()
        self.producers = {value: op for op in graph.ops for value in op.results}
        self.readers: defaultdict[Value, list[Op | None]] = defaultdict(list)
        for op in graph.ops:
            for value in dict.fromkeys(op.inputs):
                self.readers[value].append(op)
        for value in graph.outputs:
            self.readers[value].append(None)
        self._replaced: dict[Value, Value] = {}
        self._anchors: list[tuple[int, Op]] = []  # the new ops from each position on go before that old op

    def at(self, anchor: Op) -> Builder:
        """A builder whose ops take the place and the origin of `anchor`, unless they are needed earlier."""
        self._anchors.append((len(self._builder.ops), anchor))
        self._builder.origin = anchor.origin
        return self._builder

    def replace(self, old: Value, new: Value) -> None:
        assert (old.shape, old.dtype) == (new.shape, new.dtype), (old, new)
        if old is not new:
            self._replaced[old] = new

    def only_reader(self, value: Value) -> Op | None:
        return self.readers[value][0] if len(self.readers[value]) == 1 else None

    def depends(self, values: Iterable[Value], op: Op) -> bool:
        """Whether any of the values, as the graph now stands, is computed from a result of `op`."""
        return op in self._ancestors(values, set())

    def result(self) -> Graph:
        if not self._replaced:
            return self._graph
        new = self._builder.ops
        added: defaultdict[Op, list[Op]] = defaultdict(list)
        stops = [start for start, _ in self._anchors[1:]]
        for (start, anchor), stop in zip(self._anchors, [*stops, len(new)], strict=True):
            added[anchor] += new[start:stop]
        outputs = tuple(map(self._current, self._graph.outputs))
        wanted = [op for old in self._graph.ops for op in (*added[old], old)]
        checks = [value for op in live_ops(self._graph.ops, ()) if not op.results for value in op.inputs]
        live = set(self._ancestors([*outputs, *checks], set()))
        done: set[Op] = set()
        ops: list[Op] = []
        for op in wanted:
            if op in live or not op.results:
                ops += self._ancestors(op.results or op.inputs, done)
                ops += [] if op.results else [op]
        return Graph(self._graph.inputs, tuple(map(self._updated, ops)), outputs)

    def _current(self, value: Value) -> Value:
        while value in self._replaced:
            value = self._replaced[value]
        return value

    def _updated(self, op: Op) -> Op:
        return (
            op
            if self._replaced.keys().isdisjoint(op.inputs)
            else op.with_inputs(map(self._current, op.inputs))
        )

    def _ancestors(self, values: Iterable[Value], done: set[Op]) -> Iterator[Op]:
        """The ops that make these values, each after those that it reads, but for those already `done`."""
        stack: list[Value | Op] = [*reversed(list(values))]
        while stack:
            top = stack.pop()
            if isinstance(top, Op):
                yield top
                continue
            value = self._current(top)
            op = self.producers.get(value) or self._builder.producers.get(value)
            if op is not None and op not in done:
                done.add(op)
                stack += [op, *reversed(op.inputs)]
