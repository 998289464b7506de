"""One run of a step on fake tensors."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fshard.compat import tracing
from fshard.compat.functorch import innermost
from fshard.errors import TraceError
from fshard.graph import Value
from fshard.trace.modules import ModuleWatcher
from fshard.trace.origins import Origins
from fshard.trace.recorder import Recorder
from fshard.trace.result import Leaf
from fshard.trace.salts import counting_salts, next_salt
from fshard.trace.scope.closure import Closure
from fshard.trace.scope.gradients import Gradients

Step = Callable[[list[Tensor]], list[Tensor]]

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


class Run:
    """It may use the fakes of an earlier run that are in `inherited`, by id, as if they were real."""

    def __init__(
        self,
        fn: Step,
        leaves: Sequence[Leaf],
        device: torch.device,
        roots: Sequence[object],
        inherited: Mapping[int, Tensor | None] | None = None,
    ) -> None:
        self.fn, self.leaves, self.roots = fn, leaves, roots
        origins = Origins()
        self.recorder = Recorder(device, origins, next_salt)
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
                self.gradients,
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
