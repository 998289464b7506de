"""Cuts a rule's strategies into concrete options on one axis, and says which can go together on a mesh."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from torch.distributed.tensor import Partial, Replicate, Shard

from fshard.errors import RuleError
from fshard.errors.arguments import checks_arguments
from fshard.ir import WHOLE, Cut, Pending, Split, State, spell
from fshard.ir.sizes import gcd
from fshard.rules.base import EvenStrategy, Factor, Handler, OpInfo, Rule, Spec, Strategy, results, spell_call

_KINDS = ("sum", "avg", "max", "min", "product")


@dataclass(frozen=True)
class Option:
    """A strategy whose index has been cut: the state of each tensor in and out, on one axis."""

    inputs: tuple[State, ...]
    outputs: tuple[State, ...]
    handler: Handler | None = None
    fresh: bool = False  # the cut is the even one, and no tensor suggested it
    even: bool = False  # it is of an `EvenStrategy`


@dataclass(frozen=True)
class CheckedStrategy:
    """A valid strategy. Every split entry is a `Factor` of one index, which has `size` values."""

    strategy: Strategy
    entries: tuple[State | Factor, ...]  # inputs, then outputs
    size: int | None  # None if nothing is split
    lengths: Mapping[int, int] | None = None  # of an `EvenStrategy`'s split entries, by position

    def bind(self, cut: Cut, fresh: bool = False) -> Option:
        own = {k: Cut.even(length, cut.ranks) for k, length in (self.lengths or {}).items()}
        states = tuple(
            Split(e.dim, own.get(k, cut).tile(e.outer, e.inner)) if isinstance(e, Factor) else e
            for k, e in enumerate(self.entries)
        )
        count = len(self.strategy.inputs)
        return Option(states[:count], states[count:], self.strategy.handler, fresh, bool(own))

    def cuts(self, splits: Sequence[Sequence[Split]]) -> Iterator[Cut]:
        """Yields the cuts of the index that would give some tensor one of its `splits`."""
        for entry, candidates in zip(self.entries, splits, strict=False):
            if isinstance(entry, Factor):
                for split in candidates:
                    if split.dim == entry.dim and (cut := split.cut.untile(entry.outer, entry.inner)):
                        yield cut


@checks_arguments()
def options(
    info: OpInfo,
    rule: Rule,
    ranks: int,
    cuts: Sequence[Sequence[Split]],
    *,
    contiguous: bool,
    fresh: bool = True,
) -> list[Option]:
    """Returns the ways to run the op on an axis of `ranks` ranks, all-replicated first.

    `cuts` has the splits on hand for each input, then optionally those wanted for each output. An
    index with one value is never cut afresh, since that would share no work. Without `fresh`, none is.
    """
    found = [Option((WHOLE,) * len(info.inputs), (WHOLE,) * len(results(info)))]
    for checked in checked_strategies(info, rule):
        if checked.size is None:
            found.append(checked.bind(Cut.even(0, ranks)))
            continue
        any_cut = not contiguous and checked.strategy.handler is None
        known = [cut for cut in dict.fromkeys(checked.cuts(cuts)) if any_cut or cut.contiguous]
        found += [checked.bind(cut) for cut in known]
        if fresh and checked.size > 1 and (even := Cut.even(checked.size, ranks)) not in known:
            found.append(checked.bind(even, fresh=True))
    return list(dict.fromkeys(found))


@checks_arguments()
def compatible(options: Sequence[Option]) -> bool:
    """Returns whether the op can run with these options at once, one on each axis.

    At most one has a handler, and no other axis splits a dimension that the handler's axis splits.
    The reductions pending on any one tensor are of one kind.
    """
    handled = [axis for axis, option in enumerate(options) if option.handler is not None]
    if len(handled) > 1:
        return False
    for states in zip(*(option.inputs + option.outputs for option in options), strict=True):
        if len({state.kind for state in states if isinstance(state, Pending)}) > 1:
            return False
        if handled and isinstance(own := states[handled[0]], Split):
            sharing = [state for state in states if isinstance(state, Split) and state.dim == own.dim]
            if len(sharing) > 1:
                return False
    return True


def checked_strategies(info: OpInfo, rule: Rule) -> list[CheckedStrategy]:
    """Returns the rule's strategies, validated, without those that split an empty dimension."""
    try:
        strategies = list(rule(info))
    except RuleError:
        raise
    except Exception as error:
        raise RuleError(
            f"The rule for {spell_call(info)} raised {error!r}. "
            "A rule takes an OpInfo and returns or yields Strategy objects."
        ) from error
    return [checked for strategy in strategies if (checked := _checked(info, strategy)).size != 0]


def _checked(info: OpInfo, strategy: object) -> CheckedStrategy:
    def malformed(problem: str) -> RuleError:
        return RuleError(f"The rule for {spell_call(info)} gave {strategy!r}. {problem}")

    if not isinstance(strategy, Strategy):
        raise malformed("A rule returns or yields Strategy objects.")
    if strategy.handler is not None and not callable(strategy.handler):
        raise malformed("A handler is a function of (info, axis).")
    entries: list[State | Factor] = []
    sizes: dict[int, int] = {}
    sides = (("inputs", strategy.inputs, info.inputs), ("outputs", strategy.outputs, results(info)))
    for side, given, specs in sides:
        if not isinstance(given, Sequence) or len(given) != len(specs):
            raise malformed(f"Its {side} must be a tuple with one entry for each tensor: {len(specs)} here.")
        for position, (placement, spec) in enumerate(zip(given, specs, strict=True)):
            try:
                entry = _entry(placement, spec)
            except ValueError as error:
                raise malformed(f"{side}[{position}] is {spell(spec.shape, spec.dtype)}: {error}") from None
            if isinstance(entry, Factor):
                sizes[len(entries)] = spec.shape[entry.dim] // (entry.outer * entry.inner)
            entries.append(entry)
    if not sizes or not all(sizes.values()):
        return CheckedStrategy(strategy, tuple(entries), 0 if sizes else None)
    if isinstance(strategy, EvenStrategy):
        return CheckedStrategy(strategy, tuple(entries), next(iter(sizes.values())), sizes)
    size = gcd(*sizes.values())
    widened = (
        Factor(e.dim, e.outer, e.inner * sizes[k] // size) if isinstance(e, Factor) else e
        for k, e in enumerate(entries)
    )
    return CheckedStrategy(strategy, tuple(widened), size)


def _entry(placement: object, spec: Spec) -> State | Factor:
    if isinstance(placement, Replicate):
        return WHOLE
    if isinstance(placement, Partial) and placement.reduce_op in _KINDS:
        return Pending(placement.reduce_op)
    if isinstance(placement, Factor):
        dim, outer, inner = placement.dim, placement.outer, placement.inner
    elif type(placement) is Shard:
        dim, outer, inner = placement.dim, 1, 1
    else:
        raise ValueError(f"{placement!r} is not an entry. Use Shard, Replicate, Partial or Factor.")
    if not all(isinstance(number, Real) for number in (dim, outer, inner)):
        raise ValueError(f"the dim, outer and inner of {placement!r} must be integers.")
    if not -spec.ndim <= dim < spec.ndim:
        raise ValueError(f"it has no dimension {dim}. Name one that it has, or use Replicate().")
    if outer < 1 or inner < 1 or spec.shape[dim] % (outer * inner):
        raise ValueError(f"outer and inner must be positive, and their product must divide dimension {dim}.")
    return Factor(dim % spec.ndim, outer, inner)
