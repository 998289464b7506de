"""Converts stored tensors without reading them, so that a rank can still read just its own piece.

A conversion is tried on meta tensors. Where it only cuts and joins long runs of bytes, each result is a
list of its sources' extents. Any other result is computed whole when it is read.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fshard.compat.ops import schema_of
from fshard.compat.tensors import storage_id
from fshard.compat.tracing import Interceptor
from fshard.errors import CheckpointError
from fshard.hf.conversions import Conversion, Translation
from fshard.io.safetensors import Extent, StoredTensor
from fshard.ir.graph import find_in_call

aten = torch.ops.aten

_MOST_RUNS = 4096


def translated(
    tensors: Mapping[str, StoredTensor], translation: Translation
) -> tuple[dict[str, StoredTensor], dict[str, StoredTensor]]:
    """Returns the tensors under their new names, and those whose new name was taken already."""
    results: dict[str, StoredTensor] = {}
    for conversion in translation.conversions:
        results |= _converted(conversion, [tensors[key] for key in conversion.sources])
    doubles: dict[str, StoredTensor] = {}
    for key, name in translation.renamed.items():
        if results.setdefault(name, tensors[key]) is not tensors[key]:
            doubles[key] = tensors[key]
    return results, doubles


def _converted(conversion: Conversion, sources: Sequence[StoredTensor]) -> dict[str, StoredTensor]:
    def compute(name: str) -> Tensor:
        return conversion.run([source.whole() for source in sources])[name].contiguous()

    tracker = _Tracker()
    metas = [tracker.new(source) for source in sources]
    try:
        with Interceptor(tracker.handle):
            results = conversion.run(metas)
    except Exception as error:
        raise CheckpointError(
            f"{conversion.sources[0]} can't be converted to the model's layout: {error}. Check that the "
            "weights are complete, and build the model with the configuration that they were saved from."
        ) from error
    return {
        name: tracker.stored(x) or StoredTensor.lazy(x, partial(compute, name)) for name, x in results.items()
    }


class _Tracker:
    """Knows which stored bytes the memory of some meta tensors would hold."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, StoredTensor]] = {}  # the tensor keeps its storage's id in use

    def new(self, stored: StoredTensor) -> Tensor:
        x = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
        self._known[storage_id(x)] = x, stored
        return x

    def stored(self, x: Tensor) -> StoredTensor | None:
        """Returns the values of `x`, if they are a few runs of known memory."""
        _, memory = self._known.get(storage_id(x), (x, None))
        outer, run = x.ndim, 1
        while outer and (x.shape[outer - 1] == 1 or x.stride(outer - 1) == run):
            outer, run = outer - 1, run * x.shape[outer - 1]
        if memory is None or memory.dtype != x.dtype or math.prod(x.shape[:outer]) > _MOST_RUNS:
            return None
        steps = ([i * x.stride(dim) for i in range(x.shape[dim])] for dim in range(outer))
        starts = (int(x.storage_offset()) + sum(offsets) for offsets in itertools.product(*steps))
        return StoredTensor(tuple(x.shape), x.dtype, tuple(memory.extents_of((i, i + run) for i in starts)))

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, schema = op(*args, **kwargs), schema_of(op)
        if schema.written:
            for x in find_in_call(args, kwargs, Tensor):
                self._known.pop(storage_id(x), None)
        elif op in (aten.cat.default, aten.stack.default):
            self._join(result, args[0], schema.bind(args, kwargs)["dim"] % result.ndim)
        elif op is aten.clone.default:
            self._join(result, args[:1], 0)
        return result

    def _join(self, result: Tensor, tensors: Sequence[Tensor], dim: int) -> None:
        parts = [part for part in map(self.stored, tensors) if part and part.dtype == result.dtype]
        rows = math.prod(result.shape[:dim])
        if len(parts) < len(tensors) or rows > _MOST_RUNS or not result.is_contiguous():
            return
        extents: list[Extent] = []
        for row, part in itertools.product(range(rows), parts):
            width = part.numel // rows
            extents += part.extents_of([(row * width, (row + 1) * width)])
        self._known[storage_id(result)] = result, StoredTensor(result.shape, result.dtype, tuple(extents))
