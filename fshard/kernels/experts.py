"""The ops of a mixture of experts, and their kernels, which work on rows that are sorted by expert.

A traced step holds `ROUTED_LINEAR` and `ROUTED_OUTER`, whose rows are independent, so that they split as any
matmul does. `passes.schedule.experts` then restates them with the other ops here, and shares each sort.
"""

import itertools
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fshard.compat.bindings import define_op, grouped_mm
from fshard.compat.ops import aten_op

_ALIGNMENT = 16  # bytes, of the operands of CUDA's grouped kernel and of their rows
_MOST_GROUPS = 1023  # that it takes


_ON_HOST = WeakTensorKeyDictionary()


def _ends_on_host(ends: Tensor) -> list[int]:
    """Reads a route's offsets, once for all its products: on a GPU the host waits for them."""
    if ends not in _ON_HOST:
        _ON_HOST[ends] = ends.tolist()
    found: list[int] = _ON_HOST[ends]
    return found


def counts_on_host(sent: Tensor, received: Tensor) -> Tensor:
    """Reads a dispatch's counts as [2, ranks, experts of a rank], once for all that it sends and returns."""
    if received not in _ON_HOST:
        _ON_HOST[received] = torch.stack([sent, received]).cpu()
    found: Tensor = _ON_HOST[received]
    return found


