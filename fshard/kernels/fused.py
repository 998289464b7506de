"""Runs a graph as one kernel, fitted to the strides of the tensors that it is given."""

import ctypes
import itertools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from fshard.compat.ops import op_name
from fshard.compat.tracing import has_dispatch_modes
from fshard.ir.graph import Graph, Op, Value, map_call
from fshard.kernels import build
from fshard.kernels.formulas import Formula, can_fuse, formula_of, part_width
from fshard.kernels.source import Access, Loop, source_of

Order = tuple[int, ...]
"""A tensor's dimensions as they lie in memory, outermost first."""

SMALLEST = 1 << 15  # elements. Below this, a kernel would not earn back the time to compile it
_MOST_OPS, _MOST_PARTS, _NARROWEST_PART = 64, 8, 8
_CPU_PIECE = 1 << 14  # elements of a long row that one thread takes at a time
_CPU_GRAIN = 1 << 15  # elements that are worth a thread
_MOST_TASKS = 1 << 31  # they are counted in 32 bits
_ALIGNMENT = 16  # bytes, of CUDA's widest load
_NUMBERS: Mapping[str, Any] = {
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "i64": ctypes.c_int64,
    "int": ctypes.c_int32,
    "bool": ctypes.c_bool,
}

# A launch goes through this op while a dispatch mode is on, so that tools see what it reads and writes.
_announced: dict[int, Callable[[], None]] = {}
torch.library.define("fshard::fused", "(Tensor[] inputs, Tensor(a!)[] outputs, int launch) -> ()")
torch.library.impl("fshard::fused", "default", lambda inputs, outputs, launch: _announced.pop(launch)())


@dataclass(frozen=True)
class _Launch:
    """A kernel, and all its arguments but the tensors' addresses."""

    kernel: build.Kernel
    grid: build.Grid
    bases: Sequence[tuple[int, int]]  # for each operand, a tensor's position or -1, and what to add to it
    rest: bytes

    def __call__(self, addresses: list[int]) -> None:
        addresses.append(0)
        bases = [addresses[position] + offset for position, offset in self.bases]
        self.kernel(struct.pack(f"{len(bases)}q", *bases) + self.rest, self.grid)

    def run(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], addresses: list[int]) -> None:
        if has_dispatch_modes():
            _announced[id(outputs)] = partial(self, addresses)
            torch.ops.fshard.fused(inputs, outputs, id(outputs))
        else:
            self(addresses)


def fits_one_kernel(ops: Sequence[Op], *, any_width: bool = False) -> bool:
    """Returns whether the ops' rows fall into a few parts that are wide enough to vectorize.

    With `any_width`, rows that are all one part may be narrow.
    """
    width = part_width(ops) or 1
    widest = max(value.shape[-1] for op in ops for value in (*op.inputs, *op.results) if value.shape)
    wide = width >= _NARROWEST_PART or (any_width and widest == width)
    return len(ops) <= _MOST_OPS and widest <= _MOST_PARTS * width and wide


