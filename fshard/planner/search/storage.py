"""Finds the units, and each one's strategy, axes and remat, by a knapsack over groups of like units."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fshard.ir import Place
from fshard.planner.formatting import grouped, pattern
from fshard.planner.search.solver import Clock, Model
from fshard.planner.search.survey import Prices, Survey, Weight
from fshard.policy import Policy, Wrap, path_policy
from fshard.policy.decisions import WrapStrategy
from fshard.policy.paths import enclosing, matches, prefixes, split

_SMALLEST_UNIT = 1 / 16  # of the model, or else half a block


def unit_paths(sizes: Mapping[str, float]) -> list[str]:
    """Each numbered block, and each other module that holds a good part of the parameters itself."""
    blocks: Counter[str] = Counter()
    others: Counter[str] = Counter()
    for path, size in sizes.items():
        modules = split(path)[:-1]
        depth = next((k + 1 for k in range(len(modules)) if "*" in pattern(modules[k])), 0)
        (blocks if depth else others)[".".join(modules[:depth] if depth else modules)] += round(size)
    least = min(
        _SMALLEST_UNIT * sum(sizes.values()), blocks.total() / len(blocks) / 2 if blocks else float("inf")
    )
    return [*blocks, *(path for path, size in others.items() if path and size >= least)]


def short_policy(decisions: Mapping[str, Wrap | Place], leaves: Collection[str]) -> Policy:
    """Like paths become one pattern, after any exceptions, if it matches no other node over `leaves`."""
    nodes = {".".join(parts) for leaf in leaves for parts in prefixes(split(leaf))}
    folded: dict[str, Wrap | Place] = {}
    for paths in grouped(decisions, pattern):
        wildcard = pattern(paths[0])
        common, count = Counter(decisions[path] for path in paths).most_common(1)[0]
        if count > 1 and {node for node in nodes if matches(wildcard, node)} == set(paths):
            folded |= {path: decisions[path] for path in paths if decisions[path] != common}
            folded[wildcard] = common
        else:
            folded |= {path: decisions[path] for path in paths}
    return path_policy(folded)


_EXPOSED = 0.03  # of a collective that compute could hide, so that the lesser of two hidden ones wins
_KEPT_BY_REMAT = 0.1  # of a unit's saved activations


@dataclass(frozen=True)
class Proposal:
    """Estimates, which leave out the memory that comes and goes within a unit."""

    wraps: tuple[tuple[str, Wrap], ...]
    seconds: float
    nbytes: float


@dataclass(frozen=True)
class Alternative:
    wrap: Wrap
    seconds: float
    nbytes: float


@dataclass
class UnitCosts:
    path: str
    weights: list[Weight] = field(default_factory=list)
    forward: float = 0.0
    saved: float = 0.0


def upkeep(weight: Weight, data_axes: Sequence[int], prices: Prices) -> float:
    """Roughly the seconds that a parameter costs in a fully sharded unit, latency aside."""
    traffic = weight.gathered + weight.trained * weight.stored
    moving = prices.exchange("all_gather", traffic, data_axes) - prices.exchange("all_gather", 0, data_axes)
    updating = _update_bytes(weight) / prices.mesh.count(data_axes)
    return (1 - prices.hardware.overlap / 2) * moving + prices.hardware.compute(0, 4, updating)


def _update_bytes(weight: Weight) -> float:
    return weight.trained * (3 * weight.stored + 2 * weight.state)


class Storage:
    """The ways to store the units at `paths`, and the root."""

    def __init__(
        self, survey: Survey, paths: Sequence[str], data_axes: tuple[int, ...], prices: Prices
    ) -> None:
        self._survey, self._data_axes, self._prices = survey, data_axes, prices
        units = {path: UnitCosts(path) for path in ("", *paths)}
        for weight in survey.weights.values():
            units[enclosing(weight.path, units) or ""].weights.append(weight)
        for path, activity in survey.activities.items():
            unit = units[enclosing(path, units) or ""]
            unit.forward += activity.seconds
            unit.saved += activity.saved
        self._single = not paths
        self._alike = grouped(units.values(), lambda u: (pattern(u.path), sum(w.stored for w in u.weights)))
        self._ways = [list(self._ways_of(group)) for group in self._alike]
        self.largest = max(sum(weight.stored for weight in unit.weights) for unit in units.values())

    def fastest(self, budget: float | None, clock: Clock) -> list[Proposal]:
        """The knapsack's answer, and those that treat all units alike."""
        found = [self._solved(budget, clock)]
        for wrap in dict.fromkeys(way.wrap for ways in self._ways for way in ways):
            if not wrap.remat:
                found.append(
                    self._each([next((w for w in ways if w.wrap == wrap), ways[0]) for ways in self._ways])
                )
        return [p for p in found if p is not None and (budget is None or p.nbytes <= budget)]

    def leanest(self, remat: bool) -> Proposal:
        allowed = ([way for way in ways if remat or not way.wrap.remat] for ways in self._ways)
        return self._each([min(ways, key=lambda way: way.nbytes) for ways in allowed])

    def _each(self, picks: Sequence[Alternative]) -> Proposal:
        return self._proposal([[way] * len(group) for way, group in zip(picks, self._alike, strict=True)])

    def _solved(self, budget: float | None, clock: Clock) -> Proposal | None:
        model = Model()
        counts = [
            {model.variable(way.seconds, len(group), integral=True): way for way in ways}
            for group, ways in zip(self._alike, self._ways, strict=True)
        ]
        for group, variables in zip(self._alike, counts, strict=True):
            model.require(((variable, 1) for variable in variables), len(group), len(group))
        if budget is not None:
            scale = max(abs(budget), 1)
            terms = ((v, way.nbytes / scale) for variables in counts for v, way in variables.items())
            model.require(terms, high=budget / scale)
        if (solution := model.solve(clock)) is None:
            return None
        picks = [
            [way for v, way in variables.items() for _ in range(round(solution[v]))] for variables in counts
        ]
        # The early blocks hold their memory longest, so they get the lean ways.
        return self._proposal([sorted(ways, key=lambda way: way.nbytes) for ways in picks])

    def _proposal(self, picks: Sequence[Sequence[Alternative]]) -> Proposal:
        pairs = [
            pair
            for group, ways in zip(self._alike, picks, strict=True)
            for pair in zip(group, ways, strict=True)
        ]
        return Proposal(
            tuple((unit.path, way.wrap) for unit, way in pairs),
            self._survey.seconds + sum(way.seconds for _, way in pairs),
            sum(way.nbytes for _, way in pairs),
        )

    def _ways_of(self, group: Sequence[UnitCosts]) -> Iterator[Alternative]:
        mesh, unit = self._prices.mesh, group[len(group) // 2]
        wide = [axis for axis in self._data_axes if mesh.sizes[axis] > 1]
        overs = [over for n in range(len(wide), 0, -1) for over in itertools.combinations(wide, n)]
        strategies: list[WrapStrategy] = ["full_shard"]
        if unit.path and self._survey.trains:  # the root stays gathered in any case
            strategies.append("shard_grad_op")
        choices: list[tuple[WrapStrategy, tuple[int, ...]]] = [
            *itertools.product(strategies, overs),
            ("no_shard", ()),
        ]
        remats = (False, True) if unit.path and unit.saved else (False,)
        for (strategy, over), remat in itertools.product(choices, remats):
            names = None if len(over) in (0, len(wide)) else mesh.named(over)
            wrap = Wrap(strategy, names[0] if names and len(names) == 1 else names, remat=remat)
            yield Alternative(wrap, self._seconds(unit, wrap, over), self._nbytes(unit, wrap, over))

    def _seconds(self, unit: UnitCosts, wrap: Wrap, over: tuple[int, ...]) -> float:
        prices, gather, back, updating = self._prices, 0.0, 0.0, 0.0
        for weights, own, replicas in self._by_axes(unit, over):
            ranks, gradients = prices.mesh.count(own), sum(w.stored for w in weights if w.trained)
            if gathered := sum(weight.gathered for weight in weights):
                gather += prices.exchange("all_gather", gathered, own)
            if gradients:
                back += prices.exchange("reduce_scatter", gradients, own)
                back += prices.exchange("all_reduce", gradients / ranks, replicas)
            updating += prices.hardware.compute(0, 4, sum(map(_update_bytes, weights)) / ranks)
        back += gather if wrap.strategy == "full_shard" and unit.path and self._survey.trains else 0.0
        cover = 0.0 if self._single else unit.forward
        hidden = min(gather, cover) + min(back, (2 + wrap.remat) * cover)
        exposed = gather + back - hidden * prices.hardware.overlap * (1 - _EXPOSED)
        return exposed + updating + wrap.remat * unit.forward

    def _nbytes(self, unit: UnitCosts, wrap: Wrap, over: tuple[int, ...]) -> float:
        stored = sum(
            sum(weight.stored + weight.state for weight in weights) / self._prices.mesh.count(own)
            for weights, own, _ in self._by_axes(unit, over)
        )
        kept = sum(weight.gathered for weight in unit.weights) if wrap.strategy == "shard_grad_op" else 0
        return stored + kept + unit.saved * (_KEPT_BY_REMAT if wrap.remat else 1)

    def _by_axes(
        self, unit: UnitCosts, over: tuple[int, ...]
    ) -> Iterator[tuple[Sequence[Weight], list[int], list[int]]]:
        """Yields groups of the unit's weights, with the axes that it shards them over and their replicas'."""
        for weights in grouped(unit.weights, lambda w: frozenset(w.placed).intersection(self._data_axes)):
            free = [axis for axis in self._data_axes if axis not in weights[0].placed]
            yield weights, [a for a in free if a in over], [a for a in free if a not in over]
