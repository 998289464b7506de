"""Tells state that a step makes for its next call, which a trace can't carry, from caches and logs.

A step that has left something behind is run again, to see whether it reads that back.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from fshard.compat.schemas import is_op, schema_of
from fshard.errors import TraceError
from fshard.graph import Value
from fshard.trace.builder import draws, live_ops
from fshard.trace.runs import Run
from fshard.trace.scope.closure import Leftover

_AS_ARGUMENT = (
    "Pass the state as an argument and return its new value, or create it before the first call and "
    "update it in place."
)
_FSHARD_OPTIM = (
    "Use fshard.optim in place of a torch.optim object: its state is an argument of the step, and its "
    "learning rate may be a schedule."
)


def record_without_leftovers(run: Run) -> None:
    """Records the run, and leaves no fake tensor in what the step closes over."""
    closure = run.closure
    try:
        run.record()
    except BaseException:
        closure.remove(closure.leftovers())
        raise
    leftovers, moved = closure.leftovers(), closure.moved()
    if not (leftovers or moved or closure.optimizers.changed()):
        return
    try:
        caches = _caches(run, leftovers, moved)
    except BaseException:
        closure.remove(leftovers)
        closure.undo()
        raise
    closure.remove(leftovers, caches)


def _caches(first: Run, leftovers: Sequence[Leftover], moved: Sequence[str]) -> set[str]:
    """The names of the leftovers that the step reads back. Raises unless each is only a cache."""
    names = {id(fake): leftover.name for leftover in leftovers for fake in leftover.fakes}
    remedy = _FSHARD_OPTIM if first.closure.optimizers.stepped else _AS_ARGUMENT
    with _second_run(first, [fake for leftover in leftovers for fake in leftover.fakes]) as (second, error):
        closed = second.recorder.inputs.closed
        again, renumbered = second.closure.leftovers(), second.closure.optimizers.changed()
        kept = [second.recorder.value_of(fake) for leftover in again for fake in leftover.fakes]
        live = _needed(second, [*second.outputs, *kept])
        replaced = set(second.closure.moved())
        grown = {id(x.snapshot.owner) for x in again if x.key not in x.snapshot.before}
        replaced.update(leftover.name for leftover in leftovers if id(leftover.snapshot.owner) in grown)
        read = [item for key, item in closed.items() if key in names and (error or item.value in live)]
        for item in read:
            changed = second.recorder.value_of(item.fake) is not item.value
            gone = not replaced.isdisjoint([names[id(item.tensor)], *second.closure.names_of(item.tensor)])
            if error or changed or gone or not _is_cache(first, item.tensor):
                raise TraceError(
                    f"The step keeps a new tensor in {names[id(item.tensor)]}, which it closes over, and "
                    f"reads it back on the next call, at {item.source}. Calls replay the first trace, so "
                    f"each would start from scratch. {remedy}"
                ) from error
    if renumbered:
        raise TraceError(
            f"The step advances Python numbers in {renumbered[0]}, such as a learning rate or a step count, "
            f"and those are fixed when it is traced. {_FSHARD_OPTIM}"
        )
    if moved and [key for key in closed if key not in names] != list(first.recorder.inputs.closed):
        raise TraceError(
            f"The step takes a tensor out of {moved[0]}, which it closes over, so its next call would use "
            f"other tensors. Calls replay the first trace. {_AS_ARGUMENT}"
        )
    return {names[id(item.tensor)] for item in read}


@contextmanager
def _second_run(first: Run, inherited: Sequence[Tensor]) -> Iterator[tuple[Run, Exception | None]]:
    """Runs the step again, and afterwards undoes what that did to Python objects."""
    roots = [*first.roots, first.fn, *first.closure.modules]
    contents = {id(fake): first.recorder.known(fake) for fake in inherited}
    second, failure = Run(first.fn, first.leaves, first.recorder.device, roots, contents), None
    try:
        try:
            second.record()
        except Exception as error:
            failure = error
        yield second, failure
    finally:
        second.closure.remove(second.closure.leftovers())
        second.closure.undo()


def _needed(run: Run, outputs: Sequence[Value]) -> set[Value]:
    return {value for op in live_ops(run.recorder.builder.ops, outputs) for value in op.inputs}.union(outputs)


def _is_cache(run: Run, fake: Tensor) -> bool:
    """Whether the run made use of the tensor, and every call would compute it alike."""
    recorder = run.recorder
    value, producers = recorder.value_of(fake), recorder.builder.producers
    learned = (item.value for item in recorder.inputs.closed.values() if item.tensor.requires_grad)
    varying = {*run.values, *run.changes, *learned, recorder.inputs.key}
    for op in recorder.builder.ops:
        if draws(op) or not varying.isdisjoint(op.inputs):
            varying.update(op.results)
    if value in varying:
        return False
    consumed = {value for op in recorder.builder.ops for value in op.inputs}.union(run.outputs)
    maker = producers.get(value)
    is_view = maker is not None and is_op(maker.target) and bool(schema_of(maker.target).view)
    return value in consumed or is_view  # a view of a view is simplified to one of their base
