"""A placed graph as a listing: its ops, with the layouts that they read and make."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fshard.ir import WHOLE, Layout, MeshShape, Split, spell
from fshard.ir.graph import Op, Value
from fshard.ir.listing import GraphListing, spell_op, stored_as
from fshard.passes.propagate.choices import Choice, Execution, Placed


@dataclass(frozen=True)
class PlacedListing(GraphListing):
    mesh: MeshShape = field(kw_only=True)
    choices: Mapping[Op, Choice] = field(kw_only=True)
    layouts: Mapping[Value, Layout] = field(kw_only=True)

    @staticmethod
    def placed(placed: Placed, mesh: MeshShape) -> "PlacedListing":
        graph = placed.graph
        return PlacedListing(
            graph.inputs,
            graph.ops,
            graph.outputs,
            mesh=mesh,
            choices=placed.choices,
            layouts=placed.layouts(),
        )

    def path(self, value: Value) -> str:
        return stored_as(self.layouts[value])

    def spell_value(self, value: Value) -> str:
        return spell(value.shape, value.dtype, self.layouts[value], self.mesh)

    def spell(self, node: Op, name: Callable[[Value], str]) -> str:
        """An operand that the op wants in another layout reads `v3 as f32[8@dp]`."""
        choice = self.choices[node]
        operands = [
            name(x) + (f" as {spell(x.shape, x.dtype, want, self.mesh)}" if want != self.layouts[x] else "")
            for x, want in zip(node.inputs, choice.inputs, strict=True)
        ]
        how = "" if choice.execution is Execution.RULE else f" [{choice.execution.name.lower()}]"
        return spell_op(node, operands) + how + " [handler]" * choice.handled

    def check(self) -> None:
        super().check()
        for op in self.nodes:
            choice = self.choices[op]
            for value, layout in zip(
                (*op.inputs, *op.results), (*choice.inputs, *choice.outputs), strict=True
            ):
                check_layout(value, layout, self.mesh)


def check_layout(value: Value, layout: Layout, mesh: MeshShape) -> None:
    """Asserts that the layout fits the value and the mesh."""
    assert len(layout.states) == mesh.ndim, "a layout is for another mesh"
    for state, ranks in zip(layout.states, mesh.sizes, strict=True):
        assert ranks > 1 or state is WHOLE, "a value is spread over an axis of one rank"
        if isinstance(state, Split):
            assert state.cut.ranks == ranks, "a cut is for another number of ranks"
            assert state.cut.length == value.shape[state.dim], "a cut is for another length"
    if slot := layout.slot:
        assert slot.segment.members[slot.index].shape == value.shape, "a slot is for another shape"
