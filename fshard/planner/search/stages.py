"""Proposes pipelines: deals the units into stages in the order of the trace, and estimates what that costs.

The rest of the search runs unchanged within a stage, on the mesh that its ranks see.
"""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch.distributed.tensor import Shard

from fshard.capture.call import Traced
from fshard.ir import Layout, MeshShape
from fshard.ir.graph import Op, Phase, Value
from fshard.ir.loops import TOTAL, trips_by_section
from fshard.kernels import LINEAR_CROSS_ENTROPY
from fshard.manual import ops as manual
from fshard.manual.linear import SETTLE
from fshard.passes.options import Options
from fshard.passes.propagate.markers import COLLECTIVES
from fshard.passes.stages.orders import ORDERS, end_times
from fshard.planner.search.placements import Placement, assigned
from fshard.planner.search.solver import Clock
from fshard.planner.search.storage import Alternative, Proposal, Storage, UnitCosts
from fshard.planner.search.survey import Prices
from fshard.policy import Stage, Wrap, path_policy
from fshard.policy.decisions import MOST_STAGES, find_axes
from fshard.policy.stages import stage_boundaries

_STAGES_A_RANK = (1, 2, 4)


def stagings(options: Options, traced: Traced, paths: Sequence[str], prices: Prices) -> list["Staging"]:
    """Returns one for each axis along which the units at `paths` could be a pipeline."""
    ops, mesh = traced.trace.graph.ops, options.mesh
    if (microbatches := _microbatches(ops)) < 2:
        return []
    taken = set(_named_axes(options, traced))
    if not (axes := [a for a, name in enumerate(mesh.names) if mesh.sizes[a] > 1 and name not in taken]):
        return []
    work = _work(options, traced, paths, prices)
    found = (Staging(options, prices, axis, microbatches, work) for axis in axes)
    return [staging for staging in found if staging.bubbles]


def _microbatches(ops: Sequence[Op]) -> int:
    """Counts the trips of `accumulate`'s loops, and the backward passes that it left unrolled."""
    trips = trips_by_section(ops)
    if not trips and not any(op.target is SETTLE for op in ops):
        return 1
    sweeps = {op.origin.sweep for op in ops if op.origin.backward and op.origin.section not in trips}
    return sum(trips.values()) + len(sweeps)


def _named_axes(options: Options, traced: Traced) -> Iterator[str]:
    """Yields the axes that the step itself splits values over, or communicates on."""
    if options.data_axes is not None:
        yield from options.mesh.named(find_axes(options.data_axes, options.mesh, "data_axes"))
    for spec in filter(None, (*traced.in_specs, *traced.out_specs)):
        yield from (name for name, placement in spec.axes.items() if isinstance(placement, Shard))
    for op in traced.trace.graph.ops:
        if op.target in (manual.enter, manual.leave, manual.constrain):
            yield from (name for name, dim in zip(*op.args[1:3], strict=True) if dim >= 0)
        elif op.target in COLLECTIVES:
            yield op.arguments["axis"]


@dataclass(frozen=True)
class _Work:
    """The step on one device. The units are in the order of their first use."""

    by_unit: Mapping[str, float]  # the seconds of each, with the ops up to the next one, in both passes
    received: Mapping[str, int]  # the bytes of the activation that each starts from


def _work(options: Options, traced: Traced, paths: Sequence[str], prices: Prices) -> _Work:
    graph, whole = traced.trace.graph, Layout.whole(options.mesh)
    assignment = assigned(options, traced, path_policy(dict.fromkeys(paths, Wrap())))
    owners = {segment: unit.path for unit in assignment.units for segment in unit.segments}
    weights: dict[Value, list[str]] = {  # the units of each weight, and of what is made from weights alone
        x: [owners[at.slot.segment]]
        for x, at in zip(graph.inputs, assignment.inputs, strict=False)
        if at.slot
    }
    trips, prices_of = trips_by_section(graph.ops), dict[Hashable, float]()
    seconds, received, order = dict[str, float](), dict[str, int](), dict[str, int]()
    reached: dict[tuple[int, int], str] = {}  # the unit that each microbatch has got to
    used_at: dict[str, str] = {}  # the unit reached at each one's last use: a tied head doesn't go back
    for op in graph.ops:
        origin, read = op.origin, sorted({unit for x in op.inputs for unit in weights.get(x, ())})
        if origin.phase is Phase.UPDATE or op.target is TOTAL:
            continue
        if not (others := [x.nbytes for x in op.inputs if x not in weights]):
            weights.update(dict.fromkeys(op.results, read) if read else {})
            continue
        key = origin.section, origin.sweep
        for unit in read:
            if origin.backward and unit in used_at and op.target is not LINEAR_CROSS_ENTROPY:
                reached[key] = used_at[unit]
                continue
            if unit not in order:
                order[unit], seconds[unit], received[unit] = len(order), 0.0, max(others)
            used_at[unit] = reached[key] = max(reached.get(key, unit), unit, key=order.__getitem__)
        if op.signature not in prices_of:
            prices_of[op.signature] = prices.op(op, [whole] * len(op.inputs), [whole] * len(op.results))
        if key in reached:
            seconds[reached[key]] += prices_of[op.signature] * trips.get(origin.section, 1)
    return _Work(seconds, received)


