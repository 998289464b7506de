"""Chooses layouts for the ops of a loop. Each has one layout for all the trips."""

import itertools
from collections.abc import Sequence

from torch.distributed.tensor import Replicate, Shard

from fshard.ir import WHOLE, Cut, Layout, MeshShape, Pending, Split, State, from_placements
from fshard.ir.graph import Op
from fshard.ir.loops import PICK, TOTAL
from fshard.passes.propagate.choices import Choice, Execution


def choose_in_loop(op: Op, have: Sequence[Layout], mesh: MeshShape) -> Choice:
    """Returns the choice for one of `LOOP_OPS`."""
    if op.target is PICK:
        return _pick(op, have[0], mesh)
    if op.target is TOTAL:
        layout = next((x for x in have if x.slot), None) or Layout(
            tuple(map(_summed_as, *(x.states for x in have)))
        )
    else:
        layout = _finished(have[0]) if have else Layout.whole(mesh)
    execution = Execution.FLAT_MAP if layout.slot else Execution.AS_TRACED
    return Choice(execution, (layout,) * len(have), (layout,) * len(op.results))


def _finished(layout: Layout) -> Layout:
    """Returns the layout without its slot and its pending reductions."""
    return Layout(tuple(state if isinstance(state, Split) else WHOLE for state in layout.states))


def _summed_as(term: State, earlier: State = WHOLE) -> State:
    """Returns the state of a total on one axis: that of its terms, so that only the total is reduced."""
    state = earlier if term is WHOLE else term
    return state if isinstance(state, Split) or state == Pending() else WHOLE


def _pick(op: Op, have: Layout, mesh: MeshShape) -> Choice:
    """Splits the picked rows evenly, and gives each rank the runs of `step` rows that its own lie in.

    That is how a batch lies already if the ranks divide its microbatches. If not, it moves before the loop.
    """
    source = result = _finished(have)
    axes = [axis for axis, state in enumerate(have.states) if isinstance(state, Split) and state.dim == 0]
    placements = tuple(Shard(0) if axis in axes else Replicate() for axis in range(mesh.ndim))
    even = from_placements(op.results[0].shape, placements, mesh)
    for axis in axes:
        state = even.states[axis]
        assert isinstance(state, Split)
        result = result.on(axis, state)
        source = source.on(axis, Split(0, _stretched(state.cut, op.args[3], op.inputs[0].shape[0])))
    return Choice(Execution.AS_TRACED, (source, Layout.whole(mesh)), (result,))


def _stretched(cut: Cut, step: int, length: int) -> Cut:
    """Returns the cut with `step` indices for each of its own. Its last piece ends at `length`."""
    if cut.length * step == length:
        return cut.tile(1, step)
    dealt = zip(itertools.cycle(range(cut.ranks)), cut.sizes * cut.outer)
    *pieces, (owner, size) = [(owner, size * step) for owner, size in dealt if size]
    return Cut.of(cut.ranks, [*pieces, (owner, size + length - cut.length * step)])
