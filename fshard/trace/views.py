"""View ops as steps that can be replayed on a new base, and undone to write through a view."""

from dataclasses import dataclass
from typing import Any

import torch

from fshard.compat.ops import aten_op
from fshard.compat.schemas import schema_of
from fshard.graph import Target, Value
from fshard.trace.builder import Builder

aten = torch.ops.aten

# Views that only set a lazy bit, and the ops that compute what the bit means.
EXPLICIT = {
    aten_op("_conj.default"): aten_op("_conj_physical.default"),
    aten_op("_neg_view.default"): aten.neg.default,
}

_RESHAPES = {
    "view",
    "_unsafe_view",
    "_reshape_alias",
    "squeeze",
    "unsqueeze",
    "alias",
    "detach",
    "lift_fresh",
}
_OWN_INVERSE = {"t", "transpose", "_conj_physical", "neg"}
_SCATTERS = {
    "slice": aten.slice_scatter.default,
    "select": aten.select_scatter.default,
    "diagonal": aten.diagonal_scatter.default,
}
_OPPOSITES = {"view_as_real": aten.view_as_complex.default, "view_as_complex": aten.view_as_real.default}
_INVERTIBLE = {*_RESHAPES, *_OWN_INVERSE, *_SCATTERS, *_OPPOSITES, "permute", "index"}


@dataclass(frozen=True, slots=True)
class Step:
    target: Target
    args: tuple[Any, ...] = ()  # after the tensor

    @property
    def invertible(self) -> bool:
        return schema_of(self.target).name in _INVERTIBLE

    def apply(self, builder: Builder, base: Value) -> Value:
        return builder.call(self.target, base, *self.args)

    def undo(self, builder: Builder, base: Value, changed: Value) -> Value:
        """`base`, with `changed` in place of this view of it."""
        name = schema_of(self.target).name
        if self.target is aten.view.dtype:
            return builder.call(self.target, changed, base.dtype)
        if name in _RESHAPES:
            return builder.view(changed, base.shape)
        if name in _OWN_INVERSE:
            return builder.call(self.target, changed, *self.args)
        if name in _SCATTERS:
            return builder.call(_SCATTERS[name], base, changed, *self.args)
        if name in _OPPOSITES:
            return builder.call(_OPPOSITES[name], changed)
        if name == "index":
            return builder.call(aten.index_put.default, base, self.args[0], changed)
        order = [dim % len(base.shape) for dim in self.args[0]]
        return builder.call(self.target, changed, [order.index(dim) for dim in range(len(order))])


def steps_of(target: Target, args: tuple[Any, ...], outputs: list[Value]) -> list[Step]:
    """For each output of a view op, the step that makes it from `args[0]`."""
    name = schema_of(target).name
    if name == "unbind":
        dim = args[1] if len(args) > 1 else 0
        return [Step(aten.select.int, (dim, index)) for index in range(len(outputs))]
    if "split" in name:
        dim, start, steps = args[2] if len(args) > 2 else 0, 0, []
        for output in outputs:
            steps.append(Step(aten.slice.Tensor, (dim, start, start + output.shape[dim])))
            start += output.shape[dim]
        return steps
    (output,) = outputs
    only_reshapes = name in _RESHAPES or (name == "expand" and output.numel == args[0].numel)
    if only_reshapes and target is not aten.view.dtype:
        return [Step(aten.view.default, (list(output.shape),))]
    return [Step(target, args[1:])]
