"""Seconds for an op or a move, before there is a program to time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fshard.graph import Op, Value, is_view, packet_of
from fshard.layout import Layout, MeshShape
from fshard.plan import Hardware
from fshard.plan.flops import flops
from fshard.plan.work import LOOKUPS


@dataclass(frozen=True)
class Prices:
    mesh: MeshShape
    hardware: Hardware

    def share(self, value: Value, layout: Layout) -> float:
        """The part of a value that the first rank computes with."""
        return math.prod(layout.piece_shape(value.shape, self.mesh.origin)) / (value.numel or 1)

    def op(self, op: Op, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> float:
        overhead = 0 if self.hardware.queued else self.hardware.op_overhead
        if is_view(op.target) or not op.results:
            return overhead
        values = (*op.inputs, *op.results)
        shares = [self.share(*pair) for pair in zip(values, (*inputs, *outputs), strict=True)]
        touched = [value.nbytes * share for value, share in zip(values, shares, strict=True)]
        if packet_of(op.target) in LOOKUPS:
            touched[0] = touched[-1]
        own = min(filter(None, shares), default=0)
        work = own * flops(op.target, op.args, op.kwargs, op.results[0].numel)
        return overhead + self.hardware.compute(work, values[0].dtype.itemsize, sum(touched))

    def exchange(self, kind: str, nbytes: float, axes: Sequence[int]) -> float:
        return self.hardware.exchange(kind, nbytes, axes, self.mesh)
