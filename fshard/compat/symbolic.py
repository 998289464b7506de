"""Lets numbers of our own stand in torch's tensors and calls, as its symbolic ints and floats.

torch's C++ does its arithmetic through a `Node`, which hands each operation to the number's own Python
operators. A comparison is decided at once, so no symbolic truth value ever exists.
"""

import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


class Node:
    """An int, a float or a bool as torch's C++ sees it. A symbolic one keeps its own as `node`."""

    __slots__ = ("kind", "value")
    shape_env = constant = fx_node = None

    def __init__(self, value: Any, kind: type) -> None:
        self.value, self.kind = value, kind

    @property
    def hint(self) -> Any:
        return self.value if self.is_constant() else self.value.hint

    def is_constant(self) -> bool:
        return type(self.value) is self.kind

    def is_symbolic(self) -> bool:
        return type(self.value) is not self.kind

    def is_int(self) -> bool:
        return self.kind is int

    def is_float(self) -> bool:
        return self.kind is float

    def is_bool(self) -> bool:
        return self.kind is bool

    def is_nested_int(self) -> bool:
        return False

    def nested_int(self) -> None:
        return None

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def clone(self) -> "Node":
        return self

    def sym_ite(self, then: "Node", otherwise: "Node") -> "Node":
        return then if self.value else otherwise

    def is_contiguous(self, sizes: Sequence["Node"], strides: Sequence["Node"]) -> "Node":
        return _is_dense(sizes, strides, range(len(sizes))[::-1])

    def is_channels_last_contiguous_2d(self, sizes: Sequence["Node"], strides: Sequence["Node"]) -> "Node":
        return _is_dense(sizes, strides, (1, 3, 2, 0)) if len(sizes) == 4 else _FALSE

    def is_channels_last_contiguous_3d(self, sizes: Sequence["Node"], strides: Sequence["Node"]) -> "Node":
        return _is_dense(sizes, strides, (1, 4, 3, 2, 0)) if len(sizes) == 5 else _FALSE

    def is_channels_last_strides_2d(self, sizes: Sequence["Node"], strides: Sequence["Node"]) -> "Node":
        return _has_channels_last(sizes, strides, 4)

    def is_channels_last_strides_3d(self, sizes: Sequence["Node"], strides: Sequence["Node"]) -> "Node":
        return _has_channels_last(sizes, strides, 5)

    def is_non_overlapping_and_dense(self, sizes: Sequence["Node"], strides: Sequence["Node"]) -> "Node":
        return _is_dense(sizes, strides, sorted(range(len(sizes)), key=lambda dim: strides[dim].value))


_FALSE, _TRUE = Node(False, bool), Node(True, bool)


def _node_of(value: Any) -> Node:
    kind = type(value)
    if kind is bool:
        return _TRUE if value else _FALSE
    node: Node = Node(value, kind) if kind is int or kind is float else value.node
    return node


def _is_dense(sizes: Sequence[Node], strides: Sequence[Node], innermost_first: Sequence[int]) -> Node:
    expected = 1
    for dim in innermost_first:
        if sizes[dim].value != 1 and strides[dim].value != expected:
            return _FALSE
        expected *= sizes[dim].value
    return _TRUE


def _has_channels_last(sizes: Sequence[Node], strides: Sequence[Node], ndim: int) -> Node:
    """Returns whether the strides rise from the channels through the last dimensions to the first."""
    if len(sizes) != ndim or not strides[1].value:
        return _FALSE
    reach = 0
    for dim in (1, *range(ndim - 1, 1, -1), 0):
        size, stride = sizes[dim].value, strides[dim].value
        if not size or stride < reach or (dim == 0 and reach == strides[1].value):
            return _FALSE
        reach = stride * size
    return _TRUE


def _binary(fn: Callable[[Any, Any], Any]) -> Callable[[Node, Node], Node]:
    return lambda left, right: _node_of(fn(left.value, right.value))


def _unary(fn: Callable[[Any], Any]) -> Callable[[Node], Node]:
    return lambda node: _node_of(fn(node.value))


def _read(fn: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda node, *place: fn(node.value)


_METHODS: dict[str, Callable[..., Any]] = {
    **{name: _binary(getattr(operator, name)) for name in ("add", "sub", "mul", "mod")},
    **{name: _binary(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "truediv float_truediv int_truediv": _binary(operator.truediv),
    "floordiv int_floordiv": _binary(operator.floordiv),
    "pow float_pow pow_by_natural": _binary(operator.pow),
    "sym_and and_": _binary(operator.and_),
    "sym_or or_": _binary(operator.or_),
    "sym_min": _binary(min),
    "sym_max": _binary(max),
    "sym_not": _unary(operator.not_),
    "sym_sum": lambda node, terms: _node_of(sum(term.value for term in terms)),
    "neg": _unary(operator.neg),
    "ceil": _unary(math.ceil),
    "floor": _unary(math.floor),
    "sym_float": _unary(lambda value: value * 1.0),
    "wrap_int wrap_float wrap_bool": lambda node, value: _node_of(value),
    "int_ guard_int": _read(operator.index),
    "guard_float": _read(float),
    "bool_ guard_bool expect_true guard_size_oblivious": _read(bool),
    "guard_or_false guard_or_true statically_known_true": _read(bool),
    "str _graph_repr": _read(repr),
}
for _names, _method in _METHODS.items():
    for _name in _names.split():
        setattr(Node, _name, _method)


@functools.cache
def unwrap_nodes() -> None:
    """Makes torch hand Python the number of each `Node`, where it would wrap the node in one of its own."""

    def new(cls: type, node: object = None) -> object:
        return node.value if type(node) is Node else object.__new__(cls)

    for wrapper in (torch.SymInt, torch.SymFloat, torch.SymBool):
        setattr(wrapper, "__new__", staticmethod(new))  # noqa: B010


@contextmanager
def ordinary_layers() -> Iterator[None]:
    """Has `torch.func` run torch's ordinary `linear` and dropout. Its own copies take no symbolic size."""
    library: Any = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            for name in ("linear", *_DROPOUTS, *(f"{name}_" for name in _DROPOUTS)):
                ordinary = functools.partial(getattr(torch.ops.aten, name).default._op_dk, _COMPOSITE)
                library.impl(name, ordinary, "FuncTorchDynamicLayerFrontMode")
            if torch.__version__ < "2.13":  # nor does its matmul in C++
                library.impl("matmul", torch.ops.aten.matmul.default.py_kernels[_COMPOSITE], _COMPOSITE.name)
        yield
    finally:
        library._destroy()


def through_python(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function with torch's Python forms of its ops, where those in C++ take no symbolic size."""
    with _C._EnablePythonDispatcher():
        return func(*args, **kwargs)
