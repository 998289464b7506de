"""Asks the policy about every node, groups the parameters into units, and lays those out in segments."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch.distributed.tensor import Replicate, Shard

from fshard.errors import FshardError, PolicyError
from fshard.ir import Member, MeshShape, Place, Segment, Shape, Slot, States
from fshard.ir.trace import Leaf, Modules, PackedWeight
from fshard.policy.decisions import DECISIONS, Node, Policy, Wrap, WrapLayout, find_axes, is_decision
from fshard.policy.mirrors import Mirror
from fshard.policy.paths import Parts, common_prefix, split


@dataclass(frozen=True)
class UnitMembers:
    """A unit before it has segments. `leaves` are positions among the call's leaves."""

    path: str
    wrap: Wrap
    leaves: tuple[int, ...]


@dataclass
class _Subtree:
    leaves: list[int] = field(default_factory=list)  # several for a shared path, or a quantized weight
    children: dict[str, "_Subtree"] = field(default_factory=dict)


def form_units(
    leaves: Sequence[Leaf], parameters: Sequence[int], modules: Modules, mesh: MeshShape, policy: Policy
) -> tuple[list[UnitMembers], dict[int, Place]]:
    """Returns the units, the root first and the rest in their leaves' order, and the leaves' `Place`s."""
    root = _Subtree()
    for index in parameters:
        subtree = root
        for part in split((leaves[index].part_of or leaves[index]).path):
            subtree = subtree.children.get(part) or subtree.children.setdefault(part, _Subtree())
        subtree.leaves.append(index)
    arguments = {leaves[index].arg for index in parameters}
    types = {key: found for key, found in modules.types.items() if key[0] in arguments}
    walk = _PolicyWalk(leaves, replace(modules, types=types), mesh, policy)
    _, loose = walk.visit(root, ())
    walk.wrap((), Wrap(), loose)
    groups = [
        UnitMembers(".".join(parts), walk.with_stage(parts, wrap), tuple(sorted(members)))
        for parts, (wrap, members) in walk.units.items()
        if members or not parts
    ]
    return sorted(groups, key=lambda group: (group.path != "", group.leaves[:1])), walk.places


def existing_names(
    leaves: Sequence[Leaf], indices: Iterable[int], modules: Modules
) -> tuple[set[str], set[type]]:
    """Returns the paths and module types at or above these leaves, under all their names."""
    nodes: set[tuple[int | str, str]] = set()
    for index in indices:
        leaf = leaves[index]
        for name in _names(leaf, modules.aliases.get(index, ())):
            path = name
            while (leaf.arg, path) not in nodes:
                nodes.add((leaf.arg, path))
                path = path.rpartition(".")[0]
    types = {modules.types[node] for node in nodes if node in modules.types}
    return {"", *(path for _, path in nodes)}, types


def _names(leaf: Leaf, aliases: Sequence[str]) -> tuple[str, ...]:
    """Returns the paths by which a policy knows a leaf. A part goes by those of its weight."""
    ending = leaf.path.removeprefix(leaf.part_of.path) if leaf.part_of else ""
    return tuple(name.removesuffix(ending) for name in (leaf.path, *aliases))


