"""Lays out the members of a segment in the buffer of one collective.

A step may want only some of them: the matrices in bfloat16, say, or the gradients of the adapters. Their
runs are then packed end to end. Nothing here takes longer on more ranks.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from fshard.ir import Run, Segment, Shape
from fshard.ir.groups import Sizes, transfer_of
from fshard.passes.lower.program import Emitter, Var
from fshard.passes.lower.state import RankState, run_of
from fshard.passes.schedule.instructions import LocalValue

Exchange = Literal["all_gather", "reduce_scatter"]


@dataclass(frozen=True)
class Packing:
    """Ascending runs of one segment. The buffer holds each rank's part of them, rank after rank."""

    runs: tuple[Run, ...]

    @staticmethod
    def of(values: Sequence[LocalValue]) -> "Packing":
        """Packs just these members of a segment."""
        segment, indices = values[0].slot.segment, enumerate(sorted(local.slot.index for local in values))
        runs = ([i for _, i in run] for _, run in itertools.groupby(indices, lambda item: item[1] - item[0]))
        return Packing(tuple(Run(segment, run[0], run[-1] + 1) for run in runs))

    @property
    def segment(self) -> Segment:
        return self.runs[0].segment

    def for_nccl(self, kind: Exchange, dtype: torch.dtype) -> "Packing":
        """Returns this packing, or the whole segment if NCCL sends that as fast: its parts are equal."""
        whole = Packing((Run(self.segment, 0, len(self.segment.members)),))
        return min(whole, self, key=lambda packing: packing.nccl_bytes(kind, dtype))

    def nccl_bytes(self, kind: Exchange, dtype: torch.dtype) -> int:
        """Returns the bytes that each link carries. An all-reduce goes round the ring twice."""
        transfer = transfer_of(kind, self.sizes, dtype, nccl=True)
        return transfer.nbytes * (2 if transfer.kind == "all_reduce" else 1)

    @cached_property
    def sizes(self) -> Sizes:
        """The size of each rank's part."""
        ranks, step = self.segment.ranks, self.segment.shard_size
        edges = {0, ranks}  # between two of them, the parts are equal
        if self.segment.kind == "flat" and step:
            ends = (end for span in self._spans for end in span)
            edges.update(min(end // step + k, ranks) for end in ends for k in (0, 1))
        everything = Run(self.segment, 0, len(self.segment.members))
        return Sizes.grouped(
            (stop - rank, self.locate(everything, rank)[1])
            for rank, stop in itertools.pairwise(sorted(edges))
        )

    def start(self, index: int) -> int:
        """Returns the offset of a member: in the buffer if the segment is "flat", in each part if "rows"."""
        return self._packed(self.segment.starts[index])

    def locate(self, run: Run, rank: int) -> tuple[int, int]:
        """Returns the offset and the length of `run` in the part of `rank`."""
        segment = self.segment
        base = rank * segment.shard_size if segment.kind == "flat" else 0
        start, stop = (self._packed(base + segment.offset(index, rank)) for index in (run.start, run.stop))
        return start - self._packed(base), stop - start

    def part(self, state: RankState, members: Sequence[LocalValue], room: Var) -> Var:
        """Returns this rank's part in the dtype of `room`: where it is stored if possible, or in `room`."""
        code, ranges = state.code, []
        for stored, run in self._stored(state, members):
            start, length = self.locate(run, state.rank(self.segment))
            if length := min(length, stored.shape[0]):
                ranges.append((start, code.window(stored, 0, (length,))))
        if len(ranges) == 1 and (ranges[0][1].shape, ranges[0][1].dtype) == (room.shape, room.dtype):
            return ranges[0][1]
        state.copy([(code.window(room, start, stored.shape), stored) for start, stored in ranges])
        return room

    def _stored(self, state: RankState, members: Sequence[LocalValue]) -> Iterator[tuple[Var, Run]]:
        """Yields this rank's share of the members, in as few ranges as their memory allows."""
        block = state.common_block(members)
        if block and block[1].start <= self.runs[0].start and self.runs[-1].stop <= block[1].stop:
            yield from ((state.part(*block, run), run) for run in self.runs)
            return
        for block, values in itertools.groupby(members, state.blocks.get):
            if block is None:
                yield from ((state.var(local), run_of([local])) for local in values)
            else:
                yield from ((state.part(*block, run), run) for run in Packing.of(list(values)).runs)

    def rows(
        self, code: Emitter, buffer: Var, index: int, flat: Var, shape: Shape
    ) -> Iterator[tuple[Var, Var]]:
        """Yields matching strided views of a "rows" buffer and of `flat`, its member `index` of `shape`.

        There is one pair if the rows divide evenly among the ranks, and at most two for each axis if not.
        """
        mesh, width, pitch = self.segment.mesh, math.prod(shape[1:]), self.sizes.largest
        counts = [mesh.sizes[axis] for axis in self.segment.over]
        for box in _rank_grids(shape[0] if shape else 1, counts) if width else ():
            size = (*box.counts, box.rows * width)
            start = box.rank * pitch + self.start(index)
            yield (
                _view(code, buffer, start, size, (*(ranks * pitch for ranks in box.rank_strides), 1)),
                _view(code, flat, box.row * width, size, (*(rows * width for rows in box.row_strides), 1)),
            )

    @cached_property
    def _spans(self) -> list[tuple[int, int]]:
        """The runs' ranges of the segment. The padding at its end travels only with all of it."""
        segment = self.segment
        if segment.kind == "flat" and len(self.runs[0].indices) == len(segment.members):
            return [(0, segment.ranks * segment.shard_size)]
        return [(segment.starts[run.start], segment.starts[run.stop]) for run in self.runs]

    @cached_property
    def _lengths(self) -> list[int]:
        return list(itertools.accumulate((stop - start for start, stop in self._spans), initial=0))

    def _packed(self, offset: int) -> int:
        """Returns how many of the segment's elements before `offset` are in the runs."""
        k = max(bisect.bisect_right(self._spans, offset, key=lambda span: span[0]) - 1, 0)
        start, stop = self._spans[k]
        return self._lengths[k] + max(0, min(offset, stop) - start)


@dataclass(frozen=True)
class _RankGrid:
    """A grid of ranks, starting from `rank`, that each hold `rows` rows, starting from `row`."""

    rows: int
    row: int = 0
    rank: int = 0
    counts: tuple[int, ...] = ()
    row_strides: tuple[int, ...] = ()
    rank_strides: tuple[int, ...] = ()


def _rank_grids(rows: int, axes: Sequence[int]) -> Iterator[_RankGrid]:
    """Deals `rows` out as `torch.chunk` does, over axes of these sizes in turn."""
    if not rows or not axes:
        yield from [_RankGrid(rows)] * bool(rows)
        return
    step, below = -(-rows // axes[0]), math.prod(axes[1:])
    full, rest = divmod(rows, step)
    for box in _rank_grids(step, axes[1:]):
        grid = (full, *box.counts), (step, *box.row_strides), (below, *box.rank_strides)
        yield _RankGrid(box.rows, box.row, box.rank, *grid)
    for box in _rank_grids(rest, axes[1:]):
        grid = box.counts, box.row_strides, box.rank_strides
        yield _RankGrid(box.rows, box.row + full * step, box.rank + full * below, *grid)


def _view(code: Emitter, flat: Var, start: int, shape: Shape, strides: Shape) -> Var:
    out = Var(shape, flat.dtype, (flat,))
    code.emit(_strided, (flat, start, shape, strides), (out,), effect="view")
    return out


def _strided(flat: Tensor, start: int, shape: Shape, strides: Shape) -> Tensor:
    step = flat.stride(0)  # a gradient may be expanded, or a slice
    return flat.as_strided(shape, [step * s for s in strides], int(flat.storage_offset()) + step * start)
