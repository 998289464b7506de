"""Manual control: collectives by axis name, `constrain`, and the body of `shard_map`."""

from fshard.manual.collectives import (
    all_gather,
    all_to_all,
    axis_index,
    constrain,
    pmax,
    pmean,
    ppermute,
    psum,
    psum_scatter,
)

__all__ = [
    "all_gather",
    "all_to_all",
    "axis_index",
    "constrain",
    "pmax",
    "pmean",
    "ppermute",
    "psum",
    "psum_scatter",
]
