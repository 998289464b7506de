"""Traces a function of a list of tensors into a graph."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fshard.capture.advice import advice_for, prepare_libraries
from fshard.capture.closure.frozen import warn_of_draws
from fshard.capture.closure.tensors import capture
from fshard.capture.leftovers import record_without_leftovers
from fshard.capture.quantized import prepare_quantized
from fshard.capture.recording import FlatFunction, Recording, is_tracing
from fshard.capture.selections import with_marked_selections
from fshard.compat.ops import is_op, schema_of
from fshard.errors import TraceError, warn
from fshard.ir.builder import downstream, draws, live_ops
from fshard.ir.graph import Graph, Op, Value
from fshard.ir.sizes import current_symbols
from fshard.ir.trace import Leaf, Trace


def trace(
    fn: FlatFunction,
    leaves: Sequence[Leaf],
    device: torch.device,
    roots: Sequence[object] = (),
    statics: Callable[[], object] = tuple,
    paths: Callable[[], Sequence[tuple[str, ...]]] = tuple,
) -> Trace:
    """Runs `fn` on one fake tensor for each leaf, and records what it does.

    The holders of closed-over tensors are looked for in `roots`, and in the modules and functions that run.
    If this machine has no such `device`, the graph is the one for the CPU. After a run, `statics` returns a
    key for the step's results that are not tensors, and `paths` the path of each that is.
    """
    prepare_libraries()
    prepare_quantized(leaves, is_tracing)
    run = Recording(fn, leaves, device, roots, statics)
    try:
        return _trace(run, paths)
    except RuntimeError as error:
        if advice := advice_for(error):
            raise TraceError(advice) from error
        if not _needs_math_attention(error):
            raise
    run.closure.undo()
    with sdpa_kernel(SDPBackend.MATH):
        return _trace(Recording(fn, leaves, device, roots, statics), paths)


def _needs_math_attention(error: RuntimeError) -> bool:
    """Returns whether the step wants a derivative that fused attention lacks."""
    message = str(error)
    return "_scaled_dot_product" in message and ("derivative" in message or "forward AD" in message)


def _trace(run: Recording, paths: Callable[[], Sequence[tuple[str, ...]]]) -> Trace:
    if symbols := current_symbols():
        symbols.undoings.append(run.closure.undo)
    reads, advances = record_without_leftovers(run)
    run.gradients.refuse_dropped(run.leaves)
    recorder, values, results, changes = run.recorder, run.values, run.results, run.changes
    outputs = run.outputs
    ops = live_ops(recorder.builder.ops, outputs)
    used = {value for op in ops for value in op.inputs}.union(outputs, changes)
    needed = used | recorder.reader.closed_over()
    captured, tensors_change = capture(recorder, run.closure.reach, run.gradients, needed)
    fed = tuple(value for value in recorder.reader.fed if value in used)
    guards = reads.guards(recorder.inputs, is_spent=advances is not None)
    literals = {value: data for value, data in recorder.inputs.literals.items() if value in used}
    random = recorder.inputs.key in used or any(map(draws, ops))
    for op in ops:
        if any(value.device.type == "meta" for value in op.results):
            raise TraceError(
                f"The step makes a tensor on the meta device, which has no data, at {op.origin.source}. "
                "Take the device from one of the step's arguments."
            )
    warn_of_draws(run.closure.drawn())
    _warn_of_bypassed_parameters(run, ops)
    ops = with_marked_selections(ops, fed) if fed else ops
    inputs = (*values, *captured, *fed, *literals, *([recorder.inputs.key] if random else []))
    positions = {value: index for index, value in enumerate(inputs)}
    written = sorted(zip(map(positions.__getitem__, changes), outputs[len(results) :], strict=True))
    graph = Graph(inputs, tuple(ops), (*outputs[: len(results)], *(value for _, value in written)))
    recorder.reader.refuse_state(graph, paths(), changes)
    return Trace(
        graph=graph,
        captured=tuple(captured.values()),
        literals=tuple(literals.values()),
        random=random,
        written=tuple(position for position, _ in written),
        modules=run.modules.result(),
        change=lambda: guards.change() or tensors_change(),
        advances=advances,
        generator=run.streams.left,
        reads_grad=tuple(run.gradients.inherited()),
        leaves_grad=tuple(run.gradients.left()),
        attention_kernels=recorder.attention_kernels,
        reads=recorder.reader.finish(captured, changes),
        fed=fed,
    )


def _warn_of_bypassed_parameters(run: Recording, ops: Sequence[Op]) -> None:
    """Warns if the step calls a module with its own parameters, though it was passed others for it."""
    if not run.modules.own_parameters:
        return
    by_ending = defaultdict(list)
    for index, leaf in enumerate(run.leaves):
        parts = leaf.path.split(".")
        for start in range(len(parts)):
            by_ending[".".join(parts[start:]), tuple(leaf.shape)].append(index)
    closed, owned = run.recorder.inputs.closed, run.modules.result().owned
    for module, parameters in run.modules.own_parameters.items():
        passed = [i for name, p in parameters.items() for i in by_ending.get((name, tuple(p.shape)), ())]
        if not passed or not owned.isdisjoint(passed):
            continue
        theirs = {run.values[i] for i in passed}
        computed = downstream(ops, [closed[id(p)].value for p in parameters.values() if id(p) in closed])
        feeding = {value for op in live_ops(ops, computed) for value in op.inputs}
        batch = feeding.intersection(run.values) - theirs
        if not computed.isdisjoint(feeding) and not _meet(ops, theirs, computed | batch):
            leaf = run.leaves[min(passed)]
            warn(
                f"The step calls {type(module).__name__} with the module's own parameters, so those passed "
                f"in argument {leaf.arg!r}, such as {leaf.path}, don't reach its output and get no gradient. "
                "Call torch.func.functional_call(model, params, args) in place of model(*args), with "
                "params keyed as in model.named_parameters()."
            )
            return


def _meet(ops: Sequence[Op], parameters: Collection[Value], data: Collection[Value]) -> bool:
    """Returns whether the parameters are applied to the data. An optimizer's elementwise ops don't count."""
    left, right = downstream(ops, parameters), downstream(ops, data)
    return any(
        not (left.isdisjoint(op.inputs) or right.isdisjoint(op.inputs))
        and not (is_op(op.target) and torch.Tag.pointwise in schema_of(op.target).tags)
        for op in ops
    )
