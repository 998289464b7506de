"""Gradient accumulation over microbatches."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from fshard.capture.loops import Addition, Attempts, Trial
from fshard.capture.recording import running_loops
from fshard.compat.tensors import innermost, storage_id, writes_to
from fshard.errors import ArgumentError
from fshard.errors.arguments import checks_arguments
from fshard.manual.body import current_body
from fshard.manual.linear import SETTLE, mark
from fshard.optim.base import Scalar, is_float
from fshard.trees import Path, Structure, flatten, leaves_like

Params = TypeVar("Params")
Batch = TypeVar("Batch")
Result = TypeVar("Result")

_MOST_UNROLLED = 2  # microbatches


@checks_arguments("fn", "weight")
def accumulate(
    fn: Callable[[Params, Batch], Result], n: int, weight: Callable[[Batch], Tensor | float] | None = None
) -> Callable[[Params, Batch], Result]:
    """Returns `fn(params, batch)`, made to average over the microbatches `batch[i::n]`, one at a time.

    Every tensor of the batch is split on dim 0. 0-d tensors and other values go to each microbatch.
    Those of a contiguous tensor are contiguous, and what `fn` writes to them reaches the batch.
    Every tensor and Python float of the result is averaged, integer tensors as floats.

    In a sharded step, `fn` is traced once for all the microbatches of one size, and runs as a loop. If it
    changes Python state that the step reads, or reads the microbatch's values, it is traced for each.

    Args:
        n: How many microbatches to make. A batch with fewer rows makes one of each row.
        weight: A microbatch's weight in the average, by default its rows. For a mean over tokens, count
            them. A microbatch of weight zero adds nothing, even if its result is NaN.

    >>> mean = accumulate(lambda scale, x: (scale * x).mean(), 2)
    >>> mean(2.0, torch.tensor([1.0, 2.0, 4.0, 5.0]))
    tensor(6.)
    """
    if isinstance(n, bool) or not isinstance(n, int) or n < 1:
        raise ArgumentError(
            f"accumulate's n is the number of microbatches, an int from 1 up, but it is {n!r}."
        )

    def accumulated(params: Params, batch: Batch) -> Result:
        microbatches = _Microbatches(batch, n)
        weights = microbatches.rows if weight is None else microbatches.map(weight)
        average = _Average(lambda micro: fn(params, micro), microbatches, _fractions(weights))
        return cast(Result, average.result())

    return accumulated


class _Share:
    """A microbatch's fraction of the total weight."""

    def __init__(self, fraction: Tensor | float) -> None:
        self.fraction, self.scalar, self.nothing = fraction, Scalar(fraction), fraction == 0


def _every_nth(x: Tensor, start: int, step: int) -> Tensor:
    return x[start::step]


class _Microbatches(Generic[Batch]):
    """The microbatches of a batch. `rows` has the size of each, the larger ones first."""

    def __init__(self, batch: Batch, n: int) -> None:
        leaves, structure = flatten(batch)
        lengths = {
            i: leaf.shape[0] for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.ndim
        }
        rows = next(iter(lengths.values()), None)
        if rows is None or any(other != rows for other in lengths.values()):
            paths = structure.paths()
            found = ", ".join(f"{'.'.join(('batch', *paths[i]))} has {size}" for i, size in lengths.items())
            raise ArgumentError(
                f"accumulate splits the batch's tensors on dim 0, so they need the same rows, but "
                f"{found or 'there are none'}. Close over the tensors that are not to be split."
            )
        self.n, self.leaves, self._structure, self._split = n, leaves, structure, lengths.keys()
        tensors = {id(leaves[i]): leaves[i] for i in lengths}
        memories = {key: storage_id(innermost(x)) for key, x in tensors.items()}
        sharers = Counter(memories.values())  # tensors that share memory must see each other's writes
        self._copied = {
            key for key, x in tensors.items() if x.is_contiguous() and sharers[memories[key]] == 1
        }
        self.larger = operator.index(rows % n)  # how many have a row more than the others
        fewer = rows // n
        self.rows = [fewer + 1] * self.larger + [fewer] * (n - self.larger if fewer > 0 else not self.larger)

    def map(self, fn: Callable[[Batch], Result]) -> list[Result]:
        return [self.call(fn, index, _every_nth) for index in range(len(self.rows))]

    def call(
        self, fn: Callable[[Batch], Result], index: int, pick: Callable[[Tensor, int, int], Tensor]
    ) -> Result:
        """Returns `fn` of a microbatch. It gets copies of strided rows, as models call `labels.view(-1)`."""
        leaves, copies = list(self.leaves), dict[int, tuple[Tensor, Tensor]]()
        for i in self._split:
            if id(x := leaves[i]) not in copies:
                rows = pick(x, index, self.n)
                copies[id(x)] = rows, _contiguous(rows) if id(x) in self._copied else rows
            leaves[i] = copies[id(x)][1]
        result = fn(cast(Batch, self._structure.unflatten(leaves)))
        for rows, copy in copies.values():
            if copy is not rows and writes_to(copy):
                rows.copy_(copy)
        return result


