"""What each call of a program asks of the hardware, and when it would run."""

import contextlib
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fshard.compat.bindings import COPY_EACH, binding
from fshard.compat.ops import is_op, op_name, packet_of
from fshard.compat.tensors import innermost
from fshard.ir import MeshShape, spell
from fshard.ir.graph import Origin, Value, find, map_call, substitute
from fshard.ir.groups import bind_axes
from fshard.kernels import ATTENTION, ATTENTION_BACKWARD, LINEAR_CROSS_ENTROPY
from fshard.kernels.flex import FLEX_OPS
from fshard.passes.lower.dispatch import inbox_for_rows
from fshard.passes.lower.loops import keep_total
from fshard.passes.lower.ops import Handled
from fshard.passes.lower.program import Call, Collective, CollectiveKind, Var
from fshard.passes.lower.trips import end_turn, is_boundary
from fshard.passes.lower.updates import Tiled
from fshard.passes.lower.writes import write_in_place
from fshard.planner.flops import flops
from fshard.planner.hardware import Hardware
from fshard.rules.base import amend, by_name
from fshard.rules.library import FAMILIES


def collectives_of(call: Call, mesh: MeshShape) -> Sequence[Collective]:
    return _rehearse(call, mesh)[0] if isinstance(call.fn, Handled) else call.collectives


def workspace_of(call: Call, mesh: MeshShape) -> int:
    """The most bytes that a call holds beyond its inputs and results. An ATen op's are not known."""
    if not (isinstance(call.fn, Handled) or call.fn in (LINEAR_CROSS_ENTROPY, *FLEX_OPS) or _in_blocks(call)):
        return 0
    return max(_rehearse(call, mesh)[1] - sum(var.nbytes for var in call.outs if var is not None), 0)


def _in_blocks(call: Call) -> bool:
    """Whether it is attention that may take several calls of a kernel."""
    if call.fn is not ATTENTION and call.fn is not ATTENTION_BACKWARD:
        return False
    named = by_name(call.fn, call.args, call.kwargs)
    return named["marks"] is not None or max(named["window_size"]) >= 0


def _rehearse(call: Call, mesh: MeshShape) -> tuple[list[Collective], int]:
    """The call's collectives, and the peak of the memory that it allocates."""
    found: list[Collective] = []
    reason = f"in the handler for {op_name(call.fn.op.target if isinstance(call.fn, Handled) else call.fn)}"
    axes = {
        name: _RecordingAxis(name, size, found, reason, call.origin.source)
        for name, size in zip(mesh.names, mesh.sizes, strict=True)
    }
    args, kwargs = map_call(
        call.args, call.kwargs, Var, lambda var: torch.empty(var.shape, dtype=var.dtype, device="meta")
    )
    meter = _Meter([*find([args, *kwargs.values()], Tensor)])
    # A handler that reads values can't finish on meta tensors. The plan has what it did before.
    with bind_axes(axes), meter, contextlib.suppress(RuntimeError):
        binding(call.fn, args)(*args, **kwargs)
    return found, meter.peak


