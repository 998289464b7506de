"""What the ranks of a pipeline do in one section of a step, in order, and the proof that none waits forever.

Each stage's instructions are cut into *chunks*, which run without waiting for another stage. A *turn* runs a
chunk for one microbatch, and what it makes for another rank leaves as one *message* when it ends.

NCCL pairs sends with receives by their order alone, and a send blocks until it is received. So all transfers
have one order, that of the turns which make them, and both ranks of each start it at that place.
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from fshard.errors import PolicyError

Pass = Literal["F", "B", "W", "U"]
"""Forward; backward; the weights' gradients, if they are apart from that; and other work, such as updates."""


class Chunk(NamedTuple):
    stage: int
    kind: Pass
    needs: tuple[int, ...] = ()  # the messages that it reads
    microbatch: int = 0  # outside a loop: how many backward passes come before it


class Message(NamedTuple):
    chunk: int  # that makes it
    to: int  # a position on the stages' axis


class Turn(NamedTuple):
    chunk: int
    trip: int


Parcel = tuple[int, int]
"""A message, and the trip that it is of."""


class Swap(NamedTuple):
    """Starts a send, a receive, or two that cross."""

    peer: int
    sent: Parcel | None
    received: Parcel | None


class Await(NamedTuple):
    swap: Swap


Step = Turn | Swap | Await


@dataclass(frozen=True, eq=False)
class Timetable:
    """`steps` are those of all the positions, in an order in which they can run.

    In a loop, a rank runs each trip's chunks in the order of `chunks`.
    """

    ranks: int
    chunks: tuple[Chunk, ...]
    messages: tuple[Message, ...]
    steps: tuple[tuple[int, Step], ...]
    trips: int
    loops: bool

    @staticmethod
    def of(
        ranks: int,
        chunks: Sequence[Chunk],
        messages: Sequence[Message],
        ends: Mapping[Turn, tuple[int, ...]],
        loops: bool,
    ) -> "Timetable":
        """Returns the timetable for turns that end at these times, which only order them."""
        steps, trips = _steps(ranks, chunks, messages, ends), 1 + max((x.trip for x in ends), default=0)
        return Timetable(ranks, tuple(chunks), tuple(messages), tuple(steps), trips, loops)

    @cached_property
    def by_position(self) -> Sequence[Sequence[Step]]:
        steps: list[list[Step]] = [[] for _ in range(self.ranks)]
        for position, step in self.steps:
            steps[position].append(step)
        return steps

    def chunks_at(self, position: int) -> list[int]:
        """Returns a rank's chunks, in the order of its program."""
        if self.loops:
            return [k for k, chunk in enumerate(self.chunks) if chunk.stage % self.ranks == position]
        return [step.chunk for step in self.by_position[position] if isinstance(step, Turn)]


def _steps(
    ranks: int, chunks: Sequence[Chunk], messages: Sequence[Message], ends: Mapping[Turn, tuple[int, ...]]
) -> Iterator[tuple[int, Step]]:
    """A rank waits for a receive just before it reads it, and for a send one turn after it has started."""
    made = defaultdict(list)
    for k, message in enumerate(messages):
        made[message.chunk].append(k)
    started: list[list[Swap]] = [[] for _ in range(ranks)]

    def awaits(position: int, swaps: Sequence[Swap]) -> Iterator[tuple[int, Step]]:
        started[position] = [swap for swap in started[position] if swap not in swaps]
        return ((position, Await(swap)) for swap in swaps)

    for _, turns in itertools.groupby(sorted(ends, key=ends.__getitem__), ends.__getitem__):
        leaving: defaultdict[tuple[int, int], list[Parcel]] = defaultdict(list)
        overdue = {}
        for turn in turns:
            chunk = chunks[turn.chunk]
            position, needed = chunk.stage % ranks, [(k, turn.trip) for k in chunk.needs]
            yield from awaits(position, [swap for swap in started[position] if swap.received in needed])
            yield position, turn
            overdue[position] = [swap for swap in started[position] if swap.sent]
            for k in made[turn.chunk]:
                leaving[position, messages[k].to].append((k, turn.trip))
        # Pairs whose positions differ in the same bits share no rank, so they all swap at once.
        for a, b in sorted({(min(pair), max(pair)) for pair in leaving}, key=lambda x: (x[0] ^ x[1], x)):
            for up, down in itertools.zip_longest(leaving[a, b], leaving[b, a]):
                for position, swap in ((a, Swap(b, up, down)), (b, Swap(a, down, up))):
                    started[position].append(swap)
                    yield position, swap
        for position, swaps in overdue.items():
            yield from awaits(position, swaps)
    for position in range(ranks):
        yield from awaits(position, started[position])


