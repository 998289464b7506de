"""A schedule's instructions, which all ranks share, and the ways to order, merge and repeat them."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fshard.compat.ops import is_view, packet_of
from fshard.ir import Layout, Slot
from fshard.ir.effects import Effect
from fshard.ir.graph import Op, Origin, Value
from fshard.ir.layout import Move
from fshard.ir.timetable import Timetable
from fshard.passes.propagate import Choice, Execution
from fshard.policy import Unit


@dataclass(frozen=True, eq=False, slots=True)
class LocalValue:
    """A value in one layout."""

    value: Value
    layout: Layout

    @property
    def slot(self) -> Slot:
        assert self.layout.slot is not None
        return self.layout.slot

    def cast(self, dtype: torch.dtype) -> "LocalValue":
        return LocalValue(replace(self.value, dtype=dtype), self.layout)


@dataclass(frozen=True, eq=False)
class Compute:
    """An op, on the instruction's inputs in place of its own."""

    op: Op
    choice: Choice


@dataclass(frozen=True, eq=False)
class Reshard:
    """A move of each input. Only small all-reduces have several, packed into one collective."""

    moves: tuple[Move, ...]
    reason: str


@dataclass(frozen=True, eq=False)
class Gather:
    """Members of a unit, from their slots to whole, in the dtypes of the outputs."""

    unit: Unit
    reason: str = ""


@dataclass(frozen=True, eq=False)
class Reduce:
    """Values into a unit's slots, summed over `axes`: a reduce-scatter, or a copy if there are none.

    If the inputs are in their slots already, it is an all-reduce over the replicas.
    """

    unit: Unit
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class FlatUpdate:
    """The same elementwise ops on consecutive members of a segment: one list of instructions for each."""

    members: tuple[tuple["Instruction", ...], ...]


@dataclass(frozen=True, eq=False)
class Send:
    """Hands a value to the ranks at another position of a pipeline. Its result is their copy.

    In one position's schedule, it has become an `Exchange` or a `Post`.
    """

    to: int


@dataclass(frozen=True, eq=False)
class Exchange:
    """Sends its inputs to a peer on the stages' axis, and receives its outputs from that."""

    axis: int
    peer: int
    origins: tuple[Origin | None, ...]  # of what it sends and of what it receives, if anything


@dataclass(frozen=True, eq=False)
class Post:
    """In a pipeline's loop, hands its inputs over as a message, or else takes its outputs from one."""

    message: int


@dataclass(frozen=True, eq=False)
class Turns:
    """Begins a pipeline's loop. `contents` has the values and the origin of each of this rank's messages."""

    begin: Op
    axis: int
    table: Timetable
    contents: Mapping[int, tuple[Sequence[LocalValue], Origin]]


@dataclass(frozen=True, eq=False)
class EndTurn:
    """Ends one of a stage's chunks."""


@dataclass(frozen=True, eq=False)
class Start:
    """Launches an instruction that communicates."""

    instr: "Instruction"


@dataclass(frozen=True, eq=False)
class Wait:
    """Waits for it."""

    instr: "Instruction"


@dataclass(frozen=True, eq=False, slots=True)
class Instruction:
    action: (
        Compute
        | Reshard
        | Gather
        | Reduce
        | FlatUpdate
        | Send
        | Exchange
        | Post
        | Turns
        | EndTurn
        | Start
        | Wait
    )
    inputs: tuple[LocalValue, ...]
    outputs: tuple[LocalValue, ...]
    origin: Origin

    @property
    def target(self) -> object:
        return self.action.op.target if isinstance(self.action, Compute) else None

    @property
    def execution(self) -> Execution | None:
        return self.action.choice.execution if isinstance(self.action, Compute) else None

    @property
    def effect(self) -> Effect:
        return self.action.op.effect if isinstance(self.action, Compute) else Effect.PURE

    @property
    def keeps_order(self) -> bool:
        """Whether it must stay after the last instruction of which this is true, as if it read a result."""
        return isinstance(self.action, Compute) and not self.action.op.effect.may.reorder

    @property
    def is_tap(self) -> bool:
        """Whether it only notes a value. That is no reason to keep the value, or to make it later."""
        return self.effect is Effect.NOTES

    @property
    def aliases(self) -> bool:
        """Whether the outputs can share the memory of the inputs."""
        action = self.action
        if isinstance(action, Compute):
            opaque = action.choice.handled or packet_of(action.op.target) is None
            return action.choice.execution is Execution.IDENTITY or is_view(action.op.target) or opaque
        if isinstance(action, Reshard):
            return action.moves[0].local
        return isinstance(action, Gather) and not self.communicates

    @property
    def is_scalar(self) -> bool:
        """Whether it computes on single numbers, as the optimizer's bias correction does."""
        pieces = (*self.inputs, *self.outputs)
        return isinstance(self.action, Compute) and all(piece.value.numel == 1 for piece in pieces)

    @property
    def communicates(self) -> bool:
        """Whether it is a collective that has other ranks to talk to. A rule's handler doesn't count."""
        if isinstance(self.action, Compute):
            op = self.action.op
            return op.effect is Effect.COMMUNICATES and bool(op.inputs) and op.arguments["size"] > 1
        if isinstance(self.action, Reshard):
            return not self.action.moves[0].local
        if isinstance(self.action, Gather):
            return any(piece.slot.segment.ranks > 1 for piece in self.inputs)
        return isinstance(self.action, Reduce) and bool(self.action.axes)

    def on_stage(self, stage: int | None) -> "Instruction":
        return Instruction(self.action, self.inputs, self.outputs, self.origin._replace(stage=stage))

    def reading(self, replacements: Mapping[LocalValue, LocalValue]) -> "Instruction":
        inputs = tuple(replacements.get(piece, piece) for piece in self.inputs)
        return self if inputs == self.inputs else replace(self, inputs=inputs)


