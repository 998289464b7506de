"""Casts that are folded into a unit's collectives."""

import torch
from torch.func import grad

from fshard.passes.schedule.instructions import Gather, Reduce
from fshard.passes.schedule.reshards import fold_casts
from tests.passes.schedule.stages import calls_of, only


def folded(loss):
    params = {"l": {"w": torch.empty(8, 8)}}
    instrs, outputs = calls_of(
        "fold_casts", grad(lambda p, x: loss(p["l"]["w"], x)), params, torch.empty(4, 8)
    )
    after = fold_casts(instrs, outputs)
    (gather,), (reduce,) = only(after, Gather), only(after, Reduce)
    assert only(instrs, Gather)[0].outputs[0].value.dtype == torch.float32
    return gather.outputs[0].value.dtype, reduce.inputs[0].value.dtype


def test_a_parameter_that_is_only_read_narrow_travels_narrow():
    assert folded(lambda w, x: (x.bfloat16() @ w.bfloat16()).sin().sum()) == (torch.bfloat16, torch.bfloat16)


def test_one_wide_reader_keeps_it_wide():
    wide = folded(lambda w, x: ((x @ w).bfloat16() @ w.bfloat16()).sin().sum())
    assert wide == (torch.float32, torch.float32)
