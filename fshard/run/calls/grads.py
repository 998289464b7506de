"""An argument's `.grad` doesn't cross a call, so a step must not depend on one that would have."""

import weakref
from collections.abc import Sequence

from torch import Tensor

from fshard.errors import TraceError, warn
from fshard.staging import Options, Traced


class GradGuard:
    def __init__(self, traced: Traced, options: Options) -> None:
        trace, leaves = traced.trace, traced.signature.leaves
        self._read = {i: options.name(leaves[i].arg, leaves[i].keys) for i in trace.reads_grad}
        self._left = next((i for i in trace.leaves_grad if i in self._read), None)
        self._last: weakref.ref[Tensor] | None = None  # the argument at `_left` in the last call

    def check(self, tensors: Sequence[Tensor]) -> None:
        for i, name in self._read.items():
            if tensors[i].is_leaf and tensors[i].grad is not None:
                raise TraceError(
                    f"The step reads or adds to .grad of {name}, which was filled before the call. "
                    "Set it to None, or pass the gradients as an argument."
                )
        if self._left is None:
            return
        if self._last is not None and self._last() is tensors[self._left]:
            warn(
                "The step leaves gradients in its arguments' .grad, but they don't accumulate from call to "
                "call. Set .grad to None in the step, or use fshard.accumulate."
            )
        self._last = weakref.ref(tensors[self._left])