class Fused:
    """Computes the outputs of `graph` with one kernel, or with its ATen ops where that can't be built.

    Outputs lie in memory as the first input of their size does, unless `orders` says otherwise by position.
    """

    def __init__(self, graph: Graph, orders: Mapping[int, Order] | None = None) -> None:
        self.graph, self.orders = graph, orders or {}
        self.__name__ = "fused " + ", ".join(
            dict.fromkeys(op_name(op.target).split(".")[1] for op in graph.ops)
        )
        self._plans: dict[object, tuple[list[tuple[int, ...]], _Launch | None]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Fused, (self.graph, self.orders)  # leaves out the launches

    @cached_property
    def leaders(self) -> list[int]:
        """The inputs that may decide how the outputs lie. If they are all contiguous, so are those."""
        rows = self.graph.outputs[0].shape[:-1]
        return [i for i, x in enumerate(self.graph.inputs) if x.shape[:-1] == rows and x.shape[-1:] > (1,)]

    def __call__(self, *inputs: Tensor, out: Sequence[Tensor | None] = ()) -> list[Tensor]:
        """Runs it. `out` offers the outputs contiguous inputs that nothing shares or reads again."""
        if inputs[0].is_meta:  # the planner asks what it allocates
            pairs = itertools.zip_longest(self.graph.outputs, out)
            return [inputs[0].new_empty(v.shape, dtype=v.dtype) if x is None else x for v, x in pairs]
        addresses = [x.data_ptr() for x in inputs]
        key = (*[x.stride() for x in inputs], not any(address % _ALIGNMENT for address in addresses))
        if key not in self._plans:
            self._plans[key] = self._plan(inputs, aligned=bool(key[-1]))
        (strides, launch), values = self._plans[key], self.graph.outputs
        if launch is None:
            return self._unfused(inputs, strides)
        outputs = [
            spare
            if spare is not None and spare.stride() == stride and not spare.data_ptr() % _ALIGNMENT
            else torch.empty_strided(value.shape, stride, dtype=value.dtype, device=value.device)
            for value, stride, spare in zip(values, strides, out or [None] * len(values), strict=True)
        ]
        launch.run(inputs, outputs, addresses + [x.data_ptr() for x in outputs])
        return outputs

    def _unfused(self, inputs: Sequence[Tensor], strides: Sequence[tuple[int, ...]]) -> list[Tensor]:
        held = dict(zip(self.graph.inputs, inputs, strict=True))
        last = {value: op for op in self.graph.ops for value in op.inputs if value not in self.graph.outputs}
        for op in self.graph.ops:
            args, kwargs = map_call(op.args, op.kwargs, Value, held.__getitem__)
            held[op.results[0]] = op.target(*args, **kwargs)
            for value in op.inputs:
                if last.get(value) is op:
                    held.pop(value, None)
        return [
            x if x.stride() == stride else x.new_empty_strided(x.shape, stride).copy_(x)
            for x, stride in zip(map(held.__getitem__, self.graph.outputs), strides, strict=True)
        ]

    def _plan(self, inputs: Sequence[Tensor], aligned: bool) -> tuple[list[tuple[int, ...]], _Launch | None]:
        """Returns the outputs' strides, and the launch."""
        outputs, device = self.graph.outputs, self.graph.outputs[0].device
        order = tuple(range(len(outputs[0].shape)))
        leader = next((inputs[i] for i in self.leaders if all(inputs[i].stride())), None)
        if leader is not None and not leader.is_contiguous():
            order = tuple(sorted(order, key=leader.stride().__getitem__, reverse=True))
        strides = [_dense_strides(value.shape, self.orders.get(k, order)) for k, value in enumerate(outputs)]
        for x, value in zip(inputs, self.graph.inputs, strict=True):
            assert (x.shape, x.dtype) == (value.shape, value.dtype), (
                f"{self.__name__} got {x.shape}, {x.dtype}"
            )
        elsewhere = any(x.device != device for x in inputs)  # such as a CPU scalar beside CUDA tensors
        if elsewhere or not all(map(can_fuse, self.graph.ops)):
            return strides, None
        layouts = dict(
            zip((*self.graph.inputs, *outputs), (*(x.stride() for x in inputs), *strides), strict=True)
        )
        return strides, _launch(formula_of(self.graph), layouts, order, device, aligned, {})


class FusedRows:
    """A kernel for a graph of matrices, which can be given any number of rows above one."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._formula = graph, formula_of(graph)
        self._kernels: dict[tuple[Loop, bool], build.Kernel | None] = {}

    def __call__(self, rows: int, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """Returns contiguous outputs, or None if the kernel can't be built."""
        graph, device = self.graph, self.graph.outputs[0].device
        if any(x.device != device for x in inputs):
            return None
        outputs = [
            torch.empty(rows, value.shape[1], dtype=value.dtype, device=device) for value in graph.outputs
        ]
        tensors, formula = (*inputs, *outputs), replace(self._formula, shape=(rows, self._formula.shape[1]))
        addresses = [x.data_ptr() for x in tensors]
        layouts = dict(zip((*graph.inputs, *graph.outputs), (x.stride() for x in tensors), strict=True))
        aligned = not any(address % _ALIGNMENT for address in addresses)
        if (launch := _launch(formula, layouts, (0, 1), device, aligned, self._kernels)) is None:
            return None
        launch.run(inputs, outputs, addresses)
        return outputs


def _dense_strides(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    return tuple(
        math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape))
    )


