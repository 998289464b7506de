"""Takes a call from the user's tensors to a program's buffers, and from its buffers back to tensors.

A call's *inputs* are numbered as its trace's are: the tensors among the arguments, those that the step
closes over, those that its reads feed it, its literals, and its random key. Its *outputs* are the results
that the program computes, then the final values of the inputs that the step changes in place. Those that a
unit stores cross in *bundles*, one flat buffer each. The others are *loose*, and cross one by one.

`Entry._run` shows the whole way. It runs on every call, so whatever can be known earlier is worked out
in the constructors.
"""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fshard.compat.hooks import share_hooks
from fshard.compat.tensors import storage_id
from fshard.ir import Layout
from fshard.ir.effects import Effect
from fshard.passes.options import Options
from fshard.passes.pipeline import Scheduled
from fshard.runtime.calls.checks import InputChecks
from fshard.runtime.calls.donation import Donation, spoil
from fshard.runtime.calls.executable import Executable
from fshard.runtime.calls.generators import drawing_alike
from fshard.runtime.calls.operands import Packer, Resize, Unpacker
from fshard.runtime.calls.recovery import Reshards
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.tensors.donated import note_views
from fshard.runtime.tensors.flat_shard import TensorSpec, make_spec
from fshard.runtime.tensors.values import (
    local_held,
    local_in,
    piece_of,
    public_spec,
    spec_held,
)

_INTACT, _TAKEN, _OVERWRITTEN = range(3)  # how far a call that failed had got with its inputs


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
        self.inputs = Packer(schedule, incoming, executable.overwrites, self._donation, comm, resize)
        self.outputs = Unpacker(scheduled, comm, resize)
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
