"""Recognise AdamW among a kernel's ops, for which torch has a one-pass kernel of its own."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fshard.graph import Value, packet_of, substitute
from fshard.schedule.steps import Compute, Piece, Step

Pattern = str | int | tuple[Any, ...]
"""A name that captures, a literal, or an op's name followed by its arguments and keyword values."""

_PRECISE = (torch.float32, torch.float64)
_KERNEL_DTYPES = {"cpu": _PRECISE, "cuda": (torch.float32, torch.bfloat16)}
_MU = ("lerp", "mu", "grad", "1-b1")
_NU = ("addcmul", ("mul", "nu", "b2"), "grad", "grad", "1-b2")
_ROOT = ("sqrt", ("rsub", ("pow", "b2", "steps"), 1))
_GAIN = ("div", _ROOT, ("rsub", ("pow", "b1", "steps"), 1))
_DIRECTION = ("mul", ("div", _MU, ("add", ("sqrt", _NU), ("mul", _ROOT, "eps"))), _GAIN)
_UPDATES = [
    ("add", "param", ("mul", direction, "-lr"))
    for direction in (("add", _DIRECTION, "param", "weight_decay"), _DIRECTION)
]


@dataclass(frozen=True)
class Adam:
    steps: frozenset[Step]  # the kernel's steps that it stands for
    old: tuple[Piece, Piece, Piece]  # the parameter and its two moments
    new: tuple[Piece, Piece, Piece]
    grad: Piece
    count: Piece
    negative_lr: Piece | float
    settings: Mapping[str, float]


def find_adam(
    chain: Sequence[Step], makers: Mapping[Piece, Step], exported: Collection[Piece]
) -> Adam | None:
    for last in chain:
        for pattern in _UPDATES:
            match = _Match(makers, chain)
            if match.fits(pattern, last.outputs[0]) and (adam := _checked(match, last, chain, exported)):
                return adam
    return None


class _Match:
    def __init__(self, makers: Mapping[Piece, Step], chain: Sequence[Step]) -> None:
        self._makers, self._chain = makers, chain
        self.found: dict[Pattern, Any] = {}
        self.steps: set[Step] = set()

    def fits(self, pattern: Pattern, item: Any) -> bool:
        if isinstance(pattern, int):
            return bool(item == pattern)
        if isinstance(pattern, str):
            return bool(self.found.setdefault(pattern, item) == item)
        step = self._makers.get(item) if isinstance(item, Piece) else None
        if step is None or not isinstance(step.action, Compute):
            return False
        op = step.action.op
        name = getattr(packet_of(op.target), "__name__", None)
        if step not in self._chain and item.layout.slot:
            return False
        if name == "_to_copy" and item.layout.slot is None and item.value.dtype in _PRECISE:
            return self.fits(pattern, step.inputs[0])  # a scalar, cast for the parameter's dtype
        args, kwargs = substitute(op.args, op.kwargs, Value, step.inputs)
        given = (*args, *kwargs.values())
        self.found[pattern] = item
        self.steps.add(step)
        return (
            name == pattern[0] and len(given) == len(pattern) - 1 and all(map(self.fits, pattern[1:], given))
        )


def _checked(match: _Match, last: Step, chain: Sequence[Step], exported: Collection[Piece]) -> Adam | None:
    found, steps = match.found, frozenset(match.steps.intersection(chain))
    old, new = (found["param"], found["mu"], found["nu"]), (last.outputs[0], found[_MU], found[_NU])
    numbers = [found.get(name, 0.0) for name in ("b1", "b2", "1-b1", "1-b2", "eps", "weight_decay")]
    tensors, lr, count = (*old, *new, found["grad"]), found["-lr"], found["steps"]
    if not all(isinstance(n, (int, float)) for n in numbers) or not isinstance(count, Piece):
        return None
    if len(set(tensors)) != 7 or not all(isinstance(p, Piece) and p.layout.slot for p in tensors):
        return None
    value = last.outputs[0].value
    dtypes = _KERNEL_DTYPES.get(value.device.type, ())
    if value.dtype not in dtypes or any(p.value.dtype != value.dtype for p in tensors):
        return None
    b1, b2, rest1, rest2, eps, weight_decay = numbers
    if not (math.isclose(b1 + rest1, 1, rel_tol=1e-15) and math.isclose(b2 + rest2, 1, rel_tol=1e-15)):
        return None
    inner = {step.outputs[0] for step in steps}
    position = chain.index(last)
    for k, step in enumerate(chain):  # it all happens at once, where the parameter is made, and in place
        unavailable = inner if k < position else inner.difference(new).union(old)
        if step not in steps and not unavailable.isdisjoint(step.inputs):
            return None
    if inner.intersection(exported) != set(new):
        return None
    if count.layout.slot or (isinstance(lr, Piece) and lr.layout.slot):  # the kernel takes one of each
        return None
    settings = {"beta1": b1, "beta2": b2, "eps": eps, "weight_decay": weight_decay}
    return Adam(steps, old, new, found["grad"], count, lr, settings)
