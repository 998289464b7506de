"""Takes a call from the user's tensors to a program's buffers, and from its buffers back to tensors.

A call's *inputs* are numbered as its trace's are: the tensors among the arguments, those that the step
closes over, those that its reads feed it, its literals, and its random key. Its *outputs* are the results
that the program computes, then the final values of the inputs that the step changes in place. Those that a
unit stores cross in *bundles*, one flat buffer each. The others are *loose*, and cross one by one.

`Entry._run` shows the whole way. It runs on every call, so whatever can be known earlier is worked out
in the constructors.
"""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

from fshard.compat.hooks import share_hooks
from fshard.compat.tensors import storage_id
from fshard.ir import Layout
from fshard.ir.effects import Effect
from fshard.passes.options import Options
from fshard.passes.pipeline import Scheduled
from fshard.passes.schedule.bundles import Bundle
from fshard.passes.schedule.driver import Interface
from fshard.passes.schedule.instructions import LocalValue
from fshard.passes.stages import StagedSchedule
from fshard.runtime.calls.checks import InputChecks, MemoryRanges
from fshard.runtime.calls.donation import Donation, spoil
from fshard.runtime.calls.executable import Executable
from fshard.runtime.calls.generators import drawing_alike
from fshard.runtime.calls.recovery import Reshards
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.tensors.buffers import BufferFinder, BufferSplitter, as_buffer, packed_buffer, pieces_of
from fshard.runtime.tensors.donated import has_other_readers, is_noted, note_views
from fshard.runtime.tensors.flat_shard import FlatBuffer, FlatShard, TensorSpec, make_spec
from fshard.runtime.tensors.values import (
    is_donated,
    lies_in,
    local_held,
    local_in,
    piece_of,
    public_spec,
    spec_held,
    wrap,
    wrap_member,
)

Resize = Callable[[Any], Any]

_INTACT, _TAKEN, _OVERWRITTEN = range(3)  # how far a call that failed had got with its inputs
_SMALL = 1 << 16  # bytes


class _Write(NamedTuple):
    """The final value of an input that the step changes in place."""

    output: Tensor  # as the program left it
    local: Tensor  # this rank's piece of it, laid out as the user's tensor is


