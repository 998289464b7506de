"""What `debug` asks of autograd and functorch."""

from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def running_node_name() -> str:
    """Returns the name of the autograd node whose backward pass is running, if any."""
    node = _C._current_autograd_node()
    return "" if node is None else str(node.name())


def unwrapped(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Returns the tensor inside the transforms' wrappers, and its dimensions with those of `vmap` first."""
    functorch, dims = _C._functorch, list(range(x.ndim))
    while functorch.is_functorch_wrapped_tensor(x):
        if functorch.is_batchedtensor(x):
            batch = functorch.maybe_get_bdim(x)
            dims = [batch, *(dim + (dim >= batch) for dim in dims)]
        x = functorch.get_unwrapped(x)
    return x, tuple(dims)
