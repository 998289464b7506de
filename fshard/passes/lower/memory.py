"""Finds when each tensor holds memory, where buffers go, and which results can overwrite an operand."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from fshard.compat.bindings import takes_out
from fshard.kernels import Fused
from fshard.passes.lower.program import Call, Program, Var
from fshard.passes.lower.strides import dense_variables
from fshard.passes.lower.trips import Mail, chunks_of, loops_of
from fshard.rules import is_elementwise

aten = torch.ops.aten

_ALIGNMENT = 256


def lifetimes(program: Program, fresh: Container[Var] = ()) -> dict[Var, tuple[int, int]]:
    """Returns, for each variable that owns memory, the first and last call during which it is needed.

    The copies in `fresh` don't keep their bases alive. What no call makes is there from the start.
    What a loop reads and doesn't make is needed until its end.
    """
    spans = dict.fromkeys(program.inputs, (0, 0))
    for position, call in enumerate(program.calls):
        for var in call.outs:
            if var is not None and (not var.bases or var.copies):
                spans[var] = (position, position)
        for var in call.reads:
            for root in var.roots(fresh):
                spans[root] = (spans.get(root, (0,))[0], position)
    for var in program.outputs:
        for root in var.roots(fresh):
            spans[root] = (spans.get(root, (0,))[0], len(program.calls))
    for begin, end in loops_of(program.calls):
        spans |= {var: (first, end) for var, (first, last) in spans.items() if first <= begin < last < end}
    return spans


def pack_arena(spans: Mapping[Var, tuple[int, int]]) -> tuple[dict[Var, int], int]:
    """Returns byte offsets at which buffers that are live together don't overlap, and the arena's size.

    Each goes in the lowest gap. No order of placing them is always best, so a few are tried: the largest
    first, for the small ones to fill what is left, and by time in each direction, as an allocator would.
    """
    ordered = sorted(spans, key=lambda var: spans[var][0])
    rivals: dict[Var, list[Var]] = {}
    live: list[Var] = []
    for var in ordered:
        live = [other for other in live if spans[other][1] >= spans[var][0]]
        rivals[var] = list(live)
        for other in live:
            rivals[other].append(var)
        live.append(var)
    backwards = sorted(spans, key=lambda var: -spans[var][1])
    by_size = [sorted(order, key=lambda var: -var.nbytes) for order in (ordered, backwards)]
    return min(
        (_first_fit(order, rivals) for order in (*by_size, ordered, backwards)), key=lambda fit: fit[1]
    )


def _first_fit(order: Iterable[Var], rivals: Mapping[Var, Iterable[Var]]) -> tuple[dict[Var, int], int]:
    placed: dict[Var, tuple[int, int]] = {}
    for var in order:
        nbytes, offset = -(-var.nbytes // _ALIGNMENT) * _ALIGNMENT, 0
        for start, stop in sorted(placed[other] for other in rivals[var] if other in placed):
            if start - offset >= nbytes:
                break
            offset = max(offset, stop)
        placed[var] = offset, offset + nbytes
    size = max((stop for _, stop in placed.values()), default=0)
    return {var: start for var, (start, _) in placed.items()}, size


def arena_spans(program: Program) -> dict[Var, tuple[int, int]]:
    """Returns the lifetimes of the buffers that never leave the program, and of which there is only one.

    A pipeline has several trips under way, so each needs its own of what it sends, or keeps past a turn.
    """
    calls, spans = program.calls, lifetimes(program)
    scratch = {call.outs[0] for call in calls if call.effect == "scratch"} - _posted(program)
    for chunk in (chunk for begin, end in loops_of(calls) for chunk in chunks_of(calls, begin + 1, end)):
        scratch -= {x for x in scratch if x in spans and spans[x][0] in chunk and spans[x][1] not in chunk}
    return {var: span for var, span in spans.items() if var in scratch}


def _posted(program: Program) -> set[Var]:
    """Returns the memory that a pipeline's loop sends. That may go on after the last call that reads it."""
    return {root for call in program.calls if call.fn is Mail.send for root in call.reads[0].roots()}


def in_place(program: Program) -> Program:
    """Returns the program with `out=` arguments, and with variables that say whose memory they now take."""
    program, reused = overwriting(program, dense_variables(program))
    owners: dict[Var, list[Var]] = {}
    for out, var in reused.items():
        owners[out] = [owner for root in var.roots() for owner in owners.get(root, [root])]
    return program.with_calls(program.calls, sharing=owners)


def overwriting(program: Program, dense: set[Var]) -> tuple[Program, dict[Var, Var]]:
    """Returns the program with `out=` arguments, and the operand that each such result is written over."""
    spans, posted = lifetimes(program), _posted(program)
    constants: set[Var | None] = set()  # made once, for all calls
    owned: set[Var | None] = set()
    calls, reused = [], {}

    def is_spare(var: Var, position: int, reads: Sequence[Var]) -> bool:
        roots = set(var.roots())
        last = all(
            root in owned and spans[root][1] == position and root.nbytes == var.nbytes for root in roots
        )
        alone = all(other is var or roots.isdisjoint(other.roots()) for other in reads)
        return last and alone and roots.isdisjoint(posted)

    for position, call in enumerate(program.calls):
        reads, new = call.reads, call
        if call.effect in ("pure", "view") and constants.issuperset(reads):
            constants.update(call.outs)
        elif call.effect == "pure" or (call.fn is torch.empty and call.effect == "other"):
            owned.update(call.outs)
            spare = [var for var in _candidates(call, dense) if is_spare(var, position, reads)]
            targets = []
            for out in call.outs:
                fitting = (
                    v for v in spare if out in dense and out and (v.shape, v.dtype) == (out.shape, out.dtype)
                )
                targets.append(target := next(fitting, None))
                if out is not None and target is not None:
                    spare.remove(target)
                    reused[out] = target
            if any(targets):
                given = tuple(targets) if isinstance(call.fn, Fused) else targets[0]
                new = replace(call, kwargs={**call.kwargs, "out": given}, effect="other")
        calls.append(new)
    return replace(program, calls=tuple(calls)), reused


def _candidates(call: Call, dense: set[Var]) -> list[Var]:
    """Returns the operands that the call could write over, if nothing else needs them."""
    operands: Sequence[Var] = call.reads
    if isinstance(call.fn, Fused):  # every thread of a row reads its one-column operands
        operands = [var for var in operands if var.shape[-1:] > (1,)]
    elif len(call.outs) != 1 or not takes_out(call.fn, call.args):
        return []
    elif call.fn is aten.addmm.default:
        operands = operands[:1] if operands.count(operands[0]) == 1 else []
    elif not is_elementwise(call.fn):
        return []
    return [var for var in dict.fromkeys(operands) if var in dense and var.shape]
