"""Cuts each section of a step into the chunks of its stages, and makes the timetable that runs them.

Every instruction gets a *clock*, which is later than that of whatever another stage hands to it. Those of one
stage and clock are a chunk. In a loop, a clock is a pass and how far that has got through the stages.
Elsewhere it is a sweep, a direction, and how many handovers lead to it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fshard.ir.graph import Phase
from fshard.ir.loops import BEGIN, CARRY, CARRY_ON, END
from fshard.ir.timetable import Chunk, Message, Pass, Timetable, Turn, check_no_deadlock
from fshard.passes.schedule.activations import is_product
from fshard.passes.schedule.instructions import Compute, Instruction, LocalValue, Send, makers_of
from fshard.passes.stages.orders import ORDERS, Action, end_times

_Clock = tuple[int, int, int]
_Sources = Mapping[Instruction, Sequence[Instruction]]


@dataclass(frozen=True, eq=False)
class Section:
    """A section's timetable, and what its chunks and messages consist of."""

    table: Timetable
    chunks: Sequence[Sequence[Instruction]]  # without their sends
    sends: Sequence[Sequence[Instruction]]  # for each message
    ends: Sequence[Instruction]  # a loop's first and last instruction
    microbatches: int
    obstacle: str = ""  # why its microbatches run one at a time, if they do


def chunked(instrs: Sequence[Instruction], ranks: int, stages: int, schedule: str) -> Section:
    """Returns the instructions of one section, which are in order, as chunks that can't deadlock."""
    ends = [instr for instr in instrs if instr.target is BEGIN or instr.target is END]
    body = [instr for instr in instrs if instr not in ends]
    sources = _sources(body, ranks)
    if ends:
        assert isinstance(ends[0].action, Compute)
        trips = ends[0].action.op.args[0]
        section = _loop(body, sources, ends, ranks, end_times(ORDERS[schedule], ranks, stages, trips), trips)
    else:
        section = _straight(body, sources, ranks, stages)
    check_no_deadlock(section.table)
    return section


def _stage(instr: Instruction) -> int:
    assert instr.origin.stage is not None
    return instr.origin.stage


def _sources(instrs: Sequence[Instruction], ranks: int) -> _Sources:
    """Returns, for each instruction, those of these that it must follow."""
    makers, sources, ordered = makers_of(instrs), {}, dict[int, Instruction]()
    for instr in instrs:
        sources[instr] = [makers[x] for x in instr.inputs if x in makers]
        if instr.keeps_order:
            position = _stage(instr) % ranks
            sources[instr] += [ordered[position]] if position in ordered else []
            ordered[position] = instr
    return sources


def _loop(
    body: Sequence[Instruction],
    sources: _Sources,
    ends: Sequence[Instruction],
    ranks: int,
    times: Mapping[Action, int],
    trips: int,
) -> Section:
    clocks: dict[Instruction, _Clock] = {}
    for instr in body:
        latest = max(map(clocks.__getitem__, sources[instr]), default=(0, 0, 0))
        if isinstance(instr.action, Send) and sources[instr]:
            clocks[instr] = latest
            continue
        first = max(latest[0], instr.origin.backward)
        passes = ((k, (-1) ** k * _stage(instr), 0) for k in (first, first + 1))
        clocks[instr] = next(clock for clock in passes if clock >= latest)
    obstacle = next(_obstacles(body, clocks, ranks), "")
    if not obstacle and Action(0, 0, "W") in times:
        _put_off_weight_gradients(body, sources, clocks)

    groups = _grouped(body, {instr: (clock, abs(clock[1])) for instr, clock in clocks.items()})
    kinds: list[Pass] = ["W" if clock[2] else "B" if clock[0] % 2 else "F" for clock, _ in groups]
    chunks, messages, sends = _messages(groups, kinds, [0] * len(groups))
    turns = [Turn(k, trip) for k in range(len(chunks)) for trip in range(trips)]
    if obstacle:
        order: dict[Turn, tuple[int, ...]] = {turn: (turn.trip, turn.chunk) for turn in turns}
    else:
        order = {x: (times[Action(chunks[x.chunk].stage, x.trip, kinds[x.chunk])],) for x in turns}
    table = Timetable.of(ranks, chunks, messages, order, loops=True)
    return Section(table, _without_sends(groups.values()), sends, ends, trips, obstacle)


def _obstacles(
    body: Sequence[Instruction], clocks: Mapping[Instruction, _Clock], ranks: int
) -> Iterator[str]:
    """Yields the reasons why a microbatch can't start until the one before it has ended."""
    carries = {instr.outputs[0]: clocks[instr] for instr in body if instr.target is CARRY}
    effects: dict[int, _Clock] = {}  # by position
    for instr in body:
        clock, line = clocks[instr], instr.origin.source
        if clock[0] > 1:
            yield f"at {line}, one goes through the stages again"
        if instr.target is CARRY_ON and carries[instr.inputs[0]] != clock:
            yield f"at {line}, one changes state that the next needs sooner"
        if instr.keeps_order and effects.setdefault(_stage(instr) % ranks, clock) != clock:
            yield (
                f"at {line}, {instr.target} may have effects, and so keeps its order. "
                "If it has none, give it a rule"
            )


