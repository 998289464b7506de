"""What propagation decides for an op, and how it chooses among a rule's options, one axis at a time."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fshard.compat.ops import Target, op_name
from fshard.ir import WHOLE, Layout, MeshShape, Split, State
from fshard.ir.graph import Graph, Op, Value
from fshard.kernels.flex import FLEX_OPS
from fshard.passes.propagate.costs import Operand, cost_of, rank
from fshard.rules import OpInfo, Option, Rule, Spec, compatible, describe, options, rule_for


class Execution(enum.Enum):
    """How a rank runs an op."""

    RULE = enum.auto()  # on its pieces, by one option for each axis
    AS_TRACED = enum.auto()  # unchanged: a fallback, or inside `shard_map`
    IDENTITY = enum.auto()  # not at all: the result is the input, seen in another layout
    FLAT_MAP = enum.auto()  # elementwise, on its range of a flat buffer
    FLAT_REDUCE = enum.auto()  # over its whole range of a flat buffer, leaving the result pending
    FLAT_DIMS = enum.auto()  # a sum of its range over some dimensions, or its range of a broadcast


@dataclass(frozen=True)
class Choice:
    """How an op runs, and the layouts in which it reads its inputs and makes its results."""

    execution: Execution
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]  # one for each of `Op.results`
    options: tuple[Option, ...] = ()

    @property
    def handled(self) -> bool:
        """Whether a strategy's handler runs in place of the op."""
        return any(option.handler for option in self.options)


@dataclass(frozen=True)
class Fallback:
    """An op that had sharded inputs and no rule, so ran replicated."""

    op: Target
    source: str

    def __str__(self) -> str:
        return f"{op_name(self.op)} at {self.source}"


@dataclass(frozen=True)
class Placed:
    """A graph in which ops without a fitting rule are decomposed, with a choice for each op."""

    graph: Graph
    inputs: tuple[Layout, ...]
    choices: Mapping[Op, Choice]
    outputs: tuple[Layout, ...]
    fallbacks: tuple[Fallback, ...]

    def layouts(self) -> dict[Value, Layout]:
        """Returns the layout in which each value is made."""
        layouts = dict(zip(self.graph.inputs, self.inputs, strict=True))
        for op in self.graph.ops:
            layouts.update(zip(op.results, self.choices[op].outputs, strict=True))
        return layouts


def info_of(op: Op) -> OpInfo:
    inputs = [Spec(value.shape, value.dtype) for value in op.inputs]
    outputs = [None if value is None else Spec(value.shape, value.dtype) for value in op.outputs]
    return describe(op.target, op.args, op.kwargs, inputs, outputs)


def whole_option(op: Op) -> Option:
    return Option((WHOLE,) * len(op.inputs), (WHOLE,) * len(op.results))


def choice_of(chosen: Sequence[Option]) -> Choice:
    inputs = tuple(map(Layout, zip(*(option.inputs for option in chosen), strict=True)))
    outputs = tuple(map(Layout, zip(*(option.outputs for option in chosen), strict=True)))
    return Choice(Execution.RULE, inputs, outputs, tuple(chosen))


def with_option(choice: Choice, axis: int, option: Option) -> Choice:
    return choice_of([*choice.options[:axis], option, *choice.options[axis + 1 :]])