@dataclass(frozen=True)
class _StagePrices(Prices):
    """Its mesh has one rank along the stages' axis, but its links are those of the `whole` mesh."""

    whole: MeshShape

    def exchange(self, kind: str, nbytes: float, axes: Sequence[int]) -> float:
        return self.hardware.exchange(kind, nbytes, [a for a in axes if self.mesh.sizes[a] > 1], self.whole)


class Staging:
    """The pipelines along one axis. `options` and `prices` are as within a stage."""

    def __init__(self, options: Options, prices: Prices, axis: int, microbatches: int, work: _Work) -> None:
        mesh, order = options.mesh, ORDERS[options.schedule]
        within = MeshShape(mesh.names, tuple(1 if k == axis else n for k, n in enumerate(mesh.sizes)))
        self.options, self.prices = replace(options, mesh=within), _StagePrices(within, prices.hardware, mesh)
        self.axis, self.ranks, self.microbatches, self.work = axis, mesh.sizes[axis], microbatches, work
        self.bubbles = {  # by the stages on a rank. A microbatch takes three units of time on each
            each: max(end_times(order, self.ranks, each * self.ranks, microbatches).values())
            / (3 * each * microbatches)
            - 1
            for each in _STAGES_A_RANK
            if each * self.ranks <= min(len(work.by_unit), MOST_STAGES)
        }

    @property
    def least_seconds(self) -> float:
        """The step's time if its work were dealt out evenly, and nothing but the bubble were added."""
        mesh = self.prices.whole
        return (
            sum(self.work.by_unit.values()) / mesh.count(range(mesh.ndim)) * (1 + min(self.bubbles.values()))
        )

    def storages(self, placement: Placement, paths: Sequence[str]) -> list[Storage]:
        return [_StagedStorage(self, each, placement, paths) for each in self.bubbles]


class _StagedStorage(Storage):
    """Its estimates are a rank's share, with `each` stages on a rank."""

    def __init__(self, staging: Staging, each: int, placement: Placement, paths: Sequence[str]) -> None:
        ranks, microbatches, work, mesh = (
            staging.ranks,
            staging.microbatches,
            staging.work,
            staging.prices.whole,
        )
        units, seconds = list(work.by_unit), list(work.by_unit.values())
        starts = stage_boundaries(seconds, each * ranks)
        self._dealt = {  # each unit's place in its stage, and that stage
            unit: (offset, stage)
            for stage, (start, stop) in enumerate(itertools.pairwise(starts))
            for offset, unit in enumerate(units[start:stop])
        }
        loads = [sum(seconds[start:stop]) for start, stop in itertools.pairwise(starts)]
        busiest = max(sum(loads[position::ranks]) for position in range(ranks)) / (sum(loads) or 1)
        self._staging, self._share = staging, busiest + staging.bubbles[each] / ranks
        actions = ORDERS[staging.options.schedule](0, ranks, each, microbatches)
        self._under_way = max(itertools.accumulate({"F": 1, "B": -1}.get(a.kind, 0) for a in actions)) / each
        sharers = staging.prices.mesh.count(placement.axes.union(placement.data_axes))
        sends = sum(
            staging.prices.hardware.exchange("send", work.received[units[k]] / sharers, [staging.axis], mesh)
            for k in starts[1:-1]
        )
        self._sending = sends * max(2, microbatches / ranks / 2)  # once there and back, or half hidden
        super().__init__(placement.survey, paths, placement.data_axes, staging.prices)
        for group in self._alike:  # so that every stage gets its share of the lean ways
            group.sort(key=lambda unit: self._dealt.get(unit.path, (0, 0)))

    def fastest(self, budget: float | None, clock: Clock) -> list[Proposal]:
        return super().fastest(budget, clock)[:1]

    def _proposal(self, picks: Sequence[Sequence[Alternative]]) -> Proposal:
        plain, name = super()._proposal(picks), self._staging.options.mesh.names[self._staging.axis]
        dealt = sorted((self._dealt.get(path, (0, 0))[::-1], path, wrap) for path, wrap in plain.wraps)
        wraps = tuple((path, replace(wrap, stage=Stage(name, stage))) for (stage, _), path, wrap in dealt)
        seconds = plain.seconds + self._survey.seconds * (self._share - 1) + self._sending
        return Proposal(wraps, seconds, plain.nbytes)

    def _ways_of(self, group: Sequence[UnitCosts]) -> Iterator[Alternative]:
        """A stage gathers once and reduces once, so it holds whole weights and gradients meanwhile."""
        unit, ranks = group[len(group) // 2], self._staging.ranks
        for way in super()._ways_of([replace(unit, forward=0.0, saved=unit.saved * self._under_way)]):
            if way.wrap.strategy == ("shard_grad_op" if unit.path and self._survey.trains else "full_shard"):
                wrap = replace(way.wrap, strategy="full_shard")
            elif (wrap := way.wrap).strategy != "no_shard":
                continue
            again = wrap.remat * unit.forward * self._staging.microbatches * self._share
            gradients = sum(weight.stored for weight in unit.weights if weight.trained)
            yield Alternative(wrap, way.seconds / ranks + again, (way.nbytes + gradients) / ranks)
