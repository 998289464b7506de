"""The ops of a loop, whose body lies once in the graph, between `BEGIN` and `END`.

    trip = begin_loop(trips, kernel_draws)
    x = pick(batch, trip, start, step)
    state = carry(initial)
    ...
    final = carry_on(state, new_state)
    total = total(term, earlier)
    end_loop(trip)

The results of `carry_on` and `total` exist once the loop is over. Nothing else that differs from trip to trip
is read outside it. Loops don't nest, so they cut a step into *sections*: the odd ones are their bodies.
"""

from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import Tensor

from fshard.compat.bindings import define_op
from fshard.ir.graph import Op
from fshard.ir.random import GAMMA, signed

_MULTIPLIER, INCREMENT = 6364136223846793005, 1442695040888963407  # Knuth's full-period generator
_SALTS = 1 << 62

_POINTWISE = (torch.Tag.pointwise,)
torch.library.define("fshard::begin_loop", "(int trips, int kernel_draws) -> Tensor")
torch.library.define("fshard::end_loop", "(Tensor trip) -> ()")
torch.library.define("fshard::pick", "(Tensor(a) x, Tensor trip, int start, int step) -> Tensor(a)")
torch.library.define("fshard::total", "(Tensor term, Tensor? earlier) -> Tensor", tags=_POINTWISE)
torch.library.define("fshard::carry", "(Tensor initial) -> Tensor", tags=_POINTWISE)
torch.library.define("fshard::carry_on", "(Tensor state, Tensor new_state) -> Tensor", tags=_POINTWISE)

BEGIN = torch.ops.fshard.begin_loop.default
"""Gives the trip's number, as a 0-d tensor on the CPU. `kernel_draws` ops of a trip draw inside a kernel."""

END = torch.ops.fshard.end_loop.default

PICK = torch.ops.fshard.pick.default
"""Gives `x[start + trip :: step]`, which has one shape for all the trips."""

TOTAL = torch.ops.fshard.total.default
"""Gives the sum of all the trips' terms, added in order to `earlier`, which is made before the loop."""

CARRY = torch.ops.fshard.carry.default
"""Gives `initial` on the first trip, and on each later one what the trip before gave to `CARRY_ON`."""

CARRY_ON = torch.ops.fshard.carry_on.default
"""Hands the next value of a `CARRY` to the next trip. Gives that of the last trip."""

LOOP_OPS = frozenset((BEGIN, END, PICK, TOTAL, CARRY, CARRY_ON))


@lru_cache(maxsize=1024)
def _jump(draws: int) -> tuple[int, int]:
    """Returns the factor and the addend that take a salt this many draws on."""
    factor = pow(_MULTIPLIER, draws, (_MULTIPLIER - 1) * _SALTS)
    return factor, (factor - 1) // (_MULTIPLIER - 1) * INCREMENT


def later_salt(salt: int, draws: int) -> int:
    """Returns the salt of the random op that comes `draws` after the one with `salt`.

    >>> later_salt(7, 3) == later_salt(later_salt(later_salt(7, 1), 1), 1)
    True
    """
    factor, addend = _jump(draws)
    return (salt * factor + addend) % _SALTS


def _trip_key(key: Tensor, trip: Tensor, salt: int, draws: int) -> Tensor:
    return key + signed((later_salt(salt, int(trip) * draws) - salt) * GAMMA)


TRIP_KEY = define_op(
    "trip_key(Tensor key, Tensor trip, int salt, int draws) -> Tensor",
    _trip_key,
    lambda key, trip, salt, draws: torch.empty_like(key),
)
"""Gives the key with which `salt` draws what the salt `trip * draws` later would with `key`."""


def entering(op: Op) -> int | None:
    """Returns the position of the input that the op reads once, before its loop, if it has one."""
    if op.target is CARRY:
        return 0
    return 1 if op.target is TOTAL and len(op.inputs) > 1 else None


def trips_by_section(ops: Iterable[Op]) -> dict[int, int]:
    """Returns how often the body of each loop runs, by its section."""
    return {op.origin.section: op.args[0] for op in ops if op.target is BEGIN}
