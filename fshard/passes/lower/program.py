"""A rank's program: a list of calls on variables. None of them ever changes, so programs can share them."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, Literal

import torch

from fshard.ir import Shape
from fshard.ir.graph import Origin, find_in_call, map_call
from fshard.ir.groups import Transfer, Waiter
from fshard.ir.resizing import is_sized
from fshard.ir.sizes import Size, hint
from fshard.passes.schedule.bundles import Bundle

CollectiveKind = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "permute", "send"]

_EMPTY: Mapping[Any, Any] = MappingProxyType({})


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


@dataclass(frozen=True, eq=False, slots=True)
class Var:
    """A tensor on this rank, or the handle of a collective in flight."""

    shape: Shape = ()
    dtype: torch.dtype | None = None  # None for a handle
    bases: tuple["Var", ...] = ()  # the variables whose memory it may share. None of them: it has its own
    copies: bool = False  # although it has bases, it is expected to be a copy

    @property
    def nbytes(self) -> int:
        """Its bytes, at the hints of any symbolic sizes."""
        return hint(math.prod(self.shape)) * self.dtype.itemsize if self.dtype else 0

    @property
    def is_sized(self) -> bool:
        """Whether its shape is symbolic."""
        return Size in map(type, self.shape)

    def roots(self, fresh: Container["Var"] = ()) -> list["Var"]:
        """Returns, once each, the variables whose memory this one may be, if those in `fresh` are copies."""
        if not self.bases:
            return [self]
        found, seen, stack = [], set(), [self]
        while stack:
            if (var := stack.pop()) not in seen:
                seen.add(var)
                if not var.bases or var.copies:
                    found.append(var)
                if var not in fresh:
                    stack += var.bases[::-1]
        return found


@dataclass(frozen=True)
class GroupOf:
    """An argument that becomes the `Group` along these axes when the program is bound to a mesh."""

    axes: tuple[int, ...]
    swaps: bool = False  # its ranks send to each other in pairs


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """`fn(*args, **kwargs)`, with variables for tensors."""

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
    reads: tuple[Var, ...] = field(init=False, repr=False)  # the variables among its arguments, then `holds`

    def __post_init__(self) -> None:
        object.__setattr__(self, "reads", (*find_in_call(self.args, self.kwargs, Var), *self.holds))

    @property
    def target(self) -> Callable[..., Any]:
        """`fn`, by the name that patterns know."""
        return self.fn

    @property
    def is_sized(self) -> bool:
        """Whether it depends on a symbolic size."""
        if any(var is not None and var.is_sized for var in (*self.reads, *self.outs)):
            return True
        return is_sized((self.fn, map_call(self.args, self.kwargs, Var, lambda var: None)))

    def renamed(self, names: Mapping[Var, Var]) -> "Call":
        """Returns the call with other variables for those in `names`, as operands and as results."""
        if names.keys().isdisjoint((*self.reads, *self.outs)):
            return self
        args, kwargs = map_call(self.args, self.kwargs, Var, lambda var: names.get(var, var))
        outs = tuple([var and names.get(var, var) for var in self.outs])
        holds = tuple([names.get(var, var) for var in self.holds])
        details = self.collectives, self.origin, self.label
        return Call(self.fn, args, kwargs, outs, self.effect, self.single, self.dense, holds, *details)


@dataclass(frozen=True)
class Program:
    """It takes the seed, the input bundles, then the other inputs; it returns bundles, then the rest."""

    inputs: tuple[Var, ...]
    calls: tuple[Call, ...]
    outputs: tuple[Var, ...]
    overwrites: frozenset[Bundle] = frozenset()  # the input bundles that it writes to
    groups: tuple[GroupOf, ...] = ()  # that any rank's program uses: all ranks must make them together

    def with_calls(
        self,
        calls: Iterable[Call],
        replaced: Mapping[Var, Var] = _EMPTY,
        sharing: Mapping[Var, Sequence[Var]] = _EMPTY,
    ) -> "Program":
        """Returns a program of these calls. A variable whose bases change gets a new one in its place.

        Args:
            replaced: For each variable that no call makes any more, the one to read in its place.
            sharing: The variables that now lie in the memory of others, each with its new bases.
        """
        names = dict(replaced)
        stands_for: dict[Var, list[Var]] = {}
        for old, new in replaced.items():
            stands_for.setdefault(new, []).append(old)
        result = []
        for call in calls:
            for var in call.outs:
                if var is not None and (var in sharing or not names.keys().isdisjoint(var.bases)):
                    bases, copies = (sharing[var], False) if var in sharing else (var.bases, var.copies)
                    new = Var(var.shape, var.dtype, tuple([names.get(base, base) for base in bases]), copies)
                    names.update(dict.fromkeys((var, *stands_for.get(var, ())), new))
            result.append(call.renamed(names))
        return replace(self, calls=tuple(result), outputs=tuple(names.get(var, var) for var in self.outputs))


def sole_makers(program: Program) -> dict[Var, Call]:
    """Returns the call that makes each variable which is read exactly once."""
    uses = Counter([*program.outputs, *[var for call in program.calls for var in call.reads]])
    return {var: call for call in program.calls for var in call.outs if var is not None and uses[var] == 1}


@dataclass
class Emitter:
    """Appends calls, each with the current `origin` and `label`."""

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
        """Emits a call that writes to one of its arguments."""
        self.emit(fn, args, (), kwargs=kwargs)

    def make(
        self, shape: Shape, dtype: torch.dtype | None, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Var:
        """Returns a new tensor that depends only on the arguments."""
        out = Var(shape, dtype)
        self.emit(fn, args, (out,), kwargs=kwargs, effect="pure")
        return out

    def alias(self, shape: Shape, fn: Callable[..., Any], base: Var, /, *args: Any, **kwargs: Any) -> Var:
        """Returns a view of `base`, or a copy where no view will do."""
        out = Var(shape, base.dtype, (base,))
        self.emit(fn, (base, *args), (out,), kwargs=kwargs, effect="pure")
        return out

    def window(self, buffer: Var, start: int, shape: Shape) -> Var:
        """Returns the view of a contiguous 1-D buffer that starts at `start`."""
        if shape == buffer.shape:
            return buffer
        out = Var(shape, buffer.dtype, (buffer,))
        self.emit(
            _window, (buffer, start, start + math.prod(shape), shape), (out,), effect="view", dense=True
        )
        return out

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device, *, scratch: bool) -> Var:
        """Returns a 1-D buffer. A scratch one never leaves the program, so its memory can serve each run."""
        out = Var((numel,), dtype)
        effect, options = "scratch" if scratch else "other", {"dtype": dtype, "device": device}
        self.emit(torch.empty, (numel,), (out,), kwargs=options, effect=effect, dense=True)
        return out


def wait_for(wait: Waiter) -> None:
    wait()


def _window(buffer: torch.Tensor, start: int, stop: int, shape: Shape) -> torch.Tensor:
    return buffer[start:stop] if len(shape) == 1 else buffer[start:stop].view(shape)
