"""The view of a stage's form that the printer, the verifier and folding share.

A graph of ops, a schedule of instructions and a program of calls are all a list of nodes, each of which reads
values and makes new ones. A `Listing` says how to read one kind of node.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

import torch

from fshard.compat.ops import Target, op_name
from fshard.ir.effects import Effect
from fshard.ir.graph import Graph, Op, Origin, Value, substitute
from fshard.ir.layout import Layout, Slot, spell
from fshard.ir.loops import TRIP_KEY
from fshard.ir.random import UNIFORM
from fshard.ir.taps import tap


class HasOrigin(Protocol):
    @property
    def origin(self) -> Origin: ...


N = TypeVar("N", bound=HasOrigin)
V = TypeVar("V", bound=Hashable)
T = TypeVar("T", bound=Hashable)


class Layer(NamedTuple):
    """One of several numbered siblings, such as "blocks.3"."""

    path: str
    owns: tuple[Hashable, ...] = ()  # its units, their segments, its random ops' salts and its taps' sites


class Renaming:
    """Replaces the paths of some layers, and what they own, with those of other layers."""

    def __init__(self, pairs: Sequence[tuple[Layer, Layer]] = ()) -> None:
        self._paths = {old.path: new.path for old, new in pairs}
        self._owned = {a: b for old, new in pairs for a, b in zip(old.owns, new.owns, strict=False)}
        self._texts: dict[str, str] = {}
        self._origins: dict[Origin, Origin] = {}

    def owned(self, item: T) -> T:
        return cast(T, self._owned.get(item, item))

    def text(self, text: str) -> str:
        if (renamed := self._texts.get(text)) is None:
            renamed = self._texts[text] = _PATH.sub(self._path, text) if self._paths else text
        return renamed

    def _path(self, found: re.Match[str]) -> str:
        path = found[0]
        for end in (match.end() for match in _NUMBERED.finditer(path)):
            if path[:end] in self._paths:
                return self._paths[path[:end]] + path[end:]
        return path

    def origin(self, origin: Origin) -> Origin:
        if (renamed := self._origins.get(origin)) is None:
            layer = origin.layer and self._paths.get(origin.layer, origin.layer)
            module, salt = self.text(origin.module), self.owned(origin.salt)
            renamed = self._origins[origin] = origin._replace(module=module, layer=layer, salt=salt)
        return renamed

    def layout(self, layout: Layout) -> Layout:
        if layout.slot is None or layout.slot.segment not in self._owned:
            return layout
        return Layout(layout.states, Slot(self.owned(layout.slot.segment), layout.slot.index))

    def arguments(self, target: Target, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Returns an op's arguments, of which a random op's salt and a tap's site belong to a layer."""
        if target is tap:
            layout = args[3].layout and self.layout(args[3].layout)
            return *args[:2], self.owned(args[2]), replace(args[3], layout=layout)
        salted = target is UNIFORM or target is TRIP_KEY
        return (*args[:2], self.owned(args[2]), *args[3:]) if salted else args


_PATH = re.compile(r"[\w.]+")
_NUMBERED = re.compile(r"\d+(?=\.|$)")


@dataclass(frozen=True)
class Listing(ABC, Generic[N, V]):
    """A stage's inputs, its nodes in order, and its outputs."""

    inputs: Sequence[V]
    nodes: Sequence[N]
    outputs: Sequence[V]

    @abstractmethod
    def reads(self, node: N) -> Sequence[V]: ...

    @abstractmethod
    def makes(self, node: N) -> Sequence[V]: ...

    @abstractmethod
    def spell_value(self, value: V) -> str:
        """Returns the value's type, as in `f32[8@dp, 64]`."""

    def communicates(self, node: N) -> bool:
        """Returns whether the node starts a collective."""
        return False

    @abstractmethod
    def keeps_order(self, node: N) -> bool:
        """Returns whether the node's effect is unknown, so that it must keep its place among such nodes."""

    def path(self, value: V) -> str:
        """Returns the path of the leaf that the value is, or is stored as, if that is known."""
        return ""

    @abstractmethod
    def spell(self, node: N, name: Callable[[V], str]) -> str:
        """Returns the node as a call, with its operands under their `name`."""

    @abstractmethod
    def check(self) -> None:
        """Asserts what holds of this form in particular."""

    @abstractmethod
    def value_key(self, value: V, rename: Renaming) -> Hashable:
        """Returns a key that is equal for values of one type, once they are renamed."""

    @abstractmethod
    def key(self, node: N, rename: Renaming) -> Hashable:
        """Returns a key that is equal for nodes that differ only in what they read, once they are renamed."""

    @abstractmethod
    def copy_value(self, value: V, rename: Renaming) -> V: ...

    @abstractmethod
    def copy(self, node: N, reads: Sequence[V], rename: Renaming) -> N:
        """Returns the node, renamed, on other operands."""


