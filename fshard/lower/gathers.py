"""A unit's gather on one rank: its buffers, and the parameters as views of them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fshard.group import Group, Wait
from fshard.layout import Run
from fshard.lower.flights import Flights
from fshard.lower.frame import Frame, run_of
from fshard.lower.labels import unit_name
from fshard.lower.program import Var
from fshard.schedule.bundles import runs_among
from fshard.schedule.steps import Gather, Piece, Step

_Member = tuple[Piece, Piece]  # in its slot, and whole


def _all_gather(group: Group, whole: Tensor, part: Tensor, sizes: Sequence[int], what: str) -> Wait:
    return group.all_gather(whole, part, sizes, what)


def start_gather(frame: Frame, flights: Flights, step: Step, gather: Gather) -> None:
    name = unit_name(gather.unit.path)
    for members, part, run in _buffers(frame, step):
        _gather_run(frame, flights, step, members, part, run, f"the all_gather of {name}")
    axes = max((piece.slot.segment.over for piece in step.inputs), key=frame.mesh.count)
    flights.announce(step, "all_gather", axes, gather.unit, f"{name} {gather.reason}")


def _buffers(frame: Frame, step: Step) -> Iterator[tuple[list[_Member], Var, Run]]:
    """The members that travel together, with this rank's part of the run that holds them."""
    by_source: defaultdict[object, list[_Member]] = defaultdict(list)
    for source, whole in zip(step.inputs, step.outputs, strict=True):
        by_source[frame.blocks.get(source), source.slot.segment, whole.value.dtype].append((source, whole))
    for members in by_source.values():
        sources = [source for source, _ in members]
        block = frame.blocks.get(sources[0])
        if block and 2 * sum(piece.value.numel for piece in sources) > _numel(block[1]):
            yield members, *block  # most of a block: all of it is one even collective
            continue
        for positions in runs_among(sources):
            pieces = [sources[i] for i in positions]
            yield [members[i] for i in positions], frame.joined(pieces), run_of(pieces)


def _numel(run: Run) -> int:
    return sum(math.prod(run.segment.members[index].shape) for index in run.indices)


def _gather_run(
    frame: Frame, flights: Flights, step: Step, members: Sequence[_Member], part: Var, run: Run, what: str
) -> None:
    code, value, segment, whole = frame.code, members[0][1].value, run.segment, part
    if segment.ranks > 1 or value.dtype != part.dtype:
        whole = code.empty(sum(run.sizes), value.dtype, value.device, scratch=True)
    if value.dtype != part.dtype:
        own = code.window(whole, sum(run.sizes[: frame.rank(segment)]), part.shape)
        code.do(Tensor.copy_, own, part)
        part = own

    def views() -> None:
        for source, result in members:
            shape = frame.shape(result)
            if segment.kind == "flat" or segment.ranks == 1:
                frame.vars[result] = code.window(whole, run.whole_offset(source.slot.index), shape)
            else:
                rows = [window for window, _, _ in frame.rows(whole, run, source)]
                joined = code.make((math.prod(shape),), value.dtype, torch.cat, rows)
                frame.vars[result] = code.window(joined, 0, shape)

    if segment.ranks == 1:
        views()
    else:
        flights.launch(step, _all_gather, segment.over, (whole, part, run.sizes, what), whole.nbytes, views)
