"""Tells the parameters from their mirrors, and matches each result to the leaf that it replaces."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

from fshard.ir import Layout, Shape, Slot
from fshard.ir.graph import Value
from fshard.ir.trace import Leaf
from fshard.policy.dataflow import Dataflow
from fshard.policy.paths import Parts, common_prefix, prefixes, split, suffixes

_MODEL_KEYS = frozenset({"params", "parameters", "model", "weights"})
_STATE_KEYS = frozenset(
    {"opt", "opt_state", "optimizer", "mu", "nu", "momentum", "exp_avg", "exp_avg_sq", "ema"}
)


@dataclass(frozen=True)
class Mirror:
    parameter: int
    tree: str  # "1:mu" is the subtree "mu" of argument 1


@dataclass(frozen=True)
class Evidence:
    """What is known about the leaves besides their names.

    Attributes:
        used: The leaves that a module owns, or that the model computes with.
        families: For each leaf, a key that it shares with those it meets in elementwise ops.
        slots: For each leaf, the slot in which it arrives.
        idle_or_trained: The leaves that meet no other leaf, or that meet a gradient.
    """

    used: frozenset[int]
    families: Sequence[Hashable]
    slots: Sequence[Slot | None]
    idle_or_trained: frozenset[int] = frozenset()

    @staticmethod
    def of(flow: Dataflow, owned: frozenset[int], incoming: Sequence[Layout | None]) -> "Evidence":
        values = flow.graph.inputs[: len(incoming)]
        families = [flow.family(value) for value in values]
        trained = {flow.family(value) for value in flow.from_gradient}
        computed = {flow.family(value) for op in flow.graph.ops if len(op.inputs) > 1 for value in op.inputs}
        return Evidence(
            owned | {index for index, value in enumerate(values) if value in flow.used},
            families,
            [layout.slot if layout else None for layout in incoming],
            frozenset(i for i, family in enumerate(families) if family in trained or family not in computed),
        )

    def ties(self, index: int) -> tuple[Hashable, ...]:
        """Keys, at least one of which a mirror is likely to share with its parameter."""
        return (self.families[index], *filter(None, [self.slots[index]]))


def find_mirrors(
    leaves: Sequence[Leaf], params: Collection[int | str], evidence: Evidence
) -> dict[int, Mirror]:
    """The mirrors among the leaves. The other leaves of the arguments `params` are parameters."""
    trees = _Trees(leaves, params, evidence)
    mirrors = trees.paired()
    parameters = [index for index in trees.inside if index not in mirrors]
    return mirrors | dict(_named(leaves, params, parameters, evidence))


def parameter_names(leaves: Sequence[Leaf], parameters: Sequence[int]) -> Iterator[tuple[int, Parts]]:
    """Each parameter's path, then that path without the prefixes that a train state puts before it."""
    paths = {index: split(leaves[index].path) for index in parameters}
    yield from paths.items()
    parents: dict[int | str, list[Parts]] = defaultdict(list)
    for index, parts in paths.items():
        if leaves[index].shape:
            parents[leaves[index].arg].append(parts[:-1])
    shared = {arg: common_prefix(listed) for arg, listed in parents.items()}
    for index, parts in paths.items():
        depth = len(common_prefix((shared.get(leaves[index].arg, ()), parts[:-1])))
        if len(parts) > 1 and parts[0] in _MODEL_KEYS:
            depth = max(depth, 1)
        yield from ((index, parts[start:]) for start in range(1, depth + 1))


def model_keys(parameters: Sequence[Leaf], beside_mirrors: bool) -> Parts:
    """The keys under which a train state holds the model. Empty where the parameters come alone."""
    keys = common_prefix(leaf.keys[:-1] for leaf in parameters if leaf.shape)[:1]
    return keys if beside_mirrors or _MODEL_KEYS.intersection(keys) else ()


def is_distinctive(name: Parts, leaf: Leaf) -> bool:
    """Whether something else is unlikely to be called `name` by chance, as it might "", "0" or "weight"."""
    return len(name) > 1 or (name == (leaf.path,) and not leaf.path.isdigit())


def _named(
    leaves: Sequence[Leaf], params: Collection[int | str], parameters: Sequence[int], evidence: Evidence
) -> Iterator[tuple[int, Mirror]]:
    """The leaves of other arguments whose paths end in a parameter's name."""
    named: dict[tuple[Parts, Shape], list[int]] = defaultdict(list)
    for index, name in parameter_names(leaves, parameters):
        named[name, leaves[index].shape].append(index)

    def tied(index: int, parameter: int) -> bool:
        return not set(evidence.ties(index)).isdisjoint(evidence.ties(parameter))

    def plausible(index: int, parameter: int, name: Parts) -> bool:
        slot = evidence.slots[index]
        if is_distinctive(name, leaves[parameter]) or (slot and slot == evidence.slots[parameter]):
            return True
        passive = index not in evidence.used
        return passive and bool(name or (leaves[index].shape and index in evidence.idle_or_trained))

    for index, leaf in enumerate(leaves):
        if leaf.arg in params:
            continue
        parts = split(leaf.path)
        found = [
            (parameter, name)
            for name in (*suffixes(parts), ())
            for parameter in named.get((name, leaf.shape), ())
            if plausible(index, parameter, name)
        ]
        if found:
            parameter, name = next((match for match in found if tied(index, match[0])), found[0])
            yield index, Mirror(parameter, _tree_name((str(leaf.arg), *parts[: len(parts) - len(name)])))


