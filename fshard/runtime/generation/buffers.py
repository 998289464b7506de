"""Changes a sharded cache between two steps: makes its buffers longer, and reorders its rows for beams."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from fshard.hf.caches import described
from fshard.ir import Layout, Shape, Split
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.tensors.flat_shard import TensorSpec, make_spec
from fshard.runtime.tensors.values import local_held, local_in, spec_held, wrap
from fshard.trees import flatten

WHAT = "the step generate"
"""What the ranks are in, whenever they check that they are still together."""


def _whole_along(spec: TensorSpec, dims: Container[int], shape: Shape) -> TensorSpec:
    """Returns the spec for this shape that splits all that `spec` does, but for `dims`."""
    layout, whole = spec.layout, Layout.whole(spec.comm.shape)
    for axis, state in enumerate(layout.states):
        if isinstance(state, Split) and state.dim in dims:
            layout = layout.on(axis, whole.states[axis])
    return make_spec(shape, spec.dtype, layout, spec.comm)


def resized(x: Tensor, start: int, stop: int, capacity: int) -> Tensor:
    """Returns a buffer of `capacity` positions, which begins with those of `x` from `start` to `stop`.

    No head is split in it, or each token's attention would have to move the whole buffer.
    """
    spec, dims = spec_held(x), (x.ndim - 2, x.ndim - 1)
    old = local_in(x, _whole_along(spec, dims, spec.shape)) if spec else x
    new = old.new_zeros(*old.shape[:-2], capacity, old.shape[-1])  # the ranks compare a replicated one
    new[..., : stop - start, :] = old[..., start:stop, :]
    return wrap(new, _whole_along(spec, dims, (*x.shape[:-2], capacity, x.shape[-1]))) if spec else new


def reorder_rows(comm: Communicator, cache: Any, sources: Tensor) -> Any:
    """Gives each row of the cache its source's values. Nothing is sent if all are on their row's rank."""
    leaves, _ = flatten(described(cache))
    tensors = {id(x): x for x in leaves if isinstance(x, Tensor) and x.shape[:1] == sources.shape}.values()
    wanted, spans = sources.tolist(), [_rows_held(x) for x in tensors]
    crosses = any(not start <= row < stop for start, stop in set(spans) for row in wanted[start:stop])
    crosses = bool(comm.control.agree(WHAT, ["its choice of beams"], flag=crosses)[0])
    for x, (start, stop) in zip(tensors, spans, strict=True):
        local, spec = local_held(x), spec_held(x)
        rows = torch.tensor(wanted[start:stop], dtype=torch.int64, device=local.device)
        if crosses and spec:
            local.copy_(local_in(x, _whole_along(spec, [0], spec.shape))[rows])
        else:
            local.copy_(local[rows - start])
    return cache


def _rows_held(x: Tensor) -> tuple[int, int]:
    if (spec := spec_held(x)) is None:
        return 0, len(x)
    return next(iter(spec.layout.spans(spec.shape, spec.comm.coords)[0]), (0, 0))
