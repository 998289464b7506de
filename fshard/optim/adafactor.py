"""Adafactor: a second moment that is kept as means over the rows and the columns of each matrix."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fshard.errors import ArgumentError
from fshard.errors.arguments import checks_arguments
from fshard.optim.base import Scalar, Transform, is_float, require_range, requiring, zero_count
from fshard.optim.scaling import LearningRate, Mask, choose_masked, rate_at, require_rate
from fshard.trees import flatten, leaves_like, tree_map

T = TypeVar("T")


class AdafactorState(NamedTuple):
    step: Tensor
    row_var: Any
    """The running mean of the squared gradient over each row; `None` for a vector or a number."""
    col_var: Any
    """The same over each column."""
    variance: Any
    """The running mean of the squared gradient itself; `None` for a matrix."""


@checks_arguments()
def adafactor(
    lr: LearningRate = 1e-2,
    beta2_decay: float = -0.8,
    eps: tuple[float | None, float] = (None, 1e-3),
    d: float = 1.0,
    weight_decay: float = 0.0,
    *,
    mask: Mask = None,
) -> Transform[AdafactorState]:
    """Does what `torch.optim.Adafactor` does. A leaf's last two dimensions are its rows and columns.

    >>> optimizer, params = adafactor(), {"w": torch.ones(2, 3)}
    >>> updates, state = optimizer.update(params, optimizer.init(params), params)
    >>> updates["w"][0], state.row_var["w"].shape, state.col_var["w"].shape
    (tensor([-0.0100, -0.0100, -0.0100]), torch.Size([2]), torch.Size([3]))
    """
    require_rate(lr)
    eps1, eps2 = eps
    require_range("eps[0]", eps1 or 0)
    require_range("eps[1]", eps2)
    require_range("weight_decay", weight_decay)
    if not beta2_decay <= 0:
        raise ArgumentError(f"beta2_decay must not be above 0, but is {beta2_decay}.")
    if not d >= 1:
        raise ArgumentError(f"d must be at least 1, but is {d}.")

    @checks_arguments()
    def update(updates: T, state: AdafactorState, params: Any = None) -> tuple[T, AdafactorState]:
        if params is None:
            raise ArgumentError("adafactor needs the parameters: call update(grads, state, params).")
        rate, step = rate_at(lr, state.step), state.step + 1
        steps = step.double()
        weight, relative = Scalar(steps**beta2_decay), Scalar(steps.rsqrt().clamp(max=rate))
        decay = Scalar(rate * weight_decay)

        def advance(mean: Tensor, squares: Tensor) -> Tensor:
            return mean.to(squares.dtype).lerp(squares, weight.like(squares))

        def one(p: Any, grad: Any, decays: bool, *moments: Any) -> tuple[Any, ...]:
            if not is_float(grad) or not grad.numel():
                return grad, *moments
            row, column, variance = moments
            floor = torch.finfo(p.dtype).eps if eps1 is None else eps1
            wide = p.to(torch.promote_types(p.dtype, torch.float32))
            grad = grad.to(wide.dtype)
            squares = grad * grad
            if p.ndim > 1:
                row = advance(row, squares.sum(-1) / p.shape[-1])
                column = advance(column, squares.sum(-2) / p.shape[-2])
                total = (row.sum(-1, keepdim=True) / p.shape[-2]).clamp(min=floor)
                estimate = (row / total).unsqueeze(-1) * column.unsqueeze(-2)
            else:
                estimate = variance = advance(variance, squares)
            direction = grad * estimate.clamp(min=floor * floor).rsqrt()
            size = _rms(wide).clamp(min=eps2) * relative.like(wide) / (_rms(direction) / d).clamp(min=1)
            change = direction * -size
            if weight_decay and decays:
                change = change - wide * decay.like(wide)
            news = zip((row, column, variance), moments, strict=True)
            return change, *(None if old is None else new.to(old.dtype) for new, old in news)

        leaves, structure = flatten(params)
        with requiring("update's updates and state must be trees like its params"):
            trees = updates, choose_masked(mask, params), *state[1:]
            rows = [
                one(*row) for row in zip(leaves, *(leaves_like(structure, x) for x in trees), strict=True)
            ]
        changes, *moments = (structure.unflatten([row[k] for row in rows]) for k in range(4))
        return changes, AdafactorState(step, *moments)

    return Transform(_init, update)


def _init(params: Any) -> AdafactorState:
    leaves, structure = flatten(params)
    for path, leaf in zip(structure.paths(), leaves, strict=True):
        if is_float(leaf) and leaf.is_complex():
            raise ArgumentError(f"adafactor takes real leaves, but {'.'.join(path) or 'params'} is complex.")

    def each(make: Callable[[Tensor], Tensor], factored: bool) -> Any:
        return tree_map(lambda p: make(p) if is_float(p) and (p.ndim > 1) == factored else None, params)

    def zeros(p: Tensor, kept: int) -> Tensor:
        return torch.zeros((*p.shape[:-2], p.shape[kept]), dtype=p.dtype, device=p.device)

    rows, columns = each(lambda p: zeros(p, -2), True), each(lambda p: zeros(p, -1), True)
    return AdafactorState(zero_count(params), rows, columns, each(torch.zeros_like, False))


def _rms(x: Tensor) -> Tensor:
    return ((x * x).sum() / x.numel()).sqrt()
