"""Which sums share a collective."""

import torch

import fshard
from fshard.passes.schedule.instructions import Reduce, Reshard
from fshard.passes.schedule.reductions import pack_small_sums, reduce_units
from tests.passes.schedule.stages import GRADIENTS, calls_of, layers, only


def reductions(policy=None, **axes):
    args = calls_of("reduce_units", GRADIENTS, layers(2), torch.empty(4, 8), policy=policy, **axes)
    return [(r.action.unit.path, r.action.axes, len(r.inputs)) for r in only(reduce_units(*args), Reduce)]


def test_each_unit_has_one_reduction():
    assert sorted(reductions()) == [("l0", (0,), 2), ("l1", (0,), 2)]


def test_a_replicated_unit_sums_its_shard_after_the_reduce_scatter():
    found = reductions(fshard.path_policy({"*": fshard.Wrap(over="shard")}), replica=2, shard=2)
    assert [each for each in found if each[0] == "l0"] == [("l0", (1,), 2), ("l0", (0,), 2)]


def test_small_sums_are_packed_unless_one_needs_the_other():
    def fn(params, x):
        mean = x.mean(0)
        return mean, x.square().sum(0), (x - mean).abs().sum(0)

    (instrs,) = calls_of("pack_small_sums", fn, {}, torch.empty(4, 8), policy=lambda _: None)
    packed = [len(instr.inputs) for instr in only(pack_small_sums(instrs), Reshard) if instr.communicates]
    assert packed == [2, 1]
