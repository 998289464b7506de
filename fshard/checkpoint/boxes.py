"""This rank's piece of a tensor in any layout, as boxes of the whole tensor."""

import itertools
import math
from collections.abc import Iterator

from torch import Tensor

from fshard.checkpoint.index import Box
from fshard.layout import Shape
from fshard.layout.cut import Spans
from fshard.run.tensors.values import form_held, local_held


def boxes_held(x: Tensor) -> list[tuple[Box, Tensor]]:
    """The boxes that this rank holds, each with a view of its memory. None is empty."""
    form, local = form_held(x), local_held(x)
    if not local.numel():
        return []
    if form is None:
        return [(Box.whole(tuple(x.shape)), local)]
    layout, coords = form.layout, form.comm.coords
    piece = layout.piece_shape(form.shape, coords)
    if layout.slot is None:
        parts = [(Box.whole(piece), local)]
    else:
        boxes = list(range_boxes(piece, *layout.slot.segment.piece(layout.slot.index, coords)))
        ranges = local.split_with_sizes([box.numel for box in boxes])
        parts = [(box, data.view(box.sizes)) for box, data in zip(boxes, ranges, strict=True)]
    spans = layout.spans(form.shape, coords)
    return [(found, part.select(data, own)) for part, data in parts for own, found in _spread(part, spans)]


def range_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The elements from `start` to `stop` of a row-major tensor, as boxes in that order.

    >>> [(box.offsets, box.sizes) for box in range_boxes((4, 4), 2, 13)]
    [((0, 2), (1, 2)), ((1, 0), (2, 4)), ((3, 0), (1, 1))]
    """
    if not shape:
        yield from [Box((), ())] * (stop - start)
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        if rows := 0 if column else (stop - start) // width:
            yield Box((row, *(0 for _ in shape[1:])), (rows, *shape[1:]))
            start += rows * width
        else:
            count = min(stop - start, width - column)
            for inner in range_boxes(shape[1:], column, column + count):
                yield Box((row, *inner.offsets), (1, *inner.sizes))
            start += count


def _spread(part: Box, spans: tuple[Spans, ...]) -> Iterator[tuple[Box, Box]]:
    """A box of the local piece, cut wherever the piece skips: each cut in local and in global indices."""
    for cuts in itertools.product(*map(_cuts, part.offsets, part.sizes, spans)):
        own, found, sizes = (tuple(cut[field] for cut in cuts) for field in range(3))
        yield Box(own, sizes), Box(found, sizes)


def _cuts(offset: int, size: int, spans: Spans) -> Iterator[tuple[int, int, int]]:
    position = 0
    for start, stop in spans:
        first, last = max(offset, position), min(offset + size, position + stop - start)
        if first < last:
            yield first, start + first - position, last - first
        position += stop - start
