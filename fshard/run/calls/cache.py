"""A step's traces and programs, of which it keeps the most recently used."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fshard.plan.foreign import as_on
from fshard.policy import Assignment
from fshard.run.calls.choosing import Chooser
from fshard.run.calls.notices import Retraces
from fshard.run.tensors.blocks import layout_held
from fshard.search import Chosen
from fshard.staging import Options, Signature, Staged, Traced, assign_call, stage, trace_call
from fshard.trace.scope.meta import allowing_meta
from fshard.trees import Structure

_LIMIT = 32


@dataclass(eq=False)
class _Variant:
    """A trace. One signature has several if modules have been in several modes."""

    traced: Traced
    stagings: dict[Assignment, Staged] = field(default_factory=dict)
    chosen: Chosen | None = None  # by `auto`
    meta: bool = False  # the step closed over a meta tensor, so only plans may use it


class TraceCache:
    def __init__(self, options: Options, device: torch.device, chooser: Chooser | None = None) -> None:
        self._options, self._device, self._chooser = options, device, chooser
        self._variants: list[_Variant] = []
        self._retraces = Retraces(options)

    def holds(self, staged: Staged) -> bool:
        return any(variant.traced is staged.traced for variant in self._variants)

    def touch(self, staged: Staged) -> None:
        if self._variants[-1].traced is not staged.traced:
            self._variants.sort(key=lambda variant: variant.traced is staged.traced)

    def signature(self, items: Sequence[Any], structure: Structure) -> Signature:
        return Signature.of(items, structure, self._options, self._device.type)

    def staged(self, items: Sequence[Any], structure: Structure, *, planning: bool = False) -> Staged:
        """For the flattened `(args, kwargs)` of a call."""
        signature = self.signature(items, structure)
        layouts = (layout_held(items[position]) for position in signature.positions)
        incoming = [
            held if held and len(held.states) == self._options.mesh.ndim else None for held in layouts
        ]
        variant = self._variant(signature, items, planning)
        if written := variant.traced.trace.written:
            exact = Signature.of(items, structure, self._options, self._device.type, written)
            variant = variant if exact == signature else self._variant(exact, items, planning)
        options = replace(self._options, policy=variant.chosen.policy) if variant.chosen else self._options
        assignment = assign_call(options, variant.traced, incoming)
        if assignment not in variant.stagings:
            variant.stagings[assignment] = stage(options, variant.traced, assignment)
        return variant.stagings[assignment]

    def chosen(self, staged: Staged) -> Chosen | None:
        return next(variant.chosen for variant in self._variants if variant.traced is staged.traced)

    def _variant(self, signature: Signature, items: Sequence[Any], planning: bool) -> _Variant:
        real = [v for v in self._variants if not v.meta]
        usable = real + [v for v in self._variants if v.meta and planning]
        matching = (v for v in usable if v.traced.signature == signature and v.traced.trace.still_valid())
        variant = next(matching, None)
        if variant is None:
            if real:
                self._retraces.note(real[-1].traced.signature, signature)
            with allowing_meta(planning) as allowance:
                variant = self._new_variant(signature, items)
            # Ranks must reuse a search's trace together, though only some may have a meta model.
            shared = planning and self._chooser
            variant.meta = shared.on_any_rank(allowance.used) if shared else allowance.used
            self._variants = [*self._variants[1 - _LIMIT :], variant]
        return variant

    def _new_variant(self, signature: Signature, items: Sequence[Any]) -> _Variant:
        def trace() -> Traced:
            with as_on(self._device):
                return trace_call(self._options, signature, items, self._device)

        if self._chooser is None:
            return _Variant(trace())
        stagings: dict[Assignment, Staged] = {}
        traced, chosen = self._chooser(trace, stagings)
        return _Variant(traced, stagings, chosen)
