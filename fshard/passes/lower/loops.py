"""Lowers the ops of a loop. Its totals and its carried values lie in buffers that are made before it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fshard.ir.graph import Op
from fshard.ir.loops import BEGIN, CARRY, END, LOOP_OPS, PICK, TOTAL, entering
from fshard.ir.patterns import Named, match
from fshard.kernels import Fused
from fshard.passes.lower.program import Call, GroupOf, Program, Var, sole_makers
from fshard.passes.lower.reductions import Reductions
from fshard.passes.lower.state import RankState
from fshard.passes.lower.transfers import rounds_of
from fshard.passes.lower.trips import begin_loop, end_loop, take_turns
from fshard.passes.lower.updates import lower_update
from fshard.passes.schedule.instructions import Compute, FlatUpdate, Instruction, LocalValue, Turns

aten = torch.ops.aten

_PRODUCT = Named("product", (aten.mm.default, "left", "right"))
_WEIGHTED_PRODUCT = (aten.add.Tensor, "total", Named("term", (aten.mul.Tensor, _PRODUCT, "share")))


def _pick(x: Tensor, trip: Tensor, start: int, step: int) -> Tensor:
    return x[start + int(trip) :: step]


def keep_total(total: Tensor, *, out: Tensor) -> None:
    """Copies a total's next value to its buffer, unless it was made there."""
    if total is not out:
        out.copy_(total)


def _columns(instr: Instruction) -> Iterable[Sequence[Instruction]]:
    """Returns the instructions that share each buffer: those of a flat update are consecutive members."""
    return zip(*instr.action.members, strict=True) if isinstance(instr.action, FlatUpdate) else [(instr,)]


class LoopLowering:
    """Emits the calls of `instrs`: the ops of loops, and the flat updates that have a total in them."""

    def __init__(self, state: RankState, reductions: Reductions, instrs: Sequence[Instruction]) -> None:
        self._state, self._code, self._reductions = state, state.code, reductions
        self._buffers: dict[LocalValue, Var] = {}  # by the first value that is made from each
        self._stateful: defaultdict[int, list[Sequence[Instruction]]] = defaultdict(list)  # by section
        self.instrs: set[Instruction] = set()
        for instr in instrs:
            for column in _columns(instr) if instr.origin.section % 2 else ():
                if column[0].target in LOOP_OPS or isinstance(instr.action, Turns):
                    self.instrs.add(instr)
                if column[0].target in (TOTAL, CARRY):
                    self._stateful[instr.origin.section].append(column)

    def lower(self, instr: Instruction) -> None:
        state, code, action = self._state, self._code, instr.action
        if isinstance(action, FlatUpdate):
            members = tuple(tuple(map(self._as_addition, chain)) for chain in action.members)
            lower_update(state, instr, FlatUpdate(members))
            return
        assert isinstance(action, (Compute, Turns))
        op = action.op if isinstance(action, Compute) else action.begin
        if op.target is BEGIN:
            self._begin(instr, op)
        elif op.target is END:
            code.do(end_loop, state.var(instr.inputs[0]))
        elif op.target is PICK:
            x, trip = map(state.var, instr.inputs)
            rows = state.vars[instr.outputs[0]] = state.new(instr.outputs[0], x)
            code.emit(_pick, (x, trip, *op.args[2:]), (rows,), effect="view")
        elif op.target is TOTAL:
            total, term = self._buffers[instr.outputs[0]], state.var(instr.inputs[0])
            code.do(keep_total, code.make(total.shape, total.dtype, aten.add.Tensor, total, term), out=total)
        elif op.target is CARRY:  # a copy, since the buffer may get its next value while this one is needed
            copy = state.vars[instr.outputs[0]] = state.new(instr.outputs[0])
            code.emit(torch.clone, (self._buffers[instr.outputs[0]],), (copy,))
        else:
            buffer = state.vars[instr.outputs[0]] = self._buffers[instr.inputs[0]]
            code.do(Tensor.copy_, buffer, state.var(instr.inputs[1]))

    def _as_addition(self, member: Instruction) -> Instruction:
        """Returns a member of a flat update. A total becomes an addition to what its own block holds."""
        if not isinstance(member.action, Compute) or member.target is not TOTAL:
            return member
        (total,), term = member.outputs, member.inputs[0]
        so_far = LocalValue(total.value, total.layout)
        self._state.place([so_far], *self._state.blocks[total])
        op = Op(aten.add.Tensor, (total.value, term.value), {}, (total.value,), member.origin)
        return replace(member, action=Compute(op, member.action.choice), inputs=(so_far, term))

    def _begin(self, begin: Instruction, op: Op) -> None:
        code, section, (trips, kernel_draws) = self._code, begin.origin.section, op.args
        code.label = "the buffers of a loop"
        for column in self._stateful[section]:
            code.origin = column[0].origin._replace(section=section - 1)
            self._make_buffer(column)
        code.origin = begin.origin
        trip = self._state.vars[begin.outputs[0]] = Var((), torch.int64)
        self._state.loop = trip, kernel_draws
        if isinstance(turns := begin.action, Turns):
            code.emit(take_turns, (GroupOf((turns.axis,)), rounds_of(self._state, turns)), (trip,))
        else:
            code.emit(begin_loop, (trips,), (trip,))

    def _make_buffer(self, column: Sequence[Instruction]) -> None:
        """Emits the buffer of a total or of a carried value, with what the first trip finds in it."""
        state, code, action, (result,) = self._state, self._code, column[0].action, column[0].outputs
        assert isinstance(action, Compute)
        position, shape = entering(action.op), state.shape(result)
        if result.layout.slot:
            buffer = state.destination([member.outputs[0] for member in column])
        elif position is None and (window := self._reductions.room_for(result)):
            buffer = state.vars[result] = window
        else:
            memory = code.empty(math.prod(shape), result.value.dtype, result.value.device, scratch=False)
            buffer = state.vars[result] = code.window(memory, 0, shape)
        self._buffers[result] = buffer
        if position is None:
            code.do(Tensor.zero_, buffer)
        else:
            code.do(Tensor.copy_, buffer, self._operand(column, position))

    def _operand(self, column: Sequence[Instruction], position: int) -> Var:
        values = [member.inputs[position] for member in column]
        return self._state.joined(values) if values[0].layout.slot else self._state.var(values[0])


