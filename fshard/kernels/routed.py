"""`routed_linear`, with its derivatives and its batching rule. Those need only itself and `ROUTED_OUTER`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fshard.compat.tensors import apply, is_transformed
from fshard.errors import ArgumentError
from fshard.errors.arguments import checks_arguments
from fshard.ir import spell
from fshard.kernels.experts import ROUTED_LINEAR, ROUTED_OUTER

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@checks_arguments()
def routed_linear(x: Tensor, weight: Tensor, index: Tensor) -> Tensor:
    """Multiplies each row by its own expert's matrix: row `r` of the result is `weight[index[r]] @ x[r]`.

    No row is dropped and no weight is copied. It is differentiable, and follows autocast as `linear` does.

    Args:
        x: [rows, in].
        weight: [experts, out, in].
        index: [rows] integers.

    >>> weight = torch.tensor([[[1.0, 0.0]], [[0.0, 10.0]]])
    >>> routed_linear(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), weight, torch.tensor([1, 0])).tolist()
    [[20.0], [3.0]]
    """
    if torch.amp.is_autocast_available(kind := x.device.type) and torch.is_autocast_enabled(kind):
        x, weight = (
            t.to(torch.get_autocast_dtype(kind)) if t.is_floating_point() and t.dtype != torch.float64 else t
            for t in (x, weight)
        )
    fits = (x.ndim, weight.ndim, index.ndim) == (2, 3, 1) and x.shape == (index.shape[0], weight.shape[2])
    if not fits or x.dtype != weight.dtype or index.dtype not in _INTEGERS:
        given = ", ".join(spell(tuple(t.shape), t.dtype) for t in (x, weight, index))
        raise ArgumentError(
            "routed_linear takes x[rows, in] and weight[experts, out, in] of one dtype, and integer "
            f"index[rows], but got {given}."
        )
    return _linear(x, weight, index.long())


def _linear(x: Tensor, weight: Tensor, index: Tensor) -> Tensor:
    if is_transformed(x) or is_transformed(weight):
        return apply(_RoutedLinear, x, weight, index)
    return _RoutedLinear.forward(x, weight, index)


def _outer(left: Tensor, right: Tensor, index: Tensor, experts: int) -> Tensor:
    if is_transformed(left) or is_transformed(right):
        return apply(_RoutedOuter, left, right, index, experts)
    return _RoutedOuter.forward(left, right, index, experts)


class _Bilinear(torch.autograd.Function):
    """A function that is linear in each of its first two arguments. The third is the index."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.save_for_forward(*inputs[:3])
        ctx.rest = inputs[3:]


class _RoutedLinear(_Bilinear):
    @staticmethod
    def forward(x: Tensor, weight: Tensor, index: Tensor) -> Tensor:
        result: Tensor = ROUTED_LINEAR(x, weight, index)
        return result

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        (x, weight, index), (grad,) = ctx.saved_tensors, cotangents
        x_grad = _linear(grad, weight.conj().transpose(1, 2), index) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return x_grad, None, None
        if weight.stride(1) < weight.stride(2):  # stored as [experts, in, out], so its gradient is made so
            return x_grad, _outer(x.conj(), grad, index, weight.shape[0]).transpose(1, 2), None
        return x_grad, _outer(grad, x.conj(), index, weight.shape[0]), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _product_rule(_linear, ctx, tangents)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        x, weight, index = (_batch_first(t, d, info.batch_size) for t, d in zip(args, in_dims, strict=True))
        if in_dims[1] is None:
            rows = _linear(x.flatten(0, 1), args[1], index.flatten())
        else:
            rows = _linear(x.flatten(0, 1), weight.flatten(0, 1), _among_all(index, weight.shape[1]))
        return rows.unflatten(0, x.shape[:2]), 0


class _RoutedOuter(_Bilinear):
    @staticmethod
    def forward(left: Tensor, right: Tensor, index: Tensor, experts: int) -> Tensor:
        result: Tensor = ROUTED_OUTER(left, right, index, experts)
        return result

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        (left, right, index), (grad,) = ctx.saved_tensors, cotangents
        left_grad = _linear(right.conj(), grad, index) if ctx.needs_input_grad[0] else None
        right_grad = _linear(left.conj(), grad.transpose(1, 2), index) if ctx.needs_input_grad[1] else None
        return left_grad, right_grad, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _product_rule(_outer, ctx, tangents)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        size, experts = info.batch_size, args[3]
        left, right, index = (_batch_first(t, d, size) for t, d in zip(args[:3], in_dims, strict=False))
        sums = _outer(left.flatten(0, 1), right.flatten(0, 1), _among_all(index, experts), size * experts)
        return sums.unflatten(0, (size, experts)), 0


def _product_rule(fn: Callable[..., Tensor], ctx: Any, tangents: tuple[Any, ...]) -> Tensor:
    first, second, index = ctx.saved_tensors
    return fn(tangents[0], second, index, *ctx.rest) + fn(first, tangents[1], index, *ctx.rest)


def _batch_first(x: Tensor, dim: int | None, size: int) -> Tensor:
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


def _among_all(index: Tensor, experts: int) -> Tensor:
    """Numbers the experts of all of a batch's problems in one sequence. A bad index stays one."""
    firsts = torch.arange(index.shape[0], device=index.device).unsqueeze(1) * experts
    valid = (index >= -experts) & (index < experts)
    return torch.where(valid, firsts + index % experts, index.shape[0] * experts).flatten()
