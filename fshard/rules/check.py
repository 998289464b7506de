"""Tests a rule against its op: splits the inputs, runs each rank's call, and compares with the whole."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.compat.ops import Target
from fshard.errors import RuleError
from fshard.errors.arguments import checks_arguments
from fshard.ir import Coords, Cut, Pending, Shape, States, spell
from fshard.ir.graph import map_call, substitute
from fshard.ir.layout import take_spans
from fshard.ir.mesh import held_spans
from fshard.rules.base import (
    Call,
    OpInfo,
    Rule,
    Spec,
    changed,
    describe,
    leaves,
    named,
    output_specs,
    results,
    spec_of,
    spell_call,
    tensors_of,
)
from fshard.rules.bind import CheckedStrategy, Option, checked_strategies, compatible
from fshard.rules.build import aten_set
from fshard.rules.library.layers import is_opaque
from fshard.rules.registry import localize, vacant
from fshard.rules.threads import AXIS, reduce, run_ranks

_DIM_ARGUMENTS = ("dim", "dims", "dim0", "dim1", "dim2", "dimension", "axis", "axes")
_NO_NEGATIVE_DIMS = aten_set("_fft_c2c _fft_r2c _fft_c2r")  # these kernels crash on them
_MAX_PAIRS = 24

_Trial = Sequence[tuple[CheckedStrategy, Cut]]  # one strategy and cut for each axis


@checks_arguments()
def check_rule(op: Target, rule: Rule, /, *args: Any, **kwargs: Any) -> None:
    """Raises `RuleError` unless every strategy that `rule` gives for this call reproduces `op`.

    Ranks are simulated in this process. Splits are even, uneven and empty, pending inputs are made
    of random terms, and arguments that name dimensions are also tried counted from the other end.

    >>> from fshard.rules import einsum_rule
    >>> check_rule(torch.ops.aten.mm.default, einsum_rule("mk,kn->mn"), torch.rand(3, 4), torch.rand(4, 5))
    """
    _check(op, rule, args, kwargs, any_cut=False)


def check_builtin(op: Target, rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Does `check_rule`, and what more is asked of a built-in rule: strided cuts, and two axes at once."""
    _check(op, rule, args, kwargs, any_cut=True)


@torch.no_grad()
def _check(op: Target, rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any], any_cut: bool) -> None:
    if not callable(op) or not callable(rule):
        raise RuleError("check_rule takes an op, its rule, and then the op's arguments.")
    tensors = tensors_of(args, kwargs)
    if any(x.is_meta or hasattr(x, "to_local") for x in tensors):
        raise RuleError("check_rule compares values, so it needs whole, plain tensors that hold data.")
    try:
        result = op(*args, **kwargs)
    except (TypeError, RuntimeError) as error:
        raise RuleError(f"check_rule's args and kwargs don't suit the op {op}: {error}") from error
    expected = [x for x in leaves(result) if x is not None]
    given = describe(op, args, kwargs, [spec_of(x) for x in tensors], output_specs(result))
    for info in (given, *_respellings(given, tensors, expected)):
        found = checked_strategies(info, rule)
        trials: list[_Trial] = [[(checked, cut)] for checked in found for cut in _cuts(checked, any_cut)]
        if any_cut and info is given:
            trials += _pairs(found)
        for trial in trials:
            _try(info, tensors, expected, trial)


def _try(info: OpInfo, tensors: Sequence[Tensor], expected: Sequence[Tensor], trial: _Trial) -> None:
    chosen = [checked.bind(cut) for checked, cut in trial]
    if not compatible(chosen):
        return
    try:
        simulate(info, tensors, expected, chosen, tuple(cut.ranks for _, cut in trial))
    except Exception as error:
        tried = " together with ".join(
            f"{checked.strategy} on {cut.ranks} ranks"
            + (f", its index cut into pieces of {list(cut.sizes) * cut.outer}" if checked.size else "")
            for checked, cut in trial
        )
        problem = str(error) if isinstance(error, MismatchError) else f"a rank raised {error!r}"
        raise RuleError(
            f"The rule for {spell_call(info)} is unsound. With {tried}, {problem}\n"
            "Drop that strategy for such calls, or give it a handler that computes the local result."
        ) from error


def _cuts(checked: CheckedStrategy, any_cut: bool) -> list[Cut]:
    size = checked.size
    if size is None:
        return [Cut.even(0, 2), Cut.even(0, 3)]
    cuts = [Cut.even(size, 2), Cut.even(size, 3), Cut(4, (0, 1, 0, size - 1))]
    if any_cut and checked.strategy.handler is None:
        cuts.append(_dealt(size, 1))
    return list(dict.fromkeys(cuts))


