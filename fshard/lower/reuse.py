"""Write an elementwise result over an operand that nothing reads again: it is still in the cache."""

from dataclasses import replace

import torch

from fshard.compat.bindings import takes_out
from fshard.kernels import Fused
from fshard.lower.memory import lifetimes
from fshard.lower.program import Call, Program, Var
from fshard.lower.strides import dense_variables
from fshard.rules import is_elementwise

aten = torch.ops.aten


def in_place(program: Program) -> Program:
    """The program with `out=` arguments. Its variables note which of them now share memory."""
    program, reused = overwriting(program, dense_variables(program))
    for out, var in reused.items():
        out.bases = tuple(var.roots())
    return program


def overwriting(program: Program, dense: set[Var]) -> tuple[Program, dict[Var, Var]]:
    """The program with `out=` arguments, and the operand that each such result is written over."""
    spans = lifetimes(program)
    constants: set[Var | None] = set()  # made once, for all calls
    owned: set[Var | None] = set()
    calls, reused = [], {}

    def is_spare(var: Var, position: int, reads: list[Var]) -> bool:
        roots = set(var.roots())
        last = all(
            root in owned and spans[root][1] == position and root.nbytes == var.nbytes for root in roots
        )
        return last and all(other is var or roots.isdisjoint(other.roots()) for other in reads)

    for position, call in enumerate(program.calls):
        reads, new = call.reads, call
        if call.effect in ("pure", "view") and constants.issuperset(reads):
            constants.update(call.outs)
        elif call.effect == "pure" or call.collectives or (call.fn is torch.empty and call.effect == "other"):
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
    """The operands that the call could write over, if nothing else needs them."""
    operands = call.reads
    if isinstance(call.fn, Fused):  # every thread of a row reads its one-column operands
        operands = [var for var in operands if var.shape[-1:] > (1,)]
    elif len(call.outs) != 1 or not takes_out(call.fn, call.args):
        return []
    elif call.fn is aten.addmm.default:
        operands = operands[:1] if operands.count(operands[0]) == 1 else []
    elif not is_elementwise(call.fn):
        return []
    return [var for var in dict.fromkeys(operands) if var in dense and var.shape]
