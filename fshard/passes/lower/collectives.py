"""Lowers a collective that the user called in `shard_map` to a start and a wait on its axis's group."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fshard.compat.ops import schema_of
from fshard.ir import spell
from fshard.ir.groups import Group, Sizes, Waiter
from fshard.passes.lower.program import Collective, CollectiveKind, GroupOf
from fshard.passes.lower.state import InFlight, RankState
from fshard.passes.propagate.markers import collective_axis
from fshard.passes.schedule.instructions import Compute, Instruction


def start_collective(state: RankState, in_flight: InFlight, instr: Instruction, compute: Compute) -> None:
    """Starts the op into a new tensor, which is its result once it has been waited for."""
    op, mesh, code = compute.op, state.mesh, state.code
    (source,), (result,), axis = instr.inputs, instr.outputs, collective_axis(op, mesh)
    kind, name, ranks = cast(CollectiveKind, schema_of(op.target).name), mesh.names[axis], mesh.sizes[axis]
    x, inbox = state.var(source), state.new(result)
    if source.value.dtype.is_complex:
        x = code.alias(x.shape, Tensor.resolve_conj, x)
    outbox = code.alias(x.shape, Tensor.contiguous, x)
    options = {"dtype": inbox.dtype, "device": result.value.device}
    code.emit(torch.empty, (inbox.shape,), (inbox,), kwargs=options, dense=True)

    sent, received = math.prod(x.shape), math.prod(inbox.shape)
    details: tuple[str | Sizes, ...]
    if kind == "permute":
        pairs = list(zip(op.arguments["sources"], op.arguments["destinations"], strict=True))
        senders = {sender for sender, receiver in pairs if receiver == state.coords[axis]}
        receivers = {receiver for sender, receiver in pairs if sender == state.coords[axis]}
        details = tuple(Sizes.of(sent * (r in peers) for r in range(ranks)) for peers in (senders, receivers))
        if not senders:
            code.do(Tensor.zero_, inbox)
    elif kind == "all_to_all":
        details = (Sizes(((ranks, sent // ranks),)),) * 2
    else:
        details = (op.arguments["kind"] if kind == "all_reduce" else Sizes(((ranks, min(sent, received)),)),)

    what = spell(op.inputs[0].shape, op.inputs[0].dtype, source.layout, mesh)
    listed = Collective(kind, (name,), max(x.nbytes, inbox.nbytes), "in shard_map", what, op.origin.source)
    args = (
        GroupOf((axis,)),
        kind,
        inbox,
        outbox,
        details,
        f"{'an' if kind[0] == 'a' else 'a'} {kind} over {name}",
    )
    in_flight.start(instr, _start, args, lambda: state.vars.update({result: inbox}), listed)


def _start(
    group: Group, kind: CollectiveKind, inbox: Tensor, outbox: Tensor, details: Sequence[Any], what: str
) -> Waiter:
    """Calls the group's method for `kind`. A permute is an all-to-all in which most parts are empty."""
    inbox, outbox = inbox.view(-1), outbox.view(-1)
    if kind == "permute":
        kind, inbox, outbox = "all_to_all", inbox[: details[0].total], outbox[: details[1].total]
    wait: Waiter = getattr(group, kind)(inbox, outbox, *details, what)
    return wait
