"""Records a call of `debug.callback` as taps, and works out what its function depends on."""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fshard.capture.closure.holders import ATOMS
from fshard.capture.closure.uses import Fate, Use, nested_in, uses_of_variable
from fshard.capture.closure.watcher import ClosureWatcher
from fshard.capture.functions import PLACEHOLDER
from fshard.capture.loops import Loops
from fshard.capture.origins import refuse
from fshard.capture.recorder import Recorder
from fshard.compat.attributes import Unheard
from fshard.compat.debugging import unwrapped
from fshard.compat.fakes import is_fake
from fshard.compat.frames import Unwatched
from fshard.compat.tensors import innermost
from fshard.compat.tracing import no_function_modes
from fshard.ir.graph import Value
from fshard.ir.sizes import Real, Size, current_symbols
from fshard.ir.taps import Callback, Reading, Shown, Site, Variables, tap_op
from fshard.trees import flatten_parts, one_level, tensors_in
from fshard.trees.opaque import objects_in

_MUTABLE = (list, dict, set)
_AS_VALUE = "Pass each tensor as a value, as in debug.callback(fn, x) or debug.print('{x}', x=x)."


def record_callback(
    recorder: Recorder, loops: Loops, fn: Callable[..., object], values: tuple[Any, ...]
) -> None:
    """Adds a tap for each tensor among the values."""
    with Unwatched(), Unheard(), no_function_modes():
        leaves, structure = flatten_parts(values)
        closure, origin = loops.closure, recorder.running_origin()
        owners = list(_owners(fn, closure, set()))
        closure.reads.callbacks.update(_code_of(fn))
        statics = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        _refuse_hidden_tensors([*owners, *statics], closure)
        if current_symbols():
            _pin_hidden_sizes([*owners, *(x for x in statics if type(x) not in (Size, Real, torch.Size))])
        tensors = [(k, *unwrapped(leaf)) for k, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        rebound, variables = _guard(owners, closure), Variables(_own_cells(owners, closure))
        callback = Callback(
            fn, statics, len(tensors), structure.unflatten, origin.source, owners, rebound, variables
        )
        taps: list[tuple[Value | None, Shown]] = [
            (recorder.value_of(x), Shown(callback, k, dims)) for k, x, dims in tensors
        ]
        for value, shown in taps or [(None, Shown(callback, None))]:
            recorder.builder.ops.append(tap_op(value, None, Site(purpose=shown), Reading(shows=True), origin))


def _owners(item: Any, closure: ClosureWatcher, seen: set[int]) -> Iterator[object]:
    """Yields a function, and the objects that were bound into it as it was made.

    What it finds in a variable that outlives the step is not bound: it looks there on each call.
    """
    if id(item) in seen or isinstance(item, (*ATOMS, types.ModuleType)):
        return
    seen.add(id(item))
    yield item
    parts: list[Any] = []
    if isinstance(item, (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)):
        parts = [item.__self__]
        if _is_container(item.__self__) and id(item) not in closure.reach.seen:
            _refuse_if_copy(item.__self__, closure)
    elif isinstance(item, functools.partial):
        parts = [item.func, *item.args, *item.keywords.values()]
    elif isinstance(item, types.FunctionType) and id(item) not in closure.reach.seen:
        parts = [*(item.__defaults__ or ()), *(item.__kwdefaults__ or {}).values()]
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable is not set yet
                if _is_local(cell, closure):
                    parts.append(contents := cell.cell_contents)
                    uses = uses_of_variable(item.__code__, name)
                    if _is_container(contents) and any(map(_writes, uses)):
                        _refuse_if_copy(contents, closure)
    elif callable(item) and _is_container(item):
        _refuse_if_copy(item, closure)
    for part in parts:
        yield from _owners(part, closure, seen)


def _own_cells(owners: Sequence[object], closure: ClosureWatcher) -> Iterator[types.CellType]:
    """Yields the step's local variables that the owners close over."""
    for item in owners:
        if isinstance(item, types.FunctionType) and id(item) not in closure.reach.seen:
            yield from (cell for cell in item.__closure__ or () if _is_local(cell, closure))


def _is_local(cell: types.CellType, closure: ClosureWatcher) -> bool:
    return not any(snapshot.owner is cell for snapshot in closure.reach.snapshots)


def _code_of(fn: object) -> Iterator[types.CodeType]:
    """Yields a function's code, and that of the functions that it closes over. None of it runs in a trace."""
    pending: list[Any] = [fn]
    seen = set[int]()
    for item in pending:
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, types.FunctionType):
            yield from nested_in(item.__code__)
            for cell in item.__closure__ or ():
                with suppress(ValueError):  # the variable is not set yet
                    pending.append(cell.cell_contents)
        elif isinstance(item, (types.MethodType, functools.partial)):
            pending.append(item.__func__ if isinstance(item, types.MethodType) else item.func)


def _is_container(item: object) -> bool:
    """Returns whether it is mutable, and of a kind of which a step gets a copy, such as a dataclass."""
    return isinstance(item, _MUTABLE) or (not isinstance(item, tuple) and one_level(item) is not None)


def _writes(use: Use) -> bool:
    return use.only_writes or (use.fate is Fate.UPDATED and bool(use.path))


def _refuse_if_copy(container: Any, closure: ClosureWatcher) -> None:
    closure.reach.search([container])
    if id(container) not in closure.older_objects():
        raise refuse(
            f"A callback may write to a {type(container).__name__} that the step made or took as an "
            "argument, and so to a copy that nothing will read",
            "Close over one that was made before the step, or pass its method as the argument, such as "
            "`seen.append`.",
        )


def _refuse_hidden_tensors(items: Sequence[object], closure: ClosureWatcher) -> None:
    for item in items:
        if isinstance(item, str) and PLACEHOLDER in item:
            raise refuse("The text for debug was made from a tensor, which has no value yet", _AS_VALUE)
        is_searched = id(item) not in closure.reach.seen and not callable(item)
        if is_searched and any(is_fake(innermost(x)) for x in tensors_in(item)):
            raise refuse("A callback would get a tensor of the trace, which has no values", _AS_VALUE)


def _pin_hidden_sizes(items: Sequence[object]) -> None:
    """Only a size that is passed as a value can be given each call's number. Any other must stay as it is."""
    for item in items:
        for x in objects_in(item, closures=True):
            for number in (x.start, x.stop, x.step) if type(x) is slice else (x,):
                if type(number) is Size or type(number) is Real:
                    number.pinned()


def _guard(owners: Sequence[Any], closure: ClosureWatcher) -> Callable[[], str | None]:
    """Returns a check that the owners are still where the step found them.

    Other guards admit an equal object, such as another empty list, which a callback must not ignore.
    """
    owners = [x for x in owners if not isinstance(x, (Tensor, tuple))]
    held = [(holder, x) for x in owners for holder in closure.reach.holders_of(x)]
    return lambda: next((holder.name for holder, x in held if holder.read() is not x), None)
