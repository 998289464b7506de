"""The scheduling passes, in order."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from fshard.layout import MeshShape
from fshard.policy import Assignment, Unit
from fshard.propagate import Placed
from fshard.schedule.bundles import Bundle, consecutive, reusable
from fshard.schedule.fusion import fuse_updates
from fshard.schedule.gathers import gather_units
from fshard.schedule.insert import insert_moves
from fshard.schedule.invariants import check_schedule
from fshard.schedule.overlap import overlap
from fshard.schedule.precision import fold_casts
from fshard.schedule.reductions import pack_small_sums, reduce_units
from fshard.schedule.remat import rematerialize
from fshard.schedule.steps import Piece, Step


@dataclass(frozen=True)
class Schedule:
    """What every rank does, in order. Pieces with a slot cross its edge in bundles, the others singly."""

    mesh: MeshShape
    units: tuple[Unit, ...]
    inputs: tuple[Piece, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Piece, ...]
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
    inputs, steps, outputs = insert_moves(placed, assignment)
    roles = dict(zip(inputs, assignment.roles, strict=False))
    steps = fold_casts(steps, outputs)
    steps = rematerialize(steps, outputs, assignment.units)
    steps, outputs = gather_units(steps, outputs, roles)
    steps = reduce_units(pack_small_sums(steps), set(assignment.data_axes))

    replaced = set(successors)
    kinds: list[Hashable] = [(role, donated[i], i in replaced) for i, role in enumerate(assignment.roles)]
    input_bundles = consecutive(inputs[: len(kinds)], kinds)
    output_bundles = consecutive(
        outputs, [None if i is None or i >= len(kinds) else kinds[i] for i in successors]
    )
    steps = fuse_updates(
        steps, outputs, {inputs[i]: bundle for bundle in input_bundles for i in bundle.positions}
    )

    reuse = reusable(input_bundles, output_bundles, successors, donated)
    overwritten = {
        outputs[new]: inputs[old]
        for bundle, gone in reuse.items()
        for new, old in zip(bundle.positions, gone.positions, strict=True)
    }
    steps = overlap(steps, outputs, overwritten)
    check_schedule(inputs, steps, outputs)
    return Schedule(
        mesh,
        assignment.units,
        tuple(inputs),
        tuple(steps),
        tuple(outputs),
        tuple(input_bundles),
        tuple(output_bundles),
        reuse,
    )