def sort_rows(index: Tensor, experts: int, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the order that sorts the rows by expert, its inverse, and where each of `groups` ends."""
    valid = (index >= -experts) & (index < experts)
    if not index.is_cpu:
        aten_op("_assert_async.msg")(valid.all(), "An index of routed_linear is out of bounds.")
    elif not valid.all():
        raise IndexError(f"routed_linear has {experts} experts, but got the index {int(index[~valid][0])}.")
    return _sorted(index % max(experts, 1), groups)


def _sorted(index: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    keys, order = index.to(torch.int16 if groups < 1 << 15 else torch.int32).sort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    each = torch.arange(groups, dtype=keys.dtype, device=keys.device)
    return order, inverse, torch.searchsorted(keys, each, right=True, out_int32=True)


def count_rows(ends: Tensor, ranks: int) -> Tensor:
    """Returns how many rows go to each expert, as [ranks, experts of a rank]."""
    return ends.diff(prepend=ends.new_zeros(1)).view(ranks, -1)


def sort_received(sent: Tensor, received: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns what `sort_rows` does, for the rows that arrive: each rank's in turn, sorted by expert."""
    ranks, groups = received.shape
    ends = counts_on_host(sent, received)[1].sum(0).cumsum(0).tolist()
    experts = torch.arange(groups, device=received.device).repeat(ranks)
    found = _sorted(experts.repeat_interleave(received.view(-1), output_size=ends[-1]), groups)
    _ON_HOST[found[2]] = ends
    return found


def take_rows(x: Tensor, order: Tensor, repeats: int) -> Tensor:
    """Returns `x.repeat_interleave(repeats, 0)[order]`, in one copy."""
    return x.index_select(0, order if repeats == 1 else order // repeats)


def sorted_mm(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Computes `routed_linear` on sorted rows. The experts that `ends` has beyond the weight's have none."""
    if weight.shape[2] == 1:  # a bias
        return weight.squeeze(2).index_select(0, _expert_of_each(x, ends)).mul_(x)
    x, matrices = x.contiguous(), weight.transpose(1, 2)
    if _has_grouped_kernel(x, weight if weight.is_contiguous() else matrices, len(weight)):
        return grouped_mm(x, matrices, ends[: len(weight)])
    out = x.new_empty(len(x), weight.shape[1])
    for matrix, (rows, into) in zip(matrices, _groups(ends, x, out), strict=False):
        if len(rows):
            torch.mm(rows, matrix, out=into)
    return out


def sorted_outer_mm(
    left: Tensor, right: Tensor, ends: Tensor, experts: int, out: Tensor | None = None
) -> Tensor:
    """Computes `ROUTED_OUTER` on sorted rows."""
    if left.is_cuda and 1 in (left.shape[1], right.shape[1]):  # a bias's gradient: one product, and no wait
        owns = _expert_of_each(left, ends) == torch.arange(experts, device=left.device).unsqueeze(1)
        wide, column = (left, right) if right.shape[1] == 1 else (right, left)
        sums = (torch.where(owns, column.t(), 0) @ wide).view(experts, left.shape[1], right.shape[1])
        return sums if out is None else out.copy_(sums)
    left, right = left.contiguous(), right.contiguous()
    if _has_grouped_kernel(left, right, experts):
        sums = grouped_mm(left.t(), right, ends[:experts])
        if _capability(left.device) != 9:  # Blackwell's kernel doesn't write the zeros of an empty group
            sums.masked_fill_((count_rows(ends[:experts], experts) == 0).unsqueeze(2), 0)
        return sums if out is None else out.copy_(sums)
    out = left.new_empty(experts, left.shape[1], right.shape[1]) if out is None else out
    for into, (first, second) in zip(out, _groups(ends, left, right), strict=False):
        torch.mm(first.t(), second, out=into)
    return out


def _expert_of_each(rows: Tensor, ends: Tensor) -> Tensor:
    return torch.searchsorted(ends, torch.arange(len(rows), dtype=ends.dtype, device=ends.device), right=True)


def _groups(ends: Tensor, first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each expert's rows of both tensors."""
    for start, stop in itertools.pairwise([0, *_ends_on_host(ends)]):
        yield first[start:stop], second[start:stop]


def _has_grouped_kernel(rows: Tensor, other: Tensor, experts: int) -> bool:
    """Returns whether one kernel can serve all experts. Elsewhere torch's op loops, with a host sync."""
    if not rows.is_cuda or rows.dtype != torch.bfloat16 or _capability(rows.device) not in (9, 10):
        return False
    edges = (*rows.shape[1:], *other.shape[1:], rows.data_ptr() // 2, other.data_ptr() // 2)
    aligned = other.is_contiguous() and not any(2 * edge % _ALIGNMENT for edge in edges)
    return aligned and 0 < experts <= _MOST_GROUPS and min(rows.numel(), other.numel()) > 0


@cache
def _capability(device: torch.device) -> int:
    return 0 if torch.version.hip else torch.cuda.get_device_capability(device)[0]


def _routed_linear(x: Tensor, weight: Tensor, index: Tensor) -> Tensor:
    order, inverse, ends = sort_rows(index, len(weight), len(weight))
    return take_rows(sorted_mm(take_rows(x, order, 1), weight, ends), inverse, 1)


def _routed_outer(left: Tensor, right: Tensor, index: Tensor, experts: int) -> Tensor:
    order, _, ends = sort_rows(index, experts, experts)
    return sorted_outer_mm(take_rows(left, order, 1), take_rows(right, order, 1), ends, experts)


ROUTED_LINEAR = define_op(
    "routed_linear(Tensor x, Tensor weight, Tensor index) -> Tensor",
    _routed_linear,
    lambda x, weight, index: x.new_empty(x.shape[0], weight.shape[1]),
)
ROUTED_OUTER = define_op(
    "routed_outer(Tensor left, Tensor right, Tensor index, int experts) -> Tensor",
    _routed_outer,
    lambda left, right, index, experts: left.new_empty(experts, left.shape[1], right.shape[1]),
)
"""For each expert, the sum of `outer(left[r], right[r])` over its rows: the gradient of a routed weight."""

# No step is traced through these, so they have no shape functions.
SORT_ROWS = define_op(
    "sort_rows(Tensor index, int experts, int groups) -> (Tensor, Tensor, Tensor)", sort_rows
)
COUNT_ROWS = define_op("count_rows(Tensor ends, int ranks) -> Tensor", count_rows)
SORT_RECEIVED = define_op(
    "sort_received(Tensor sent, Tensor received) -> (Tensor, Tensor, Tensor)", sort_received
)
TAKE_ROWS = define_op("take_rows(Tensor x, Tensor order, int repeats) -> Tensor", take_rows)
SORTED_MM = define_op("sorted_mm(Tensor x, Tensor weight, Tensor ends) -> Tensor", sorted_mm)
SORTED_OUTER_MM = define_op(
    "sorted_outer_mm(Tensor left, Tensor right, Tensor ends, int experts) -> Tensor",
    sorted_outer_mm,
    takes_out=True,
)
EXCHANGE_COUNTS = define_op("exchange_counts(Tensor sent, str axis, int size) -> Tensor")
"""An all-to-all of what `count_rows` returns."""

EXCHANGE_ROWS = define_op(
    "exchange_rows(Tensor x, Tensor sent, Tensor received, str axis, int size, bool back, int most) -> Tensor"
)
"""Sends sorted rows to their experts' ranks, or `back`. A rank may receive from none to `most` of them."""
