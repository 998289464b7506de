"""The graph that every stage reads and writes: functional ops on tensors of static shape.

No op changes a value, and no result depends on which values share memory or on their strides:
`view` means `reshape`.
"""

import enum
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from fshard.compat.ops import Target, op_name, schema_of
from fshard.ir.effects import Effect, effect_of
from fshard.ir.mesh import Shape
from fshard.ir.sizes import hint

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Value:
    """A tensor at its global shape. Values are equal only if they are the same object."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...] | None = None  # as traced, where not contiguous: some kernels need them

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Its bytes, at the hints of any symbolic sizes."""
        nbytes: int = hint(self.numel) * self.dtype.itemsize
        return nbytes


class Phase(enum.Enum):
    """The part of a train step that an op belongs to."""

    FORWARD = "forward"
    INPUT_GRADIENT = "input gradient"  # the rest of its backward pass waits for it
    WEIGHT_GRADIENT = "weight gradient"  # it leads to one gradient only, so it could be put off
    UPDATE = "update"  # after a backward pass, and needed by no later one

    __hash__ = object.__hash__  # Enum's own runs in Python, and origins are hashed for every op


_BACKWARD = (Phase.INPUT_GRADIENT, Phase.WEIGHT_GRADIENT)


class UserCall(NamedTuple):
    """The call that the user wrote, or the node of its backward pass, that an op is part of."""

    number: int
    op: str  # the ATen op as it was dispatched, before fshard restated it
    node: str  # the name of the autograd node, in a backward pass
    file: str
    line: int


class Origin(NamedTuple):
    """Where in the user's step an op comes from. A backward op has its forward op's line and module."""

    source: str = ""  # "file.py:12"
    module: str = ""  # path of the innermost running module, in the parameters' own terms
    phase: Phase = Phase.FORWARD
    sweep: int = 0  # how many backward passes had finished
    layer: str | None = None  # in a folded graph, the path of the layer that it counts as part of
    salt: int | None = None  # if its effect is to draw, its number among the step's ops that do
    seeded: tuple[int, int] | None = None  # the key and salt that it draws with, after a `manual_seed`
    section: int = 0  # how many beginnings and ends of loops come before it: odd in a loop's body
    stage: int | None = None  # in a pipeline's schedule, the stage that it runs on
    call: "UserCall | None" = None  # in a trace for `check_nans`, until its probes are in

    @property
    def backward(self) -> bool:
        return self.phase in _BACKWARD

    @property
    def scope(self) -> tuple[int, int | None]:
        """Its section and its stage. Instructions merge only with those of the same."""
        return self.section, self.stage


