"""Keeps symbolic sizes out of the Python state that outlives a trace."""

from fshard.capture.closure.holders import Snapshot
from fshard.capture.closure.reach import Reach
from fshard.capture.closure.watcher import ClosureWatcher
from fshard.ir.resizing import UnsizableError, at_hints, reaches_symbolic
from fshard.ir.sizes import Symbols, current_symbols


def settle_sizes(closure: ClosureWatcher, symbols: Symbols) -> None:
    """Gives the sizes that a run has stored their present values. Raises if it can't replace one.

    If the step reads such state too, what it computes and stores holds only at these sizes: all are pinned.
    """
    if symbols.type_test:
        raise UnsizableError(f"{symbols.type_test} compares a type with int or float")
    older, is_read = closure.older_objects(), False
    for snapshot in closure.reach.snapshots:
        for key, item in snapshot.changes().items():
            if not reaches_symbolic(item, skip=older):
                continue
            is_read |= closure.reads.records.has_read(snapshot.owner, key)
            made = Reach()
            made.walk("", item, skip=older)
            for inner in made.snapshots:
                for place, part in inner.before.items():
                    _replace(inner, place, part)
            if reaches_symbolic(_replace(snapshot, key, item), skip=older):
                raise UnsizableError(f"the step keeps a size in {snapshot.spell(snapshot.name, key)}")
    if is_read:
        symbols.pin_all()


def pin_if_advancing(closure: ClosureWatcher) -> None:
    """Pins all sizes if the run has left a change to state that it read. An undone one doesn't count."""
    if (symbols := current_symbols()) and closure.reads.advances():
        symbols.pin_all()


def _replace(snapshot: Snapshot, key: object, item: object) -> object:
    if (plain := at_hints(item)) is item or isinstance(snapshot.owner, set):
        return item
    snapshot.assign(key, plain)
    return plain
