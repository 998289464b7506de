"""A schedule's vocabulary. It is the same on every rank."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from fshard.graph import Op, Origin, Value, is_view, packet_of
from fshard.layout import Layout, Slot
from fshard.layout.moves import Move
from fshard.policy import Unit
from fshard.propagate import Choice, Way


@dataclass(frozen=True, eq=False, slots=True)
class Piece:
    """A value in one layout."""

    value: Value
    layout: Layout

    @property
    def slot(self) -> Slot:
        assert self.layout.slot is not None
        return self.layout.slot

    def cast(self, dtype: torch.dtype) -> "Piece":
        return Piece(replace(self.value, dtype=dtype), self.layout)


@dataclass(frozen=True, eq=False)
class Compute:
    """An op, on the step's inputs in place of its own."""

    op: Op
    choice: Choice


@dataclass(frozen=True, eq=False)
class Shift:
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
class Kernel:
    """The same elementwise ops on consecutive members of a segment: one list of steps for each."""

    members: tuple[tuple["Step", ...], ...]


@dataclass(frozen=True, eq=False)
class Start:
    """Launches a step that communicates."""

    step: "Step"


@dataclass(frozen=True, eq=False)
class Finish:
    """Waits for it."""

    step: "Step"


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    action: Compute | Shift | Gather | Reduce | Kernel | Start | Finish
    inputs: tuple[Piece, ...]
    outputs: tuple[Piece, ...]
    origin: Origin

    @property
    def target(self) -> object:
        return self.action.op.target if isinstance(self.action, Compute) else None

    @property
    def way(self) -> Way | None:
        return self.action.choice.way if isinstance(self.action, Compute) else None

    @property
    def aliases(self) -> bool:
        """Whether the outputs can share the memory of the inputs."""
        action = self.action
        if isinstance(action, Compute):
            opaque = action.choice.handled or packet_of(action.op.target) is None
            return action.choice.way is Way.IDENTITY or is_view(action.op.target) or opaque
        if isinstance(action, Shift):
            return action.moves[0].local
        return isinstance(action, Gather) and not self.communicates

    @property
    def is_scalar(self) -> bool:
        """Whether it computes on single numbers, as the optimizer's bias correction does."""
        pieces = (*self.inputs, *self.outputs)
        return isinstance(self.action, Compute) and all(piece.value.numel == 1 for piece in pieces)

    @property
    def communicates(self) -> bool:
        """Of a `Shift`, a `Gather` or a `Reduce`: whether it has other ranks to talk to."""
        if isinstance(self.action, Shift):
            return not self.action.moves[0].local
        if isinstance(self.action, Gather):
            return any(piece.slot.segment.ranks > 1 for piece in self.inputs)
        return isinstance(self.action, Reduce) and bool(self.action.axes)

    def reading(self, replacements: Mapping[Piece, Piece]) -> "Step":
        inputs = tuple(replacements.get(piece, piece) for piece in self.inputs)
        return self if inputs == self.inputs else replace(self, inputs=inputs)


def readers_of(steps: Iterable[Step]) -> defaultdict[Piece, list[Step]]:
    readers: defaultdict[Piece, list[Step]] = defaultdict(list)
    for step in steps:
        for piece in dict.fromkeys(step.inputs):
            readers[piece].append(step)
    return readers


def makers_of(steps: Iterable[Step]) -> dict[Piece, Step]:
    return {piece: step for step in steps for piece in step.outputs}
