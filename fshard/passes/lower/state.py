"""Tracks, during lowering, where each value lies on this rank and which collectives are in flight."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fshard.compat.bindings import COPY_EACH
from fshard.ir import Coords, MeshShape, Run, Segment, Shape
from fshard.ir.groups import Transfer, Waiter
from fshard.passes.lower.program import Collective, CollectiveKind, Emitter, GroupOf, Var, wait_for
from fshard.passes.schedule import Schedule
from fshard.passes.schedule.bundles import Bundle
from fshard.passes.schedule.instructions import FlatUpdate, Instruction, LocalValue, Reduce, Wait, makers_of
from fshard.passes.schedule.overlap import LastRead, last_reads


def run_of(values: Sequence[LocalValue]) -> Run:
    """Returns the run of these consecutive members."""
    return Run(values[0].slot.segment, values[0].slot.index, values[-1].slot.index + 1)


class RankState:
    """Where each value lies: in a variable of its own, or in a block, this rank's part of a run."""

    def __init__(self, schedule: Schedule, coords: Coords, device: torch.device) -> None:
        self.mesh: MeshShape = schedule.mesh
        self.coords = coords
        self.device = device
        self.code = Emitter()
        self.seed = Var()
        self.loop: tuple[Var, int] | None = None  # the latest one's trip, and how many kernels draw in each
        self.makers = makers_of(schedule.instructions)
        self.vars: dict[LocalValue, Var] = {}
        self.blocks: dict[LocalValue, tuple[Var, Run]] = {}
        self._schedule = schedule
        self._homes = {schedule.outputs[i]: b for b in reversed(schedule.output_bundles) for i in b.positions}
        self._buffers: dict[Bundle, Var] = {}
        self.inputs = [self.seed]
        for bundle in schedule.input_bundles:
            buffer = self._buffers[bundle] = Var((self.size(bundle.run),), bundle.dtype)
            self.place([schedule.inputs[i] for i in bundle.positions], buffer, bundle.run)
            self.inputs.append(buffer)
        for local in schedule.inputs:
            if local.layout.slot is None:
                self.inputs.append(self.vars.setdefault(local, self.new(local)))
        self.reused = _safe_reuse(schedule)
        self._buffers.update((new, self._buffers[old]) for new, old in self.reused.items())

    @property
    def on_gpu(self) -> bool:
        """Whether collectives are NCCL's, and each kernel costs a launch."""
        return self.device.type != "cpu"

    def rank(self, segment: Segment) -> int:
        return segment.rank(self.coords)

    def size(self, run: Run) -> int:
        return run.size(self.rank(run.segment))

    def shape(self, local: LocalValue) -> Shape:
        return local.layout.local_shape(local.value.shape, self.coords)

    def new(self, local: LocalValue, *bases: Var, copies: bool = False) -> Var:
        return Var(self.shape(local), local.value.dtype, bases, copies)

    def place(self, values: Sequence[LocalValue], buffer: Var, run: Run) -> None:
        self.blocks.update(dict.fromkeys(values, (buffer, run)))

    def member(self, buffer: Var, run: Run, local: LocalValue, shape: Shape | None = None) -> Var:
        """Returns the view of a block that holds `local`."""
        start = run.offset(local.slot.index, self.rank(run.segment))
        return self.code.window(buffer, start, self.shape(local) if shape is None else shape)

    def part(self, buffer: Var, run: Run, part: Run) -> Var:
        """Returns the view of a block for `run` that holds the shorter run `part`."""
        return self.code.window(buffer, run.offset(part.start, self.rank(run.segment)), (self.size(part),))

    def var(self, local: LocalValue) -> Var:
        if local not in self.vars:
            self.vars[local] = self.member(*self.blocks[local], local)
        return self.vars[local]

    def common_block(self, values: Sequence[LocalValue]) -> tuple[Var, Run] | None:
        """Returns the block in which all the values lie, if there is one."""
        block = self.blocks.get(values[0])
        return block if all(self.blocks.get(local) == block for local in values) else None

    def joined(self, values: Sequence[LocalValue]) -> Var:
        """Returns consecutive members as one block: a view if they lie in one, else a copy."""
        run, value = run_of(values), values[0].value
        if block := self.common_block(values):
            return self.part(*block, run)
        if len(values) == 1 and self.shape(values[0]) == (self.size(run),):
            return self.var(values[0])
        buffer = self.code.empty(self.size(run), value.dtype, value.device, scratch=True)
        self._copy(values, buffer, run)
        return buffer

    def destination(self, values: Sequence[LocalValue]) -> Var:
        """Returns the block to write consecutive members to: in the result's buffer if they are results."""
        run, value, bundle = run_of(values), values[0].value, self._homes.get(values[0])
        if block := self.common_block(values):  # a loop's totals have theirs from before it
            return self.part(*block, run)
        if bundle is not None and all(self._homes.get(local) is bundle for local in values):
            self.place(values, self._buffer(bundle), bundle.run)
            return self.part(self._buffer(bundle), bundle.run, run)
        buffer = self.code.empty(self.size(run), value.dtype, value.device, scratch=True)
        self.place(values, buffer, run)
        return buffer

    def destinations(self, runs: Sequence[Sequence[LocalValue]]) -> Var | None:
        """Gives each of a segment's runs a block. Returns the buffer in which they lie end to end, if any."""
        if len(runs) == 1 or any(values[0] in self._homes for values in runs):
            blocks = [self.destination(values) for values in runs]
            return blocks[0] if len(runs) == 1 else None
        sizes, value = [self.size(run_of(values)) for values in runs], runs[0][0].value
        buffer = self.code.empty(sum(sizes), value.dtype, value.device, scratch=True)
        for values, size, stop in zip(runs, sizes, itertools.accumulate(sizes), strict=True):
            self.place(values, self.code.window(buffer, stop - size, (size,)), run_of(values))
        return buffer

    def copy(self, pairs: Iterable[tuple[Var, Var]]) -> None:
        """Copies to each target from its source. On a GPU, dense pairs of like dtypes take one kernel."""
        alike: dict[object, list[tuple[Var, Var]]] = {}
        for target, source in pairs:
            if target.nbytes:
                key = (target.dtype, source.dtype) if self.on_gpu else len(alike)
                alike.setdefault(key, []).append((target, source))
        for batch in alike.values():
            if len(batch) == 1:
                self.code.do(Tensor.copy_, *batch[0])
            else:
                self.code.do(COPY_EACH, *map(list, zip(*batch, strict=True)))

    def result(self, bundle: Bundle) -> Var:
        """Returns an output bundle's buffer, after copying in the members that were made elsewhere."""
        buffer = self._buffer(bundle)
        if not bundle.run.segment.is_at(self.coords):
            return buffer
        values = [self._schedule.outputs[i] for i in bundle.positions]
        self._copy([p for p in values if self.blocks.get(p) != (buffer, bundle.run)], buffer, bundle.run)
        return buffer

    def _buffer(self, bundle: Bundle) -> Var:
        if bundle not in self._buffers:
            device = self._schedule.outputs[bundle.positions[0]].value.device
            self._buffers[bundle] = self.code.empty(
                self.size(bundle.run), bundle.dtype, device, scratch=False
            )
        return self._buffers[bundle]

    def _copy(self, values: Sequence[LocalValue], buffer: Var, run: Run) -> None:
        if len(values) == len(run.indices) and (block := self.common_block(values)):
            self.copy([(buffer, self.part(*block, run))])
        else:
            self.copy((self.member(buffer, run, local), self.var(local)) for local in values)


