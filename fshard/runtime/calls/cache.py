"""A step's traces and schedules, of which it keeps the most recently used."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from fshard.capture.call import Traced
from fshard.capture.inputs import allowing_meta
from fshard.capture.reads import reading
from fshard.capture.signature import Signature
from fshard.errors import TraceError, warn
from fshard.ir import Layout
from fshard.passes.diagnostics import Retraces
from fshard.passes.options import Options
from fshard.passes.pipeline import Scheduled, assign_call, capture_call, schedule_call
from fshard.planner import AbstractMesh, Hardware
from fshard.planner.search import Auto, Chosen, choose
from fshard.policy import Assignment, Policy
from fshard.runtime.calls.reads import Batch, PlannedBatch
from fshard.runtime.ranks.calibrate import calibrate, calibrated
from fshard.runtime.ranks.comm import communicator
from fshard.runtime.ranks.control import ControlPlane, all_or_none
from fshard.runtime.tensors.buffers import layout_held
from fshard.trees import Structure

_WHAT = "the search of auto()"


class Chooser:
    def __init__(
        self, request: Auto, options: Options, mesh: DeviceMesh | AbstractMesh, device: torch.device
    ) -> None:
        self._request, self._options, self._mesh, self._device = request, options, mesh, device
        self._earlier: dict[Hashable, Chosen] = {}

    def __call__(
        self, trace: Callable[[], Traced], schedules: dict[Assignment, Scheduled]
    ) -> tuple[Traced, Chosen]:
        """Every rank calls it for each new trace. If tracing or the search fails on one, it fails on all."""
        control, hardware, found = self._control(), self._hardware(), None
        with all_or_none(control, _WHAT):
            traced = trace()
            leaves = traced.signature.leaves
            key = tuple((leaf.path, leaf.shape) for leaf in leaves if leaf.arg in self._options.params)
            if control.index == 0:
                earlier = self._earlier.get(key)
                found = choose(
                    self._request, self._options, traced, self._device, hardware, earlier, schedules
                )
        chosen = control.share(found, _WHAT)[0]
        assert chosen is not None
        if chosen.search.timed_out and chosen != self._earlier.get(key):
            warn(
                f"auto() reached its time limit of {self._request.time_limit:g} s, and took the best "
                "plan that it had found. A larger time_limit may find a faster one."
            )
        self._earlier[key] = chosen
        return traced, chosen

    def on_any_rank(self, fact: bool) -> bool:
        return bool(self._control().agree(_WHAT, (), flag=fact)[0])

    def _control(self) -> ControlPlane:
        return (
            ControlPlane(None) if isinstance(self._mesh, AbstractMesh) else communicator(self._mesh).control
        )

    def _hardware(self) -> Hardware:
        if isinstance(self._mesh, AbstractMesh):
            return self._request.hardware or Hardware.nominal(self._device)
        return self._request.hardware or calibrated(self._mesh) or calibrate(self._mesh)


_LIMIT = 32


@dataclass(eq=False)
class _Variant:
    """A trace. One signature has several if the Python state or the batch that it reads has changed."""

    traced: Traced
    schedules: dict[Assignment, Scheduled] = field(default_factory=dict)
    chosen: Chosen | None = None  # by `auto`
    meta: bool = False  # the step closed over a meta tensor, so only plans may use it
    symbolic: bool = False  # so it is found by its conditions, and not by its signature


class TraceCache:
    def __init__(self, options: Options, device: torch.device, chooser: Chooser | None = None) -> None:
        self._options, self._device, self._chooser = options, device, chooser
        self._variants: list[_Variant] = []
        self.retraces = Retraces(options)

    @property
    def is_collective(self) -> bool:
        """Whether all ranks must look a call up if one does."""
        return self._chooser is not None

    def holds(self, scheduled: Scheduled) -> bool:
        return any(variant.traced is scheduled.traced for variant in self._variants)

    def touch(self, scheduled: Scheduled) -> None:
        """Notes that a call uses the schedule. That spends a trace that advanced Python state."""
        self.retraces.calls += 1
        if scheduled.traced.trace.advances:
            self._variants = [variant for variant in self._variants if variant.traced is not scheduled.traced]
        elif self._variants[-1].traced is not scheduled.traced:
            self._variants.sort(key=lambda variant: variant.traced is scheduled.traced)

    def signature(self, items: Sequence[Any], structure: Structure) -> Signature:
        return Signature.of(items, structure, self._options, self._device.type)

    def scheduled(
        self,
        items: Sequence[Any],
        structure: Structure,
        batch: Batch | None = None,
        *,
        planning: bool = False,
    ) -> Scheduled:
        """For the flattened `(args, kwargs)` of a call. A plan needs no `batch`."""
        signature = self.signature(items, structure)
        batch = batch or PlannedBatch(self._options, [items[position] for position in signature.positions])
        variant = self._variant(signature, items, batch, planning)
        if written := variant.traced.trace.written:
            exact = Signature.of(items, structure, self._options, self._device.type, written)
            if exact != signature and (state := variant.traced.trace.advances):
                raise TraceError(
                    f"The step advances {state.name}, and writes to an argument that is a slice of another "
                    "tensor. Pass a contiguous one."
                )
            variant = variant if exact == signature else self._variant(exact, items, batch, planning)
        options = replace(self._options, policy=variant.chosen.policy) if variant.chosen else self._options
        assignment = assign_call(options, variant.traced, self._incoming(signature, items))
        if assignment not in variant.schedules:
            variant.schedules[assignment] = schedule_call(options, variant.traced, assignment)
        return variant.schedules[assignment]

    def symbolic(self, signature: Signature, items: Sequence[Any], batch: Batch, policy: Policy) -> Scheduled:
        """Returns a new schedule for a signature that has symbolic sizes."""
        options = replace(self._options, policy=policy)
        with reading(batch):
            traced = capture_call(options, signature, items, self._device)
        scheduled = schedule_call(
            options, traced, assign_call(options, traced, self._incoming(signature, items))
        )
        self._variants = [*self._variants[1 - _LIMIT :], _Variant(traced, symbolic=True)]
        return scheduled

    def _incoming(self, signature: Signature, items: Sequence[Any]) -> list[Layout | None]:
        layouts = (layout_held(items[position]) for position in signature.positions)
        return [held if held and len(held.states) == self._options.mesh.ndim else None for held in layouts]

    def chosen(self, scheduled: Scheduled) -> Chosen | None:
        return next(variant.chosen for variant in self._variants if variant.traced is scheduled.traced)

    def _variant(self, signature: Signature, items: Sequence[Any], batch: Batch, planning: bool) -> _Variant:
        real = [v for v in self._variants if not (v.meta or v.symbolic)]
        usable = real + [v for v in self._variants if v.meta and planning]
        matching = [v for v in usable if v.traced.signature == signature]
        valid = [v for v in matching if v.traced.trace.still_valid()]
        with batch.together() if self._chooser else nullcontext():
            variant = next((v for v in valid if batch.fits(v.traced.trace)), None)
        if self._chooser and not planning and self._chooser.on_any_rank(variant is None):
            self._variants = [v for v in self._variants if v is not variant]  # all ranks search, or none
            variant = None
        if variant is None:
            if real and not valid:
                stale = matching[-1].traced.trace.change() if matching else None
                self.retraces.note(real[-1].traced.signature, signature, stale)
            with allowing_meta(planning) as allowance:
                variant = self._new_variant(signature, items, batch)
            if valid and batch.missed:  # only now, since a batch that the step rejects leaves no trace
                self.retraces.note_read(batch.missed)
            if state := variant.traced.trace.advances:
                self.retraces.note_advance(state)
            # Ranks must reuse a search's trace together, though only some may have a meta model.
            shared = planning and self._chooser
            variant.meta = shared.on_any_rank(allowance.used) if shared else allowance.used
            self._variants = [*self._variants[1 - _LIMIT :], variant]
        return variant

    def _new_variant(self, signature: Signature, items: Sequence[Any], batch: Batch) -> _Variant:
        def trace() -> Traced:
            with reading(batch), batch.together() if self._chooser else nullcontext():
                return capture_call(self._options, signature, items, self._device)

        if self._chooser is None:
            return _Variant(trace())
        schedules: dict[Assignment, Scheduled] = {}
        traced, chosen = self._chooser(trace, schedules)
        return _Variant(traced, schedules, chosen)
