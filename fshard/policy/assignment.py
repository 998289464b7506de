"""The policy stage: a layout for each leaf of a call, and for each result that continues one."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard

from fshard.ir import Layout, MeshShape, Place, Segment, Slot, from_placements
from fshard.ir.trace import Leaf, Modules, Trace
from fshard.policy.dataflow import Dataflow
from fshard.policy.decisions import Decision, Policy, Wrap, check_policy, find_axes
from fshard.policy.mirrors import Evidence, Mirror, find_mirrors, find_successors, model_keys
from fshard.policy.paths import warn_unmatched
from fshard.policy.presets import path_policy
from fshard.policy.units import Need, UnitMembers, existing_names, find_slots, form_units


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

    def summed_in(self, stored: torch.dtype) -> torch.dtype:
        """The dtype in which the ranks sum the gradients of leaves that are stored in this one."""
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
    """

    units: tuple[Unit, ...]
    data_axes: tuple[int, ...]
    inputs: tuple[Layout, ...]
    roles: tuple[str | None, ...]
    outputs: tuple[Layout | None, ...]
    successors: tuple[int | None, ...]
    decisions: tuple[tuple[str, Wrap | Place], ...] = ()
    model_path: str = ""


def as_policy(assignment: Assignment) -> Policy:
    """The assignment's decisions as a policy that needs only paths, and prints as the code for it."""
    decisions: dict[str, Decision] = dict(assignment.decisions)
    return path_policy(decisions)


def modules_of(model: nn.Module) -> tuple[list[Leaf], Modules]:
    """The leaves of `dict(model.named_parameters())` as argument 0, and the modules that own them."""
    leaves: list[Leaf] = []
    positions: dict[int, int] = {}
    aliases: dict[int, tuple[str, ...]] = {}
    for path, tensor in model.named_parameters(remove_duplicate=False):
        index = positions.setdefault(id(tensor), len(leaves))
        if index == len(leaves):
            leaves.append(Leaf(0, (path,), tuple(tensor.shape), tensor.dtype, tensor.requires_grad))
        else:
            aliases[index] = (*aliases.get(index, ()), path)
    types: dict[tuple[int | str, str], type] = {
        (0, path): type(module) for path, module in model.named_modules(remove_duplicate=False)
    }
    return leaves, Modules(types, aliases, frozenset(range(len(leaves))))


DataAxes = str | tuple[str, ...] | None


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
    """Decide where a traced call's tensors live.

    Args:
        results: The path of each tensor that the step returns.
        params: The arguments that hold parameters.
        in_specs: One entry for each leaf, as `out_specs` has for each result.
        incoming: The layout in which each leaf arrives. Segments that suit the policy are kept.
    """
    flow = Dataflow(trace.graph)
    evidence = Evidence.of(flow, trace.modules.owned, incoming)
    mirrors = find_mirrors(leaves, params, evidence)
    parameters = [index for index, leaf in enumerate(leaves) if leaf.arg in params and index not in mirrors]
    successors = find_successors(leaves, parameters, results, flow)
    frozen = set(parameters) - _trained(trace, flow, successors, mirrors)
    stored = _store(
        leaves, trace.modules, mesh, policy, params, data_axes, in_specs, mirrors, evidence.slots, frozen
    )
    outputs: list[Layout | None] = []
    for keys, value, spec, leaf in zip(results, trace.graph.outputs, out_specs, successors, strict=False):
        if spec is not None:
            what = f"The result {'.'.join(keys)}".rstrip() + ", in out_specs,"
            outputs.append(spec.layout(value.shape, value.dtype, mesh, what))
        else:
            outputs.append(None if leaf is None else stored.inputs[leaf])
    return replace(stored, outputs=tuple(outputs), successors=tuple(successors))


def assign_parameters(
    leaves: Sequence[Leaf], modules: Modules, mesh: MeshShape, policy: Policy, data_axes: DataAxes = None
) -> Assignment:
    """Decide where parameters live, with no step in view. Mirrors are recognised by their names."""
    params = {leaf.arg for leaf in leaves}
    nothing = [None] * len(leaves)
    mirrors = find_mirrors(leaves, params, Evidence(modules.owned, range(len(leaves)), nothing))
    return _store(leaves, modules, mesh, policy, params, data_axes, nothing, mirrors, nothing, ())


