"""Checks what a trace can't know of a call's tensors: which share memory, and which have a `.grad`."""

import weakref
from collections.abc import Hashable, Iterable, Sequence

from torch import Tensor

from fshard.capture.call import Traced
from fshard.compat.tensors import storage_id
from fshard.errors import TraceError, warn
from fshard.passes.options import Options
from fshard.runtime.tensors.flat_shard import TensorSpec
from fshard.runtime.tensors.values import local_held, spec_held


class InputChecks:
    """Refuses the inputs with which a trace would not do what the eager step does."""

    def __init__(self, traced: Traced, options: Options) -> None:
        self._trace, self._leaves, self._options = traced.trace, traced.signature.leaves, options
        read = set(self._trace.reads_grad)
        # An input whose `.grad` would accumulate from call to call, and the tensor that it was last time.
        self._accumulating = next((i for i in self._trace.leaves_grad if i in read), None)
        self._last: weakref.ref[Tensor] | None = None

    def run(self, tensors: Sequence[Tensor]) -> None:
        """Raises or warns. A `.grad` doesn't cross a call, and the trace takes no two inputs to overlap."""
        for i in self._trace.reads_grad:
            if tensors[i].is_leaf and tensors[i].grad is not None:
                raise TraceError(
                    f"The step reads or adds to .grad of {self._name(i)}, which was filled before the call. "
                    "Set it to None, or pass the gradients as an argument."
                )
        if self._accumulating is not None:
            if self._last is not None and self._last() is tensors[self._accumulating]:
                warn(
                    "The step leaves gradients in its arguments' .grad, but they don't accumulate from call "
                    "to call. Set .grad to None in the step, or use fshard.accumulate."
                )
            self._last = weakref.ref(tensors[self._accumulating])
        if self._trace.written and (pair := _shared_write(tensors, self._trace.written)):
            written, other = map(self._name, pair)
            raise TraceError(
                f"The step changes {written} in place, and that shares memory with {other}. "
                "Pass a clone as one of them."
            )

    def _name(self, i: int) -> str:
        if i < len(self._leaves):
            return self._options.name(self._leaves[i].arg, self._leaves[i].keys)
        return self._trace.captured[i - len(self._leaves)].name


def _shared_write(tensors: Sequence[Tensor], written: Sequence[int]) -> tuple[int, int] | None:
    """Returns a written input and another that it overlaps. Of a strided `DTensor`, one element counts."""
    ranges, targets = MemoryRanges(), set(written)
    specs = [spec_held(x) for x in tensors]
    at_risk = {spec for i in written if (spec := specs[i])}
    seen: dict[Hashable, int] = {}
    pairs = []
    for i, (x, spec) in enumerate(zip(tensors, specs, strict=True)):
        key = _identity(x, spec) if spec and spec in at_risk else id(x)
        if seen.setdefault(key, i) != i:
            pairs.append((seen[key], i))
        elif spec is None:
            ranges.add(local_held(x), i)
        elif spec.layout.slot is None and (local := local_held(x)).numel():
            ranges.add(local if local.is_contiguous() else local.as_strided((1,), (1,)), i)
    both_ways = [pair for a, b in (*pairs, *ranges.overlaps()) for pair in ((a, b), (b, a))]
    return next((pair for pair in both_ways if pair[0] in targets), None)


def _identity(x: Tensor, spec: TensorSpec) -> Hashable:
    """Returns a key that aliases share, on all ranks or on none. Only a slot tells empty pieces apart."""
    last = tuple(size - 1 for size in spec.comm.shape.sizes)
    if spec.layout.slot is None and 0 in spec.layout.local_shape(spec.shape, last):
        return id(x)
    local = local_held(x)
    return storage_id(local), local.storage_offset(), spec


class MemoryRanges:
    """Collects the ranges of memory that a call reads or would overwrite, to find those that overlap."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int, int]] = []

    def add(self, local: Tensor, writer: int | None) -> None:
        """Adds a tensor's range, under the caller's number for it, or None if it is only read."""
        start, stop = _extent(local)
        if start < stop:
            self._ranges.append((start, stop, -1 if writer is None else writer))

    def add_read(self, tensors: Iterable[Tensor]) -> None:
        for x in tensors:
            self.add(local_held(x), None)

    def overlaps(self) -> list[tuple[int, int]]:
        """Returns pairs of overlapping ranges' numbers: at least one for each range that overlaps any."""
        pairs, reach, owner = [], 0, -1
        for start, stop, writer in sorted(self._ranges):
            if start < reach:
                pairs.append((owner, writer))
            if stop > reach:
                reach, owner = stop, writer
        return pairs

    def conflicting_writers(self) -> set[int]:
        """Returns the numbers of the ranges that overlap another."""
        return {writer for pair in self.overlaps() for writer in pair if writer >= 0}


def _extent(x: Tensor) -> tuple[int, int]:
    """Returns the addresses from its first element to just past its last."""
    start = x.data_ptr()
    if x.is_contiguous():
        return start, start + x.nbytes
    last = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    return start, start + x.itemsize * (last + 1)