def _launch(
    formula: Formula,
    layouts: Mapping[Value, Sequence[int]],
    order: Order,
    device: torch.device,
    aligned: bool,
    built: dict[tuple[Loop, bool], build.Kernel | None],
) -> _Launch | None:
    """Builds a kernel and its arguments. `layouts` has the strides of the inputs, then of the outputs.

    `built` keeps the formula's kernels.
    """
    positions, ndim = {value: k for k, value in enumerate(layouts)}, len(formula.shape)
    bases, strides = [], []
    for value, start in formula.operands:
        own, origin = formula.iotas.get(value) or (layouts[value], 0)
        strides.append(
            [0] * (ndim - len(own))
            + [stride * (size > 1) for size, stride in zip(value.shape, own, strict=True)]
        )
        offset = origin + start * strides[-1][-1]
        bases.append(
            (-1, offset) if value in formula.iotas else (positions[value], offset * value.dtype.itemsize)
        )
    sizes, strides = _coalesced(formula, strides, order)
    width, rows, cuda = sizes[-1], math.prod(sizes[:-1]), device.type == "cuda"
    if cuda:
        piece = _vector(formula, width, bases, strides) if aligned else 1
    else:
        piece = width if formula.rowwise else _CPU_PIECE
    pieces = -(-width // piece)
    tasks = rows if formula.rowwise else rows * pieces
    threads = 1 if cuda else max(1, min(torch.get_num_threads(), rows * width // _CPU_GRAIN))
    if tasks >= _MOST_TASKS:
        return None
    accesses = tuple(_access(own[-1]) for own in strides)
    loop = Loop(cuda, len(sizes) - 1, accesses, piece if cuda else 1)
    if (loop, threads > 1) not in built:
        built[loop, threads > 1] = build.kernel_for(source_of(formula, loop), device, threads > 1)
    if (kernel := built[loop, threads > 1]) is None:
        return None
    integers = [tasks, pieces, piece, width, threads, *sizes, *(stride for own in strides for stride in own)]
    numbers = [
        _NUMBERS[term.ctype](formula.numbers[term.slot]) for term in formula.terms if term.kind == "number"
    ]
    rest = struct.pack(f"{len(integers)}q", *integers) + b"".join(bytes(x).ljust(8, b"\0") for x in numbers)
    return _Launch(kernel, _grid(formula.rowwise, tasks, pieces), bases, rest)


def _coalesced(formula: Formula, strides: list[list[int]], order: Order) -> tuple[list[int], list[list[int]]]:
    """Returns the fewest nested loops that visit every element: their sizes, and each operand's strides."""
    last = len(order) - 1
    dims = [dim for dim in order if formula.shape[dim] > 1 and not (formula.rowwise and dim == last)]
    loops: list[tuple[int, list[int]]] = []
    for dim in dims:
        size, column = formula.shape[dim], [own[dim] for own in strides]
        if loops and loops[-1][1] == [stride * size for stride in column]:
            size *= loops.pop()[0]
        loops.append((size, column))
    if formula.rowwise or not loops:
        loops.append((formula.shape[last], [own[last] for own in strides]))
    return [size for size, _ in loops], [[column[k] for _, column in loops] for k in range(len(strides))]


def _access(stride: int) -> Access:
    return "dense" if stride == 1 else "strided" if stride else "broadcast"


def _vector(formula: Formula, width: int, bases: Sequence[tuple[int, int]], strides: list[list[int]]) -> int:
    """Returns the most elements that a CUDA thread can load at once, with every load aligned."""
    edges = [width, 8]
    for (value, _), (position, offset), own in zip(formula.operands, bases, strides, strict=True):
        if position >= 0 and own[-1] == 1:
            edges += [offset // value.dtype.itemsize, *own[:-1]]
    return math.gcd(*edges)


def _grid(rowwise: bool, tasks: int, pieces: int) -> build.Grid:
    """Gives each piece a thread; or each row a warp, or a block whose threads take two pieces or so."""
    if not rowwise:
        return -(-tasks // 256), 256, 1
    across = min(512, -(-pieces // 64) * 32)
    rows = 4 if across == 32 else 1
    return -(-tasks // rows), across, rows
