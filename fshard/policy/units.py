"""Ask the policy about every node, children first, and group the parameters into units."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from fshard.errors import FshardError, PolicyError
from fshard.layout import MeshShape, Place
from fshard.policy.decisions import DECISIONS, Node, Policy, Wrap, find_axes, is_decision
from fshard.policy.paths import Parts, common_prefix, prefixes, split
from fshard.trace.result import Leaf, Modules


@dataclass(frozen=True)
class Group:
    """A unit before it has segments. `leaves` are positions among the call's leaves."""

    path: str
    wrap: Wrap
    leaves: tuple[int, ...]


@dataclass
class _Subtree:
    leaves: list[int] = field(default_factory=list)  # several, where arguments share a path
    children: dict[str, "_Subtree"] = field(default_factory=dict)


def form_units(
    leaves: Sequence[Leaf], parameters: Sequence[int], modules: Modules, mesh: MeshShape, policy: Policy
) -> tuple[list[Group], dict[int, Place]]:
    """The units, the root first and the rest in the order of their leaves, and the leaves' placements."""
    root = _Subtree()
    for index in parameters:
        subtree = root
        for part in split(leaves[index].path):
            subtree = subtree.children.setdefault(part, _Subtree())
        subtree.leaves.append(index)
    arguments = {leaves[index].arg for index in parameters}
    types = {key: found for key, found in modules.types.items() if key[0] in arguments}
    walk = _Walk(leaves, replace(modules, types=types), mesh, policy)
    _, loose = walk.visit(root, ())
    walk.wrap((), Wrap(), loose)
    groups = [
        Group(".".join(parts), wrap, tuple(sorted(members)))
        for parts, (wrap, members) in walk.units.items()
        if members or not parts
    ]
    return sorted(groups, key=lambda group: (group.path != "", group.leaves[:1])), walk.places


def existing_names(
    leaves: Sequence[Leaf], indices: Iterable[int], modules: Modules
) -> tuple[set[str], set[type]]:
    """The paths and module types at or above these leaves, under all their names."""
    nodes = {
        (leaves[index].arg, ".".join(parts))
        for index in indices
        for path in (leaves[index].path, *modules.aliases.get(index, ()))
        for parts in prefixes(split(path))
    }
    types = {modules.types[node] for node in nodes if node in modules.types}
    return {"", *(path for _, path in nodes)}, types


class _Walk:
    def __init__(self, leaves: Sequence[Leaf], modules: Modules, mesh: MeshShape, policy: Policy) -> None:
        self.leaves, self.aliases, self.mesh, self.policy = leaves, modules.aliases, mesh, policy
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
        """The subtree's size, and its leaves that are not yet in a unit."""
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

    def _visit_leaf(self, index: int, parts: Parts) -> bool:
        """Whether the leaf becomes a unit of its own."""
        leaf = self.leaves[index]
        numel = math.prod(leaf.shape)
        decision = self._ask(Node(leaf.path, None, numel, numel, leaf.shape, self.aliases.get(index, ())))
        if isinstance(decision, Place):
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
        return Wrap() if decision is True else decision or None

    def _numel(self, indices: Iterable[int]) -> int:
        return sum(math.prod(self.leaves[index].shape) for index in indices)


def _first_leaf(subtree: _Subtree) -> int:
    return subtree.leaves[0] if subtree.leaves else _first_leaf(next(iter(subtree.children.values())))


def _name(path: str) -> str:
    return path or 'the root ("")'
