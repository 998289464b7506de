"""What the tests share: long-lived ranks, and the train steps that sharding must reproduce."""

import pytest

from support.covering import covering
from support.decorator import on_ranks
from support.pool import Pool, Pools, mesh

gathers_the_batch = pytest.mark.filterwarnings("ignore:These ops gather the batch")
"""Marks a test whose step mixes its examples on purpose."""

__all__ = ["Pool", "Pools", "covering", "gathers_the_batch", "mesh", "on_ranks"]
