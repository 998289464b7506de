"""What a pipeline costs: when each rank takes its turns, how long it idles, and the most that it holds."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch

from fshard.errors.arguments import checks_arguments
from fshard.ir import MeshShape
from fshard.ir.timetable import Await, Swap, Timetable, Turn
from fshard.passes.lower.driver import lower
from fshard.passes.lower.program import Program
from fshard.passes.lower.trips import chunks_of, loops_of
from fshard.passes.pipeline import Scheduled
from fshard.passes.stages import StagedSchedule
from fshard.passes.stages.chunks import Section
from fshard.planner.hardware import Hardware
from fshard.planner.memory import Memory, memory_of, worst_peak_bytes
from fshard.planner.tasks import Task, simulate, tasks_of


class Span(NamedTuple):
    """When the ranks at one position take a turn."""

    position: int
    stage: int
    kind: str
    microbatch: int
    start: float
    stop: float


class _Section(NamedTuple):
    table: Timetable
    sizes: Sequence[int]  # of its messages
    places: Mapping[int, int]  # for each chunk, which it is of those in its rank's program
    ideal: Sequence[float]  # the time of each chunk, in the textbook
    has_passes: bool  # it runs microbatches, and not only what comes before or after them


@dataclass(frozen=True, eq=False)
class _Costs:
    """What is known of one position's program. Positions that do the same work share it."""

    tasks: Sequence[Task]  # without the transfers between stages
    chunks: Sequence[range]
    peaks: Sequence[Memory]  # of each chunk, with one microbatch under way
    held: Sequence[int]  # the bytes that a microbatch keeps after each chunk of a loop
    peak: Memory  # of the whole program, likewise
    worst: int | None  # what a rank needs beyond that if its experts get every token

    @staticmethod
    def of(program: Program, memory: Sequence[Memory], mesh: MeshShape, device: torch.device) -> "_Costs":
        calls, chunks = program.calls, chunks_of(program.calls, 0, len(program.calls))
        held = [0] * len(chunks)
        for begin, end in loops_of(calls):
            for k, chunk in enumerate(chunks):
                if begin < chunk[-1] < end:
                    chunks[k] = range(max(chunk.start, begin + 1), chunk.stop)
                    held[k] = memory[chunk[-1]].total - memory[begin].total
        tasks = [
            replace(task, collectives=()) if any(c.kind == "send" for c in task.collectives) else task
            for task in tasks_of(calls, mesh, device)
        ]
        peaks = [_largest(memory[chunk.start : chunk.stop]) for chunk in chunks]
        worst = worst_peak_bytes(program, memory)
        peak = _largest(memory)
        return _Costs(tasks, chunks, peaks, held, peak, worst and worst - peak.total)

    def seconds(self, mesh: MeshShape, hardware: Hardware) -> tuple[list[float], float]:
        """Returns the time of each chunk, and that of all else."""
        timeline = simulate(self.tasks, mesh, hardware)
        ends = [0.0, *(stop for _, stop in timeline.tasks)]
        chunks = [ends[chunk.stop] - ends[chunk.start] for chunk in self.chunks]
        return chunks, timeline.total - sum(chunks)


def _largest(memory: Sequence[Memory]) -> Memory:
    return max(memory, key=lambda each: each.total)


