"""Hands out initial values: those that only the first rank holds, and the work on deferred ones."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fshard.io.init.formulas import Formula
from fshard.io.safetensors import box_ranges, clip, ranges_of
from fshard.ir import Coords, Split
from fshard.ir.layout import piece_of, take_spans
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.ranks.host import digest
from fshard.runtime.tensors.flat_shard import Form


def scatter(out: Tensor, whole: Tensor, form: Form, what: str) -> None:
    """Fill `out` with this rank's piece of the first rank's `whole`. The others' is not read."""
    comm, layout = form.comm, form.layout
    split = tuple(sorted({*layout.split_axes, *(layout.slot.segment.over if layout.slot else ())}))
    copied = tuple(axis for axis in range(comm.shape.ndim) if axis not in split)
    group = comm.group(split)
    if not any(comm.coords[axis] for axis in copied):
        peers = comm.shape.peers(split, comm.coords)
        outbox, send = out.new_empty(0), [0] * len(peers)
        if comm.coords == comm.shape.origin:
            pieces = [piece_of(_plain(whole), layout, coords) for coords in peers]
            outbox, send = torch.cat(pieces).to(comm.device), [len(piece) for piece in pieces]
        group.all_to_all(out, outbox, _from_first(len(out), len(peers)), send, what)()
    _broadcast(out, comm, copied, what)


def _broadcast(x: Tensor, comm: Communicator, axes: tuple[int, ...], what: str) -> None:
    group = comm.group(axes)
    if group.size > 1:
        group.all_gather(x, x[:0] if group.index else x, _from_first(len(x), group.size), what)()


def _from_first(numel: int, ranks: int) -> list[int]:
    return [numel] + [0] * (ranks - 1)


def _plain(x: Tensor) -> Tensor:
    return x.detach().resolve_conj().resolve_neg()


_LONG_RUN = 1 << 21  # elements, beside which a jump of the generator is cheap


class SharedWork:
    def __init__(self, comm: Communicator, what: str) -> None:
        self._comm, self._what = comm, what
        self._together = comm.host.size > 1

    def in_step(self, key: str) -> bool:
        """Whether all ranks have given the same keys so far. It must precede any exchange during `init`."""
        if self._together:
            self._together = False
            self._together = not self._comm.host.agree(self._what, (), detail=digest(key))[0]
        return self._together

    @contextmanager
    def leaving_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.in_step("an error")
            raise

    def search(self, formula: Formula, test: Callable[[Tensor], bool]) -> bool:
        """Whether `test` holds for some chunk. Each rank tries an equal part."""
        if self._together:
            host = self._comm.host
            start, stop = (formula.numel * index // host.size for index in (host.index, host.index + 1))
            found = any(map(test, formula.chunks([(start, stop)])))
            if self.in_step(f"a search of {formula.key}"):
                return bool(host.agree(self._what, (), flag=found)[0])
        return any(map(test, formula.chunks([(0, formula.numel)])))

    def compute(self, pieces: Sequence[tuple[Formula, Form, Tensor]], check: Callable[[], None]) -> None:
        """Fill each flat tensor with this rank's piece of its formula. `check` raises if a rank failed."""
        together = self.in_step(" ".join(f"{form}: {formula.key}" for formula, form, _ in pieces))
        traded = []
        for formula, form, local in pieces:
            if together and (trade := _Trade.of(form)):
                traded.append((formula, trade, local))
            else:
                formula.write(local, ranges_of(form.shape, form.layout, self._comm.coords))
        nbytes = max((sum(trade.send) * local.itemsize for _, trade, local in traded), default=0)
        buffer = torch.empty(nbytes, dtype=torch.uint8, device=self._comm.device)
        check()
        failure: Exception | None = None
        for formula, trade, local in traded:
            outbox = buffer[: sum(trade.send) * local.itemsize].view(local.dtype)
            try:
                trade.pack(formula, outbox)
            except Exception as error:  # the peers are waiting, so raise it after the exchanges
                failure = failure or error
            self._comm.group(trade.axes).all_to_all(local, outbox, trade.receive, trade.send, self._what)()
        if failure:
            raise failure


class _Trade:
    """A leaf that is split by columns. The ranks that share its rows each compute some, and swap columns.

    A draw goes along the rows, so a rank that computed only its own columns would pay for all of them.
    A row here is one index of the dimensions before `dim`, the last that is split.
    """

    @staticmethod
    def of(form: Form) -> "_Trade | None":
        splits = {
            axis: state.dim for axis, state in enumerate(form.layout.states) if isinstance(state, Split)
        }
        dim = max(splits.values(), default=0)
        axes = tuple(axis for axis in splits if splits[axis] == dim)
        run = math.prod(form.shape[dim:]) // form.comm.shape.count(axes)
        return _Trade(form, dim, axes) if dim and run < _LONG_RUN else None

    def __init__(self, form: Form, dim: int, axes: tuple[int, ...]) -> None:
        self._form, self._dim, self.axes = form, dim, axes
        self._peers = form.comm.shape.peers(axes, form.comm.coords)
        self._widths = [math.prod(form.layout.piece_shape(form.shape, peer)[dim:]) for peer in self._peers]
        self._windows = [self._window(peer) for peer in self._peers]
        held = [(a // n, -(-b // n)) for (a, b), n in zip(self._windows, self._widths, strict=True) if a < b]
        first, last = min((a for a, _ in held), default=0), max((b for _, b in held), default=0)
        count, own = len(self._peers), self._peers.index(form.comm.coords)
        bands = list(itertools.pairwise(first + (last - first) * k // count for k in range(count + 1)))
        self._rows = bands[own]
        self.send = [len(self._stored(peer, *self._rows)) for peer in range(count)]
        self.receive = [len(self._stored(own, *band)) for band in bands]

    def pack(self, formula: Formula, outbox: Tensor) -> None:
        """Compute this rank's rows, and lay out each peer's part of them."""
        shape, layout, dim = self._form.shape, self._form.layout, self._dim
        spans = (*layout.spans(shape, self._form.comm.coords)[:dim], *(((0, n),) for n in shape[dim:]))
        width, (first, last) = math.prod(shape[dim:]), self._rows
        rows = torch.empty(last - first, *shape[dim:], dtype=formula.dtype, device="cpu")
        formula.write(rows.view(-1), clip(box_ranges(shape, spans), first * width, last * width))
        for peer, out in enumerate(outbox.split(self.send)):
            if part := self._stored(peer, first, last):
                columns = take_spans(rows, [((0, len(rows)),), layout.spans(shape, self._peers[peer])[dim]])
                out.copy_(columns.reshape(-1)[part.start : part.stop])

    def _window(self, coords: Coords) -> tuple[int, int]:
        layout = self._form.layout
        if layout.slot:
            return layout.slot.segment.piece(layout.slot.index, coords)
        return 0, math.prod(layout.piece_shape(self._form.shape, coords))

    def _stored(self, peer: int, first: int, last: int) -> range:
        """What a peer stores of its columns of these rows, counted from the first row's start."""
        (start, stop), width = self._windows[peer], self._widths[peer]
        return range(max(start - first * width, 0), min(stop, last * width) - first * width)
