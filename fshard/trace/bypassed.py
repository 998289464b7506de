"""A module that runs on its own parameters, while the ones that were passed in for it sit idle."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import torch

from fshard.compat.schemas import is_op, schema_of
from fshard.errors import warn
from fshard.graph import Op, Value
from fshard.trace.builder import live_ops
from fshard.trace.runs import Run


def warn_of_bypassed_parameters(run: Run, ops: Sequence[Op]) -> None:
    if not run.watcher.own_parameters:
        return
    by_ending = defaultdict(list)
    for index, leaf in enumerate(run.leaves):
        parts = leaf.path.split(".")
        for start in range(len(parts)):
            by_ending[".".join(parts[start:]), tuple(leaf.shape)].append(index)
    closed, owned = run.recorder.inputs.closed, run.watcher.result().owned
    for module, parameters in run.watcher.own_parameters.items():
        passed = [i for name, p in parameters.items() for i in by_ending.get((name, tuple(p.shape)), ())]
        if not passed or not owned.isdisjoint(passed):
            continue
        theirs = {run.values[i] for i in passed}
        computed = _downstream(ops, [closed[id(p)].value for p in parameters.values() if id(p) in closed])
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


def _downstream(ops: Sequence[Op], values: Iterable[Value]) -> set[Value]:
    found = set(values)
    for op in ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.results)
    return found


def _meet(ops: Sequence[Op], parameters: Collection[Value], data: Collection[Value]) -> bool:
    """Whether the parameters are applied to the data. An optimizer's elementwise ops don't count."""
    left, right = _downstream(ops, parameters), _downstream(ops, data)
    return any(
        not (left.isdisjoint(op.inputs) or right.isdisjoint(op.inputs))
        and not (is_op(op.target) and torch.Tag.pointwise in schema_of(op.target).tags)
        for op in ops
    )
