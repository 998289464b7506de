"""Checks that all ranks make the same call and, the first time, that each traced the same thing."""

import itertools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fshard.capture.signature import Signature, spell_leaf, traced_strides
from fshard.errors import RankMismatchError, TraceError
from fshard.passes.options import Options
from fshard.passes.pipeline import Scheduled
from fshard.runtime.ranks.control import ControlPlane, Fault, digest, earlier
from fshard.runtime.tensors.checksums import checksum
from fshard.runtime.tensors.values import spec_held


class Spelling:
    """Puts into words, for the ranks to compare, the calls that differ only in their tensors' forms."""

    def __init__(
        self,
        what: str,
        options: Options,
        signature: Signature,
        forms: Sequence[Hashable],
        tensors: Sequence[Tensor],
    ) -> None:
        self._what, self._options, self._leaves = what, options, signature.leaves
        self._names = [options.name(leaf.arg, leaf.keys) for leaf in signature.leaves]
        self._places = {name: place for place, name in enumerate(signature.facts)}
        self._lines = [f"{name} = {fact}" for name, fact in signature.facts.items()]
        self._lines += map(_layout_line, self._names, tensors)
        self._forms, self._code = forms, digest("\n".join((what, *self._lines)))

    def of(self, forms: Sequence[Hashable], tensors: Sequence[Tensor]) -> tuple[list[str], int]:
        """Returns the lines, and their digest."""
        if forms != self._forms:
            for i in itertools.compress(itertools.count(), map(operator.ne, forms, self._forms)):
                x, leaf, name = tensors[i], self._leaves[i], self._names[i]
                strides = None if leaf.arg in self._options.params else traced_strides(x, False)
                fact = spell_leaf(replace(leaf, shape=tuple(x.shape), strides=strides))
                self._lines[self._places[name]] = f"{name} = {fact}"
                self._lines[len(self._places) + i] = _layout_line(name, x)
            self._forms, self._code = forms, digest("\n".join((self._what, *self._lines)))
        return self._lines, self._code


def _layout_line(name: str, x: Tensor) -> str:
    return f"{name} laid out as {spec_held(x) or 'a plain tensor'}"


def outline(scheduled: Scheduled) -> list[str]:
    """Returns the units and the schedule as text, with nothing that differs between ranks that agree."""
    units = (
        f"unit {unit.path!r}: {unit.strategy}, {unit.reduce_dtype}, {unit.leaves}"
        for unit in scheduled.assignment.units
    )
    return [*units, *scheduled.schedule.lines()]


@dataclass(frozen=True)
class Report:
    """What one rank says of its attempt."""

    fault: Fault | None = None
    plan: int = 0
    checksums: tuple[tuple[str, int], ...] = ()


def checksums(
    scheduled: Scheduled, options: Options, tensors: Sequence[Tensor]
) -> tuple[tuple[str, int], ...]:
    """Returns the name and checksum of each plain tensor, which must be the same on every rank."""
    traced = scheduled.traced
    named: list[tuple[str, Any]] = [
        (f"The argument {options.name(leaf.arg, leaf.keys)}", x)
        for leaf, x in zip(traced.signature.leaves, tensors, strict=True)
    ]
    named += [
        (f"The closed-over tensor {c.name} (number {i})", c.read())
        for i, c in enumerate(traced.trace.captured)
    ]
    named += [
        (f"Constant number {i} that the step builds from Python data", x)
        for i, x in enumerate(traced.trace.literals)
    ]
    return tuple((name, checksum(x)) for name, x in named if spec_held(x) is None)


def compare(control: ControlPlane, what: str, mine: Report, scheduled: Scheduled | None) -> None:
    """Raises on every rank if any failed or they differ. One that failed raises its own error instead."""
    fault = control.reduce(mine.fault, earlier, what)
    if scheduled is None:
        return
    if fault:
        raise (fault.kind or TraceError)(f"Rank {fault.rank} failed while preparing {what}. {fault.text}")
    if control.compare(mine.plan, what) and (outlines := control.compare(outline(scheduled), what)):
        pairs = zip((*outlines.first, "nothing"), (*outlines.other, "nothing"), strict=False)
        first, other = next(pair for pair in pairs if pair[0] != pair[1])
        raise RankMismatchError(
            f"The ranks made different plans for {what}: rank 0 has {first[:300]} where rank {outlines.rank} "
            f"has {other[:300]}. The policy, the modules' modes, and the Python values and plain tensors "
            "that the step reads must not depend on the rank."
        )
    if sums := control.compare([value for _, value in mine.checksums], what):
        named = zip(mine.checksums, sums.first, sums.other, strict=True)
        name = next(name for (name, _), expected, value in named if value != expected)
        raise RankMismatchError(
            f"{name} differs between rank 0 and rank {sums.rank} in {what}. A plain tensor is the whole "
            "value, the same on every rank. Join each rank's own batch with fshard.from_local, and "
            "give parameters rank 0's values with fshard.distribute."
        )


def plan_code(scheduled: Scheduled) -> int:
    """Returns a digest of the schedule, which is equal on ranks that agree."""
    return digest("\n".join(outline(scheduled)))
