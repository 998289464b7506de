"""Lowers one op to a call on this rank's local tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fshard.compat.bindings import binding, returns_one_tensor
from fshard.compat.ops import is_view, op_name, packet_of
from fshard.errors import RuleError
from fshard.ir import Layout, Shape, Spans, spell
from fshard.ir.builder import draws
from fshard.ir.cut import is_one_range
from fshard.ir.graph import Op, Value, leaves_of, map_call, substitute
from fshard.ir.random import POSITIONS
from fshard.kernels import IOTA
from fshard.passes.lower.flat_dims import along_dims
from fshard.passes.lower.program import Var
from fshard.passes.lower.reductions import Reductions
from fshard.passes.lower.reshards import span_indices
from fshard.passes.lower.state import RankState
from fshard.passes.lower.strides import conformed
from fshard.passes.propagate import Execution
from fshard.passes.propagate.flat import FULL_REDUCTIONS
from fshard.passes.schedule.instructions import Compute, Instruction, LocalValue
from fshard.rules import Handler, OpInfo, Spec, describe, localize, vacant
from fshard.rules.registry import identity_of

aten = torch.ops.aten

_REINTERPRETING = (aten.view_as_complex.default, aten.view_as_real.default, aten.view.dtype)
_TRUE_VIEWS = {aten.t, aten.transpose, aten.permute, aten.expand, aten.slice, aten.select, aten.unsqueeze}

_SHARDS = 1_000_003  # seeds for each salt

_LocalCall = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class Handled:
    """A strategy's handler, as a function of the op's local tensors."""

    handler: Handler
    op: Op
    info: OpInfo
    axis: str

    def __call__(self, *tensors: Tensor) -> list[Any]:
        op, specs = self.op, self.info.outputs
        results = leaves_of(
            self.handler(describe(op.target, op.args, op.kwargs, self.info.inputs, specs, tensors), self.axis)
        )
        got = [spell(tuple(x.shape), x.dtype) if isinstance(x, Tensor) else None for x in results]
        due = [spec and spell(spec.local_shape, spec.dtype) for spec in specs]
        if len(got) != len(due) or any(want and have != want for have, want in zip(got, due, strict=True)):
            raise RuleError(
                f"The handler for {op_name(op.target)} at {op.origin.source} returned {got}, but its "
                f"strategy says that this rank's pieces are {due}. Test the rule with fshard.check_rule."
            )
        return results


def positions(state: RankState, local: LocalValue) -> Var:
    """Returns the counters that random values are a hash of, for this rank's piece only."""
    layout, value, shape = local.layout, local.value, state.shape(local)
    window = layout.slot.segment.piece(layout.slot.index, state.coords) if layout.slot else None
    held = Layout(layout.states).spans(value.shape, state.coords)
    if window and all(spans == ((0, size),) for spans, size in zip(held, value.shape, strict=True)):
        return state.code.make(shape, value.dtype, IOTA, shape, [1], window[0], value.device)
    if not window and all(map(is_one_range, held)):
        strides = [math.prod(value.shape[dim + 1 :]) for dim in range(len(held))]
        start = sum(spans[0][0] * stride for spans, stride in zip(held, strides, strict=True))
        return state.code.make(shape, value.dtype, IOTA, shape, strides, start, value.device)
    return state.code.make(shape, value.dtype, _global_indices, value.shape, held, window, value.device)


def _global_indices(
    shape: Shape, held: Sequence[Spans], window: tuple[int, int] | None, device: torch.device
) -> Tensor:
    """Returns the row-major position in the whole tensor of each element that this rank holds."""
    indices = torch.zeros((), dtype=torch.int64, device=device)
    for size, spans in zip(shape, held, strict=True):
        indices = indices.unsqueeze(-1) * size + span_indices(spans, device)
    return indices.view(-1)[window[0] : window[1]] if window else indices


def seeded(
    seed: int,
    salt: int,
    shard: int | Tensor,
    device: torch.device,
    fn: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Calls `fn` with the device's generator seeded for this call, op and shard, and then restores it."""
    generator = (
        torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index or 0]
    )
    saved = generator.get_state()
    generator.manual_seed((seed + (salt * _SHARDS + int(shard)) * 0x9E3779B97F4A7C15) % (1 << 63))
    try:
        return binding(fn, args)(*args, **kwargs)
    finally:
        generator.set_state(saved)


def _later_shard(shard: int, trip: Tensor, kernel_draws: int) -> Tensor:
    return trip * (kernel_draws * _SHARDS) + shard


