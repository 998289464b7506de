"""A rank's program: a list of calls on variables.

A pass makes new calls, but updates the `bases` of the variables that it keeps: don't reuse its input.
"""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from fshard.ir import Shape
from fshard.ir.graph import Origin, find_in_call
from fshard.ir.groups import Transfer
from fshard.passes.schedule.bundles import Bundle

CollectiveKind = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "permute"]


@dataclass(frozen=True)
class Collective:
    """One exchange between the ranks along `axes`. `nbytes` is the whole buffer, on the first rank.

    `transfers` are the backend's calls for it, which `nbytes` sums. Without any, it is one of `kind`.
    """

    kind: CollectiveKind
    axes: tuple[str, ...]
    nbytes: int
    reason: str
    what: str = ""  # the layouts before and after, or the unit
    source: str = ""  # the user's line
    unit: str | None = None  # the path of the unit whose buffer it moves
    transfers: tuple[Transfer, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind} {self.what}"


@dataclass(eq=False, slots=True)
class Var:
    """A tensor on this rank, or the handle of a collective in flight."""

    shape: Shape = ()
    dtype: torch.dtype | None = None  # None for a handle
    bases: tuple["Var", ...] = ()  # the variables whose memory it may share. None of them: it has its own
    copies: bool = False  # although it has bases, it is expected to be a copy

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if self.dtype else 0

    def roots(self, fresh: Container["Var"] = ()) -> Iterator["Var"]:
        """The variables that own the memory which this one may be, if those in `fresh` are copies."""
        if not self.bases or self.copies:
            yield self
        if self not in fresh:
            for base in self.bases:
                yield from base.roots(fresh)


@dataclass(frozen=True)
class GroupOf:
    """An argument that becomes the `Group` along these axes when the program is bound to a mesh."""

    axes: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Call:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outs: tuple[Var | None, ...]  # the leaves of the result
    effect: Literal["pure", "view", "scratch", "other"]  # "view" never copies; "scratch" allocates a buffer
    single: bool = True  # the result is `outs[0]` itself, not a container
    dense: bool = False  # its results are always contiguous
    holds: tuple[Var, ...] = ()  # buffers that must stay as they are until it returns
    collectives: tuple[Collective, ...] = ()
    origin: Origin = field(default_factory=Origin)
    label: str = ""  # what a profile calls it

    @property
    def reads(self) -> list[Var]:
        return [*find_in_call(self.args, self.kwargs, Var), *self.holds]


@dataclass(frozen=True)
class Program:
    """It takes the seed, the input bundles, then the other inputs; it returns bundles, then the rest."""

    inputs: tuple[Var, ...]
    calls: tuple[Call, ...]
    outputs: tuple[Var, ...]
    overwrites: frozenset[Bundle] = frozenset()  # the input bundles that it writes to


@dataclass
class Emitter:
    calls: list[Call] = field(default_factory=list)
    origin: Origin = field(default_factory=Origin)
    label: str = ""

    def emit(
        self, fn: Callable[..., Any], args: Sequence[Any], outs: Sequence[Var | None], **details: Any
    ) -> Call:
        details = {"kwargs": {}, "effect": "other", "origin": self.origin, "label": self.label, **details}
        self.calls.append(Call(fn, tuple(args), outs=tuple(outs), **details))
        return self.calls[-1]

    def do(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """A call that writes to one of its arguments."""
        self.emit(fn, args, (), kwargs=kwargs)

    def make(
        self, shape: Shape, dtype: torch.dtype | None, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Var:
        """A new tensor that depends only on the arguments."""
        out = Var(shape, dtype)
        self.emit(fn, args, (out,), kwargs=kwargs, effect="pure")
        return out

    def alias(self, shape: Shape, fn: Callable[..., Any], base: Var, /, *args: Any, **kwargs: Any) -> Var:
        """A view of `base`, or a copy where no view will do."""
        out = Var(shape, base.dtype, (base,))
        self.emit(fn, (base, *args), (out,), kwargs=kwargs, effect="pure")
        return out

    def window(self, buffer: Var, start: int, shape: Shape) -> Var:
        """The view of a contiguous 1-D buffer that starts at `start`."""
        if shape == buffer.shape:
            return buffer
        out = Var(shape, buffer.dtype, (buffer,))
        self.emit(
            _window, (buffer, start, start + math.prod(shape), shape), (out,), effect="view", dense=True
        )
        return out

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device, *, scratch: bool) -> Var:
        """A 1-D buffer. A scratch one never leaves the program, so its memory can serve every call."""
        out = Var((numel,), dtype)
        effect, options = "scratch" if scratch else "other", {"dtype": dtype, "device": device}
        self.emit(torch.empty, (numel,), (out,), kwargs=options, effect=effect, dense=True)
        return out


def _window(buffer: torch.Tensor, start: int, stop: int, shape: Shape) -> torch.Tensor:
    return buffer[start:stop] if len(shape) == 1 else buffer[start:stop].view(shape)
