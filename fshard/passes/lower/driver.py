"""From the schedule, which all ranks share, to one rank's program."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fshard.ir import Coords
from fshard.ir.graph import Origin
from fshard.ir.inspection import after_pass, dump_note
from fshard.ir.regions import (
    Layered,
    NotPeriodicError,
    Port,
    arranged,
    collective_order,
    find_regions,
    unroll,
)
from fshard.kernels.experts import EXCHANGE_COUNTS, EXCHANGE_ROWS
from fshard.passes.lower.codegen import label_of
from fshard.passes.lower.collectives import start_collective
from fshard.passes.lower.dispatch import start_dispatch
from fshard.passes.lower.gathers import start_gather
from fshard.passes.lower.listing import ProgramListing
from fshard.passes.lower.loops import LoopLowering
from fshard.passes.lower.memory import in_place
from fshard.passes.lower.ops import lower_op
from fshard.passes.lower.peephole import tidy
from fshard.passes.lower.program import GroupOf, Program, Var
from fshard.passes.lower.reductions import Reductions
from fshard.passes.lower.reshards import start_reshard
from fshard.passes.lower.state import InFlight, RankState
from fshard.passes.lower.transfers import lower_post, start_exchange
from fshard.passes.lower.trips import end_turn
from fshard.passes.lower.updates import lower_update
from fshard.passes.lower.writes import with_writes_in_place
from fshard.passes.schedule import FoldedSchedule, Schedule
from fshard.passes.schedule.bundles import Bundle
from fshard.passes.schedule.instructions import (
    Compute,
    EndTurn,
    Exchange,
    FlatUpdate,
    Gather,
    Instruction,
    LocalValue,
    Post,
    Reduce,
    Reshard,
    Start,
    Wait,
)
from fshard.passes.stages import StagedSchedule


def lower(
    schedule: Schedule | FoldedSchedule | StagedSchedule,
    coords: Coords,
    device: torch.device | None = None,
    *,
    functional: bool = False,
) -> Program:
    """Returns the program of the rank at `coords`.

    `device` is the mesh's, or else the CPU. `functional` leaves the reuse of temporaries to a compiler.
    """
    if isinstance(schedule, StagedSchedule):
        groups = (*map(GroupOf, schedule.groups), GroupOf((schedule.axis,), swaps=True))
        return replace(_lower(schedule.at(coords[schedule.axis]), coords, device, functional), groups=groups)
    if isinstance(schedule, Schedule):
        return _lower(schedule, coords, device, functional)
    try:
        return _unrolled(_lower(schedule.short, coords, device, functional), schedule)
    except NotPeriodicError as error:  # perhaps on this rank alone: the collectives keep their order
        dump_note("not_folded", f"The program doesn't repeat: {error}.")
        return _lower(schedule.unrolled(), coords, device, functional)


def _unrolled(program: Program, schedule: FoldedSchedule) -> Program:
    """Returns the program for all the layers, given that for the folded schedule's."""
    short, folded = schedule.short, schedule.folded
    inputs = [None, *_port_layers(short.inputs, short.input_bundles, [port.layer for port in folded.inputs])]
    outputs = _port_layers(short.outputs, short.output_bundles, [port.layer for port in folded.outputs])
    overwritten = {i for i, bundle in enumerate(short.input_bundles, 1) if bundle in program.overwrites}
    layered = Layered(
        ProgramListing.of(program),
        [Port(layer, facts=i in overwritten) for i, layer in enumerate(inputs)],
        [Port(layer) for layer in outputs],
    )
    if tuple(collective_order(layered, folded.folds)) != schedule.order:
        raise NotPeriodicError("the collectives would come in another order than the schedule's")
    whole = unroll(layered, folded.folds)
    after_pass("folded_program", lambda: layered.listing, lambda: find_regions(layered, folded.folds))
    inputs = [None, *_port_layers(schedule.inputs, schedule.input_bundles, folded.input_layers)]
    outputs = _port_layers(schedule.outputs, schedule.output_bundles, folded.output_layers)
    _, *written = arranged(((port.facts, port) for port in whole.inputs), inputs)
    result = Program(
        tuple(arranged(zip(whole.listing.inputs, whole.inputs, strict=True), inputs)),
        tuple(whole.listing.nodes),
        tuple(arranged(zip(whole.listing.outputs, whole.outputs, strict=True), outputs)),
        frozenset(itertools.compress(schedule.input_bundles, written)),
    )
    return _checked("unroll", result)


def _port_layers(
    pieces: Sequence[LocalValue], bundles: Sequence[Bundle], layers: Sequence[str | None]
) -> list[str | None]:
    """Returns the layers of a program's inputs or outputs: of the bundles, and then of the other pieces."""
    loose = (layer for piece, layer in zip(pieces, layers, strict=True) if piece.layout.slot is None)
    return [*(layers[bundle.positions[0]] for bundle in bundles), *loose]