def _contiguous(x: Tensor) -> Tensor:
    """Returns `x`, or a copy that counts the writes to it, which one made in inference mode would not."""
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        return x.contiguous()


def _fractions(weights: Sequence[Tensor | float]) -> Tensor | list[float]:
    """Returns each weight's fraction of their sum."""
    for weight in weights:
        if not (weight.ndim == 0 if isinstance(weight, Tensor) else isinstance(weight, int | float)):
            found = f"shape {tuple(weight.shape)}" if isinstance(weight, Tensor) else repr(weight)
            raise ArgumentError(f"accumulate's weight must return a number or a 0-d tensor, not {found}.")
    tensors = [weight for weight in weights if isinstance(weight, Tensor)]
    if not tensors:
        total = sum(weights) or 1
        return [cast(float, weight / total) for weight in weights]
    device = tensors[0].device
    stacked = torch.stack([torch.as_tensor(weight, dtype=torch.float64, device=device) for weight in weights])
    return torch.where(stacked == 0, 0, stacked / stacked.sum())


class _Average(Generic[Batch]):
    """Sums the weighted results of the microbatches, in order. In a step, alike ones become a loop."""

    def __init__(
        self,
        run: Callable[[Batch], object],
        microbatches: _Microbatches[Batch],
        fractions: Tensor | list[float],
    ) -> None:
        self._run, self._microbatches, self._fractions = run, microbatches, fractions
        self._structure: Structure | None = None
        self._totals: list[Any] = []

    def result(self) -> object:
        loops, attempts, index = running_loops(), Attempts(), 0
        given = (*self._microbatches.leaves, self._fractions)
        if current_body() or any(isinstance(x, Tensor) and x.requires_grad for x in given):
            loops = None
        while index < len(self._microbatches.rows):
            trips = self._alike(index) if loops and self._microbatches.n > _MOST_UNROLLED else 1
            with (
                loops.trial(attempts, (self._run, *given)) if loops and trips > 1 else nullcontext() as trial
            ):
                index += self._add(index, trips, trial)
        assert self._structure is not None
        return self._structure.unflatten(self._totals)

    def _alike(self, index: int) -> int:
        """Returns how many microbatches, from this one on, differ only in the contents of tensors."""
        larger, fractions = self._microbatches.larger, self._fractions
        stop = larger if index < larger else len(self._microbatches.rows)
        if isinstance(fractions, Tensor):
            return stop - index
        return next((i for i in range(index + 1, stop) if fractions[i] != fractions[index]), stop) - index

    def _add(self, index: int, trips: int, trial: Trial | None) -> int:
        """Adds a microbatch, or all the `trips` if the trial can be their loop. Returns how many."""
        pick, fractions = trial.pick if trial else _every_nth, self._fractions
        if isinstance(fractions, Tensor):
            share = _Share(pick(fractions, index, self._microbatches.n).squeeze(0))
        else:
            share = _Share(fractions[index])
        result, earlier = self._microbatches.call(self._run, index, pick), self._totals
        terms: list[Any]
        if self._structure is None:
            leaves, self._structure = flatten(result)
            self._totals = terms = [_weighted(leaf, share) for leaf in leaves]
            earlier = [None] * len(terms)
        else:
            terms, self._totals = [], []
            leaves = leaves_like(self._structure, result)
            for total, leaf, path in zip(earlier, leaves, self._structure.paths(), strict=True):
                terms.append(_weighted(leaf, share))
                self._totals.append(_sum(total, terms[-1], path))
        additions = [Addition(*x) for x in zip(self._totals, terms, earlier, strict=True)]
        if not (trial and trial.repeat(trips, [x for x in additions if isinstance(x.total, Tensor)])):
            return 1
        self._totals = [
            x.total if isinstance(x.total, Tensor) else _repeated(x.total, x.term, trips - 1)
            for x in additions
        ]
        return trips


def _repeated(total: Any, term: Any, times: int) -> object:
    """Adds a result that is no tensor again and again, which rounds as the microbatches one by one do."""
    for _ in range(times if isinstance(total, float) else 0):
        total += term
    return total


def _weighted(leaf: object, share: _Share) -> object:
    if not isinstance(leaf, Tensor):
        return leaf * share.fraction if isinstance(leaf, float) else leaf
    x = leaf if is_float(leaf) else leaf.to(torch.get_default_dtype())
    if isinstance(share.nothing, Tensor):
        x = x.masked_fill(share.nothing, 0)
    elif share.nothing:
        return torch.zeros_like(x)
    return mark(SETTLE, x * share.scalar.like(x))


def _sum(total: Any, term: Any, path: Path) -> Any:
    if isinstance(total, Tensor) and isinstance(term, Tensor):
        if total.shape == term.shape:
            return total + term
        total, term = (f"shape {tuple(x.shape)}" for x in (total, term))
    elif isinstance(total, float) and isinstance(term, float):
        return total + term
    elif type(total) is type(term) and total == term:
        return total
    raise ArgumentError(
        f"accumulate can't average {'.'.join(('result', *path))}, which is {total} for one microbatch and "
        f"{term} for another. Return tensors that are means over the microbatch."
    )
