"""Values that are known while tracing, and the checks of data that must wait until the step runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.capture.aliasing import Storages
from fshard.capture.inputs import Inputs
from fshard.compat.ops import aten_op, has_tag
from fshard.compat.tensors import innermost
from fshard.compat.tracing import plain_dispatch
from fshard.ir.builder import Builder
from fshard.ir.graph import Op, Value, find_in_call, leaves_of, map_call
from fshard.ir.simplify import RESHAPES, Producers
from fshard.ir.sizes import SYMBOLIC, current_symbols, hint

aten = torch.ops.aten

_SYMBOLIC: Any = SYMBOLIC  # where one type is asked for
_DEEPEST_FILLING = 8
_LONGEST_MESSAGE = 250  # in bytes: CUDA's kernel refuses more


class Constants:
    def __init__(self, producers: Producers, literals: Mapping[Value, Tensor]) -> None:
        self._producers, self._literals = producers, literals

    def evaluate(self, value: Value, *, only_aten: bool = False) -> Tensor | None:
        """Returns the value's contents on the CPU, or None if they depend on the step's inputs or sizes.

        A caller that can do without them asks for `only_aten`: other ops may need the mesh, or have effects.
        """
        known: dict[Value, Tensor] = {}
        pending = [value]
        with plain_dispatch():
            while pending:
                top = pending[-1]
                op = self._producers.get(top)
                if top in known:
                    pending.pop()
                elif top in self._literals:
                    known[top] = self._literals[top].cpu()
                elif not op or top.device.type == "meta" or _is_sized(op) or (only_aten and not _is_aten(op)):
                    return None
                elif (outcome := self.certain(op)) is not None:
                    known[top] = torch.full(top.shape, outcome, device="cpu")
                elif missing := [x for x in op.inputs if x not in known]:
                    pending += missing
                else:
                    run_ops([op], known)
        return known[value]

    def filling(self, value: Value, depth: int = _DEEPEST_FILLING) -> Tensor | None:
        """Returns one element of a value that is known to be the same everywhere.

        Call it under `plain_dispatch`.
        """
        op, shape = self._producers.get(value), [1] * len(value.shape)
        if op is None or not depth or _has_sized_number(op):
            return None
        if op.target is aten.full.default:
            return torch.full(shape, op.args[1], dtype=value.dtype, device="cpu")
        moves = op.target in (*RESHAPES, aten.expand.default, aten_op("_to_copy.default"))
        if not (moves or (has_tag(op.target, torch.Tag.pointwise) and len(op.outputs) == 1)):
            return None
        known = {}
        for x in op.inputs:
            if (element := self.filling(x, depth - 1)) is None:
                return None
            known[x] = element
        result: Tensor = known[op.inputs[0]] if moves else _run(op, known)
        return result.to(value.dtype).reshape(shape)

    def certain(self, op: Op) -> bool | None:
        """Returns the outcome of comparing a uniform draw with 0 or 1, as layer drop does when it is off."""
        if op.target not in (aten.lt.Scalar, aten.ge.Scalar) or 0 < op.args[1] < 1:
            return None
        source = self._producers.get(op.inputs[0])
        if source is None or source.target is not torch.ops.fshard.uniform.default:
            return None
        return bool(op.args[1] >= 1) == (op.target is aten.lt.Scalar)


def _is_aten(op: Op) -> bool:
    return getattr(op.target, "namespace", None) == "aten"


def _is_sized(op: Op) -> bool:
    """Returns whether a number among its arguments may be another on the next call."""
    symbols = current_symbols()
    return bool(symbols and not symbols.is_fixed and find_in_call(op.args, op.kwargs, _SYMBOLIC))


def _has_sized_number(op: Op) -> bool:
    """Returns whether such a number is an operand, and not just a part of a shape."""
    return any(type(item) in SYMBOLIC for item in (*op.args, *op.kwargs.values()))


def run_ops(ops: Sequence[Op], known: dict[Value, Tensor], number: Callable[[Any], Any] = hint) -> Any:
    """Runs ops on the CPU, adds their results to `known`, and returns the last one's as it comes.

    It skips any other whose results are known. `number` gives each symbolic one its value.
    Call it under `plain_dispatch`.
    """
    result = None
    for op in ops:
        if op is ops[-1] or any(value not in known for value in op.results):
            result = _run(op, known, number)
            known.update((x, real) for x, real in zip(op.outputs, leaves_of(result), strict=False) if x)
    return result


def _run(op: Op, known: dict[Value, Tensor], number: Callable[[Any], Any] = hint) -> Any:
    args, kwargs = map_call(op.args, op.kwargs, Value, known.__getitem__)
    if op.target is not aten.select.int:  # which may undo a large `expand`
        args, kwargs = map_call(args, kwargs, Tensor, Tensor.contiguous)
    args, kwargs = map_call(args, kwargs, torch.device, lambda _: torch.device("cpu"))
    args, kwargs = map_call(args, kwargs, _SYMBOLIC, number)
    return op.target(*args, **kwargs)


class Checks:
    def __init__(self, builder: Builder, constants: Constants, inputs: Inputs, memory: Storages) -> None:
        self._builder, self._constants, self._inputs, self._memory = builder, constants, inputs, memory
        self._checked: set[Value] = set()

    def require(self, holds: Tensor, message: str) -> None:
        """Makes the step raise unless all of `holds` is true. Each rank looks only at its own piece."""
        value = self._memory.read(self._memory.find(self._inputs.adopt(innermost(holds))))
        if value in self._checked or not value.numel:
            return
        self._checked.add(value)
        with plain_dispatch():
            if (known := self._constants.filling(value)) is not None and known.item():
                return
        if value.shape:
            value = self._builder.call(torch.ops.aten.all.default, value)
        text = message.encode()[:_LONGEST_MESSAGE].decode(errors="ignore")
        self._builder.add(aten_op("_assert_async.msg"), (value, text), {}, ())
