"""Which of a call's tensors share memory, so that writing in place to one would change another."""

from collections.abc import Hashable, Iterable, Sequence

from torch import Tensor

from fshard.compat.tensors import storage_id
from fshard.run.tensors.flat_shard import Form
from fshard.run.tensors.values import form_held, local_held


def _extent(x: Tensor) -> tuple[int, int]:
    """The addresses from its first element to just past its last."""
    start = x.data_ptr()
    if x.is_contiguous():
        return start, start + x.nbytes
    last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return start, start + x.itemsize * (last + 1)


class Claims:
    """Ranges of memory that a call reads, and those that it would overwrite."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int, int]] = []

    def add(self, local: Tensor, writer: int | None) -> None:
        start, stop = _extent(local)
        if start < stop:
            self._ranges.append((start, stop, -1 if writer is None else writer))

    def read(self, tensors: Iterable[Tensor]) -> None:
        for x in tensors:
            self.add(local_held(x), None)

    def overlaps(self) -> list[tuple[int, int]]:
        """Pairs of claims that overlap: at least one pair for each claim that overlaps any."""
        pairs, reach, owner = [], 0, -1
        for start, stop, writer in sorted(self._ranges):
            if start < reach:
                pairs.append((owner, writer))
            if stop > reach:
                reach, owner = stop, writer
        return pairs

    def contested(self) -> set[int]:
        """The writers whose memory something else claims too."""
        return {writer for pair in self.overlaps() for writer in pair if writer >= 0}


def shared_write(tensors: Sequence[Tensor], written: Sequence[int]) -> tuple[int, int] | None:
    """A written tensor and another that it overlaps. Sharded ones count if they are the same pieces."""
    claims, targets = Claims(), set(written)
    forms = [form_held(x) for x in tensors]
    at_risk = {form for i in written if (form := forms[i])}
    seen: dict[Hashable, int] = {}
    pairs = []
    for i, (x, form) in enumerate(zip(tensors, forms, strict=True)):
        key = _identity(x, form) if form and form in at_risk else id(x)
        if seen.setdefault(key, i) != i:
            pairs.append((seen[key], i))
        elif form is None:
            claims.add(local_held(x), i)
    both_ways = [pair for a, b in (*pairs, *claims.overlaps()) for pair in ((a, b), (b, a))]
    return next((pair for pair in both_ways if pair[0] in targets), None)


def _identity(x: Tensor, form: Form) -> Hashable:
    """Equal for aliases, on every rank or on none. Only a slot tells empty pieces of one buffer apart."""
    last = tuple(size - 1 for size in form.comm.shape.sizes)
    if form.layout.slot is None and 0 in form.layout.local_shape(form.shape, last):
        return id(x)
    local = local_held(x)
    return storage_id(local), local.storage_offset(), form
