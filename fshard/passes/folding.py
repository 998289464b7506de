"""Cuts a step's runs of alike layers down to a few, so that later passes cost what the distinct layers cost.

Which layer an op counts as part of is only a guess. It can't make a result wrong: layers are left out only
where `fshard.ir.regions` finds that the graph repeats exactly.
"""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from fshard.ir import Layout, Segment
from fshard.ir.graph import Graph, Op, Phase, Value
from fshard.ir.listing import GraphListing, Layer
from fshard.ir.loops import BEGIN, END, PICK
from fshard.ir.random import UNIFORM
from fshard.ir.regions import (
    LONGEST_PERIOD,
    Fold,
    Layered,
    NotPeriodicError,
    Port,
    Region,
    Repetition,
    find_regions,
)
from fshard.ir.taps import tap
from fshard.policy import Assignment, Unit
from fshard.policy.paths import enclosing

# Of a run of alike layers. With their neighbours, these are enough for a schedule to show two equal trips of
# each region, though a trip gathers for one layer, computes a second, and reduces a third and a fourth.
_KEPT_LAYERS, _KEPT_PERIODS = 5, 3
_FOR_REPLICAS = 2  # more, since an all-reduce follows each reduce-scatter a layer later
_FEWEST_OMITTED = 2  # any fewer would not repay the work
_SHORTEST_STACK = _KEPT_LAYERS + _FEWEST_OMITTED + 2  # the first and the last layer differ
_MOST_ATTEMPTS = 16  # at a fold, each of which walks the whole graph

_OUT_OF_ORDER = (Phase.WEIGHT_GRADIENT, Phase.UPDATE)
_NUMBERED = re.compile(r"(?<!\d)\d+(?=\.|$)")


@dataclass(frozen=True)
class Job:
    """A graph to be sharded, and what is asked of its inputs and outputs.

    `assignment` describes the leaves, which are the first inputs, and all the outputs.
    """

    graph: Graph
    assignment: Assignment
    donated: tuple[bool, ...]  # for each leaf, whether the step may take its memory


@dataclass(frozen=True)
class Folded:
    """A job with some layers left out. Each op's origin names its layer."""

    job: Job
    folds: tuple[Fold, ...]
    inputs: Sequence[Port]  # of `job`, with their positions in the whole job
    outputs: Sequence[Port]
    input_layers: Sequence[str | None]  # of the whole job
    output_layers: Sequence[str | None]
    stacks: Mapping[str, str]  # for each layer, what its path has in common with its siblings'

    def regions(self) -> list[Region]:
        """Returns the regions of the job's graph."""
        return find_regions(Layered(GraphListing.of(self.job.graph), self.inputs, self.outputs), self.folds)

    @cached_property
    def copies(self) -> Mapping[str, Sequence[str]]:
        """For each kept layer that stands for others too, the paths of those."""
        copies: dict[str, list[str]] = {}
        for fold in self.folds:
            for index, layer in enumerate(fold.omitted, fold.start):
                others = [layer.path, *copies.pop(layer.path, ())]
                copies.setdefault(fold.kept[fold.source(index)].path, []).extend(others)
        return copies

    def times(self, layer: str | None) -> int:
        """Returns how many layers of the whole job this one stands for."""
        return 1 + len(self.copies.get(layer or "", ()))


def layers_among(paths: Sequence[str]) -> list[str]:
    """Returns the layers that these paths lie in.

    >>> layers_among(["embed.weight", "blocks.0.mlp.0.bias", "blocks.1.mlp.0.bias"])
    ['blocks.0', 'blocks.1']
    """
    layers = _Layers(paths)
    return [layer for layer in dict.fromkeys(map(layers.of, paths)) if layer]


def worth_folding(units: Sequence[Unit]) -> bool:
    """Returns whether there are enough layers, each made of whole units, that some may be left out."""
    layers = _Layers([unit.path for unit in units])
    return any(len(stack) >= _SHORTEST_STACK for stack in layers.stacks.values())


def fold(job: Job, spare: int = 0) -> Folded:
    """Returns the job without the layers that are copies of their neighbours, under their policy too.

    It keeps `spare` more layers of each run than most steps need.
    """
    spare += _FOR_REPLICAS * _has_replicas(job.assignment)
    layers = _Layers([unit.path for unit in job.assignment.units])
    whole = layered = _layered(job, layers)
    folds: list[Fold] = []
    stacks = _with_what_they_own(layers, job.assignment.units, whole.listing.nodes)
    stacks = sorted((stack for stack in stacks if len(stack) >= _SHORTEST_STACK), key=len)
    for _ in range(_MOST_ATTEMPTS):
        if stacks and (found := _shortened(layered, stacks.pop(), spare)):
            made, layered = found
            folds.append(made)
            if len(made.kept) >= _KEPT_LAYERS + _SHORTEST_STACK:  # there is room for another run
                stacks.append(made.kept)
    omitted = {layer.path for each in folds for layer in each.omitted}
    units = tuple(unit for unit in job.assignment.units if layers.of(unit.path) not in omitted)
    return Folded(
        _restricted(job, layered, units),
        tuple(folds),
        layered.inputs,
        layered.outputs,
        [port.layer for port in whole.inputs],
        [port.layer for port in whole.outputs],
        {path: prefix for prefix, stack in layers.stacks.items() for path in stack},
    )


