"""One run of a step on fake tensors, and the check that it keeps no state for its next call."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fshard.capture.closure.gradients import Gradients
from fshard.capture.closure.watcher import Closure, Leftover
from fshard.capture.decompositions.table import decomposer_for
from fshard.capture.functions import FunctionMode
from fshard.capture.modules import ModuleWatcher
from fshard.capture.origins import Origins
from fshard.capture.recorder import Recorder
from fshard.compat import tracing
from fshard.compat.ops import is_op, schema_of
from fshard.compat.tensors import innermost
from fshard.errors import TraceError
from fshard.ir.builder import draws, live_ops
from fshard.ir.graph import Value
from fshard.ir.trace import Leaf

_MULTIPLIER, _INCREMENT = 6364136223846793005, 1442695040888963407  # Knuth's full-period generator


@contextmanager
def counting_salts() -> Iterator[None]:
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(_INCREMENT)
    try:
        yield
    finally:
        torch.set_rng_state(state)


def next_salt() -> int:
    salt = (torch.default_generator.initial_seed() * _MULTIPLIER + _INCREMENT) % (1 << 62)
    torch.default_generator.manual_seed(salt)
    return salt


FlatFunction = Callable[[list[Tensor]], list[Tensor]]

_state = threading.local()


def is_tracing() -> bool:
    return bool(getattr(_state, "tracing", False))


@contextmanager
def _tracing() -> Iterator[None]:
    before, _state.tracing = is_tracing(), True
    torch.clear_autocast_cache()
    try:
        with counting_salts(), tracing.compiling(), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _state.tracing = before
        torch.clear_autocast_cache()


def _usable(device: torch.device) -> torch.device:
    """Returns the device with its index, or the CPU if it is absent: autograd aborts on a missing device."""
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or present.type != device.type:
        return torch.device("cpu")
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return torch.device(device.type, index)


class Recording:
    """It may use the fakes of an earlier run that are in `inherited`, by id, as if they were real."""

    def __init__(
        self,
        fn: FlatFunction,
        leaves: Sequence[Leaf],
        device: torch.device,
        roots: Sequence[object],
        inherited: Mapping[int, Tensor | None] | None = None,
    ) -> None:
        self.fn, self.leaves, self.device, self.roots = fn, leaves, device, roots
        device = _usable(device)
        origins = Origins()
        self.recorder = Recorder(device, decomposer_for, origins, next_salt)
        self.recorder.inputs.inherited = inherited or {}
        self.values = [Value(tuple(leaf.shape), leaf.dtype, device, leaf.strides) for leaf in leaves]
        self._fakes = [self.recorder.inputs.fake_for(value, value.strides) for value in self.values]
        for fake, leaf in zip(self._fakes, leaves, strict=True):
            fake.requires_grad_(leaf.requires_grad)
        self.gradients = Gradients(self.recorder, self._fakes)
        self.closure = Closure(self.recorder, self.gradients, roots)
        self.watcher = ModuleWatcher(self.recorder, origins, leaves, self.values, self.closure.see)
        self.results: list[Value] = []
        self.changes: dict[Value, Value] = {}  # the final value of each input that it writes to

    @property
    def outputs(self) -> list[Value]:
        return [*self.results, *self.changes.values()]

    def record(self) -> None:
        """Whatever the step leaves in the objects that it closes over stays there."""
        recorder, closure = self.recorder, self.closure
        try:
            with (
                _tracing(),
                self.watcher.watching(),
                recorder.recording(),
                FunctionMode(recorder, self.gradients, self.device),
                closure.watching(),
            ):
                returned = self.fn(list(self._fakes))
        finally:
            self.gradients.restore()
        self.results = [recorder.value_of(innermost(tensor)) for tensor in returned]
        self.changes = closure.changes()
        for leaf, value, fake in zip(self.leaves, self.values, self._fakes, strict=True):
            final = recorder.value_of(fake)
            if (final.shape, final.dtype) != (value.shape, value.dtype):
                raise TraceError(
                    f"The step changes the shape or dtype of argument {leaf.arg!r} {leaf.path} in place. "
                    "Return a new tensor instead."
                )
            if final is not value:
                self.changes[value] = final


_AS_ARGUMENT = (
    "Pass the state as an argument and return its new value, or create it before the first call and "
    "update it in place."
)
_FSHARD_OPTIM = (
    "Use fshard.optim in place of a torch.optim object: its state is an argument of the step, and its "
    "learning rate may be a schedule."
)


def record_without_leftovers(run: Recording) -> None:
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


def _caches(first: Recording, leftovers: Sequence[Leftover], moved: Sequence[str]) -> set[str]:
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
def _second_run(
    first: Recording, inherited: Sequence[Tensor]
) -> Iterator[tuple[Recording, Exception | None]]:
    """Runs the step again, and afterwards undoes what that did to Python objects."""
    roots = [*first.roots, first.fn, *first.closure.modules]
    contents = {id(fake): first.recorder.known(fake) for fake in inherited}
    second, failure = Recording(first.fn, first.leaves, first.device, roots, contents), None
    try:
        try:
            second.record()
        except Exception as error:
            failure = error
        yield second, failure
    finally:
        second.closure.remove(second.closure.leftovers())
        second.closure.undo()


def _needed(run: Recording, outputs: Sequence[Value]) -> set[Value]:
    return {value for op in live_ops(run.recorder.builder.ops, outputs) for value in op.inputs}.union(outputs)


def _is_cache(run: Recording, fake: Tensor) -> bool:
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
