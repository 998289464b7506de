"""Local rewrites of a program, for fewer and cheaper calls."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fshard.ir.graph import map_call
from fshard.passes.lower.fusion import fuse
from fshard.passes.lower.program import Call, Emitter, Program, Var
from fshard.passes.lower.strides import CONFORMERS, dense_variables
from fshard.rules import is_elementwise
from fshard.rules.library.losses import MEAN_REDUCTION

aten = torch.ops.aten


def fused_backward(call: Call, makers: Mapping[Any, Call]) -> list[Call] | None:
    """Calls in place of this one, if it is log-softmax's backward and the only reader of the loss's."""
    if call.fn is not aten._log_softmax_backward_data.default or not call.outs:
        return None
    first, out = makers.get(call.args[0]), call.outs[0]
    if first is None or out is None or first.fn is not aten.nll_loss_backward.default:
        return None
    grad, _, target, weight, reduction, ignored, total = first.args
    _, logp, dim, _ = call.args
    by_rows = len(out.shape) == 2 and dim % 2 == 1 and out.nbytes
    if not by_rows or weight is not None or logp.dtype != out.dtype or logp.dtype.itemsize < 4:
        return None
    code, rows = Emitter(origin=call.origin, label=call.label), (out.shape[0], 1)
    scale = code.make(rows, out.dtype, _row_scales, grad, target, reduction, ignored, total)
    probabilities = code.make(out.shape, out.dtype, aten.exp.default, logp)
    scaled = code.make(out.shape, out.dtype, aten.mul.Tensor, probabilities, scale)
    out.bases = (scaled,)
    code.emit(_subtract_at_targets, (scaled, scale, target, ignored), (out,))
    code.calls[0].dense = code.calls[-1].dense = True
    return code.calls


def _row_scales(grad: Tensor, target: Tensor, reduction: int, ignored: int, total: Tensor) -> Tensor:
    scales = torch.where(target != ignored, grad / total if reduction == MEAN_REDUCTION else grad, 0)
    return scales.reshape(-1, 1).contiguous()


def _subtract_at_targets(x: Tensor, scale: Tensor, target: Tensor, ignored: int) -> Tensor:
    return x.scatter_add_(1, (target.long() * (target != ignored)).unsqueeze(1), -scale).contiguous()


RESHAPE = aten.reshape.default


def tidy(program: Program, device: torch.device, *, all_draws: bool) -> Program:
    """`all_draws` is as in `fuse`."""
    program = fuse(_pruned(_with_fused_cross_entropy(program)), device, all_draws=all_draws)
    for rewrite in (_without_reshapes, _without_conformers, _with_addmm):
        program = _pruned(rewrite(program))
    return program


def renamed(call: Call, names: dict[Var, Var]) -> Call:
    """`call`, reading other variables. Its results' bases follow."""
    if not any(var in names for var in call.reads):
        return call
    for var in call.outs:
        if var is not None:
            var.bases = tuple(names.get(base, base) for base in var.bases)
    args, kwargs = map_call(call.args, call.kwargs, Var, lambda var: names.get(var, var))
    return replace(call, args=args, kwargs=kwargs, holds=tuple(names.get(var, var) for var in call.holds))


def _with(program: Program, calls: Iterable[Call], names: dict[Var, Var] | None = None) -> Program:
    calls = tuple(calls)
    return replace(
        program, calls=calls, outputs=tuple((names or {}).get(var, var) for var in program.outputs)
    )


def _pruned(program: Program) -> Program:
    live: set[Var | None] = set(program.outputs)
    kept = []
    for call in reversed(program.calls):
        if call.effect not in ("pure", "view") or not live.isdisjoint(call.outs):
            kept.append(call)
            live.update(call.reads)
    return _with(program, reversed(kept))


def _without_reshapes(program: Program) -> Program:
    """A linear layer flattens its input and unflattens its result. Elementwise ops need neither."""
    dense = dense_variables(program)
    sources: dict[Var, Var] = {}  # of the reshapes that are views
    names: dict[Var, Var] = {}
    calls = []
    for original in program.calls:
        call = renamed(original, names)
        out, reads = call.outs[0] if len(call.outs) == 1 else None, call.reads
        if out is not None and call.fn is RESHAPE and call.args[0] in dense:
            source = sources.get(call.args[0], call.args[0])
            if source.shape == out.shape:
                names[out] = source
                continue
            sources[out], out.bases, out.copies = source, (source,), False
            call = replace(call, args=(source, out.shape))
        elif (
            out is not None and call.effect == "pure" and is_elementwise(call.fn) and reads and not out.bases
        ):
            shapes = {
                sources[var].shape if var in sources and var.shape == out.shape else None for var in reads
            }
            if len(shapes) == 1 and (shape := shapes.pop()) and out.shape and out in dense:
                sources[out] = flat = Var(shape, out.dtype)
                dense.add(flat)
                calls.append(renamed(replace(call, outs=(flat,)), {var: sources[var] for var in reads}))
                out.bases = (flat,)
                call = Call(
                    RESHAPE, (flat, out.shape), {}, (out,), "pure", origin=call.origin, label=call.label
                )
        calls.append(call)
    return _with(program, calls, names)


def _without_conformers(program: Program) -> Program:
    """Drop the stride checks of tensors that are known to pass them."""
    dense = dense_variables(program)
    rows = set(dense)  # the last dimension has stride 1
    names: dict[Var, Var] = {}
    calls = []
    for original in program.calls:
        call = renamed(original, names)
        if call.fn is aten.transpose.int and call.args[0] in rows and call.outs[0]:
            last = len(call.outs[0].shape) - 1
            if (
                last > 0
                and all(dim % (last + 1) != last for dim in call.args[1:])
                and call.outs[0].shape[-1] > 1
            ):
                rows.add(call.outs[0])
        if (
            call.fn in CONFORMERS
            and call.outs[0]
            and call.args[0] in (dense if call.fn is Tensor.contiguous else rows)
        ):
            names[call.outs[0]] = call.args[0]
        else:
            calls.append(call)
    return _with(program, calls, names)


def _sole_makers(program: Program) -> dict[Any, Call]:
    """The pure calls whose one result is read once."""
    uses: Counter[Var | None] = Counter(
        [*program.outputs, *(var for call in program.calls for var in call.reads)]
    )
    return {
        c.outs[0]: c
        for c in program.calls
        if c.effect == "pure" and len(c.outs) == 1 and uses[c.outs[0]] == 1
    }


def _with_addmm(program: Program) -> Program:
    """`y + mm(a, b)` as one call, where the two are adjacent so that nothing lives longer."""
    makers = _sole_makers(program)
    calls: list[Call] = []
    for call in program.calls:
        fused = call
        if call.fn is aten.add.Tensor and len(call.args) == 2 and not call.kwargs and calls and call.outs[0]:
            product, out = calls[-1], call.outs[0]
            others = [arg for arg in call.args if makers.get(arg) is not product]
            alike = all(
                isinstance(x, Var) and (x.shape, x.dtype) == (out.shape, out.dtype) for x in call.args
            )
            if product.fn is aten.mm.default and len(others) == 1 and alike:
                fused = replace(call, fn=aten.addmm.default, args=(others[0], *product.args))
        calls.append(fused)
    return _with(program, calls)


def _with_fused_cross_entropy(program: Program) -> Program:
    makers = _sole_makers(program)
    return _with(program, (new for call in program.calls for new in fused_backward(call, makers) or [call]))
