"""The norm of a flat-sharded tensor outside a step, which `clip_grad_norm_` asks of each gradient."""

import torch
from torch import Tensor
from torch.distributed.tensor import Shard

from fshard.compat.tensors import make_dtensor
from fshard.ir import Layout
from fshard.runtime.ranks.comm import Communicator


def pending_norm(
    local: Tensor, layout: Layout, comm: Communicator, ord: float, dtype: torch.dtype | None
) -> Tensor:
    """Returns the norm, of an order above 0, as a `DTensor` whose reduction is pending. Nothing is sent."""
    assert layout.slot is not None
    distinct = {*layout.slot.segment.axes, *layout.split_axes}
    is_replica = any(position for axis, position in enumerate(comm.coords) if axis not in distinct)
    own = local.new_zeros(1) if is_replica or not local.numel() else local.detach()
    norms = torch.linalg.vector_norm(own, ord, keepdim=True, dtype=dtype)
    each = make_dtensor(norms, comm.mesh, (Shard(0),) * comm.mesh.ndim, (comm.mesh.size(),))
    total: Tensor = torch.linalg.vector_norm(each, ord)
    return total