class _PolicyWalk:
    """Asks the policy about each node of a tree, children first, and collects its answers."""

    def __init__(self, leaves: Sequence[Leaf], modules: Modules, mesh: MeshShape, policy: Policy) -> None:
        self.leaves, self.aliases, self.mesh, self.policy = leaves, modules.aliases, mesh, policy
        self.sizes = [math.prod(leaf.shape) for leaf in leaves]
        self.parts: dict[tuple[int | str, PackedWeight], list[int]] = defaultdict(list)
        for index, leaf in enumerate(leaves):
            if leaf.part_of:  # its first part counts for the whole weight
                others = self.parts[leaf.arg, leaf.part_of]
                self.sizes[index] = 0 if others else math.prod(leaf.part_of.shape)
                others.append(index)
        self.types: dict[str, dict[type | None, None]] = {}
        for (_, path), found in modules.types.items():
            self.types.setdefault(path, {})[found] = None
        self.tied_depth = {
            index: len(common_prefix(map(split, (leaves[index].path, *aliases))))
            for index, aliases in modules.aliases.items()
            if aliases
        }
        self.units: dict[Parts, tuple[Wrap, list[int]]] = {}
        self.places: dict[int, Place] = {}

    def visit(self, subtree: _Subtree, parts: Parts) -> tuple[int, list[int]]:
        """Returns the subtree's size, and its leaves that are not yet in a unit."""
        numel = self._numel(subtree.leaves)
        loose = [index for index in subtree.leaves if not self._visit_leaf(index, parts)]
        if not subtree.children:
            return numel, loose
        for name, child in subtree.children.items():
            child_numel, child_loose = self.visit(child, (*parts, name))
            numel += child_numel
            loose += child_loose
        path = ".".join(parts)
        for found in self.types.get(path, (None,)):
            decision = self._ask(Node(path, found, numel, self._numel(loose), None))
            if isinstance(decision, Place):
                raise PolicyError(
                    f"The policy placed {_name(path)} as {decision!r}, but Place is for leaves, such as "
                    f"{self.leaves[_first_leaf(subtree)].path}. Return it only where node.shape is not None."
                )
            if decision:
                held = {index for index in loose if self.tied_depth.get(index, len(parts)) >= len(parts)}
                self.wrap(parts, decision, held)
                return numel, [index for index in loose if index not in held]
        return numel, loose

    def wrap(self, parts: Parts, wrap: Wrap, members: Iterable[int]) -> None:
        self.units.setdefault(parts, (wrap, []))[1].extend(members)

    def with_stage(self, parts: Parts, wrap: Wrap) -> Wrap:
        """Returns a unit's decision with the stage of the nearest unit, at or above it, that has one."""
        above = (self.units[parts[:n]][0] for n in range(len(parts), -1, -1) if parts[:n] in self.units)
        stage = next((each.stage for each in above if each.stage), None)
        return wrap if stage is wrap.stage else replace(wrap, stage=stage)

    def _visit_leaf(self, index: int, parts: Parts) -> bool:
        """Asks about a leaf, and returns whether it becomes a unit of its own."""
        leaf = self.leaves[index]
        weight = leaf.part_of or leaf  # the answer for a quantized weight holds for each part
        aliases, numel = _names(leaf, self.aliases.get(index, ()))[1:], math.prod(weight.shape)
        decision = self._ask(Node(weight.path, None, numel, numel, weight.shape, aliases))
        if isinstance(decision, Place) and leaf.part_of:
            shapes = [self.leaves[part].shape for part in self.parts[leaf.arg, leaf.part_of]]
            self.places[index] = _place_of_part(decision, leaf.part_of, leaf.shape, shapes)
        elif isinstance(decision, Place):
            self.places[index] = decision
        elif decision:
            self.wrap(parts, decision, [index])
        return isinstance(decision, Wrap)

    def _ask(self, node: Node) -> Wrap | Place | None:
        try:
            decision: object = self.policy(node)
        except FshardError as error:
            error.add_note(f"The policy was being asked about {_name(node.path)}.")
            raise
        except Exception as error:
            raise PolicyError(
                f"The policy raised {type(error).__name__} ({error}) when asked about {_name(node.path)}, "
                f"which is {node}. It is called with one Node, and must answer for every subtree and leaf; "
                "node.type and node.shape may be None."
            ) from error
        if not is_decision(decision):
            raise PolicyError(f"The policy returned {decision!r} for {_name(node.path)}. Return {DECISIONS}.")
        if isinstance(decision, Wrap) and decision.over is not None:
            find_axes(decision.over, self.mesh, f"The policy's {decision!r} for {_name(node.path)}")
        if isinstance(decision, Wrap) and decision.stage is not None:
            find_axes(decision.stage.axis, self.mesh, f"The policy's {decision!r} for {_name(node.path)}")
        return Wrap() if decision is True else decision or None

    def _numel(self, indices: Iterable[int]) -> int:
        return sum(map(self.sizes.__getitem__, indices))


def _place_of_part(place: Place, weight: PackedWeight, shape: Shape, parts: Sequence[Shape]) -> Place:
    """Returns the place of a quantized weight's part of this shape. Raises if blocks might be cut.

    A dimension can be split if each element is stored by itself, and each index has its own scales, or all
    share them.
    """
    axes, ndim = dict(place.axes), len(weight.shape)
    for axis, placement in place.axes.items():
        if not isinstance(placement, Shard):
            continue
        dim = placement.dim
        aligned = -ndim <= dim < ndim and all(
            math.prod(part) == 1 or (len(part) == ndim and part[dim] in (1, weight.shape[dim]))
            for part in parts
        )
        if not aligned or weight.shape not in parts:
            raise PolicyError(
                f"The policy placed {_name(weight.path)} as {place!r}, but that weight of shape "
                f"{list(weight.shape)} is quantized in blocks, which such a split could cut. Leave it "
                f"unplaced, and shard its packed form over that axis too, with Wrap(over=(..., {axis!r}))."
            )
        if math.prod(shape) == 1 or shape[dim] == 1:
            axes[axis] = Replicate()
    return Place(**axes)


def _first_leaf(subtree: _Subtree) -> int:
    return subtree.leaves[0] if subtree.leaves else _first_leaf(next(iter(subtree.children.values())))


def _name(path: str) -> str:
    return path or 'the root ("")'


class Need(NamedTuple):
    """What a parameter asks of its segment."""

    leaf: Leaf
    unit: str
    states: States
    over: tuple[int, ...]
    kind: WrapLayout
    frozen: bool
    home: tuple[int, int] | None


