"""A step as a graph."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fshard.compat import tracing
from fshard.compat.functorch import innermost
from fshard.errors import TraceError
from fshard.graph import Graph, Value
from fshard.trace.advice import advice_for, needs_math_attention
from fshard.trace.builder import draws, live_ops
from fshard.trace.calls import Calls
from fshard.trace.closure import Closure
from fshard.trace.fusions import fuse
from fshard.trace.modules import ModuleWatcher
from fshard.trace.origins import Origins
from fshard.trace.recorder import Recorder
from fshard.trace.result import Leaf, Trace
from fshard.trace.salts import counting_salts, next_salt

Step = Callable[[list[Tensor]], list[Tensor]]

_state = threading.local()


def is_tracing() -> bool:
    return bool(getattr(_state, "tracing", False))


def trace(fn: Step, leaves: Sequence[Leaf], device: torch.device, roots: Sequence[object] = ()) -> Trace:
    """Runs `fn` on one fake tensor for each leaf, and records what it does.

    The holders of closed-over tensors are looked for in `roots` and in the modules that `fn` calls.
    If this machine has no such `device`, the graph is the one for the CPU.
    """
    try:
        return _trace(fn, leaves, device, roots)
    except RuntimeError as error:
        if advice := advice_for(error):
            raise TraceError(advice) from error
        if not needs_math_attention(error):
            raise
    with sdpa_kernel(SDPBackend.MATH):
        return _trace(fn, leaves, device, roots)


def _usable(device: torch.device) -> torch.device:
    """The device with its index, or the CPU if it is absent: autograd aborts on fakes of a missing device."""
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or present.type != device.type:
        return torch.device("cpu")
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return torch.device(device.type, index)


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


def _trace(fn: Step, leaves: Sequence[Leaf], device: torch.device, roots: Sequence[object]) -> Trace:
    device = _usable(device)
    origins = Origins()
    recorder = Recorder(device, origins, next_salt)
    values = [Value(tuple(leaf.shape), leaf.dtype, device, leaf.strides) for leaf in leaves]
    fakes = [recorder.inputs.fake_for(value, value.strides) for value in values]
    for fake, leaf in zip(fakes, leaves, strict=True):
        fake.requires_grad_(leaf.requires_grad)
    closure = Closure(recorder, roots)
    watcher = ModuleWatcher(recorder, origins, leaves, values, closure.see)
    try:
        with _tracing(), watcher.watching(), recorder.recording(), Calls(recorder):
            returned = fn(list(fakes))
        results = [recorder.value_of(innermost(tensor)) for tensor in returned]
        changes = closure.changes()
    finally:
        closure.restore()
    for leaf, value, fake in zip(leaves, values, fakes, strict=True):
        final = recorder.value_of(fake)
        if (final.shape, final.dtype) != (value.shape, value.dtype):
            raise TraceError(
                f"The step changes the shape or dtype of argument {leaf.arg!r} {leaf.path} in place. "
                "Return a new tensor instead."
            )
        if final is not value:
            changes[value] = final

    outputs = [*results, *changes.values()]
    ops, outputs = fuse(live_ops(recorder.builder.ops, outputs), outputs)
    used = {value for op in ops for value in op.inputs}.union(outputs, changes)
    captured, still_valid = closure.captured(used)
    literals = {value: data for value, data in recorder.inputs.literals.items() if value in used}
    random = recorder.inputs.key in used or any(map(draws, ops))
    for op in ops:
        if any(value.device.type == "meta" for value in op.results):
            raise TraceError(
                f"The step makes a tensor on the meta device, which has no data, at {op.origin.source}. "
                "Take the device from one of the step's arguments."
            )
    inputs = (*values, *captured, *literals, *([recorder.inputs.key] if random else []))
    positions = {value: index for index, value in enumerate(inputs)}
    written = sorted(zip(map(positions.__getitem__, changes), outputs[len(results) :], strict=True))
    return Trace(
        graph=Graph(inputs, tuple(ops), (*outputs[: len(results)], *(value for _, value in written))),
        captured=tuple(captured.values()),
        literals=tuple(literals.values()),
        random=random,
        written=tuple(position for position, _ in written),
        modules=watcher.result(),
        still_valid=still_valid,
    )
