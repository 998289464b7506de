"""Gradient accumulation over microbatches."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fshard.errors import ArgumentError
from fshard.errors.arguments import checks_arguments
from fshard.manual.linear import SETTLE, mark
from fshard.optim.base import Scalar, is_float
from fshard.trees import Path, flatten, leaves_like

Params = TypeVar("Params")
Batch = TypeVar("Batch")
Result = TypeVar("Result")


@checks_arguments("fn", "weight")
def accumulate(
    fn: Callable[[Params, Batch], Result], n: int, weight: Callable[[Batch], Tensor | float] | None = None
) -> Callable[[Params, Batch], Result]:
    """Returns `fn(params, batch)`, made to average over the microbatches `batch[i::n]`, one at a time.

    Every tensor of the batch is split on dim 0. 0-d tensors and other values go to each microbatch.
    Every tensor and Python float of the result is averaged, integer tensors as floats.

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
        microbatches, rows = _split(batch, n)
        shares = _shares(rows if weight is None else [weight(micro) for micro in microbatches])
        totals, structure = flatten(fn(params, microbatches[0]))
        totals = [_weighted(leaf, shares[0]) for leaf in totals]
        paths = structure.paths()
        for micro, share in zip(microbatches[1:], shares[1:], strict=True):
            totals = [
                _add(total, _weighted(leaf, share), path)
                for total, leaf, path in zip(
                    totals, leaves_like(structure, fn(params, micro)), paths, strict=True
                )
            ]
        return cast(Result, structure.unflatten(totals))

    return accumulated


class _Share:
    """A microbatch's fraction of the total weight."""

    def __init__(self, fraction: Tensor | float) -> None:
        self.fraction, self.scalar, self.nothing = fraction, Scalar(fraction), fraction == 0


def _split(batch: Batch, n: int) -> tuple[list[Batch], list[int]]:
    """Returns the microbatches, and the rows of each."""
    leaves, structure = flatten(batch)
    lengths = {i: len(leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.ndim}
    if len(set(lengths.values())) != 1:
        paths = structure.paths()
        found = ", ".join(f"{'.'.join(('batch', *paths[i]))} has {rows}" for i, rows in lengths.items())
        raise ArgumentError(
            f"accumulate splits the batch's tensors on dim 0, so they need the same rows, but "
            f"{found or 'there are none'}. Close over the tensors that are not to be split."
        )
    rows = next(iter(lengths.values()))
    starts = range(max(1, min(n, rows)))
    microbatches = [
        structure.unflatten(leaf[start::n] if i in lengths else leaf for i, leaf in enumerate(leaves))
        for start in starts
    ]
    return microbatches, [len(range(start, rows, n)) for start in starts]


def _shares(weights: Sequence[Tensor | float]) -> list[_Share]:
    for weight in weights:
        if not (weight.ndim == 0 if isinstance(weight, Tensor) else isinstance(weight, int | float)):
            found = f"shape {tuple(weight.shape)}" if isinstance(weight, Tensor) else repr(weight)
            raise ArgumentError(f"accumulate's weight must return a number or a 0-d tensor, not {found}.")
    tensors = [weight for weight in weights if isinstance(weight, Tensor)]
    if not tensors:
        total = sum(weights) or 1
        return [_Share(weight / total) for weight in weights]
    device = tensors[0].device
    stacked = torch.stack([torch.as_tensor(weight, dtype=torch.float64, device=device) for weight in weights])
    fractions = torch.where(stacked == 0, 0, stacked / stacked.sum())
    return [_Share(fraction) for fraction in fractions.unbind()]


def _weighted(leaf: object, share: _Share) -> object:
    if not isinstance(leaf, Tensor):
        return leaf * share.fraction if isinstance(leaf, float) else leaf
    x = leaf if is_float(leaf) else leaf.to(torch.get_default_dtype())
    if isinstance(share.nothing, Tensor):
        x = x.masked_fill(share.nothing, 0)
    elif share.nothing:
        return torch.zeros_like(x)
    return mark(SETTLE, x * share.scalar.like(x))


def _add(total: Any, term: Any, path: Path) -> Any:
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
