"""Runs a step once on fake tensors, under the recorder, the function mode and the watchers."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fshard.capture.closure.gradients import Gradients
from fshard.capture.closure.sizes import settle_sizes
from fshard.capture.closure.tensors import final_values, keep_constants
from fshard.capture.closure.watcher import ClosureWatcher
from fshard.capture.decompositions.table import decomposer_for
from fshard.capture.flex import recording_flex
from fshard.capture.functions import FunctionMode
from fshard.capture.loops import LoopingRecorder, Loops
from fshard.capture.modules import ModuleWatcher
from fshard.capture.origins import Origins
from fshard.capture.randomness import Streams
from fshard.capture.recorder import Recorder
from fshard.compat import tracing
from fshard.compat.tensors import innermost
from fshard.errors import TraceError
from fshard.ir.graph import Value
from fshard.ir.sizes import current_symbols
from fshard.ir.trace import Leaf

FlatFunction = Callable[[list[Tensor]], list[Tensor]]

_state = threading.local()


def is_tracing() -> bool:
    """Returns whether this thread is tracing a step."""
    return running_recorder() is not None


def running_recorder() -> Recorder | None:
    """Returns the recorder of the step that this thread is tracing, if any."""
    recorder: Recorder | None = getattr(_state, "recorder", None)
    return recorder


def running_loops() -> Loops | None:
    """Returns the loops of the step that this thread is tracing, if any."""
    loops: Loops | None = getattr(_state, "loops", None)
    return loops


@contextmanager
def _tracing(recorder: Recorder, loops: Loops) -> Iterator[None]:
    before = running_recorder(), running_loops()
    _state.recorder, _state.loops = recorder, loops
    torch.clear_autocast_cache()
    try:
        with tracing.compiling(), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _state.recorder, _state.loops = before
        torch.clear_autocast_cache()


def _usable(device: torch.device) -> torch.device:
    """Returns the device with its index, or the CPU if it is absent: autograd aborts on a missing device."""
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or present.type != device.type:
        return torch.device("cpu")
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return torch.device(device.type, index)


class Recording:
    """One run of a step. It may use the fakes of an earlier run that are in `inherited`, by id, as if real.

    `device` is the mesh's, which this machine may lack. `statics` says what else than tensors `fn` has just
    returned. The step's writes to `others` are found too, though its reads of them are not followed.
    """

    def __init__(
        self,
        fn: FlatFunction,
        leaves: Sequence[Leaf],
        device: torch.device,
        roots: Sequence[object],
        statics: Callable[[], object],
        inherited: Mapping[int, Tensor | None] | None = None,
        others: Sequence[object] = (),
    ) -> None:
        self.fn, self.leaves, self.device, self.roots = fn, leaves, device, roots
        device = _usable(device)
        origins, self.streams = Origins(), Streams()
        self.recorder = LoopingRecorder(device, decomposer_for, origins, self.streams.next_turn)
        self.recorder.inputs.inherited = inherited or {}
        self.values = [Value(tuple(leaf.shape), leaf.dtype, device, leaf.strides) for leaf in leaves]
        self._fakes = [self.recorder.inputs.fake_for(value, value.strides) for value in self.values]
        for fake, leaf in zip(self._fakes, leaves, strict=True):
            fake.requires_grad_(leaf.requires_grad)
            if leaf.hooks:
                leaf.hooks.register(fake)
        self.gradients = Gradients(self.recorder, self._fakes)
        self.closure = ClosureWatcher(roots, others)
        self.modules = ModuleWatcher(self.recorder, origins, leaves, self.values, self.closure.see_module)
        self.loops = Loops(self.recorder, self.streams, self.closure)
        self.results: list[Value] = []
        self.statics, self.static_results = statics, object()
        self.changes: dict[Value, Value] = {}  # the final value of each input that it writes to

    @property
    def outputs(self) -> list[Value]:
        return [*self.results, *self.changes.values()]

    def record(self) -> None:
        """Runs the step. Whatever it leaves in the objects that it closes over stays there."""
        recorder, closure = self.recorder, self.closure
        try:
            with (
                self.streams.counting(),
                _tracing(recorder, self.loops),
                self.modules.watching(),
                recorder.recording(),
                FunctionMode(recorder, self.gradients, self.device),
                recording_flex(recorder, self.device),
                closure.watching(),
            ):
                returned = self.fn(list(self._fakes))
        except Exception:
            self.loops.check_so_far()
            raise
        finally:
            recorder.inputs.restore_sizes()
            self.gradients.restore()
        if symbols := current_symbols():
            settle_sizes(closure, symbols)
        self.static_results = self.statics()
        self.results = [recorder.value_of(innermost(tensor)) for tensor in returned]
        keep_constants(recorder, closure.reach, closure.reads.advances())
        self.changes = final_values(recorder, closure.reach, self.gradients)
        for leaf, value, fake in zip(self.leaves, self.values, self._fakes, strict=True):
            final = recorder.value_of(fake)
            if (final.shape, final.dtype) != (value.shape, value.dtype):
                raise TraceError(
                    f"The step changes the shape or dtype of argument {leaf.arg!r} {leaf.path} in place. "
                    "Return a new tensor instead."
                )
            if final is not value:
                self.changes[value] = final
        self.loops.finish(self.outputs)
