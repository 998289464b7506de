"""Tells the parameters from their mirrors, and matches each result to the leaf that it replaces.

A *mirror* is a leaf that is stored as some parameter is: an optimizer's moment, an average, a gradient that
is passed in. In `step(params, opt_state, batch)`, `opt_state.mu.head.weight` mirrors `head.weight`.

Mirrors are found in two ways:

- By name, outside the parameter arguments: the leaf has a parameter's shape, and its path ends in that
  parameter's name.
- By subtree. Inside those arguments, as in a train state `{"params": ..., "opt": {"mu": ...}}`, a name is
  not enough, since `blocks.0.norm.weight` ends in `norm.weight`. There the model must leave the leaf unused,
  and something must pair a subtree that holds it with a subtree of parameters. This also serves for the
  leaves outside that no name fits.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from fshard.ir import Shape, Slot
from fshard.ir.graph import Value
from fshard.ir.trace import Leaf
from fshard.policy.dataflow import Dataflow
from fshard.policy.paths import Parts, common_prefix, prefixes, split, suffixes

# The keys under which a train state usually holds the model, and the optimizer's state.
_MODEL_KEYS = frozenset({"params", "parameters", "model", "weights"})
_STATE_KEYS = frozenset(
    {"opt", "opt_state", "optimizer", "mu", "nu", "momentum", "exp_avg", "exp_avg_sq", "ema"}
)


class Mirror(NamedTuple):
    parameter: int
    tree: str  # "1:mu" is the subtree "mu" of argument 1


class Evidence:
    """What is known about a call's leaves, each of which goes by its index.

    Args:
        params: The arguments that hold parameters.
        owned: The leaves that a module owns.
        slots: For each leaf, the slot in which it arrives.
        flow: None if there is no step to look at.

    Attributes:
        paths: Each leaf's path, with its argument in front: ("1", "mu", "head", "weight").
        inside: The leaves of the arguments `params`.
        used: The leaves that a module owns, or that the model computes with.
    """

    def __init__(
        self,
        leaves: Sequence[Leaf],
        params: Collection[int | str],
        owned: frozenset[int],
        slots: Sequence[Slot | None],
        flow: Dataflow | None = None,
    ) -> None:
        self.leaves, self.slots, self._flow = leaves, slots, flow
        self.paths = [(str(leaf.arg), *split(leaf.path)) for leaf in leaves]
        self.inside = [index for index, leaf in enumerate(leaves) if leaf.arg in params]
        self.used = set(owned)
        self._families: Sequence[Hashable] = range(len(leaves))
        if flow is not None:
            values = flow.graph.inputs[: len(leaves)]
            self.used.update(index for index, value in enumerate(values) if value in flow.used)
            self._families = list(map(flow.family, values))

    def ties(self, index: int) -> tuple[Hashable, ...]:
        """Returns a leaf's family and its slot. A mirror is likely to share one with its parameter."""
        slot = self.slots[index]
        return (self._families[index], slot) if slot else (self._families[index],)

    def tied(self, first: int, second: int) -> bool:
        return self._families[first] == self._families[second] or self.share_a_slot(first, second)

    def share_a_slot(self, first: int, second: int) -> bool:
        return self.slots[first] is not None and self.slots[first] == self.slots[second]

    def is_idle_or_trained(self, index: int) -> bool:
        return self._flow is not None and self._flow.is_idle_or_trained(self._flow.graph.inputs[index])


def find_mirrors(evidence: Evidence) -> dict[int, Mirror]:
    """Returns the mirrors among the leaves. The other leaves in `evidence.inside` are parameters."""
    subtrees = _Subtrees(evidence)
    inside = subtrees.match(evidence.inside)
    outside = sorted(set(range(len(evidence.leaves))).difference(evidence.inside))
    by_subtree = _of_parameters(inside, inside)
    by_name = _match_names(evidence, outside, [i for i in evidence.inside if i not in by_subtree])
    unnamed = subtrees.match(index for index in outside if index not in by_name)
    return by_subtree | by_name | _of_parameters(unnamed, inside)


def model_keys(parameters: Sequence[Leaf], beside_mirrors: bool) -> Parts:
    """Returns the keys under which a train state holds the model: none if the parameters come alone."""
    keys = common_prefix(leaf.keys[:-1] for leaf in parameters if leaf.shape)[:1]
    return keys if beside_mirrors or _MODEL_KEYS.intersection(keys) else ()


def _of_parameters(found: dict[int, Mirror], no_parameters: Collection[int]) -> dict[int, Mirror]:
    """Returns `found` without the mirrors of mirrors."""
    return {index: mirror for index, mirror in found.items() if mirror.parameter not in no_parameters}


def _mirror(parameter: int, tree: Parts) -> Mirror:
    return Mirror(parameter, f"{tree[0]}:{'.'.join(tree[1:])}")


# By name


