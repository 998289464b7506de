"""Lowers a unit's gather: to a buffer for each segment and dtype, and the parameters as views of those."""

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


class _Gathered(NamedTuple):
    source: LocalValue  # in its slot
    result: LocalValue  # whole


class _Buffer(NamedTuple):
    """The members that one call of the backend gathers."""

    members: Sequence[_Gathered]
    packing: Packing
    dtype: torch.dtype


def _all_gather(group: Group, whole: Tensor, part: Tensor, sizes: Sequence[int], what: str) -> Waiter:
    return group.all_gather(whole, part, sizes, what)


def start_gather(state: RankState, in_flight: InFlight, instr: Instruction, gather: Gather) -> None:
    """Packs this rank's parts and starts the all-gathers. With one rank, it is done at once."""
    name = unit_name(gather.unit.path)
    for positions in segments_among(instr.inputs):
        for buffer in _buffers(state, [_Gathered(instr.inputs[i], instr.outputs[i]) for i in positions]):
            _gather(state, in_flight, instr, buffer, f"the all_gather of {name}")
    axes = max((local.slot.segment.over for local in instr.inputs), key=state.mesh.count)
    in_flight.announce(instr, "all_gather", axes, f"{name} {gather.reason}", name, gather.unit.path)


def _buffers(state: RankState, members: Sequence[_Gathered]) -> list[_Buffer]:
    """Packs the members of one segment by the dtype in which they are read.

    Each dtype may lie on its own share of the ranks, as an embedding and a head do under autocast. NCCL
    then sends less if they are gathered together as they are stored, and cast afterwards.
    """

    def buffer(members: Sequence[_Gathered], dtype: torch.dtype) -> _Buffer:
        packing = Packing.of([member.source for member in members])
        spread = state.on_gpu and packing.segment.ranks > 1
        return _Buffer(members, packing.for_nccl("all_gather", dtype) if spread else packing, dtype)

    def cost(buffers: Sequence[_Buffer]) -> int:
        return sum(each.packing.nccl_bytes("all_gather", each.dtype) for each in buffers)

    apart = [buffer(alike, dtype) for dtype, alike in _by_dtype(members).items()]
    if len(apart) == 1 or not state.on_gpu:
        return apart
    return min(apart, [buffer(members, members[0].source.value.dtype)], key=cost)


def _by_dtype(members: Sequence[_Gathered]) -> dict[torch.dtype, list[_Gathered]]:
    alike: dict[torch.dtype, list[_Gathered]] = {}
    for member in members:
        alike.setdefault(member.result.value.dtype, []).append(member)
    return alike


def _gather(state: RankState, in_flight: InFlight, instr: Instruction, buffer: _Buffer, what: str) -> None:
    (members, packing, dtype), code, value = buffer, state.code, buffer.members[0].source.value
    segment, sizes = packing.segment, packing.sizes
    if segment.ranks == 1 and dtype == value.dtype:
        for source, result in members:
            block = state.blocks.get(source) or (state.var(source), run_of([source]))
            state.vars[result] = state.member(*block, source, state.shape(result))
        return
    whole = code.empty(sizes.total, dtype, value.device, scratch=True)
    rank, sources = state.rank(segment), [member.source for member in members]
    part = packing.part(state, sources, code.window(whole, sizes.offset(rank), (sizes[rank],)))
    if segment.ranks == 1:
        _unpack(state, buffer, whole)
    else:
        transfer = transfer_of("all_gather", sizes, dtype, nccl=state.on_gpu)
        args = whole, part, sizes, what
        in_flight.launch(
            instr, _all_gather, segment.over, args, transfer, lambda: _unpack(state, buffer, whole)
        )


def _unpack(state: RankState, buffer: _Buffer, whole: Var) -> None:
    """Makes the parameters from the gathered buffer: as views, unless they are in rows or need a cast."""
    (members, packing, dtype), code, device = buffer, state.code, buffer.members[0].source.value.device
    if packing.segment.kind == "rows" and packing.segment.ranks > 1:
        for source, result in members:
            shape = state.shape(result)
            flat = code.empty(math.prod(shape), result.value.dtype, device, scratch=True)
            for rows, target in packing.rows(code, whole, source.slot.index, flat, shape):
                code.do(Tensor.copy_, target, rows)
            state.vars[result] = code.window(flat, 0, shape)
        return

    def stays(member: _Gathered) -> bool:
        large = math.prod(state.shape(member.result)) >= _SMALL_SHARE * packing.sizes.total
        return not mixed or (member.result.value.dtype == dtype and large)

    mixed = any(member.result.value.dtype != dtype for member in members)
    _view(state, [member for member in members if stays(member)], packing, whole)
    for target_dtype, alike in _by_dtype([member for member in members if not stays(member)]).items():
        own = Packing.of([member.source for member in alike])
        copy, pairs = code.empty(own.sizes.total, target_dtype, device, scratch=True), []
        for run in own.runs:
            shape, start = (own.start(run.stop) - own.start(run.start),), packing.start(run.start)
            pairs.append((code.window(copy, own.start(run.start), shape), code.window(whole, start, shape)))
        state.copy(pairs)
        _view(state, alike, own, copy)


def _view(state: RankState, members: Sequence[_Gathered], packing: Packing, buffer: Var) -> None:
    for source, result in members:
        state.vars[result] = state.code.window(buffer, packing.start(source.slot.index), state.shape(result))
