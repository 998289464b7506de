"""What propagation decides."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from fshard.graph import Graph, Op, Target, Value, op_name
from fshard.layout import Layout
from fshard.rules import Option


class Way(enum.Enum):
    """How a rank runs an op."""

    RULE = enum.auto()  # on its pieces, by one option for each axis
    AS_TRACED = enum.auto()  # unchanged: a fallback, or inside `shard_map`
    IDENTITY = enum.auto()  # not at all: the result is the input, seen in another layout
    FLAT_MAP = enum.auto()  # elementwise, on its range of a flat buffer
    FLAT_REDUCE = enum.auto()  # over its whole range of a flat buffer, leaving the result pending


@dataclass(frozen=True)
class Choice:
    way: Way
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]  # one for each of `Op.results`
    options: tuple[Option, ...] = ()

    @property
    def handled(self) -> bool:
        """Whether a strategy's handler runs in place of the op."""
        return any(option.handler for option in self.options)


@dataclass(frozen=True)
class Fallback:
    """An op that had sharded inputs and no rule, so ran replicated."""

    op: Target
    source: str

    def __str__(self) -> str:
        return f"{op_name(self.op)} at {self.source}"


@dataclass(frozen=True)
class Placed:
    """A graph in which ops without a fitting rule are decomposed, with a choice for each op."""

    graph: Graph
    inputs: tuple[Layout, ...]
    choices: Mapping[Op, Choice]
    outputs: tuple[Layout, ...]
    fallbacks: tuple[Fallback, ...]

    def layouts(self) -> dict[Value, Layout]:
        """The layout in which each value is made."""
        layouts = dict(zip(self.graph.inputs, self.inputs, strict=True))
        for op in self.graph.ops:
            layouts.update(zip(op.results, self.choices[op].outputs, strict=True))
        return layouts
