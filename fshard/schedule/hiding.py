"""Hides the collectives of activations behind matrix products that don't depend on them.

Each is waited for as late as possible, and then started as early as its memory allows. In tensor
parallelism, that puts the weights' gradients behind the all-reduce or the reduce-scatter of the input's,
and prefetches the gather that a recomputed block begins with. Only the schedule decides, so every rank
has the same order.
"""

import math
from collections.abc import Iterable, Sequence

from fshard.graph import is_view, packet_of
from fshard.layout import Split
from fshard.propagate import Way
from fshard.schedule.order import ancestors
from fshard.schedule.steps import Compute, Finish, Kernel, Piece, Reduce, Shift, Start, Step

_MOST_IN_FLIGHT = 3  # attention's query, key and value
_MOST_PRODUCTS = 8  # that a start or a wait moves past
_FURTHEST = 256  # steps that a start moves past
_SPARE_MEMORY = 2  # an early start may add this many times the collective's bytes to the memory in use
_MINOR = 4  # a collective this many times smaller than another gives way to it

_PRODUCTS = ("mm", "convolution", "convolution_backward")  # endings of ops' names


def hide_shifts(steps: Sequence[Step]) -> list[Step]:
    """Parts the start and the wait of each shift. Other steps keep their order where they can."""
    if not any(_shift(step, Start) for step in steps):
        return list(steps)
    memory = _Memory(steps)
    return _started_early(_waited_late(steps, memory), memory)


def _shift(step: Step, half: type[Start] | type[Finish]) -> Step | None:
    """The shift, if `step` is this half of one."""
    action = step.action
    return action.step if isinstance(action, half) and isinstance(action.step.action, Shift) else None


def _is_product(step: Step) -> bool:
    name = getattr(packet_of(step.target), "__name__", "")
    return name.endswith(_PRODUCTS) or "attention" in name


def _is_view(step: Step) -> bool:
    """`Step.aliases`, without the opaque ops that only might alias."""
    if isinstance(step.action, Compute):
        return step.way is Way.IDENTITY or is_view(step.target)
    return step.aliases


def _local_bytes(pieces: Iterable[Piece]) -> int:
    """What a rank holds of them, on average."""
    total = 0
    for piece in pieces:
        ranks = math.prod(state.cut.ranks for state in piece.layout.states if isinstance(state, Split))
        total += piece.value.nbytes // (ranks * (piece.slot.segment.ranks if piece.layout.slot else 1))
    return total


def _size(shift: Step) -> int:
    return max(_local_bytes(shift.inputs), _local_bytes(shift.outputs))


