"""Running a strategy's handler, and holding it to the strategy."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fshard.errors import RuleError
from fshard.graph import (
    Op,
    leaves_of,
    op_name,
)
from fshard.layout import spell
from fshard.rules import Handler, OpInfo, describe


@dataclass(frozen=True, eq=False)
class Handled:
    """A strategy's handler, as a function of the op's local tensors."""

    handler: Handler
    op: Op
    info: OpInfo
    axis: str

    def __call__(self, *local: Tensor) -> list[Any]:
        op, specs = self.op, self.info.outputs
        results = leaves_of(
            self.handler(describe(op.target, op.args, op.kwargs, self.info.inputs, specs, local), self.axis)
        )
        got = [spell(tuple(x.shape), x.dtype) if isinstance(x, Tensor) else None for x in results]
        due = [spec and spell(spec.local_shape, spec.dtype) for spec in specs]
        if len(got) != len(due) or any(want and have != want for have, want in zip(got, due, strict=True)):
            raise RuleError(
                f"The handler for {op_name(op.target)} at {op.origin.source} returned {got}, but its "
                f"strategy says that this rank's pieces are {due}. Test the rule with fshard.check_rule."
            )
        return results
