"""A schedule as a listing: how its instructions are printed, verified, compared and copied."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from fshard.ir import VARYING, MeshShape, spell
from fshard.ir.graph import Op
from fshard.ir.listing import Listing, Renaming, op_key, spell_op, stored_as
from fshard.passes.propagate.listing import check_layout
from fshard.passes.schedule.instructions import (
    Compute,
    EndTurn,
    Exchange,
    FlatUpdate,
    Gather,
    Instruction,
    LocalValue,
    Post,
    Reduce,
    Reshard,
    Send,
    Start,
    Turns,
    Wait,
)


@dataclass(frozen=True)
class ScheduleListing(Listing[Instruction, LocalValue]):
    mesh: MeshShape = field(kw_only=True)
    _started: dict[LocalValue, Instruction] = field(default_factory=dict, kw_only=True)  # copies, by handle

    def reads(self, node: Instruction) -> Sequence[LocalValue]:
        return node.inputs

    def makes(self, node: Instruction) -> Sequence[LocalValue]:
        return node.outputs

    def keeps_order(self, node: Instruction) -> bool:
        return node.keeps_order

    def communicates(self, node: Instruction) -> bool:
        action = node.action
        return isinstance(action, Start) or (isinstance(action, Compute) and action.choice.handled)

    def path(self, value: LocalValue) -> str:
        return stored_as(value.layout)

    def spell_value(self, value: LocalValue) -> str:
        if not value.layout.states:
            return "handle"
        return spell(value.value.shape, value.value.dtype, value.layout, self.mesh)

    def spell(self, node: Instruction, name: Callable[[LocalValue], str]) -> str:
        action, operands = node.action, [*map(name, node.inputs)]
        if isinstance(action, Compute):
            return spell_op(action.op, operands)
        if isinstance(action, Start):
            return f"start {self.spell(action.instr, name)}"
        if isinstance(action, Wait):
            return f"wait({', '.join(operands)})"
        if isinstance(action, FlatUpdate):
            chain, inner = action.members[0], {m.outputs[0]: f"t{k}" for k, m in enumerate(action.members[0])}
            body = "; ".join(
                f"t{k} = {self.spell(m, lambda x: inner.get(x) or name(x))}" for k, m in enumerate(chain)
            )
            return f"flat_update({', '.join(operands)}) {{{body}}}"
        if isinstance(action, Turns):
            return f"take_turns({action.begin.args[0]})"
        if isinstance(action, EndTurn):
            return "end_turn()"
        if isinstance(action, Send):
            kind, where = "send", f" to position {action.to}"
        elif isinstance(action, Exchange):
            kind, where = "exchange", f" with position {action.peer}"
        elif isinstance(action, Post):
            kind, where = "post" if node.inputs else "take", f" as message {action.message}"
        elif isinstance(action, Reshard):
            kind, where = str(action.moves[0].kind), self._over(action.moves[0].axes)
        elif isinstance(action, Gather):
            kind, where = "gather", f" of unit {action.unit.path!r}"
        else:
            kind = (
                "copy"
                if not action.axes
                else "all_reduce"
                if node.inputs[0].layout.slot
                else "reduce_scatter"
            )
            where = f" of unit {action.unit.path!r}{self._over(action.axes)}"
        return f"{kind}({', '.join(operands)}){where}"

    def _over(self, axes: Sequence[int]) -> str:
        return f" over {','.join(self.mesh.named(axes))}" if axes else ""

    def check(self) -> None:
        self.check_finished()
        for instr in self.nodes:
            if not isinstance(instr.action, Wait):
                self._check_operands(instr.action.instr if isinstance(instr.action, Start) else instr)

    def check_finished(self) -> None:
        """Asserts that each collective is waited for once, and that no result is left pending."""
        in_flight: set[Instruction] = set()
        for instr in self.nodes:
            if isinstance(action := instr.action, Start):
                in_flight.add(action.instr)
            elif isinstance(action, Wait):
                assert action.instr in in_flight, "a collective is waited for before its start, or twice"
                in_flight.remove(action.instr)
        assert not in_flight, "a collective is never waited for"
        for piece in self.outputs:
            assert not piece.layout.pending_axes and VARYING not in piece.layout.states, (
                "a result is unfinished"
            )

    def _check_operands(self, instr: Instruction) -> None:
        action, states = instr.action, [piece.layout.states for piece in instr.inputs]
        if isinstance(action, Compute):
            wanted = [layout.states for layout in action.choice.inputs]
            assert states == wanted, f"{action.op} reads other layouts than were chosen for it"
            assert [p.value.shape for p in instr.inputs] == [v.shape for v in action.op.inputs], (
                f"{action.op} reads other shapes than it was traced with"
            )
        elif isinstance(action, Reshard):
            assert states == [move.source.states for move in action.moves], (
                "a move starts from another layout"
            )
        elif isinstance(action, (Gather, Reduce)):
            stored = instr.inputs if isinstance(action, Gather) else instr.outputs
            assert all(p.slot.segment in action.unit.segments for p in stored), "a slot is in another unit"
        for piece in instr.outputs:
            check_layout(piece.value, piece.layout, self.mesh)

    def value_key(self, value: LocalValue, rename: Renaming) -> Hashable:
        tensor, slot = value.value, value.layout.slot
        stored = slot and (rename.owned(slot.segment), slot.index)
        return tensor.shape, tensor.dtype, tensor.device, tensor.strides, value.layout.states, stored

    def key(self, node: Instruction, rename: Renaming) -> Hashable:
        action = node.action
        what: Hashable
        if isinstance(action, Compute):
            what = op_key(action.op, rename), action.choice.execution, action.choice.options
        elif isinstance(action, Reshard):
            what = action.moves, action.reason
        elif isinstance(action, Gather):
            what = rename.owned(action.unit), action.reason
        elif isinstance(action, Reduce):
            what = rename.owned(action.unit), action.axes
        elif isinstance(action, FlatUpdate):
            members = [member for chain in action.members for member in chain]
            numbers = {x: k for k, x in enumerate((*node.inputs, *(m.outputs[0] for m in members)))}
            parts = tuple((self.key(m, rename), *map(numbers.get, m.inputs)) for m in members)
            what = len(action.members), parts, *map(numbers.get, node.outputs)
        else:
            assert isinstance(action, (Start, Wait)), "a pipeline's schedule is not folded"
            what = self.key(action.instr, rename)
        return type(action).__name__, what, *(self.value_key(piece, rename) for piece in node.outputs)

    def copy_value(self, value: LocalValue, rename: Renaming) -> LocalValue:
        return LocalValue(value.value, rename.layout(value.layout))

    def copy(self, node: Instruction, reads: Sequence[LocalValue], rename: Renaming) -> Instruction:
        action, origin = node.action, rename.origin(node.origin)
        outputs = tuple(self.copy_value(piece, rename) for piece in node.outputs)
        if isinstance(action, Compute):
            op = action.op
            if (args := rename.arguments(op.target, op.args)) != op.args:
                action = Compute(Op(op.target, args, op.kwargs, op.outputs, origin, op.effect), action.choice)
        elif isinstance(action, (Gather, Reduce)):
            action = replace(action, unit=rename.owned(action.unit))
        elif isinstance(action, Start):
            action = Start(self.copy(action.instr, reads, rename))
            self._started[outputs[0]] = action.instr
        elif isinstance(action, Wait):
            action = Wait(self._started.pop(reads[0]))
            outputs = action.instr.outputs
        elif isinstance(action, FlatUpdate):
            copies = dict(zip(node.inputs, reads, strict=True))

            def copied(member: Instruction) -> Instruction:
                new = self.copy(member, [copies[piece] for piece in member.inputs], rename)
                copies.update(zip(member.outputs, new.outputs, strict=True))
                return new

            action = FlatUpdate(tuple(tuple(map(copied, chain)) for chain in action.members))
            outputs = tuple(copies[piece] for piece in node.outputs)
        return Instruction(action, tuple(reads), outputs, origin)
