"""Hides the collectives of activations behind matrix products that don't depend on them.

Each is waited for as late as possible, and then started as early as its memory allows. In tensor
parallelism, that puts the weights' gradients behind the all-reduce or the reduce-scatter of the input's,
and prefetches the gather that a recomputed block begins with. A collective in `shard_map` counts as a
reshard. Only the schedule decides, so every rank has the same order.
"""

import math
from collections.abc import Iterable, Sequence

from fshard.compat.ops import is_view, packet_of
from fshard.ir import Split
from fshard.passes.propagate import Execution
from fshard.passes.schedule.instructions import (
    Compute,
    FlatUpdate,
    Instruction,
    LocalValue,
    Reduce,
    Reshard,
    Start,
    Wait,
    ancestors,
)

_MOST_IN_FLIGHT = 3  # attention's query, key and value
_MOST_PRODUCTS = 8  # that a start or a wait moves past
_FURTHEST = 256  # instructions that a start moves past
_SPARE_MEMORY = 2  # an early start may add this many times the collective's bytes to the memory in use
_MINOR = 4  # a collective this many times smaller than another gives way to it

_PRODUCTS = ("mm", "convolution", "convolution_backward")  # endings of ops' names


def hide_reshards(instrs: Sequence[Instruction]) -> list[Instruction]:
    """Parts the start and the wait of each reshard. Other instructions keep their order where they can."""
    if not any(_reshard(instr, Start) for instr in instrs):
        return list(instrs)
    memory = _Ownership(instrs)
    return _started_early(_waited_late(instrs, memory), memory)


def _reshard(instr: Instruction, half: type[Start] | type[Wait]) -> Instruction | None:
    """Returns the reshard, or the collective of a `shard_map`, if `instr` is this half of one."""
    action = instr.action
    return (
        action.instr
        if isinstance(action, half) and isinstance(action.instr.action, (Reshard, Compute))
        else None
    )


def is_product(instr: Instruction) -> bool:
    name = getattr(packet_of(instr.target), "__name__", "")
    return name.endswith(_PRODUCTS) or "attention" in name


def is_view_of(instr: Instruction) -> bool:
    """Returns `Instruction.aliases`, but false for the opaque ops that only might alias."""
    if isinstance(instr.action, Compute):
        return instr.execution is Execution.IDENTITY or is_view(instr.target)
    return instr.aliases


def local_bytes(values: Iterable[LocalValue]) -> int:
    """Returns the bytes that a rank holds of them, on average."""
    total = 0
    for local in values:
        ranks = math.prod(state.cut.ranks for state in local.layout.states if isinstance(state, Split))
        total += local.value.nbytes // (ranks * (local.slot.segment.ranks if local.layout.slot else 1))
    return total


def _size(reshard: Instruction) -> int:
    return max(local_bytes(reshard.inputs), local_bytes(reshard.outputs))


class _Ownership:
    """Which value owns the memory of each, and how much that is.

    Gradients bound for a unit count for nothing: its buffer is there whenever they are made.
    """

    def __init__(self, instrs: Sequence[Instruction]) -> None:
        self._owners: dict[LocalValue, LocalValue] = {}
        self._bytes: dict[LocalValue, int] = {}
        for instr in instrs:
            whole = instr.action.instr if isinstance(instr.action, Start) else instr
            if isinstance(instr.action, Wait) or is_view_of(instr):
                paired = not isinstance(instr.action, Wait) and len(instr.inputs) == len(instr.outputs)
                for i, local in enumerate(instr.outputs if instr.inputs else ()):
                    self._owners[local] = self.owner(instr.inputs[i if paired else 0])
            elif isinstance(whole.action, Reduce):
                self._bytes.update((self.owner(local), 0) for local in instr.inputs)
            elif whole is not instr:
                self._bytes[instr.outputs[0]] = local_bytes(whole.outputs)
            elif not isinstance(instr.action, FlatUpdate):
                self._bytes.update((local, local_bytes([local])) for local in instr.outputs)

    def owner(self, local: LocalValue) -> LocalValue:
        return self._owners.get(local, local)

    def last_reads(self, instrs: Sequence[Instruction]) -> dict[LocalValue, int]:
        return {
            self.owner(local): position for position, instr in enumerate(instrs) for local in instr.inputs
        }

    def peak(self, instrs: Sequence[Instruction], dying: Iterable[LocalValue]) -> int:
        """Returns the most bytes that these instructions add, if no later one reads the `dying` owners."""
        last, freed = self.last_reads(instrs), [0] * len(instrs)
        for owner in dying:
            freed[last[owner]] += self._bytes.get(owner, 0)
        live = peak = 0
        for instr, nbytes in zip(instrs, freed, strict=True):
            live += sum(self._bytes.get(local, 0) for local in instr.outputs)
            live, peak = live - nbytes, max(peak, live)
        return peak


