"""Chooses layouts for the markers, such as `constrain` and the edges of `shard_map`, and inside its body."""

from collections.abc import Sequence

import torch
from torch.distributed.tensor import Placement, Replicate, Shard

from fshard.capture.selections import SELECTED
from fshard.errors import MeshError, PolicyError
from fshard.ir import VARYING, WHOLE, Layout, MeshShape, Pending, Place, Split, State, from_placements, spell
from fshard.ir.graph import Op
from fshard.ir.mesh import splits_rows
from fshard.manual import ops
from fshard.manual.linear import SPREAD
from fshard.passes.propagate.choices import Choice, Execution

# What each collective leaves on its axis.
COLLECTIVES: dict[object, State] = {
    ops.all_reduce: WHOLE,
    ops.all_gather: WHOLE,
    ops.reduce_scatter: VARYING,
    ops.all_to_all: VARYING,
    ops.permute: VARYING,
    ops.axis_index: VARYING,
}


def collective_axis(op: Op, mesh: MeshShape) -> int:
    name, size = op.args[len(op.inputs) : len(op.inputs) + 2]
    return _axis(op, name, size, mesh)


def _axis(op: Op, name: str, size: int, mesh: MeshShape) -> int:
    if name not in mesh.names or mesh.sizes[mesh.names.index(name)] != size:
        raise MeshError(
            f"The shard_map at {op.origin.source} has an axis {name}={size}, but its step runs on {mesh}. "
            "Give both the same mesh."
        )
    return mesh.names.index(name)


def _local(layout: Layout) -> Layout:
    """Returns the layout in which `shard_map`'s body reads a value: as it is if it varies, else whole."""
    return Layout(tuple(VARYING if state is VARYING else WHOLE for state in layout.states))


def _edge(op: Op, mesh: MeshShape) -> dict[int, int]:
    """Returns, for each axis of an `enter` or `leave`, the dimension that it splits, or -1."""
    return {_axis(op, name, size, mesh): dim for name, dim, size in zip(*op.args[1:4], strict=True)}


def _placements(dims: dict[int, int], mesh: MeshShape) -> tuple[Placement, ...]:
    return tuple(Shard(dims[axis]) if dims.get(axis, -1) >= 0 else Replicate() for axis in range(mesh.ndim))


def replicas_summed(op: Op, have: Sequence[Layout], mesh: MeshShape) -> int:
    """Returns how many equal copies a `leave` that sums adds up, which takes only a multiplication."""
    if op.target is ops.leave and op.args[4]:
        return mesh.count(
            a for a, dim in _edge(op, mesh).items() if dim < 0 and have[0].states[a] is not VARYING
        )
    return 1


def needs_no_exchange(op: Op, have: Sequence[Layout], mesh: MeshShape) -> bool:
    """Returns whether `op` reduces a value that is the same on all the ranks of its axis."""
    return op.target is ops.all_reduce and have[0].states[collective_axis(op, mesh)] is not VARYING


def reduce_replicas(x: torch.Tensor, axis: str, size: int, kind: str) -> torch.Tensor:
    """Computes the all-reduce of a value that all `size` ranks share."""
    return x * size if kind == "sum" else x**size if kind == "product" else x


def choose_marked(
    op: Op, have: Sequence[Layout], mesh: MeshShape, data_axes: Sequence[int], stage_axis: int | None = None
) -> Choice | None:
    """Returns the choice for a marker, or for any op inside `shard_map`. None for other ops."""
    if op.target is ops.enter:
        return _enter(op, have[0], mesh)
    if op.target is ops.leave:
        return _leave(op, _local(have[0]), mesh)
    varying = {axis for layout in have for axis, state in enumerate(layout.states) if state is VARYING}
    if op.target is ops.constrain:
        layout = have[0] if varying else _constrained(op, have[0], mesh, data_axes)
        return Choice(Execution.IDENTITY, (layout,), (layout,))
    if op.target is SPREAD:
        layout = _local(have[0]) if varying else _spread(op, have[0], mesh, stage_axis)
        return Choice(Execution.IDENTITY, (layout,), (layout,))
    if op.target is SELECTED:
        layout = _local(have[0]) if varying else _selected(op, have[0], mesh, data_axes)
        return Choice(Execution.IDENTITY, (layout,), (layout,))
    if not varying and op.target not in COLLECTIVES:
        return None
    result = Layout(tuple(VARYING if axis in varying else WHOLE for axis in range(mesh.ndim)))
    if op.target in COLLECTIVES and mesh.sizes[axis := collective_axis(op, mesh)] > 1:
        result = result.on(axis, COLLECTIVES[op.target])
    return Choice(Execution.AS_TRACED, tuple(map(_local, have)), (result,) * len(op.results))


