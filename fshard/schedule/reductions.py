"""One reduction for each unit's gradients, and one all-reduce for small sums that can wait for each other."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from fshard.layout import Layout, Pending
from fshard.schedule.order import depths, merged
from fshard.schedule.steps import Piece, Reduce, Shift, Step, readers_of

SMALL_BYTES = 1 << 16


def pack_small_sums(steps: Sequence[Step]) -> list[Step]:
    """Sums wait only for others of the same microbatch or unit, so that no memory piles up behind them."""
    small = {
        step
        for step in steps
        if isinstance(step.action, Shift)
        and step.action.moves[0].kind == "all_reduce"
        and step.outputs[0].value.nbytes <= SMALL_BYTES
    }
    readers, urgent = readers_of(steps), _leading_to_work(steps)
    groups: defaultdict[Hashable, dict[Hashable, list[Step]]] = defaultdict(dict)
    for step, depth in sorted(
        depths(steps, small).items(), key=lambda item: item[0].outputs[0] not in urgent
    ):
        assert isinstance(step.action, Shift)
        move, (out,) = step.action.moves[0], step.outputs
        windows = groups[
            move.axes, move.source.states[move.axes[0]], out.value.dtype, out.value.device, depth
        ]
        window: Hashable = _unit_fed(out, readers)
        if window is None:
            later = [sweep for sweep in windows if isinstance(sweep, int) and sweep >= step.origin.sweep]
            window = step.origin.sweep if out in urgent else max(later, default=None)
        windows.setdefault(window, []).append(step)
    return merged(steps, [group for windows in groups.values() for group in windows.values()], _packed)


def _leading_to_work(steps: Sequence[Step]) -> set[Piece]:
    """The pieces that a backward pass or an update is computed from, unlike a metric."""
    urgent: set[Piece] = set()
    for step in reversed(steps):
        if step.origin.backward or any(
            p in urgent or p.layout.slot or p.value.nbytes > SMALL_BYTES for p in step.outputs
        ):
            urgent.update(step.inputs)
    return urgent


def _unit_fed(piece: Piece, readers: Mapping[Piece, Sequence[Step]]) -> str | None:
    """The unit whose gradient the piece becomes, if it does nothing else."""
    while len(readers[piece]) == 1 and len((reader := readers[piece][0]).outputs) == len(reader.inputs) == 1:
        if isinstance(reader.action, Reduce):
            return reader.action.unit.path
        (piece,) = reader.outputs
    return None


def _packed(group: Sequence[Step]) -> list[Step]:
    shifts = [step.action for step in group if isinstance(step.action, Shift)]
    action = Shift(tuple(shift.moves[0] for shift in shifts), shifts[0].reason)
    return [
        Step(action, tuple(s.inputs[0] for s in group), tuple(s.outputs[0] for s in group), group[0].origin)
    ]


def reduce_units(steps: Sequence[Step], data_axes: set[int]) -> list[Step]:
    """Bucket the values bound for each unit's slots.

    A few that are summed already (the zeros of an unused leaf) join the bucket as one rank's addend,
    which keeps it one even collective and its update one kernel.
    """
    reduces = {step: step.action for step in steps if isinstance(step.action, Reduce)}
    seen: Counter[Hashable] = Counter()
    buckets: defaultdict[tuple[Hashable, bool], list[Step]] = defaultdict(list)
    for step, depth in depths(steps, reduces).items():
        slot, pending = step.outputs[0].slot, bool(reduces[step].axes)
        seen[slot, depth, pending] += 1
        placed = set(step.outputs[0].layout.split_axes) & data_axes  # no sum can be pending on these
        key: Hashable = (
            reduces[step].unit.path,
            slot.segment.over,
            frozenset(placed),
            depth,
            seen[slot, depth, pending],
        )
        buckets[key, pending].append(step)
    for (key, pending), summed in list(buckets.items()):
        if not pending and (bucket := buckets.get((key, True))):
            taken = {step.outputs[0].slot for step in bucket}
            segments = {slot.segment for slot in taken}
            joining = [
                s for s in summed if s.outputs[0].slot.segment in segments and s.outputs[0].slot not in taken
            ]
            if _bytes(joining) <= _bytes(bucket):
                bucket += joining
                buckets[key, False] = [step for step in summed if step not in joining]
    return merged(steps, filter(None, buckets.values()), _bucket)


def _bytes(steps: Sequence[Step]) -> int:
    return sum(step.outputs[0].value.nbytes for step in steps)


def _bucket(group: Sequence[Step]) -> list[Step]:
    """A reduce-scatter over the unit's own axes, then an all-reduce of the shard over its replicas."""
    actions = [step.action for step in group if isinstance(step.action, Reduce)]
    unit, origin, segment = actions[0].unit, group[-1].origin, group[0].outputs[0].slot.segment
    inputs, outputs = tuple(s.inputs[0] for s in group), tuple(s.outputs[0] for s in group)
    pending = {axis for action in actions for axis in action.axes}
    own = segment.over if pending.intersection(segment.over) else ()
    replicas = tuple(sorted(pending.difference(own)))
    if not replicas:
        return [Step(Reduce(unit, own), inputs, outputs, origin)]
    halfway = []
    for piece in outputs:
        layout: Layout = piece.layout
        for axis in replicas:
            layout = layout.on(axis, Pending())
        halfway.append(Piece(replace(piece.value, dtype=unit.summed_in(piece.value.dtype)), layout))
    return [
        Step(Reduce(unit, own), inputs, tuple(halfway), origin),
        Step(Reduce(unit, replicas), tuple(halfway), outputs, origin),
    ]