def lower_op(state: RankState, reductions: Reductions, instr: Instruction, compute: Compute) -> None:
    """Emits the op's calls, and notes where its results lie."""
    op, execution = compute.op, compute.choice.execution
    inputs = [state.var(local) for local in instr.inputs]
    if execution is Execution.IDENTITY:
        state.vars[instr.outputs[0]] = inputs[0]
    elif op.target is POSITIONS:
        state.vars[instr.outputs[0]] = positions(state, instr.outputs[0])
    elif execution is Execution.FLAT_DIMS:
        state.vars[instr.outputs[0]] = along_dims(state, instr, op, inputs[0])
    elif execution is Execution.FLAT_REDUCE:
        state.vars[instr.outputs[0]] = _flat_reduction(state, op, inputs[0])
    else:
        inputs = [conformed(state.code, op, var, value) for var, value in zip(inputs, op.inputs, strict=True)]
        if (call := _local_call(state, instr, compute, inputs)) is None:
            return
        if draws(op):
            shard: int | Var = state.mesh.index(instr.outputs[0].layout.split_axes, state.coords)
            if instr.origin.section % 2 and state.loop:  # each trip goes on to the next salts
                trip, kernel_draws = state.loop
                shard = state.code.make((), torch.int64, _later_shard, shard, trip, kernel_draws)
            fn, args, kwargs = call
            call = (
                seeded,
                (
                    *(instr.origin.seeded or (state.seed, instr.origin.salt)),
                    shard,
                    op.results[0].device,
                    fn,
                    *args,
                ),
                kwargs,
            )
        _emit(state, reductions, instr, op, inputs, call)


def _result_values(instr: Instruction, op: Op) -> list[LocalValue | None]:
    supply = iter(instr.outputs)
    return [None if value is None else next(supply) for value in op.outputs]


def _local_call(
    state: RankState, instr: Instruction, compute: Compute, inputs: Sequence[Var]
) -> _LocalCall | None:
    """Returns what this rank calls, or else fills in the results, if it has no share in the op."""
    op, options = compute.op, compute.choice.options
    handlers = [(o.handler, name) for o, name in zip(options, state.mesh.names, strict=False) if o.handler]
    split = any(local.layout.split_axes for local in (*instr.inputs, *instr.outputs))
    if not (split or handlers or op.target in _REINTERPRETING):
        return op.target, *substitute(op.args, op.kwargs, Value, inputs)
    specs = [_spec(state, local) for local in instr.inputs]
    outputs = [None if local is None else _spec(state, local) for local in _result_values(instr, op)]
    info = describe(op.target, op.args, op.kwargs, specs, outputs)
    if handlers:
        return Handled(handlers[0][0], op, info, handlers[0][1]), inputs, {}
    if (fills := vacant(info, options)) is not None:
        for local, fill in zip(instr.outputs, fills, strict=True):
            state.vars[local] = _full(state, state.shape(local), fill, local.value)
        return None
    fn, args, kwargs = localize(info)
    return fn, *map_call(args, kwargs, Spec, dict(zip(specs, inputs, strict=True)).__getitem__)


def _emit(
    state: RankState,
    reductions: Reductions,
    instr: Instruction,
    op: Op,
    inputs: Sequence[Var],
    call: _LocalCall,
) -> None:
    fn, args, kwargs = call
    if fn is aten.view.default:
        fn = aten.reshape.default
    if fn is aten.reshape.default and inputs[0].shape == state.shape(instr.outputs[0]):
        state.vars[instr.outputs[0]] = inputs[0]
        return
    if instr.outputs and reductions.direct(instr.outputs[0], fn, args, kwargs):
        return
    bases = inputs if instr.aliases or is_view(fn) else ()
    flattens = fn is aten.reshape.default and op.inputs[0].strides and not op.results[0].strides
    copies = bool(flattens) or isinstance(fn, Handled)
    made = {local: state.new(local, *bases, copies=copies) for local in instr.outputs}
    state.vars.update(made)
    # A pure call is hoisted if its operands are constants, which the seed of one that draws never is.
    pure = made and (op.effect.may.hoist or draws(op)) and not isinstance(fn, Handled)
    effect = "view" if packet_of(fn) in _TRUE_VIEWS else "pure" if pure else "other"
    outs = [None if local is None else made[local] for local in _result_values(instr, op)] if made else []
    state.code.emit(fn, args, outs, kwargs=kwargs, effect=effect, single=returns_one_tensor(fn))


def _spec(state: RankState, local: LocalValue) -> Spec:
    return Spec(local.value.shape, local.value.dtype, local.layout.spans(local.value.shape, state.coords))


def _full(state: RankState, shape: Shape, fill: object, value: Value) -> Var:
    return state.code.make(
        shape, value.dtype, torch.full, shape, fill, dtype=value.dtype, device=value.device
    )


def _flat_reduction(state: RankState, op: Op, x: Var) -> Var:
    out, kind = op.results[0], FULL_REDUCTIONS[op.target]
    if x.shape == (0,):
        return _full(state, out.shape, identity_of(kind, out.dtype), out)
    if kind == "sum":
        total = state.code.make((), out.dtype, torch.sum, x, dtype=out.dtype)
    else:
        by_packet: dict[object, Callable[..., Tensor]] = {aten.any: torch.any, aten.all: torch.all}
        reduce = by_packet.get(packet_of(op.target), torch.amax if kind == "max" else torch.amin)
        total = state.code.make((), out.dtype, reduce, x)
    return state.code.alias(out.shape, torch.reshape, total, out.shape) if out.shape else total
