"""What a trace needs to know of an argument's strides.

They decide which views exist, and whether `reshape` and `contiguous` copy. A slice of a contiguous tensor
has no view that a contiguous one lacks, so it can share that one's trace, unless the step writes to it.
"""

from torch import Tensor
from torch.distributed.tensor import DTensor

Strides = tuple[int, ...]


def _as_slice(x: Tensor) -> Strides | None:
    """For a slice, strides with gaps where it has them, whatever their size."""
    strides, reach, step = [], 1, 1
    for size, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        if size > 1:
            if stride < reach:
                return None
            step, reach = step + (stride > reach), stride * size
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def traced_strides(x: Tensor, written: bool) -> Strides | None:
    """The strides to trace `x` with. None stands for contiguous, as every sharded tensor counts."""
    if isinstance(x, DTensor) or x.is_contiguous():
        return None
    if (sliced := _as_slice(x)) is None:
        return x.stride()
    return sliced if written else None
