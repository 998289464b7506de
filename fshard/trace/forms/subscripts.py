"""`x[i]` for a 0-d integer tensor, which eager torch reads into Python."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.compat.functorch import innermost
from fshard.graph import Value
from fshard.trace.forms.aliases import tie
from fshard.trace.recorder import Recorder

_POSITIONS = (torch.int64, torch.int32, torch.int16, torch.int8)


class _Pick(NamedTuple):
    """`x[index]` is `x[narrowing][rest]`."""

    narrowing: tuple[Any, ...]  # keeps one entry of one dimension
    rest: tuple[Any, ...]


@dataclass(frozen=True)
class _Read:
    x: Tensor
    index: Any
    positions: list[Value]
    result: Tensor


class Subscripts:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._reads: dict[int, _Read] = {}  # by the identity of the result

    def get(self, x: Tensor, index: Any) -> Tensor:
        if (pick := self._pick(x, index)) is None:
            return x[index]
        piece = x[pick.narrowing]
        tie(piece, x, "indexing with a 0-d tensor")
        result = self.get(piece, pick.rest)
        self._reads[id(result)] = _Read(x, index, self._positions(index), result)
        return result

    def set(self, x: Tensor, index: Any, value: Any) -> None:
        if (pick := self._pick(x, index)) is None:
            x[index] = value
            return
        read = self._reads.pop(id(value), None)
        if read and read.x is x and read.index is index and read.positions == self._positions(index):
            # The end of `x[i] += 1`, which puts the changed copy where it came from.
            self._recorder.memory.excuse(self._recorder.inputs.adopt(innermost(x)), innermost(value))
        piece = x[pick.narrowing]
        self.set(piece, pick.rest, value)
        x[pick.narrowing] = piece

    def select(self, input: Tensor, dim: Any, index: Any) -> Tensor:
        if not (self._is_unknown(index) and -input.ndim <= dim < input.ndim):
            return input.select(dim, index)
        return self.get(input, (*[slice(None)] * (dim % input.ndim), index))

    def _is_unknown(self, item: object) -> bool:
        scalar = isinstance(item, Tensor) and item.ndim == 0 and item.dtype in _POSITIONS
        return scalar and isinstance(item, Tensor) and self._recorder.known(innermost(item)) is None

    def _positions(self, index: Any) -> list[Value]:
        return [self._recorder.value_of(innermost(i)) for i in _items(index) if isinstance(i, Tensor)]

    def _pick(self, x: Tensor, index: Any) -> _Pick | None:
        items = _items(index)
        at = next((k for k, item in enumerate(items) if self._is_unknown(item)), None)
        if at is None:
            return None
        if sum(map(_dims_taken, items)) > x.ndim:
            raise IndexError(f"too many indices for tensor of dimension {x.ndim}")
        if any(item is ... for item in items[:at]):
            dim = x.ndim - sum(map(_dims_taken, items[at:]))
        else:
            dim = sum(map(_dims_taken, items[:at]))
        position = items[at].to(x.device, torch.int64).unsqueeze(0)
        return _Pick((*[slice(None)] * dim, position), (*items[:at], 0, *items[at + 1 :]))


def _items(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _dims_taken(item: Any) -> int:
    if item is None or item is ... or isinstance(item, bool):
        return 0
    if isinstance(item, (int, slice)):
        return 1
    tensor = torch.as_tensor(item)
    return tensor.ndim if tensor.dtype in (torch.bool, torch.uint8) else 1
