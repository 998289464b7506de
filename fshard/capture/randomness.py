"""Numbers a step's random ops as it is traced, and follows what it does to torch's default generator."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fshard.compat.tracing import plain_dispatch
from fshard.ir.builder import Turn
from fshard.ir.loops import INCREMENT, later_salt
from fshard.ir.random import draw_key


class _Position(NamedTuple):
    """How far a stream of draws has come. One starts with the call, and one with each `manual_seed`."""

    salt: int = INCREMENT
    kernels: int = 0  # how many of its ops draw inside a kernel
    key: int | None = None  # None for the call's own
    state: Tensor | None = None  # of the generator, once it had given the key
    draws: int = 0
    stretch: int = 0  # the number of the `Stretch` that it was reached in, if any

    @property
    def seed(self) -> int:
        return self.salt ^ (self.key or 0) ^ self.stretch


@dataclass
class Stretch:
    """The draws of a part of the step that may be repeated."""

    positions: dict[int, _Position]  # of its `Streams`, by seed
    seed: int  # of the generator, as it begins
    number: int
    salts: set[int] = field(default_factory=set)
    strays: bool = False  # some draw came after a seed or a state from outside
    repeats: int = 1

    def is_unbroken(self) -> bool:
        """Returns whether its draws so far, and the next, all go on from where it began."""
        seed = torch.default_generator.initial_seed()
        now = self.positions.get(seed)
        return not self.strays and (seed == self.seed if now is None else now.stretch == self.number)

    def advance(self) -> tuple[int, int]:
        """Returns how many draws it has gone on by, and how many of those are inside a kernel."""
        first, last = map(self.positions.get, (self.seed, torch.default_generator.initial_seed()))
        return (last.draws - first.draws, last.kernels - first.kernels) if first and last else (0, 0)


class Streams:
    """Gives each random op its turn.

    The position in the stream is kept as the seed of torch's default generator, which is put back afterwards.
    So code that rewinds the generator to draw again, as `torch.utils.checkpoint` does, repeats its turns.
    Any other seed is the step's own, and gives a key as it would have if it had been set before the call.
    """

    def __init__(self) -> None:
        self._positions = {INCREMENT: _Position()}
        self._stretches: list[Stretch] = []
        self.left: Tensor | None = None  # the generator's state, if the step leaves it seeded

    @contextmanager
    def counting(self) -> Iterator[None]:
        state = torch.get_rng_state()
        torch.default_generator.manual_seed(INCREMENT)
        try:
            yield
            position = self._positions.get(torch.default_generator.initial_seed())
            self.left = torch.get_rng_state() if position is None else position.state
        finally:
            torch.set_rng_state(state)

    @contextmanager
    def stretch(self) -> Iterator[Stretch]:
        """Follows the draws inside. Afterwards, the stream is where all their `repeats` would leave it.

        Positions are marked as the stretch's own, so that going back to one from outside is noticed.
        """
        number, generator = len(self._stretches) + 1, torch.default_generator
        if position := self._positions.get(generator.initial_seed()):
            self._go_to(position._replace(stretch=number))
        self._stretches.append(stretch := Stretch(self._positions, generator.initial_seed(), number))
        try:
            yield stretch
        finally:
            if position := self._positions.get(generator.initial_seed()):
                draws, kernels = (count * (stretch.repeats - 1) for count in stretch.advance())
                self._go_to(_after(position, draws, kernels)._replace(stretch=0))

    def _go_to(self, position: _Position) -> None:
        self._positions[position.seed] = position
        torch.default_generator.manual_seed(position.seed)

    def next_turn(self, in_kernel: bool) -> Turn:
        position = self._positions.get(torch.default_generator.initial_seed())
        if position is None:
            with plain_dispatch():
                position = _Position(key=draw_key(), state=torch.get_rng_state())
        self._go_to(after := _after(position, 1, in_kernel))
        for stretch in self._stretches[-1:]:
            stretch.salts.add(after.salt)
            stretch.strays |= position.stretch != stretch.number
        return Turn(position.kernels if in_kernel else after.salt, position.key)


def _after(position: _Position, draws: int, kernels: int) -> _Position:
    salt = later_salt(position.salt, draws)
    return position._replace(salt=salt, draws=position.draws + draws, kernels=position.kernels + kernels)
