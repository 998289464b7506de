"""Lowers the all-to-alls that take rows to their experts and back, whose sizes only the call knows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fshard.ir import spell
from fshard.ir.groups import CountSizes, Group, RowSizes, Waiter
from fshard.kernels.experts import EXCHANGE_COUNTS, counts_on_host
from fshard.passes.lower.program import Collective, GroupOf
from fshard.passes.lower.state import InFlight, RankState
from fshard.passes.propagate.markers import collective_axis
from fshard.passes.schedule.instructions import Compute, Instruction


def start_dispatch(state: RankState, in_flight: InFlight, instr: Instruction, compute: Compute) -> None:
    """Starts an exchange of counts or of rows, into a new tensor."""
    op, mesh, code = compute.op, state.mesh, state.code
    (x, *counts), (result,) = map(state.var, instr.inputs), instr.outputs
    axis, inbox = collective_axis(op, mesh), state.new(result)
    name = mesh.names[axis]
    start: Callable[..., Waiter]
    details: tuple[object, ...]
    if op.target is EXCHANGE_COUNTS:
        code.emit(torch.empty_like, (x,), (inbox,), dense=True)
        start, reason, details = start_counts, "counts of rows for the experts", ()
    elif op.arguments["back"]:
        options = {"dtype": inbox.dtype, "device": result.value.device}
        code.emit(torch.empty, (inbox.shape,), (inbox,), kwargs=options, dense=True)
        start, reason, details = _start_rows, "rows from their experts", (*counts, True)
    else:
        code.emit(inbox_for_rows, (x, *counts, op.arguments["most"]), (inbox,), dense=True)
        start, reason, details = _start_rows, "rows to their experts", (*counts, False)
    what = spell(op.inputs[0].shape, op.inputs[0].dtype, instr.inputs[0].layout, mesh)
    listed = Collective("all_to_all", (name,), max(x.nbytes, inbox.nbytes), reason, what, op.origin.source)
    args = GroupOf((axis,)), inbox, x, *details, f"an all_to_all of {reason} over {name}"
    in_flight.start(instr, start, args, lambda: state.vars.update({result: inbox}), listed)


def inbox_for_rows(x: Tensor, sent: Tensor, received: Tensor, most: int) -> Tensor:
    """Returns room for the rows that are about to arrive. `most` is for the planner: it is the worst case."""
    return x.new_empty(int(counts_on_host(sent, received)[1].sum()), x.shape[1])


def start_counts(group: Group, received: Tensor, sent: Tensor, what: str) -> Waiter:
    """Tells each rank how many rows each of its experts will get from this one."""
    sizes = CountSizes(sent, received)
    return group.all_to_all(received.view(-1), sent.view(-1), sizes, sizes, what)


def _start_rows(
    group: Group, inbox: Tensor, x: Tensor, sent: Tensor, received: Tensor, back: bool, what: str
) -> Waiter:
    width = math.prod(x.shape[1:])
    rows = [[0] * group.size] * 2 if x.is_meta else counts_on_host(sent, received).sum(2).tolist()
    leaving, arriving = (RowSizes(n, width, counts) for n, counts in zip(rows, (sent, received), strict=True))
    receive, send = (leaving, arriving) if back else (arriving, leaving)
    return group.all_to_all(inbox.view(-1), x.view(-1), receive, send, what)
