"""Turns a call's tensors into a program's operands, and its results into tensors that users hold.

It decides which memory the program may write over, and copies the rest. `entry.py` has the words for inputs.
"""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

from fshard.compat.tensors import storage_id
from fshard.passes.pipeline import Scheduled
from fshard.passes.schedule.bundles import Bundle
from fshard.passes.schedule.driver import Interface
from fshard.passes.schedule.instructions import LocalValue
from fshard.passes.stages import StagedSchedule
from fshard.runtime.calls.checks import MemoryRanges
from fshard.runtime.calls.donation import Donation
from fshard.runtime.calls.recovery import Reshards
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.tensors.buffers import BufferFinder, BufferSplitter, as_buffer, packed_buffer, pieces_of
from fshard.runtime.tensors.donated import has_other_readers, is_noted
from fshard.runtime.tensors.flat_shard import FlatBuffer, FlatShard, TensorSpec, make_spec
from fshard.runtime.tensors.values import (
    is_donated,
    lies_in,
    local_held,
    local_in,
    piece_of,
    spec_held,
    wrap,
    wrap_member,
)

Resize = Callable[[Any], Any]

_SMALL = 1 << 16  # bytes


class _InputBundle(NamedTuple):
    """What `place` needs to know of one bundle."""

    inputs: tuple[int, ...]
    finder: BufferFinder
    laid_out: bool  # all its members are, so they may already lie in one buffer
    overwritten: bool  # by the program
    donated_views: bool  # it is overwritten, though users hold it as views that the step only reads


class Packer:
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

    def resized(self, inputs: Sequence[LocalValue], resize: Resize, arguments: Sequence[Tensor]) -> "Packer":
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


class Unpacker:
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

    def resized(self, outputs: Sequence[LocalValue], resize: Resize) -> "Unpacker":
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
