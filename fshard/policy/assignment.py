"""The policy stage: a layout for each leaf of a call, and for each result that continues one."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard

from fshard.errors import PolicyError
from fshard.ir import Layout, MeshShape, Place, Segment, Shape, Slot, States, from_placements
from fshard.ir.graph import Graph
from fshard.ir.trace import Leaf, Modules, Trace
from fshard.policy.dataflow import Dataflow
from fshard.policy.decisions import Decision, Policy, Stage, Wrap, check_policy, find_axes
from fshard.policy.mirrors import Evidence, Mirror, find_mirrors, find_successors, model_keys
from fshard.policy.paths import warn_unmatched
from fshard.policy.presets import path_policy
from fshard.policy.units import Need, UnitMembers, existing_names, find_slots, form_units
from fshard.trees.packed import named_parts

DataAxes = str | tuple[str, ...] | None


@dataclass(frozen=True)
class Unit:
    """Parameters that are gathered together, and whose gradients are reduced together."""

    path: str
    leaves: tuple[str, ...]
    numel: int
    strategy: str
    segments: tuple[Segment, ...]
    remat: bool = False
    reduce_dtype: torch.dtype | None = None
    stage: Stage | None = None

    def summed_in(self, stored: torch.dtype) -> torch.dtype:
        """Returns the dtype in which the ranks sum the gradients of leaves that are stored in this one."""
        return self.reduce_dtype if self.reduce_dtype and stored.is_floating_point else stored


@dataclass(frozen=True)
class Assignment:
    """Where a call's tensors live. Every parameter and mirror has a layout with a slot.

    Attributes:
        inputs: A layout for each leaf.
        roles: For each leaf: "" for a parameter, a name for each tree of mirrors, else None.
        outputs: A layout for each result. None leaves it to propagation.
        successors: For each result, the leaf whose path and shape it has.
        decisions: What made each unit and placed each leaf, by path.
        model_path: Where the parameters lie in a train state that is passed as one tree.
        stage_axis: The axis along which the units' stages lie, if they lie on several ranks.
    """

    units: tuple[Unit, ...]
    data_axes: tuple[int, ...]
    inputs: tuple[Layout, ...]
    roles: tuple[str | None, ...]
    outputs: tuple[Layout | None, ...]
    successors: tuple[int | None, ...]
    decisions: tuple[tuple[str, Wrap | Place], ...] = ()
    model_path: str = ""
    stage_axis: int | None = None


def as_policy(assignment: Assignment) -> Policy:
    """Returns the assignment's decisions as a policy that needs only paths, and prints as code."""
    decisions: dict[str, Decision] = dict(assignment.decisions)
    return path_policy(decisions)