def with_products_accumulated(program: Program) -> Program:
    """Has a matrix product that is only weighted and added to a total add itself, with no pass of its own."""
    totals = [call for call in program.calls if call.fn is keep_total]
    makers, changed = sole_makers(program) if totals else {}, dict[Call, Call | None]()
    for call in totals:
        found, total = match(_WEIGHTED_PRODUCT, call.args[0], makers.get), call.kwargs["out"]
        if found and isinstance(found["share"], float) and total.dtype in (torch.float32, torch.float64):
            if (product := makers[found["product"]]).origin.section != call.origin.section:
                continue  # it is the same on every trip, and made before the loop
            options = {"alpha": found["share"], "out": total}
            changed |= dict.fromkeys((call, makers[call.args[0]], makers[found["term"]]))
            changed[product] = replace(
                product,
                fn=aten.addmm.default,
                args=(total, *product.args),
                kwargs=options,
                outs=(),
                effect="other",
            )
    return replace(program, calls=tuple(filter(None, (changed.get(x, x) for x in program.calls))))


def with_totals_in_place(program: Program) -> Program:
    """Has the call that makes a total's next value write it over the last. Fusion has had its chance."""
    if all(call.fn is not keep_total for call in program.calls):
        return program
    makers, changed, sharing = sole_makers(program), dict[Call, Call | None](), dict[Var, list[Var]]()
    for call in program.calls:
        if call.fn is not keep_total:
            continue
        new, total = call.args[0], call.kwargs["out"]
        maker = changed.get(makers[new]) or makers[new]
        if isinstance(maker.fn, Fused):  # it may decline the offer, so the copy stays
            offers = zip(maker.outs, maker.kwargs.get("out", (None,) * len(maker.outs)), strict=True)
            out = tuple(total if var is new else offer for var, offer in offers)
            changed[makers[new]], sharing[new] = replace(maker, kwargs={"out": out}, effect="other"), [total]
        else:
            changed[maker], changed[call] = (
                replace(maker, kwargs={"out": total}, outs=(), effect="other"),
                None,
            )
    return program.with_calls(filter(None, (changed.get(x, x) for x in program.calls)), sharing=sharing)
