"""From the schedule, which all ranks share, to one rank's program."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fshard.ir import Coords
from fshard.ir.graph import Op
from fshard.passes.lower.codegen import label_of
from fshard.passes.lower.gathers import start_gather
from fshard.passes.lower.memory import in_place
from fshard.passes.lower.ops import lower_op
from fshard.passes.lower.peephole import tidy
from fshard.passes.lower.program import Program, Var
from fshard.passes.lower.reductions import Reductions
from fshard.passes.lower.reshards import start_reshard
from fshard.passes.lower.state import InFlight, RankState
from fshard.passes.lower.updates import lower_update
from fshard.passes.schedule import Schedule
from fshard.passes.schedule.instructions import (
    Compute,
    FlatUpdate,
    Gather,
    Instruction,
    LocalValue,
    Reduce,
    Reshard,
    Start,
    Wait,
)


def lower(
    schedule: Schedule, coords: Coords, device: torch.device | None = None, *, functional: bool = False
) -> Program:
    """`device` is the mesh's, or else the CPU. `functional` leaves the reuse of temporaries to a compiler."""
    frame = RankState(schedule, coords, on_gpu=device is not None and device.type != "cpu")
    in_flight = InFlight(frame)
    started = [
        instr.action.instr if isinstance(instr.action, Start) else instr for instr in schedule.instructions
    ]
    reductions = Reductions(frame, in_flight, started, schedule.outputs)
    paths = {unit.path for unit in schedule.units}
    owners = {segment: unit.path for unit in schedule.units for segment in unit.segments}
    salts: dict[Op, int] = {}  # a recomputed op keeps its own
    for instr in schedule.instructions:
        frame.code.origin, frame.code.label, action = (
            instr.origin,
            label_of(instr, paths, owners),
            instr.action,
        )
        for piece in instr.outputs:
            reductions.make_room(piece)
        if isinstance(action, Compute):
            lower_op(frame, reductions, instr, action, salts.setdefault(action.op, len(salts)))
        elif isinstance(action, FlatUpdate):
            lower_update(frame, instr, action)
        elif isinstance(action, Start):
            _start(frame, in_flight, reductions, action.instr)
        elif isinstance(action, Wait):
            in_flight.finish(action.instr)
        else:
            _start(frame, in_flight, reductions, instr)
            in_flight.finish(instr)
        for piece in instr.outputs:
            reductions.made(piece)
    loose = _own_memory(frame, [piece for piece in schedule.outputs if piece.layout.slot is None])
    outputs = (*(frame.result(bundle) for bundle in schedule.output_bundles), *loose)
    program = Program(tuple(frame.inputs), tuple(frame.code.calls), outputs, frozenset(frame.reused.values()))
    devices = {piece.value.device for instr in schedule.instructions for piece in instr.outputs}
    device = max(devices, key=lambda device: device.type != "cpu", default=torch.device("cpu"))
    program = tidy(program, device, all_draws=functional or device.type != "cpu")
    return program if functional else in_place(program)


def _start(frame: RankState, in_flight: InFlight, reductions: Reductions, instr: Instruction) -> None:
    if isinstance(instr.action, Gather):
        start_gather(frame, in_flight, instr, instr.action)
    elif isinstance(instr.action, Reshard):
        start_reshard(frame, in_flight, instr, instr.action)
    else:
        assert isinstance(instr.action, Reduce)
        reductions.start(instr, instr.action)


def _own_memory(frame: RankState, pieces: Sequence[LocalValue]) -> list[Var]:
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
