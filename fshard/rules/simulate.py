"""One op on a simulated mesh: deal out its inputs, run each rank, and compare with the whole op."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fshard.graph import map_call
from fshard.layout import Coords, Pending, Shape, States, spell
from fshard.layout.pieces import take_spans
from fshard.layout.states import held_spans
from fshard.rules.base import OpInfo, Spec
from fshard.rules.bind import Option
from fshard.rules.call import describe, leaves, results
from fshard.rules.library.attention import is_opaque
from fshard.rules.local import localize, vacant
from fshard.rules.threads import AXIS, reduce, run_ranks


class MismatchError(Exception):
    """The ranks' results don't add up to the whole op's."""


def simulate(
    info: OpInfo,
    tensors: Sequence[Tensor],
    expected: Sequence[Tensor],
    chosen: Sequence[Option],
    sizes: Shape,
) -> None:
    """Raise unless running the op on a mesh of `sizes`, with an option on each axis, gives `expected`."""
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
    """Random tensors whose reduction is `x`."""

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
    """Room for rounding in sums taken in another order, relative to the largest finite value."""
    if not (values[0].is_floating_point() or values[0].is_complex()):
        return 0.0
    magnitudes = [
        (x if x.is_complex() else x.double()).abs().nan_to_num(0.0, 0.0).max().item() for x in values
    ]
    return math.pow(precision, 0.6) * max(math.pow(precision, 0.2), *magnitudes)