def _checked(name: str, program: Program) -> Program:
    after_pass(name, lambda: ProgramListing.of(program))
    return program


def _lower(schedule: Schedule, coords: Coords, device: torch.device | None, functional: bool) -> Program:
    state = RankState(schedule, coords, device or torch.device("cpu"))
    in_flight = InFlight(state)
    started = [
        instr.action.instr if isinstance(instr.action, Start) else instr for instr in schedule.instructions
    ]
    reductions = Reductions(state, in_flight, started, schedule.outputs)
    loops = LoopLowering(state, reductions, schedule.instructions)
    paths = {unit.path for unit in schedule.units}
    owners = {segment: unit.path for unit in schedule.units for segment in unit.segments}
    for instr in schedule.instructions:
        state.code.origin, state.code.label, action = (
            instr.origin,
            label_of(instr, paths, owners),
            instr.action,
        )
        for piece in instr.outputs:
            reductions.make_room(piece)
        if instr in loops.instrs:
            loops.lower(instr)
        elif isinstance(action, Compute) and not instr.communicates:
            lower_op(state, reductions, instr, action)
        elif isinstance(action, FlatUpdate):
            lower_update(state, instr, action)
        elif isinstance(action, Post):
            lower_post(state, instr, action)
        elif isinstance(action, EndTurn):
            state.code.do(end_turn)
        elif isinstance(action, Start):
            _start(state, in_flight, reductions, action.instr)
        elif isinstance(action, Wait):
            in_flight.finish(action.instr)
        else:
            _start(state, in_flight, reductions, instr)
            in_flight.finish(instr)
        for piece in instr.outputs:
            reductions.made(piece)
    loose = _own_memory(state, [piece for piece in schedule.outputs if piece.layout.slot is None])
    outputs = (*(_result(state, schedule, bundle) for bundle in schedule.output_bundles), *loose)
    program = Program(tuple(state.inputs), tuple(state.code.calls), outputs, frozenset(state.reused.values()))
    devices = {piece.value.device for instr in schedule.instructions for piece in instr.outputs}
    device = max(devices, key=lambda device: device.type != "cpu", default=torch.device("cpu"))
    program = _checked(
        "tidy", tidy(_checked("lower", program), device, all_draws=functional or device.type != "cpu")
    )
    writable = [state.vars[schedule.inputs[i]] for i in schedule.writable]
    program = _checked("writes", with_writes_in_place(program, writable, temporaries=not functional))
    return program if functional else _checked("in_place", in_place(program))


def _result(state: RankState, schedule: Schedule, bundle: Bundle) -> Var:
    _attribute_to(state, schedule.outputs[bundle.positions[0]])
    return state.result(bundle)


def _attribute_to(state: RankState, result: LocalValue) -> None:
    """Has the next calls, which hand a result over, count as part of what made it."""
    state.code.origin = state.makers[result].origin if result in state.makers else Origin()
    state.code.label = "results"


def _start(state: RankState, in_flight: InFlight, reductions: Reductions, instr: Instruction) -> None:
    if isinstance(instr.action, Gather):
        start_gather(state, in_flight, instr, instr.action)
    elif isinstance(instr.action, Reshard):
        start_reshard(state, in_flight, instr, instr.action)
    elif isinstance(instr.action, Exchange):
        start_exchange(state, in_flight, instr, instr.action)
    elif isinstance(instr.action, Compute) and instr.target in (EXCHANGE_COUNTS, EXCHANGE_ROWS):
        start_dispatch(state, in_flight, instr, instr.action)
    elif isinstance(instr.action, Compute):
        start_collective(state, in_flight, instr, instr.action)
    else:
        assert isinstance(instr.action, Reduce)
        reductions.start(instr, instr.action)


def _own_memory(state: RankState, pieces: Sequence[LocalValue]) -> list[Var]:
    """Each result as a contiguous tensor that shares no memory with an input, a buffer or another result."""
    scratch = {call.outs[0] for call in state.code.calls if call.effect == "scratch"}
    blocks = {root for block, _ in state.blocks.values() for root in block.roots()}
    taken: set[Var | None] = {*state.inputs, *scratch, *blocks}
    results = []
    for piece in pieces:
        _attribute_to(state, piece)
        var = state.var(piece)
        roots = set(var.roots())
        if taken.isdisjoint(roots) and all(root.nbytes <= 2 * var.nbytes for root in roots):
            taken |= roots
            results.append(state.code.alias(var.shape, Tensor.contiguous, var))
        else:
            results.append(
                state.code.make(var.shape, var.dtype, torch.clone, var, memory_format=torch.contiguous_format)
            )
    return results
