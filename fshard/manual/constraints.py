"""Pin where an intermediate value lives."""

from dataclasses import dataclass
from typing import TypeVar, cast

from torch import Tensor
from torch.distributed.tensor import Shard

from fshard.errors import PolicyError
from fshard.layout import Place, spell
from fshard.manual import ops
from fshard.manual.linear import LinearMap
from fshard.manual.region import current_region
from fshard.manual.specs import Dims, split_dims, spread, under_batch
from fshard.trace import is_tracing
from fshard.trace.forms.aliases import tie
from fshard.trees import Path, flatten

T = TypeVar("T")


def constrain(x: T, place: object) -> T:
    """Inside `shard`, lay `x` and its gradient out as `place` says. Elsewhere, return `x`.

    Data axes that `place` doesn't name stay as they are, and other axes don't split the value. `x` may
    be a tree, and `place` a `Place` or a tree prefix of them, with None for what is to be left alone.
    In a step the result is a copy, so after a write in place to it or to `x`, using the other is refused.

    >>> import torch
    >>> constrain(torch.ones(2), Place(tp=Shard(0)))
    tensor([1., 1.])
    """
    places = spread(place, x, "constrain's place")
    if not is_tracing() or current_region() is not None:
        return x
    leaves, structure = flatten(x)
    pinned = (
        _pin(leaf, spec, path) if isinstance(leaf, Tensor) and spec is not None else leaf
        for leaf, spec, path in zip(leaves, places, structure.paths(), strict=True)
    )
    return cast(T, structure.unflatten(pinned))


def _pin(x: Tensor, place: Place, path: Path) -> Tensor:
    if any(isinstance(p, Shard) and not -x.ndim <= p.dim < x.ndim for p in place.axes.values()):
        raise PolicyError(
            f"constrain's value {'.'.join(path)}".rstrip()
            + f" is {spell(tuple(x.shape), x.dtype)}, but it is placed as {place!r}. "
            f"It has {x.ndim} dimension(s): shard one of those, or use Replicate()."
        )
    names = tuple(place.axes)
    pinned = _Constrain(names, split_dims(x, place, names))(x)
    tie(pinned, x, "constrain")
    return pinned


@dataclass(frozen=True)
class _Constrain(LinearMap):
    names: tuple[str, ...]
    dims: Dims

    def run(self, x: Tensor) -> Tensor:
        return ops.constrain(x, self.names, self.dims)

    def transposed(self, cotangent: Tensor) -> Tensor:
        return self(cotangent)

    def batched(self, x: Tensor, dim: int) -> tuple[Tensor, int]:
        return _Constrain(self.names, under_batch(self.dims))(x.movedim(dim, 0)), 0
