"""Adam with decoupled weight decay."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fshard.errors.arguments import checks_arguments
from fshard.optim.base import (
    Scalar,
    Transform,
    advance,
    as_real,
    map_floats,
    require_range,
    zero_count,
    zeros_like,
)
from fshard.optim.scaling import LearningRate, Mask, descend, require_rate

T = TypeVar("T")


class AdamState(NamedTuple):
    step: Tensor
    mu: Any
    """The running mean of each parameter's gradient."""
    nu: Any
    """The running mean of its square."""


@checks_arguments()
def scale_by_adam(betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8) -> Transform[AdamState]:
    """Gives Adam's direction: the mean gradient over its root mean square, both corrected for bias.

    >>> adam, grads = scale_by_adam(), [torch.tensor([-5.0, 0.1])]
    >>> adam.update(grads, adam.init(grads))[0][0].round(decimals=3).tolist()
    [-1.0, 1.0]
    """
    b1, b2 = betas
    require_range("betas[0]", b1, 1)
    require_range("betas[1]", b2, 1)
    require_range("eps", eps)

    def init(params: Any) -> AdamState:
        return AdamState(zero_count(params), zeros_like(params), zeros_like(params))

    def second_moment(nu: Tensor, grad: Tensor) -> Tensor:
        if nu.is_complex():
            return torch.view_as_complex(second_moment(as_real(nu), as_real(grad)))
        return torch.addcmul(nu * b2, grad, grad, value=1 - b2)

    @checks_arguments()
    def update(updates: T, state: AdamState, params: Any = None) -> tuple[T, AdamState]:
        step = state.step + 1
        # Both corrections are folded into two scalars, so that neither costs a pass over a moment.
        steps = step.double()
        root = (1 - torch.pow(b2, steps)).sqrt()
        floor, gain = Scalar(eps * root), Scalar(root / (1 - torch.pow(b1, steps)))

        def direction(mu: Tensor, nu: Tensor) -> Tensor:
            if mu.is_complex():
                return torch.view_as_complex(direction(as_real(mu), as_real(nu)))
            return mu / (nu.sqrt() + floor.like(nu)) * gain.like(mu)

        mu = advance(lambda m, g: m.lerp(g, 1 - b1), state.mu, updates)
        nu = advance(second_moment, state.nu, updates)
        return map_floats(lambda _, m, v: direction(m, v), updates, mu, nu), AdamState(step, mu, nu)

    return Transform(init, update)


@checks_arguments()
def adamw(
    lr: LearningRate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    *,
    mask: Mask = None,
) -> Transform[AdamState]:
    """Does what `torch.optim.AdamW` does. `mask(path, parameter)`, or a tree of booleans, picks what decays.

    >>> from fshard.optim import apply_updates
    >>> optimizer, params = adamw(0.1), {"w": torch.ones(2)}
    >>> updates, state = optimizer.update({"w": torch.tensor([3.0, -3.0])}, optimizer.init(params), params)
    >>> apply_updates(params, updates), state.mu
    ({'w': tensor([0.8990, 1.0990])}, {'w': tensor([ 0.3000, -0.3000])})
    """
    require_rate(lr)
    return descend(scale_by_adam(betas, eps), lr, weight_decay, mask)
