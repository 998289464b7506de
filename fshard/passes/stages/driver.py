"""Runs the scheduling passes on a step whose units have stages, and gives each position its own schedule."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, replace

from fshard.errors import PolicyError
from fshard.ir import WHOLE, Layout, MeshShape
from fshard.ir.graph import Origin
from fshard.ir.inspection import after_pass, lines_of
from fshard.ir.loops import BEGIN
from fshard.ir.timetable import Await, Swap, Turn
from fshard.passes.folding import Folded, Job
from fshard.passes.propagate import Placed
from fshard.passes.propagate.markers import COLLECTIVES, collective_axis
from fshard.passes.schedule.driver import (
    Interface,
    Schedule,
    for_all_layers,
    interface,
    overwritten_inputs,
    with_moves,
    with_units_merged,
)
from fshard.passes.schedule.instructions import (
    Compute,
    EndTurn,
    Exchange,
    Gather,
    Instruction,
    LocalValue,
    Post,
    Reduce,
    Reshard,
    Start,
    Turns,
    Wait,
)
from fshard.passes.schedule.listing import ScheduleListing
from fshard.passes.schedule.overlap import overlap_section, section_of
from fshard.passes.stages.chunks import Section, chunked
from fshard.passes.stages.placement import place_on_stages
from fshard.passes.stages.sends import dispatched_rows, with_sends
from fshard.passes.stages.sums import summing_instructions, with_partial_sums


@dataclass(frozen=True)
class StagedSchedule(Interface):
    """What the ranks of a pipeline do. Those at one position on `axis` share a schedule."""

    axis: int
    name: str
    stages: int
    sections: tuple[Section, ...]
    results: Sequence[Sequence[LocalValue]]  # the outputs, as each position holds them
    listing: ScheduleListing  # of all the positions' instructions

    @property
    def microbatches(self) -> int:
        return max(sum(section.microbatches for section in self.sections), 1)

    @property
    def groups(self) -> list[tuple[int, ...]]:
        """The axes of the collectives within any stage."""
        found: set[tuple[int, ...]] = set()
        for instr in self.listing.nodes:
            if isinstance(action := instr.action, Gather):
                found.update(x.slot.segment.over for x in instr.inputs if x.slot.segment.ranks > 1)
            elif isinstance(action, (Reduce, Reshard)) and instr.communicates:
                found.add(action.axes if isinstance(action, Reduce) else action.moves[0].axes)
        return sorted(found)

    def lines(self) -> Iterator[str]:
        yield from lines_of(self.listing, origins=False)
        for section in self.sections:
            yield from (f"position {at}: {steps}" for at, steps in enumerate(section.table.by_position))

    def at(self, position: int) -> Schedule:
        """Returns the schedule of the ranks at one position, in its final order."""
        outputs = tuple(self.results[position])
        edge = Interface(**{field.name: getattr(self, field.name) for field in fields(Interface)})
        edge = replace(edge, outputs=outputs)
        overwritten, instrs, read = overwritten_inputs(edge), list[Instruction](), set(outputs)
        parts = [part for section in self.sections for part in _parts(section, self.axis, position)]
        for part in reversed(parts):
            if isinstance(part, Instruction):
                ordered = [part]
            else:
                later = [x for instr in part for x in instr.outputs if x in read]
                ordered = overlap_section(part, later, overwritten)
            instrs += reversed(ordered)
            read.update(x for instr in ordered for x in instr.inputs)
        result = Schedule(**vars(edge), instructions=tuple(reversed(instrs)))
        own = [
            x for x in outputs if not x.layout.slot or x.slot.segment.home in (None, (self.axis, position))
        ]
        after_pass("overlap", lambda: replace(result.listing(), outputs=own))
        result.listing().check_finished()
        return result

    def likeness(self, position: int) -> Hashable:
        """Returns a key that is equal for positions that do the same work, on other layers."""
        return tuple(
            tuple(map(_likeness, section.chunks[k]))
            for section in self.sections
            for k in section.table.chunks_at(position)
        )


def _likeness(instr: Instruction) -> Hashable:
    values = tuple([(x.value.shape, x.value.dtype, x.layout.states) for x in instr.outputs])
    return instr.target or type(instr.action).__name__, values


def staying_gathered(job: Job) -> Job:
    """Returns the job with units that are gathered once and reduced once, if it has several microbatches."""
    if not any(op.target is BEGIN or (op.origin.backward and op.origin.sweep) for op in job.graph.ops):
        return job
    units = (
        replace(x, strategy="shard_grad_op") if x.strategy == "full_shard" else x
        for x in job.assignment.units
    )
    return replace(job, assignment=replace(job.assignment, units=tuple(units)))


def _check_whole_on(axis: int, placed: Placed, mesh: MeshShape) -> None:
    """Raises if the step itself splits a value over the stages' axis, or communicates along it."""
    for op, choice in placed.choices.items():
        talks = op.target in COLLECTIVES and collective_axis(op, mesh) == axis
        if talks or any(layout.states[axis] is not WHOLE for layout in (*choice.inputs, *choice.outputs)):
            raise PolicyError(
                f"The step spreads its work at {op.origin.source} over {mesh.names[axis]}, along which the "
                "pipeline's stages lie. Leave that axis out of its constrain or shard_map."
            )