@dataclass
class RuleChooser:
    """Chooses among the options of ops' rules. Ops that are alike share one answer."""

    mesh: MeshShape
    user_rules: Mapping[Target, Rule]
    _cache: dict[Any, Choice | None] = field(default_factory=dict)

    def rule(self, op: Op) -> Rule | None:
        return self.user_rules.get(op.target) or rule_for(op.target)

    def replicated(self, op: Op) -> Choice:
        key = (len(op.inputs), len(op.results))
        choice = self._cache.get(key)
        if choice is None:
            choice = self._cache[key] = choice_of([whole_option(op)] * self.mesh.ndim)
        return choice

    def best(
        self,
        op: Op,
        operands: tuple[tuple[Operand, ...], ...],
        reductions: tuple[tuple[int, ...], ...],
        goals: tuple[tuple[Split | None, ...], ...] = (),
    ) -> Choice:
        """Returns the cheapest feasible options. The arguments are those of `rank`, for each axis."""
        key = (op.signature, operands, reductions, goals)
        choice = self._cache.get(key)
        if choice is None:
            chosen = [whole_option(op)] * self.mesh.ndim
            for axis in range(self.mesh.ndim):
                if any(operand.state is not WHOLE for operand in operands[axis]):
                    aims = goals[axis] if goals else ()
                    chosen[axis] = self._cheapest(op, chosen, axis, operands[axis], reductions[axis], aims)
            choice = self._cache[key] = choice_of(chosen)
        return choice

    def _cheapest(
        self,
        op: Op,
        chosen: Sequence[Option],
        axis: int,
        operands: Sequence[Operand],
        reductions: Sequence[int],
        aims: Sequence[Split | None],
    ) -> Option:
        """Returns the best option on one axis. It cuts a dimension afresh only if that could win.

        Even to consider a cut of a symbolic size makes it a condition how many ranks get a piece.
        """
        cuts = [_splits([operand.state, *sorted(operand.moved, key=repr)]) for operand in operands]
        cuts += (_splits([aim]) for aim in aims)
        prices = operands, reductions, self.mesh.sizes[axis], aims
        for fresh in (False, True):
            ranked = rank(self._options(op, axis, cuts, fresh), *prices)
            if op.target in FLEX_OPS and isinstance(lead := operands[0].state, Split):
                ranked = [o for o in ranked if o.inputs[0] == lead] + ranked
            best = next(o for o in ranked if self._feasible(op, chosen, axis, o))
            cost = cost_of(best, *prices)
            is_free = cost is not None and not (cost.traffic or cost.has_handler)
            if is_free or not any(isinstance(operand.state, Split) for operand in operands):
                break
        return best

    def producing(self, op: Op, choice: Choice, axis: int, wanted: tuple[State | None, ...]) -> Choice | None:
        """Returns `choice`, changed on `axis` to make its results as `wanted` from slices of the inputs."""
        key = (op.signature, choice, axis, wanted)
        if key not in self._cache:
            cuts = [_splits([state]) for state in (*(None for _ in op.inputs), *wanted)]
            fitting = (
                option
                for option in self._options(op, axis, cuts, fresh=not any(cuts))
                if (option.handler is None or set(option.inputs) <= {WHOLE})  # so nothing to exchange
                and all(want in (None, state) for want, state in zip(wanted, option.outputs, strict=True))
                and all(state is WHOLE or isinstance(state, Split) for state in option.inputs)
                and self._feasible(op, choice.options, axis, option)
            )
            found = next(fitting, None)
            self._cache[key] = None if found is None else with_option(choice, axis, found)
        return self._cache[key]

    def replaying(self, op: Op, forward: Choice) -> Choice:
        """Runs a fused attention's backward op on the pieces for which `forward` drew its dropout mask."""
        chosen = []
        for axis, state in enumerate(forward.outputs[0].states):
            found = self._options(op, axis, [_splits([state])], fresh=False)
            chosen.append(next(option for option in found if option.inputs[0] == state))
        return choice_of(chosen)

    def _options(self, op: Op, axis: int, cuts: Sequence[Sequence[Split]], fresh: bool) -> list[Option]:
        rule = self.rule(op)
        if rule is None:
            return [whole_option(op)]
        return options(info_of(op), rule, self.mesh.sizes[axis], cuts, contiguous=False, fresh=fresh)

    def _feasible(self, op: Op, chosen: Sequence[Option], axis: int, option: Option) -> bool:
        """Returns whether `option` on `axis` goes together with those chosen for the other axes."""
        together = [*chosen[:axis], option, *chosen[axis + 1 :]]
        if not compatible(together):
            return False
        for states in zip(*((*o.inputs, *o.outputs) for o in together), strict=True):
            by_dim: dict[int, list[tuple[Option, Split]]] = {}
            for owner, state in zip(together, states, strict=True):
                if isinstance(state, Split):
                    by_dim.setdefault(state.dim, []).append((owner, state))
            for sharers in by_dim.values():
                if len(sharers) > 1 and any(owner.handler or owner.fresh for owner, _ in sharers):
                    return False
                if op.target in self.user_rules and not _nested([split for _, split in sharers]):
                    return False
        return True


def _splits(states: Sequence[State | None]) -> list[Split]:
    return [state for state in states if isinstance(state, Split)]


def _nested(splits: Sequence[Split]) -> bool:
    """Returns whether each axis cuts the last one's pieces contiguously, so that a rank holds one range."""
    if not splits[0].cut.contiguous:
        return False
    first, rest = splits[0].cut, splits[1:]
    return not rest or all(
        _nested([Split(split.dim, split.cut.within(first.spans(r))) for split in rest])
        for r in range(first.ranks)
    )
