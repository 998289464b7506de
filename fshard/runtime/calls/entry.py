"""One cached way to make a call: from the caller's tensors to the program's buffers, and back."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fshard.errors import TraceError
from fshard.ir import Layout
from fshard.passes.options import Options
from fshard.passes.pipeline import Scheduled
from fshard.passes.schedule.instructions import LocalValue
from fshard.runtime.calls.buffers import Claims, Edge, shared_write
from fshard.runtime.calls.executable import Executable
from fshard.runtime.calls.notices import GradGuard
from fshard.runtime.calls.recovery import Reshards
from fshard.runtime.ranks.comm import Communicator
from fshard.runtime.tensors.buffers import as_buffer, lies_in, local_in, packed_buffer
from fshard.runtime.tensors.flat_shard import FlatBuffer, FlatShard, TensorSpec, make_spec
from fshard.runtime.tensors.values import local_held, public_spec, spec_held, wrap, wrap_member


def _read_only(x: Tensor) -> bool:
    return x.is_inference() and not torch.is_inference_mode_enabled()


class Entry:
    """For one signature, and one layout of each incoming tensor."""

    def __init__(
        self,
        scheduled: Scheduled,
        executable: Executable,
        incoming: Sequence[TensorSpec | None],
        options: Options,
        comm: Communicator,
    ) -> None:
        self.scheduled, self._executable, self._options, self._comm = scheduled, executable, options, comm
        schedule, traced = scheduled.schedule, scheduled.traced
        leaves = traced.signature.leaves

        def spec(piece: LocalValue) -> TensorSpec:
            return make_spec(piece.value.shape, piece.value.dtype, piece.layout, comm)

        self._specs, self._out_forms = [*map(spec, schedule.inputs)], [*map(spec, schedule.outputs)]
        self._in_place = [lies_in(held, due) for held, due in zip(incoming, self._specs, strict=False)]
        self._edges = [Edge(bundle, self._specs) for bundle in schedule.input_bundles]
        self._ready = [all(self._in_place[i] for i in edge.positions) for edge in self._edges]
        self._loose = [i for i, piece in enumerate(schedule.inputs) if piece.layout.slot is None]
        self._out_loose = [i for i, piece in enumerate(schedule.outputs) if piece.layout.slot is None]
        self._edge_of = {i: k for k, bundle in enumerate(schedule.input_bundles) for i in bundle.positions}
        self._written = set(traced.trace.written)
        self._grads = GradGuard(traced, options)
        self._donated = {i for i, leaf in enumerate(leaves) if leaf.arg in options.donated}
        self._marked = [i for i in self._donated if (held := incoming[i]) and held.layout.slot]  # FlatShards
        self._kept = [i for i, leaf in enumerate(leaves) if leaf.arg not in options.donated and incoming[i]]
        self._literals = [
            literal.to(piece.value.device)
            for literal, piece in zip(
                traced.trace.literals,
                schedule.inputs[len(leaves) + len(traced.trace.captured) :],
                strict=False,
            )
        ]
        remade = set(scheduled.computed)
        self._passed = [
            (i, leaf) for i, leaf in enumerate(traced.same) if i not in remade and leaf is not None
        ]
        successors = [scheduled.assignment.successors[i] for i in scheduled.computed]
        self._labels = [
            leaf is not None
            and leaves[leaf].requires_grad
            and (out.dtype.is_floating_point or out.dtype.is_complex)
            for leaf, out in zip(successors, self._out_forms, strict=False)
        ] + [False] * len(traced.trace.written)
        self._out_edges = [Edge(bundle, self._out_forms, self._labels) for bundle in schedule.output_bundles]

    def __call__(self, tensors: list[Tensor], seed: int) -> list[Any]:
        """The leaves of the traced call's result."""
        closed_over: list[Any] = [captured.read() for captured in self.scheduled.traced.trace.captured]
        tensors = [*tensors, *closed_over, *self._literals]
        results, finals, pieces = self._executable.together(
            lambda: self._run(tensors, seed), lambda: self._reshards(tensors)
        )
        if finals:
            self._write_back(tensors, finals, pieces, results)
        return results

    def _run(self, tensors: list[Tensor], seed: int) -> tuple[list[Any], dict[int, Tensor], list[Tensor]]:
        """The results, the final values of the inputs that it writes to, and this rank's pieces of those."""
        traced, trace = self.scheduled.traced, self.scheduled.traced.trace
        self._grads.check(tensors)
        if trace.random:
            tensors.append(
                torch.full(
                    (), seed, dtype=torch.int64, device=self.scheduled.schedule.inputs[-1].value.device
                )
            )
        if trace.written:
            self._refuse_shared_writes(tensors)
        blocks, loose = self._place(tensors)
        results = list(traced.template)
        for i, leaf in self._passed:
            if leaf not in self._written:
                results[traced.positions[i]] = self._pass_through(tensors[leaf], leaf, blocks, loose)
        inputs: list[Any] = [seed, *(buffer.data for buffer in blocks), *loose.values()]
        del blocks, loose
        if not trace.written:
            self._give_up(tensors)
        outputs = self._wrap(self._executable(inputs))
        for i, output in zip(self.scheduled.computed, outputs, strict=False):
            results[traced.positions[i]] = output
        finals = dict(zip(trace.written, outputs[len(self.scheduled.computed) :], strict=True))
        return results, finals, [local_in(x, self._written_form(tensors[i])) for i, x in finals.items()]

    def _reshards(self, tensors: Sequence[Tensor]) -> tuple[Reshards, Reshards]:
        """What `_run` passes to `local_in`, in order: before the program, and after it."""
        placed = (*(i for edge in self._edges for i in edge.positions), *self._loose)
        finals = zip(
            self.scheduled.traced.trace.written, self._out_forms[len(self.scheduled.computed) :], strict=True
        )
        return (
            [(spec_held(tensors[i]), self._specs[i]) for i in placed if i < len(tensors)],
            [(public_spec(spec), self._written_form(tensors[i])) for i, spec in finals],
        )

    def _written_form(self, x: Tensor) -> TensorSpec:
        return spec_held(x) or make_spec(tuple(x.shape), x.dtype, Layout.whole(self._comm.shape), self._comm)

    def _place(self, tensors: Sequence[Tensor]) -> tuple[list[FlatBuffer], dict[int, Tensor]]:
        overwrites, claims = self._executable.program.overwrites, Claims()
        blocks: list[FlatBuffer] = []
        repeats: Counter[int] = Counter()
        for edge, ready in zip(self._edges, self._ready, strict=True):
            members = [tensors[i] for i in edge.positions]
            buffer = edge.find(members) if ready else None
            if buffer is None or (edge.bundle in overwrites and _read_only(buffer.data)):
                buffer = packed_buffer(members, edge.specs, edge.run)
                claims.read(members if overwrites else ())
                self._release(tensors, edge.positions, repeats := repeats or Counter(map(id, tensors)))
            elif overwrites:
                claims.add(buffer.data, len(blocks) if edge.bundle in overwrites else None)
            blocks.append(buffer)
        loose = {i: self._loose_input(tensors[i], i) for i in self._loose}
        if overwrites:
            claims.read([tensors[i] for i in self._loose])
            for i in claims.contested():
                edge = self._edges[i]
                blocks[i] = as_buffer(blocks[i].data.clone(), edge.run, edge.specs)
        return blocks, loose

    def _release(self, tensors: Sequence[Tensor], copied: Sequence[int], repeats: Counter[int]) -> None:
        """Free donated shards as they are packed, or a first call would hold the optimizer's state twice."""
        for i in copied:
            x = tensors[i]
            if (
                isinstance(x, FlatShard)
                and i in self._donated
                and i not in self._written
                and repeats[id(x)] == 1
            ):
                x.give_up()

    def _loose_input(self, x: Tensor, i: int) -> Tensor:
        spec, device = self._specs[i], self.scheduled.schedule.inputs[i].value.device
        if type(x) in (Tensor, Parameter) and spec.layout.replicated and not (x.is_conj() or x.is_neg()):
            return x.to(device, non_blocking=device.type != "cpu")
        return local_in(x, spec)

    def _pass_through(
        self, x: Tensor, leaf: int, blocks: Sequence[FlatBuffer], loose: dict[int, Tensor]
    ) -> Tensor:
        """The argument itself, unless it has a history, was moved or packed, or is marked as donated."""
        spec = self._specs[leaf]
        if spec.layout.slot is None:
            if self._in_place[leaf] and x.device == self._comm.device:
                return x if x.grad_fn is None else x.detach().requires_grad_()
            return wrap(loose[leaf].contiguous(), spec, x.requires_grad)
        buffer = blocks[self._edge_of[leaf]]
        same = isinstance(x, FlatShard) and x.buffer is buffer and x.spec is spec
        if same and leaf not in self._donated and x.grad_fn is None:
            return x
        return wrap_member(buffer, spec, x.requires_grad)

    def _give_up(self, tensors: Sequence[Any]) -> None:
        kept = {id(tensors[i]) for i in self._kept}
        for i in self._marked:
            if not kept or id(tensors[i]) not in kept:
                tensors[i].give_up(kept)

    def _wrap(self, raw: list[Tensor]) -> list[Tensor]:
        outputs: list[Any] = [None] * len(self._out_forms)
        for edge, data in zip(self._out_edges, raw, strict=False):
            for i, member in zip(edge.positions, edge.members(data), strict=True):
                outputs[i] = member
        for i, local in zip(self._out_loose, raw[len(self._out_edges) :], strict=True):
            outputs[i] = wrap(local, self._out_forms[i], self._labels[i])
        return outputs

    def _refuse_shared_writes(self, tensors: Sequence[Tensor]) -> None:
        traced = self.scheduled.traced
        if (pair := shared_write(tensors, traced.trace.written)) is not None:
            names = [self._options.name(leaf.arg, leaf.keys) for leaf in traced.signature.leaves]
            names += [captured.name for captured in traced.trace.captured]
            raise TraceError(
                f"The step changes {names[pair[0]]} in place, and that shares memory with {names[pair[1]]}. "
                "Pass a clone as one of them."
            )

    def _write_back(
        self,
        tensors: Sequence[Tensor],
        finals: dict[int, Tensor],
        pieces: Sequence[Tensor],
        results: list[Any],
    ) -> None:
        """Leave the arguments that the step changes in place as it would leave them."""
        for position, new in zip(finals, pieces, strict=True):
            old = local_held(tensors[position])
            if old.data_ptr() != new.data_ptr():
                old.copy_(new)
        for i, leaf in self._passed:
            if leaf in finals:
                x = tensors[leaf]
                same = self._in_place[leaf] and leaf not in self._donated
                results[self.scheduled.traced.positions[i]] = (
                    x if same else finals[leaf].requires_grad_(x.requires_grad)
                )
        self._give_up(tensors)
