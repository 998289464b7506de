"""Lowers a move between two layouts. Its kernels are as few on many ranks as on two."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from fshard.ir import Coords, Cut, Layout, Pending, Shape, Split, spell
from fshard.ir.groups import Group, Sizes, Transfer, Waiter, transfer_of
from fshard.ir.layout import Move
from fshard.passes.lower.program import Var
from fshard.passes.lower.state import InFlight, RankState
from fshard.passes.schedule.instructions import Instruction, Reshard

MoveFunction = Callable[[Tensor, Group], Tensor]

_MOST_COPIES = 8  # a cut that needs more is packed through an index


class _Band(NamedTuple):
    """Equal pieces of a cut's run that go to the same place in equal parts, of consecutive ranks."""

    start: int  # in the run
    size: int
    rank: int
    ranks: int
    offset: int  # in each rank's share of the run
    share: int


class _Dealer:
    """Takes a local tensor apart along a split, or puts one together."""

    def __init__(self, split: Split, whole: Layout, shape: Shape, coords: Coords) -> None:
        self.dim = split.dim
        self.cut = split.cut.within(whole.spans(shape, coords)[split.dim])
        self.shape = whole.piece_shape(shape, coords)
        self._before, self._after = self.shape[: self.dim], self.shape[self.dim + 1 :]
        self._shares = _shares(self.cut)
        self._folded = (*self._before, self.cut.outer, self._shares.total, *self._after)
        self.sizes = self._shares.scaled(math.prod((*self._before, self.cut.outer, *self._after)))
        self.in_order = self.cut.contiguous and math.prod(self._before) == 1  # the parts lie end to end

    def take(self, x: Tensor, rank: int) -> Tensor:
        if len(self.cut.sizes) > self.cut.ranks:
            return x.index_select(self.dim, _indices(self.cut, rank, x.device))
        size = self.cut.sizes[rank]
        window = x.reshape(self._folded).narrow(self.dim + 1, self._shares.offset(rank), size)
        return window.reshape(*self._before, self.cut.outer * size, *self._after)

    def pack(self, x: Tensor) -> Tensor:
        """Returns every rank's part of `x`, end to end."""
        if (bands := _bands(self.cut)) is None:  # `index_copy_` lacks some dtypes, so invert the index
            places = self._places(x.device)
            order = torch.empty_like(places).index_copy_(
                0, places, torch.arange(len(places), device=x.device)
            )
            return self._as_rows(x).index_select(0, order).view(-1)
        packed = x.new_empty(self.sizes.total)
        for window, parts in self._windows(x, packed, bands):
            parts.copy_(window)
        return packed

    def unpack(self, packed: Tensor) -> Tensor:
        packed = packed.view(-1)
        if (bands := _bands(self.cut)) is None:
            return self._as_rows(packed).index_select(0, self._places(packed.device)).view(self.shape)
        x = packed.new_empty(self.shape)
        for window, parts in self._windows(x, packed, bands):
            window.copy_(parts)
        return x

    def _windows(self, x: Tensor, packed: Tensor, bands: Sequence[_Band]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields matching views of the tensor and its packed form for each band, with the ranks as dim 0."""
        run, folded = self.dim + 1, x.reshape(self._folded)
        for band in bands:
            window = folded.narrow(run, band.start, band.ranks * band.size)
            parts = packed[self.sizes.offset(band.rank) : self.sizes.offset(band.rank + band.ranks)]
            parts = parts.view(band.ranks, *self._before, self.cut.outer, band.share, *self._after)
            yield (
                window.unflatten(run, (band.ranks, band.size)).movedim(run, 0),
                parts.narrow(run + 1, band.offset, band.size),
            )

    def _as_rows(self, x: Tensor) -> Tensor:
        return x.reshape(math.prod(self._before) * self.cut.length, math.prod(self._after))

    def _places(self, device: torch.device) -> Tensor:
        """Returns, for each row of the tensor, its row in the packed form."""
        first, counts = _first_places(self.cut, math.prod(self._before), device)
        return (first + torch.arange(math.prod(self._before), device=device)[:, None] * counts).view(-1)


@lru_cache(maxsize=256)
def _shares(cut: Cut) -> Sizes:
    """Returns how much of one run each rank holds."""
    if len(cut.sizes) == cut.ranks:
        return Sizes.of(cut.sizes)
    return Sizes.of(sum(cut.sizes[rank :: cut.ranks]) for rank in range(cut.ranks))


@lru_cache(maxsize=256)
def _bands(cut: Cut) -> tuple[_Band, ...] | None:
    """Returns the run as bands, each of which is one strided copy, or None if they are too many."""
    shares, offsets, start, bands = list(_shares(cut)), [0] * cut.ranks, 0, []
    for first in range(0, len(cut.sizes), cut.ranks):
        sizes, rank = cut.sizes[first : first + cut.ranks], 0
        for (size, offset, share), alike in itertools.groupby(zip(sizes, offsets, shares, strict=True)):
            ranks = len(list(alike))
            bands += [_Band(start, size, rank, ranks, offset, share)] * bool(size)
            start, rank = start + ranks * size, rank + ranks
        offsets = [offset + size for offset, size in zip(offsets, sizes, strict=True)]
    return tuple(bands) if len(bands) <= _MOST_COPIES else None


@lru_cache(maxsize=256)
def _first_places(cut: Cut, repeats: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns each index's packed row in the first of `repeats` of the dimension, and their stride."""
    values = torch.tensor(cut.sizes, device="cpu")
    owners = (torch.arange(len(values), device="cpu") % cut.ranks).repeat_interleave(values).repeat(cut.outer)
    counts = owners.bincount(minlength=cut.ranks)
    first = owners.argsort(stable=True).argsort() + (repeats - 1) * (counts.cumsum(0) - counts)[owners]
    return first.to(device, non_blocking=True), counts[owners].to(device, non_blocking=True)


def span_indices(spans: Sequence[tuple[int, int]], device: torch.device) -> Tensor:
    """Returns the indices in `spans`, built on the device so that the host never waits for a copy."""
    ranges = [torch.arange(start, stop, device=device) for start, stop in spans]
    return torch.cat(ranges) if ranges else torch.empty(0, dtype=torch.int64, device=device)


@lru_cache(maxsize=256)
def _indices(cut: Cut, rank: int, device: torch.device) -> Tensor:
    return span_indices(cut.spans(rank), device)


class Redistribution:
    """A move that communicates: pack the outbox, start the collective, wait, and unpack the inbox.

    `pack` and `unpack` are None where the tensor's own order of elements will do.
    """

    def __init__(self, move: Move, shape: Shape, coords: Coords, what: str) -> None:
        have, want = move.source.states[move.axes[0]], move.target.states[move.axes[0]]
        self._kind, self._what = move.kind, what
        self._reduction = have.kind if isinstance(have, Pending) else ""
        joiner = _Dealer(have, move.target, shape, coords) if isinstance(have, Split) else None
        dealer = _Dealer(want, move.source, shape, coords) if isinstance(want, Split) else None
        self.pack = dealer.pack if dealer and not dealer.in_order else None
        self.unpack = joiner.unpack if joiner and not joiner.in_order else None
        self.shape = move.target.piece_shape(shape, coords)
        self._send = dealer.sizes if dealer else Sizes(())
        self._receive = joiner.sizes if joiner else Sizes(())

    def start(self, group: Group, inbox: Tensor, outbox: Tensor) -> Waiter:
        """Starts the collective. Both tensors are contiguous, and `inbox` is as large as the result."""
        inbox, outbox = inbox.view(-1), outbox.view(-1)
        if self._kind == "all_gather":
            return group.all_gather(inbox, outbox, self._receive, self._what)
        if self._kind == "reduce_scatter":
            return group.reduce_scatter(inbox, outbox, self._send, self._what)
        if self._kind == "all_to_all":
            return group.all_to_all(inbox, outbox, self._receive, self._send, self._what)
        return group.all_reduce(inbox, outbox, self._reduction, self._what)

    def transfer(self, dtype: torch.dtype, *, nccl: bool) -> Transfer:
        """Returns what `start` asks the backend to send."""
        if self._kind == "all_gather":
            return transfer_of("all_gather", self._receive, dtype, nccl=nccl)
        if self._kind == "reduce_scatter":
            return transfer_of("reduce_scatter", self._send, dtype, nccl=nccl)
        nbytes = max(math.prod(self.shape), self._send.total) * dtype.itemsize
        return Transfer("all_to_all" if self._kind == "all_to_all" else "all_reduce", nbytes)

    def __call__(self, x: Tensor, group: Group) -> Tensor:
        inbox = x.new_empty(self.shape)
        self.start(group, inbox, self.pack(x) if self.pack else x.contiguous())()
        return self.unpack(inbox) if self.unpack else inbox


def move_function(move: Move, shape: Shape, coords: Coords, what: str) -> MoveFunction:
    """Returns a function from this rank's piece before `move` to its piece after it."""
    if not move.local:
        return Redistribution(move, shape, coords, what)
    want, rank = move.target.states[move.axes[0]], coords[move.axes[0]]
    if isinstance(want, Split):
        dealer = _Dealer(want, move.source, shape, coords)

    def take(x: Tensor, group: Group) -> Tensor:
        return dealer.take(x, rank)

    def mask(x: Tensor, group: Group) -> Tensor:
        assert isinstance(want, Pending)
        if rank == 0 or want.kind in ("max", "min", "avg"):
            return x
        return torch.full_like(x, int(want.kind == "product"))

    return take if move.kind == "slice" else mask


def start_reshard(state: RankState, in_flight: InFlight, instr: Instruction, action: Reshard) -> None:
    """Packs the inputs and starts the collective. A local move is done at once."""
    move, value, mesh, code = action.moves[0], instr.inputs[0].value, state.mesh, state.code
    inputs = [state.var(local) for local in instr.inputs]
    if move.kind == "slice" or move.kind == "mask":
        fn = move_function(move, value.shape, state.coords, "")
        state.vars[instr.outputs[0]] = code.alias(state.shape(instr.outputs[0]), fn, inputs[0], None)
        return
    before, after = (spell(value.shape, value.dtype, layout, mesh) for layout in (move.source, move.target))
    reshard = Redistribution(
        move, value.shape, state.coords, f"the {move.kind} of {before} at {instr.origin.source}"
    )
    numel = sum(math.prod(x.shape) for x in inputs)
    transfer = reshard.transfer(value.dtype, nccl=state.on_gpu)
    if len(inputs) > 1:
        outbox = code.make((numel,), value.dtype, _concatenated, inputs)
        transfer = Transfer("all_reduce", outbox.nbytes)
    elif reshard.pack:
        outbox = code.make((numel,), value.dtype, reshard.pack, inputs[0])
    else:
        outbox = code.alias(inputs[0].shape, Tensor.contiguous, inputs[0])
    inbox = Var((numel,), value.dtype) if len(inputs) > 1 else state.new(instr.outputs[0])
    options = {"dtype": value.dtype, "device": value.device}
    code.emit(torch.empty, (inbox.shape,), (inbox,), kwargs=options, dense=True)

    def unpack() -> None:
        start = 0
        for local in instr.outputs:
            if reshard.unpack:
                state.vars[local] = state.new(local)
                code.emit(reshard.unpack, (inbox,), (state.vars[local],), effect="pure", dense=True)
            else:
                state.vars[local] = code.window(inbox, start, state.shape(local))
            start += math.prod(state.shape(local))

    in_flight.launch(instr, reshard.start, move.axes, (inbox, outbox), transfer, unpack)
    what = f"{before} -> {after}" + (f" and {len(inputs) - 1} more" if len(inputs) > 1 else "")
    in_flight.announce(instr, move.kind, move.axes, action.reason, what)


def _concatenated(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.reshape(-1) for x in tensors])
