"""Deals with the fake tensors that a step leaves behind in the objects that it closes over.

Such a leftover is a log, a cache, or state for the next call. A trace can't carry state, so a step that has
left something behind is run again, to see whether it reads that back. Logs and caches are removed, and
state is refused. The same second run tells whether a change to Python state will matter to the next call.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from fshard.capture.closure.holders import Snapshot
from fshard.capture.closure.reach import Reach
from fshard.capture.closure.records import Records, Sort
from fshard.capture.closure.sizes import pin_if_advancing
from fshard.capture.inputs import ClosedTensor
from fshard.capture.recording import Recording
from fshard.compat.ops import is_op, schema_of
from fshard.compat.tensors import innermost
from fshard.errors import TraceError
from fshard.ir.builder import draws, live_ops
from fshard.ir.graph import Value
from fshard.ir.trace import Change

_AS_ARGUMENT = (
    "Pass the state as an argument and return its new value, or create it before the first call and "
    "update it in place."
)
_FSHARD_OPTIM = (
    "Use fshard.optim in place of a torch.optim object: its state is an argument of the step, and its "
    "learning rate may be a schedule."
)


class _Leftover(NamedTuple):
    """An entry that the step has assigned, and the fakes that it now leads to."""

    snapshot: Snapshot  # of the object that has the entry
    key: Any
    fakes: list[Tensor]

    @property
    def name(self) -> str:
        return self.snapshot.spell(self.snapshot.name, self.key)


class Settled(NamedTuple):
    """What a recorded step does to Python state."""

    reads: Records  # the values that later calls must find unchanged
    advances: Change | None  # state that it has read and changed, so that its next run may differ


def record_without_leftovers(run: Recording) -> Settled:
    """Records the run, and leaves no fake tensor in what the step closes over."""
    try:
        _record(run)
    except BaseException:
        _remove(run, _leftovers(run))
        raise
    closure, leftovers, emptied = run.closure, _leftovers(run), _emptied_holders(run)
    advances, records = closure.reads.advances(), closure.reads.records
    if any(
        x.sort is Sort.NUMBER for x in advances
    ):  # the trace serves one call: the next may use other tensors
        emptied = []
    # What was unset may now be set for good.
    may_repeat = advances and all(x.sort is Sort.UNSET for x in advances) and closure.is_alone()
    if leftovers or emptied or may_repeat or closure.optimizers.changed():
        try:
            found = _run_again(run, leftovers, emptied)
        except BaseException:
            _remove(run, leftovers)
            closure.undo()
            raise
        _remove(run, leftovers, found.caches)
        for snapshot, key, number in found.counters:  # they go on, though their neighbours were undone
            snapshot.assign(key, number)
        advances = closure.reads.advances()
        if advances and found.repeats and found.steady and not leftovers:
            advances, records = [], found.steady
    pin_if_advancing(closure)
    return Settled(records, next(iter([*(x.change for x in advances), *map(Change, closure.drawn())]), None))


def _record(run: Recording) -> None:
    run.recorder.reader.allow(run.values, run.leaves)
    run.record()


def _leftovers(run: Recording) -> list[_Leftover]:
    """Returns the entries that differ from their snapshots, and lead to fakes through new objects."""
    found, older = [], run.closure.older_objects()
    for snapshot in run.closure.reach.snapshots:
        for key, item in snapshot.changes().items():
            within = Reach()
            within.walk("", item, skip=older)
            tensors = [innermost(x) for x in within.seen.values() if isinstance(x, Tensor)]
            if fakes := list(filter(run.recorder.fakes.owns, tensors)):
                found.append(_Leftover(snapshot, key, fakes))
    return found


def _emptied_holders(run: Recording) -> list[str]:
    """Returns the names of the holders that no longer have a closed-over tensor that the step used."""
    reach = run.closure.reach
    return [
        holder.name
        for key, item in run.recorder.inputs.closed.items()
        if key not in reach.in_functional_call
        for holder in reach.holders.get(key, ())
        if holder.read() is not item.tensor
    ]


def _remove(run: Recording, leftovers: Sequence[_Leftover], caches: Collection[str] = ()) -> None:
    """Undoes the assignments of fakes, which would break later uses of what holds them.

    A module or one of the `caches` may have noted something beside its tensor, such as the length for which
    it is good. That would now be wrong, so all of their changes are undone, not only the leftover.
    """
    reach = run.closure.reach
    module_attributes = {seen.attributes for seen in reach.modules}
    for leftover in reversed(leftovers):  # so that a list's earlier entries keep their positions
        snapshot, is_cache = leftover.snapshot, leftover.name in caches
        is_global = id(snapshot.owner) in reach.namespaces
        if (is_cache and not is_global) or snapshot in module_attributes:
            snapshot.undo()
        else:
            snapshot.undo([leftover.key])
        if snapshot.enclosing and (is_cache or snapshot.enclosing in module_attributes):
            snapshot.enclosing.undo()


class _Findings(NamedTuple):
    caches: set[str]  # the names of the leftovers that the step reads back
    repeats: bool  # the second run recorded what the first did
    steady: Records | None  # what the second run read, unless it changed any of that
    counters: list[tuple[Snapshot, Any, object]]  # the numbers that both runs changed, as the first left them


def _run_again(first: Recording, leftovers: Sequence[_Leftover], emptied: Sequence[str]) -> _Findings:
    """Runs the step again, to see what it makes of what it left. Raises if it carries a tensor's state."""
    if iterators := first.closure.reads.iterators():
        raise TraceError(
            f"The step takes items from {iterators[0]}, and also leaves tensors in what it closes over. "
            "Call next() outside the step, and pass the item as an argument."
        )
    counted = [x.change.name for x in first.closure.reads.advances() if x.sort is Sort.NUMBER]
    if counted and not first.closure.is_alone():  # a second run's count could not be undone
        raise TraceError(
            f"The step, or another thread, advances {counted[0]}, and the step also leaves tensors in "
            f"what it closes over. {_AS_ARGUMENT}"
        )
    numbers = _changed_numbers(first)
    names = {id(fake): leftover.name for leftover in leftovers for fake in leftover.fakes}
    remedy = _FSHARD_OPTIM if first.closure.optimizers.stepped else _AS_ARGUMENT
    with _second_run(first, leftovers) as (second, error):
        closed, again = second.recorder.inputs.closed, _leftovers(second)
        advanced = second.closure.optimizers.changed()
        repeats = error is None and _outline(first) == _outline(second)
        reads = second.closure.reads
        steady = None if reads.advances() else reads.records
        counters = [numbers[place] for place in numbers.keys() & _changed_numbers(second).keys()]
        read = [item for key, item in closed.items() if key in names]
        if error is None:
            read = _that_matter(second, read, again)
        # A cache stays as it is once it has been filled.
        grown = {id(x.snapshot.owner) for x in again if x.key not in x.snapshot.before}
        unsettled = {*_emptied_holders(second), *(x.name for x in leftovers if id(x.snapshot.owner) in grown)}
        for item in read:
            name, holders = names[id(item.tensor)], second.closure.reach.holders.get(id(item.tensor), ())
            written = second.recorder.value_of(item.fake) is not item.value
            replaced = not unsettled.isdisjoint([name, *(holder.name for holder in holders)])
            if error or written or replaced or not _is_cache(first, item.tensor):
                raise TraceError(
                    f"The step keeps a new tensor in {name}, which it closes over, and "
                    f"reads it back on the next call, at {item.source}. Calls replay the first trace, so "
                    f"each would start from scratch. {remedy}"
                ) from error
    if advanced:
        raise TraceError(
            f"The step advances Python numbers in {advanced[0]}, such as a learning rate or a step count, "
            f"and those are fixed when it is traced. {_FSHARD_OPTIM}"
        )
    if emptied and [key for key in closed if key not in names] != list(first.recorder.inputs.closed):
        raise TraceError(
            f"The step takes a tensor out of {emptied[0]}, which it closes over, so its next call would use "
            f"other tensors. Calls replay the first trace. {_AS_ARGUMENT}"
        )
    return _Findings({names[id(item.tensor)] for item in read}, repeats, steady, counters)


