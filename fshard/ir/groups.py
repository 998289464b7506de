"""The interfaces through which collectives are called, and what each call sends.

Programs use a `Group`. Handlers and `shard_map` bodies use an `Axis`, which they find by name. The real ones
are in `runtime.ranks`. `transfer_of` tells the planner what those ask of the backend.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from fshard.errors import MeshError

Route = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast"]
NCCL_SUMS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)


Waiter = Callable[[], None]
"""Blocks (on CUDA: makes the current stream wait) until a collective's output can be read."""


class Group(Protocol):
    """Asynchronous collectives on contiguous 1-D tensors, which must stay as they are until the wait.

    Sizes count elements, one for each rank, and may be uneven or zero. `what` names the call in errors.
    """

    @property
    def size(self) -> int: ...

    @property
    def index(self) -> int: ...

    def all_gather(self, whole: Tensor, part: Tensor, sizes: Sequence[int], what: str) -> Waiter:
        """Lays the ranks' parts end to end in `whole`. `part` may be this rank's own range of it."""

    def reduce_scatter(self, part: Tensor, whole: Tensor, sizes: Sequence[int], what: str) -> Waiter:
        """Fills `part` with the sum of this rank's range of every `whole`."""

    def all_reduce(self, out: Tensor, x: Tensor, kind: str, what: str) -> Waiter:
        """Fills `out` with the ranks' reduction, the same to the bit on each. `x` is another tensor."""

    def all_to_all(
        self, out: Tensor, x: Tensor, receive: Sequence[int], send: Sequence[int], what: str
    ) -> Waiter:
        """Sends each rank its range of `x`, and lays what they send end to end in `out`."""

    def swap(self, out: Tensor, x: Tensor, peer: int, what: str) -> Waiter:
        """Sends `x` to one rank, and fills `out` with what that sends. Either may be empty."""


@dataclass(frozen=True)
class Sizes(Sequence[int]):
    """A size for each rank, run-length encoded, so that using it costs the same on any number of ranks.

    >>> sizes = Sizes.of([0, 1, 4, 4, 4, 2])
    >>> sizes.groups, sizes.offset(3), sizes.lead
    (((1, 0), (1, 1), (3, 4), (1, 2)), 5, 7)
    """

    groups: tuple[tuple[int, int], ...]  # how many consecutive ranks, and the size of each

    @staticmethod
    def of(sizes: Iterable[int]) -> "Sizes":
        if isinstance(sizes, Sizes):
            return sizes
        return Sizes(tuple((len(list(equal)), size) for size, equal in itertools.groupby(sizes)))

    @staticmethod
    def grouped(groups: Iterable[tuple[int, int]]) -> "Sizes":
        """Returns the sizes of these groups, which may be empty, or equal to a neighbour."""
        by_size = itertools.groupby((group for group in groups if group[0]), lambda group: group[1])
        return Sizes(tuple((sum(ranks for ranks, _ in equal), size) for size, equal in by_size))

    def __len__(self) -> int:
        return sum(ranks for ranks, _ in self.groups)

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(itertools.repeat(size, ranks) for ranks, size in self.groups)

    def __getitem__(self, rank: Any) -> Any:
        if isinstance(rank, slice):
            return tuple(self)[rank]
        rank = range(len(self))[rank]
        return self.offset(rank + 1) - self.offset(rank)

    def offset(self, rank: int) -> int:
        """Returns the sum of the sizes before that of `rank`."""
        offset = 0
        for ranks, size in self.groups:
            offset, rank = offset + min(ranks, rank) * size, max(rank - ranks, 0)
        return offset

    def scaled(self, factor: int) -> "Sizes":
        return Sizes.grouped((ranks, size * factor) for ranks, size in self.groups)

    @cached_property
    def total(self) -> int:
        return sum(ranks * size for ranks, size in self.groups)

    @cached_property
    def largest(self) -> int:
        return max(size for _, size in self.groups)

    @cached_property
    def first(self) -> int:
        """The first rank that has a part."""
        ranks, size = self.groups[0]
        return 0 if size else ranks

    @cached_property
    def lead(self) -> int | None:
        """Where the parts start if each is padded to the largest, provided that they still lie end to end.

        They do if only the first and the last are short: the first is padded at its front.
        """
        owners = sum(ranks for ranks, size in self.groups if size)
        if not owners:
            return 0
        last = self.first + owners - 1
        inner = self.offset(last) - self.offset(self.first + 1)
        if self.offset(last + 1) < self.total or inner < (owners - 2) * self.largest:
            return None
        return (self.first + 1) * self.largest - self.offset(self.first + 1)


