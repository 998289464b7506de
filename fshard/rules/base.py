"""What a rule is given and what it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.tensor import Placement

from fshard.graph import Target
from fshard.layout import Shape, Spans


@dataclass(frozen=True, eq=False)
class Spec:
    """A tensor in an op's call: its global shape and dtype and, for handlers, this rank's piece."""

    shape: Shape
    dtype: torch.dtype
    held: tuple[Spans, ...] | None = field(default=None, repr=False)  # None: all of it

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def local_shape(self) -> Shape:
        if self.held is None:
            return self.shape
        return tuple(sum(stop - start for start, stop in spans) for spans in self.held)

    def offset(self, dim: int) -> int:
        """The global index at which this rank's piece starts on `dim`."""
        return self.held[dim][0][0] if self.held and self.held[dim] else 0


@dataclass(frozen=True)
class OpInfo:
    """One call of an op, taken apart by `unwrap`."""

    op: Target
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec | None, ...]  # the leaves of the result; None where it holds no tensor
    local_args: tuple[Any, ...] = ()
    local_kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Factor:
    """Like `Shard(dim)`, where the dimension is `outer` x the index that is split x `inner`.

    Flattening [B, T] splits T as `Shard(1)` going in and `Factor(0, outer=B)` coming out.
    """

    dim: int
    outer: int = 1
    inner: int = 1


Entry = Placement | Factor
Handler = Callable[[OpInfo, str], Any]


@dataclass(frozen=True)
class Strategy:
    """One way to run an op on one mesh axis: an entry for each tensor in, and each tensor out.

    All its `Shard` and `Factor` entries are one index, cut at the same places. Without a `handler`,
    each rank runs the op on its own pieces. A handler is only given contiguous pieces of that index.
    """

    inputs: Sequence[Entry]
    outputs: Sequence[Entry]
    handler: Handler | None = None


Rule = Callable[[OpInfo], Iterable[Strategy]]
