"""Assertions about data."""

import torch

from fshard.rules.base import OpInfo, Strategy
from fshard.rules.build import MIN, Strategies, table


def _assertion(info: OpInfo) -> Strategies:
    """A pending `all` is true if every rank's share is, so each rank checks its own."""
    if info.inputs[0].dtype == torch.bool:
        yield Strategy((MIN,), ())


RULES = table({"_assert_async _assert_async.msg": _assertion})
