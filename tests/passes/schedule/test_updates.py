"""Which members' elementwise ops become one update."""

import pytest
import torch

from fshard.passes.schedule.instructions import Compute, FlatUpdate
from fshard.passes.schedule.updates import fuse_updates
from tests.passes.schedule.stages import calls_of, only


@pytest.mark.parametrize(("rates", "runs"), [((2, 2, 2), [3]), ((2, 2, 3), [1, 2]), ((2, 3, 2), [1, 1, 1])])
def test_consecutive_members_with_the_same_ops_share_an_update(rates, runs):
    def fn(params):
        return {"l": [(p * rate).exp() for p, rate in zip(params["l"], rates, strict=True)]}

    fused = fuse_updates(*calls_of("fuse_updates", fn, {"l": [torch.empty(n) for n in (4, 6, 2)]}))
    updates = only(fused, FlatUpdate)
    assert sorted(len(update.action.members) for update in updates) == runs and not only(fused, Compute)
    assert all(len(update.outputs) == len(update.action.members) for update in updates)