def check_no_deadlock(table: Timetable) -> None:
    """Raises unless every rank gets through its steps, even if each swap blocks until its peer's has started.

    A backend that lets ranks go further only waits less. Each section's timetable can be checked alone, since
    a rank has finished its swaps when it leaves one.
    """
    queues = [deque(steps) for steps in table.by_position]
    ranks = [_Rank(table, position) for position in range(table.ranks)]
    ready = list(range(table.ranks))
    while ready:
        queue = queues[position := ready.pop()]
        while queue:
            if isinstance(step := queue[0], Swap):
                other = queues[step.peer]
                if not other or other[0] != Swap(position, step.received, step.sent):
                    break
                ranks[step.peer].take(other.popleft())
                ready.append(step.peer)
            ranks[position].take(queue.popleft())
    if stuck := [ranks[position].spell(queue[0]) for position, queue in enumerate(queues) if queue]:
        raise PolicyError(f"The pipeline's schedule has a deadlock: {', while '.join(stuck)}.")
    for rank in ranks:
        rank.finish()


class _Rank:
    """What one rank has done, in the proof."""

    def __init__(self, table: Timetable, position: int) -> None:
        self._table, self._position, self._chain = table, position, table.chunks_at(position)
        self._turns: set[Turn] = set()
        self._progress: Counter[int] = Counter()  # by trip
        self._arrived: set[Parcel | None] = set()
        self._in_flight: set[Swap] = set()

    def take(self, step: Step) -> None:
        if isinstance(step, Turn):
            needs = ((k, step.trip) for k in self._table.chunks[step.chunk].needs)
            next_up = self._chain[self._progress[step.trip] :][:1]
            ready = self._arrived.issuperset(needs) and next_up == [step.chunk]
            self._turns.add(step)
            self._progress[step.trip] += 1
        elif isinstance(step, Swap):
            ready = not step.sent or (self._table.messages[step.sent[0]].chunk, step.sent[1]) in self._turns
            self._in_flight.add(step)
        else:
            ready = step.swap in self._in_flight
            self._in_flight.discard(step.swap)
            self._arrived.add(step.swap.received)
        if not ready:
            raise PolicyError(f"The pipeline's schedule is out of order: {self.spell(step)} too soon.")

    def finish(self) -> None:
        turns = (Turn(chunk, trip) for trip in range(self._table.trips) for chunk in self._chain)
        undone: list[Step] = [*self._in_flight, *(turn for turn in turns if turn not in self._turns)]
        if undone:
            raise PolicyError(f"The pipeline's schedule ends before {self.spell(undone[0])}.")

    def spell(self, step: Step) -> str:
        table = self._table

        def named(chunk: int, trip: int) -> str:
            stage, kind, _, first = table.chunks[chunk]
            return f"{kind}{first + trip} of stage {stage}"

        if isinstance(step, Turn):
            return f"position {self._position} runs {named(*step)}"
        swap = step if isinstance(step, Swap) else step.swap
        halves = (
            f"{verb} {named(table.messages[parcel[0]].chunk, parcel[1])} {word} {swap.peer}"
            for verb, word, parcel in (("sends", "to", swap.sent), ("receives", "from", swap.received))
            if parcel
        )
        return f"position {self._position} {' and '.join(halves)}"