def _match_names(evidence: Evidence, indices: Iterable[int], parameters: Sequence[int]) -> dict[int, Mirror]:
    """Returns the mirrors among `indices`. A parameter that is tied to the leaf wins, then a longer name."""
    named = _by_name(evidence, parameters, parameters)

    def match(index: int) -> Mirror | None:
        path, shape, untied = evidence.paths[index], evidence.leaves[index].shape, None
        for depth in range(1, len(path) + 1):
            name = path[depth:]
            for parameter in named.get((name, shape), ()):
                if _name_is_enough(evidence, index, parameter, name):
                    if evidence.tied(index, parameter):
                        return _mirror(parameter, path[:depth])
                    untied = untied or _mirror(parameter, path[:depth])
        return untied

    return {index: mirror for index in indices if (mirror := match(index))}


def _name_is_enough(evidence: Evidence, index: int, parameter: int, name: Parts) -> bool:
    """Returns whether a leaf that shares this name with a parameter can be taken for its mirror."""
    if _is_distinctive(name, evidence.leaves[parameter]) or evidence.share_a_slot(index, parameter):
        return True
    if index in evidence.used:
        return False
    # A parameter that is a bare tensor has the empty name, in which every path ends.
    return bool(name or (evidence.leaves[index].shape and evidence.is_idle_or_trained(index)))


def _is_distinctive(name: Parts, leaf: Leaf) -> bool:
    """Returns whether `name` is unlikely to be another's by chance, as "", "0" or "weight" might be."""
    return len(name) > 1 or (name == (leaf.path,) and not leaf.path.isdigit())


def _by_name(
    evidence: Evidence, indices: Iterable[int], parameters: Sequence[int]
) -> dict[tuple[Parts, Shape], list[int]]:
    """Returns the leaves `indices` by name and shape.

    A leaf's name is its path. One of the `parameters` also goes by that path without the prefixes that a
    train state puts before it: "head.weight" for "params.head.weight".
    """
    leaves, paths = evidence.leaves, evidence.paths
    named: dict[tuple[Parts, Shape], list[int]] = defaultdict(list)
    for index in indices:
        named[paths[index][1:], leaves[index].shape].append(index)
    shared = _common_parents(paths[index] for index in parameters if leaves[index].shape)
    for index in parameters:
        name, prefix = paths[index][1:], shared.get(paths[index][0], ())[1:]
        depth = len(common_prefix((prefix, name[:-1]))) if prefix else 0
        if len(name) > 1 and name[0] in _MODEL_KEYS:
            depth = max(depth, 1)
        for start in range(1, depth + 1):
            named[name[start:], leaves[index].shape].append(index)
    return named


def _common_parents(paths: Iterable[Parts]) -> dict[str, Parts]:
    """Returns, for each argument, the deepest subtree that holds all of these paths that are in it."""
    parents: dict[str, list[Parts]] = defaultdict(list)
    for path in paths:
        parents[path[0]].append(path[:-1])
    return {arg: common_prefix(listed) for arg, listed in parents.items()}


# By subtree