class _Meter(TorchFunctionMode):
    """Finds the most bytes at once in the tensors that torch calls return, apart from `inputs`."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._given = {x.untyped_storage() for x in inputs}
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        made = map(innermost, find([result], Tensor))
        self._live.update(x.untyped_storage() for x in made if x.is_meta and x.layout is torch.strided)
        self.peak = max(self.peak, sum(each.nbytes() for each in self._live if each not in self._given))
        return result


@dataclass
class _RecordingAxis:
    name: str
    size: int
    found: list[Collective]
    reason: str
    source: str
    index: int = 0

    def _record(self, kind: CollectiveKind, x: Tensor, result: Tensor) -> Tensor:
        what, nbytes = spell(tuple(x.shape), x.dtype), max(x.nbytes, result.nbytes)
        self.found.append(Collective(kind, (self.name,), nbytes, self.reason, what, self.source))
        return result

    def all_reduce(self, x: Tensor, kind: str) -> Tensor:
        return self._record("all_reduce", x, x.clone())

    def all_gather(self, x: Tensor) -> Tensor:
        return self._record("all_gather", x, x.new_empty(self.size, *x.shape))

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return self._record("reduce_scatter", x, x.new_empty(x.shape[1:]))

    def all_to_all(self, x: Tensor) -> Tensor:
        return self._record("all_to_all", x, x.clone())

    def permute(self, x: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        return self._record("permute", x, x.clone())


aten = torch.ops.aten

LOOKUPS = (aten.embedding, aten.index, aten.index_select, aten.gather, aten.nll_loss_forward)
_NO_KERNEL = (torch.empty, torch.empty_like, inbox_for_rows, keep_total)
_END_TURN = op_name(end_turn)
_CACHED = 0.3  # the cost of touching a tile in a CPU's cache, against memory


@dataclass(frozen=True, slots=True)
class Task:
    name: str
    phase: str  # "forward", "backward" or "update"
    module: str
    flops: float = 0.0
    itemsize: int = 4
    nbytes: float = 0.0  # read and written
    launches: int = 1
    collectives: tuple[Collective, ...] = ()
    background: bool = False  # its collectives run on while later tasks do
    awaits: int | None = None  # the position of a task whose collectives must be over first


def tasks_of(calls: Sequence[Call], mesh: MeshShape, device: torch.device) -> tuple[Task, ...]:
    """One task for each call."""
    started: dict[Var, int] = {}
    tasks: list[Task] = []
    for position, call in enumerate(map(_unwrapped, calls)):
        reads, name = call.reads, op_name(call.fn)
        phase, module = _phase(call.origin), call.origin.module
        collectives = tuple(collectives_of(call, mesh))
        if launches(call):
            started.update((var, position) for var in call.outs if var is not None)
            # An activation passes through a copy on its way. A unit's copies are calls of their own.
            nbytes = sum(var.nbytes for var in reads) if _moves_activations(collectives) else 0
            task = Task(name, phase, module, nbytes=nbytes, collectives=collectives, background=True)
        elif awaited := [started[var] for var in reads if var in started]:
            task = Task(name, phase, module, awaits=awaited[0])
        elif isinstance(call.fn, Tiled):
            task = _tiled(call, call.fn, device)
        elif call.effect in ("view", "scratch") or call.fn in _NO_KERNEL or is_boundary(call):
            task = Task(name, phase, module, launches=0)
        else:
            itemsize = reads[0].dtype.itemsize if reads and reads[0].dtype else 4
            task = Task(name, phase, module, _flops(call), itemsize, _traffic(call, reads), 1, collectives)
        tasks.append(task)
    return tuple(tasks)


def _moves_activations(collectives: Sequence[Collective]) -> bool:
    return bool(collectives) and collectives[0].unit is None and collectives[0].kind != "send"


def in_order(tasks: Sequence[Task], positions: Sequence[int]) -> tuple[Task, ...]:
    """Returns the tasks at these positions, which repeat in a loop. Each awaits the start in its own trip."""
    latest: dict[int, int] = {}
    ordered: list[Task] = []
    for position in positions:
        task, latest[position] = tasks[position], len(ordered)
        ordered.append(task if task.awaits is None else replace(task, awaits=latest[task.awaits]))
    return tuple(ordered)


def launches(call: Call) -> bool:
    """Whether the call starts a collective, and returns its handle."""
    return any(var is not None and var.dtype is None for var in call.outs)


def _unwrapped(call: Call) -> Call:
    """A wrapper, such as the one that seeds a kernel, takes the op and then the op's own arguments."""
    for index, arg in enumerate(call.args):
        if is_op(arg) or isinstance(arg, Handled):
            return _unwrapped(replace(call, fn=arg, args=call.args[index + 1 :]))
    return call


def _phase(origin: Origin) -> str:
    return "backward" if origin.backward else origin.phase.value


def _written(call: Call) -> list[Var]:
    return [*(var for var in call.outs if var is not None), *find([call.kwargs.get("out")], Var)]


def _flops(call: Call) -> float:
    written = _written(call)
    numel = math.prod(written[0].shape) if written else 0
    if isinstance(call.fn, Handled):
        op = call.fn.op
        args, kwargs = substitute(op.args, op.kwargs, Value, call.args)
        if op.target in FAMILIES["attention"]:  # its own queries meet the other ranks' keys too
            _, args, kwargs = amend(op.target, args, kwargs, key=op.arguments["key"])
        return flops(op.target, args, kwargs, numel)
    return flops(call.fn, call.args, call.kwargs, numel)


