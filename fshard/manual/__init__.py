"""Manual control: collectives by axis name, `constrain`, and the body of `shard_map`.

In: the user's tensors. Out: in a trace, `torch.ops.fshard` ops for propagation to read; elsewhere, calls on
the bound `Axis`. May import: `capture` and the folders before it.
"""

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
