"""An op of unknown effect is never dropped or repeated, and keeps its order among its kind."""

from dataclasses import replace

import pytest
import torch

from fshard.ir.effects import Effect
from fshard.manual import ops
from fshard.passes.schedule.gathers import gather_units
from fshard.passes.schedule.instructions import Compute, Start, depths, in_order, needed
from fshard.passes.schedule.overlap import overlap
from tests.passes.schedule.stages import GRADIENTS, calls_of, compute, layers, local_value

aten = torch.ops.aten

each_effect = pytest.mark.parametrize("effect", [Effect.PURE, Effect.UNKNOWN])


@each_effect
def test_an_unread_op_on_constants_is_dropped_only_if_it_is_pure(effect):
    constant = compute(aten.ones.default)
    instrs = [constant, compute(aten.sin.default, *constant.outputs, effect=effect)]
    assert needed(instrs, ()) == overlap(instrs, (), {}) == ([] if effect is Effect.PURE else instrs)


@each_effect
def test_a_scalar_op_moves_up_only_if_it_is_pure(effect):
    large = compute(aten.sin.default, local_value(), effect=effect)
    scalar = compute(aten.cos.default, local_value(()), effect=effect, shape=())
    assert (overlap([large, scalar], (), {}) == [large, scalar]) == (effect is Effect.UNKNOWN)


@each_effect
def test_sorting_and_merging_count_the_order_as_a_dependency(effect):
    early, late = (compute(aten.neg.default, local_value()) for _ in range(2))
    first = compute(aten.sin.default, *early.outputs, effect=effect)
    second = compute(aten.cos.default, local_value(), effect=effect)
    late, ordered = replace(late, inputs=second.outputs), effect is Effect.UNKNOWN
    assert (in_order([first, second, early]) == [early, first, second]) == ordered
    assert depths([early, first, second, late], {early, late}) == {early: 0, late: ordered}


def test_an_early_start_takes_along_the_effects_before_its_operand():
    x = local_value()
    product = compute(aten.mm.default, x, x)
    first, second = (compute(op, x, effect=Effect.UNKNOWN) for op in (aten.sin.default, aten.cos.default))
    total = compute(ops.all_reduce, *second.outputs, effect=Effect.COMMUNICATES, extra=("dp", 2, "sum"))
    *effects, start, hidden, _ = overlap([product, first, second, total], total.outputs, {})
    assert effects == [first, second] and isinstance(start.action, Start) and hidden is product


@each_effect
def test_an_op_on_a_weight_follows_a_regather_only_if_it_is_pure(effect):
    def fn(params, x):
        return GRADIENTS({name: layer | {"w": layer["w"].exp()} for name, layer in params.items()}, x)

    def with_effect(instr):
        if instr.target is not aten.exp.default:
            return instr
        return replace(instr, action=Compute(instr.action.op.but(effect=effect), instr.action.choice))

    instrs, *rest = calls_of("gather_units", fn, layers(), torch.empty(4, 8))
    targets = [instr.target for instr in gather_units([*map(with_effect, instrs)], *rest)[0]]
    assert targets.count(aten.exp.default) == (4 if effect is Effect.PURE else 3)
