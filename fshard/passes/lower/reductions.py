"""Lowers a unit's reduction: gradients go into its buffer as they are made, and are then summed."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fshard.compat.bindings import binding, takes_out
from fshard.ir.groups import Group, Transfer, Waiter, transfer_of
from fshard.passes.lower.codegen import unit_name
from fshard.passes.lower.packing import Packing
from fshard.passes.lower.program import CollectiveKind, Var
from fshard.passes.lower.state import InFlight, RankState, run_of
from fshard.passes.schedule.bundles import runs_among, segments_among
from fshard.passes.schedule.instructions import Instruction, LocalValue, Reduce

aten = torch.ops.aten

_HALVES = (torch.bfloat16, torch.float16)
_BATCH_BYTES = 1 << 28  # on a GPU, gradients wait to be copied by one kernel, until they hold this much


def _reduce_scatter(group: Group, part: Tensor, whole: Tensor, sizes: Sequence[int], what: str) -> Waiter:
    return group.reduce_scatter(part, whole, sizes, what)


def _all_reduce(group: Group, out: Tensor, x: Tensor, what: str) -> Waiter:
    return group.all_reduce(out, x, "sum", what)


def _into_float32(mm: Callable[..., Tensor], left: Tensor, right: Tensor, *, out: Tensor) -> None:
    """Writes a product of 16-bit matrices to `out`. cuBLAS sums in float32, and can skip the rounding."""
    mm = binding(mm, (left, right))
    if _has_wide_products(out.device):
        mm(left, right, out_dtype=out.dtype, out=out)
    else:
        out.copy_(mm(left, right))


@cache
def _has_wide_products(device: torch.device) -> bool:
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8
    )


@dataclass(frozen=True, eq=False)
class _Bucket:
    """The part of a reduction that is one buffer: the gradients bound for one segment, in its order."""

    action: Reduce
    sources: tuple[LocalValue, ...]
    results: tuple[LocalValue, ...]
    wire: torch.dtype  # in which the ranks sum it
    packing: Packing

    @property
    def padded(self) -> bool:
        """Whether the buffer has room for other members too, to make the ranks' parts equal."""
        return sum(len(run.indices) for run in self.packing.runs) > len(self.results)

    @property
    def in_rows(self) -> bool:
        """Whether each gradient is dealt out among the ranks' parts of the buffer."""
        segment = self.packing.segment
        return bool(self.action.axes) and segment.kind == "rows" and segment.ranks > 1

    @property
    def runs(self) -> list[list[LocalValue]]:
        return [[self.results[i] for i in run] for run in runs_among(self.results)]


