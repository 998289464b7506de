"""Local rewrites of a program, for fewer and cheaper calls."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from fshard.ir.patterns import Bindings, Named, match_call
from fshard.passes.lower.fusion import fuse
from fshard.passes.lower.loops import with_products_accumulated, with_totals_in_place
from fshard.passes.lower.program import Call, Emitter, Program, Var, sole_makers
from fshard.passes.lower.strides import CONFORMERS, dense_variables
from fshard.rules import is_elementwise
from fshard.rules.library.losses import MEAN_REDUCTION

aten = torch.ops.aten

_RESHAPE = aten.reshape.default
_LOSS_BACKWARD = (
    aten.nll_loss_backward.default,
    "grad",
    "x",
    "target",
    None,
    "reduction",
    "ignored",
    "total",
)
_CROSS_ENTROPY_BACKWARD = (aten._log_softmax_backward_data.default, _LOSS_BACKWARD, "logp", "dim", "dtype")
_PRODUCT_AND_SUM = (aten.add.Tensor, "addend", Named("product", (aten.mm.default, "left", "right")))


def tidy(program: Program, device: torch.device, *, all_draws: bool) -> Program:
    """Returns the program after all the rewrites, and fusion. `all_draws` is as in `fuse`."""
    program = with_products_accumulated(_pruned(_with_fused_cross_entropy(program)))
    program = fuse(program, device, all_draws=all_draws)
    for rewrite in (_without_reshapes, _without_conformers, _with_addmm):
        program = _pruned(rewrite(program))
    return with_totals_in_place(program)


def _pruned(program: Program) -> Program:
    """Drops the calls that have no effect, and whose results nothing reads."""
    live: set[Var | None] = set(program.outputs)
    kept = []
    for call in reversed(program.calls):
        if call.effect not in ("pure", "view") or not live.isdisjoint(call.outs):
            kept.append(call)
            live.update(call.reads)
    return replace(program, calls=tuple(reversed(kept)))


def _with_fused_cross_entropy(program: Program) -> Program:
    """Joins the backward calls of a loss and its log-softmax. The loss's gradient has one entry a row."""
    lookup = sole_makers(program).get
    calls: list[Call] = []
    sharing: dict[Var, list[Var]] = {}
    for call in program.calls:
        found = match_call(_CROSS_ENTROPY_BACKWARD, call, lookup) if call.outs else None
        if not found or (out := call.outs[0]) is None or not _is_precise_and_by_rows(found, out):
            calls.append(call)
            continue
        code, scale = Emitter(calls, call.origin, call.label), Var((out.shape[0], 1), out.dtype)
        of_loss = [found[name] for name in ("grad", "target", "reduction", "ignored", "total")]
        code.emit(_row_scales, of_loss, (scale,), effect="pure", dense=True)
        probabilities = code.make(out.shape, out.dtype, aten.exp.default, found["logp"])
        scaled = code.make(out.shape, out.dtype, aten.mul.Tensor, probabilities, scale)
        sharing[out] = [scaled]
        code.emit(
            _subtract_at_targets, (scaled, scale, found["target"], found["ignored"]), (out,), dense=True
        )
    return program.with_calls(calls, sharing=sharing) if sharing else program


def _is_precise_and_by_rows(found: Bindings, out: Var) -> bool:
    by_rows = len(out.shape) == 2 and found["dim"] % 2 == 1 and out.nbytes > 0
    return bool(by_rows and found["logp"].dtype == out.dtype and found["logp"].dtype.itemsize >= 4)


def _row_scales(grad: Tensor, target: Tensor, reduction: int, ignored: int, total: Tensor) -> Tensor:
    scales = torch.where(target != ignored, grad / total if reduction == MEAN_REDUCTION else grad, 0)
    return scales.reshape(-1, 1).contiguous()


def _subtract_at_targets(x: Tensor, scale: Tensor, target: Tensor, ignored: int) -> Tensor:
    return x.scatter_add_(1, (target.long() * (target != ignored)).unsqueeze(1), -scale).contiguous()


def _without_reshapes(program: Program) -> Program:
    """Moves reshapes past elementwise calls and cancels them, such as those between two linear layers."""
    dense = dense_variables(program)
    sources: dict[Var, Var] = {}  # of the reshapes that are views
    replaced: dict[Var, Var] = {}
    calls = []
    for original in program.calls:
        call = original.renamed(replaced)
        out, reads = call.outs[0] if len(call.outs) == 1 else None, call.reads
        if out is not None and call.fn is _RESHAPE and call.args[0] in dense:
            source = sources.get(call.args[0], call.args[0])
            if source.shape == out.shape:
                replaced[out] = source
                continue
            sources[out] = source
            call = replace(call, args=(source, out.shape))
        elif out and call.effect == "pure" and reads and not out.bases and is_elementwise(call.fn):
            shapes = {sources[x].shape if x in sources and x.shape == out.shape else None for x in reads}
            if len(shapes) == 1 and (shape := shapes.pop()) and out.shape and out in dense:
                sources[out] = flat = Var(shape, out.dtype)
                dense.add(flat)
                calls.append(call.renamed(sources))
                call = Call(
                    _RESHAPE, (flat, out.shape), {}, (out,), "pure", origin=call.origin, label=call.label
                )
        calls.append(call)
    return program.with_calls(calls, replaced, {view: [source] for view, source in sources.items()})


def _without_conformers(program: Program) -> Program:
    """Drops the stride checks of tensors that are known to pass them."""
    dense = dense_variables(program)
    rows = set(dense)  # the last dimension has stride 1
    replaced: dict[Var, Var] = {}
    calls = []
    for call in program.calls:
        if (call.fn is aten.transpose.int or call.fn in CONFORMERS) and (out := call.outs[0]):
            x = replaced.get(call.args[0], call.args[0])
            if call.fn in CONFORMERS and x in (dense if call.fn is Tensor.contiguous else rows):
                replaced[out] = x
                continue
            if call.fn is aten.transpose.int and x in rows and _keeps_rows(out, call.args[1:]):
                rows.add(out)
        calls.append(call)
    return program.with_calls(calls, replaced)


def _keeps_rows(transposed: Var, dims: tuple[int, ...]) -> bool:
    rank = len(transposed.shape)
    return rank > 1 and transposed.shape[-1] > 1 and all(dim % rank != rank - 1 for dim in dims)


def _with_addmm(program: Program) -> Program:
    """Makes `y + mm(a, b)` one call, where the two are adjacent so that nothing lives longer."""
    makers, calls = sole_makers(program), list(program.calls)
    for position, (previous, call) in enumerate(itertools.pairwise(program.calls), 1):
        if previous.fn is not aten.mm.default or len(previous.outs) != 1 or not call.outs:
            continue
        adjacent = {var: previous for var in previous.outs if var in makers}
        if (found := match_call(_PRODUCT_AND_SUM, call, adjacent.get)) and (out := call.outs[0]):
            terms = found["addend"], found["product"]
            if all(isinstance(x, Var) and (x.shape, x.dtype) == (out.shape, out.dtype) for x in terms):
                args = found["addend"], found["left"], found["right"]
                calls[position] = replace(call, fn=aten.addmm.default, args=args)
    return replace(program, calls=tuple(calls))
