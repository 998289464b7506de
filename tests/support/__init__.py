"""What the tests share: long-lived ranks, and the train steps that sharding must reproduce."""

from support.covering import covering
from support.decorator import on_ranks
from support.pool import Pool, Pools, mesh

__all__ = ["Pool", "Pools", "covering", "mesh", "on_ranks"]