class _Subtrees:
    """Pairs a `tree` of mirrors, such as ("0", "opt", "mu"), with its `source`, such as ("0", "params").

    Attributes:
        at: The leaves of the parameter arguments, by path and shape.
        model: Those of them that are known to be parameters.
        unused: The leaves of any argument that could be mirrors.
    """

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.leaves, self.paths = evidence, evidence.leaves, evidence.paths
        self.at = {(self.paths[index], self.leaves[index].shape): index for index in evidence.inside}
        self.model = evidence.used.intersection(evidence.inside)
        if not any(self.leaves[index].shape for index in self.model):
            self.model |= self._named_like_parameters()
        self.unused = set(range(len(self.leaves))) - self.model - evidence.used

    def match(self, indices: Iterable[int]) -> dict[int, Mirror]:
        """Returns the mirrors among `indices`. The outermost tree that gives a leaf a counterpart wins."""
        shapes = {shape for _, shape in self.at}
        found: dict[int, Mirror] = {}
        for index in indices:
            if index in self.unused and self.leaves[index].shape in shapes:
                for tree in prefixes(self.paths[index]):
                    for source in self._sources.get(tree, ()):
                        if (parameter := self._counterpart(index, tree, source)) is not None:
                            found.setdefault(index, _mirror(parameter, tree))
        return found

    def _counterpart(self, index: int, tree: Parts, source: Parts) -> int | None:
        """Returns the leaf of the same shape that lies in `source` where this one lies in `tree`."""
        return self.at.get((source + self.paths[index][len(tree) :], self.leaves[index].shape))

    @cached_property
    def _sources(self) -> dict[Parts, list[Parts]]:
        """The sources of each tree, the likeliest first."""
        weights = sorted(index for index in self.model if self.leaves[index].shape)
        sources: dict[Parts, list[Parts]] = defaultdict(list)
        for tree, source in dict.fromkeys((*self._tied_pairs(weights), *self._repeating_pairs(weights))):
            sources[tree].append(source)
        return sources

    def _tied_pairs(self, weights: Sequence[int]) -> Iterator[tuple[Parts, Parts]]:
        """Yields a pair for each unused leaf that is tied to a weight: the paths, less their shared end."""
        endings: dict[tuple[Hashable, Parts], int] = {}
        for index in weights:
            for tie in self.evidence.ties(index):
                for name in suffixes(self.paths[index][1:]):
                    endings.setdefault((tie, name), index)
        for index in sorted(self.unused):
            path, ties = self.paths[index], self.evidence.ties(index)
            for tie, name in ((tie, name) for name in suffixes(path[1:]) for tie in ties):
                if (weight := endings.get((tie, name))) is not None:
                    yield path[: -len(name)], self.paths[weight][: -len(name)]
                    break

    def _repeating_pairs(self, weights: Sequence[int]) -> Iterator[tuple[Parts, Parts]]:
        """Yields the unused subtrees that repeat all or part of a subtree which holds the whole model.

        This finds the mirrors that nothing ties, as in a step that only evaluates a train state.
        """
        paths = [self.paths[index] for index in weights]
        sources = {source for parent in _common_parents(paths).values() for source in prefixes(parent)[1:]}
        sources |= {path[:2] for path in paths if len(path) > 2 and path[1] in _MODEL_KEYS}
        under: dict[Parts, list[int]] = defaultdict(list)
        for index in self.evidence.inside:
            if self.leaves[index].shape:
                for tree in prefixes(self.paths[index][:-1]):
                    under[tree].append(index)
        for tree, members in under.items():
            if self.model.isdisjoint(members):
                yield from (
                    (tree, source) for source in sorted(sources) if self._repeats(members, tree, source)
                )

    def _repeats(self, members: Sequence[int], tree: Parts, source: Parts) -> bool:
        """Returns whether each member has a counterpart, in no other slot, and one of those is a weight."""
        slots, meets_model = self.evidence.slots, False
        for index in members:
            parameter = self._counterpart(index, tree, source)
            if parameter is None or (slots[index] and slots[parameter] and slots[index] != slots[parameter]):
                return False
            meets_model |= parameter in self.model
        return meets_model

    def _named_like_parameters(self) -> set[int]:
        """Returns the leaves whose names give no reason to think them mirrors, with no model in view."""
        inside = self.evidence.inside
        with_params = {self.paths[index][0] for index in inside if self.paths[index][1:2] == ("params",)}

        def suspect(index: int) -> bool:
            arg, name, shape = self.paths[index][0], self.paths[index][1:], self.leaves[index].shape
            beside_params = arg in with_params and name[:1] != ("params",)
            under_state_key = not _STATE_KEYS.isdisjoint(name[:-1])
            ends_in_another = any(((arg, *ending), shape) in self.at for ending in suffixes(name[1:]))
            return beside_params or under_state_key or ends_in_another

        return {index for index in inside if not suspect(index)}


# Results


class _Fit(NamedTuple):
    """How well a leaf fits a result that bears its name. Each field only breaks the ties of those above."""

    whole_name: bool  # and not a parameter's name less a prefix
    returned_unchanged: bool
    is_parameter: bool
    same_family: bool


def find_successors(
    evidence: Evidence, parameters: Sequence[int], results: Sequence[Parts], flow: Dataflow
) -> list[int | None]:
    """Returns, for each result, the leaf that it is the new value or the gradient of, if any.

    That leaf has the result's shape. It lies in the arguments where the result lies in what the step
    returns, or else it has the longest name that the result's path ends in.
    """
    leaves, paths, is_parameter = evidence.leaves, evidence.paths, set(parameters)
    named = _by_name(evidence, range(len(leaves)), parameters)

    def candidates(path: Parts, shape: Shape) -> Iterator[tuple[Parts, Sequence[int]]]:
        position = path or ("0",)  # a lone result stands where the first argument does
        yield path[1:], [index for index in named.get((path[1:], shape), ()) if paths[index] == position]
        yield from ((name, named.get((name, shape), ())) for name in suffixes(path))

    def fit(index: int, name: Parts, value: Value) -> _Fit | None:
        source = flow.graph.inputs[index]
        unchanged = flow.original(value) is source
        could_be_loss = not (value.shape or unchanged or value in flow.from_gradient)
        if could_be_loss and index in is_parameter and not _is_distinctive(name, leaves[index]):
            return None
        related = flow.family(value) is flow.family(source)
        return _Fit(name == paths[index][1:], unchanged, index in is_parameter, related)

    def successor(path: Parts, value: Value) -> int | None:
        for name, indices in candidates(path, value.shape):
            fits = {index: found for index in sorted(indices) if (found := fit(index, name, value))}
            if fits:
                return max(fits, key=fits.__getitem__)
        return None

    return [successor(split(*keys), value) for keys, value in zip(results, flow.graph.outputs, strict=False)]
