"""Muon: momentum, orthogonalised by Newton-Schulz iterations."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from fshard.errors import ArgumentError
from fshard.errors.arguments import checks_arguments
from fshard.ir import spell
from fshard.manual.linear import SPREAD, mark
from fshard.optim.base import Transform, advance, is_float, map_floats, require_range, zero_count, zeros_like
from fshard.optim.momentum import MomentumState
from fshard.optim.scaling import LearningRate, Mask, descend
from fshard.trees import flatten

T = TypeVar("T")

Coefficients = tuple[float, float, float]
Adjustment = Literal["original", "match_rms_adamw"] | None

_COEFFICIENTS: Coefficients = (3.4445, -4.7750, 2.0315)
_GAINS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


@checks_arguments()
def orthogonalize(
    stack: Tensor, coefficients: Coefficients = _COEFFICIENTS, steps: int = 5, eps: float = 1e-7
) -> Tensor:
    """Pushes the singular values of each matrix in `stack` towards 1.

    >>> values = torch.linalg.svdvals(orthogonalize(torch.tensor([[[9.0, 0.0], [0.0, 1.0]]])))
    >>> bool(((values - 1).abs() < 0.4).all())
    True
    """
    if stack.ndim != 3:
        raise ArgumentError(
            f"orthogonalize's stack needs three dimensions, not the shape {tuple(stack.shape)}."
        )
    a, b, c = coefficients
    tall = stack.shape[1] > stack.shape[2]
    x = stack.mT if tall else stack
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=eps)
    for _ in range(steps):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


@checks_arguments("nesterov", "ns_coefficients", "eps", "ns_steps")
def scale_by_muon(
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: Coefficients = _COEFFICIENTS,
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Adjustment = None,
) -> Transform[MomentumState]:
    """Gives Muon's direction. Matrices of one shape are stacked and orthogonalised together, in bfloat16.

    Under `shard` each stack is dealt out over the mesh, so one rank does the work for each matrix.

    >>> direction, grads = scale_by_muon(), [torch.eye(2, 3)]
    >>> direction.update(grads, direction.init(grads))[0][0].shape
    torch.Size([2, 3])
    """
    require_range("momentum", momentum)
    gain = _GAINS.get(adjust_lr_fn or "original")
    if gain is None:
        raise ArgumentError(f"adjust_lr_fn must be one of {list(_GAINS)}, not {adjust_lr_fn!r}.")

    def init(params: Any) -> MomentumState:
        _require_matrices(params)
        return MomentumState(zero_count(params), zeros_like(params))

    @checks_arguments()
    def update(updates: T, state: MomentumState, params: Any = None) -> tuple[T, MomentumState]:
        mu = advance(lambda m, g: m.lerp(g, 1 - momentum), state.mu, updates)
        blended = map_floats(lambda g, m: g.to(m.dtype).lerp(m, momentum) if nesterov else m, updates, mu)
        leaves, structure = flatten(blended)

        def orthogonal(stack: Tensor) -> Tensor:
            return orthogonalize(mark(SPREAD, stack), ns_coefficients, ns_steps, eps)

        for shape, members in _by_shape(leaves).items():
            halves = [leaves[index].bfloat16() for index in members]
            results = map(orthogonal, halves) if len(shape) == 3 else orthogonal(torch.stack(halves)).unbind()
            for index, result in zip(members, results, strict=True):
                leaves[index] = result.to(leaves[index].dtype) * gain(*shape[-2:])
        return structure.unflatten(leaves), MomentumState(state.step + 1, mu)

    return Transform(init, update)


@checks_arguments()
def muon(
    lr: LearningRate = 1e-3,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: Coefficients = _COEFFICIENTS,
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Adjustment = None,
    *,
    mask: Mask = None,
) -> Transform[MomentumState]:
    """Does what `torch.optim.Muon` does. It takes only matrices: `partitioned` gives the rest to another.

    A leaf of three dimensions is a stack of matrices, such as a layer's experts, and each is treated alone.

    >>> optimizer, params = muon(0.02), {"w": torch.eye(2)}
    >>> updates, state = optimizer.update(params, optimizer.init(params), params)
    >>> bool((updates["w"].diagonal() < 0).all())
    True
    """
    direction = scale_by_muon(momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn)
    return descend(direction, lr, weight_decay, mask)


def _by_shape(leaves: list[Any]) -> dict[torch.Size, list[int]]:
    groups: dict[torch.Size, list[int]] = defaultdict(list)
    for index, leaf in enumerate(leaves):
        if is_float(leaf) and leaf.numel() > 0:
            groups[leaf.shape].append(index)
    return groups


def _require_matrices(params: object) -> None:
    leaves, structure = flatten(params)
    for path, leaf in zip(structure.paths(), leaves, strict=True):
        if is_float(leaf) and (leaf.ndim not in (2, 3) or leaf.is_complex()):
            found = spell(tuple(leaf.shape), leaf.dtype)
            raise ArgumentError(
                f"muon takes only real matrices or stacks, but {'.'.join(path) or 'params'} is {found}. "
                "Use partitioned(lambda path, p: p.ndim == 2, muon(), adamw())."
            )