def modules_of(model: nn.Module) -> tuple[list[Leaf], Modules]:
    """Returns the leaves of `dict(model.named_parameters())` as argument 0, and their modules."""
    leaves: list[Leaf] = []
    positions: dict[tuple[int, int], int] = {}
    aliases: dict[int, tuple[str, ...]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        for number, (path, tensor) in enumerate(named_parts(name, weight)):
            index = positions.setdefault((id(weight), number), len(leaves))
            if index == len(leaves):
                leaves.append(Leaf(0, (path,), tuple(tensor.shape), tensor.dtype, tensor.requires_grad))
            else:
                aliases[index] = (*aliases.get(index, ()), path)
    types: dict[tuple[int | str, str], type] = {
        (0, path): type(module) for path, module in model.named_modules(remove_duplicate=False)
    }
    return leaves, Modules(types, aliases, frozenset(range(len(leaves))))


def assign(
    trace: Trace,
    leaves: Sequence[Leaf],
    results: Sequence[tuple[str, ...]],
    mesh: MeshShape,
    policy: Policy,
    *,
    params: Collection[int | str],
    data_axes: DataAxes,
    in_specs: Sequence[Place | None],
    out_specs: Sequence[Place | None],
    incoming: Sequence[Layout | None],
) -> Assignment:
    """Decides where a traced call's tensors live.

    Args:
        results: The path of each tensor that the step returns.
        params: The arguments that hold parameters.
        in_specs: One entry for each leaf, as `out_specs` has for each result.
        incoming: The layout in which each leaf arrives. Segments that suit the policy are kept.
    """
    arrivals = [layout.slot if layout else None for layout in incoming]
    mirrors, successors, frozen = _analysed(trace, leaves, results, params, arrivals)
    stored = _store(
        leaves, trace.modules, mesh, policy, params, data_axes, in_specs, mirrors, arrivals, frozen
    )
    outputs: list[Layout | None] = []
    for keys, value, spec, leaf in zip(results, trace.graph.outputs, out_specs, successors, strict=False):
        if spec is not None:
            what = f"The result {'.'.join(keys)}".rstrip() + ", in out_specs,"
            outputs.append(spec.layout(value.shape, value.dtype, mesh, what))
        else:
            outputs.append(None if leaf is None else stored.inputs[leaf])
    return replace(stored, outputs=tuple(outputs), successors=successors)


def assign_parameters(
    leaves: Sequence[Leaf], modules: Modules, mesh: MeshShape, policy: Policy, data_axes: DataAxes = None
) -> Assignment:
    """Decides where parameters live, with no step in view. Mirrors are recognised by their names."""
    params = {leaf.arg for leaf in leaves}
    nothing = [None] * len(leaves)
    mirrors = find_mirrors(Evidence(leaves, params, modules.owned, nothing))
    return _store(leaves, modules, mesh, policy, params, data_axes, nothing, mirrors, nothing, ())


class _Analysis(NamedTuple):
    """What the policy stage learns from the graph. It depends on neither the policy nor the mesh."""

    mirrors: Mapping[int, Mirror]
    successors: tuple[int | None, ...]
    frozen: frozenset[int]  # the parameters that the step neither updates nor returns a gradient for


# Each graph's latest analysis, with what it was made for: a search tries many policies on one trace.
_ANALYSES: WeakKeyDictionary[Graph, tuple[object, _Analysis]] = WeakKeyDictionary()


def _analysed(
    trace: Trace,
    leaves: Sequence[Leaf],
    results: Sequence[tuple[str, ...]],
    params: Collection[int | str],
    arrivals: Sequence[Slot | None],
) -> _Analysis:
    graph, owned = trace.graph, trace.modules.owned
    key = tuple(leaves), tuple(results), set(params), tuple(arrivals), owned, trace.written
    if (kept := _ANALYSES.get(graph)) and kept[0] == key:
        return kept[1]
    flow = Dataflow(graph)
    evidence = Evidence(leaves, params, owned, arrivals, flow)
    mirrors = find_mirrors(evidence)
    parameters = [index for index in evidence.inside if index not in mirrors]
    successors = find_successors(evidence, parameters, results, flow)
    trained = set(trace.written)
    for index, value in zip(successors, graph.outputs, strict=False):
        if index is not None and flow.original(value) is not graph.inputs[index]:
            trained.add(
                mirrors[index].parameter if index in mirrors and value in flow.from_gradient else index
            )
    analysis = _Analysis(mirrors, tuple(successors), frozenset(parameters) - trained)
    _ANALYSES[graph] = key, analysis
    return analysis


def _store(
    leaves: Sequence[Leaf],
    modules: Modules,
    mesh: MeshShape,
    policy: Policy,
    params: Collection[int | str],
    data_axes: DataAxes,
    specs: Sequence[Place | None],
    mirrors: Mapping[int, Mirror],
    arrivals: Sequence[Slot | None],
    frozen: Collection[int],
) -> Assignment:
    """Returns an assignment of the leaves alone, with no results."""
    check_policy(policy)
    inside = [index for index, leaf in enumerate(leaves) if leaf.arg in params]
    model = model_keys(
        [leaves[index] for index in inside if index not in mirrors], not mirrors.keys().isdisjoint(inside)
    )
    # The counters and rates beside the model in a train state are no parameters: users read them.
    beside = {
        i
        for i in inside
        if i not in mirrors and not leaves[i].shape and leaves[i].keys[: len(model)] != model
    }
    parameters = [
        index for index in inside if index not in mirrors and index not in beside and specs[index] is None
    ]
    with warn_unmatched(*existing_names(leaves, inside, modules)):
        groups, places = form_units(leaves, parameters, modules, mesh, policy)
    staged = _stage_axis(groups, [*places.values(), *filter(None, specs)], data_axes, mesh)
    named = {name for place in places.values() for name in place.axes} | {staged}
    unnamed = tuple(axis for axis, name in enumerate(mesh.names) if name not in named)
    data = unnamed if data_axes is None else find_axes(data_axes, mesh, "data_axes")

    needs = _needs(leaves, groups, places, frozen, mesh, data)
    following = {index: mirror for index, mirror in mirrors.items() if specs[index] is None}
    slots = find_slots(needs, following, arrivals, mesh)

    stored = {index: Layout(slot.segment.members[slot.index].states, slot) for index, slot in slots.items()}

    def layout(index: int) -> Layout:
        leaf, spec = leaves[index], specs[index]
        if spec is not None:
            what = f"Argument {leaf.arg}" + (f"'s {leaf.path}" if leaf.path else "") + ", in in_specs,"
            return spec.layout(leaf.shape, leaf.dtype, mesh, what)
        if index in stored:
            return stored[index]
        if index in mirrors:
            return layout(mirrors[index].parameter)
        batch = (Shard(0) if leaf.shape and axis in data else Replicate() for axis in range(mesh.ndim))
        return from_placements(leaf.shape, tuple(batch), mesh)

    roles = dict.fromkeys(slots, "") | _mirror_roles(leaves, following, slots)
    decisions: dict[str, Wrap | Place] = {}
    for group in groups:
        implicit = group.wrap.over is None and data != unnamed
        decisions[group.path] = replace(group.wrap, over=mesh.named(data)) if implicit else group.wrap
    # A quantized weight's place is that of its part of the same shape, which is the largest.
    by_size = sorted(places, key=lambda i: math.prod(leaves[i].shape) if leaves[i].part_of else 0)
    decisions |= {(leaves[index].part_of or leaves[index]).path: places[index] for index in by_size}
    return Assignment(
        units=tuple(_unit(group, leaves, slots) for group in groups),
        data_axes=data,
        inputs=tuple(map(layout, range(len(leaves)))),
        roles=tuple(map(roles.get, range(len(leaves)))),
        outputs=(),
        successors=(),
        decisions=tuple(decisions.items()),
        model_path=".".join(model),
        stage_axis=next(
            (a for a, name in enumerate(mesh.names) if name == staged and mesh.sizes[a] > 1), None
        ),
    )


def _stage_axis(
    groups: Sequence[UnitMembers], places: Sequence[Place], data_axes: DataAxes, mesh: MeshShape
) -> str | None:
    """Returns the axis that the units' stages name. Raises if there are two, or it has another use."""
    users = {group.wrap.stage.axis: group.path or "the root" for group in groups if group.wrap.stage}
    if len(users) > 1:
        listed = " and ".join(f"{path} on {axis}" for axis, path in users.items())
        raise PolicyError(f"The policy puts the stages of {listed}. A pipeline's stages lie along one axis.")
    if (axis := next(iter(users), None)) is None:
        return None
    shared = {repr(group.wrap): group.wrap.over for group in groups} | {"data_axes": data_axes}
    rivals = [
        what for what, names in shared.items() if names and axis in mesh.named(find_axes(names, mesh, what))
    ]
    rivals += [repr(place) for place in places if isinstance(place.axes.get(axis), Shard)]
    if rivals:
        raise PolicyError(
            f"{rivals[0]} splits values over {axis}, along which the pipeline's stages lie, such as "
            f"that of {users[axis]}. Give it another axis of the mesh {mesh}."
        )
    return axis


def _needs(
    leaves: Sequence[Leaf],
    groups: Sequence[UnitMembers],
    places: Mapping[int, Place],
    frozen: Collection[int],
    mesh: MeshShape,
    data: tuple[int, ...],
) -> dict[int, Need]:
    """Returns what each parameter asks of its segment, in the order of the leaves."""
    needs, unplaced = {}, Place()
    placed: dict[tuple[Place, Shape], tuple[States, set[str]]] = {}  # one layer's serve for the next
    for group in groups:
        wrap = group.wrap
        asked = data if wrap.over is None else find_axes(wrap.over, mesh, repr(wrap))
        home = None
        if wrap.stage and (ranks := mesh.sizes[axis := mesh.names.index(wrap.stage.axis)]) > 1:
            home = axis, wrap.stage.index % ranks
        for index in group.leaves:
            leaf, place = leaves[index], places.get(index, unplaced)
            if (known := placed.get((place, leaf.shape))) is None:
                layout = place.layout(leaf.shape, leaf.dtype, mesh, leaf.path or "The parameter")
                splitting = {name for name, placement in place.axes.items() if isinstance(placement, Shard)}
                known = placed[place, leaf.shape] = layout.states, splitting
            states, splitting = known
            over = (
                ()
                if wrap.strategy == "no_shard"
                else tuple([a for a in asked if mesh.names[a] not in splitting])
            )
            needs[index] = Need(leaf, group.path, states, over, wrap.layout, index in frozen, home)
    return dict(sorted(needs.items()))


def _unit(group: UnitMembers, leaves: Sequence[Leaf], slots: Mapping[int, Slot]) -> Unit:
    return Unit(
        path=group.path,
        leaves=tuple(leaves[index].path for index in group.leaves),
        numel=sum(math.prod(leaves[index].shape) for index in group.leaves),
        strategy=group.wrap.strategy,
        segments=tuple(dict.fromkeys(slots[index].segment for index in group.leaves)),
        remat=group.wrap.remat,
        reduce_dtype=group.wrap.reduce_dtype,
        stage=group.wrap.stage,
    )


def _mirror_roles(
    leaves: Sequence[Leaf], mirrors: Mapping[int, Mirror], slots: Mapping[int, Slot]
) -> dict[int, str]:
    """Names the mirrors so that a segment and a name make one buffer: one dtype, one leaf a slot."""
    roles: dict[int, str] = {}
    dtypes: dict[tuple[Segment, str], torch.dtype] = {}
    filled: set[tuple[int, str]] = set()
    for index, mirror in sorted(mirrors.items()):
        if slot := slots.get(mirror.parameter):
            role, dtype = mirror.tree, leaves[index].dtype
            while (mirror.parameter, role) in filled or dtypes.setdefault(
                (slot.segment, role), dtype
            ) != dtype:
                role += "'"
            filled.add((mirror.parameter, role))
            roles[index] = role
    return roles
