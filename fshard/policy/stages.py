"""`pipeline_policy`: deals a model's blocks into stages of about equal work, and the rest along with them."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import nn

from fshard.errors import PolicyError
from fshard.errors.arguments import checks_arguments
from fshard.policy.decisions import MOST_STAGES, Decision, Node, Policy, Stage, Wrap
from fshard.policy.paths import Parts, common_prefix, prefixes, split, suffixes
from fshard.policy.presets import Preset, checked_classes, checked_wrap, spell_classes, wrap_argument
from fshard.policy.run_order import Evidence, Visit, first_visits, visits_of

_WRAP = Wrap()
_LOOKUPS = (nn.Embedding, nn.EmbeddingBag)


@checks_arguments()
def pipeline_policy(
    model: nn.Module, classes: type | Iterable[type], stages: int, axis: str = "pp", wrap: Wrap = _WRAP
) -> Policy:
    """Deals the outermost instances of `classes` into consecutive stages of about equal work.

    What runs before them joins the first stage, what runs after them the last, and what runs between two
    of them a neighbour's. A tied weight lies on the stage of its first use. The order is read from the code
    of each `forward`, and work is counted in the elements of the weights that are multiplied.

    It decides by path, so it also serves a dict of the model's parameters, and one inside a train state.

    Args:
        stages: How many. Stage `k` lies at position `k % size` of `axis`, so there may be more than ranks.
        wrap: What each instance gets, with its stage. The other units get it without `remat`.

    >>> model = nn.Sequential(nn.Embedding(100, 8), *(nn.Linear(8, 8) for _ in range(3)), nn.Linear(8, 24))
    >>> policy = pipeline_policy(model, nn.Linear, 2)
    >>> policy
    pipeline_policy(Sequential, {torch.nn.modules.linear.Linear}, 2)
    >>> [policy(Node(path, None, 1, 1, None)).stage.index for path in ("", "1", "2", "3", "4")]
    [0, 0, 0, 0, 1]
    """
    if not isinstance(model, nn.Module):
        raise PolicyError(f"pipeline_policy takes the model itself, but got a {type(model).__name__}.")
    kinds = checked_classes(classes, "pipeline_policy", "pipeline_policy(model, {Block}, 4)")
    if isinstance(stages, bool) or not hasattr(stages, "__index__") or not 1 <= stages <= MOST_STAGES:
        raise PolicyError(f"pipeline_policy takes from 1 to {MOST_STAGES} stages, but got {stages!r}.")
    if not isinstance(axis, str):
        raise PolicyError(f"pipeline_policy's axis is the name of a mesh axis, but got {axis!r}.")
    if checked_wrap(wrap, "pipeline_policy").stage is not None:
        raise PolicyError(
            f"pipeline_policy chooses the stages, but its wrap is {wrap!r}. Leave out the stage, or choose "
            "them all with path_policy."
        )
    found = dict(_instances(model, kinds))
    if not found:
        held = {type(m).__name__ for m in model.modules() if m is not model and _has_parameters(m)}
        raise PolicyError(
            f"pipeline_policy's model, a {type(model).__name__}, holds no instance with parameters of "
            f"{spell_classes(kinds)}. It holds: {', '.join(sorted(held)) or 'no other module'}."
        )
    if (count := len(set(found.values()))) < stages:
        raise PolicyError(
            f"pipeline_policy can't fill {stages} stages: {type(model).__name__} holds only {count} of "
            f"{spell_classes(kinds)}. Ask for fewer stages, or name smaller classes."
        )
    visits = visits_of(model, found)
    parts = _deal(model, visits, found, int(stages))
    leaves = _leaf_stages(model, visits, parts)
    text = f"{type(model).__name__}, {spell_classes(kinds)}, {stages}" + f", axis={axis!r}" * (axis != "pp")
    known = {split(path) for path, _ in model.named_modules(remove_duplicate=False)}
    modules = dict.fromkeys(known) | _unit_stages(model, parts, leaves, frozenset(found))
    return _PipelinePolicy(modules, leaves, tuple(found), axis, wrap, text + wrap_argument(wrap))


def stage_boundaries(work: Sequence[float], stages: int, before: float = 0, after: float = 0) -> list[int]:
    """Returns where each stage starts among the blocks, and then their number.

    The largest stage is as small as it can be, the others are as even as that allows, and none is empty.

    Args:
        work: That of each block, in order.
        before: More work for the first stage, as `after` is for the last.

    >>> stage_boundaries([1] * 8, 3, after=2)
    [0, 3, 6, 8]
    """
    count = len(work)
    if not 1 <= stages <= count:
        raise PolicyError(f"{count} blocks can't fill {stages} stages, each with at least one.")
    totals = [0, *itertools.islice(itertools.accumulate(work, initial=before), 1, None)]
    totals[-1] += after

    def earliest(stop: int, most: float) -> int:
        """Returns the earliest start of a stage that ends at `stop` and has at most this work."""
        return bisect.bisect_left(range(stop), True, key=lambda start: totals[stop] - totals[start] <= most)

    def suffices(most: float) -> bool:
        stop = count
        for _ in range(stages):
            stop = earliest(stop, most)
        return stop == 0

    loads = sorted({stop - start for start, stop in itertools.combinations(totals, 2)})
    most = loads[bisect.bisect_left(loads, True, key=suffices)]
    # By where the stages so far end: the sums of their squared work and lengths, and their boundaries.
    best: dict[int, tuple[float, int, list[int]]] = {0: (0, 0, [0])}
    for left in reversed(range(stages)):
        reached = {}
        for stop in range(stages - left, count - left + 1):
            ways = [
                (way[0] + (totals[stop] - totals[start]) ** 2, way[1] + (stop - start) ** 2, way[2])
                for start in range(earliest(stop, most), stop)
                if (way := best.get(start))
            ]
            if ways:
                squares, lengths, boundaries = min(ways)
                reached[stop] = squares, lengths, [*boundaries, stop]
        best = reached
    return best[count][2]


class _PipelinePolicy(Preset):
    """Holds the stage of each module that is a unit, None for the other modules, and each leaf's stage."""

    def __init__(
        self,
        modules: Mapping[Parts, int | None],
        leaves: Mapping[Parts, int],
        blocks: tuple[Parts, ...],
        axis: str,
        wrap: Wrap,
        text: str,
    ) -> None:
        self.modules, self.leaves, self.blocks = modules, leaves, frozenset(blocks)
        self.axis, self.wrap, self.text = axis, wrap, text
        *stack, last = blocks[0]
        self.sought = frozenset({".".join(("**", *stack, "*" if last.isdigit() else last))})

    def _decide(self, node: Node) -> Decision:
        parts = split(node.path)
        if node.shape is None:
            known = self._known(parts, self.modules)
            stage = None if known is None else self.modules[known]
        else:
            known = self._known(parts, self.leaves)
            stage = None if known is None or self.leaves[known] == self._above(node) else self.leaves[known]
        if stage is None:
            return None
        return replace(
            self.wrap, stage=Stage(self.axis, stage), remat=self.wrap.remat and known in self.blocks
        )

    def _known(self, parts: Parts, among: Mapping[Parts, object]) -> Parts | None:
        """Returns the model's own path for a node, which may lie under a prefix."""
        if not parts or parts in among:
            return parts if parts in among else None
        known = next((suffix for suffix in suffixes(parts) if suffix in among), None)
        above = prefixes(parts[: -len(known)]) if known else ()
        # What was added to a block later, such as an adapter, may end as one of the model's own paths does.
        is_added = any(len(end) > 1 and end in self.blocks for path in above for end in suffixes(path))
        return None if is_added else known

    def _above(self, leaf: Node) -> int | None:
        """Returns the stage of the unit that takes a leaf which is not one itself."""
        shared = common_prefix(split(path)[:-1] for path in (leaf.path, *leaf.aliases))
        above = (self._known(path, self.modules) for path in reversed(prefixes(shared)))
        return next(
            self.modules[path] for path in above if path is not None and self.modules[path] is not None
        )

    def __repr__(self) -> str:
        return f"pipeline_policy({self.text})"


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _instances(module: nn.Module, classes: tuple[type, ...]) -> Iterator[tuple[Parts, nn.Module]]:
    """Yields the outermost instances that have parameters, under each of their names."""
    inside: Parts | None = None
    for name, child in module.named_modules(remove_duplicate=False):
        parts = split(name)
        is_inner = inside is not None and parts[: len(inside)] == inside
        if parts and not is_inner and issubclass(type(child), classes) and _has_parameters(child):
            inside = parts
            yield parts, child