def spell_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], leaf: Callable[[Any], str]) -> str:
    """Returns a call as Python. `leaf` spells the arguments that aren't plain data."""

    def spelled(item: Any) -> str:
        if isinstance(item, (list, tuple)):
            return f"[{', '.join(map(spelled, item))}]"
        if isinstance(item, torch.device):
            return repr(item.type)  # its index differs by rank
        plain = (bool, int, float, complex, str, torch.dtype, torch.memory_format, torch.layout)
        return repr(item) if item is None or isinstance(item, plain) else leaf(item)

    return f"{name}({', '.join([*map(spelled, args), *(f'{k}={spelled(v)}' for k, v in kwargs.items())])})"


def spell_op(op: Op, operands: Sequence[str]) -> str:
    """Returns the op as Python, with these names for its inputs."""
    supply = iter(operands)
    return spell_call(
        op_name(op.target), op.args, op.kwargs, lambda x: next(supply) if isinstance(x, Value) else repr(x)
    )


def op_key(op: Op, rename: Renaming) -> Hashable:
    """Returns a key for what the op computes, whatever values it reads."""
    if (args := rename.arguments(op.target, op.args)) is not op.args:
        op = Op(op.target, args, op.kwargs, op.outputs, op.origin, op.effect)
    return op.signature, op.effect


def stored_as(layout: Layout) -> str:
    """Returns the path of the parameter whose slot the layout has, if it has one."""
    return layout.slot.segment.members[layout.slot.index].path if layout.slot else ""


@dataclass(frozen=True)
class GraphListing(Listing[Op, Value]):
    """A graph of ops. It is only ever shortened, so a copy makes the same values as the original."""

    paths: Mapping[Value, str] = field(default_factory=dict)

    @staticmethod
    def of(graph: Graph, paths: Mapping[Value, str] | None = None) -> "GraphListing":
        return GraphListing(graph.inputs, graph.ops, graph.outputs, paths or {})

    def path(self, value: Value) -> str:
        return self.paths.get(value, "")

    def keeps_order(self, node: Op) -> bool:
        return node.effect is Effect.UNKNOWN

    def reads(self, node: Op) -> Sequence[Value]:
        return node.inputs

    def makes(self, node: Op) -> Sequence[Value]:
        return node.results

    def spell_value(self, value: Value) -> str:
        return spell(value.shape, value.dtype)

    def spell(self, node: Op, name: Callable[[Value], str]) -> str:
        effect = "" if node.effect is Effect.PURE else f" !{node.effect.name.lower()}"
        return spell_op(node, [*map(name, node.inputs)]) + effect

    def check(self) -> None:
        for op in self.nodes:
            assert op.results or not op.effect.may.drop, f"{op} has neither a result nor an effect"
            for value in op.results:
                assert value.strides is None or len(value.strides) == len(value.shape), (
                    f"{op} has bad strides"
                )

    def value_key(self, value: Value, rename: Renaming) -> Hashable:
        return value.shape, value.dtype, value.device, value.strides

    def key(self, node: Op, rename: Renaming) -> Hashable:
        return op_key(node, rename)

    def copy_value(self, value: Value, rename: Renaming) -> Value:
        return value

    def copy(self, node: Op, reads: Sequence[Value], rename: Renaming) -> Op:
        args, kwargs = substitute(rename.arguments(node.target, node.args), node.kwargs, Value, reads)
        return Op(node.target, args, kwargs, node.outputs, rename.origin(node.origin), node.effect)