class CountSizes(tuple[int, ...]):
    """The sizes of an all-to-all of counts, [ranks, experts of a rank], from which `RowSizes` follow."""

    counts: tuple[Tensor, Tensor]

    def __new__(cls, sent: Tensor, received: Tensor) -> "CountSizes":
        sizes = super().__new__(cls, [sent.shape[1]] * sent.shape[0])
        sizes.counts = sent, received
        return sizes


class RowSizes(tuple[int, ...]):
    """The sizes of `rows[rank]` rows of `width`, which are the sums of `counts[rank]`.

    They say where they come from, so that a rank whose step has failed can still work them out.
    """

    width: int
    counts: Tensor

    def __new__(cls, rows: Iterable[int], width: int, counts: Tensor) -> "RowSizes":
        sizes = super().__new__(cls, [count * width for count in rows])
        sizes.width, sizes.counts = width, counts
        return sizes


class Transfer(NamedTuple):
    """One call of the backend, on a buffer of `nbytes`."""

    kind: Route
    nbytes: int
    largest: int = 0  # the bytes of the largest part, if the parts differ: its rank sets the pace


def nccl_route(kind: Literal["all_gather", "reduce_scatter"], sizes: Sizes, dtype: torch.dtype) -> Route:
    """Picks the one NCCL collective that runs `kind` with the fewest bytes. NCCL's parts must be equal.

    Padding sends the largest part for every rank, which is far too much if a few ranks hold everything.
    An all-reduce of the whole, with zeros for the other ranks' parts, sends it twice at any size. An
    all-to-all is no faster than padding, and connects every pair of ranks.
    """
    if kind == "reduce_scatter" and dtype not in NCCL_SUMS:
        return "all_to_all"
    if kind == "all_gather" and 0 < sizes.largest == sizes.total:
        return "broadcast"
    return kind if sizes.lead is not None and len(sizes) * sizes.largest <= 2 * sizes.total else "all_reduce"


def transfer_of(
    kind: Literal["all_gather", "reduce_scatter"], sizes: Sizes, dtype: torch.dtype, *, nccl: bool
) -> Transfer:
    """Returns what the backend is asked to send. Gloo sends each part as it is."""
    route = nccl_route(kind, sizes, dtype) if nccl else kind
    if nccl and route == kind:
        return Transfer(kind, len(sizes) * sizes.largest * dtype.itemsize)
    uneven = route in (kind, "all_to_all") and len(sizes.groups) > 1
    return Transfer(route, sizes.total * dtype.itemsize, uneven * sizes.largest * dtype.itemsize)


def reduce_stacked(stacked: Tensor, kind: str) -> Tensor:
    """Reduces over the first dimension, keeping the dtype and any NaN."""
    if kind == "max":
        return stacked.amax(0)
    if kind == "min":
        return stacked.amin(0)
    if kind == "product":
        return torch.prod(stacked, 0, dtype=stacked.dtype)
    total = stacked.sum(0, dtype=stacked.dtype)
    return total / len(stacked) if kind == "avg" else total


class Axis(Protocol):
    """The ranks along one mesh axis: real ones, threads in `check_rule`, or a recorder in a plan.

    Every rank passes the same shape and dtype. No method changes its argument.
    """

    @property
    def size(self) -> int: ...

    @property
    def index(self) -> int: ...

    def all_reduce(self, x: Tensor, kind: str) -> Tensor:
        """Returns the ranks' "sum", "avg", "max", "min" or "product"."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Returns the ranks' tensors, stacked on a new first dimension."""

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Returns the sum of the ranks' `x[index]`."""

    def all_to_all(self, x: Tensor) -> Tensor:
        """Returns the ranks' `x[index]`, stacked."""

    def permute(self, x: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        """Returns the tensor of the rank that a `(source, destination)` pair sends here, else zeros."""


_BOUND: ContextVar[Mapping[str, Axis] | None] = ContextVar("fshard_axes", default=None)


@contextmanager
def bind_axes(axes: Mapping[str, Axis]) -> Iterator[None]:
    """Makes `find_axis` look among these axes."""
    token = _BOUND.set(axes)
    try:
        yield
    finally:
        _BOUND.reset(token)


def find_axis(name: str) -> Axis:
    """Returns the bound axis of this name."""
    axes = _BOUND.get()
    if axes is None:
        raise MeshError(
            f"A collective on {name!r} was called outside shard_map and outside a rule's handler."
        )
    if name not in axes:
        raise MeshError(f"A collective names the axis {name!r}, but the axes here are {', '.join(axes)}.")
    return axes[name]
