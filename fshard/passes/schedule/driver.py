"""The scheduling passes, in order."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from fshard.ir import VARYING, MeshShape
from fshard.passes.propagate import Placed
from fshard.passes.schedule.bundles import Bundle, consecutive, reusable
from fshard.passes.schedule.gathers import gather_units
from fshard.passes.schedule.instructions import Instruction, LocalValue, Start, Wait
from fshard.passes.schedule.overlap import overlap
from fshard.passes.schedule.reductions import pack_small_sums, reduce_units
from fshard.passes.schedule.remat import rematerialize
from fshard.passes.schedule.reshards import fold_casts, insert_moves
from fshard.passes.schedule.updates import fuse_updates
from fshard.policy import Assignment, Unit


def check_schedule(
    inputs: Sequence[LocalValue], instrs: Sequence[Instruction], outputs: Sequence[LocalValue]
) -> None:
    made = set(inputs)
    in_flight: set[Instruction] = set()
    for instr in instrs:
        action = instr.action
        assert made.issuperset(instr.inputs), f"{action} reads a piece before it is made"
        assert made.isdisjoint(instr.outputs), f"{action} makes a piece a second time"
        made.update(instr.outputs)
        if isinstance(action, Start):
            in_flight.add(action.instr)
        elif isinstance(action, Wait):
            assert action.instr in in_flight, f"{action} comes before its start"
            in_flight.remove(action.instr)
    assert not in_flight, "a collective is never waited for"
    assert made.issuperset(outputs), "a result is never made"
    for piece in outputs:
        assert not piece.layout.pending_axes and VARYING not in piece.layout.states, "a result is unfinished"


@dataclass(frozen=True)
class Schedule:
    """What every rank does, in order. Pieces with a slot cross its edge in bundles, the others singly."""

    mesh: MeshShape
    units: tuple[Unit, ...]
    inputs: tuple[LocalValue, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[LocalValue, ...]
    input_bundles: tuple[Bundle, ...]
    output_bundles: tuple[Bundle, ...]
    reusable: Mapping[Bundle, Bundle]  # an output bundle, and the donated input whose memory it may take


def schedule(
    placed: Placed,
    assignment: Assignment,
    mesh: MeshShape,
    successors: Sequence[int | None],
    donated: Sequence[bool],
) -> Schedule:
    """`successors` names the input that each output replaces; `donated` has an entry for each leaf."""
    inputs, instrs, outputs = insert_moves(placed, assignment)
    roles = dict(zip(inputs, assignment.roles, strict=False))
    instrs = fold_casts(instrs, outputs)
    instrs = rematerialize(instrs, outputs, assignment.units)
    instrs, outputs = gather_units(instrs, outputs, roles)
    instrs = reduce_units(pack_small_sums(instrs), set(assignment.data_axes))

    replaced = set(successors)
    kinds: list[Hashable] = [(role, donated[i], i in replaced) for i, role in enumerate(assignment.roles)]
    input_bundles = consecutive(inputs[: len(kinds)], kinds)
    output_bundles = consecutive(
        outputs, [None if i is None or i >= len(kinds) else kinds[i] for i in successors]
    )
    instrs = fuse_updates(
        instrs, outputs, {inputs[i]: bundle for bundle in input_bundles for i in bundle.positions}
    )

    reuse = reusable(input_bundles, output_bundles, successors, donated)
    overwritten = {
        outputs[new]: inputs[old]
        for bundle, gone in reuse.items()
        for new, old in zip(bundle.positions, gone.positions, strict=True)
    }
    instrs = overlap(instrs, outputs, overwritten)
    check_schedule(inputs, instrs, outputs)
    return Schedule(
        mesh,
        assignment.units,
        tuple(inputs),
        tuple(instrs),
        tuple(outputs),
        tuple(input_bundles),
        tuple(output_bundles),
        reuse,
    )
