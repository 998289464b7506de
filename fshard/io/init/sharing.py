"""Hands out initial values: those that only the first rank holds, and the work on deferred ones."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fshard.io.init.expressions import InitExpr
from fshard.io.safetensors import box_ranges, clip, ranges_of
from fshard.ir import Coords, Split
from fshard.ir.layout import piece_of, take_spans
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.ranks.control import digest
from fshard.runtime.tensors.flat_shard import TensorSpec

_LONG_RUN = 1 << 21  # elements, beside which a jump of the generator is cheap


def scatter(out: Tensor, whole: Tensor, spec: TensorSpec, what: str) -> None:
    """Fills `out` with this rank's piece of the first rank's `whole`. The others' is not read."""
    comm, layout = spec.comm, spec.layout
    split = tuple(sorted({*layout.split_axes, *(layout.slot.segment.axes if layout.slot else ())}))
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


class SharedWork:
    """Shares out among the ranks the computing of what `init` deferred.

    Every rank runs `init` itself, and as a rule all arrive at the same expressions. If they don't, as when
    `init` depends on the rank, they find that out together, and from then on each works alone.
    """

    def __init__(self, comm: Communicator, what: str) -> None:
        self._comm, self._what = comm, what
        self._agreed = comm.control.size > 1

    def agreed(self, key: str) -> bool:
        """Returns whether all ranks have given the same keys so far. Call it before any exchange."""
        if self._agreed:
            self._agreed = False
            self._agreed = not self._comm.control.agree(self._what, (), detail=digest(key))[0]
        return self._agreed

    @contextmanager
    def leaving_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.agreed("an error")
            raise

    def search(self, expr: InitExpr, test: Callable[[Tensor], bool]) -> bool:
        """Returns whether `test` holds for some chunk. Each rank tries an equal part."""
        if self._agreed:
            control = self._comm.control
            start, stop = (expr.numel * index // control.size for index in (control.index, control.index + 1))
            found = any(map(test, expr.chunks([(start, stop)])))
            if self.agreed(f"a search of {expr.key}"):
                return bool(control.agree(self._what, (), flag=found)[0])
        return any(map(test, expr.chunks([(0, expr.numel)])))

    def compute(
        self, pieces: Sequence[tuple[InitExpr, TensorSpec, Tensor]], check: Callable[[], None]
    ) -> None:
        """Fills each flat tensor with this rank's piece of its values. `check` raises if a rank failed."""
        agreed = self.agreed(" ".join(f"{spec}: {expr.key}" for expr, spec, _ in pieces))
        exchanged = []
        for expr, spec, local in pieces:
            if agreed and (exchange := _ColumnExchange.of(spec)):
                exchanged.append((expr, exchange, local))
            else:
                expr.write(local, ranges_of(spec.shape, spec.layout, self._comm.coords))
        nbytes = max((sum(exchange.send) * local.itemsize for _, exchange, local in exchanged), default=0)
        buffer = torch.empty(nbytes, dtype=torch.uint8, device=self._comm.device)
        check()
        failure: Exception | None = None
        for expr, exchange, local in exchanged:
            outbox = buffer[: sum(exchange.send) * local.itemsize].view(local.dtype)
            try:
                exchange.pack(expr, outbox)
            except Exception as error:  # the peers are waiting, so raise it after the exchanges
                failure = failure or error
            self._comm.group(exchange.axes).all_to_all(
                local, outbox, exchange.receive, exchange.send, self._what
            )()
        if failure:
            raise failure


class _ColumnExchange:
    """Shares out a leaf that is split by columns: each rank computes some rows, and they swap columns.

    A draw goes along the rows, so a rank that computed only its own columns would pay for all of them.
    A row here is one index of the dimensions before `dim`, the last that is split.
    """

    @staticmethod
    def of(spec: TensorSpec) -> "_ColumnExchange | None":
        splits = {
            axis: state.dim for axis, state in enumerate(spec.layout.states) if isinstance(state, Split)
        }
        dim = max(splits.values(), default=0)
        axes = tuple(axis for axis in splits if splits[axis] == dim)
        run = math.prod(spec.shape[dim:]) // spec.comm.shape.count(axes)
        return _ColumnExchange(spec, dim, axes) if dim and run < _LONG_RUN else None

    def __init__(self, spec: TensorSpec, dim: int, axes: tuple[int, ...]) -> None:
        self._spec, self._dim, self.axes = spec, dim, axes
        self._peers = spec.comm.shape.peers(axes, spec.comm.coords)
        self._widths = [math.prod(spec.layout.piece_shape(spec.shape, peer)[dim:]) for peer in self._peers]
        self._windows = [self._window(peer) for peer in self._peers]
        held = [(a // n, -(-b // n)) for (a, b), n in zip(self._windows, self._widths, strict=True) if a < b]
        first, last = min((a for a, _ in held), default=0), max((b for _, b in held), default=0)
        count, own = len(self._peers), self._peers.index(spec.comm.coords)
        bands = list(itertools.pairwise(first + (last - first) * k // count for k in range(count + 1)))
        self._rows = bands[own]
        self.send = [len(self._stored(peer, *self._rows)) for peer in range(count)]
        self.receive = [len(self._stored(own, *band)) for band in bands]

    def pack(self, expr: InitExpr, outbox: Tensor) -> None:
        """Computes this rank's rows, and lays out each peer's part of them."""
        shape, layout, dim = self._spec.shape, self._spec.layout, self._dim
        spans = (*layout.spans(shape, self._spec.comm.coords)[:dim], *(((0, n),) for n in shape[dim:]))
        width, (first, last) = math.prod(shape[dim:]), self._rows
        rows = torch.empty(last - first, *shape[dim:], dtype=expr.dtype, device="cpu")
        expr.write(rows.view(-1), clip(box_ranges(shape, spans), first * width, last * width))
        for peer, out in enumerate(outbox.split(self.send)):
            if part := self._stored(peer, first, last):
                columns = take_spans(rows, [((0, len(rows)),), layout.spans(shape, self._peers[peer])[dim]])
                out.copy_(columns.reshape(-1)[part.start : part.stop])

    def _window(self, coords: Coords) -> tuple[int, int]:
        layout = self._spec.layout
        if layout.slot:
            return layout.slot.segment.piece(layout.slot.index, coords)
        return 0, math.prod(layout.piece_shape(self._spec.shape, coords))

    def _stored(self, peer: int, first: int, last: int) -> range:
        """Returns what a peer stores of its columns of these rows, counted from the first row's start."""
        (start, stop), width = self._windows[peer], self._widths[peer]
        return range(max(start - first * width, 0), min(stop, last * width) - first * width)
