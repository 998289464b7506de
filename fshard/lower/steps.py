"""From the schedule, which all ranks share, to one rank's program."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fshard.graph import Op
from fshard.layout import Coords
from fshard.lower.flights import Flights
from fshard.lower.frame import Frame
from fshard.lower.gathers import start_gather
from fshard.lower.kernels import lower_kernel
from fshard.lower.labels import label_of
from fshard.lower.ops import lower_op
from fshard.lower.peephole import tidy
from fshard.lower.program import Program, Var
from fshard.lower.reductions import Reductions
from fshard.lower.reuse import in_place
from fshard.lower.shifts import start_shift
from fshard.schedule import Schedule
from fshard.schedule.steps import Compute, Finish, Gather, Kernel, Piece, Reduce, Shift, Start, Step


def lower(
    schedule: Schedule, coords: Coords, device: torch.device | None = None, *, functional: bool = False
) -> Program:
    """`device` is the mesh's, or else the CPU. `functional` leaves the reuse of temporaries to a compiler."""
    frame = Frame(schedule, coords, on_gpu=device is not None and device.type != "cpu")
    flights = Flights(frame)
    started = [step.action.step if isinstance(step.action, Start) else step for step in schedule.steps]
    reductions = Reductions(frame, flights, started, schedule.outputs)
    paths = {unit.path for unit in schedule.units}
    owners = {segment: unit.path for unit in schedule.units for segment in unit.segments}
    salts: dict[Op, int] = {}  # a recomputed op keeps its own
    for step in schedule.steps:
        frame.code.origin, frame.code.label, action = step.origin, label_of(step, paths, owners), step.action
        for piece in step.outputs:
            reductions.make_room(piece)
        if isinstance(action, Compute):
            lower_op(frame, reductions, step, action, salts.setdefault(action.op, len(salts)))
        elif isinstance(action, Kernel):
            lower_kernel(frame, step, action)
        elif isinstance(action, Start):
            _start(frame, flights, reductions, action.step)
        elif isinstance(action, Finish):
            flights.finish(action.step)
        else:
            _start(frame, flights, reductions, step)
            flights.finish(step)
        for piece in step.outputs:
            reductions.made(piece)
    loose = _own_memory(frame, [piece for piece in schedule.outputs if piece.layout.slot is None])
    outputs = (*(frame.result(bundle) for bundle in schedule.output_bundles), *loose)
    program = Program(tuple(frame.inputs), tuple(frame.code.calls), outputs, frozenset(frame.reused.values()))
    devices = {piece.value.device for step in schedule.steps for piece in step.outputs}
    device = max(devices, key=lambda device: device.type != "cpu", default=torch.device("cpu"))
    program = tidy(program, device, all_draws=functional or device.type != "cpu")
    return program if functional else in_place(program)


def _start(frame: Frame, flights: Flights, reductions: Reductions, step: Step) -> None:
    if isinstance(step.action, Gather):
        start_gather(frame, flights, step, step.action)
    elif isinstance(step.action, Shift):
        start_shift(frame, flights, step, step.action)
    else:
        assert isinstance(step.action, Reduce)
        reductions.start(step, step.action)


def _own_memory(frame: Frame, pieces: Sequence[Piece]) -> list[Var]:
    """Each result as a contiguous tensor that shares no memory with an input, a buffer or another result."""
    scratch = {call.outs[0] for call in frame.code.calls if call.effect == "scratch"}
    blocks = {root for block, _ in frame.blocks.values() for root in block.roots()}
    taken: set[Var | None] = {*frame.inputs, *scratch, *blocks}
    results = []
    for piece in pieces:
        var = frame.var(piece)
        roots = set(var.roots())
        if taken.isdisjoint(roots) and all(root.nbytes <= 2 * var.nbytes for root in roots):
            taken |= roots
            results.append(frame.code.alias(var.shape, Tensor.contiguous, var))
        else:
            results.append(
                frame.code.make(var.shape, var.dtype, torch.clone, var, memory_format=torch.contiguous_format)
            )
    return results
