"""One op on one rank's pieces."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fshard.compat.bindings import returns_one_tensor
from fshard.graph import (
    Op,
    Value,
    is_view,
    map_call,
    op_name,
    packet_of,
    substitute,
)
from fshard.layout import Shape, spell
from fshard.lower.frame import Frame
from fshard.lower.handlers import Handled
from fshard.lower.program import Collective, Kind, Var
from fshard.lower.randomness import positions, seeded
from fshard.lower.reductions import Reductions
from fshard.lower.strides import conformed
from fshard.propagate import Way
from fshard.propagate.markers import COLLECTIVES, collective_axis
from fshard.propagate.usage import FULL_REDUCTIONS
from fshard.rules import Spec, describe, localize, vacant
from fshard.rules.local import identity_of
from fshard.schedule.steps import Compute, Piece, Step
from fshard.trace import POSITIONS, draws

aten = torch.ops.aten

_REINTERPRETING = (aten.view_as_complex.default, aten.view_as_real.default, aten.view.dtype)
_TRUE_VIEWS = {aten.t, aten.transpose, aten.permute, aten.expand, aten.slice, aten.select, aten.unsqueeze}

_Local = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]


def lower_op(frame: Frame, reductions: Reductions, step: Step, compute: Compute, salt: int) -> None:
    op, way = compute.op, compute.choice.way
    inputs = [frame.var(piece) for piece in step.inputs]
    if way is Way.IDENTITY:
        frame.vars[step.outputs[0]] = inputs[0]
    elif op.target is POSITIONS:
        frame.vars[step.outputs[0]] = positions(frame, step.outputs[0])
    elif way is Way.FLAT_REDUCE:
        frame.vars[step.outputs[0]] = _flat_reduction(frame, op, inputs[0])
    else:
        inputs = [conformed(frame.code, op, var, value) for var, value in zip(inputs, op.inputs, strict=True)]
        if (local := _local_call(frame, step, compute, inputs)) is None:
            return
        if draws(op):
            shard = frame.mesh.index(step.outputs[0].layout.split_axes, frame.coords)
            fn, args, kwargs = local
            local = seeded, (frame.seed, salt * 1_000_003 + shard, op.results[0].device, fn, *args), kwargs
        _emit(frame, reductions, step, op, inputs, local)


def _result_pieces(step: Step, op: Op) -> list[Piece | None]:
    supply = iter(step.outputs)
    return [None if value is None else next(supply) for value in op.outputs]


def _local_call(frame: Frame, step: Step, compute: Compute, inputs: Sequence[Var]) -> _Local | None:
    """What this rank calls. None if it has no share in the op: the results have then been filled in."""
    op, options = compute.op, compute.choice.options
    handlers = [(o.handler, name) for o, name in zip(options, frame.mesh.names, strict=False) if o.handler]
    split = any(piece.layout.split_axes for piece in (*step.inputs, *step.outputs))
    if not (split or handlers or op.target in _REINTERPRETING):
        return op.target, *substitute(op.args, op.kwargs, Value, inputs)
    specs = [_spec(frame, piece) for piece in step.inputs]
    outputs = [None if piece is None else _spec(frame, piece) for piece in _result_pieces(step, op)]
    info = describe(op.target, op.args, op.kwargs, specs, outputs)
    if handlers:
        return Handled(handlers[0][0], op, info, handlers[0][1]), inputs, {}
    if (fills := vacant(info, options)) is not None:
        for piece, fill in zip(step.outputs, fills, strict=True):
            frame.vars[piece] = _full(frame, frame.shape(piece), fill, piece.value)
        return None
    fn, args, kwargs = localize(info)
    return fn, *map_call(args, kwargs, Spec, dict(zip(specs, inputs, strict=True)).__getitem__)


def _emit(
    frame: Frame, reductions: Reductions, step: Step, op: Op, inputs: Sequence[Var], local: _Local
) -> None:
    fn, args, kwargs = local
    if fn is aten.view.default:
        fn = aten.reshape.default
    if fn is aten.reshape.default and inputs[0].shape == frame.shape(step.outputs[0]):
        frame.vars[step.outputs[0]] = inputs[0]
        return
    if step.outputs and reductions.direct(step.outputs[0], fn, args, kwargs):
        return
    bases = inputs if step.aliases or is_view(fn) else ()
    made = {piece: frame.new(piece, *bases) for piece in step.outputs}
    frame.vars.update(made)
    if fn is aten.reshape.default and op.inputs[0].strides and not op.results[0].strides:
        made[step.outputs[0]].copies = True
    if isinstance(fn, Handled):
        for var in made.values():
            var.copies = True
    pure = made and op.target not in COLLECTIVES and not isinstance(fn, Handled)
    effect = "view" if packet_of(fn) in _TRUE_VIEWS else "pure" if pure else "other"
    outs = [None if piece is None else made[piece] for piece in _result_pieces(step, op)] if made else []
    call = frame.code.emit(fn, args, outs, kwargs=kwargs, effect=effect, single=returns_one_tensor(fn))
    if op.target in COLLECTIVES and inputs and frame.mesh.sizes[axis := collective_axis(op, frame.mesh)] > 1:
        kind = cast(Kind, op_name(op.target).split(".")[1])
        nbytes = max(var.nbytes for var in (*inputs, *made.values()))
        what = spell(op.inputs[0].shape, op.inputs[0].dtype, step.inputs[0].layout, frame.mesh)
        call.collectives = (
            Collective(kind, frame.mesh.named([axis]), nbytes, "in shard_map", what, op.origin.source),
        )


def _spec(frame: Frame, piece: Piece) -> Spec:
    return Spec(piece.value.shape, piece.value.dtype, piece.layout.spans(piece.value.shape, frame.coords))


def _full(frame: Frame, shape: Shape, fill: object, value: Value) -> Var:
    return frame.code.make(
        shape, value.dtype, torch.full, shape, fill, dtype=value.dtype, device=value.device
    )


def _flat_reduction(frame: Frame, op: Op, x: Var) -> Var:
    out, kind = op.results[0], FULL_REDUCTIONS[op.target]
    if x.shape == (0,):
        return _full(frame, out.shape, identity_of(kind, out.dtype), out)
    if kind == "sum":
        total = frame.code.make((), out.dtype, torch.sum, x, dtype=out.dtype)
    else:
        by_packet: dict[object, Callable[..., Tensor]] = {aten.any: torch.any, aten.all: torch.all}
        reduce = by_packet.get(packet_of(op.target), torch.amax if kind == "max" else torch.amin)
        total = frame.code.make((), out.dtype, reduce, x)
    return frame.code.alias(out.shape, torch.reshape, total, out.shape) if out.shape else total