def _safe_reuse(schedule: Schedule) -> dict[Bundle, Bundle]:
    """Returns the reusable bundles in which no member is read after its successor is written.

    A kernel may read and replace a member in the one instruction, unless a loop repeats that. Anything else
    is written from its start.
    """
    last = last_reads(schedule.instructions, schedule.outputs)
    before_all, after_all = LastRead(-1), LastRead(len(schedule.instructions) - 1, through_view=True)
    written: dict[LocalValue, LastRead] = {}
    for position, instr in enumerate(schedule.instructions):
        if isinstance(instr.action, FlatUpdate) and not instr.origin.section % 2:
            written.update(dict.fromkeys(instr.outputs, LastRead(position)))
        elif isinstance(instr.action, (FlatUpdate, Reduce, Wait)):
            written.update(dict.fromkeys(instr.outputs, before_all))
    return {
        new: old
        for new, old in schedule.reusable.items()
        if all(
            last.get(schedule.inputs[j], before_all) <= written.get(schedule.outputs[i], after_all)
            for i, j in zip(new.positions, old.positions, strict=True)
        )
    }


@dataclass(frozen=True)
class _Started:
    """One buffer of a collective that has started."""

    position: int  # of the call that starts it
    transfer: Transfer | None
    then: Callable[[], None]  # writes the calls that follow the wait


class InFlight:
    """The collectives that have started. A unit's buffers start together, and are one in the plan."""

    def __init__(self, state: RankState) -> None:
        self._state = state
        self._open: defaultdict[Instruction, list[_Started]] = defaultdict(list)

    def launch(
        self,
        instr: Instruction,
        fn: Callable[..., Waiter],
        axes: tuple[int, ...],
        args: tuple[object, ...],
        transfer: Transfer,
        then: Callable[[], None],
    ) -> None:
        """Starts `fn(group, *args)`, which sends `transfer`. `then` emits what follows the wait."""
        self._open[instr].append(_Started(len(self._state.code.calls), transfer, then))
        self._state.code.emit(fn, (GroupOf(axes), *args), (Var(),))

    def start(
        self,
        instr: Instruction,
        fn: Callable[..., Waiter],
        args: tuple[object, ...],
        then: Callable[[], None],
        *listed: Collective,
    ) -> None:
        """Starts `fn(*args)`, which is all of a collective that the plan lists as given."""
        self._open[instr].append(_Started(len(self._state.code.calls), None, then))
        self._state.code.emit(fn, args, (Var(),), collectives=listed)

    def announce(
        self,
        instr: Instruction,
        kind: CollectiveKind,
        axes: tuple[int, ...],
        reason: str,
        what: str,
        unit: str | None = None,
    ) -> None:
        """Lists in the plan what the instruction has launched, if anything."""
        if buffers := self._open[instr]:
            mesh, transfers = (
                self._state.mesh,
                tuple(started.transfer for started in buffers if started.transfer),
            )
            names = mesh.named(axis for axis in axes if mesh.sizes[axis] > 1)
            nbytes = sum(transfer.nbytes for transfer in transfers)
            collective = Collective(kind, names, nbytes, reason, what, instr.origin.source, unit, transfers)
            calls, first = self._state.code.calls, buffers[0].position
            calls[first] = replace(calls[first], collectives=(collective,))

    def finish(self, instr: Instruction) -> None:
        """Waits for all that the instruction has started."""
        for started in self._open.pop(instr, ()):
            launch = self._state.code.calls[started.position]
            self._state.code.emit(wait_for, launch.outs, (), holds=launch.reads)
            started.then()