class Entry:
    """Makes the calls that have one signature, and whose tensors come in the layouts `incoming`.

    `resize` gives the sizes of a symbolic schedule their values.
    """

    def __init__(
        self,
        scheduled: Scheduled,
        executable: Executable,
        incoming: Sequence[TensorSpec | None],
        options: Options,
        comm: Communicator,
        resize: Resize = lambda item: item,
    ) -> None:
        traced, schedule = scheduled.traced, scheduled.schedule
        self.scheduled, self._trace, self.executable, self._comm = scheduled, traced.trace, executable, comm
        self._checks, self._checked = InputChecks(traced, options), False
        donated = {i for i, leaf in enumerate(traced.signature.leaves) if leaf.arg in options.donated}
        self._donation = Donation(donated, self._trace.written, incoming)
        self.inputs = _Packer(schedule, incoming, executable.overwrites, self._donation, comm, resize)
        self.outputs = _Outputs(scheduled, comm, resize)
        self.template = resize(traced.template)
        devices = self.inputs.devices[len(incoming) + len(self._trace.captured) + len(self._trace.fed) :]
        self._literals = [x.to(device) for x, device in zip(self._trace.literals, devices, strict=False)]

        # Each tensor of the result is an output, or an input that is returned. Both go by their position
        # among the result's leaves.
        self._computed = [traced.positions[k] for k in scheduled.computed]
        returned = dict(zip(traced.positions, traced.same, strict=True))
        for position in self._computed:
            del returned[position]
        written = set(self._trace.written)
        self._returned_as_given = [(p, i) for p, i in returned.items() if i is not None and i not in written]
        self._returned_written = [(p, i) for p, i in returned.items() if i is not None and i in written]
        leaves, same = traced.signature.leaves, zip(traced.positions, traced.same, strict=True)
        self._returned_with_hooks = [(p, i) for p, i in same if i is not None and leaves[i].hooks]
        graph = self._trace.graph
        finals = zip(self._trace.written, graph.outputs[len(traced.same) :], strict=True)
        self._resized = {i for i, final in finals if final.shape != graph.inputs[i].shape}  # all closed over
        # For each input that may be written in place, the position of its value in what the program returns.
        outputs = enumerate(self._trace.written, len(self._computed))
        self._finals = {i: self.outputs.position(k) for k, i in outputs if i in self.inputs.writable}
        self._may_draw = comm.control.size > 1 and any(op.effect is Effect.UNKNOWN for op in graph.ops)

    def resized(self, resize: Resize, executable: Executable, arguments: Sequence[Tensor]) -> "Entry":
        """Returns the entry for arguments of other sizes. Only the loose inputs and outputs can differ."""
        new, schedule = copy.copy(self), self.scheduled.schedule
        new.executable, new.template = executable, resize(self.scheduled.traced.template)
        new.inputs = self.inputs.resized(schedule.inputs, resize, arguments)
        new.outputs = self.outputs.resized(schedule.outputs, resize)
        return new

    def __call__(self, arguments: list[Tensor], fed: Sequence[Tensor], seed: int) -> list[Any]:
        """Returns the leaves of the step's result, given the tensors among its arguments."""
        closed_over: list[Any] = [captured.read() for captured in self._trace.captured]
        tensors = [*arguments, *closed_over, *fed, *self._literals]
        self._checked = self.executable.has_written = False
        stage_axis = self.scheduled.assignment.stage_axis
        generators = drawing_alike(self._comm, stage_axis) if self._may_draw else nullcontext()
        try:
            with generators:
                results, writes = self.executable.all_or_none(
                    lambda: self._run(tensors, seed), lambda: self._reshards(tensors)
                )
        except BaseException as error:
            if self._donation.inputs or self.inputs.at_risk or self.inputs.writable:
                self._abandon(tensors, error)
            raise
        if writes:  # only now that no rank has failed
            self._write_back(tensors, writes, results)
        for position, i in self._returned_with_hooks:
            share_hooks(results[position], tensors[i])
        return results

    def _abandon(self, tensors: Sequence[Tensor], error: BaseException) -> None:
        """Leaves each input of a call that has failed either as it was, or unusable. All ranks do alike."""
        mine = _OVERWRITTEN if self.executable.has_written else _TAKEN if self._checked else _INTACT
        damage = self.executable.worst(mine, error)
        if damage == _INTACT:
            return
        overwritten = self.inputs.overwritten(tensors)
        self._donation.take(tensors, overwritten)
        if damage == _OVERWRITTEN:
            spoil(tensors[i] for i in set(self._trace.written).intersection(overwritten))

    def _run(self, tensors: list[Tensor], seed: int) -> tuple[list[Any], dict[int, _Write]]:
        """Returns the leaves of the result, and the writes by input. All that communicates is in here."""
        self._checks.run(tensors)
        self._checked = True
        if self._trace.random:
            tensors.append(torch.full((), seed, dtype=torch.int64, device=self.inputs.devices[-1]))

        buffers, loose, views = self.inputs.place(tensors)
        results = list(self.template)
        for position, i in self._returned_as_given:
            results[position] = self.inputs.as_result(tensors[i], i, buffers, loose)

        # The program frees each operand after its last use, provided that nothing else holds it.
        operands: list[Any] = [seed, *(buffer.data for buffer in buffers), *loose.values()]
        del buffers, loose
        self._donation.take(tensors, views)
        outputs = self.outputs.wrap(self._unshared(self.executable(operands), tensors))

        for position, output in zip(self._computed, outputs, strict=False):
            results[position] = output
            if self.inputs.writable and type(output) is Tensor:
                note_views(output, [output])
        finals = zip(self._trace.written, outputs[len(self._computed) :], strict=True)
        return results, {i: _Write(x, local_in(x, self._spec_of(tensors[i]))) for i, x in finals}

    def _unshared(self, returned: list[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies each output that lies in the memory of a written input, unless it is that input's value."""
        if not self._finals:
            return returned
        homes = {k: piece_of(tensors[i]) for i, k in self._finals.items()}
        storages = set(map(storage_id, homes.values()))
        at_home = {k for k, piece in homes.items() if piece.data_ptr() == returned[k].data_ptr()}
        strays = {k for k, x in enumerate(returned) if storage_id(x) in storages} - at_home
        return [x.clone() if k in strays else x for k, x in enumerate(returned)]

    def _write_back(self, tensors: Sequence[Tensor], writes: dict[int, _Write], results: list[Any]) -> None:
        """Leaves the inputs that the step changes in place as an eager call would leave them."""
        for i, write in writes.items():
            if i in self._resized:
                tensors[i].resize_(write.output.shape)
            old = local_held(tensors[i])
            if old.data_ptr() != write.local.data_ptr():
                old.copy_(write.local)
            elif i in self._finals:
                increment_version(old)
        for position, i in self._returned_written:
            if self.inputs.laid_out[i] and i not in self._donation.inputs:
                results[position] = tensors[i]
            else:
                results[position] = writes[i].output.requires_grad_(tensors[i].requires_grad)
        self._donation.take_written(tensors)

    def _reshards(self, tensors: Sequence[Tensor]) -> tuple[Reshards, Reshards]:
        """Lists the moves that `_run` makes before the program and after it, for a rank that has failed."""
        finals = zip(self._trace.written, self.outputs.specs[len(self._computed) :], strict=True)
        after = [(public_spec(spec), self._spec_of(tensors[i])) for i, spec in finals]
        return self.inputs.reshards(tensors), after

    def _spec_of(self, x: Tensor) -> TensorSpec:
        """Returns the spec of `x`, counting a plain tensor as replicated on this mesh."""
        return spec_held(x) or make_spec(tuple(x.shape), x.dtype, Layout.whole(self._comm.shape), self._comm)


class _InputBundle(NamedTuple):
    """What `place` needs to know of one bundle."""

    inputs: tuple[int, ...]
    finder: BufferFinder
    laid_out: bool  # all its members are, so they may already lie in one buffer
    overwritten: bool  # by the program
    donated_views: bool  # it is overwritten, though users hold it as views that the step only reads


class _Packer:
    """Turns a call's inputs into the program's operands. In a steady loop, that copies no bundle."""

    def __init__(
        self,
        schedule: Interface,
        incoming: Sequence[TensorSpec | None],
        overwrites: Collection[Bundle],
        donation: Donation,
        comm: Communicator,
        resize: Resize,
    ) -> None:
        self._donation, self._overwrites, self._device = donation, bool(overwrites), comm.device
        # The bundles that some rank writes over. A pipeline's positions don't know each other's programs.
        self.at_risk = set(schedule.reusable.values() if isinstance(schedule, StagedSchedule) else overwrites)
        self._input_bundles = schedule.input_bundles
        self.specs = [_spec(local, comm, resize) for local in schedule.inputs]
        self.devices = [local.value.device for local in schedule.inputs]
        # For each argument, whether it comes laid out as the program wants it.
        self.laid_out = [lies_in(held, spec) for held, spec in zip(incoming, self.specs, strict=False)]
        self._bundles = [self._bundle(bundle, bundle in overwrites) for bundle in schedule.input_bundles]
        self._bundle_of = {i: k for k, bundle in enumerate(self._bundles) for i in bundle.inputs}
        self._loose, self._alike = _loose(self.specs), _alike(schedule.inputs)
        self.writable = sorted(schedule.writable)  # the loose inputs that the program may write to
        self._overwrites |= bool(self.writable)

    def resized(self, inputs: Sequence[LocalValue], resize: Resize, arguments: Sequence[Tensor]) -> "_Packer":
        new = copy.copy(self)
        new.specs, new.laid_out = _resized(self.specs, self._alike, inputs, resize), self.laid_out.copy()
        for i in self._loose:
            if i < len(arguments):
                new.laid_out[i] = lies_in(spec_held(arguments[i]), new.specs[i])
        return new

    def _bundle(self, bundle: Bundle, overwritten: bool) -> _InputBundle:
        inputs, finder = (
            bundle.positions,
            BufferFinder(bundle.run, [self.specs[i] for i in bundle.positions]),
        )
        views = overwritten and not finder.all_shards and not self._donation.unwritten.isdisjoint(inputs)
        return _InputBundle(inputs, finder, all(self.laid_out[i] for i in inputs), overwritten, views)

    def place(self, tensors: Sequence[Tensor]) -> tuple[list[FlatBuffer], dict[int, Tensor], list[int]]:
        """Returns a buffer for each bundle, this rank's piece of each loose input, and the donated views.

        A bundle's buffer is the one that its members lie in, or else a new one. If the program would
        overwrite a buffer that another input or a user's alias can read, it gets a copy.
        """
        buffers: list[FlatBuffer] = []
        viewed: list[int] = []  # the bundles of donated views that were found in place
        ranges, uses = MemoryRanges(), Counter[int]()
        for inputs, finder, laid_out, overwritten, donated_views in self._bundles:
            members = [tensors[i] for i in inputs]
            buffer = finder.find(members) if laid_out else None
            if buffer is None or (overwritten and _is_read_only(buffer.data)):
                buffer = packed_buffer(members, finder.specs, finder.run)
                if self._overwrites:
                    ranges.add_read(members)
                uses = uses or Counter(map(id, tensors))
                self._donation.take_copied(tensors, inputs, uses)
            elif self._overwrites:
                ranges.add(buffer.data, writer=len(buffers) if overwritten else None)
                viewed += [len(buffers)] * donated_views
            buffers.append(buffer)
        lent = self._lent(tensors)
        free = {i for i in lent if self._is_free(piece_of(tensors[i]), i)}
        loose = {i: self._loose_piece(tensors[i], i) for i in self._loose}
        if self._overwrites:
            for i in self._loose:
                ranges.add(local_held(tensors[i]), len(buffers) + i if i in free else None)
            conflicts = ranges.conflicting_writers()
            for k in {*self._aliased(tensors, buffers, viewed), *(k for k in conflicts if k < len(buffers))}:
                finder = self._bundles[k].finder
                buffers[k] = as_buffer(buffers[k].data.clone(), finder.run, finder.specs)
            for i in self.writable:  # a new tensor either way, since the user's may be marked as donated
                x, shared = loose[i], i in free and len(buffers) + i not in conflicts
                loose[i] = x.detach() if shared else x.clone(memory_format=torch.contiguous_format)
        return buffers, loose, [*(i for k in viewed for i in self._bundles[k].inputs), *lent]

    def _lent(self, tensors: Sequence[Tensor]) -> list[int]:
        """Returns the loose inputs whose own memory the program may get. These are the same on all ranks.

        A small one that is not donated is copied instead, so that a call that fails leaves it as it was. So
        is a plain tensor of the user's own making, unless the step itself writes to it.
        """

        def may_lend(x: Tensor, i: int) -> bool:
            if i in self._donation.unwritten:
                return isinstance(x, DTensor) or is_noted(x)
            return i in self._donation.inputs or x.nbytes > _SMALL

        return [i for i in self.writable if self.laid_out[i] and may_lend(tensors[i], i)]

    def _is_free(self, piece: Tensor, i: int) -> bool:
        """Returns whether the program can write to the piece. An alias may see only the step's own writes."""
        if _is_read_only(piece) or not piece.is_contiguous() or piece.is_conj() or piece.is_neg():
            return False
        return i not in self._donation.unwritten or not has_other_readers(piece, [piece], 0)

    def _aliased(
        self, tensors: Sequence[Tensor], buffers: Sequence[FlatBuffer], viewed: list[int]
    ) -> list[int]:
        """Returns the bundles in `viewed` whose memory the user may hold through other tensors too."""
        if not viewed:
            return []
        members = {k: [tensors[i] for i in self._bundles[k].inputs] for k in viewed}
        held = {x.buffer for k in viewed for x in members[k] if type(x) is FlatShard and x.buffer}
        ours = Counter([storage_id(data) for data in {buffer.data for buffer in (*buffers, *held)}])
        return [
            k
            for k in viewed
            if has_other_readers(buffers[k].data, pieces_of(members[k]), ours[storage_id(buffers[k].data)])
        ]

    def overwritten(self, tensors: Sequence[Tensor]) -> list[int]:
        """Returns the inputs that are still in use, and lie in memory that the program writes over."""
        found = [i for i in self._lent(tensors) if not is_donated(tensors[i])]
        for bundle, (inputs, finder, laid_out, *_) in zip(self._input_bundles, self._bundles, strict=True):
            members = [tensors[i] for i in inputs]
            if (
                bundle in self.at_risk
                and laid_out
                and (any(map(is_donated, members)) or finder.find(members))
            ):
                found += [i for i in inputs if not is_donated(tensors[i])]
        return found

    def _loose_piece(self, x: Tensor, i: int) -> Tensor:
        spec, device = self.specs[i], self.devices[i]
        if type(x) in (Tensor, Parameter) and spec.layout.replicated and not (x.is_conj() or x.is_neg()):
            return x.to(device, non_blocking=device.type != "cpu")
        return local_in(x, spec)

    def reshards(self, tensors: Sequence[Tensor]) -> Reshards:
        """Lists the moves that `place` makes, in order. The random key, which may be missing, needs none."""
        order = (*self._bundle_of, *self._loose)
        return [(spec_held(tensors[i]), self.specs[i]) for i in order if i < len(tensors)]

    def as_result(self, x: Tensor, i: int, buffers: Sequence[FlatBuffer], loose: dict[int, Tensor]) -> Tensor:
        """Returns the result for input `i`, which the step returns unchanged, given what `place` made.

        That is `x` itself, unless it has an autograd history, was moved or packed, or is a donated shard.
        """
        spec = self.specs[i]
        if spec.layout.slot is None:
            if self.laid_out[i] and x.device == self._device:
                return x if x.grad_fn is None else x.detach().requires_grad_()
            return wrap(loose[i].contiguous(), spec, x.requires_grad)
        buffer = buffers[self._bundle_of[i]]
        unmoved = isinstance(x, FlatShard) and x.buffer is buffer and x.spec is spec
        if unmoved and i not in self._donation.inputs and x.grad_fn is None:
            return x
        member = wrap_member(buffer, spec, x.requires_grad)
        if isinstance(x, FlatShard) and isinstance(member, FlatShard) and i not in self._donation.inputs:
            return x.aliased_by(member) if storage_id(x.to_local()) == storage_id(buffer.data) else member
        return member


class _Outputs:
    """Turns what the program returns into the tensors that users hold, without a copy."""

    def __init__(self, scheduled: Scheduled, comm: Communicator, resize: Resize) -> None:
        self.specs = [_spec(local, comm, resize) for local in scheduled.schedule.outputs]
        # A result keeps the `requires_grad` of the argument that it replaces.
        self._requires_grad = [False] * len(self.specs)
        for i, k in enumerate(scheduled.computed):
            replaced, dtype = scheduled.assignment.successors[k], self.specs[i].dtype
            if replaced is not None and (dtype.is_floating_point or dtype.is_complex):
                self._requires_grad[i] = scheduled.traced.signature.leaves[replaced].requires_grad
        self._bundles = [(b.positions, self._splitter(b)) for b in scheduled.schedule.output_bundles]
        self._loose, self._alike = _loose(self.specs), _alike(scheduled.schedule.outputs)

    def resized(self, outputs: Sequence[LocalValue], resize: Resize) -> "_Outputs":
        new = copy.copy(self)
        new.specs = _resized(self.specs, self._alike, outputs, resize)
        return new

    def position(self, output: int) -> int:
        """Returns where a loose output is among what the program returns."""
        return len(self._bundles) + self._loose.index(output)

    def _splitter(self, bundle: Bundle) -> BufferSplitter:
        specs = [self.specs[i] for i in bundle.positions]
        return BufferSplitter(bundle.run, specs, [self._requires_grad[i] for i in bundle.positions])

    def wrap(self, returned: list[Tensor]) -> list[Tensor]:
        """Returns the outputs in order, given the bundles' buffers and then the loose pieces."""
        outputs: list[Any] = [None] * len(self.specs)
        for (positions, splitter), data in zip(self._bundles, returned, strict=False):
            for i, member in zip(positions, splitter.split(data), strict=True):
                outputs[i] = member
        for i, local in zip(self._loose, returned[len(self._bundles) :], strict=True):
            outputs[i] = wrap(local, self.specs[i], self._requires_grad[i])
        return outputs


def _spec(local: LocalValue, comm: Communicator, resize: Resize) -> TensorSpec:
    if local.layout.slot:
        return make_spec(local.value.shape, local.value.dtype, local.layout, comm)
    return make_spec(resize(local.value.shape), local.value.dtype, resize(local.layout), comm)


def _resized(
    specs: list[TensorSpec], alike: list[list[int]], values: Sequence[LocalValue], resize: Resize
) -> list[TensorSpec]:
    new = specs.copy()
    for group in alike:
        spec = _spec(values[group[0]], specs[group[0]].comm, resize)
        for i in group:
            new[i] = spec
    return new


def _alike(values: Sequence[LocalValue]) -> list[list[int]]:
    """Returns the positions of the loose values, grouped by spec at any size, as a cache's layers are."""
    groups: dict[object, list[int]] = {}
    for i, local in enumerate(values):
        if local.layout.slot is None:
            groups.setdefault((local.value.shape, local.value.dtype, local.layout), []).append(i)
    return list(groups.values())


def _loose(specs: Sequence[TensorSpec]) -> list[int]:
    return [i for i, spec in enumerate(specs) if spec.layout.slot is None]


def _is_read_only(x: Tensor) -> bool:
    return x.is_inference() and not torch.is_inference_mode_enabled()
