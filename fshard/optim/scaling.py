"""Turns a direction into an update: the learning rate, weight decay and clipping."""

from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from fshard.errors import ArgumentError
from fshard.errors.arguments import checks_arguments
from fshard.optim.base import (
    Predicate,
    Scalar,
    Transform,
    as_real,
    is_float,
    map_floats,
    require_range,
    requiring,
    stateless,
    zero_count,
)
from fshard.optim.schedules import Schedule
from fshard.trees import broadcast_prefix, flatten, tree_leaves

T = TypeVar("T")

LearningRate = float | Tensor | Schedule
Mask = Predicate | Any
"""Which parameters decay: `mask(path, parameter)`, or a tree of booleans (a prefix will do)."""


class Counted(Protocol):
    @property
    def step(self) -> Tensor: ...


C = TypeVar("C", bound=Counted)


class StepState(NamedTuple):
    step: Tensor


@checks_arguments("factor")
def scale(factor: float | Tensor) -> Transform[tuple[()]]:
    """Multiplies each update by `factor`.

    >>> import torch
    >>> scale(2.0).update([torch.ones(1)], ())[0]
    [tensor([2.])]
    """

    def multiply(updates: Any, params: Any) -> Any:
        scalar = Scalar(factor)
        return map_floats(lambda u: u * scalar.like(u), updates)

    return stateless(multiply)


@checks_arguments()
def add_decayed_weights(weight_decay: float, mask: Mask = None) -> Transform[tuple[()]]:
    """Adds `weight_decay * parameter` to the updates that `mask` picks; by default, to all.

    >>> import torch
    >>> params = {"weight": torch.ones(1, 1), "bias": torch.ones(1)}
    >>> add_decayed_weights(0.5, lambda path, p: p.ndim > 1).update(params, (), params)[0]
    {'weight': tensor([[1.5000]]), 'bias': tensor([1.])}
    """
    require_range("weight_decay", weight_decay)

    def decay(updates: Any, params: Any) -> Any:
        if weight_decay == 0:
            return updates
        if params is None:
            raise ArgumentError("Weight decay needs the parameters: call update(grads, state, params).")
        chosen = choose_masked(mask, params)
        with requiring("update's params must be a tree of tensors like its updates"):
            return map_floats(
                lambda u, p, on: u.add(p, alpha=weight_decay) if on else u, updates, params, chosen
            )

    return stateless(decay)


@checks_arguments("direction")
def descend(
    direction: Transform[C], lr: LearningRate, weight_decay: float = 0.0, mask: Mask = None
) -> Transform[C]:
    """Returns an optimizer that moves against `direction`, with decoupled weight decay.

    Its state is that of `direction`, whose `step` drives the schedule.

    >>> import torch
    >>> from fshard.optim import scale_by_adam
    >>> adam = descend(scale_by_adam(), lr=0.1)
    >>> adam.update([torch.tensor(5.0)], adam.init([torch.tensor(0.0)]))[0]
    [tensor(-0.1000)]
    """
    require_rate(lr)
    decay = add_decayed_weights(weight_decay, mask)

    @checks_arguments()
    def update(updates: T, state: C, params: Any = None) -> tuple[T, C]:
        if isinstance(updates, Tensor) and not isinstance(params, Tensor | None):
            raise ArgumentError(
                "update takes a gradient for each parameter, but got one tensor as updates. Unlike JAX's "
                "value_and_grad, torch.func.grad_and_value returns the gradients first, then the loss."
            )
        rate = rate_at(lr, state.step)
        updates, state = direction.update(updates, state, params)
        updates, _ = decay.update(updates, (), params)
        return scale(-rate).update(updates, ())[0], state

    return Transform(direction.init, update)


@checks_arguments()
def scale_by_learning_rate(lr: LearningRate) -> Transform[StepState]:
    """Multiplies each update by `-lr`: the last link of a chain.

    >>> import torch
    >>> last = scale_by_learning_rate(lambda step: 1.0 / (step + 2))
    >>> last.update([torch.ones(1)], last.init([]))
    ([tensor([-0.5000])], StepState(step=tensor(1)))
    """

    def count(updates: T, state: StepState, params: Any = None) -> tuple[T, StepState]:
        return updates, StepState(state.step + 1)

    return descend(Transform(lambda params: StepState(zero_count(params)), count), lr)


def rate_at(lr: LearningRate, step: Tensor) -> float | Tensor:
    """Returns the rate. `capture`'s advice recognises a schedule by this function's name in the stack."""
    return lr if isinstance(lr, int | float | Tensor) else lr(step)


def require_rate(lr: object) -> None:
    if isinstance(lr, int | float):
        require_range("lr", lr)
    elif isinstance(lr, nn.Module) or not (isinstance(lr, Tensor) or callable(lr)):
        raise ArgumentError(
            f"lr must be a number, a 0-d tensor or a schedule, but is a {type(lr).__name__}. "
            "Unlike torch.optim's, this optimizer gets the parameters later, in init(params)."
        )


def choose_masked(mask: Mask, params: object) -> Any:
    leaves, structure = flatten(params)
    if not callable(mask):
        with requiring("mask must be a function, or a tree of booleans like the params"):
            return structure.unflatten(broadcast_prefix(True if mask is None else mask, params))
    pairs = zip(structure.paths(), leaves, strict=True)
    return structure.unflatten([is_float(p) and mask(".".join(path), p) for path, p in pairs])


@checks_arguments()
def global_norm(tree: object) -> Tensor:
    """Returns the 2-norm of all floating-point leaves together, in float32 or wider.

    >>> global_norm({"a": torch.tensor([3.0]), "b": torch.tensor(4.0)})
    tensor(5.)
    """
    leaves = [as_real(leaf) for leaf in tree_leaves(tree) if is_float(leaf)]
    # Sums of squares, not a norm of norms: each rank adds up its own, and one all-reduce joins them.
    squares = [leaf.to(torch.promote_types(leaf.dtype, torch.float32)).square().sum() for leaf in leaves]
    return sum(squares[1:], squares[0]).sqrt() if squares else torch.zeros(())


@checks_arguments()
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
