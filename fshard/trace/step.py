"""A step as a graph."""

from collections.abc import Sequence

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fshard.errors import TraceError
from fshard.graph import Graph
from fshard.trace.advice import advice_for, needs_math_attention
from fshard.trace.builder import draws, live_ops
from fshard.trace.bypassed import warn_of_bypassed_parameters
from fshard.trace.fusions import fuse
from fshard.trace.result import Leaf, Trace
from fshard.trace.runs import Run, Step, is_tracing
from fshard.trace.scope.generators import warn_of_draws
from fshard.trace.state import record_without_leftovers

__all__ = ["is_tracing", "trace"]


def trace(fn: Step, leaves: Sequence[Leaf], device: torch.device, roots: Sequence[object] = ()) -> Trace:
    """Runs `fn` on one fake tensor for each leaf, and records what it does.

    The holders of closed-over tensors are looked for in `roots`, and in the modules and functions that run.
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


def _trace(fn: Step, leaves: Sequence[Leaf], device: torch.device, roots: Sequence[object]) -> Trace:
    run = Run(fn, leaves, _usable(device), roots)
    record_without_leftovers(run)
    run.gradients.refuse_dropped(leaves)
    recorder, values, results, changes = run.recorder, run.values, run.results, run.changes
    live = live_ops(recorder.builder.ops, run.outputs)
    ops, outputs = fuse(live, run.outputs)
    used = {value for op in ops for value in op.inputs}.union(outputs, changes)
    captured, still_valid = run.closure.captured(used)
    literals = {value: data for value, data in recorder.inputs.literals.items() if value in used}
    random = recorder.inputs.key in used or any(map(draws, ops))
    for op in ops:
        if any(value.device.type == "meta" for value in op.results):
            raise TraceError(
                f"The step makes a tensor on the meta device, which has no data, at {op.origin.source}. "
                "Take the device from one of the step's arguments."
            )
    warn_of_draws(run.closure.generators.drawn(), run.closure.alone())
    warn_of_bypassed_parameters(run, live)
    inputs = (*values, *captured, *literals, *([recorder.inputs.key] if random else []))
    positions = {value: index for index, value in enumerate(inputs)}
    written = sorted(zip(map(positions.__getitem__, changes), outputs[len(results) :], strict=True))
    return Trace(
        graph=Graph(inputs, tuple(ops), (*outputs[: len(results)], *(value for _, value in written))),
        captured=tuple(captured.values()),
        literals=tuple(literals.values()),
        random=random,
        written=tuple(position for position, _ in written),
        modules=run.watcher.result(),
        still_valid=still_valid,
        reads_grad=tuple(run.gradients.inherited()),
        leaves_grad=tuple(run.gradients.left()),
        attention_kernels=recorder.attention_kernels,
    )
