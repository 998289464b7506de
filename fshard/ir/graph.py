"""The graph that every stage reads and writes: functional ops on tensors of static shape.

No op changes a value, and no result depends on which values share memory or on their strides:
`view` means `reshape`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from fshard.compat.ops import Target
from fshard.ir.mesh import Shape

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
        return self.numel * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Origin:
    """Where in the user's step an op comes from. A backward op has its forward op's line and module."""

    source: str = ""  # "file.py:12"
    module: str = ""  # path of the innermost running module, in the parameters' own terms
    backward: bool = False
    sweep: int = 0  # how many backward passes had finished


@dataclass(eq=False, slots=True)
class Op:
    """A call. `args` and `kwargs` hold `Value`s for tensors, also inside lists.

    `outputs` are the leaves of the result in order, with None where the op returns no tensor.
    """

    target: Target
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outputs: tuple[Value | None, ...]
    origin: Origin = Origin()
    inputs: tuple[Value, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs = tuple(find_in_call(self.args, self.kwargs, Value))

    @property
    def results(self) -> list[Value]:
        return [value for value in self.outputs if value is not None]

    def with_inputs(self, inputs: Iterable[Value]) -> "Op":
        """The same call, with the same outputs, on other inputs."""
        args, kwargs = substitute(self.args, self.kwargs, Value, inputs)
        return replace(self, args=args, kwargs=kwargs)


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]


def find(arguments: Iterable[Any], kind: type[T]) -> Iterator[T]:
    """The instances of `kind` among an op's arguments, in order."""
    for item in arguments:
        if isinstance(item, kind):
            yield item
        elif isinstance(item, (list, tuple)):
            yield from find(item, kind)


def find_in_call(args: Sequence[Any], kwargs: Mapping[str, Any], kind: type[T]) -> Iterator[T]:
    return find((*args, *kwargs.values()), kind)


def map_arguments(item: Any, kind: type[T], change: Callable[[T], Any]) -> Any:
    """An op's argument, with `change` applied to each instance of `kind`."""
    if isinstance(item, kind):
        return change(item)
    if isinstance(item, (list, tuple)):
        changed = [map_arguments(part, kind, change) for part in item]
        return changed if isinstance(item, list) else tuple(changed)
    return item


def map_call(
    args: Sequence[Any], kwargs: Mapping[str, Any], kind: type, change: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments, with `change` applied to each instance of `kind`, in order."""
    changed = map_arguments(tuple(args), kind, change)
    return changed, {name: map_arguments(item, kind, change) for name, item in kwargs.items()}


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
        return tuple([freeze(part) for part in item])
    if isinstance(item, (float, complex, bool)):
        return repr(item), type(item)
    return item