class _Trees:
    """Finds pairs of subtrees (mirrors, parameters). Paths here start with their argument."""

    def __init__(self, leaves: Sequence[Leaf], params: Collection[int | str], evidence: Evidence) -> None:
        self.leaves, self.evidence = leaves, evidence
        self.paths = [(str(leaf.arg), *split(leaf.path)) for leaf in leaves]
        self.inside = [index for index, leaf in enumerate(leaves) if leaf.arg in params]
        self.at = {(self.paths[index], leaves[index].shape): index for index in self.inside}
        self.used = {index for index in self.inside if index in evidence.used}
        if not any(leaves[index].shape for index in self.used):
            self.used |= self._named_like_parameters()
        self.passive = [i for i in range(len(leaves)) if i not in self.used and i not in evidence.used]
        self.anchors = [index for index in self.inside if index in self.used and leaves[index].shape]

    def paired(self) -> dict[int, Mirror]:
        pairs: dict[Parts, dict[Parts, None]] = defaultdict(dict)
        for tree, source in (*self._tied_pairs(), *self._covering_pairs()):
            pairs[tree][source] = None
        found: dict[int, Mirror] = {}
        for index in self.passive:
            for tree in prefixes(self.paths[index]):
                for source in pairs.get(tree, ()):
                    parameter = self._counterpart(index, tree, source)
                    if parameter is not None:
                        found.setdefault(index, Mirror(parameter, _tree_name(tree)))
        return {index: mirror for index, mirror in found.items() if mirror.parameter not in found}

    def _counterpart(self, index: int, tree: Parts, source: Parts) -> int | None:
        return self.at.get((source + self.paths[index][len(tree) :], self.leaves[index].shape))

    def _tied_pairs(self) -> Iterator[tuple[Parts, Parts]]:
        """From passive leaves that meet a used one elementwise, or arrive in its slot, and end alike."""
        endings: dict[tuple[Hashable, Parts], int] = {}
        for index in self.anchors:
            for tie in self.evidence.ties(index):
                for name in suffixes(self.paths[index][1:]):
                    endings.setdefault((tie, name), index)
        for index in self.passive:
            path = self.paths[index]
            keys = ((tie, name) for name in suffixes(path[1:]) for tie in self.evidence.ties(index))
            if key := next((key for key in keys if key in endings), None):
                yield path[: -len(key[1])], self.paths[endings[key]][: -len(key[1])]

    def _covering_pairs(self) -> Iterator[tuple[Parts, Parts]]:
        """Unused subtrees that repeat all or part of a subtree which holds the whole model."""
        by_argument: dict[str, list[Parts]] = defaultdict(list)
        for index in self.anchors:
            by_argument[self.paths[index][0]].append(self.paths[index][:-1])
        sources = {
            source for paths in by_argument.values() for source in prefixes(common_prefix(paths)) if source
        }
        sources |= {
            path[:2] for paths in by_argument.values() for path in paths if _MODEL_KEYS & set(path[1:2])
        }
        under: dict[Parts, list[int]] = defaultdict(list)
        for index in self.inside:
            if self.leaves[index].shape:
                for tree in prefixes(self.paths[index][:-1]):
                    under[tree].append(index)
        for tree, members in under.items():
            if self.used.isdisjoint(members):
                for source in sorted(sources):
                    if self._repeats(members, tree, source):
                        yield tree, source

    def _repeats(self, members: Sequence[int], tree: Parts, source: Parts) -> bool:
        slots, anchored = self.evidence.slots, False
        for index in members:
            parameter = self._counterpart(index, tree, source)
            if parameter is None or (slots[index] and slots[parameter] and slots[index] != slots[parameter]):
                return False
            anchored |= parameter in self.used
        return anchored

    def _named_like_parameters(self) -> set[int]:
        """With no model in view, the leaves whose names give no reason to think them mirrors."""
        tops = {self.paths[index][:2] for index in self.inside}
        with_params = {top[0] for top in tops if top[1:] == ("params",)}

        def suspect(index: int) -> bool:
            (arg, *rest), shape = self.paths[index], self.leaves[index].shape
            return (
                (arg in with_params and rest[:1] != ["params"])
                or not _STATE_KEYS.isdisjoint(rest[:-1])
                or any(((arg, *name), shape) in self.at for name in suffixes(tuple(rest[1:])))
            )

        return {index for index in self.inside if not suspect(index)}


def _tree_name(tree: Parts) -> str:
    return f"{tree[0]}:{'.'.join(tree[1:])}"


def find_successors(
    leaves: Sequence[Leaf], parameters: Sequence[int], results: Sequence[Parts], flow: Dataflow
) -> list[int | None]:
    """For each result, a leaf of its shape whose name ends its path."""
    named: dict[tuple[Parts, Shape], dict[int, None]] = defaultdict(dict)
    for index, name in (
        *enumerate(split(leaf.path) for leaf in leaves),
        *parameter_names(leaves, parameters),
    ):
        named[name, leaves[index].shape][index] = None
    is_parameter = set(parameters)

    def successor(parts: Parts, value: Value) -> int | None:
        ranked = []
        for name in (*suffixes(parts), ()):
            for index in named.get((name, value.shape), ()):
                leaf, source = leaves[index], flow.graph.inputs[index]
                whole_name = ".".join(name) == leaf.path
                before = parts[: len(parts) - len(name)]
                in_position = whole_name and (before == (str(leaf.arg),) or (not parts and leaf.arg == 0))
                unchanged = flow.original(value) is source
                if not (name or in_position):
                    continue
                could_be_loss = not (value.shape or unchanged or value in flow.from_gradient)
                if could_be_loss and index in is_parameter and not is_distinctive(name, leaf):
                    continue
                related = flow.family(value) is flow.family(source)
                ranked.append(
                    (in_position, len(name), whole_name, unchanged, index in is_parameter, related, -index)
                )
        return -max(ranked)[-1] if ranked else None

    return [successor(split(*keys), value) for keys, value in zip(results, flow.graph.outputs, strict=False)]
