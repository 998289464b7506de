"""Holds a flat tensor's values as an expression, of which any range can be computed without the rest.

An expression is made of fills, draws and elementwise ops. Each is computed by torch's own kernel, on fixed
tiles, so a range has the values that running the ops on the whole tensor gives, to the bit.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.compat.ops import Target
from fshard.compat.tensors import is_twister
from fshard.io.init.twister import jumped
from fshard.ir.graph import find_in_call, map_call

TILE = 1 << 17  # elements: a multiple of every kernel's vector width, that stays in the cache


@dataclass(frozen=True, eq=False)
class InitOp:
    """One op's result. Its tensor arguments are `InitExpr`s of its own length, or 0-d tensors.

    An op that `overwrites` is in place, and reads nothing of its first argument, which `args` leaves out.
    A draw has the `state` that its generator started in.
    """

    numel: int
    dtype: torch.dtype
    op: Target
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    overwrites: bool = False
    in_place: bool = False
    state: Tensor | None = None

    @cached_property
    def depth(self) -> int:
        return 1 + max((operand.depth for operand in self._operands()), default=0)

    @cached_property
    def key(self) -> str:
        """A digest of all that decides the values, which is the same in every process."""
        args, kwargs = map_call(self.args, self.kwargs, Tensor, lambda x: (x.item(), x.dtype))
        call = map_call(args, kwargs, InitExpr, lambda operand: operand.key)
        state = b"" if self.state is None else self.state.numpy().tobytes()
        return _digest(repr((self.numel, self.dtype, str(self.op), call)).encode() + state)

    @property
    def last_tile(self) -> int:
        """It takes the remainder too, since a kernel treats the end of a tensor specially."""
        return max(self.numel // TILE - 1, 0)

    def tile_range(self, tile: int) -> tuple[int, int]:
        return tile * TILE, self.numel if tile == self.last_tile else (tile + 1) * TILE

    def _operands(self) -> list["InitExpr"]:
        return find_in_call(self.args, self.kwargs, InitExpr)


class OpRange(NamedTuple):
    """A range of one op's result."""

    node: InitOp
    start: int
    stop: int


@dataclass(frozen=True)
class InitExpr:
    """A flat tensor's values: ranges of ops' results, of one dtype, laid end to end."""

    dtype: torch.dtype
    parts: tuple[OpRange, ...]

    @staticmethod
    def of(node: InitOp) -> "InitExpr":
        return InitExpr(node.dtype, (OpRange(node, 0, node.numel),))

    @staticmethod
    def full(numel: int, dtype: torch.dtype, value: complex) -> "InitExpr":
        return InitExpr.of(InitOp(numel, dtype, torch.ops.aten.fill_.Scalar, (value,), overwrites=True))

    @cached_property
    def numel(self) -> int:
        return sum(stop - start for _, start, stop in self.parts)

    @cached_property
    def depth(self) -> int:
        return max((part.node.depth for part in self.parts), default=0)

    @cached_property
    def key(self) -> str:
        return _digest(repr([(node.key, start, stop) for node, start, stop in self.parts]).encode())

    def between(self, first: int, last: int) -> "InitExpr":
        parts, seen = [], 0
        for node, start, stop in self.parts:
            low, high = max(first - seen, 0), min(last - seen, stop - start)
            if low < high:
                parts.append(OpRange(node, start + low, start + high))
            seen += stop - start
        return InitExpr(self.dtype, tuple(parts))

    def overwritten(self, start: int, by: "InitExpr") -> "InitExpr":
        before, after = self.between(0, start), self.between(start + by.numel, self.numel)
        return InitExpr(self.dtype, (*before.parts, *by.parts, *after.parts))

    def chunks(self, ranges: Iterable[tuple[int, int]]) -> Iterator[Tensor]:
        """Yields the values of these ranges, a tile at most at a time. They must not be written to."""
        evaluator = _Evaluator()
        for start, stop in ranges:
            for at in range(start, stop, TILE):
                yield evaluator.read(self.between(at, min(at + TILE, stop)))
                evaluator.forget()

    def write(self, out: Tensor, ranges: Iterable[tuple[int, int]]) -> None:
        """Fills the 1-D `out` with these ranges."""
        done = 0
        for chunk in self.chunks(ranges):
            out[done : done + len(chunk)].copy_(chunk)
            done += len(chunk)