def _trained(
    trace: Trace, flow: Dataflow, successors: Sequence[int | None], mirrors: Mapping[int, Mirror]
) -> set[int]:
    """The leaves that the step updates, or returns a gradient for."""
    trained = set(trace.written)
    for index, value in zip(successors, trace.graph.outputs, strict=False):
        if index is None or flow.original(value) is trace.graph.inputs[index]:
            continue
        trained.add(mirrors[index].parameter if index in mirrors and value in flow.from_gradient else index)
    return trained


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
    """An assignment of the leaves alone."""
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
    named = {name for place in places.values() for name in place.axes}
    unnamed = tuple(axis for axis, name in enumerate(mesh.names) if name not in named)
    data = unnamed if data_axes is None else find_axes(data_axes, mesh, "data_axes")

    needs = {
        index: _need(leaves[index], group, places.get(index, Place()), index in frozen, mesh, data)
        for group in groups
        for index in group.leaves
    }
    following = {index: mirror for index, mirror in mirrors.items() if specs[index] is None}
    slots = find_slots(dict(sorted(needs.items())), following, arrivals, mesh)

    def layout(index: int) -> Layout:
        leaf, spec = leaves[index], specs[index]
        if spec is not None:
            what = f"Argument {leaf.arg}" + (f"'s {leaf.path}" if leaf.path else "") + ", in in_specs,"
            return spec.layout(leaf.shape, leaf.dtype, mesh, what)
        if index in slots:
            return Layout.stored(slots[index].segment, slots[index].index)
        if index in mirrors:
            return layout(mirrors[index].parameter)
        batch = (Shard(0) if leaf.shape and axis in data else Replicate() for axis in range(mesh.ndim))
        return from_placements(leaf.shape, tuple(batch), mesh)

    roles = dict.fromkeys(slots, "") | _mirror_roles(leaves, following, slots)
    decisions: dict[str, Wrap | Place] = {}
    for group in groups:
        implicit = group.wrap.over is None and data != unnamed
        decisions[group.path] = replace(group.wrap, over=mesh.named(data)) if implicit else group.wrap
    decisions |= {leaves[index].path: place for index, place in places.items()}
    return Assignment(
        units=tuple(_unit(group, leaves, slots) for group in groups),
        data_axes=data,
        inputs=tuple(map(layout, range(len(leaves)))),
        roles=tuple(map(roles.get, range(len(leaves)))),
        outputs=(),
        successors=(),
        decisions=tuple(decisions.items()),
        model_path=".".join(model),
    )


def _need(
    leaf: Leaf, group: UnitMembers, place: Place, frozen: bool, mesh: MeshShape, data: tuple[int, ...]
) -> Need:
    wrap = group.wrap
    states = place.layout(leaf.shape, leaf.dtype, mesh, leaf.path or "The parameter").states
    asked = data if wrap.over is None else find_axes(wrap.over, mesh, repr(wrap))
    free = tuple(axis for axis in asked if not isinstance(place.axes.get(mesh.names[axis]), Shard))
    return Need(leaf, group.path, states, () if wrap.strategy == "no_shard" else free, wrap.layout, frozen)


def _unit(group: UnitMembers, leaves: Sequence[Leaf], slots: Mapping[int, Slot]) -> Unit:
    return Unit(
        path=group.path,
        leaves=tuple(leaves[index].path for index in group.leaves),
        numel=sum(math.prod(leaves[index].shape) for index in group.leaves),
        strategy=group.wrap.strategy,
        segments=tuple(dict.fromkeys(slots[index].segment for index in group.leaves)),
        remat=group.wrap.remat,
        reduce_dtype=group.wrap.reduce_dtype,
    )


def _mirror_roles(
    leaves: Sequence[Leaf], mirrors: Mapping[int, Mirror], slots: Mapping[int, Slot]
) -> dict[int, str]:
    """Names such that a segment and a role make one buffer: one dtype, and one leaf in each slot."""
    roles: dict[int, str] = {}
    dtypes: dict[tuple[Segment, str], torch.dtype] = {}
    filled: set[tuple[Slot, str]] = set()
    for index, mirror in sorted(mirrors.items()):
        if slot := slots.get(mirror.parameter):
            role, dtype = mirror.tree, leaves[index].dtype
            while (slot, role) in filled or dtypes.setdefault((slot.segment, role), dtype) != dtype:
                role += "'"
            filled.add((slot, role))
            roles[index] = role
    return roles
