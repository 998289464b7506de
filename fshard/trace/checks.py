"""What eager torch checks of a tensor's data, as assertions that run with the step."""

import torch
from torch import Tensor

from fshard.compat.functorch import innermost
from fshard.compat.ops import aten_op
from fshard.compat.tracing import plain_dispatch
from fshard.graph import Value
from fshard.trace.builder import Builder
from fshard.trace.constants import Constants
from fshard.trace.inputs import Inputs
from fshard.trace.memory import Memory

_LONGEST_MESSAGE = 250  # in bytes: CUDA's kernel refuses more


class Checks:
    def __init__(self, builder: Builder, constants: Constants, inputs: Inputs, memory: Memory) -> None:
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