def _changed_numbers(run: Recording) -> dict[tuple[int, Any], tuple[Snapshot, Any, object]]:
    """Returns the modules' attributes to which the run has given a new number."""
    return {
        (id(seen.module), key): (seen.attributes, key, item)
        for seen in run.closure.reach.modules
        for key, item in seen.attributes.changes().items()
        if isinstance(item, (int, float))
    }


def _outline(run: Recording) -> list[object]:
    """Returns what is equal for two runs that compute the same."""
    inputs = run.recorder.inputs
    names: dict[Value, object] = {value: index for index, value in enumerate((*run.values, inputs.key))}
    names |= {item.value: ("closed", key) for key, item in inputs.closed.items()}
    names |= {value: data.tolist() for value, data in inputs.literals.items()}
    names |= {value: ("fed", index) for index, value in enumerate(run.recorder.reader.fed)}
    outline: list[object] = [run.recorder.reader.outline()]
    for op in live_ops(run.recorder.builder.ops, run.outputs):
        outline.append((op.signature, [names.get(value) for value in op.inputs]))
        names |= {value: (len(outline), index) for index, value in enumerate(op.results)}
    return [*outline, run.static_results, [names.get(value) for value in run.outputs]]


@contextmanager
def _second_run(
    first: Recording, leftovers: Sequence[_Leftover]
) -> Iterator[tuple[Recording, Exception | None]]:
    """Runs the step again, and afterwards undoes what that did to Python objects. Gives any error too."""
    others = [first.fn, *(seen.module for seen in first.closure.reach.modules)]
    inherited = {id(fake): first.recorder.known(fake) for leftover in leftovers for fake in leftover.fakes}
    second, failure = (
        Recording(first.fn, first.leaves, first.device, first.roots, first.statics, inherited, others),
        None,
    )
    try:
        try:
            _record(second)
            pin_if_advancing(second.closure)
        except Exception as error:
            failure = error
        yield second, failure
    finally:
        _remove(second, _leftovers(second))
        second.closure.undo()