def readers_of(instrs: Iterable[Instruction]) -> defaultdict[LocalValue, list[Instruction]]:
    readers: defaultdict[LocalValue, list[Instruction]] = defaultdict(list)
    for instr in instrs:
        for piece in dict.fromkeys(instr.inputs):
            readers[piece].append(instr)
    return readers


def makers_of(instrs: Iterable[Instruction]) -> dict[LocalValue, Instruction]:
    return {piece: instr for instr in instrs for piece in instr.outputs}


def in_order(instrs: Sequence[Instruction]) -> list[Instruction]:
    """Sorts the instructions after their inputs, and otherwise leaves them in their order."""
    makers = makers_of(instrs)
    index = {instr: i for i, instr in enumerate(instrs)}
    followers: list[list[int]] = [[] for _ in instrs]
    waiting: list[int] = []
    last_ordered: list[int] = []
    for i, instr in enumerate(instrs):
        needs = {index[makers[piece]] for piece in instr.inputs if piece in makers}
        if instr.keeps_order:
            needs.update(last_ordered)
            last_ordered = [i]
        waiting.append(len(needs))
        for j in needs:
            followers[j].append(i)
    ready = [i for i, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        i = heapq.heappop(ready)
        ordered.append(instrs[i])
        for j in followers[i]:
            waiting[j] -= 1
            if not waiting[j]:
                heapq.heappush(ready, j)
    assert len(ordered) == len(instrs), "a merge made a cycle"
    return ordered


def depths(instrs: Iterable[Instruction], members: Collection[Instruction]) -> dict[Instruction, int]:
    """How many members lie on the longest path to each member. Those of one depth can be merged."""
    depth_of: dict[LocalValue, int] = {}
    found, ordered_depth = {}, 0
    for instr in instrs:
        depth = max((depth_of.get(piece, 0) for piece in instr.inputs), default=0)
        if instr.keeps_order:
            depth = ordered_depth = max(depth, ordered_depth)
        if instr in members:
            found[instr] = depth
            depth += 1
        if depth:
            depth_of.update(dict.fromkeys(instr.outputs, depth))
    return found


def merged(
    instrs: Sequence[Instruction],
    groups: Iterable[Sequence[Instruction]],
    merge: Callable[[Sequence[Instruction]], Sequence[Instruction]],
) -> list[Instruction]:
    """The instructions with each group replaced, where its last member was, by `merge(group)`."""
    position = {instr: i for i, instr in enumerate(instrs)}
    replaced: dict[Instruction, Sequence[Instruction]] = {}
    for group in groups:
        replaced.update(dict.fromkeys(group, ()))
        replaced[max(group, key=position.__getitem__)] = merge(group)
    return in_order([new for instr in instrs for new in replaced.get(instr, (instr,))])


def needed(instrs: Sequence[Instruction], outputs: Iterable[LocalValue]) -> list[Instruction]:
    """The instructions without those whose results nothing reads, and that may be dropped."""
    live, kept = set(outputs), []
    for instr in reversed(instrs):
        if not live.isdisjoint(instr.outputs) or not instr.outputs or not instr.effect.may.drop:
            kept.append(instr)
            live.update(instr.inputs)
    return kept[::-1]


def ancestors(
    pieces: Iterable[LocalValue], recipes: Mapping[LocalValue, Instruction], done: Collection[LocalValue]
) -> Iterator[Instruction]:
    """The recipes that lead to `pieces`, each after its own, stopping at pieces that are `done`."""
    seen: set[Instruction] = set()
    stack: list[tuple[LocalValue, bool]] = [(piece, False) for piece in reversed(list(pieces))]
    while stack:
        piece, ready = stack.pop()
        instr = recipes.get(piece)
        if instr is not None and ready:
            yield instr
        elif instr is not None and piece not in done and instr not in seen:
            seen.add(instr)
            stack.append((piece, True))
            stack.extend((source, False) for source in reversed(instr.inputs))


def redone(instr: Instruction, copies: dict[LocalValue, LocalValue]) -> Instruction:
    """`instr` again, on the `copies` of its inputs. Its own outputs' copies are added to them."""
    outputs = tuple(LocalValue(piece.value, piece.layout) for piece in instr.outputs)
    inputs = tuple(copies.get(piece, piece) for piece in instr.inputs)
    copies.update(zip(instr.outputs, outputs, strict=True))
    return Instruction(instr.action, inputs, outputs, instr.origin)
