"""Fold casts into the collectives beside them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch

from fshard.graph import is_view
from fshard.propagate import Way
from fshard.schedule.order import needed
from fshard.schedule.steps import Compute, Gather, Piece, Reduce, Step, makers_of, readers_of


def _cast_to(step: Step) -> torch.dtype | None:
    """The new dtype, if the step only casts between floating types."""
    if step.target is not torch.ops.aten._to_copy.default or step.way is not Way.RULE:
        return None
    before, after = step.inputs[0].value, step.outputs[0].value
    plain = before.dtype.is_floating_point and after.dtype.is_floating_point and before.device == after.device
    return after.dtype if plain else None


def fold_casts(steps: Sequence[Step], outputs: Collection[Piece]) -> list[Step]:
    """Gather a parameter narrow if it is only read narrow; cast a gradient as it is copied for reduction."""
    readers, makers = readers_of(steps), makers_of(steps)
    returned = set(outputs)
    narrowed: dict[Piece, Piece] = {}
    for step in steps:
        if isinstance(step.action, Gather):
            narrowed.update(_narrowed(step.outputs[0], readers, returned))
    folded = []
    for step in steps:
        new = step.reading(narrowed)
        if new is not step and isinstance(step.action, Compute) and _cast_to(step):
            new = replace(new, action=Compute(step.action.op, replace(step.action.choice, way=Way.IDENTITY)))
        elif isinstance(step.action, Reduce) and (cast := makers.get(step.inputs[0])) and _cast_to(cast):
            source = cast.inputs[0]
            if source not in narrowed and source.value.dtype.itemsize < cast.outputs[0].value.dtype.itemsize:
                new = replace(step, inputs=(source,))
        if any(piece in narrowed for piece in step.outputs):
            new = replace(new, outputs=tuple(narrowed[piece] for piece in step.outputs))
        folded.append(new)
    return needed(folded, outputs)


def _narrowed(
    whole: Piece, readers: Mapping[Piece, Sequence[Step]], returned: Collection[Piece]
) -> dict[Piece, Piece]:
    """The parameter and its views in the narrower dtype that all their readers cast to, if there is one."""
    family, dtypes = [whole], set()
    for piece in family:
        for reader in readers[piece]:
            if is_view(reader.target) and all(out.value.dtype == whole.value.dtype for out in reader.outputs):
                family.extend(reader.outputs)
            else:
                dtypes.add(_cast_to(reader))
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if (
        dtype is None
        or dtype.itemsize >= whole.value.dtype.itemsize
        or any(piece in returned for piece in family)
    ):
        return {}
    return {piece: piece.cast(dtype) for piece in family}
