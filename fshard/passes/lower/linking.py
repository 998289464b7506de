"""Decides how a program is run: where its buffers lie, what runs only once, and what Inductor compiles.

The runtime then has only to supply the groups and the arena's memory.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fshard.compat.bindings import COPY_EACH
from fshard.ir.graph import find, find_in_call
from fshard.kernels import Fused
from fshard.passes.lower.inductor import Cache, compiled
from fshard.passes.lower.listing import function_key
from fshard.passes.lower.memory import arena_spans, pack_arena
from fshard.passes.lower.ops import Handled
from fshard.passes.lower.program import Call, GroupOf, Program, Var
from fshard.passes.lower.writes import write_in_place

_LARGEST_CONSTANT = 1 << 18  # bytes


@dataclass(frozen=True)
class Linked:
    """A program in two parts. Both may read the `groups`, and the buffers in the arena."""

    source: Program
    groups: tuple[GroupOf, ...]  # in the order in which all ranks make them
    arena: Mapping[Var, int]  # the byte offset of each buffer
    arena_nbytes: int
    setup: Program  # runs once, and takes no inputs
    body: Program  # runs on every call, and may read the outputs of `setup`
    contiguous_inputs: bool  # compiled code depends on the strides of its inputs


def link(program: Program, device: torch.device, inductor: Cache | None = None) -> Linked:
    """Prepares `program` to run on `device`, through Inductor if given a cache of its kernels.

    Only the CPU gets an arena. Its allocator returns large blocks to the system, and faulting them in again
    on every call costs more than the copies into them. Accelerators have a caching allocator.
    """
    used = (group for call in program.calls for group in find(call.args, GroupOf))
    groups = tuple(dict.fromkeys((*program.groups, *used)))
    spans = arena_spans(program) if device.type == "cpu" else {}
    arena, nbytes = pack_arena({var: span for var, span in spans.items() if not var.is_sized})
    setup, body = hoist_constants(_sharing_kernels(program), arena.keys())
    if inductor is not None:
        body = compiled(body, inductor)
    return Linked(program, groups, arena, nbytes, setup, body, contiguous_inputs=inductor is not None)


def _sharing_kernels(program: Program) -> Program:
    """Returns the program with one object for alike kernels, so that each launch is worked out once."""
    kernels: dict[Hashable, Callable[..., Any]] = {}
    calls = (
        replace(call, fn=kernels.setdefault(function_key(call.fn), call.fn))
        if isinstance(call.fn, Fused)
        else call
        for call in program.calls
    )
    return replace(program, calls=tuple(calls))


def hoist_constants(program: Program, arena: Collection[Var]) -> tuple[Program, Program]:
    """Splits a program into the calls that need to run only once, and the others.

    The first make small constants, and views of the buffers in `arena`. Neither part allocates those buffers.
    A result is never a constant, since the caller may write to it.
    """
    returned = {root for var in program.outputs for root in (var, *var.roots())}
    buffers, constants = set(arena), set[Var]()
    once, always = [], []
    for call in program.calls:
        outs, reads = [var for var in call.outs if var is not None], call.reads
        if call.effect == "scratch" and outs[0] in buffers:
            continue
        if call.effect == "view" and buffers.issuperset(reads) and not call.is_sized:
            buffers.update(outs)
            once.append(call)
        elif constants.issuperset(reads) and returned.isdisjoint(outs) and _is_cheap_to_keep(call):
            constants.update(outs)
            once.append(call)
        else:
            always.append(call)
    made = {var for call in once for var in call.outs}
    needed = tuple(dict.fromkeys(var for call in always for var in call.reads if var in made))
    return Program((), tuple(once), needed), replace(program, calls=tuple(always))


def _is_cheap_to_keep(call: Call) -> bool:
    small = all(var is None or var.nbytes <= _LARGEST_CONSTANT for var in call.outs)
    return (call.effect == "view" or (call.effect == "pure" and small)) and not call.is_sized


def before_any_overwrite(program: Program) -> set[Call]:
    """Returns the calls that come before the first one that may write to an input's memory."""
    inputs, calls = set(program.inputs), set[Call]()
    for call in program.calls:
        if any(not inputs.isdisjoint(var.roots()) for var in _targets(call)):
            break
        calls.add(call)
    return calls


def _targets(call: Call) -> Sequence[Var]:
    """Returns the variables that the call may write to, other than temporaries that it reads last."""
    if "out" in call.kwargs:
        return find([call.kwargs["out"]], Var)
    if call.fn is write_in_place:
        return call.args[1:2]
    if any(var is not None and var.dtype is not None for var in call.outs):
        return ()
    if call.fn in (Tensor.copy_, COPY_EACH):
        return find(call.args[:1], Var)
    operands = find(call.args, Var)
    return operands[:1] if call.outs else operands  # a collective's first tensor is its inbox


def communicating_calls(program: Sequence[Call]) -> list[Call]:
    """Returns the calls that may start a collective, and those that take their handles, in order."""
    calls, handles = [], set[Var]()
    for call in program:
        starts = call.collectives or isinstance(call.fn, Handled)
        if starts or find_in_call(call.args, call.kwargs, GroupOf) or not handles.isdisjoint(call.reads):
            calls.append(call)
            handles.update(var for var in call.outs if var is not None and var.dtype is None)
    return calls
