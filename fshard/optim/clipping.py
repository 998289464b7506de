"""Gradient clipping."""

from typing import Any

import torch
from torch import Tensor

from fshard.errors import ArgumentError
from fshard.optim.base import Transform, stateless
from fshard.optim.leaves import as_real, is_float
from fshard.optim.scaling import scale
from fshard.trees import tree_leaves


def global_norm(tree: object) -> Tensor:
    """The 2-norm of all floating-point leaves together, in float32 or wider.

    >>> global_norm({"a": torch.tensor([3.0]), "b": torch.tensor(4.0)})
    tensor(5.)
    """
    leaves = [as_real(leaf) for leaf in tree_leaves(tree) if is_float(leaf)]
    # Sums of squares, not a norm of norms: each rank adds up its own, and one all-reduce joins them.
    squares = [leaf.to(torch.promote_types(leaf.dtype, torch.float32)).square().sum() for leaf in leaves]
    return sum(squares[1:], squares[0]).sqrt() if squares else torch.zeros(())


def clip_by_global_norm(max_norm: float) -> Transform[tuple[()]]:
    """Scales the updates down together, as `torch.nn.utils.clip_grad_norm_` does.

    >>> clip_by_global_norm(1.0).update([torch.tensor([3.0, 4.0])], ())[0]
    [tensor([0.6000, 0.8000])]
    """
    if not max_norm >= 0:
        raise ArgumentError(f"max_norm must not be negative, but is {max_norm}.")

    def clip(updates: Any, params: Any) -> Any:
        factor = (max_norm / (global_norm(updates) + 1e-6)).clamp(max=1.0)
        return scale(factor).update(updates, ())[0]

    return stateless(clip)
