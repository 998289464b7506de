"""How often, and with what, each unit is gathered."""

import pytest
import torch

import fshard
from fshard.passes.schedule.gathers import gather_units
from fshard.passes.schedule.instructions import Gather
from tests.passes.schedule.stages import GRADIENTS, calls_of, layers, only


@pytest.mark.parametrize(("strategy", "again"), [("full_shard", [("l1", 1)]), ("shard_grad_op", [])])
def test_a_unit_is_gathered_again_with_only_what_the_backward_pass_reads(strategy, again):
    """The last unit is still there, and the first has no input gradient to compute."""
    policy = fshard.path_policy({"*": fshard.Wrap(strategy)})
    args = calls_of("gather_units", GRADIENTS, layers(), torch.empty(4, 8), policy=policy)
    gathers = only(gather_units(*args)[0], Gather)
    assert len(only(args[0], Gather)) == 6
    assert [(g.action.unit.path, len(g.inputs)) for g in gathers] == [("l0", 2), ("l1", 2), ("l2", 2), *again]
