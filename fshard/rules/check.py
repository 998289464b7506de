"""Testing a rule against the op that it describes."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.errors import RuleError
from fshard.graph import Target, substitute
from fshard.layout import Cut
from fshard.rules.base import OpInfo, Rule, Spec
from fshard.rules.bind import Template, compatible, templates
from fshard.rules.build import table
from fshard.rules.call import (
    Call,
    changed,
    describe,
    leaves,
    named,
    output_specs,
    spec_of,
    spell_call,
    tensors_of,
)
from fshard.rules.simulate import MismatchError, simulate

_DIM_ARGUMENTS = ("dim", "dims", "dim0", "dim1", "dim2", "dimension", "axis", "axes")
_NO_NEGATIVE_DIMS = table({"_fft_c2c _fft_r2c _fft_c2r": None})  # these kernels crash on them
_MAX_PAIRS = 24

Trial = Sequence[tuple[Template, Cut]]  # one strategy and cut for each axis


def check_rule(op: Target, rule: Rule, /, *args: Any, **kwargs: Any) -> None:
    """Raise `RuleError` unless every strategy that `rule` gives for this call reproduces `op`.

    Ranks are simulated in this process. Splits are even, uneven and empty, pending inputs are made
    of random terms, and arguments that name dimensions are also tried counted from the other end.

    >>> from fshard.rules import einsum_rule
    >>> check_rule(torch.ops.aten.mm.default, einsum_rule("mk,kn->mn"), torch.rand(3, 4), torch.rand(4, 5))
    """
    _check(op, rule, args, kwargs, any_cut=False)


def check_builtin(op: Target, rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """`check_rule`, and what more is asked of a built-in rule: strided cuts, and two axes at once."""
    _check(op, rule, args, kwargs, any_cut=True)


@torch.no_grad()
def _check(op: Target, rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any], any_cut: bool) -> None:
    if not callable(op) or not callable(rule):
        raise RuleError("check_rule takes an op, its rule, and then the op's arguments.")
    tensors = tensors_of(args, kwargs)
    if any(x.is_meta or hasattr(x, "to_local") for x in tensors):
        raise RuleError("check_rule compares values, so it needs whole, plain tensors that hold data.")
    result = op(*args, **kwargs)
    expected = [x for x in leaves(result) if x is not None]
    given = describe(op, args, kwargs, [spec_of(x) for x in tensors], output_specs(result))
    for info in (given, *_respellings(given, tensors, expected)):
        found = templates(info, rule)
        trials: list[Trial] = [[(template, cut)] for template in found for cut in _cuts(template, any_cut)]
        if any_cut and info is given:
            trials += _pairs(found)
        for trial in trials:
            _try(info, tensors, expected, trial)


def _try(info: OpInfo, tensors: Sequence[Tensor], expected: Sequence[Tensor], trial: Trial) -> None:
    chosen = [template.bind(cut) for template, cut in trial]
    if not compatible(chosen):
        return
    try:
        simulate(info, tensors, expected, chosen, tuple(cut.ranks for _, cut in trial))
    except Exception as error:
        tried = " together with ".join(
            f"{template.strategy} on {cut.ranks} ranks"
            + (f", its index cut into pieces of {list(cut.sizes) * cut.outer}" if template.size else "")
            for template, cut in trial
        )
        problem = str(error) if isinstance(error, MismatchError) else f"a rank raised {error!r}"
        raise RuleError(
            f"The rule for {spell_call(info)} is unsound. With {tried}, {problem}\n"
            "Drop that strategy for such calls, or give it a handler that computes the local result."
        ) from error


def _cuts(template: Template, any_cut: bool) -> list[Cut]:
    size = template.size
    if size is None:
        return [Cut.even(0, 2), Cut.even(0, 3)]
    cuts = [Cut.even(size, 2), Cut.even(size, 3), Cut(4, (0, 1, 0, size - 1))]
    if any_cut and template.strategy.handler is None:
        cuts.append(_dealt(size, 1))
    return list(dict.fromkeys(cuts))


def _dealt(size: int, run: int) -> Cut:
    """Two ranks take turns, the second one first."""
    return Cut.of(2, (((1 + index // run) % 2, 1) for index in range(size)))


def _pairs(found: Sequence[Template]) -> Iterator[Trial]:
    pairs = list(itertools.combinations_with_replacement(found, 2))
    for first, second in random.Random(0).sample(pairs, min(len(pairs), _MAX_PAIRS)):
        size, other = first.size or 0, second.size or 0
        one = Cut(2, (1, size - 1)) if size else Cut.even(0, 2)
        two = Cut.even(other, 2) if second.strategy.handler else _dealt(other, 2)
        yield [(first, one), (second, two)]


def _respellings(info: OpInfo, tensors: Sequence[Tensor], expected: Sequence[Tensor]) -> Iterator[OpInfo]:
    """The call with its dimensions counted from the other end, if the op then gives the same result."""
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