def _traffic(call: Call, reads: Sequence[Var]) -> float:
    made = [var for var in call.outs if var is not None]
    fresh = sum(var.nbytes for var in made if not var.bases or var.copies)
    target = call.fn.op.target if isinstance(call.fn, Handled) else call.fn
    if call.fn is write_in_place:  # a source that shares its memory is already where it belongs
        return 2 * sum(var.nbytes for var in reads[1:] if set(var.roots()).isdisjoint(reads[0].roots()))
    if made and not fresh and "out" not in call.kwargs:
        return 0
    if packet_of(target) in LOOKUPS:
        return 2 * fresh + sum(var.nbytes for var in reads[1:])
    # An expanded tensor is no larger in memory than what it was made from.
    read = sum(min(var.nbytes, sum(root.nbytes for root in var.roots())) for var in reads)
    updates = not made and "out" not in call.kwargs and call.fn not in (Tensor.copy_, Tensor.zero_, COPY_EACH)
    return fresh + read * (2 if updates else 1)


def _tiled(call: Call, kernel: Tiled, device: torch.device) -> Task:
    buffers = call.reads[: kernel.buffers]
    scalars = set(kernel.body.inputs[kernel.buffers :])
    widths = sum(
        var.nbytes
        for inner in kernel.body.calls
        for var in (*inner.reads, *inner.outs)
        if var and var not in scalars
    )
    nbytes: float = widths * math.prod(buffers[0].shape)
    if device.type == "cpu":
        nbytes = _CACHED * nbytes + sum(var.nbytes for var in buffers)
    return Task("a flat update", "update", call.origin.module, nbytes=nbytes, launches=len(kernel.body.calls))


@dataclass(frozen=True)
class Timeline:
    """Seconds from the start of the step."""

    tasks: tuple[tuple[float, float], ...]  # when each computes
    transfers: tuple[tuple[Collective, float, float], ...]
    total: float

    @property
    def compute(self) -> float:
        return sum(stop - start for start, stop in self.tasks)

    @property
    def communication(self) -> float:
        return sum(stop - start for _, start, stop in self.transfers)

    @property
    def exposed(self) -> float:
        """The communication that compute doesn't hide."""
        return max(self.total - self.compute, 0.0)


def _seconds(collective: Collective, mesh: MeshShape, hardware: Hardware) -> float:
    """The time of the backend's calls, one after another. Uneven parts take as long as the largest."""
    axes = [mesh.names.index(name) for name in collective.axes]
    return sum(
        hardware.exchange(kind, max(nbytes, largest * mesh.count(axes)), axes, mesh)
        for kind, nbytes, largest in collective.transfers or [(collective.kind, collective.nbytes, 0)]
    )


def simulate(
    tasks: Sequence[Task], mesh: MeshShape, hardware: Hardware, turns: Iterable[float] = ()
) -> Timeline:
    """Times one rank's tasks. In a pipeline, `turns` are when the other stages let its turns start."""
    starts = iter(turns)
    host = now = next(starts, 0.0)
    free: defaultdict[str, float] = defaultdict(float)  # when each axis's link is
    done: dict[int, float] = {}
    spans, transfers = [], []
    for position, task in enumerate(tasks):
        if task.awaits is not None:
            now = max(now, done.get(task.awaits, 0.0))
        start, overhead = now, task.launches * hardware.op_overhead
        host += overhead
        now = max(now, host) if hardware.queued else now + overhead
        now += hardware.compute(task.flops, task.itemsize, task.nbytes)
        spans.append((start, now))
        if task.name == _END_TURN:
            now = max(now, next(starts, 0.0))
        for collective in task.collectives:
            seconds = _seconds(collective, mesh, hardware)
            begin = max([now, *(free[name] for name in collective.axes)])
            done[position] = begin + seconds
            free.update(dict.fromkeys(collective.axes, begin + seconds))
            transfers.append((collective, begin, begin + seconds))
            now = now + (1 - hardware.overlap) * seconds if task.background else begin + seconds
    return Timeline(tuple(spans), tuple(transfers), max([now, *free.values()]))
