"""Skips updates whose gradients are not finite, and scales a float16 loss so that few are."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fshard.errors import ArgumentError
from fshard.errors.arguments import checks_arguments
from fshard.optim.base import Transform, as_real, is_float, map_floats, zero_count
from fshard.trees import flatten, leaves_like, tree_leaves

T = TypeVar("T")
S = TypeVar("S")


class LossScaleState(NamedTuple):
    scale: Tensor
    """What the step must multiply its loss by."""
    streak: Tensor
    """The finite steps since the scale was last due to change."""
    inner: Any
    """The state of the optimizer."""


@checks_arguments()
def all_finite(tree: object) -> Tensor:
    """Returns whether no floating-point leaf holds an infinity or a NaN, as a 0-d tensor.

    >>> all_finite({"a": torch.ones(2), "b": torch.tensor(float("inf"))})
    tensor(False)
    """
    # Each rank adds up its own counts, and one all-reduce joins them. A norm could overflow.
    counts = [_count_nonfinite(as_real(leaf)) for leaf in tree_leaves(tree) if is_float(leaf)]
    return sum(counts[1:], counts[0]) == 0 if counts else torch.ones((), dtype=torch.bool)


def _count_nonfinite(leaf: Tensor) -> Tensor:
    return torch.where(leaf.abs() < torch.inf, 0.0, 1.0).sum()


@checks_arguments("transform")
def apply_if_finite(transform: Transform[S]) -> Transform[S]:
    """Skips each update whose gradients hold an infinity or a NaN. The state is that of `transform`.

    A skipped update leaves every bit of the state and the parameters as it was. The device makes the choice,
    so the host doesn't wait for it.

    >>> from fshard.optim import adamw, apply_updates
    >>> optimizer, params = apply_if_finite(adamw()), [torch.ones(2)]
    >>> updates, state = optimizer.update([torch.tensor([1.0, torch.nan])], optimizer.init(params), params)
    >>> apply_updates(params, updates), state.step
    ([tensor([1., 1.])], tensor(0))
    """

    @checks_arguments()
    def update(updates: T, state: S, params: Any = None) -> tuple[T, S]:
        return _update_if(all_finite(updates), transform, updates, state, params)

    return Transform(transform.init, update)


@checks_arguments("transform", "init_scale", "growth_interval")
def loss_scale(
    transform: Transform[Any],
    init_scale: float = 2.0**16,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
) -> Transform[LossScaleState]:
    """Does what `torch.amp.GradScaler` does. The step must differentiate `loss * state.scale`.

    `transform` gets the gradients divided by the scale, in float32 or wider, so clipping belongs inside it.
    If they are not finite, the update is skipped and the scale is multiplied by `backoff_factor`. After
    `growth_interval` finite steps in a row, it is multiplied by `growth_factor`.

    >>> from fshard.optim import sgd
    >>> optimizer, params = loss_scale(sgd(0.5), init_scale=8.0), [torch.ones(1)]
    >>> state = optimizer.init(params)
    >>> optimizer.update([state.scale * torch.ones(1)], state, params)[0]
    [tensor([-0.5000])]
    >>> optimizer.update([torch.tensor([torch.inf])], state, params)[1].scale
    tensor(4.)
    """
    for name, holds, rule, value in (
        ("init_scale", 0 < init_scale <= torch.finfo(torch.float32).max, "a positive float32", init_scale),
        ("growth_factor", growth_factor > 1, "above 1", growth_factor),
        ("backoff_factor", 0 < backoff_factor < 1, "between 0 and 1", backoff_factor),
        ("growth_interval", growth_interval >= 1, "at least 1", growth_interval),
    ):
        if not holds:
            raise ArgumentError(f"{name} must be {rule}, but is {value}.")

    def init(params: Any) -> LossScaleState:
        streak = zero_count(params)
        scale = torch.full_like(streak, init_scale, dtype=torch.float32)
        return LossScaleState(scale, streak, transform.init(params))

    @checks_arguments()
    def update(updates: T, state: LossScaleState, params: Any = None) -> tuple[T, LossScaleState]:
        scale = state.scale.double()
        inverse = scale.reciprocal().float()
        updates = map_floats(lambda g: g.to(torch.promote_types(g.dtype, torch.float32)) * inverse, updates)
        finite = all_finite(updates)
        updates, inner = _update_if(finite, transform, updates, state.inner, params)
        streak = torch.where(finite, state.streak + 1, 0)
        due, grown = streak >= growth_interval, (scale * growth_factor).float()
        kept = torch.where(due & grown.isfinite(), grown, state.scale)
        scale = torch.where(finite, kept, (scale * backoff_factor).float())
        return updates, LossScaleState(scale, torch.where(due, 0, streak), inner)

    return Transform(init, update)


def _update_if(finite: Tensor, transform: Transform[S], updates: T, state: S, params: Any) -> tuple[T, S]:
    updates, advanced = transform.update(updates, state, params)
    # Only a negative zero leaves every number as it is: -0.0 + 0.0 is 0.0.
    updates = map_floats(
        lambda u: torch.where(finite, u, complex(-0.0, -0.0) if u.is_complex() else -0.0), updates
    )
    leaves, structure = flatten(advanced)
    kept = []
    for path, new, old in zip(structure.paths(), leaves, leaves_like(structure, state), strict=True):
        if isinstance(new, Tensor) and isinstance(old, Tensor) and new.shape == old.shape:
            kept.append(new if new is old else torch.where(finite, new, old))
        elif not isinstance(new, Tensor) and not isinstance(old, Tensor) and new == old:
            kept.append(new)
        else:
            raise ArgumentError(
                f"An update can't be skipped, since the transform changes {'.'.join(('state', *path))} other "
                "than in a tensor's values. Have its init make a tensor for each thing that changes."
            )
    return updates, structure.unflatten(kept)
