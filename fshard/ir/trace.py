"""What tracing takes and gives."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend

from fshard.compat.hooks import Hooks
from fshard.ir.graph import Graph, Op, Value
from fshard.ir.mesh import Shape


class PackedWeight(NamedTuple):
    """A quantized weight, whose parts are leaves."""

    path: str
    shape: Shape  # of the weight that they encode


@dataclass(frozen=True)
class Leaf:
    """One tensor among a call's arguments."""

    arg: int | str  # position, or keyword
    keys: tuple[str, ...]  # its path within that argument, one entry for each container
    shape: Shape
    dtype: torch.dtype
    requires_grad: bool = False
    strides: tuple[int, ...] | None = None  # unless contiguous: they decide whether `reshape` copies
    hooks: Hooks | None = None
    part_of: PackedWeight | None = None

    @property
    def path(self) -> str:
        return ".".join(self.keys)


@dataclass(frozen=True)
class Captured:
    """A tensor that the step closes over."""

    name: str  # for messages: the variable or attribute that holds it, else the line that first used it
    read: Callable[[], object]  # what that holder holds now. For a `.grad`, it may also renew or clear it


@dataclass(frozen=True)
class Change:
    """Python state that is no longer what a trace was made for."""

    name: str
    detail: str = ""  # "from 1 to 2"


@dataclass(frozen=True)
class Read:
    """A question that the step asked of its batch. A trace holds only for batches that give its answer.

    The ops start from `leaves`, `closed`, `literals`, and what earlier reads have fed.
    """

    ops: tuple[Op, ...]  # the last one is the question
    source: str = ""  # the user's line
    code: bytes = b""  # equal for reads that ask the same, in any trace
    answer: Hashable = None  # in a symbolic trace, with a symbol for each count
    counts: bool = False  # the answer is shapes, or ints that the step can take as symbolic
    fed: tuple[Value, ...] = ()  # the question's results, if Python saw only their shapes
    leaves: Mapping[Value, int] = field(default_factory=dict)  # each one's number
    closed: Mapping[Value, Callable[[], Any]] = field(default_factory=dict)  # how a call finds each
    literals: Mapping[Value, torch.Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Modules:
    """What the step's modules say about the arguments. Paths are those of the argument's own leaves."""

    types: Mapping[tuple[int | str, str], type] = field(default_factory=dict)  # by (argument, subtree path)
    aliases: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # leaf index -> its other paths
    owned: frozenset[int] = frozenset()  # the leaves that a module used as a parameter or buffer


@dataclass(frozen=True)
class Trace:
    """A step as a graph.

    `graph.inputs` are the leaves, the captured tensors, `fed`, the literals, then the key if it is `random`.
    `graph.outputs` are the step's results, then the final value of each input in `written`.
    """

    graph: Graph
    captured: tuple[Captured, ...]
    literals: tuple[torch.Tensor, ...]  # made from Python data inside the step
    random: bool  # the key is a 0-d int64 tensor
    written: tuple[int, ...]  # positions in `graph.inputs` that the step changes in place
    modules: Modules
    change: Callable[[], Change | None]  # names Python state that it read and that has changed since, if any
    advances: Change | None = None  # Python state that the step read and changed: the trace serves one call
    generator: torch.Tensor | None = None  # the state of torch's default generator, if the step seeds it
    reads_grad: tuple[int, ...] = ()  # leaves whose earlier `.grad` counts in eager torch, but not in `graph`
    leaves_grad: tuple[int, ...] = ()  # leaves whose `.grad` eager torch fills, but `graph` doesn't
    attention_kernels: frozenset[SDPBackend] = frozenset()  # those that every call of attention was allowed
    reads: tuple[Read, ...] = ()  # in the order in which the step made them
    fed: tuple[Value, ...] = ()  # the inputs that each call gets from evaluating `reads`

    def still_valid(self) -> bool:
        return self.change() is None