def _waited_late(instrs: Sequence[Instruction], memory: _Ownership) -> list[Instruction]:
    """Moves each wait down to its first reader, with the views and scalars made from it."""
    result: list[Instruction] = []
    postponed: dict[LocalValue, Instruction] = {}
    deadlines: dict[
        Instruction, int
    ] = {}  # for each wait, oldest first: the count of products at which it is due
    products = 0

    def release(values: Iterable[LocalValue]) -> None:
        for instr in list(ancestors(values, postponed, ())):
            result.append(instr)
            deadlines.pop(instr, None)
            for local in instr.outputs:
                del postponed[local]

    for instr in instrs:
        follows = bool(instr.outputs) and not instr.keeps_order and any(p in postponed for p in instr.inputs)
        if _reshard(instr, Wait):
            deadlines[instr] = products + _MOST_PRODUCTS
        if instr in deadlines or (follows and (is_view_of(instr) or instr.is_scalar)):
            postponed.update(dict.fromkeys(instr.outputs, instr))
            continue
        release(instr.inputs)
        if isinstance(instr.action, FlatUpdate):  # it may overwrite what it reads
            read = set(instr.inputs)
            release(
                [p for p, maker in postponed.items() if not read.isdisjoint(map(memory.owner, maker.inputs))]
            )
        if _reshard(instr, Start) and len(deadlines) >= _MOST_IN_FLIGHT:
            release(next(iter(deadlines)).outputs)
        result.append(instr)
        products += is_product(instr)
        release([wait.outputs[0] for wait, due in deadlines.items() if due <= products])
    release(postponed)
    return result


def _started_early(instrs: Sequence[Instruction], memory: _Ownership) -> list[Instruction]:
    """Moves each start up past independent products, together with the instructions that it needs."""
    last_reads, hidden = memory.last_reads(instrs), _hidden(instrs)
    result: list[Instruction] = []
    for now, instr in enumerate(instrs):
        result.append(instr)
        if (reshard := _reshard(instr, Start)) is None:
            continue
        needed, products = _independent_products(result, reshard, borrow=reshard not in hidden)
        for first in products:
            before = result[first:]
            after = sorted(before, key=lambda instr: instr not in needed)
            dying = [owner for owner in memory.last_reads(before) if last_reads[owner] <= now]
            if memory.peak(after, dying) <= memory.peak(before, dying) + _SPARE_MEMORY * _size(reshard):
                result[first:] = after
                break
    return result


def _hidden(instrs: Sequence[Instruction]) -> set[Instruction]:
    """Returns the reshards that have a product between their start and their wait."""
    hidden: set[Instruction] = set()
    in_flight: set[Instruction] = set()
    for instr in instrs:
        if reshard := _reshard(instr, Start):
            in_flight.add(reshard)
        elif reshard := _reshard(instr, Wait):
            in_flight.remove(reshard)
        elif in_flight and is_product(instr):
            hidden |= in_flight
    return hidden


def _independent_products(
    instrs: Sequence[Instruction], reshard: Instruction, borrow: bool
) -> tuple[set[Instruction], list[int]]:
    """Returns what the last instruction, the start of `reshard`, needs, and where it could move up to.

    It looks back as far as the reshard before. If there is no product since the wait for that one, it may
    `borrow` half of those that hide it: a reduce-scatter and the gather after it share their cover.
    """
    needed, values, size = {instrs[-1]}, set(reshard.inputs), _size(reshard)
    products: list[int] = []
    borrowing = ordered = False
    for position in reversed(range(max(len(instrs) - _FURTHEST, 0), len(instrs) - 1)):
        instr = instrs[position]
        stays_ahead = not instr.outputs or (
            ordered and instr.keeps_order
        )  # as a check does of what it guards
        if stays_ahead or not values.isdisjoint(instr.outputs):
            ordered |= instr.keeps_order
            needed.add(instr)
            values.update(instr.inputs)
        started, awaited = _reshard(instr, Start), _reshard(instr, Wait)
        if started and _MINOR * _size(started) > size and (products or instr in needed):
            break
        if awaited and _MINOR * _size(awaited) > size and instr in needed:
            if products or not borrow or _MINOR * size <= _size(awaited):
                break
            borrowing = True
        if (
            isinstance(instr.action, FlatUpdate) and instr in needed
        ):  # it stays after the reads of what it replaces
            break
        if is_product(instr) and instr not in needed:
            products.append(position)
    return needed, products[: min(len(products) // 2 if borrowing else len(products), _MOST_PRODUCTS)][::-1]