Search = Callable[[InitExpr, Callable[[Tensor], bool]], bool]
"""Says whether a test holds for some chunk of an expression."""


class _Evaluator:
    """Keeps the tiles that it last used, and where each draw's generator has got to."""

    def __init__(self) -> None:
        self._tiles: dict[tuple[InitOp, int], Tensor] = {}
        self._older: dict[tuple[InitOp, int], Tensor] = {}
        self._computed = False
        self.generators: dict[InitOp, tuple[int, torch.Generator]] = {}

    def forget(self) -> None:
        if self._computed:
            self._older, self._tiles, self._computed = self._tiles, {}, False

    def read(self, expr: InitExpr) -> Tensor:
        pieces = []
        for node, start, stop in expr.parts:
            first, last = (min(index // TILE, node.last_tile) for index in (start, stop - 1))
            for tile in range(first, last + 1):
                pieces.append(self.tile(node, tile)[max(start - tile * TILE, 0) : stop - tile * TILE])
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def tile(self, node: InitOp, tile: int) -> Tensor:
        if (node, tile) not in self._tiles:
            kept = self._older.get((node, tile))
            self._tiles[node, tile] = self._compute(node, tile) if kept is None else kept
        return self._tiles[node, tile]

    def _compute(self, node: InitOp, tile: int) -> Tensor:
        self._computed = True
        start, stop = node.tile_range(tile)
        args, kwargs = map_call(node.args, node.kwargs, InitExpr, lambda x: self.read(x.between(start, stop)))
        if node.overwrites:
            args = (torch.empty(stop - start, dtype=node.dtype, device="cpu"), *args)
        elif node.in_place:
            args = (args[0].clone(), *args[1:])
        if node.state is not None:
            kwargs["generator"] = self._generator_at(node, node.state, tile)
        result: Tensor = node.op(*args, **kwargs)
        return result

    def _generator_at(self, node: InitOp, state: Tensor, tile: int) -> torch.Generator:
        at, generator = self.generators.get(node, (tile + 1, torch.Generator()))
        if at > tile:
            at, generator = 0, generator.set_state(state)
        if at < tile:
            words = (tile - at) * TILE * words_per_element(node.op, node.dtype)
            generator.set_state(jumped(generator.get_state(), words))
        self.generators[node] = tile + 1, generator
        return generator


def state_after(draw: InitOp) -> Tensor:
    """Returns the state that the draw leaves its generator in."""
    evaluator = _Evaluator()
    evaluator.tile(draw, draw.last_tile)
    return evaluator.generators[draw][1].get_state()


@cache
def words_per_element(op: Target, dtype: torch.dtype) -> int:
    """Returns what an in-place sampler takes from the generator, or 0 if it can't be drawn a tile at a time.

    torch promises neither, so this tries it.
    """

    def drawn(numel: int, state: Tensor) -> Tensor:
        generator = torch.Generator().set_state(state)
        values = op(torch.empty(numel, dtype=dtype, device="cpu"), generator=generator)
        return torch.cat([values, op(values.new_empty(32), generator=generator)])

    start, rest = torch.Generator().manual_seed(0).get_state(), TILE + 21
    if not is_twister(start) or not dtype.is_floating_point or dtype.itemsize == 1:
        return 0
    first, others = drawn(TILE + rest, start).split([TILE, rest + 32])
    if not torch.equal(first, drawn(TILE, start)[:TILE]):
        return 0
    return next((n for n in (1, 2) if torch.equal(others, drawn(rest, jumped(start, n * TILE)))), 0)


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()
