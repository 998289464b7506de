"""Numbers a step's random ops as it is traced, and follows what it does to torch's default generator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from fshard.compat.tracing import plain_dispatch
from fshard.ir.builder import Turn
from fshard.ir.random import draw_key

_MULTIPLIER, _INCREMENT = 6364136223846793005, 1442695040888963407  # Knuth's full-period generator


class _Position(NamedTuple):
    """How far a stream of draws has come. One starts with the call, and one with each `manual_seed`."""

    salt: int = _INCREMENT
    kernels: int = 0  # how many of its ops draw inside a kernel
    key: int | None = None  # None for the call's own
    state: Tensor | None = None  # of the generator, once it had given the key


class Streams:
    """Gives each random op its turn.

    The position in the stream is kept as the seed of torch's default generator, which is put back afterwards.
    So code that rewinds the generator to draw again, as `torch.utils.checkpoint` does, repeats its turns.
    Any other seed is the step's own, and gives a key as it would have if it had been set before the call.
    """

    def __init__(self) -> None:
        self._positions = {_INCREMENT: _Position()}
        self.left: Tensor | None = None  # the generator's state, if the step leaves it seeded

    @contextmanager
    def counting(self) -> Iterator[None]:
        state = torch.get_rng_state()
        torch.default_generator.manual_seed(_INCREMENT)
        try:
            yield
            position = self._positions.get(torch.default_generator.initial_seed())
            self.left = torch.get_rng_state() if position is None else position.state
        finally:
            torch.set_rng_state(state)

    def next_turn(self, in_kernel: bool) -> Turn:
        position = self._positions.get(torch.default_generator.initial_seed())
        if position is None:
            with plain_dispatch():
                position = _Position(key=draw_key(), state=torch.get_rng_state())
        salt = (position.salt * _MULTIPLIER + _INCREMENT) % (1 << 62)
        seed = salt ^ (position.key or 0)
        self._positions[seed] = position._replace(salt=salt, kernels=position.kernels + in_kernel)
        torch.default_generator.manual_seed(seed)
        return Turn(position.kernels if in_kernel else salt, position.key)
