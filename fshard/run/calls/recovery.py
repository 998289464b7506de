"""An op can fail on one rank's data alone, such as a label out of range, while the others wait for it.

That rank then issues the rest of its collectives on zeros, and every call ends by asking whether any
rank failed. So all raise at once, no result is built on the zeros, and the mesh can be used again.
"""

import contextlib
from typing import Any

import torch

from fshard.errors import FshardError
from fshard.graph import find, map_arguments
from fshard.lower.codegen import Interrupted
from fshard.lower.flights import wait_for
from fshard.lower.handlers import Handled
from fshard.lower.program import Call, GroupOf, Var
from fshard.run.ranks.comm import Communicator
from fshard.run.ranks.together import first_fault

_WHAT = "the end of a step"


def confirm(comm: Communicator, error: Exception | None) -> None:
    """Raise if another rank failed. One that did goes on to raise its own error."""
    fault = first_fault(comm.host, _WHAT, error)
    if fault is not None and error is None:
        raise FshardError(
            f"Rank {fault.rank} failed while running the step, so it has no result. {fault.text}"
        )


def issue_the_rest(stopped: Interrupted, comm: Communicator) -> None:
    handles: dict[Var | None, Any] = dict(stopped.handles.items())
    for call in stopped.remaining:
        if call.fn is wait_for and call.args[0] in handles:
            handles.pop(call.args[0])()
        elif any(find(call.args, GroupOf)):
            result = _on_zeros(call, comm)
            handles.update({call.outs[0]: result} if callable(result) else {})
        elif call.collectives or isinstance(call.fn, Handled):
            with contextlib.suppress(IndexError, RuntimeError):
                _on_zeros(call, comm)


def _on_zeros(call: Call, comm: Communicator) -> object:
    args = map_arguments(
        call.args, Var, lambda var: torch.zeros(var.shape, dtype=var.dtype, device=comm.device)
    )
    return call.fn(*map_arguments(args, GroupOf, lambda group: comm.group(group.axes)), **call.kwargs)