def schedule_stages(
    placed: Placed, job: Job, mesh: MeshShape, name: str, folded: Folded | None = None
) -> StagedSchedule:
    """Returns what each rank computes and communicates. `placed` is of the `folded` job, if one is given."""
    axis, units = job.assignment.stage_axis, job.assignment.units
    assert axis is not None
    _check_whole_on(axis, placed, mesh)
    ranks, stages = mesh.sizes[axis], 1 + max(unit.stage.index for unit in units if unit.stage)
    inputs, instrs, outputs = with_moves(placed, (folded.job if folded else job).assignment, mesh)
    if folded:  # layers that are alike so far differ from here on, by their stages
        inputs, instrs, outputs = for_all_layers(ScheduleListing(inputs, instrs, outputs, mesh=mesh), folded)
    summing, unsendable = summing_instructions(instrs), dispatched_rows(instrs)
    instrs = with_partial_sums(instrs, place_on_stages(instrs, units, summing, unsendable), summing)
    instrs, held = with_sends(instrs, outputs, ranks, unsendable)
    distinct = list(dict.fromkeys(x for results in held for x in results))
    after_pass("stages", lambda: ScheduleListing(inputs, instrs, distinct, mesh=mesh))
    edge = interface(job, mesh, inputs, held[0])
    instrs, final = with_units_merged(edge, instrs, distinct, job.assignment)
    renamed = dict(zip(distinct, final, strict=True))
    instrs.sort(key=section_of)
    return StagedSchedule(
        **vars(edge),
        axis=axis,
        name=name if any(instr.target is BEGIN for instr in instrs) else "1f1b",
        stages=stages,
        sections=tuple(chunked([*x], ranks, stages, name) for _, x in itertools.groupby(instrs, section_of)),
        results=[[renamed[x] for x in results] for results in held],
        listing=ScheduleListing(inputs, instrs, final, mesh=mesh),
    )


_Part = Instruction | Sequence[Instruction]


def _parts(section: Section, axis: int, position: int) -> Iterator[_Part]:
    """Yields a position's chunks, and the instructions between them."""
    return (_loop_parts if section.table.loops else _straight_parts)(section, axis, position)


def _sent(section: Section, message: int) -> tuple[LocalValue, ...]:
    return tuple(send.inputs[0] for send in section.sends[message])


def _received(section: Section, message: int) -> tuple[LocalValue, ...]:
    return tuple(send.outputs[0] for send in section.sends[message])


def _loop_parts(section: Section, axis: int, position: int) -> Iterator[_Part]:
    """The loop's body is one microbatch's chunks. What runs it starts and awaits their messages."""
    table, (begin, end) = section.table, section.ends
    assert isinstance(begin.action, Compute)
    mine = {
        k: m
        for k, m in enumerate(table.messages)
        if position in (m.to, table.chunks[m.chunk].stage % table.ranks)
    }
    contents = {k: (_sent(section, k), section.sends[k][0].origin) for k in mine}
    yield replace(begin, action=Turns(begin.action.op, axis, table, contents))
    unread = {k for k, message in mine.items() if message.to == position}
    for k in table.chunks_at(position):
        origin = (section.chunks[k] or [begin])[0].origin
        for message in sorted(unread.intersection(table.chunks[k].needs)):
            yield Instruction(Post(message), (), _received(section, message), origin)
            unread.remove(message)
        yield section.chunks[k]
        for message in (m for m in mine if mine[m].chunk == k):
            yield Instruction(Post(message), _sent(section, message), (), contents[message][1])
        yield Instruction(EndTurn(), (), (), origin)
    yield end


def _straight_parts(section: Section, axis: int, position: int) -> Iterator[_Part]:
    waits: dict[Swap, Instruction] = {}
    for step in section.table.by_position[position]:
        if isinstance(step, Turn):
            yield section.chunks[step.chunk]
            yield Instruction(EndTurn(), (), (), Origin())
        elif isinstance(step, Await):
            yield waits.pop(step.swap)
        else:
            sent = _sent(section, step.sent[0]) if step.sent else ()
            received = _received(section, step.received[0]) if step.received else ()
            origins = tuple(x and section.sends[x[0]][0].origin for x in (step.sent, step.received))
            origin = next(filter(None, origins))
            exchange = Instruction(Exchange(axis, step.peer, origins), sent, received, origin)
            token = LocalValue((*sent, *received)[0].value, Layout(()))
            waits[step] = Instruction(Wait(exchange), (token, *sent), received, origin)
            yield Instruction(Start(exchange), sent, (token,), origin)
