"""fshard's own kernels. In: one rank's plain tensors. Out: new ones.

- `Fused` runs a graph of elementwise ops and row reductions as one loop: `formulas` turns its ops into scalar
  terms, `source` writes those as C++, and `build` compiles that for the CPU or for CUDA.
- `attention` and `cross_entropy` are the ops that `passes.rewrite` puts in place of a step's own.
- `masks` cuts attention into blocks, `context` runs it on a split sequence, and `halo` reaches neighbours.

May import: `manual`, `capture` and the folders before them.
"""

from fshard.kernels.attention import ATTENTION, ATTENTION_BACKWARD, ATTENTION_BIAS
from fshard.kernels.cross_entropy import LINEAR_CROSS_ENTROPY
from fshard.kernels.formulas import IOTA, can_fuse, part_width
from fshard.kernels.fused import Fused
from fshard.kernels.masks import ATTENTION_MARKS

__all__ = [
    "ATTENTION",
    "ATTENTION_BACKWARD",
    "ATTENTION_BIAS",
    "ATTENTION_MARKS",
    "IOTA",
    "LINEAR_CROSS_ENTROPY",
    "Fused",
    "can_fuse",
    "part_width",
]