@checks_arguments()
@dataclass(frozen=True, repr=False)
class Pipeline:
    """A plan's pipeline. A bubble is the time that the ranks idle, over the time that they work."""

    mesh: MeshShape
    axis: str
    schedule: str
    stages: int
    microbatches: int
    hardware: Hardware
    _sections: Sequence[_Section] = field(compare=False)
    _costs: Sequence[_Costs] = field(compare=False)  # by position

    def __repr__(self) -> str:
        return (
            f"{self.schedule} over {self.stages} stages and {self.microbatches} microbatches: bubble "
            f"{self.bubble:.1%}, or {self.ideal_bubble:.1%} with equal stages and free transfers"
        )

    @cached_property
    def memory(self) -> tuple[Memory, ...]:
        """What a rank holds at its peak, for each position on the axis."""
        return tuple(
            _largest([costs.peak, *(peak.plus(more) for peak, more in self._turns(position))])
            for position, costs in enumerate(self._costs)
        )

    @property
    def peak_bytes(self) -> tuple[int, ...]:
        return tuple(memory.total for memory in self.memory)

    @property
    def worst_peak_bytes(self) -> int | None:
        """The largest peak if one rank's experts get every token of every microbatch. None if none travel."""
        bounds = [
            peak + costs.worst * (1 + max(self.under_way(k), default=0) // max(1, *costs.held))
            for k, (peak, costs) in enumerate(zip(self.peak_bytes, self._costs, strict=True))
            if costs.worst is not None
        ]
        return max(*bounds, *self.peak_bytes) if bounds else None

    def under_way(self, position: int) -> list[int]:
        """For each turn of a position, the bytes that other microbatches and their transfers hold."""
        return [more for _, more in self._turns(position)]

    def _turns(self, position: int) -> Iterator[tuple[Memory, int]]:
        costs = self._costs[position]
        for table, sizes, places, *_ in self._sections:
            held: Counter[Hashable] = Counter()  # by trip, and by parcel
            for step in table.by_position[position]:
                if isinstance(step, Turn):
                    for key in (step.trip, *((k, step.trip) for k in table.chunks[step.chunk].needs)):
                        del held[key]
                    yield costs.peaks[places[step.chunk]], held.total() * table.loops
                    held[step.trip] = costs.held[places[step.chunk]]
                elif isinstance(step, Await):
                    del held[step.swap.sent]
                else:
                    held.update({x: sizes[x[0]] for x in (step.sent, step.received) if x})

    @cached_property
    def _seconds(self) -> list[tuple[list[float], float]]:
        known = {costs: costs.seconds(self.mesh, self.hardware) for costs in set(self._costs)}
        return [known[costs] for costs in self._costs]

    def _timed(self, sections: Sequence[_Section]) -> list[Span]:
        axes = [self.mesh.names.index(self.axis)]
        return _replay(
            sections,
            lambda section, position, k: self._seconds[position][0][section.places[k]],
            lambda nbytes: self.hardware.exchange("send", nbytes, axes, self.mesh),
        )

    @cached_property
    def spans(self) -> list[Span]:
        """Every turn of the step, in predicted seconds."""
        return self._timed(self._sections)

    @property
    def step_time(self) -> float:
        return max(span.stop + self._seconds[span.position][1] for span in self.spans)

    @property
    def _passes(self) -> Sequence[_Section]:
        return [section for section in self._sections if section.has_passes]

    @cached_property
    def bubble(self) -> float:
        """That of the microbatches' passes, on the plan's hardware."""
        return self._bubble(self._timed(self._passes))

    @cached_property
    def ideal_spans(self) -> list[Span]:
        """The passes, if each forward one takes 1, each backward one 2, and a transfer nothing."""
        spans = _replay(self._passes, lambda section, position, k: section.ideal[k], lambda nbytes: 0)
        return [span for span in spans if span.stop > span.start]

    @property
    def ideal_bubble(self) -> float:
        """That of `ideal_spans`, which is the textbook's."""
        return self._bubble(self.ideal_spans)

    def _bubble(self, spans: Sequence[Span]) -> float:
        busy = sum(span.stop - span.start for span in spans) / len(self._costs)
        return max(span.stop for span in spans) / busy - 1 if busy else 0.0


def _replay(
    sections: Sequence[_Section],
    duration: Callable[[_Section, int, int], float],
    transfer: Callable[[int], float],
) -> list[Span]:
    """Times the turns. A swap starts once both ranks have reached it, and ended their earlier ones."""
    ranks, spans, earlier = sections[0].table.ranks, [], 0
    now, link = [0.0] * ranks, [0.0] * ranks
    for section in sections:
        done: dict[tuple[int, Swap], float] = {}
        for position, step in section.table.steps:
            if isinstance(step, Turn):
                stage, kind, _, first = section.table.chunks[step.chunk]
                kind = kind if section.has_passes else "U"
                start, now[position] = now[position], now[position] + duration(section, position, step.chunk)
                spans.append(Span(position, stage, kind, earlier + first + step.trip, start, now[position]))
            elif isinstance(step, Await):
                now[position] = max(now[position], done[position, step.swap])
            elif (position, step) not in done:
                nbytes = max(section.sizes[x[0]] for x in (step.sent, step.received) if x)
                end = max(times[k] for times in (now, link) for k in (position, step.peer)) + transfer(nbytes)
                link[position] = link[step.peer] = end
                done[position, step] = done[step.peer, Swap(position, step.received, step.sent)] = end
        earlier = 1 + max(span.microbatch for span in spans) if section.has_passes and spans else earlier
    return spans


def pipeline_of(
    scheduled: Scheduled, first: Program, memory: Sequence[Memory], device: torch.device, hardware: Hardware
) -> Pipeline:
    """Returns the pipeline of a call, given the first position's program and its memory."""
    schedule = scheduled.schedule
    assert isinstance(schedule, StagedSchedule)
    mesh, axis = schedule.mesh, schedule.axis
    known, costs = {schedule.likeness(0): _Costs.of(first, memory, mesh, device)}, []
    for position in range(mesh.sizes[axis]):
        if (key := schedule.likeness(position)) not in known:
            program = lower(schedule, mesh.peer([axis], mesh.origin, position), device)
            known[key] = _Costs.of(program, memory_of(scheduled, program, device), mesh, device)
        costs.append(known[key])
    sections, counts = [], [0] * len(costs)
    for section in schedule.sections:
        places = {}
        for position in range(len(costs)):
            for chunk in section.table.chunks_at(position):
                places[chunk], counts[position] = counts[position], counts[position] + 1
        sent = ([send.inputs[0] for send in sends] for sends in section.sends)
        sizes = [
            sum(
                math.prod(x.layout.piece_shape(x.value.shape, mesh.origin)) * x.value.dtype.itemsize
                for x in values
            )
            for values in sent
        ]
        has_passes = section.microbatches > 0 or len(schedule.sections) == 1
        sections.append(_Section(section.table, sizes, places, _ideal_times(section), has_passes))
    name = mesh.names[axis]
    return Pipeline(
        mesh, name, schedule.name, schedule.stages, schedule.microbatches, hardware, sections, costs
    )


def _ideal_times(section: Section) -> list[float]:
    """A pass's time goes to its largest chunk. If the weights' gradients are apart, they take half."""
    chunks, times = section.table.chunks, [0.0] * len(section.chunks)
    by_size = sorted(range(len(chunks)), key=lambda k: len(section.chunks[k]))
    largest = {(chunks[k].stage, chunks[k].microbatch, chunks[k].kind): k for k in by_size}
    for (stage, microbatch, kind), k in largest.items():
        halved = all((stage, microbatch, half) in largest for half in "BW")
        times[k] = 0 if kind == "U" else 1 if kind == "F" or halved else 2
    return times