class _Memory:
    """Which piece owns the memory of each, and how much that is.

    Gradients bound for a unit count for nothing: its buffer is there whenever they are made.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._owners: dict[Piece, Piece] = {}
        self._bytes: dict[Piece, int] = {}
        for step in steps:
            whole = step.action.step if isinstance(step.action, Start) else step
            if isinstance(step.action, Finish) or _is_view(step):
                paired = not isinstance(step.action, Finish) and len(step.inputs) == len(step.outputs)
                for i, piece in enumerate(step.outputs if step.inputs else ()):
                    self._owners[piece] = self.owner(step.inputs[i if paired else 0])
            elif isinstance(whole.action, Reduce):
                self._bytes.update((self.owner(piece), 0) for piece in step.inputs)
            elif whole is not step:
                self._bytes[step.outputs[0]] = _local_bytes(whole.outputs)
            elif not isinstance(step.action, Kernel):
                self._bytes.update((piece, _local_bytes([piece])) for piece in step.outputs)

    def owner(self, piece: Piece) -> Piece:
        return self._owners.get(piece, piece)

    def last_reads(self, steps: Sequence[Step]) -> dict[Piece, int]:
        return {self.owner(piece): position for position, step in enumerate(steps) for piece in step.inputs}

    def peak(self, steps: Sequence[Step], dying: Iterable[Piece]) -> int:
        """The most bytes that these steps add, if no later step reads the `dying` owners."""
        last, freed = self.last_reads(steps), [0] * len(steps)
        for owner in dying:
            freed[last[owner]] += self._bytes.get(owner, 0)
        live = peak = 0
        for step, nbytes in zip(steps, freed, strict=True):
            live += sum(self._bytes.get(piece, 0) for piece in step.outputs)
            live, peak = live - nbytes, max(peak, live)
        return peak


def _waited_late(steps: Sequence[Step], memory: _Memory) -> list[Step]:
    """Moves each wait down to the first step that needs it, with the views and scalars made from it."""
    result: list[Step] = []
    postponed: dict[Piece, Step] = {}
    deadlines: dict[Step, int] = {}  # for each wait, oldest first: the count of products at which it is due
    products = 0

    def release(pieces: Iterable[Piece]) -> None:
        for step in list(ancestors(pieces, postponed, ())):
            result.append(step)
            deadlines.pop(step, None)
            for piece in step.outputs:
                del postponed[piece]

    for step in steps:
        follows = bool(step.outputs) and any(piece in postponed for piece in step.inputs)
        if _shift(step, Finish):
            deadlines[step] = products + _MOST_PRODUCTS
        if step in deadlines or (follows and (_is_view(step) or step.is_scalar)):
            postponed.update(dict.fromkeys(step.outputs, step))
            continue
        release(step.inputs)
        if isinstance(step.action, Kernel):  # it may overwrite what it reads
            read = set(step.inputs)
            release([p for p, s in postponed.items() if not read.isdisjoint(map(memory.owner, s.inputs))])
        if _shift(step, Start) and len(deadlines) >= _MOST_IN_FLIGHT:
            release(next(iter(deadlines)).outputs)
        result.append(step)
        products += _is_product(step)
        release([wait.outputs[0] for wait, due in deadlines.items() if due <= products])
    release(postponed)
    return result


def _started_early(steps: Sequence[Step], memory: _Memory) -> list[Step]:
    """Moves each start up past independent products, together with the steps that it needs."""
    last_reads, hidden = memory.last_reads(steps), _hidden(steps)
    result: list[Step] = []
    for now, step in enumerate(steps):
        result.append(step)
        if (shift := _shift(step, Start)) is None:
            continue
        needed, products = _independent_products(result, shift, borrow=shift not in hidden)
        for first in products:
            before = result[first:]
            after = sorted(before, key=lambda step: step not in needed)
            dying = [owner for owner in memory.last_reads(before) if last_reads[owner] <= now]
            if memory.peak(after, dying) <= memory.peak(before, dying) + _SPARE_MEMORY * _size(shift):
                result[first:] = after
                break
    return result


def _hidden(steps: Sequence[Step]) -> set[Step]:
    """The shifts that have a product between their start and their wait."""
    hidden: set[Step] = set()
    in_flight: set[Step] = set()
    for step in steps:
        if shift := _shift(step, Start):
            in_flight.add(shift)
        elif shift := _shift(step, Finish):
            in_flight.remove(shift)
        elif in_flight and _is_product(step):
            hidden |= in_flight
    return hidden


def _independent_products(steps: Sequence[Step], shift: Step, borrow: bool) -> tuple[set[Step], list[int]]:
    """The steps that the last one, which starts `shift`, needs; and the positions that it could move up to.

    It looks back as far as the shift before. If there is no product since the wait for that one, it may
    `borrow` half of those that hide it: a reduce-scatter and the gather after it share their cover.
    """
    needed, pieces, size = {steps[-1]}, set(shift.inputs), _size(shift)
    products: list[int] = []
    borrowing = False
    for position in reversed(range(max(len(steps) - _FURTHEST, 0), len(steps) - 1)):
        step = steps[position]
        if not step.outputs or not pieces.isdisjoint(step.outputs):  # a check stays before what it guards
            needed.add(step)
            pieces.update(step.inputs)
        started, finished = _shift(step, Start), _shift(step, Finish)
        if started and _MINOR * _size(started) > size and (products or step in needed):
            break
        if finished and _MINOR * _size(finished) > size and step in needed:
            if products or not borrow or _MINOR * size <= _size(finished):
                break
            borrowing = True
        if isinstance(step.action, Kernel) and step in needed:  # it stays after the reads of what it replaces
            break
        if _is_product(step) and step not in needed:
            products.append(position)
    return needed, products[: min(len(products) // 2 if borrowing else len(products), _MOST_PRODUCTS)][::-1]