class Op:
    """A call. `args` and `kwargs` hold `Value`s for tensors, also inside lists.

    `outputs` are the leaves of the result in order, with None where the op returns no tensor. `inputs` and
    `results` are just the values. An op is never changed: `but` and `with_inputs` make new ones.
    """

    __slots__ = ("_signature", "args", "effect", "inputs", "kwargs", "origin", "outputs", "results", "target")

    def __init__(
        self,
        target: Target,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        outputs: tuple[Value | None, ...],
        origin: Origin = Origin(),  # noqa: B008
        effect: Effect | None = None,
    ) -> None:
        self.target, self.args, self.kwargs, self.outputs, self.origin = target, args, kwargs, outputs, origin
        self.effect = effect or effect_of(target, args, kwargs)
        self.inputs = tuple(find_in_call(args, kwargs, Value))
        self.results = tuple([value for value in outputs if value is not None])
        self._signature: Hashable = None

    def __repr__(self) -> str:
        return f"<{op_name(self.target)} at {self.origin.source}>"

    @property
    def arguments(self) -> dict[str, Any]:
        """Its arguments by their names in the op's schema, defaults included."""
        return schema_of(self.target).bind(self.args, self.kwargs)

    @property
    def signature(self) -> Hashable:
        """A key that is equal for ops that differ only in which values they read and make."""
        if self._signature is None:
            kinds = [x and (x.shape, x.dtype, x.device, x.strides) for x in self.outputs]
            options = _typed(self.kwargs.items()) if self.kwargs else ()
            self._signature = self.target, _typed(self.args), options, *kinds
        return self._signature

    def but(
        self,
        *,
        outputs: tuple[Value | None, ...] | None = None,
        origin: Origin | None = None,
        effect: Effect | None = None,
    ) -> "Op":
        """Returns the same call, with what is given in place of its own."""
        origin, effect = origin or self.origin, effect or self.effect
        if outputs is not None:
            return Op(self.target, self.args, self.kwargs, outputs, origin, effect)
        new = object.__new__(Op)  # whole graphs are copied this way, so nothing is worked out again
        new.target, new.args, new.kwargs, new.outputs = self.target, self.args, self.kwargs, self.outputs
        new.inputs, new.results, new._signature = self.inputs, self.results, self.signature
        new.origin, new.effect = origin, effect
        return new

    def with_inputs(self, inputs: Iterable[Value]) -> "Op":
        """Returns the same call, with the same outputs, on other inputs."""
        args, kwargs = substitute(self.args, self.kwargs, Value, inputs)
        return Op(self.target, args, kwargs, self.outputs, self.origin, self.effect)


def _typed(items: Iterable[Any]) -> Hashable:
    """Returns frozen arguments, with each value's shape and dtype in its place."""
    frozen: list[Hashable] = []
    for item in items:
        kind = type(item)
        if kind is Value:
            frozen.append((item.shape, item.dtype))
        elif kind is int:
            frozen.append(item)
        else:
            frozen.append(_typed(item) if isinstance(item, (list, tuple)) else freeze(item))
    return tuple(frozen)


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]


def find(arguments: Iterable[Any], kind: type[T]) -> list[T]:
    """Returns the instances of `kind` among an op's arguments, in order."""
    found = []
    for item in arguments:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += find(item, kind)
    return found


def find_in_call(args: Sequence[Any], kwargs: Mapping[str, Any], kind: type[T]) -> list[T]:
    return find((*args, *kwargs.values()) if kwargs else args, kind)


def map_arguments(item: Any, kind: type[T], change: Callable[[T], Any]) -> Any:
    """An op's argument, with `change` applied to each instance of `kind`."""
    if isinstance(item, kind):
        return change(item)
    if not isinstance(item, (list, tuple)):
        return item
    changed = []
    for part in item:
        if isinstance(part, kind):
            changed.append(change(part))
        else:
            changed.append(map_arguments(part, kind, change) if isinstance(part, (list, tuple)) else part)
    return changed if isinstance(item, list) else tuple(changed)


def map_call(
    args: Sequence[Any], kwargs: Mapping[str, Any], kind: type, change: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments, with `change` applied to each instance of `kind`, in order."""
    changed = map_arguments(tuple(args), kind, change)
    return changed, {
        name: map_arguments(item, kind, change) for name, item in kwargs.items()
    } if kwargs else {}


def substitute(
    args: Sequence[Any], kwargs: Mapping[str, Any], kind: type, values: Iterable[Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments with the instances of `kind` replaced, in order, by `values`."""
    supply = iter(values)
    return map_call(args, kwargs, kind, lambda _: next(supply))


def leaves_of(result: object) -> list[Any]:
    """The parts of an op's result, in order."""
    if isinstance(result, (list, tuple)):
        return [leaf for part in result for leaf in leaves_of(part)]
    return [result]


def freeze(item: Any) -> Any:
    """An op's argument as a dictionary key that tells 1, 1.0 and True apart, and 0.0 from -0.0."""
    if isinstance(item, (list, tuple)):
        return tuple([part if type(part) in (Value, int) else freeze(part) for part in item])
    if isinstance(item, (float, complex, bool)):
        return repr(item), type(item)
    return item