class Reductions:
    """Emits the copies and the collectives of all the reductions, as lowering reaches each gradient."""

    def __init__(
        self,
        state: RankState,
        in_flight: InFlight,
        instrs: Sequence[Instruction],
        outputs: Sequence[LocalValue],
    ) -> None:
        self._state, self._code, self._in_flight = state, state.code, in_flight
        self._reads = Counter([*outputs, *(local for instr in instrs for local in instr.inputs)])
        self._once = {instr.action for instr in instrs if not instr.origin.section % 2}
        self._buckets: dict[Instruction, list[_Bucket]] = {}
        self._inboxes: dict[_Bucket, Var] = {}
        self._homes: dict[tuple[LocalValue, ...], Var | None] = {}
        self._bound_for: dict[LocalValue, list[tuple[_Bucket, int]]] = {}
        self._batch: dict[
            LocalValue, int
        ] = {}  # the gradients that wait to be copied, and the bytes they hold
        # A gradient that is ready long before its unit's others (the head's, say) waits in its own memory.
        self._early: set[LocalValue] = set()
        made: dict[LocalValue, int] = {}  # after how many reductions
        sections: dict[LocalValue, int] = {}  # and in which section: none is delivered into another
        count = 0
        for instr in instrs:
            made.update(dict.fromkeys(instr.outputs, count))
            sections.update(dict.fromkeys(instr.outputs, instr.origin.section))
            if not isinstance(instr.action, Reduce):
                continue
            self._buckets[instr] = _buckets(instr, instr.action, state.on_gpu)
            if instr.inputs[0].layout.slot is None:
                early = [local for local in instr.inputs if made.get(local, count) < count - 1]
                if 3 * sum(p.value.nbytes for p in early) < 2 * sum(p.value.nbytes for p in instr.outputs):
                    self._early.update(early)
                self._early.update(p for p in instr.inputs if sections.get(p, 0) != instr.origin.section)
                count += 1
                for bucket in self._buckets[instr]:
                    for i, source in enumerate(bucket.sources):
                        self._bound_for.setdefault(source, []).append((bucket, i))

    def make_room(self, local: LocalValue) -> None:
        """Moves the early gradients into a buffer, before a large one that is bound for it is made."""
        if local not in self._early and local.value.nbytes >= _BATCH_BYTES and self._state.on_gpu:
            for bucket, _ in self._bound_for.get(local, ()):
                self._deliver([p for p in bucket.sources if p in self._early and p in self._state.vars])

    def direct(
        self, local: LocalValue, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> bool:
        """Makes the call that computes `local` write straight into its reduction's buffer, if it can."""
        if len(self._bound_for.get(local, ())) != 1 or local in self._early or not takes_out(fn, args):
            return False
        bucket, i = self._bound_for[local][0]
        if fn is aten.mm.default and self._widens(bucket, local):
            fn, args = _into_float32, (fn, *args)
        elif bucket.wire != local.value.dtype:
            return False
        if self._silent(bucket, i) or (window := self._window(bucket, i)) is None:
            return False
        self._code.emit(fn, args, (), kwargs={**kwargs, "out": window})
        self._state.vars[local] = window
        del self._bound_for[local]
        return True

    def room_for(self, total: LocalValue) -> Var | None:
        """Returns the place in its reduction's buffer in which a loop can sum `total`, if there is one."""
        if len(self._bound_for.get(total, ())) != 1:
            return None
        bucket, i = self._bound_for[total][0]
        if self._reads[total] != 1 and bucket.action.axes:
            return None
        if bucket.wire != total.value.dtype or self._silent(bucket, i) or bucket.action not in self._once:
            return None
        if window := self._window(bucket, i):
            del self._bound_for[total]
        return window

    def made(self, local: LocalValue) -> None:
        """Copies a new gradient into its buffers, now or with the next batch."""
        if local in self._early or local not in self._bound_for:
            return
        if not self._state.on_gpu or self._strided(local):
            self._deliver([local])
            return
        self._batch[local] = sum(root.nbytes for root in set(self._state.var(local).roots()))
        if sum(self._batch.values()) >= _BATCH_BYTES:
            self._deliver(list(self._batch))

    def start(self, instr: Instruction, action: Reduce) -> None:
        """Copies in the remaining gradients, and starts the collectives."""
        name = unit_name(action.unit.path)
        reason = f"the gradients of {name}"
        self._deliver(instr.inputs)
        kind: CollectiveKind = "all_reduce" if instr.inputs[0].layout.slot else "reduce_scatter"
        launch = self._all_reduce if kind == "all_reduce" else self._reduce_scatter
        for bucket in self._buckets[instr] if action.axes else ():
            launch(instr, bucket, f"the reduction of {reason}")
        self._in_flight.announce(instr, kind, action.axes, reason, name, action.unit.path)

    def _widens(self, bucket: _Bucket, local: LocalValue) -> bool:
        """Returns whether GPUs only sum this 16-bit gradient in float32. One rank keeps eager's rounding."""
        summed = self._state.on_gpu and bool(bucket.action.axes) and self._reads[local] == 1
        return summed and local.value.dtype in _HALVES and bucket.wire == torch.float32

    def _inbox(self, bucket: _Bucket) -> Var:
        """Returns the buffer that is summed."""
        if bucket not in self._inboxes:
            self._inboxes[bucket] = self._scratch(bucket, bucket.packing.sizes.total)
            if bucket.padded:
                self._code.do(Tensor.zero_, self._inboxes[bucket])
        return self._inboxes[bucket]

    def _home(self, bucket: _Bucket) -> Var | None:
        """Gives the results their blocks. Returns the buffer that holds them all, packed, if there is one."""
        if bucket.results not in self._homes:
            self._homes[bucket.results] = self._state.destinations(bucket.runs)
        return self._homes[bucket.results]

    def _silent(self, bucket: _Bucket, i: int) -> bool:
        """Returns whether this rank adds zeros, as the value is summed already on one of the axes."""
        due = {*bucket.action.axes, *bucket.results[i].layout.pending_axes}
        return any(self._state.coords[axis] for axis in due.difference(bucket.sources[i].layout.pending_axes))

    def _window(self, bucket: _Bucket, i: int) -> Var | None:
        """Returns where member `i` goes, if that is one contiguous range for all of it."""
        state, result, segment = self._state, bucket.results[i], bucket.packing.segment
        if segment.ranks > 1 and (segment.kind == "rows" or not bucket.action.axes):
            return None
        shape = state.shape(bucket.sources[i])
        if bucket.action.axes:
            return self._code.window(self._inbox(bucket), bucket.packing.start(result.slot.index), shape)
        self._home(bucket)
        return state.member(*state.blocks[result], result, shape)

    def _strided(self, local: LocalValue) -> bool:
        """Returns whether its copy is strided. One such in a batch makes torch launch a kernel for each."""
        in_rows = any(bucket.in_rows for bucket, _ in self._bound_for.get(local, ()))
        return in_rows or local.value.strides is not None

    def _deliver(self, values: Sequence[LocalValue]) -> None:
        """Copies values into the reductions that they are bound for, so that their own memory can go."""
        together = []
        for local in values:
            self._batch.pop(local, None)
            strided = self._strided(local)
            for bucket, i in self._bound_for.pop(local, ()):
                for target, source in self._copies(bucket, i, self._state.var(local)):
                    if self._silent(bucket, i):
                        self._code.do(Tensor.zero_, target)
                    elif strided:
                        self._state.copy([(target, source)])
                    else:
                        together.append((target, source))
        self._state.copy(together)

    def _copies(self, bucket: _Bucket, i: int, x: Var) -> list[tuple[Var, Var]]:
        """Returns the views that member `i` fills, each with its part of `x`."""
        if window := self._window(bucket, i):
            return [(window, x)]
        state, code, result = self._state, self._code, bucket.results[i]
        flat = code.alias((math.prod(x.shape),), torch.reshape, x, (-1,))
        if bucket.in_rows:
            return list(bucket.packing.rows(code, self._inbox(bucket), result.slot.index, flat, x.shape))
        self._home(bucket)
        start, stop = result.slot.segment.piece(result.slot.index, state.coords)
        return [(state.var(result), code.alias((stop - start,), torch.narrow, flat, 0, start, stop - start))]

    def _scratch(self, bucket: _Bucket, numel: int) -> Var:
        return self._code.empty(numel, bucket.wire, bucket.results[0].value.device, scratch=True)

    def _reduce_scatter(self, instr: Instruction, bucket: _Bucket, what: str) -> None:
        axes, sizes, rank = bucket.action.axes, bucket.packing.sizes, self._state.rank(bucket.packing.segment)
        whole = self._inbox(bucket)
        transfer = transfer_of("reduce_scatter", sizes, bucket.wire, nccl=self._state.on_gpu)
        if transfer.kind == "all_reduce":  # the group would do the same, but in memory that no plan counts
            sums = self._scratch(bucket, sizes.total)
            then = partial(
                self._copy_home, bucket, self._code.window(sums, sizes.offset(rank), (sizes[rank],))
            )
            self._in_flight.launch(instr, _all_reduce, axes, (sums, whole, what), transfer, then)
        else:
            part, then_copy = self._outbox(bucket, sizes[rank])
            self._in_flight.launch(
                instr, _reduce_scatter, axes, (part, whole, sizes, what), transfer, then_copy
            )

    def _all_reduce(self, instr: Instruction, bucket: _Bucket, what: str) -> None:
        """Sums this rank's part with its replicas'."""
        packing = bucket.packing
        size = packing.sizes[self._state.rank(packing.segment)]
        if home := self._homes.get(bucket.sources):
            addend = self._code.window(home, 0, (size,))
        else:
            addend = packing.part(self._state, bucket.sources, self._scratch(bucket, size))
        part, then = self._outbox(bucket, size)
        transfer = Transfer("all_reduce", packing.sizes.largest * bucket.wire.itemsize)
        self._in_flight.launch(instr, _all_reduce, bucket.action.axes, (part, addend, what), transfer, then)

    def _outbox(self, bucket: _Bucket, size: int) -> tuple[Var, Callable[[], None]]:
        """Returns where this rank's sums arrive, in their blocks if possible, and what follows the wait."""
        fits = bucket.wire == bucket.results[0].value.dtype and not bucket.padded
        if fits and (home := self._home(bucket)):
            return self._code.window(home, 0, (size,)), lambda: None
        part = self._scratch(bucket, size)
        return part, partial(self._copy_home, bucket, part)

    def _copy_home(self, bucket: _Bucket, part: Var) -> None:
        """Copies this rank's part of the sums to the results' blocks."""
        state, code, pairs = self._state, self._code, []
        self._home(bucket)
        for values in bucket.runs:
            run = run_of(values)
            start, length = bucket.packing.locate(run, state.rank(run.segment))
            block = state.part(*state.blocks[values[0]], run)
            pairs.append((code.window(block, 0, (length,)), code.window(part, start, (length,))))
        state.copy(pairs)


def _buckets(instr: Instruction, action: Reduce, on_gpu: bool) -> list[_Bucket]:
    buckets = []
    for positions in segments_among(instr.outputs):
        sources, results = (tuple(side[i] for i in positions) for side in (instr.inputs, instr.outputs))
        stored, packing = results[0].value.dtype, Packing.of(results)
        wire = action.unit.summed_in(stored) if action.axes else stored
        if on_gpu and action.axes and sources[0].layout.slot is None:
            packing = packing.for_nccl("reduce_scatter", wire)
        buckets.append(_Bucket(action, sources, results, wire, packing))
    return buckets