def _that_matter(
    run: Recording, items: Sequence[ClosedTensor], leftovers: Sequence[_Leftover]
) -> list[ClosedTensor]:
    """Returns the items on which the run's outputs or its own leftovers depend."""
    kept = [*run.outputs, *(run.recorder.value_of(fake) for x in leftovers for fake in x.fakes)]
    live = {value for op in live_ops(run.recorder.builder.ops, kept) for value in op.inputs}.union(kept)
    return [item for item in items if item.value in live]


def _is_cache(run: Recording, fake: Tensor) -> bool:
    """Returns whether the run made use of the tensor, and every call would compute it alike."""
    recorder = run.recorder
    value, producers = recorder.value_of(fake), recorder.builder.producers
    learned = (item.value for item in recorder.inputs.closed.values() if item.tensor.requires_grad)
    varying = {*run.values, *run.changes, *learned, *recorder.reader.fed, recorder.inputs.key}
    for op in recorder.builder.ops:
        if draws(op) or not varying.isdisjoint(op.inputs):
            varying.update(op.results)
    if value in varying:
        return False
    consumed = {value for op in recorder.builder.ops for value in op.inputs}.union(run.outputs)
    maker = producers.get(value)
    is_view = maker is not None and is_op(maker.target) and bool(schema_of(maker.target).view)
    return value in consumed or is_view  # a view of a view is simplified to one of their base
