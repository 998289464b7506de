"""What each call of a program asks of the hardware."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from fshard.compat.bindings import COPY_EACH
from fshard.compat.schemas import is_op
from fshard.graph import Origin, Value, find, op_name, packet_of, substitute
from fshard.layout import MeshShape
from fshard.lower.handlers import Handled
from fshard.lower.kernels import Tiled
from fshard.lower.program import Call, Collective, Program, Var
from fshard.plan.flops import flops
from fshard.plan.handlers import collectives_of

aten = torch.ops.aten

Phase = Literal["forward", "backward", "update"]

LOOKUPS = (aten.embedding, aten.index, aten.index_select, aten.gather, aten.nll_loss_forward)
_CACHED = 0.3  # the cost of touching a tile in a CPU's cache, against memory


@dataclass(frozen=True, slots=True)
class Task:
    name: str
    phase: Phase
    module: str
    flops: float = 0.0
    itemsize: int = 4
    nbytes: float = 0.0  # read and written
    launches: int = 1
    collectives: tuple[Collective, ...] = ()
    background: bool = False  # its collectives run on while later tasks do
    awaits: int | None = None  # the position of a task whose collectives must be over first


def tasks_of(program: Program, mesh: MeshShape, device: torch.device) -> tuple[Task, ...]:
    """One task for each call."""
    started: dict[Var, int] = {}
    tasks: list[Task] = []
    for position, call in enumerate(map(_unwrapped, program.calls)):
        reads, name = call.reads, op_name(call.fn)
        phase, module = _phase(call.origin), call.origin.module
        collectives = tuple(collectives_of(call, mesh))
        if launches(call):
            started.update((var, position) for var in call.outs if var is not None)
            # An activation passes through a copy on its way. A unit's copies are calls of their own.
            nbytes = sum(var.nbytes for var in reads) if collectives and collectives[0].unit is None else 0
            task = Task(name, phase, module, nbytes=nbytes, collectives=collectives, background=True)
        elif awaited := [started[var] for var in reads if var in started]:
            task = Task(name, phase, module, awaits=awaited[0])
        elif isinstance(call.fn, Tiled):
            task = _tiled(call, call.fn, device)
        elif call.effect in ("view", "scratch") or call.fn is torch.empty:
            task = Task(name, phase, module, launches=0)
        else:
            itemsize = reads[0].dtype.itemsize if reads and reads[0].dtype else 4
            task = Task(name, phase, module, _flops(call), itemsize, _traffic(call, reads), 1, collectives)
        tasks.append(task)
    return tuple(tasks)


def launches(call: Call) -> bool:
    """Whether the call starts a collective, and returns its handle."""
    return any(var is not None and var.dtype is None for var in call.outs)


def _unwrapped(call: Call) -> Call:
    """A wrapper, such as the one that seeds a kernel, takes the op and then the op's own arguments."""
    for index, arg in enumerate(call.args):
        if is_op(arg) or isinstance(arg, Handled):
            return _unwrapped(replace(call, fn=arg, args=call.args[index + 1 :]))
    return call


def _phase(origin: Origin) -> Phase:
    return "backward" if origin.backward else "update" if origin.sweep and not origin.module else "forward"


def _written(call: Call) -> list[Var]:
    return [*(var for var in call.outs if var is not None), *find([call.kwargs.get("out")], Var)]


def _flops(call: Call) -> float:
    written = _written(call)
    numel = math.prod(written[0].shape) if written else 0
    if isinstance(call.fn, Handled):
        op = call.fn.op
        return flops(op.target, *substitute(op.args, op.kwargs, Value, call.args), numel)
    return flops(call.fn, call.args, call.kwargs, numel)


def _traffic(call: Call, reads: Sequence[Var]) -> float:
    made = [var for var in call.outs if var is not None]
    fresh = sum(var.nbytes for var in made if not var.bases or var.copies)
    target = call.fn.op.target if isinstance(call.fn, Handled) else call.fn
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