def _dealt(size: int, run: int) -> Cut:
    """Returns a cut in which two ranks take turns, the second one first."""
    return Cut.of(2, (((1 + index // run) % 2, 1) for index in range(size)))


def _pairs(found: Sequence[CheckedStrategy]) -> Iterator[_Trial]:
    pairs = list(itertools.combinations_with_replacement(found, 2))
    for first, second in random.Random(0).sample(pairs, min(len(pairs), _MAX_PAIRS)):
        size, other = first.size or 0, second.size or 0
        one = Cut(2, (1, size - 1)) if size else Cut.even(0, 2)
        two = Cut.even(other, 2) if second.strategy.handler else _dealt(other, 2)
        yield [(first, one), (second, two)]


def _respellings(info: OpInfo, tensors: Sequence[Tensor], expected: Sequence[Tensor]) -> Iterator[OpInfo]:
    """Yields the call with its dimensions counted from the other end, if the result is then the same."""
    if info.op in _NO_NEGATIVE_DIMS:
        return
    dims = {name: value for name, value in named(info).items() if name in _DIM_ARGUMENTS}
    for ndim in dict.fromkeys(spec.ndim for spec in (*info.inputs[:1], *info.outputs[:1]) if spec):
        changes = {name: _respell(value, ndim) for name, value in dims.items()}
        if changes != dims and _gives(call := changed(info, **changes), tensors, expected):
            yield describe(*call, info.inputs, info.outputs)
            return


def _respell(value: object, ndim: int) -> object:
    if isinstance(value, (list, tuple)):
        return [_respell(dim, ndim) for dim in value]
    if isinstance(value, int):
        return value + ndim if value < 0 else value - ndim
    return value


def _gives(call: Call, tensors: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    op, args, kwargs = call
    args, kwargs = substitute(args, kwargs, Spec, tensors)
    try:
        got = [x for x in leaves(op(*args, **kwargs)) if x is not None]
        torch.testing.assert_close(got, list(expected), equal_nan=True)
    except Exception:  # an op may refuse negative dimensions in any way that it likes
        return False
    return True


# One trial


class MismatchError(Exception):
    """The ranks' results don't add up to the whole op's."""


def simulate(
    info: OpInfo,
    tensors: Sequence[Tensor],
    expected: Sequence[Tensor],
    chosen: Sequence[Option],
    sizes: Shape,
) -> None:
    """Raises unless running the op on a mesh of `sizes`, with an option on each axis, gives `expected`."""
    ranks = list(itertools.product(*map(range, sizes)))
    inputs = list(zip(*(option.inputs for option in chosen), strict=True))
    outputs = list(zip(*(option.outputs for option in chosen), strict=True))
    generator = torch.Generator().manual_seed(0)
    dealt = [_deal(x, states, sizes, generator) for x, states in zip(tensors, inputs, strict=True)]

    def on_rank(coords: Coords) -> list[Tensor]:
        def held(specs: Sequence[Spec], layouts: Sequence[States]) -> list[Spec]:
            pairs = zip(specs, layouts, strict=True)
            return [Spec(s.shape, s.dtype, held_spans(s.shape, states, coords)) for s, states in pairs]

        made = iter(held(results(info), outputs))
        specs = [None if spec is None else next(made) for spec in info.outputs]
        pieces = [by_rank[coords] for by_rank in dealt]
        local = describe(info.op, info.args, info.kwargs, held(info.inputs, inputs), specs, pieces)
        return _run(local, pieces, chosen, [x.device for x in expected])

    handled = [axis for axis, option in enumerate(chosen) if option.handler]
    got = run_ranks(on_rank, ranks, handled[0]) if handled else {coords: on_rank(coords) for coords in ranks}
    inexact = [x.dtype for x in (*tensors, *expected) if x.is_floating_point() or x.is_complex()]
    precision = max((torch.finfo(dtype).eps for dtype in inexact), default=0.0)
    for k, (spec, whole, states) in enumerate(zip(results(info), expected, outputs, strict=True)):
        if not is_opaque(info, spec):
            _compare(f"output {k}", {coords: got[coords][k] for coords in ranks}, whole, states, precision)


def _run(
    info: OpInfo, pieces: Sequence[Tensor], chosen: Sequence[Option], devices: Sequence[torch.device]
) -> list[Tensor]:
    fills = vacant(info, chosen)
    if fills is not None:
        blanks = zip(results(info), fills, devices, strict=True)
        return [torch.full(s.local_shape, fill, dtype=s.dtype, device=device) for s, fill, device in blanks]
    handler = next((option.handler for option in chosen if option.handler), None)
    if handler:
        before = [piece.clone() for piece in pieces]
        result = handler(info, AXIS)
        for k, (old, new) in enumerate(zip(before, pieces, strict=True)):
            if not torch.isclose(old, new, rtol=0, atol=0, equal_nan=True).all():
                raise MismatchError(f"the handler changed input {k}, which later ops may still read")
    else:
        op, args, kwargs = localize(info)
        piece_of = dict(zip(info.inputs, pieces, strict=True))
        local_args, local_kwargs = map_call(args, kwargs, Spec, piece_of.__getitem__)
        result = op(*local_args, **local_kwargs)
    parts = list(leaves(result))
    if len(parts) != len(info.outputs):
        raise MismatchError(f"a rank returned {len(parts)} values instead of {len(info.outputs)}")
    found = []
    for k, (part, spec) in enumerate(zip(parts, info.outputs, strict=True)):
        if spec is None:
            continue
        if part is None or (tuple(part.shape), part.dtype) != (spec.local_shape, spec.dtype):
            what = "no tensor" if part is None else spell(tuple(part.shape), part.dtype)
            raise MismatchError(f"a rank's output {k} is {what}, not {spell(spec.local_shape, spec.dtype)}")
        found.append(part)
    return found


def _deal(x: Tensor, states: States, sizes: Shape, generator: torch.Generator) -> dict[Coords, Tensor]:
    wholes: dict[Coords, Tensor] = {(): x}
    for state, size in zip(states, sizes, strict=True):
        wholes = {
            (*coords, rank): part
            for coords, whole in wholes.items()
            for rank, part in enumerate(
                _terms(whole, state.kind, size, generator) if isinstance(state, Pending) else [whole] * size
            )
        }
    return {
        coords: take_spans(x.clone(), held_spans(tuple(x.shape), states, coords))
        for coords, x in wholes.items()
    }


def _terms(x: Tensor, kind: str, count: int, generator: torch.Generator) -> list[Tensor]:
    """Returns random tensors whose reduction is `x`."""

    def draw(low: int, high: int) -> Tensor:
        return torch.randint(low, high, x.shape, generator=generator).to(x.device)

    def noise() -> Tensor:
        inexact = x.is_floating_point() or x.is_complex()
        return (draw(-12, 13) / 8 if inexact else draw(-3, 4)).to(x.dtype)

    if kind in ("sum", "avg"):
        others = [noise() for _ in range(count - 1)]
        return [(x * count if kind == "avg" else x) - reduce(others, "sum"), *others]
    owner = draw(0, count)
    if kind == "product":
        return [torch.where(owner == rank, x, torch.ones_like(x)) for rank in range(count)]
    worse = torch.minimum if kind == "max" else torch.maximum
    return [torch.where(owner == rank, x, worse(x, noise())) for rank in range(count)]


def _compare(
    name: str, pieces: dict[Coords, Tensor], whole: Tensor, states: States, precision: float
) -> None:
    pending = {axis: state.kind for axis, state in enumerate(states) if isinstance(state, Pending)}
    groups: dict[Coords, list[Tensor]] = {}
    for coords, piece in pieces.items():
        first = tuple(0 if axis in pending else k for axis, k in enumerate(coords))
        groups.setdefault(first, []).append(piece)
    for coords, parts in groups.items():
        got = reduce(parts, next(iter(pending.values()), "sum"))
        want = take_spans(whole, held_spans(tuple(whole.shape), states, coords))
        if torch.equal(got, want):
            continue
        tolerance = _tolerance(precision, [want, *parts])
        try:
            torch.testing.assert_close(got, want, rtol=0, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            where = "once reduced" if pending else f"on rank {', '.join(map(str, coords))}"
            raise MismatchError(f"{name} differs from the whole op's {where}. {error}") from None


def _tolerance(precision: float, values: Sequence[Tensor]) -> float:
    """Returns the room for rounding in sums taken in another order, from the largest finite value."""
    if not (values[0].is_floating_point() or values[0].is_complex()):
        return 0.0
    magnitudes = [
        (x if x.is_complex() else x.double()).abs().nan_to_num(0.0, 0.0).max().item() for x in values
    ]
    return math.pow(precision, 0.6) * max(math.pow(precision, 0.2), *magnitudes)
