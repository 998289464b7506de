"""The warnings about a step that is right, but costs more than it needs to."""

from collections import Counter

from fshard.errors import warn
from fshard.layout import spell
from fshard.staging import Options, Signature, Staged

_LARGE_CLOSURE = 1 << 22  # bytes
_SHAPE_RETRACES, _VALUE_RETRACES = 8, 3  # caused by one argument, before a warning


def warn_of_costs(staged: Staged) -> None:
    if staged.fallbacks:
        ops = "; ".join(map(str, staged.fallbacks))
        warn(
            f"These ops have no sharding rule, so their inputs are gathered and they run replicated: {ops}. "
            "The results are right. To keep them split, pass rules={op: rule} to shard."
        )
    trace = staged.traced.trace
    closed_over = list(
        zip(trace.captured, trace.graph.inputs[len(staged.traced.signature.leaves) :], strict=False)
    )
    if large := [
        f"{c.name} ({spell(v.shape, v.dtype)})" for c, v in closed_over if v.nbytes >= _LARGE_CLOSURE
    ]:
        warn(
            "The step closes over large tensors, which every rank keeps whole: "
            f"{', '.join(large[:3])}{', and more' if len(large) > 3 else ''}. To shard them, pass them in "
            "an argument in params_argnums."
        )


class Retraces:
    """Counts a step's new traces by the argument that caused them."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._causes: Counter[str] = Counter()

    def note(self, before: Signature, now: Signature) -> None:
        changed = [name for name, fact in now.facts.items() if before.facts.get(name) != fact]
        if not changed and before.statics == now.statics:
            return
        tensors = {self._options.name(leaf.arg, leaf.keys) for leaf in now.leaves}
        name = changed[0] if changed else "an argument that is a new object on each call"
        self._causes[name] += 1
        if self._causes[name] == (_SHAPE_RETRACES if name in tensors else _VALUE_RETRACES):
            remedy = (
                "Pad it to a few fixed shapes."
                if name in tensors
                else "Python values are fixed when the step is traced: "
                "pass a number that changes as a 0-d tensor."
            )
            change = f" from {before.facts.get(name)} to {now.facts[name]}" if changed else ""
            warn(f"The step keeps retracing because {name} changes, this time{change}. {remedy}")
