"""Stochastic gradient descent, with or without momentum."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fshard.errors import ArgumentError
from fshard.errors.arguments import checks_arguments
from fshard.optim.base import Scalar, Transform, advance, map_floats, require_range, zero_count, zeros_like
from fshard.optim.scaling import LearningRate, Mask, add_decayed_weights, descend

T = TypeVar("T")


class MomentumState(NamedTuple):
    step: Tensor
    mu: Any
    """The momentum of each parameter; `None` if the optimizer keeps none."""


@checks_arguments("dampening?")
def trace(momentum: float, dampening: float = 0.0, nesterov: bool = False) -> Transform[MomentumState]:
    """Keeps momentum as `torch.optim.SGD` does: the first gradient is not dampened.

    >>> heavy, grads = trace(0.5), [torch.tensor(1.0)]
    >>> _, state = heavy.update(grads, heavy.init(grads))
    >>> heavy.update(grads, state)[0]
    [tensor(1.5000)]
    """
    require_range("momentum", momentum)
    if nesterov and (momentum == 0 or dampening != 0):
        raise ArgumentError("Nesterov momentum needs a momentum above zero, and no dampening.")

    def init(params: Any) -> MomentumState:
        return MomentumState(zero_count(params), zeros_like(params) if momentum else None)

    @checks_arguments()
    def update(updates: T, state: MomentumState, params: Any = None) -> tuple[T, MomentumState]:
        if not momentum:
            return updates, MomentumState(state.step + 1, None)
        fresh = updates
        if dampening:
            weight = Scalar(1 - dampening * (state.step > 0).double())
            fresh = map_floats(lambda g: g * weight.like(g), updates)
        mu = advance(lambda m, g: torch.add(g, m, alpha=momentum), state.mu, fresh)
        updates = map_floats(lambda g, m: g.add(m, alpha=momentum) if nesterov else m, updates, mu)
        return updates, MomentumState(state.step + 1, mu)

    return Transform(init, update)


@checks_arguments("dampening?")
def sgd(
    lr: LearningRate = 1e-3,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    *,
    mask: Mask = None,
) -> Transform[MomentumState]:
    """Does what `torch.optim.SGD` does. Weight decay joins the gradient before momentum, where `mask` says.

    >>> optimizer, grads = sgd(0.1), {"w": torch.tensor([2.0])}
    >>> optimizer.update(grads, optimizer.init(grads))[0]
    {'w': tensor([-0.2000])}
    """
    decay = add_decayed_weights(weight_decay, mask)
    rest = descend(trace(momentum, dampening, nesterov), lr)

    @checks_arguments()
    def update(updates: T, state: MomentumState, params: Any = None) -> tuple[T, MomentumState]:
        return rest.update(decay.update(updates, (), params)[0], state, params)

    return Transform(rest.init, update)
