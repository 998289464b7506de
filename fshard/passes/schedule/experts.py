"""Restates routed ops on rows that are sorted by expert, and keeps the rows sorted from one to the next.

A routed op sorts its rows, sends them to their experts' ranks if those are elsewhere, multiplies, and undoes
both. The ops between two of them mostly treat each row alone, and so give the same in any order. They are run
on the sorted rows, so an expert's whole MLP costs one trip there and back in each direction, and one count.

Rows that have travelled differ in number from call to call. Their values are `VARYING`, and have the shape
that balanced routing gives the first rank. Only the ops made here read them, and those take any number.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fshard.compat.ops import Target
from fshard.ir import VARYING, WHOLE, Layout, MeshShape, Split
from fshard.ir.builder import live_ops, twin
from fshard.ir.graph import Graph, Op, Origin, Value
from fshard.ir.mesh import splits_rows
from fshard.ir.sizes import hint
from fshard.kernels import experts as kernels
from fshard.kernels.rows import MAP_ROWS, ROWS, RowFunction, resized, with_size
from fshard.passes.propagate import Choice, Execution, Placed
from fshard.passes.propagate.experts import ROUTED, dispatch_axis, experts_of
from fshard.rules import is_elementwise

aten = torch.ops.aten

# Ops that work along the dimensions that their argument `dim` names, and leave the rest as they are.
_ALONG_COLUMNS = {
    aten.slice.Tensor,
    aten.slice_backward.default,
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.cat.default,
    aten.sum.dim_IntList,
    aten.mean.dim,
}
_REPETITION = (aten.view.default, aten.clone.default, aten.expand.default, aten.unsqueeze.default)

_Operand = tuple[Value, Layout]


@dataclass(eq=False)
class _Route:
    """How the rows of one index are sorted, and what has been sorted so far."""

    index: _Operand
    axis: int | None  # along which they travel
    section: int
    rows: int  # of a sorted value
    orders: list[Value] = field(default_factory=list)  # before they travel, and after
    inverses: list[Value] = field(default_factory=list)
    ends: list[Value] = field(default_factory=list)
    counts: tuple[Value, ...] = ()  # sent and received
    most: int = 0  # the rows that a rank gets if its experts get them all
    products: dict[Value, Value] = field(default_factory=dict)  # the sorted form of each routed op's result
    taken: dict[_Operand, Value] = field(default_factory=dict)  # and of each value that was sorted for one
    mapped: dict[Hashable, Value] = field(default_factory=dict)  # and of what is computed from those
    # For each value that row-wise ops make from products: those products, and whether it needs no other rows.
    sources: dict[Value, tuple[frozenset[Value], bool]] = field(default_factory=dict)

    def splits_alike(self, layout: Layout) -> bool:
        pairs = zip(layout.states, self.index[1].states, strict=True)
        return all(state == own if splits_rows(own) else not splits_rows(state) for state, own in pairs)

    def sorted_layout(self, layout: Layout) -> Layout:
        return layout if self.axis is None else _varying(layout)


def _varying(layout: Layout) -> Layout:
    return Layout(tuple(VARYING if splits_rows(state) else state for state in layout.states))


def sort_by_expert(placed: Placed, mesh: MeshShape) -> Placed:
    """Returns the placed graph without routed ops."""
    if not any(op.target in ROUTED for op in placed.graph.ops):
        return placed
    sorter = _Sorter(placed, mesh)
    for op in placed.graph.ops:
        sorter.visit(op)
    ops = live_ops(list(sorter.choices), placed.graph.outputs)
    choices = {op: sorter.choices[op] for op in ops}
    return replace(placed, graph=replace(placed.graph, ops=tuple(ops)), choices=choices)


class _Sorter:
    """Takes the ops in order. Each value is still made in its rows' own order, in case that is read."""

    def __init__(self, placed: Placed, mesh: MeshShape) -> None:
        self._placed, self._mesh, self._layouts = placed, mesh, placed.layouts()
        self._producers = {value: op for op in placed.graph.ops for value in op.results}
        self._routes: dict[Hashable, _Route] = {}
        self._route_of: dict[Value, _Route] = {}  # of each value in some route's `sources`
        self._origin = Origin()
        self.choices: dict[Op, Choice] = {}

    def visit(self, op: Op) -> None:
        choice, self._origin = self._placed.choices[op], op.origin
        if op.target in ROUTED and choice.execution is Execution.RULE and not choice.handled:
            self._product(op, choice)
        elif (route := self._follow(op)) and self._returns_less(route, op):
            self._unsort(route, self._sorted(route, op.results[0], choice.outputs[0]), op.results[0])
        else:
            self.choices[op] = choice

    def _emit(
        self, target: Target, args: Sequence[Any], *results: _Operand, **given: _Operand
    ) -> list[Value]:
        """Appends an op on a rank's own tensors. It reads each as it is made, but for those `given`."""
        op = Op(target, tuple(args), {}, tuple(value for value, _ in results), self._origin)
        wanted = dict(given.values())
        inputs = tuple(wanted.get(value) or self._layouts[value] for value in op.inputs)
        self.choices[op] = Choice(Execution.AS_TRACED, inputs, tuple(layout for _, layout in results))
        self._layouts.update(results)
        return list(op.results)

    def _product(self, op: Op, choice: Choice) -> None:
        route, (out,), (layout,) = self._route(op, choice), op.results, choice.outputs
        first, second, _ = zip(op.inputs, choice.inputs, strict=True)
        if op.target is kernels.ROUTED_OUTER:
            args = self._sorted(route, *first), self._sorted(route, *second), route.ends[-1], experts_of(op)
            self._emit(kernels.SORTED_OUTER_MM, args, (out, layout))
            return
        operands = self._sorted(route, *first), second[0], route.ends[-1]
        result = resized(out, route.rows), route.sorted_layout(layout)
        (route.products[out],) = self._emit(kernels.SORTED_MM, operands, result, weight=second)
        route.sources[out], self._route_of[out] = (frozenset([out]), True), route
        self._unsort(route, route.products[out], out)

    def _route(self, op: Op, choice: Choice) -> _Route:
        index, experts, axis = (op.inputs[2], choice.inputs[2]), experts_of(op), dispatch_axis(op, choice)
        key = index, experts, axis, op.origin.section
        if key in self._routes:
            return self._routes[key]
        route = self._routes[key] = _Route(index, axis, op.origin.section, index[0].shape[0])
        ranks = 1 if axis is None else self._mesh.sizes[axis]
        each, local = -(-experts // ranks), _varying(index[1])

        def table(*shape: int) -> _Operand:
            return Value(shape, torch.int32, index[0].device), local

        def sort(target: Target, args: Sequence[Any], layout: Layout, groups: int) -> None:
            orders = [(resized(index[0], route.rows), layout) for _ in range(2)]
            made = self._emit(target, args, *orders, table(groups), index=index)
            for value, values in zip(made, (route.orders, route.inverses, route.ends), strict=True):
                values.append(value)

        sort(kernels.SORT_ROWS, (index[0], experts, each * ranks), index[1], each * ranks)
        if axis is not None:
            first = self._mesh.origin
            route.most = hint(index[1].on(axis, WHOLE).piece_shape(index[0].shape, first)[0])
            route.rows = math.ceil(route.most * each / experts)
            (sent,) = self._emit(kernels.COUNT_ROWS, (route.ends[0], ranks), table(ranks, each))
            args = sent, self._mesh.names[axis], ranks
            route.counts = sent, *self._emit(kernels.EXCHANGE_COUNTS, args, table(ranks, each))
            sort(kernels.SORT_RECEIVED, route.counts, local, each)
        return route

    def _follow(self, op: Op) -> _Route | None:
        """Returns the route on whose sorted rows `op` could run, if it reads one's product. Notes that."""
        route = next((self._route_of[value] for value in op.inputs if value in self._route_of), None)
        if route is None or not self._is_row_wise(route, op):
            return None
        rows = [operand for operand in self._operands(op) if _has_rows(operand[0], op)]
        known = [route.sources[value] for value, layout in rows if self._derives(route, value, layout)]
        if not known:
            return None
        constants = sum(self._is_constant(*operand) for operand in rows)
        closed = len(known) + constants == len(rows) and all(alone for _, alone in known)
        for value in op.results:
            route.sources[value] = frozenset().union(*(products for products, _ in known)), closed
            self._route_of[value] = route
        return route

    def _operands(self, op: Op) -> Iterable[_Operand]:
        return zip(op.inputs, self._placed.choices[op].inputs, strict=True)

    def _derives(self, route: _Route, value: Value, layout: Layout) -> bool:
        return value in route.sources and self._layouts[value] == layout

    def _is_constant(self, value: Value, layout: Layout) -> bool:
        """Returns whether it is filled with one number, and read with whole rows."""
        whole_rows = all(state is WHOLE or splits_rows(state) for state in layout.states)
        return whole_rows and value in self._producers and self._producers[value].target is aten.full.default

    def _is_row_wise(self, route: _Route, op: Op) -> bool:
        """Returns whether the op, as it is placed, computes each row from that row of its operands alone."""
        choice = self._placed.choices[op]
        if choice.execution is not Execution.RULE or choice.handled or not op.results:
            return False
        if not all(len(value.shape) == 2 for value in op.results) or not op.effect.may.repeat:
            return False
        rows = [*(layout for value, layout in self._operands(op) if _has_rows(value, op)), *choice.outputs]
        if op.origin.section != route.section or not all(map(route.splits_alike, rows)):
            return False
        if op.target not in _ALONG_COLUMNS and op.target is not aten.expand.default:
            return is_elementwise(op.target) and getattr(op.target, "namespace", None) == "aten"
        dim = op.arguments.get("dim", 1)  # an operand with a row for each can only be expanded along them
        columns_whole = not any(isinstance(s, Split) and s.dim for layout in rows for s in layout.states)
        flat = all(len(value.shape) == 2 for value in op.inputs)
        return flat and columns_whole and dim in (1, -1, [1], [-1])

    def _returns_less(self, route: _Route, op: Op) -> bool:
        """Returns whether the op's result is smaller than the products that it is made from."""
        products, closed = route.sources[op.results[0]]
        is_less = op.results[0].nbytes < sum(value.nbytes for value in products)
        return closed and is_less and len(op.results) == 1 and len(products) > 1

    def _sorted(self, route: _Route, value: Value, layout: Layout) -> Value:
        """Returns the sorted form of a value, as read in this layout."""
        if value in route.products and self._derives(route, value, layout):
            return route.products[value]
        made_there = route.axis is not None and self._is_constant(value, layout)
        if not (made_there or self._derives(route, value, layout)):
            return self._taken(route, value, layout)
        # Travelled rows are computed again in the backward pass, as the scheduler does for others.
        key = value, layout, route.axis is not None and (self._origin.backward, self._origin.sweep)
        if key not in route.mapped:
            make = self._in_place if route.axis is None else self._as_function
            route.mapped[key] = make(route, value, layout)
        return route.mapped[key]

    def _in_place(self, route: _Route, value: Value, layout: Layout) -> Value:
        """Runs the op that makes a value on sorted operands, which have the shapes of its own."""
        op = self._producers[value]
        choice = self._placed.choices[op]
        inputs = [
            self._sorted(route, x, at) if _has_rows(x, op) and not self._is_constant(x, at) else x
            for x, at in self._operands(op)
        ]
        results = [twin(x) for x in op.results]
        self.choices[op.with_inputs(inputs).but(outputs=tuple(results))] = choice
        for old, new, at in zip(op.results, results, choice.outputs, strict=True):
            self._layouts[new], route.mapped[old, at, False] = at, new
        return route.mapped[value, layout, False]

    def _as_function(self, route: _Route, value: Value, layout: Layout) -> Value:
        """Computes a value from the products that it stems from, by one op that takes any number of rows."""
        inner: dict[_Operand, Value] = {}
        inputs: dict[Value, _Operand] = {}
        ops: list[Op] = []

        def build(x: Value, at: Layout, has_rows: bool) -> Value:
            if (x, at) in inner:
                return inner[x, at]
            computed = self._derives(route, x, at) and x not in route.products
            if has_rows and (computed or self._is_constant(x, at)):
                op = self._producers[x]
                op_rows = op.with_inputs([build(v, to, _has_rows(v, op)) for v, to in self._operands(op)])
                results = tuple(resized(v, ROWS) for v in op.results)
                ops.append(Op(op.target, with_size(op, op_rows.args, ROWS), op.kwargs, results))
                made_in = self._placed.choices[op].outputs if computed else [at]
                inner.update(zip(zip(op.results, made_in, strict=True), results, strict=True))
            elif has_rows:
                inner[x, at], outer = resized(x, ROWS), self._sorted(route, x, at)
                inputs[inner[x, at]] = outer, self._layouts[outer]
            else:
                inner[x, at] = twin(x)
                inputs[inner[x, at]] = x, at
            return inner[x, at]

        output = build(value, layout, True)
        function = RowFunction(Graph(tuple(inputs), tuple(ops), (output,)))
        result = resized(value, route.rows), route.sorted_layout(layout)
        op = Op(
            MAP_ROWS,
            (route.orders[1], [x for x, _ in inputs.values()], function),
            {},
            result[:1],
            self._origin,
        )
        layouts = (self._layouts[route.orders[1]], *(at for _, at in inputs.values()))
        self.choices[op], self._layouts[result[0]] = (
            Choice(Execution.AS_TRACED, layouts, result[1:]),
            result[1],
        )
        return result[0]

    def _taken(self, route: _Route, value: Value, layout: Layout) -> Value:
        """Sorts a value's rows, and sends them to their experts."""
        if (value, layout) not in route.taken:
            source, repeats = self._repeated(value, layout)
            args = source[0], route.orders[0], repeats
            (x,) = self._emit(kernels.TAKE_ROWS, args, (resized(value, value.shape[0]), layout), x=source)
            if route.axis is not None:
                local = route.sorted_layout(layout)
                x = self._exchanged(route, x, (resized(value, route.rows), local), back=False)
                (x,) = self._emit(kernels.TAKE_ROWS, (x, route.orders[1], 1), (twin(x), local))
            route.taken[value, layout] = x
        return route.taken[value, layout]

    def _repeated(self, value: Value, layout: Layout) -> tuple[_Operand, int]:
        """Returns the value whose rows this one repeats, as tokens are for their experts, and how often."""
        source, shapes = (value, layout), []
        for target in _REPETITION:
            op = self._producers.get(source[0])
            if op is None or op.target is not target or self._layouts[source[0]] != source[1]:
                return (value, layout), 1
            if not all(state is WHOLE or splits_rows(state) for state in source[1].states):
                return (value, layout), 1
            (source,) = self._operands(op)
            shapes.append(source[0].shape)
        tokens, width = shapes[-1][0], value.shape[1]
        fits = shapes[-1] == (tokens, width) and shapes[-2] == (tokens, 1, width) and len(shapes[0]) == 3
        plain = source[1].split_axes == layout.split_axes and not source[1].pending_axes
        return (source, shapes[0][1]) if fits and plain else ((value, layout), 1)

    def _unsort(self, route: _Route, x: Value, out: Value) -> None:
        """Makes `out` from its sorted form."""
        layout = self._layouts[out]
        if route.axis is not None:
            (x,) = self._emit(kernels.TAKE_ROWS, (x, route.inverses[1], 1), (twin(x), self._layouts[x]))
            x = self._exchanged(route, x, (resized(out, out.shape[0]), layout), back=True)
        self._emit(kernels.TAKE_ROWS, (x, route.inverses[0], 1), (out, layout))

    def _exchanged(self, route: _Route, x: Value, result: _Operand, back: bool) -> Value:
        assert route.axis is not None
        axis = self._mesh.names[route.axis], self._mesh.sizes[route.axis]
        return self._emit(kernels.EXCHANGE_ROWS, (x, *route.counts, *axis, back, route.most), result)[0]


def _has_rows(value: Value, op: Op) -> bool:
    """Returns whether an operand of a row-wise op has a row for each of the result's."""
    return len(value.shape) == 2 and value.shape[0] == op.results[0].shape[0]