def _part(model: nn.Module, path: Parts) -> nn.Module | nn.Parameter:
    part: nn.Module | nn.Parameter = getattr(model.get_submodule(".".join(path[:-1])), path[-1])
    return part


def _parameters(part: nn.Module | nn.Parameter) -> Iterator[tuple[str, nn.Parameter]]:
    return (
        part.named_parameters(remove_duplicate=False) if isinstance(part, nn.Module) else iter([("", part)])
    )


def _work(part: nn.Module | nn.Parameter) -> int:
    """Counts the elements of the matrices and kernels. A leading 1 marks a table that is broadcast."""
    weights = [part] if isinstance(part, nn.Parameter) else []
    for module in part.modules() if isinstance(part, nn.Module) else ():
        weights += [] if isinstance(module, _LOOKUPS) else module.parameters(recurse=False)
    return sum(x.numel() for x in weights if x.ndim == 2 or (x.ndim > 2 and len(x) > 1))


def _deal(
    model: nn.Module, visits: Sequence[Visit], instances: Mapping[Parts, nn.Module], stages: int
) -> dict[Parts, int]:
    """Returns the stage of each part, in the order of running."""
    order = [visit.path for visit in first_visits(visits)]
    firsts = {instances[path]: k for k, path in reversed(list(enumerate(order))) if path in instances}
    blocks = sorted(firsts.values())
    starts = [0, *(_parting(order, *pair) for pair in itertools.pairwise(blocks)), len(order)]
    work = [sum(_work(_part(model, path)) for path in order[a:b]) for a, b in itertools.pairwise(starts)]
    boundaries = stage_boundaries(work, stages, after=_borrowed(model, visits, order, blocks[-1]))
    return {
        path: stage
        for stage, (first, last) in enumerate(itertools.pairwise(boundaries))
        for path in order[starts[first] : starts[last]]
    }


