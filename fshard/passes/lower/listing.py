"""A program as a listing: how its calls are printed, verified, compared and copied."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from fshard.compat.ops import is_op, op_name
from fshard.ir import spell
from fshard.ir.effects import Effect, effect_of
from fshard.ir.graph import Graph, Op, freeze, map_arguments
from fshard.ir.inspection import lines_of
from fshard.ir.listing import Listing, Renaming, op_key, spell_call
from fshard.ir.random import UNIFORM
from fshard.kernels import Fused
from fshard.passes.lower.ops import Handled, seeded
from fshard.passes.lower.program import Call, GroupOf, Program, Var
from fshard.passes.lower.updates import Tiled


class ProgramListing(Listing[Call, Var]):
    @staticmethod
    def of(program: Program) -> "ProgramListing":
        return ProgramListing(program.inputs, program.calls, program.outputs)

    def reads(self, node: Call) -> Sequence[Var]:
        """A call also depends on the variables whose memory its results may share."""
        return [*node.reads, *[base for var in node.outs if var is not None for base in var.bases]]

    def makes(self, node: Call) -> Sequence[Var]:
        return [var for var in node.outs if var is not None]

    def keeps_order(self, node: Call) -> bool:
        return effect_of(node.fn, node.args, node.kwargs) is Effect.UNKNOWN

    def communicates(self, node: Call) -> bool:
        return bool(node.collectives) or isinstance(node.fn, Handled)

    def spell_value(self, value: Var) -> str:
        return "handle" if value.dtype is None else spell(value.shape, value.dtype)

    def spell(self, node: Call, name: Callable[[Var], str]) -> str:
        def leaf(item: object) -> str:
            if isinstance(item, Var):
                return name(item)
            return f"group{list(item.axes)}" if isinstance(item, GroupOf) else _name_of(item)

        return spell_call(_name_of(node.fn), node.args, node.kwargs, leaf)

    def check(self) -> None:
        handles: set[Var] = set()
        scratch = {call.outs[0] for call in self.nodes if call.effect == "scratch"}
        for call in self.nodes:
            waited = [var for var in call.reads if var.dtype is None and var not in self.inputs]
            assert handles.issuperset(waited), "a collective is waited for twice"
            handles.difference_update(waited)
            handles.update(var for var in self.makes(call) if var.dtype is None)
            if call.effect == "view":
                assert all(var.bases for var in self.makes(call)), "a view has memory of its own"
        assert not handles, "a collective is never waited for"
        for var in self.outputs:
            assert scratch.isdisjoint(var.roots()), "a result lies in a buffer that the next call reuses"

    def value_key(self, value: Var, rename: Renaming) -> Hashable:
        return value.shape, value.dtype, value.copies, len(value.bases)

    def key(self, node: Call, rename: Renaming) -> Hashable:
        call = self.copy(node, self.reads(node), rename)
        arguments = map_arguments((call.args, tuple(call.kwargs.items())), Var, lambda var: Var)
        results = tuple([var and self.value_key(var, rename) for var in call.outs])
        details = call.effect, call.single, call.dense, len(call.holds), call.collectives, call.label
        return function_key(call.fn), freeze(arguments), results, details

    def copy_value(self, value: Var, rename: Renaming) -> Var:
        return Var(value.shape, value.dtype)

    def copy(self, node: Call, reads: Sequence[Var], rename: Renaming) -> Call:
        supply = iter(reads)

        def copied(item: Any) -> Any:
            kind = type(item)
            if kind is Var:
                return next(supply)
            if kind is list or kind is tuple:
                return kind([copied(part) for part in item])
            return rename.text(item) if kind is str else item

        args = rename.arguments(node.fn, tuple([copied(item) for item in node.args]))
        if node.fn is seeded:
            args = (args[0], rename.owned(args[1]), *args[2:])
        kwargs = {name: copied(item) for name, item in node.kwargs.items()}
        holds = tuple([next(supply) for _ in node.holds])
        outs = [
            x and Var(x.shape, x.dtype, tuple([next(supply) for _ in x.bases]), x.copies) for x in node.outs
        ]
        collectives = [
            replace(
                c, reason=rename.text(c.reason), what=rename.text(c.what), unit=c.unit and rename.text(c.unit)
            )
            for c in node.collectives
        ]
        return Call(
            _with_salts(node.fn, rename) if isinstance(node.fn, Fused) else node.fn,
            args,
            kwargs,
            tuple(outs),
            node.effect,
            node.single,
            node.dense,
            holds,
            tuple(collectives),
            rename.origin(node.origin),
            rename.text(node.label),
        )


def _with_salts(kernel: Fused, rename: Renaming) -> Fused:
    graph = kernel.graph
    if all(op.target is not UNIFORM for op in graph.ops):
        return kernel
    ops = (Op(op.target, rename.arguments(op.target, op.args), op.kwargs, op.outputs) for op in graph.ops)
    return Fused(Graph(graph.inputs, tuple(ops), graph.outputs), kernel.orders)


def _name_of(fn: Any) -> str:
    if isinstance(fn, Handled):
        return f"handler for {op_name(fn.op.target)}"
    if isinstance(fn, Tiled):
        return f"flat_update[{', '.join(_name_of(call.fn) for call in fn.body.calls)}]"
    return op_name(fn).lstrip("_")


def function_key(fn: Any) -> Hashable:
    """Returns what a function computes. A move's is known by name: its instruction had a key."""
    same = Renaming()
    if isinstance(fn, Fused):
        graph = fn.graph
        values = (*graph.inputs, *(value for op in graph.ops for value in op.results))
        number = {value: k for k, value in enumerate(values)}.get
        ops = tuple((op_key(op, same), *map(number, op.inputs)) for op in graph.ops)
        return ops, tuple(map(number, graph.outputs)), tuple(fn.orders.items())
    if isinstance(fn, Tiled):
        return fn.buffers, *lines_of(ProgramListing.of(fn.body), origins=False)
    if isinstance(fn, Handled):
        return fn.handler, fn.axis, op_key(fn.op, same)
    key: Hashable = fn if is_op(fn) else getattr(fn, "__qualname__", fn)
    return key