def find_slots(
    needs: Mapping[int, Need], mirrors: Mapping[int, Mirror], arrivals: Sequence[Slot | None], mesh: MeshShape
) -> dict[int, Slot]:
    """Returns a slot of its own for each parameter: the one it arrives in, where that suits its need."""
    slots: dict[int, Slot] = {}
    taken: set[Segment] = set()

    def claim(segment: Segment, positions: Mapping[int, int]) -> None:
        while segment in taken:
            segment = _renamed(segment, needs[min(positions)].leaf.arg)
        taken.add(segment)
        slots.update({index: Slot(segment, position) for index, position in positions.items()})

    for segment, positions in _adoptable(needs, mirrors, arrivals, mesh):
        if segment.kind == "rows":
            loose = {
                index: need for index, need in needs.items() if not arrivals[index] and index not in slots
            }
            positions.update(_neighbours(segment, positions, needs[min(positions)], loose))
        claim(segment, positions)
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for index, need in needs.items():
        if index not in slots:
            leaf = need.leaf
            alike[need.unit, leaf.arg, leaf.dtype, leaf.requires_grad, need.over, need.frozen].append(index)
    for indices in alike.values():
        # Matrices first, so that each weight-decay group is one range of the buffer.
        indices.sort(key=lambda index: (len(needs[index].leaf.shape) < 2, needs[index].leaf.path))
        first = needs[indices[0]]
        members = tuple(Member(needs[i].leaf.path, needs[i].leaf.shape, needs[i].states) for i in indices)
        segment = Segment(mesh, first.over, members, _alignment(first.leaf.dtype), first.kind, first.home)
        claim(segment, {index: position for position, index in enumerate(indices)})
    return slots


def _alignment(dtype: torch.dtype) -> int:
    """Returns the number of elements in 16 bytes. float32 may be gathered in a dtype of half its width."""
    return 8 if dtype == torch.float32 else max(16 // dtype.itemsize, 1)


def _renamed(segment: Segment, arg: int | str) -> Segment:
    """Returns an unequal segment of the same geometry, for a second model with the first one's names."""
    return replace(segment, members=tuple(replace(m, path=f"{arg}:{m.path}") for m in segment.members))


def _adoptable(
    needs: Mapping[int, Need], mirrors: Mapping[int, Mirror], arrivals: Sequence[Slot | None], mesh: MeshShape
) -> Iterator[tuple[Segment, dict[int, int]]]:
    """Yields the segments to keep, each with the positions of the parameters that stay in it."""
    mixed = {
        slot.segment
        for index, mirror in mirrors.items()
        if (slot := arrivals[index]) and slot != arrivals[mirror.parameter]
    }
    for segment, positions in _copies(needs, arrivals):
        fits = all(_fits(needs[index], segment, position) for index, position in positions.items())
        kinds = {(needs[index].unit, needs[index].leaf.dtype) for index in positions}
        if fits and len(kinds) == 1 and segment.mesh == mesh and segment not in mixed:
            yield segment, positions


def _copies(
    needs: Mapping[int, Need], arrivals: Sequence[Slot | None]
) -> Iterator[tuple[Segment, dict[int, int]]]:
    """Groups the parameters by the segment they arrive in. Two models that share its slots stay apart."""
    parts: dict[tuple[Segment, int | str, int], dict[int, int]] = defaultdict(dict)
    seen: Counter[tuple[Slot, int | str]] = Counter()
    for index, need in needs.items():
        if slot := arrivals[index]:
            parts[slot.segment, need.leaf.arg, seen[slot, need.leaf.arg]][index] = slot.index
            seen[slot, need.leaf.arg] += 1
    copies: dict[Segment, list[dict[int, int]]] = defaultdict(list)
    for (segment, _, _), positions in parts.items():
        wanted = set(positions.values())
        copy = next((copy for copy in copies[segment] if wanted.isdisjoint(copy.values())), None)
        if copy is None:
            copies[segment].append(positions)
        else:
            copy.update(positions)
    return ((segment, positions) for segment, listed in copies.items() for positions in listed)


def _neighbours(
    segment: Segment, positions: Mapping[int, int], resident: Need, loose: Mapping[int, Need]
) -> dict[int, int]:
    """Returns the other members of a "rows" segment, which users hold as DTensors that name no slot."""
    free = {member.path: i for i, member in enumerate(segment.members) if i not in positions.values()}
    kind = resident.unit, resident.leaf.arg, resident.leaf.dtype
    return {
        index: free.pop(need.leaf.path)
        for index, need in loose.items()
        if (need.unit, need.leaf.arg, need.leaf.dtype) == kind
        and need.leaf.path in free
        and _fits(need, segment, free[need.leaf.path])
    }


def _fits(need: Need, segment: Segment, position: int) -> bool:
    member = segment.members[position]
    stored = (segment.over, segment.kind, segment.home, member.shape, member.states)
    return stored == (need.over, need.kind, need.home, need.leaf.shape, need.states)
