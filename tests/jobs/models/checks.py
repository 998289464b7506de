"""What the end-to-end tests assert about values and plans."""

from collections import Counter

import torch

import fshard


def assert_matches(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(fshard.gather(actual), expected, atol=tolerance, rtol=tolerance)


def unit_traffic(plan, kind):
    """By path, how many collectives of this kind move each unit."""
    return Counter(c.unit for c in plan.collectives if c.kind == kind and c.unit is not None)


def other_traffic(plan):
    """The collectives that move something other than a unit."""
    return [c for c in plan.collectives if c.unit is None]


def assert_plain_fsdp(plan, largest_sum=64):
    """A gather for each pass and one reduce-scatter for each unit. Apart from that, only small sums."""
    assert not plan.fallbacks and not plan.batch_gathers, str(plan)
    paths = {unit.path for unit in plan.units}
    gathers = unit_traffic(plan, "all_gather")
    assert gathers.keys() == paths and max(gathers.values()) <= 2, str(plan)
    assert unit_traffic(plan, "reduce_scatter") == dict.fromkeys(paths, 1), str(plan)
    assert all(c.kind == "all_reduce" and c.nbytes <= largest_sum for c in other_traffic(plan)), str(plan)
