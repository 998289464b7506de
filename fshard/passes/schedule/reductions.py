"""Merges each unit's gradients into one reduction, and small sums into one all-reduce."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from fshard.ir import Layout, Pending
from fshard.passes.schedule.instructions import (
    Instruction,
    LocalValue,
    Reduce,
    Reshard,
    depths,
    merged,
    readers_of,
)

SMALL_BYTES = 1 << 16


def pack_small_sums(instrs: Sequence[Instruction]) -> list[Instruction]:
    """Packs small all-reduces, within a microbatch or a unit, so that no memory piles up behind them."""
    small = {
        instr
        for instr in instrs
        if isinstance(instr.action, Reshard)
        and instr.action.moves[0].kind == "all_reduce"
        and instr.outputs[0].value.nbytes <= SMALL_BYTES
    }
    readers, urgent = readers_of(instrs), _leading_to_work(instrs)
    groups: defaultdict[Hashable, dict[Hashable, list[Instruction]]] = defaultdict(dict)
    for instr, depth in sorted(
        depths(instrs, small).items(), key=lambda item: item[0].outputs[0] not in urgent
    ):
        assert isinstance(instr.action, Reshard)
        move, (out,) = instr.action.moves[0], instr.outputs
        kind = move.axes, move.source.states[move.axes[0]], out.value.dtype, out.value.device
        windows = groups[kind, instr.origin.scope, depth]
        window: Hashable = _unit_fed(out, readers)
        if window is None:
            later = [sweep for sweep in windows if isinstance(sweep, int) and sweep >= instr.origin.sweep]
            window = instr.origin.sweep if out in urgent else max(later, default=None)
        windows.setdefault(window, []).append(instr)
    return merged(instrs, [group for windows in groups.values() for group in windows.values()], _packed)


def _leading_to_work(instrs: Sequence[Instruction]) -> set[LocalValue]:
    """Returns the values that a backward pass or an update is computed from, unlike a metric."""
    urgent: set[LocalValue] = set()
    for instr in reversed(instrs):
        if instr.origin.backward or any(
            p in urgent or p.layout.slot or p.value.nbytes > SMALL_BYTES for p in instr.outputs
        ):
            urgent.update(instr.inputs)
    return urgent


def _unit_fed(local: LocalValue, readers: Mapping[LocalValue, Sequence[Instruction]]) -> str | None:
    """Returns the unit whose gradient the value becomes, if it does nothing else."""
    while len(readers[local]) == 1 and len((reader := readers[local][0]).outputs) == len(reader.inputs) == 1:
        if isinstance(reader.action, Reduce):
            return reader.action.unit.path
        (local,) = reader.outputs
    return None


def _packed(group: Sequence[Instruction]) -> list[Instruction]:
    reshards = [instr.action for instr in group if isinstance(instr.action, Reshard)]
    action = Reshard(tuple(reshard.moves[0] for reshard in reshards), reshards[0].reason)
    return [
        Instruction(
            action,
            tuple(instr.inputs[0] for instr in group),
            tuple(instr.outputs[0] for instr in group),
            group[0].origin,
        )
    ]


def reduce_units(instrs: Sequence[Instruction], data_axes: set[int]) -> list[Instruction]:
    """Buckets the values bound for each unit's slots.

    A few that are summed already (the zeros of an unused leaf) join the bucket as one rank's addend,
    which keeps it one even collective and its update one kernel.
    """
    reduces = {instr: instr.action for instr in instrs if isinstance(instr.action, Reduce)}
    seen: Counter[Hashable] = Counter()
    buckets: defaultdict[tuple[Hashable, bool], list[Instruction]] = defaultdict(list)
    for instr, depth in depths(instrs, reduces).items():
        slot, pending = instr.outputs[0].slot, bool(reduces[instr].axes)
        when = instr.origin.scope, depth
        seen[slot, when, pending] += 1
        placed = set(instr.outputs[0].layout.split_axes) & data_axes  # no sum can be pending on these
        key: Hashable = (
            reduces[instr].unit.path,
            slot.segment.over,
            frozenset(placed),
            when,
            seen[slot, when, pending],
        )
        buckets[key, pending].append(instr)
    for (key, pending), summed in list(buckets.items()):
        if not pending and (bucket := buckets.get((key, True))):
            taken = {instr.outputs[0].slot for instr in bucket}
            segments = {slot.segment for slot in taken}
            joining = [
                instr
                for instr in summed
                if instr.outputs[0].slot.segment in segments and instr.outputs[0].slot not in taken
            ]
            if _bytes(joining) <= _bytes(bucket):
                bucket += joining
                buckets[key, False] = [instr for instr in summed if instr not in joining]
    return merged(instrs, filter(None, buckets.values()), _bucket)


def _bytes(instrs: Sequence[Instruction]) -> int:
    return sum(instr.outputs[0].value.nbytes for instr in instrs)


def _bucket(group: Sequence[Instruction]) -> list[Instruction]:
    """Returns a reduce-scatter over the unit's axes, then an all-reduce of the shard over its replicas."""
    actions = [instr.action for instr in group if isinstance(instr.action, Reduce)]
    unit, origin, segment = actions[0].unit, group[-1].origin, group[0].outputs[0].slot.segment
    inputs, outputs = tuple(instr.inputs[0] for instr in group), tuple(instr.outputs[0] for instr in group)
    pending = {axis for action in actions for axis in action.axes}
    own = segment.over if pending.intersection(segment.over) else ()
    replicas = tuple(sorted(pending.difference(own)))
    if not replicas:
        return [Instruction(Reduce(unit, own), inputs, outputs, origin)]
    halfway = []
    for local in outputs:
        layout: Layout = local.layout
        for axis in replicas:
            layout = layout.on(axis, Pending())
        halfway.append(LocalValue(replace(local.value, dtype=unit.summed_in(local.value.dtype)), layout))
    return [
        Instruction(Reduce(unit, own), inputs, tuple(halfway), origin),
        Instruction(Reduce(unit, replicas), tuple(halfway), outputs, origin),
    ]
