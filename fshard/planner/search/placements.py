"""Finds which dimension of each parameter each mesh axis splits, by an integer program."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch.distributed.tensor import Shard

from fshard.capture.call import Traced
from fshard.compat.ops import is_view
from fshard.errors import FshardError
from fshard.ir import WHOLE, Layout, Pending, Place, Slot, Split, State
from fshard.ir.graph import Value
from fshard.ir.layout import moves_between
from fshard.passes.folding import Folded, fold, layers_among
from fshard.passes.options import Options
from fshard.passes.pipeline import assign_call, job_of, place
from fshard.passes.propagate import Placed
from fshard.passes.propagate.experts import routed_weights
from fshard.planner.search.classes import Classes, OpClass, Terminal, states_of
from fshard.planner.search.solver import Clock, Model
from fshard.planner.search.storage import upkeep
from fshard.planner.search.survey import Prices, Survey
from fshard.policy import Assignment, Policy, Wrap, path_policy
from fshard.policy.decisions import find_axes
from fshard.rules import Option, is_elementwise

_NUISANCE = 1e-7  # seconds, so that nothing is split or moved for no gain

Transfers = dict[tuple[State, State], int]
"""For one producer and one reader: a variable for each pair of states, which is 1 if they take that pair."""


def best_dims(
    classes: Classes, axis: int, prices: Prices, upkeep: Callable[[Slot], float], rent: float, clock: Clock
) -> dict[Slot, int]:
    """The dimension to split, for the parameters that gain from it.

    Args:
        upkeep: The seconds that it takes to store, gather, reduce and update an unsplit parameter.
        rent: The seconds that a byte of forward activations is taken to cost.
    """
    program = _PlacementProblem(classes, axis, prices)
    for found in classes.by_key.values():
        program.add_class(found, sum(map(upkeep, found.slots)), rent)
    alike: Counter[tuple[Terminal, tuple[Terminal, ...]]] = Counter()
    examples: dict[tuple[Terminal, tuple[Terminal, ...]], Value] = {}
    for value, readers in classes.readers.items():
        if value in classes.makers:
            alike[classes.makers[value], tuple(readers)] += classes.times[value]
            examples.setdefault((classes.makers[value], tuple(readers)), value)
    for key, count in alike.items():
        program.add_value(examples[key], *key, count)
    solution = program.model.solve(clock)
    return {
        slot: state.dim
        for found, variables in program.picks.items()
        for option, variable in zip(found.options, variables, strict=True)
        if found.slots
        and solution
        and solution[variable] > 0.5
        and isinstance(state := option.outputs[0], Split)
        for slot in found.slots
    }


class _PlacementProblem:
    def __init__(self, classes: Classes, axis: int, prices: Prices) -> None:
        self._classes, self._axis, self._prices = classes, axis, prices
        self.model = Model()
        self.picks: dict[OpClass, list[int]] = {}
        self._transfers: dict[tuple[Terminal, Terminal], Transfers] = {}

    def add_class(self, found: OpClass, upkeep: float, rent: float) -> None:
        costs = [
            upkeep * _share(option.outputs[0]) + found.count * self._op_cost(found, option, rent)
            for option in found.options
        ]
        self.picks[found] = [
            self.model.variable(cost - costs[0] + _NUISANCE * bool(k), integral=True)
            for k, cost in enumerate(costs)
        ]
        self.model.require(((variable, 1) for variable in self.picks[found]), 1, 1)

    def _op_cost(self, found: OpClass, option: Option, rent: float) -> float:
        if (op := found.op) is None:
            return 0.0
        states, prices = (*option.inputs, *option.outputs), self._prices
        layouts = [layout.on(self._axis, state) for layout, state in zip(found.layouts, states, strict=True)]
        inputs, outputs = layouts[: len(op.inputs)], layouts[len(op.inputs) :]
        cost = prices.op(op, inputs, outputs)
        if not op.origin.backward and not is_view(op.target):
            cost += rent * sum(
                v.nbytes * prices.share(v, at) for v, at in zip(op.results, outputs, strict=True)
            )
        return cost + bool(option.handler) * prices.hardware.op_overhead

    def add_value(self, value: Value, maker: Terminal, readers: tuple[Terminal, ...], count: int) -> None:
        """Readers that need the same move share it."""
        elsewhere = Layout(self._classes.layouts[value].states).on(self._axis, WHOLE)
        nbytes = value.nbytes * self._prices.share(value, elsewhere)
        needs: defaultdict[tuple[State, State], list[int]] = defaultdict(list)
        for reader in readers:
            for pair, variable in self._between(maker, reader).items():
                needs[pair].append(variable)
        for (have, want), variables in needs.items():
            cost = count * self._move_cost(have, want, nbytes)
            if cost and len(variables) == 1:
                self.model.costs[variables[0]] += cost
            elif cost:
                moved = self.model.variable(cost)
                for variable in variables:
                    self.model.require([(moved, 1), (variable, -1)], low=0)

    def _move_cost(self, have: State, want: State, nbytes: float) -> float:
        cost = 0.0
        for move in moves_between(Layout((have,)), Layout((want,))):
            size = nbytes * (_share(have) if move.kind == "all_to_all" else 1)
            cost += _NUISANCE if move.local else self._prices.exchange(move.kind, size, [self._axis])
        return cost

    def _between(self, maker: Terminal, reader: Terminal) -> Transfers:
        if (maker, reader) in self._transfers:
            return self._transfers[maker, reader]
        made = self._by_state(maker, lambda option: option.outputs)
        read = self._by_state(reader, lambda option: option.inputs)
        op = reader[0].op
        passes = op is not None and (is_view(op.target) or is_elementwise(op.target))
        transfers = self._transfers[maker, reader] = {
            (have, want): self.model.variable()
            for have in states_of(maker)
            for want in read
            if _allowed(have, want, follows=passes and have in read)
        }
        for side, picks in enumerate((made, read)):
            for state, variables in picks.items():
                through = [(variable, 1.0) for pair, variable in transfers.items() if pair[side] == state]
                self.model.require([*through, *((variable, -1.0) for variable in variables)], 0, 0)
        return transfers

    def _by_state(
        self, port: Terminal, side: Callable[[Option], tuple[State, ...]]
    ) -> Mapping[State, list[int]]:
        picks: dict[State, list[int]] = {}
        for option, variable in zip(port[0].options, self.picks[port[0]], strict=True):
            picks.setdefault(side(option)[port[1]], []).append(variable)
        return picks


def _allowed(have: State, want: State, follows: bool) -> bool:
    """Propagation keeps a split wherever an op `follows` it, and gathers nothing to make a pending sum."""
    if have == want:
        return True
    if isinstance(want, Pending):
        return have is WHOLE
    return not (follows and isinstance(have, Split))


def _share(state: State) -> float:
    return state.cut.count(0) / (state.cut.length or 1) if isinstance(state, Split) else 1.0


@dataclass(frozen=True, eq=False)
class Placement:
    """Some `Place` decisions, propagated through the step."""

    places: Mapping[str, Place]
    axes: frozenset[int]  # that they name
    data_axes: tuple[int, ...]
    folded: Folded
    placed: Placed  # of the folded job
    survey: Survey


def assigned(options: Options, traced: Traced, policy: Policy) -> Assignment:
    return assign_call(replace(options, policy=policy), traced, [None] * len(traced.signature.leaves))


class Explorer:
    def __init__(self, options: Options, traced: Traced, prices: Prices, clock: Clock) -> None:
        self._options, self._traced, self._prices, self._clock = options, traced, prices, clock
        mesh = options.mesh
        fixed = () if options.data_axes is None else find_axes(options.data_axes, mesh, "data_axes")
        self._free = [
            axis for axis in reversed(range(mesh.ndim)) if mesh.sizes[axis] > 1 and axis not in fixed
        ]
        plain = assigned(options, traced, path_policy({}))
        paths = [
            leaf.path for leaf, role in zip(traced.signature.leaves, plain.roles, strict=True) if role == ""
        ]
        self._layers = dict.fromkeys((layer for layer in layers_among(paths) if layer not in paths), Wrap())
        # A quantized weight is placed as a whole, by way of its part of the same shape if it has one.
        self._wholes = {
            leaf.path: leaf.part_of.path if leaf.shape == leaf.part_of.shape else None
            for leaf in traced.signature.leaves
            if leaf.part_of
        }
        self.unplaced = self._propagated({}, frozenset())
        self._seen: list[Mapping[str, Place]] = [{}]

    def extensions(self, base: Placement, lean: bool) -> list[Placement]:
        """`base` with one more axis that splits the model. If `lean`, memory counts for more than time."""
        found = []
        for axis in itertools.filterfalse(base.axes.__contains__, self._free):
            if self._clock.stops():
                break
            places = self._solved(base, axis, lean)
            if places != base.places and places not in self._seen:
                self._seen.append(places)
                try:
                    found.append(self._propagated(places, base.axes | {axis}))
                except FshardError:  # the step's own specs or rules refuse it, but not the unplaced plan
                    continue
        return found

    def of_experts(self) -> list[Placement]:
        """The routed weights split by expert, on each axis in turn. That is no option of any rule's."""
        graph, leaves, mesh = self._traced.trace.graph, self._traced.signature.leaves, self._options.mesh
        routed, known = (
            routed_weights(graph),
            {weight.path for weight in self.unplaced.survey.weights.values()},
        )
        paths = [leaf.path for leaf, x in zip(leaves, graph.inputs, strict=False) if x in routed]
        found = []
        for axis, name in enumerate(mesh.names):
            places = {path: Place(**{name: Shard(0)}) for path in paths if path in known}
            if places and mesh.sizes[axis] > 1 and not self._clock.stops():
                with contextlib.suppress(FshardError):  # the step's own specs or rules refuse it
                    found.append(self._propagated(places, frozenset({axis})))
        return found

    def _solved(self, base: Placement, axis: int, lean: bool) -> dict[str, Place]:
        mesh, survey = self._options.mesh, base.survey
        data_axes = [other for other in base.data_axes if other != axis]
        held = sum(w.stored + w.state for w in survey.weights.values()) / mesh.count(data_axes)
        held += sum(activity.saved for activity in survey.activities.values())
        rent = 100 * survey.seconds / max(held, 1) if lean else 0.0

        def cost(slot: Slot) -> float:
            weight = survey.weights[slot]
            room = weight.gathered + (weight.stored + weight.state) / mesh.count(data_axes)
            return upkeep(weight, data_axes, self._prices) + rent * room

        classes = Classes(
            base.placed, base.folded, survey.weights, axis, mesh.sizes[axis], self._options.rules
        )
        dims = best_dims(classes, axis, self._prices, cost, rent, self._clock)
        places = dict(base.places)
        for slot, dim in dims.items():
            if (path := self._wholes.get(own := survey.weights[slot].path, own)) is None:
                continue
            places[path] = Place(**places.get(path, Place()).axes | {mesh.names[axis]: Shard(dim)})
        return places

    def _propagated(self, places: Mapping[str, Place], axes: frozenset[int]) -> Placement:
        """Each layer is made a unit, whatever it will be in the end, so that the step folds."""
        options, traced = self._options, self._traced
        assignment = assigned(options, traced, path_policy({**self._layers, **places}))
        folded = fold(job_of(options, traced, assignment))
        placed = place(options, folded.job)
        survey = Survey(traced, assignment, folded, placed, self._prices)
        return Placement(places, axes, assignment.data_axes, folded, placed, survey)
