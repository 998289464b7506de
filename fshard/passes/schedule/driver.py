"""Runs the scheduling passes in order, on a whole job or a folded one."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fshard.ir import MeshShape
from fshard.ir.inspection import after_pass, lines_of
from fshard.ir.regions import (
    Layered,
    Region,
    arranged,
    collective_order,
    find_regions,
    unroll,
    unrolled_ports,
)
from fshard.ir.writes import scattered_inputs
from fshard.passes.folding import Folded, Job
from fshard.passes.propagate import Placed
from fshard.passes.propagate.listing import PlacedListing
from fshard.passes.schedule.bundles import Bundle, consecutive, reusable
from fshard.passes.schedule.experts import sort_by_expert
from fshard.passes.schedule.gathers import gather_units
from fshard.passes.schedule.instructions import Instruction, LocalValue
from fshard.passes.schedule.listing import ScheduleListing
from fshard.passes.schedule.overlap import overlap
from fshard.passes.schedule.reductions import pack_small_sums, reduce_units
from fshard.passes.schedule.remat import rematerialize
from fshard.passes.schedule.reshards import fold_casts, insert_moves
from fshard.passes.schedule.sections import in_sections
from fshard.passes.schedule.updates import fuse_updates
from fshard.policy import Assignment, Unit


@dataclass(frozen=True)
class Interface:
    """What a schedule takes and returns. Pieces with a slot cross its edge in bundles, the others singly."""

    mesh: MeshShape
    units: tuple[Unit, ...]
    inputs: tuple[LocalValue, ...]
    outputs: tuple[LocalValue, ...]
    input_bundles: tuple[Bundle, ...]
    output_bundles: tuple[Bundle, ...]
    reusable: Mapping[Bundle, Bundle]  # an output bundle, and the donated input whose memory it may take
    writable: frozenset[int]  # the inputs without a slot that it may write to in place


@dataclass(frozen=True)
class Schedule(Interface):
    """What every rank does, in order."""

    instructions: tuple[Instruction, ...]

    def listing(self) -> ScheduleListing:
        return ScheduleListing(self.inputs, self.instructions, self.outputs, mesh=self.mesh)

    def lines(self) -> Iterator[str]:
        """Yields it as text, with nothing that differs between ranks that agree."""
        return lines_of(self.listing(), origins=False)


@dataclass(frozen=True)
class FoldedSchedule(Interface):
    """The interface of a whole job, and the `short` schedule of its folded form, whose regions repeat."""

    short: Schedule
    folded: Folded
    regions: tuple[Region, ...]
    order: tuple[Hashable, ...]  # of its collectives, which every rank must keep

    def lines(self) -> Iterator[str]:
        return lines_of(self.short.listing(), self.regions, origins=False)

    def unrolled(self) -> Schedule:
        """Returns the schedule with an instruction for each trip of each region."""
        inputs, instrs, outputs = for_all_layers(self.short.listing(), self.folded)
        bundles = self.input_bundles, self.output_bundles, self.reusable, self.writable
        result = Schedule(self.mesh, self.units, tuple(inputs), tuple(outputs), *bundles, tuple(instrs))
        after_pass("unroll", result.listing)
        return result


def for_all_layers(
    short: ScheduleListing, folded: Folded
) -> tuple[list[LocalValue], list[Instruction], list[LocalValue]]:
    """Returns the inputs, instructions and outputs of a whole job, given those of its folded form."""
    whole = unroll(Layered(short, folded.inputs, folded.outputs), folded.folds)
    inputs = arranged(zip(whole.listing.inputs, whole.inputs, strict=True), folded.input_layers)
    outputs = arranged(zip(whole.listing.outputs, whole.outputs, strict=True), folded.output_layers)
    return inputs, list(whole.listing.nodes), outputs


def schedule(placed: Placed, job: Job, mesh: MeshShape) -> Schedule:
    """Returns the order in which every rank computes and communicates."""
    inputs, instrs, outputs = with_moves(placed, job.assignment, mesh)
    edge = interface(job, mesh, inputs, outputs)
    instrs, outputs = with_units_merged(edge, instrs, outputs, job.assignment)
    edge = replace(edge, outputs=tuple(outputs))
    result = Schedule(**vars(edge), instructions=tuple(overlap(instrs, outputs, overwritten_inputs(edge))))
    after_pass("overlap", result.listing)
    result.listing().check_finished()  # even with the verifier off: a breach would hang, or be wrong
    return result


def with_moves(
    placed: Placed, assignment: Assignment, mesh: MeshShape
) -> tuple[list[LocalValue], list[Instruction], list[LocalValue]]:
    """Returns the inputs, instructions and outputs, with a collective for each value that needs one."""
    if (by_expert := sort_by_expert(placed, mesh)) is not placed:
        after_pass("sort_by_expert", lambda: PlacedListing.placed(by_expert, mesh))
    inputs, instrs, outputs = insert_moves(by_expert, assignment)
    after_pass("insert_moves", lambda: ScheduleListing(inputs, instrs, outputs, mesh=mesh))
    instrs = fold_casts(instrs, outputs)
    after_pass("fold_casts", lambda: ScheduleListing(inputs, instrs, outputs, mesh=mesh))
    return inputs, instrs, outputs


def with_units_merged(
    edge: Interface, instrs: list[Instruction], outputs: list[LocalValue], assignment: Assignment
) -> tuple[list[Instruction], list[LocalValue]]:
    """Returns the instructions and outputs once each unit is gathered, reduced and updated as one."""

    def checked(name: str, result: list[Instruction]) -> list[Instruction]:
        after_pass(name, lambda: ScheduleListing(edge.inputs, result, outputs, mesh=edge.mesh))
        return result

    instrs = checked("rematerialize", rematerialize(instrs, outputs, assignment.units))
    instrs, outputs = gather_units(instrs, outputs, dict(zip(edge.inputs, assignment.roles, strict=False)))
    instrs = checked("gather_units", in_sections(instrs))
    instrs = checked("pack_small_sums", pack_small_sums(instrs))
    instrs = checked("reduce_units", reduce_units(instrs, set(assignment.data_axes)))
    buffers = {edge.inputs[i]: bundle for bundle in edge.input_bundles for i in bundle.positions}
    return checked("fuse_updates", fuse_updates(instrs, outputs, buffers)), outputs


def overwritten_inputs(edge: Interface) -> dict[LocalValue, LocalValue]:
    """Returns, for each result that may take a donated input's memory, that input."""
    return {
        edge.outputs[new]: edge.inputs[old]
        for bundle, gone in edge.reusable.items()
        for new, old in zip(bundle.positions, gone.positions, strict=True)
    }