def _spread(op: Op, have: Layout, mesh: MeshShape, stage_axis: int | None) -> Layout:
    """Returns the layout that splits dimension 0 over a stage's ranks: first over axes that do already."""
    if not (shape := op.inputs[0].shape):
        return Layout.whole(mesh)
    order = sorted(range(mesh.ndim), key=lambda axis: not splits_rows(have.states[axis]))
    reordered = MeshShape(mesh.named(order), tuple(1 if a == stage_axis else mesh.sizes[a] for a in order))
    states = from_placements(shape, (Shard(0),) * mesh.ndim, reordered).states
    return Layout(tuple(states[order.index(axis)] for axis in range(mesh.ndim)))


def _selected(op: Op, have: Layout, mesh: MeshShape, data_axes: Sequence[int]) -> Layout:
    """Returns the layout that splits the selection over the data axes that split nothing else, or none."""
    dim, split = op.args[1:]
    along = [axis for axis, state in enumerate(have.states) if isinstance(state, Split) and state.dim == dim]
    if have.slot or bool(along) == split:
        return have
    if not split:
        return Layout(tuple(WHOLE if axis in along else state for axis, state in enumerate(have.states)))
    axes = [axis for axis in data_axes if not isinstance(have.states[axis], Split)]
    dealt = from_placements(op.inputs[0].shape, _placements(dict.fromkeys(axes, dim), mesh), mesh)
    return Layout(tuple((dealt if axis in axes else have).states[axis] for axis in range(mesh.ndim)))


def _enter(op: Op, have: Layout, mesh: MeshShape) -> Choice:
    dims = _edge(op, mesh)
    source = from_placements(op.inputs[0].shape, _placements(dims, mesh), mesh)
    for axis, state in enumerate(have.states):
        if state is VARYING and axis not in dims:  # the axis of an enclosing shard_map
            source = source.on(axis, VARYING)
        elif state is VARYING:
            raise PolicyError(
                f"The shard_map at {op.origin.source} is inside another over {mesh.names[axis]}."
            )
    inside = Layout(tuple(WHOLE if state is WHOLE else VARYING for state in source.states))
    return Choice(Execution.IDENTITY, (source,), (inside,))


def _leave(op: Op, have: Layout, mesh: MeshShape) -> Choice:
    dims, out = _edge(op, mesh), op.results[0]
    result = from_placements(out.shape, _placements(dims, mesh), mesh)
    for axis, state in enumerate(have.states):
        if state is not VARYING or dims.get(axis, -1) >= 0:
            continue
        if axis in dims and not op.args[4]:
            name = mesh.names[axis]
            raise PolicyError(
                f"A result of the shard_map at {op.origin.source}, {spell(out.shape, out.dtype)}, varies "
                f"along {name}, but its out_specs calls it replicated there. Reduce it with "
                f"psum(x, {name!r}), or split it with Place({name}=Shard(dim)). The mesh is {mesh}."
            )
        result = result.on(axis, Pending() if axis in dims else VARYING)
    return Choice(Execution.IDENTITY, (have,), (result,))


def _constrained(op: Op, have: Layout, mesh: MeshShape, data_axes: Sequence[int]) -> Layout:
    (value,), names, dims = op.inputs, op.args[1], op.args[2]
    kept = {a: have.states[a] for a in data_axes if mesh.names[a] not in names}
    axes: dict[str, Placement] = {
        name: Shard(dim) if dim >= 0 else Replicate() for name, dim in zip(names, dims, strict=True)
    }
    what = f"The value that is constrained at {op.origin.source}"
    Place(**axes).layout(value.shape, value.dtype, mesh, what)  # so that an error shows the user's own Place
    axes |= {mesh.names[axis]: Shard(state.dim) for axis, state in kept.items() if isinstance(state, Split)}
    layout = Place(**axes).layout(value.shape, value.dtype, mesh, what)
    for axis, state in kept.items():
        layout = layout.on(axis, state if state in (Pending(), WHOLE) or isinstance(state, Split) else WHOLE)
    return layout
