"""Rules for ops that rearrange dimensions."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import Shard

from fshard.compat.ops import aten_op
from fshard.ir import Shape
from fshard.ir.sizes import divides, gcd, lcm
from fshard.rules.base import Call, Factor, OpInfo, Strategy, named, results
from fshard.rules.build import (
    Family,
    Strategies,
    aligned,
    linear,
    local_shape,
    moves,
    other_dims,
    sized,
    uniform,
    wrap,
)


def _reshape(info: OpInfo) -> Strategies:
    """Splits where an old and a new dimension overlap, each seen as a digit of the flat index."""
    source, target = info.inputs[0].shape, results(info)[0].shape
    if 0 not in source:
        for dim, (low, high) in enumerate(_digits(source)):
            for new, (new_low, new_high) in enumerate(_digits(target)):
                step, period = lcm(low, new_low), gcd(high, new_high)
                if divides(step, period) and (period != step or 1 in (source[dim], target[new])):
                    before = Factor(dim, high // period, step // low)
                    yield Strategy((before,), (Factor(new, new_high // period, step // new_low),))
    yield from moves(info)


def _digits(shape: Shape) -> list[tuple[int, int]]:
    """Returns, for each dimension, how far the flat index goes in one move along it, and in all of them."""
    return [(math.prod(shape[dim + 1 :]), math.prod(shape[dim:])) for dim in range(len(shape))]


def _rearranged(info: OpInfo, origins: Iterable[int | None]) -> Strategies:
    """Splits each dimension of the result with its origin in the input, unless that is None."""
    for new, dim in enumerate(origins):
        if dim is not None:
            yield uniform(info, Shard(dim), Shard(new))
    yield from moves(info)


def _permute(info: OpInfo) -> Strategies:
    return _rearranged(info, wrap(named(info)["dims"], info.inputs[0].ndim))


def _transpose(info: OpInfo) -> Strategies:
    args, ndim = named(info), info.inputs[0].ndim
    first, second = wrap([args.get("dim0", 0), args.get("dim1", -1)], ndim)
    return _rearranged(info, ({first: second, second: first}.get(dim, dim) for dim in range(ndim)))


def _unsqueeze(info: OpInfo) -> Strategies:
    ndim = info.inputs[0].ndim
    (new,) = wrap(named(info)["dim"], ndim + 1)
    return _rearranged(info, [*range(new), None, *range(new, ndim)])


def _unfold(info: OpInfo) -> Strategies:
    ndim = info.inputs[0].ndim
    used = wrap(named(info)["dimension"], ndim)
    return _rearranged(info, (None if dim in used else dim for dim in range(ndim)))


def _unfold_backward(info: OpInfo) -> Strategies:
    ndim = results(info)[0].ndim
    yield from other_dims(info, [*wrap(named(info)["dim"], ndim), ndim])
    yield from linear(info)


def _off_diagonal(info: OpInfo, ndim: int) -> list[int]:
    args = named(info)
    return [dim for dim in range(ndim) if dim not in wrap([args["dim1"], args["dim2"]], ndim)]


def _diagonal(info: OpInfo) -> Strategies:
    return _rearranged(info, _off_diagonal(info, info.inputs[0].ndim))


def _onto_diagonal(info: OpInfo) -> Strategies:
    """Splits the other dimensions. The last input is the diagonal, and any before it is like the result."""
    for own, dim in enumerate(_off_diagonal(info, results(info)[0].ndim)):
        yield Strategy((*(Shard(dim) for _ in info.inputs[1:]), Shard(own)), (Shard(dim),))
    yield from moves(info)


def _expand(info: OpInfo) -> Strategies:
    shape = results(info)[0].shape
    for dim in range(len(shape)):
        yield uniform(info, aligned(info.inputs[0], shape, dim), Shard(dim))
    yield from moves(info)


def _reinterpret(info: OpInfo) -> Strategies:
    """Splits the dimensions that keep their size as the elements change type."""
    sizes = zip(info.inputs[0].shape, results(info)[0].shape, strict=False)
    return (uniform(info, Shard(dim)) for dim, (old, new) in enumerate(sizes) if old == new)


def _as_reshape(info: OpInfo) -> Call:
    return aten_op("reshape"), (info.inputs[0], local_shape(info)), {}


def view_as_complex(x: Tensor) -> Tensor:
    """Does `torch.view_as_complex`, whatever the strides."""
    if x.stride(-1) != 1 or any(step % 2 for step in (*x.stride()[:-1], x.storage_offset())):
        x = x.clone(memory_format=torch.contiguous_format)
    return torch.view_as_complex(x)


def view_as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj())


def view_as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype.itemsize != dtype.itemsize:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.view(dtype)


_RESHAPES = "view _unsafe_view view_copy squeeze squeeze.dim squeeze.dims"

VIEWS = Family(
    rules={
        _RESHAPES: _reshape,
        "permute": _permute,
        "t transpose.int": _transpose,
        "unsqueeze": _unsqueeze,
        "expand": _expand,
        "unfold": _unfold,
        "unfold_backward": _unfold_backward,
        "diagonal": _diagonal,
        "diag_embed diagonal_backward diagonal_scatter": _onto_diagonal,
        "view_as_real view_as_complex view.dtype": _reinterpret,
    },
    lowerings={
        _RESHAPES: _as_reshape,
        "expand unfold_backward diagonal_backward": sized,
        "view_as_complex": lambda info: (view_as_complex, info.inputs, {}),
        "view_as_real": lambda info: (view_as_real, info.inputs, {}),
        "view.dtype": lambda info: (view_as_dtype, (info.inputs[0], results(info)[0].dtype), {}),
    },
)