def extended(short: Schedule, folded: Folded, job: Job) -> FoldedSchedule:
    """Returns the schedule of a whole job, given that of its folded form. Raises unless that repeats."""
    listing = short.listing()
    layered = Layered(listing, folded.inputs, folded.outputs)
    regions, order = (
        tuple(find_regions(layered, folded.folds)),
        tuple(collective_order(layered, folded.folds)),
    )
    after_pass("folded_schedule", lambda: listing, lambda: regions)
    inputs = arranged(unrolled_ports(short.inputs, folded.inputs, listing, folded.folds), folded.input_layers)
    outputs = arranged(
        unrolled_ports(short.outputs, folded.outputs, listing, folded.folds), folded.output_layers
    )
    edge = interface(job, short.mesh, inputs, outputs)
    return FoldedSchedule(**vars(edge), short=short, folded=folded, regions=regions, order=order)


def interface(
    job: Job, mesh: MeshShape, inputs: Sequence[LocalValue], outputs: Sequence[LocalValue]
) -> Interface:
    """Returns the job's inputs and outputs in their bundles."""
    roles, successors, donated = job.assignment.roles, job.assignment.successors, job.donated
    replaced = set(successors)
    kinds: list[Hashable] = [(role, donated[i], i in replaced) for i, role in enumerate(roles)]
    taken = consecutive(inputs[: len(kinds)], kinds)
    returned = consecutive(outputs, [None if i is None or i >= len(kinds) else kinds[i] for i in successors])
    reuse = reusable(taken, returned, successors, donated)
    spare = {i for i, given in enumerate(donated) if given and inputs[i].layout.slot is None}
    writable = frozenset(spare and spare & scattered_inputs(job.graph))
    edge = tuple(inputs), tuple(outputs), tuple(taken), tuple(returned)
    return Interface(mesh, job.assignment.units, *edge, reuse, writable)