def _has_replicas(assignment: Assignment) -> bool:
    """Returns whether some unit is sharded over only a part of the ranks that sum its gradients."""
    segments = (segment for unit in assignment.units for segment in unit.segments)
    return any(1 < segment.ranks < segment.mesh.count(assignment.data_axes) for segment in segments)


def _shortened(
    layered: Layered[Op, Value], stack: tuple[Layer, ...], spare: int
) -> tuple[Fold, Layered[Op, Value]] | None:
    """Returns the fold that leaves out the most layers, and what remains."""
    repetition = Repetition(layered, stack)
    for each in sorted(_candidates(repetition, stack, spare), key=lambda each: -each.count):
        with contextlib.suppress(NotPeriodicError):
            return each, repetition.shortened(each)
    return None


def _candidates(repetition: Repetition[Op, Value], stack: tuple[Layer, ...], spare: int) -> Iterator[Fold]:
    explained: set[int] = set()  # by a shorter period
    for period in range(1, LONGEST_PERIOD + 1):
        kept = max(_KEPT_LAYERS, _KEPT_PERIODS * period) + spare
        for similar in repetition.similar(period):
            if len(set(similar) - explained) < kept + _FEWEST_OMITTED:
                continue
            for alike in repetition.alike(similar, period):
                count = (len(alike) - kept) // period * period
                if count >= _FEWEST_OMITTED:
                    explained.update(alike)
                    yield Fold(stack, alike.start + (len(alike) - count) // 2, count, period)


def _restricted(job: Job, layered: Layered[Op, Value], units: tuple[Unit, ...]) -> Job:
    listing, assignment = layered.listing, job.assignment
    leaves = [port.position for port in layered.inputs if port.position < len(assignment.inputs)]
    results = [port.position for port in layered.outputs]
    positions: dict[int | None, int] = {port.position: new for new, port in enumerate(layered.inputs)}
    assignment = replace(
        assignment,
        units=units,
        inputs=tuple(assignment.inputs[i] for i in leaves),
        roles=tuple(assignment.roles[i] for i in leaves),
        outputs=tuple(assignment.outputs[i] for i in results),
        successors=tuple(positions.get(assignment.successors[i]) for i in results),
    )
    graph = Graph(tuple(listing.inputs), tuple(listing.nodes), tuple(listing.outputs))
    return Job(graph, assignment, tuple(job.donated[i] for i in leaves))


class _Layers:
    """The numbered siblings among some paths. Where numbers nest, the outermost long stack counts."""

    def __init__(self, paths: Sequence[str]) -> None:
        siblings: defaultdict[str, set[str]] = defaultdict(set)
        for path in paths:
            for number in _NUMBERED.finditer(path):
                siblings[path[: number.start()]].add(number[0])
        chosen = {
            max(prefixes, key=lambda prefix: min(len(siblings[prefix]), _SHORTEST_STACK))
            for path in paths
            if (prefixes := [path[: number.start()] for number in _NUMBERED.finditer(path)])
        }
        self.stacks = {
            prefix: [prefix + number for number in sorted(siblings[prefix], key=lambda n: (len(n), n))]
            for prefix in sorted(chosen)
        }
        self._paths = {path for stack in self.stacks.values() for path in stack}
        self._known: dict[str, str | None] = {}

    def of(self, path: str) -> str | None:
        """Returns the layer that a path lies in."""
        if path not in self._known:
            self._known[path] = enclosing(path, self._paths)
        return self._known[path]


def _with_what_they_own(layers: _Layers, units: Sequence[Unit], ops: Sequence[Op]) -> list[tuple[Layer, ...]]:
    owned: defaultdict[str | None, list[Hashable]] = defaultdict(list)
    for unit in units:
        owned[layers.of(unit.path)] += [unit, *unit.segments]
    for op in ops:
        if op.target is UNIFORM or op.target is tap:
            owned[op.origin.layer].append(op.args[2])
        elif op.origin.salt is not None:
            owned[op.origin.layer].append(op.origin.salt)
    return [tuple(Layer(path, tuple(owned[path])) for path in stack) for stack in layers.stacks.values()]


def _layered(job: Job, layers: _Layers) -> Layered[Op, Value]:
    """Returns the job's graph, with the layer of each op, input and output."""
    graph, assignment = job.graph, job.assignment
    units = {segment: unit for unit in assignment.units for segment in unit.segments}
    owners = {segment: layers.of(unit.path) for segment, unit in units.items()}
    shapes = {segment: _shape_of(segment, units[segment], owners[segment]) for segment in units}

    def owner(layout: Layout | None) -> str | None:
        return owners.get(layout.slot.segment) if layout and layout.slot else None

    def facts(layout: Layout | None) -> Hashable:
        if layout is None or layout.slot is None or owner(layout) is None:
            return layout
        return layout.states, shapes[layout.slot.segment], layout.slot.index

    leaves = dict(zip(graph.inputs, assignment.inputs, strict=False))
    ops, found = _attributed(graph, {value: owner(layout) for value, layout in leaves.items()}, layers)
    inputs, ordinals, seen = [], [], Counter[str | None]()
    for i, value in enumerate(graph.inputs):
        asked = (facts(leaves[value]), assignment.roles[i], job.donated[i]) if value in leaves else None
        inputs.append(Port(found.get(value), asked, i))
        ordinals.append(seen[inputs[-1].layer])
        seen[inputs[-1].layer] += 1
    outputs = []
    for i, (value, layout, old) in enumerate(
        zip(graph.outputs, assignment.outputs, assignment.successors, strict=True)
    ):
        layer = owner(layout) if layout and layout.slot else found.get(value)
        replaces = None if old is None else ordinals[old] if inputs[old].layer == layer else ("input", old)
        outputs.append(Port(layer, (facts(layout), replaces), i))
    return Layered(GraphListing(graph.inputs, ops, graph.outputs), inputs, outputs)


def _shape_of(segment: Segment, unit: Unit, layer: str | None) -> Hashable:
    """Returns all that the passes see of a segment and its unit, apart from which layer they are in."""
    members = tuple([(member.shape, member.states) for member in segment.members])
    within = unit.path.removeprefix(layer or ""), unit.segments.index(segment)
    return (
        within,
        unit.strategy,
        unit.remat,
        unit.reduce_dtype,
        segment.over,
        segment.align,
        segment.kind,
        members,
    )


class _Claim(NamedTuple):
    """A value's claim on the ops that read it: each joins the layer of its input with the greatest."""

    weight: bool  # it is made of one layer's parameters alone
    unmixed: bool  # the update has not yet mixed it with another layer's values
    position: int
    layer: str


def _attributed(
    graph: Graph, owners: Mapping[Value, str | None], layers: _Layers
) -> tuple[list[Op], dict[Value, str | None]]:
    """Returns the ops with their layers named, and the layer of each value that has one.

    An op outside the layers' modules joins the layer whose weights it reads. Failing that, it joins the op
    before it, unless it is in a phase that takes the layers in no fixed order: then it joins its inputs. What
    depends on no layer, such as noise or a buffer, joins the layer that alone reads it.
    """
    claims = {value: _Claim(True, True, 0, layer) for value, layer in owners.items() if layer}
    readers: defaultdict[Value, set[str | None]] = defaultdict(set)  # of the values that have no claim
    joined: dict[Op, str | None] = {}
    loose, layer = [], None
    for position, op in enumerate(graph.ops):
        if op.target is BEGIN or op.target is END or op.target is PICK:
            layer = joined[op] = None
            continue
        made = [claims[value] for value in op.inputs if value in claims]
        if made and ((best := max(made)).weight or op.origin.phase in _OUT_OF_ORDER):
            layer = best.layer
        named = layers.of(op.origin.module)
        layer = joined[op] = named or layer
        if not (made or named):
            loose.append(op)
            continue
        if len(made) < len(op.inputs):
            for value in op.inputs:
                readers[value].add(layer)
        if made and layer:
            alone = all(claim.layer == layer for claim in made)
            weight = alone and len(made) == len(op.inputs) and all(claim.weight for claim in made)
            unmixed = op.origin.phase is not Phase.UPDATE or (alone and all(claim.unmixed for claim in made))
            claims.update(dict.fromkeys(op.results, _Claim(weight, unmixed, position, layer)))
    for op in reversed(loose):
        read_in = {layer for value in op.results for layer in readers[value]}
        if len(read_in) == 1 and joined[op] is not None:
            joined[op] = read_in.pop()
        for value in op.inputs:
            readers[value].update(read_in or {joined[op]})
    found = {value: layer for op, layer in joined.items() for value in op.results}
    for value in graph.inputs:
        found[value] = owners.get(value) or (next(iter(readers[value])) if len(readers[value]) == 1 else None)
    in_layer = cache(lambda origin, layer: origin._replace(layer=layer))
    return [op.but(origin=in_layer(op.origin, layer)) for op, layer in joined.items()], found
