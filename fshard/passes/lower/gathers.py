"""A unit's gather on one rank: a buffer for each segment and dtype, and the parameters as views of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fshard.ir.groups import Group, Waiter, transfer_of
from fshard.passes.lower.codegen import unit_name
from fshard.passes.lower.packing import Packing
from fshard.passes.lower.program import Var
from fshard.passes.lower.state import InFlight, RankState, run_of
from fshard.passes.schedule.bundles import segments_among
from fshard.passes.schedule.instructions import Gather, Instruction, LocalValue

_SMALL_SHARE = 1 / 8  # of a buffer: such a member is copied out, rather than keep all of it alive


class _Member(NamedTuple):
    source: LocalValue  # in its slot
    result: LocalValue  # whole


class _Buffer(NamedTuple):
    members: Sequence[_Member]
    packing: Packing
    dtype: torch.dtype


def _all_gather(group: Group, whole: Tensor, part: Tensor, sizes: Sequence[int], what: str) -> Waiter:
    return group.all_gather(whole, part, sizes, what)


def start_gather(frame: RankState, in_flight: InFlight, instr: Instruction, gather: Gather) -> None:
    name = unit_name(gather.unit.path)
    for positions in segments_among(instr.inputs):
        for buffer in _buffers(frame, [_Member(instr.inputs[i], instr.outputs[i]) for i in positions]):
            _gather(frame, in_flight, instr, buffer, f"the all_gather of {name}")
    axes = max((piece.slot.segment.over for piece in instr.inputs), key=frame.mesh.count)
    in_flight.announce(instr, "all_gather", axes, f"{name} {gather.reason}", name, gather.unit.path)


def _buffers(frame: RankState, members: Sequence[_Member]) -> list[_Buffer]:
    """Packs the members of one segment by the dtype in which they are read.

    Each dtype may lie on its own share of the ranks, as an embedding and a head do under autocast. NCCL
    then sends less if they are gathered together as they are stored, and cast afterwards.
    """

    def buffer(members: Sequence[_Member], dtype: torch.dtype) -> _Buffer:
        packing = Packing.of([member.source for member in members])
        spread = frame.on_gpu and packing.segment.ranks > 1
        return _Buffer(members, packing.for_nccl("all_gather", dtype) if spread else packing, dtype)

    def cost(buffers: Sequence[_Buffer]) -> int:
        return sum(each.packing.nccl_bytes("all_gather", each.dtype) for each in buffers)

    apart = [buffer(alike, dtype) for dtype, alike in _by_dtype(members).items()]
    if len(apart) == 1 or not frame.on_gpu:
        return apart
    return min(apart, [buffer(members, members[0].source.value.dtype)], key=cost)


def _by_dtype(members: Sequence[_Member]) -> dict[torch.dtype, list[_Member]]:
    alike: dict[torch.dtype, list[_Member]] = {}
    for member in members:
        alike.setdefault(member.result.value.dtype, []).append(member)
    return alike


def _gather(frame: RankState, in_flight: InFlight, instr: Instruction, buffer: _Buffer, what: str) -> None:
    (members, packing, dtype), code, value = buffer, frame.code, buffer.members[0].source.value
    segment, sizes = packing.segment, packing.sizes
    if segment.ranks == 1 and dtype == value.dtype:
        for source, result in members:
            block = frame.blocks.get(source) or (frame.var(source), run_of([source]))
            frame.vars[result] = frame.member(*block, source, frame.shape(result))
        return
    whole = code.empty(sizes.total, dtype, value.device, scratch=True)
    rank, sources = frame.rank(segment), [member.source for member in members]
    part = packing.part(frame, sources, code.window(whole, sizes.offset(rank), (sizes[rank],)))
    if segment.ranks == 1:
        _unpack(frame, buffer, whole)
    else:
        transfer = transfer_of("all_gather", sizes, dtype, nccl=frame.on_gpu)
        args = whole, part, sizes, what
        in_flight.launch(
            instr, _all_gather, segment.over, args, transfer, lambda: _unpack(frame, buffer, whole)
        )


def _unpack(frame: RankState, buffer: _Buffer, whole: Var) -> None:
    """Makes the parameters from the gathered buffer: as views, unless they are in rows or need a cast."""
    (members, packing, dtype), code, device = buffer, frame.code, buffer.members[0].source.value.device
    if packing.segment.kind == "rows" and packing.segment.ranks > 1:
        for source, result in members:
            shape = frame.shape(result)
            flat = code.empty(math.prod(shape), result.value.dtype, device, scratch=True)
            for rows, target in packing.rows(code, whole, source.slot.index, flat, shape):
                code.do(Tensor.copy_, target, rows)
            frame.vars[result] = code.window(flat, 0, shape)
        return

    def stays(member: _Member) -> bool:
        large = math.prod(frame.shape(member.result)) >= _SMALL_SHARE * packing.sizes.total
        return not mixed or (member.result.value.dtype == dtype and large)

    mixed = any(member.result.value.dtype != dtype for member in members)
    _view(frame, [member for member in members if stays(member)], packing, whole)
    for target_dtype, alike in _by_dtype([member for member in members if not stays(member)]).items():
        own = Packing.of([member.source for member in alike])
        copy, pairs = code.empty(own.sizes.total, target_dtype, device, scratch=True), []
        for run in own.runs:
            shape, start = (own.start(run.stop) - own.start(run.start),), packing.start(run.start)
            pairs.append((code.window(copy, own.start(run.start), shape), code.window(whole, start, shape)))
        frame.copy(pairs)
        _view(frame, alike, own, copy)


def _view(frame: RankState, members: Sequence[_Member], packing: Packing, buffer: Var) -> None:
    for source, result in members:
        frame.vars[result] = frame.code.window(buffer, packing.start(source.slot.index), frame.shape(result))