def _put_off_weight_gradients(
    body: Sequence[Instruction], sources: _Sources, clocks: dict[Instruction, _Clock]
) -> None:
    """Moves the last products of each backward pass, which no stage waits for, into chunks of their own.

    What follows from them goes too. Lighter gradients stay, since their operands would cost memory.
    """
    needed: set[Instruction] = set()  # by another chunk, or by a later product
    for instr in reversed(body):
        if isinstance(instr.action, Send) or not (instr.effect.may.drop or instr.is_tap):
            needed.add(instr)
        leads_on = instr in needed or is_product(instr)
        needed.update(x for x in sources[instr] if leads_on or clocks[x] != clocks[instr])
    for instr in body:
        follows = any(clocks[source][2] for source in sources[instr])
        if clocks[instr][0] and instr not in needed and (follows or is_product(instr)):
            clocks[instr] = *clocks[instr][:2], 1


def _straight(body: Sequence[Instruction], sources: _Sources, ranks: int, stages: int) -> Section:
    """Microbatches that are no loop, but have a backward pass each, take their turns as under 1F1B."""
    clocks = _earliest(body, sources)
    _delay(body, sources, clocks)
    groups = _grouped(body, {instr: (clock, _stage(instr)) for instr, clock in clocks.items()})
    passes = [{x.origin.phase for x in group} - {Phase.UPDATE} for group in groups.values()]
    kinds: list[Pass] = [
        "U" if not phases else "B" if clock[1] else "F"
        for (clock, _), phases in zip(groups, passes, strict=True)
    ]
    work = (instr.origin for instr in body if isinstance(instr.action, Compute) and not instr.aliases)
    sweeps = sorted({origin.sweep for origin in work if origin.backward})
    microbatches = [sum(sweep < clock[0] for sweep in sweeps) for clock, _ in groups]
    chunks, messages, sends = _messages(groups, kinds, microbatches)
    times = end_times(ORDERS["1f1b"], ranks, stages, len(sweeps)) if len(sweeps) > 1 else {}
    numbers = {instr: k for k, group in enumerate(groups.values()) for instr in group}
    order: dict[Turn, tuple[int, ...]] = {}
    for k, (chunk, group) in enumerate(zip(chunks, groups.values(), strict=True)):
        before = (order[Turn(j, 0)] for j in {numbers[x] for instr in group for x in sources[instr]} - {k})
        due = times.get(Action(chunk.stage, chunk.microbatch, chunk.kind), 0)
        order[Turn(k, 0)] = max([(due, 0), *((time, handovers + 1) for time, handovers in before)])
    table = Timetable.of(ranks, chunks, messages, order, loops=False)
    return Section(table, _without_sends(groups.values()), sends, (), len(sweeps))


def _earliest(body: Sequence[Instruction], sources: _Sources) -> dict[Instruction, _Clock]:
    clocks: dict[Instruction, _Clock] = {}
    for instr in body:
        origin = instr.origin
        own = origin.phase is not Phase.UPDATE and not isinstance(instr.action, Send)
        clock = (origin.sweep, int(origin.backward), 0) if own else (0, 0, 0)
        for source in sources[instr]:
            sweep, backward, handovers = clocks[source]
            clock = max(clock, (sweep, backward, handovers + (_stage(source) != origin.stage)))
        clocks[instr] = clock
    return clocks


def _delay(body: Sequence[Instruction], sources: _Sources, clocks: dict[Instruction, _Clock]) -> None:
    """Moves instructions down to the chunk that first reads them, as long as that is in their own pass.

    So a stage gathers and recomputes when it can go on. Of an update, only what needs no pass moves.
    """
    due: dict[Instruction, _Clock] = {}
    for instr in reversed(body):
        clock = clocks[instr]
        updates, limit = instr.origin.phase is Phase.UPDATE, due.get(instr, clock)
        if not instr.keeps_order and (clock == (0, 0, 0) if updates else limit[:2] == clock[:2]):
            clock = clocks[instr] = limit
        for source in sources[instr]:
            alike = _stage(source) == _stage(instr) and updates == (source.origin.phase is Phase.UPDATE)
            limit = clock if alike else clocks[source]
            due[source] = min(due.get(source, limit), limit)


_Groups = dict[tuple[_Clock, int], list[Instruction]]


def _grouped(body: Sequence[Instruction], keys: Mapping[Instruction, tuple[_Clock, int]]) -> _Groups:
    groups: _Groups = {key: [] for key in sorted(set(keys.values()))}
    for instr in body:
        groups[keys[instr]].append(instr)
    return groups


def _without_sends(groups: Iterable[Sequence[Instruction]]) -> list[list[Instruction]]:
    return [[instr for instr in group if not isinstance(instr.action, Send)] for group in groups]


def _messages(
    groups: _Groups, kinds: Sequence[Pass], microbatches: Sequence[int]
) -> tuple[list[Chunk], list[Message], list[list[Instruction]]]:
    """Returns the chunks, their messages, and the sends that make up each of those."""
    sends: defaultdict[Message, list[Instruction]] = defaultdict(list)
    for k, group in enumerate(groups.values()):
        for instr in group:
            if isinstance(instr.action, Send):
                sends[Message(k, instr.action.to)].append(instr)
    arriving: dict[LocalValue, int] = {x.outputs[0]: k for k, each in enumerate(sends.values()) for x in each}
    chunks = [
        Chunk(
            stage, kind, tuple(sorted({arriving[x] for i in group for x in i.inputs if x in arriving})), first
        )
        for ((_, stage), group), kind, first in zip(groups.items(), kinds, microbatches, strict=True)
    ]
    return chunks, list(sends), list(sends.values())
