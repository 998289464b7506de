"""Random ops as deterministic functions of the call's key, with the checks that eager torch makes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fshard.capture.origins import refuse
from fshard.capture.recorder import Recorder
from fshard.capture.variance import Axes
from fshard.compat.ops import Schema, Target, definition, schema_of
from fshard.ir.builder import twin
from fshard.ir.random import POSITIONS, UNIFORM

Named = dict[str, Any]

_NO_WEIGHT = "multinomial expects probabilities whose sum is positive"


def _check_parameters(recorder: Recorder, name: str, named: Named) -> None:
    """Numbers are checked now, and tensors when the step runs."""
    if name not in _DOMAINS:
        return
    wanted, test = _DOMAINS[name]
    holds, message = test(named), f"{name} expects {wanted}"
    if isinstance(holds, Tensor):
        recorder.checks.require(holds, message)
    elif not holds:
        raise RuntimeError(message)


def _is_probability(p: Any) -> Any:
    return (p >= 0) & (p <= 1)


_DOMAINS: dict[str, tuple[str, Callable[[Named], Any]]] = {
    "bernoulli": ("0 <= p <= 1", lambda n: _is_probability(n["p" if "p" in n else "self"])),
    "multinomial": (
        "probabilities that are not negative, inf or nan",
        lambda n: (n["self"] >= 0) & (n["self"] < math.inf),
    ),
    "normal": ("std >= 0", lambda n: n["std"] >= 0),
    "log_normal": ("std > 0", lambda n: n["std"] > 0),
    "exponential": ("lambd > 0", lambda n: n["lambd"] > 0),
    "geometric": ("0 < p < 1", lambda n: 0 < n["p"] < 1),
    "cauchy": ("sigma > 0", lambda n: n["sigma"] > 0),
    "uniform": ("from <= to", lambda n: n["from"] <= n["to"]),
    "random": ("from < to", lambda n: n.get("to") is None or n.get("from", 0) < n["to"]),
    "randint": ("low < high", lambda n: n.get("low", 0) < n["high"]),
}


@dataclass(frozen=True)
class _Draw:
    """Draws for a result of this shape and dtype. Each is independent of all others."""

    recorder: Recorder
    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    axes: Axes  # of a shard_map, along which the ranks draw different values

    def uniform(self, dtype: torch.dtype | None = None) -> Tensor:
        inputs, builder = self.recorder.inputs, self.recorder.builder
        salt, seeded = builder.next_turn(False)
        key = inputs.fake_for(inputs.key if seeded is None else builder.full(twin(inputs.key), seeded))
        dtype = dtype or torch.promote_types(self.dtype.to_real(), torch.float32)
        positions, span = POSITIONS(list(self.shape), self.device), math.prod(self.shape)
        for name, size in sorted(self.axes):
            positions = positions + torch.ops.fshard.axis_index(name, size, self.device) * span
            span *= size
        result: Tensor = UNIFORM(positions, key, salt, dtype)
        return result

    def exponential(self) -> Tensor:
        """Returns draws that are never 0, so that callers can divide by them or take their logarithm."""
        u = self.uniform()
        return -torch.log1p(-u.clamp_min(torch.finfo(u.dtype).eps / 4))

    def normal(self) -> Tensor:
        radius, angle = torch.log1p(-self.uniform()), self.uniform() * math.tau
        if self.dtype.is_complex:
            return torch.polar((-radius).sqrt(), angle)
        return (radius * -2).sqrt() * angle.cos()

    def integers(self, low: int | Tensor, high: int | Tensor) -> Tensor:
        span = high - low
        if isinstance(span, Tensor) or span <= 1 << 32:
            return (self.uniform(torch.float64) * span).long() + low
        upper, lower = self.integers(-(1 << 31), 1 << 31), self.integers(0, 1 << 32)
        bits = upper * (1 << 32) + lower
        if span < 1 << 63:
            return bits.remainder(span) + low
        if span == 1 << 63:
            return bits.bitwise_and(span - 1) + low
        if span == 1 << 64:
            return bits
        raise refuse("This range of random integers is too wide", "Draw from at most 2**63 values.")


def is_random(schema: Schema) -> bool:
    seeded = torch.Tag.nondeterministic_seeded in schema.tags or "generator" in schema.arguments
    return seeded and "dropout_p" not in schema.arguments


def sampler_of(schema: Schema) -> str | None:
    """Returns the name under which a random op has a form here, if it has one."""
    name = schema.name.removesuffix("_").removesuffix("_like").removesuffix("_functional")
    return name if schema.namespace == "aten" and name in _SAMPLERS else None


def decompose_random(recorder: Recorder, op: Target, named: Named) -> Any:
    schema = schema_of(op)
    if named.get("generator") is not None:
        raise refuse(
            f"{op} is given its own generator",
            "Leave it out: a sharded step draws from torch's default one, which torch.manual_seed sets.",
        )
    if (name := sampler_of(schema)) is None:
        if definition(op, recorder.device.type) or named.get("dropout") == 0 or named.get("train") is False:
            return NotImplemented
        raise refuse(
            f"The random op {op} has no form that gives the same values on every mesh",
            "Build it from torch.rand or torch.randn, or draw outside the step and pass the values in.",
        )
    _check_parameters(recorder, name, named)
    tensors = [named[key] for key in schema.arguments if isinstance(named[key], Tensor)]
    shape = named.get("size", [named["n"]] if "n" in named else None)
    if shape is None:
        shape = torch.broadcast_shapes(*(t.shape for t in tensors if t is not named.get("out")))
    default = torch.int64 if name in ("randint", "randperm") else torch.get_default_dtype()
    dtype = named.get("dtype")
    if not isinstance(dtype, torch.dtype):
        dtype = tensors[0].dtype if tensors else default
    device = named.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
    result = _SAMPLERS[name](_Draw(recorder, shape, dtype, device, recorder.variance.of_draw(tensors)), named)
    if isinstance(result, tuple):
        return result
    if schema.returned[0]:
        target = named[schema.returned[0]]
        return (target.resize_(result.shape) if schema.outs else target).copy_(result)
    return result if name == "multinomial" else result.to(dtype)


def _affine(x: Tensor, scale: Tensor | float, shift: Tensor | float) -> Tensor:
    return x * scale + shift if isinstance(shift, Tensor) or shift else x * scale


def _uniform(draw: _Draw, named: Named) -> Tensor:
    low, high = named.get("from", 0), named.get("to", 1)
    if draw.dtype.is_complex:
        return torch.complex(*(_affine(draw.uniform(), high - low, low) for _ in range(2)))
    if (low, high) == (0, 1):
        return draw.uniform(draw.dtype)
    result = _affine(draw.uniform(), high - low, low).to(draw.dtype)
    return result.masked_fill(result >= high, low)


def _normal(draw: _Draw, named: Named) -> Tensor:
    return _affine(draw.normal(), named.get("std", 1), named.get("mean", 0))


def _bernoulli(draw: _Draw, named: Named) -> Tensor:
    p: Tensor | float = named["p" if "p" in named else "self"]
    return draw.uniform(torch.float32) < p


def _dropout(draw: _Draw, named: Named) -> tuple[Tensor, Tensor]:
    x, p = named["input"], named["p"]
    if named["train"] is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    keep = draw.uniform(torch.float32) < 1 - p
    return x * keep * (1 / (1 - p) if p < 1 else 0.0), keep


def _random(draw: _Draw, named: Named) -> Tensor:
    high = named.get("to")
    if high is None and draw.dtype.is_floating_point:
        high = round(2 / torch.finfo(draw.dtype).eps) + 1
    elif high is None:
        high = 2 if draw.dtype == torch.bool else torch.iinfo(draw.dtype).max + 1
    return draw.integers(named.get("from", 0), high)


def _multinomial(draw: _Draw, named: Named) -> Tensor:
    weights: Tensor = named["self"]
    count = named["num_samples"]
    if count == 1 or not named["replacement"]:
        scores, indices = (weights / draw.exponential()).topk(count)
        draw.recorder.checks.require(scores[..., 0] > 0, _NO_WEIGHT)
        return indices
    totals = weights.double().cumsum(-1)
    draw.recorder.checks.require(totals[..., -1] > 0, _NO_WEIGHT)
    picks = replace(draw, shape=(*weights.shape[:-1], count), dtype=torch.float64).uniform()
    return torch.searchsorted(totals, picks * totals[..., -1:], right=True)


def _rrelu(draw: _Draw, named: Named) -> Tensor:
    x: Tensor = named["self"]
    low, high = named["lower"], named["upper"]
    if not named["training"]:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    slopes = torch.where(x <= 0, _affine(draw.uniform(), high - low, low), 1).to(x.dtype)
    named["noise"].copy_(slopes)
    return x * slopes


_SAMPLERS: dict[str, Callable[[_Draw, Named], Any]] = {
    "rand": _uniform,
    "uniform": _uniform,
    "randn": _normal,
    "normal": _normal,
    "bernoulli": _bernoulli,
    "native_dropout": _dropout,
    "random": _random,
    "multinomial": _multinomial,
    "rrelu_with_noise": _rrelu,
    "randint": lambda draw, named: draw.integers(named.get("low", 0), named["high"]),
    "randperm": lambda draw, named: draw.uniform(torch.float64).argsort(stable=True),
    "exponential": lambda draw, named: draw.exponential() / named["lambd"],
    "log_normal": lambda draw, named: _normal(draw, named).exp(),
    "geometric": lambda draw, named: (draw.exponential() / -math.log1p(-named["p"])).ceil(),
    "cauchy": lambda draw, named: _affine(
        ((draw.uniform() - 0.5) * math.pi).tan(), named["sigma"], named["median"]
    ),
}