def _parting(order: Sequence[Parts], earlier: int, later: int) -> int:
    """Returns the first part between two blocks that goes with the later, being nearer to it."""

    def kinship(position: int, block: int) -> int:
        return len(common_prefix((order[position], order[block])))

    return 1 + max(k for k in range(earlier, later) if kinship(k, earlier) >= kinship(k, later))


def _borrowed(model: nn.Module, visits: Sequence[Visit], order: Sequence[Parts], last: int) -> int:
    """Counts the weights of earlier parts that are read after the blocks, as in `x @ self.embed.weight.T`."""
    end = max(k for k, visit in enumerate(visits) if visit.path == order[last])
    earlier = set(order[:last])
    weights = {
        visit.weight
        for visit in visits[end:]
        if visit.weight is not None and visit.evidence is Evidence.USED and visit.path in earlier
    }
    return sum(map(_work, weights))


def _leaf_stages(model: nn.Module, visits: Sequence[Visit], parts: Mapping[Parts, int]) -> dict[Parts, int]:
    """Returns the stage of each parameter's first use, under each of its names."""
    stages: dict[nn.Parameter, int] = {}
    for visit in sorted(first_visits(visits), key=lambda visit: visit.evidence):
        for _, parameter in _parameters(_part(model, visit.path)):
            stages.setdefault(parameter, parts[visit.path])
    return {split(name): stages[parameter] for name, parameter in _parameters(model)}


def _unit_stages(
    model: nn.Module, parts: Mapping[Parts, int], leaves: Mapping[Parts, int], blocks: frozenset[Parts]
) -> dict[Parts, int]:
    """Returns the stages of the root, the blocks, and each module whose stage is not that of its parent.

    A container has the stage of the largest parameter that no child can take, or else its first. That
    leaves the fewest parameters to be units themselves, which no other policy could then place.
    """
    stages = {path: stage for path, stage in parts.items() if path not in leaves}
    containers = {above for path in parts for above in prefixes(path)[:-1]}
    for path, stage in parts.items():
        for above in prefixes(path)[:-1]:
            stages.setdefault(above, stage)
    names: dict[nn.Parameter, list[Parts]] = {}
    for name, parameter in _parameters(model):
        names.setdefault(parameter, []).append(split(name))
    for parameter in sorted(names, key=lambda parameter: -parameter.numel()):
        if (holder := common_prefix(path[:-1] for path in names[parameter])) in containers:
            stages[holder] = leaves[names[parameter][0]]
            containers.remove(holder)
    return {
        path: stage
        for path, stage in stages.items()
        if not path or path in blocks or stage != stages[path[:-1]]
    }
