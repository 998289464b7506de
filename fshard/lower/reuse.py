"""Write an elementwise result over an operand that nothing reads again: it is still in the cache."""

from dataclasses import replace

import torch

from fshard.compat.bindings import takes_out
from fshard.lower.memory import lifetimes
from fshard.lower.program import Call, Program, Var
from fshard.lower.strides import dense_variables
from fshard.rules import is_elementwise

aten = torch.ops.aten


def in_place(program: Program) -> Program:
    spans, dense = lifetimes(program), dense_variables(program)
    constants: set[Var | None] = set()  # made once, for all calls
    owned: set[Var | None] = set()
    calls, reused = [], {}
    for position, call in enumerate(program.calls):
        reads, new = call.reads, call
        if call.effect in ("pure", "view") and constants.issuperset(reads):
            constants.update(call.outs)
        elif call.effect == "pure" or call.collectives:
            owned.update(call.outs)
            for var in _candidates(call, dense):
                roots = set(var.roots())
                last = all(
                    root in owned and spans[root][1] == position and root.nbytes == var.nbytes
                    for root in roots
                )
                if last and all(other is var or roots.isdisjoint(other.roots()) for other in reads):
                    new = replace(call, kwargs={**call.kwargs, "out": var}, effect="other")
                    reused[call.outs[0]] = var
                    break
        calls.append(new)
    for out, var in reused.items():
        assert out is not None
        out.bases = tuple(var.roots())
    return replace(program, calls=tuple(calls))


def _candidates(call: Call, dense: set[Var]) -> list[Var]:
    out = call.outs[0] if len(call.outs) == 1 else None
    if out is None or out not in dense or len(out.shape) == 0 or not takes_out(call.fn, call.args):
        return []
    operands = (
        call.reads if is_elementwise(call.fn) else call.reads[:1] if call.fn is aten.addmm.default else []
    )
    if call.fn is aten.addmm.default and call.reads.count(operands[0]) > 1:
        return []
    return [var for var in operands if var in dense and (var.shape, var.dtype) == (out.shape, out.dtype)]
