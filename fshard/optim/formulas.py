"""Turns the step of a `torch.optim` class into a pure function of parameters, gradients and state.

The class runs on fakes, with the state that it has before its first step and with any later one. Its first
step needs no branch of its own if it only makes some state and goes on as the others do.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fshard.compat.ops import op_name
from fshard.errors import TraceError
from fshard.ir import Shape
from fshard.ir.builder import downstream, live_ops, twin
from fshard.ir.effects import Effect
from fshard.ir.graph import Op, Value, leaves_of, map_call
from fshard.optim.branches import CPU, Brancher
from fshard.optim.strays import holdings

aten = torch.ops.aten

Make = Callable[[list[Tensor]], Optimizer]

STARTED = "has_stepped"
"""An entry that is added to a parameter's state if its first step differs from the others."""


class Kind(NamedTuple):
    shape: Shape
    dtype: torch.dtype


class Entry(NamedTuple):
    """Names a parameter, by its position, or an entry of its state."""

    position: int
    key: str | None = None


@dataclass(frozen=True)
class Formula:
    """One step of some parameters. `before` and `after` hold them and their state; `initial` the state."""

    ops: Sequence[Op]
    constants: Mapping[Value, Tensor]
    rate: Value
    grads: Sequence[Value]
    before: Mapping[Entry, Value]
    after: Mapping[Entry, Value]
    initial: Mapping[Entry, Value]

    def init(self, params: Sequence[Tensor], rate: Tensor | None) -> dict[Entry, Tensor]:
        """Returns the first state. What has its parameter's shape is laid out as that is."""
        return {
            entry: self._run(live_ops(self.ops, [value]), {self.rate: rate}, params[entry.position])[value]
            for entry, value in self.initial.items()
        }

    def step(
        self, given: Mapping[Entry, Tensor], grads: Sequence[Tensor], rate: Tensor | None
    ) -> dict[Entry, Tensor]:
        """Returns the next parameters and state."""
        known = {value: given[entry] for entry, value in self.before.items()}
        known |= zip(self.grads, grads, strict=True)
        known = self._run(
            live_ops(self.ops, self.after.values()), {**known, self.rate: rate}, given[Entry(0)]
        )
        return {entry: known[value] for entry, value in self.after.items()}

    def _run(self, ops: Sequence[Op], known: dict[Value, Any], like: Tensor) -> dict[Value, Any]:
        known |= {value: tensor.to(like.device) for value, tensor in self.constants.items()}
        for op in ops:
            args, kwargs = map_call(op.args, op.kwargs, Value, known.__getitem__)
            if op.target is aten.full.default and op.results[0].shape == like.shape:
                result = torch.full_like(like, args[1], dtype=kwargs["dtype"])
            else:
                target = aten.reshape.default if op.target is aten.view.default else op.target
                result = target(*args, **kwargs | ({"device": like.device} if "device" in kwargs else {}))
            known.update(
                zip(op.results, (x for x in leaves_of(result) if isinstance(x, Tensor)), strict=True)
            )
        return known


def record(make: Make, kinds: Sequence[Kind], scheduled: bool) -> Formula:
    """Returns the step of `make(params)`. If `scheduled`, its learning rate is an input."""
    steps = _Steps(make, kinds, scheduled)
    brancher, builder = steps.brancher, steps.brancher.recorder.builder
    everything = range(len(kinds))
    first = brancher.all_paths(partial(steps.run, everything, None))
    state = {entry: Value(x.shape, x.dtype, CPU) for entry, x in first.items() if entry.key is not None}
    initial = {entry: x for entry, x in steps.made.items() if entry in state}
    after = brancher.all_paths(partial(steps.run, everything, state))
    if after.keys() != first.keys() or any(after[entry].shape != x.shape for entry, x in state.items()):
        raise TraceError("The entries of its state, or their shapes, differ from step to step.")
    if brancher.all_paths(partial(steps.run, everything, state)) != after:
        raise TraceError(
            "Two steps from one state differ, so it draws random numbers or keeps state of its own elsewhere."
        )
    varying = downstream(builder.ops, [*steps.params, *steps.grads])
    if not (
        initial.keys() == state.keys()
        and all(
            x not in varying and (x.shape, x.dtype) == (state[e].shape, state[e].dtype)
            for e, x in initial.items()
        )
        and brancher.all_paths(partial(steps.run, everything, initial)) == first
    ):
        flags = {Entry(position, STARTED): Value((), torch.bool, CPU) for position in everything}
        for flag, started in flags.items():
            own = [entry for entry in after if entry.position == flag.position]
            after |= brancher.select(started, {e: after[e] for e in own}, {e: first[e] for e in own})
            after[flag] = builder.full(started, True)
        state |= flags
        initial = {entry: builder.full(x, 0) for entry, x in state.items()}
    before = {Entry(position): x for position, x in enumerate(steps.params)} | state
    after = {entry: builder.convert(after[entry], x) for entry, x in before.items()}
    ops, constants = steps.needed([*after.values(), *initial.values()])
    return Formula(ops, constants, steps.rate, steps.grads, before, after, initial)


def treats_alone(make: Make, kinds: Sequence[Kind], scheduled: bool) -> bool:
    """Returns whether each of these parameters is stepped just as it would be without the others."""
    steps = _Steps(make, kinds, scheduled)
    everything, one_path = range(len(kinds)), steps.brancher.one_path
    for answer in (True, False):
        state = None
        for _ in ("the first step", "a later one"):
            together, asked = one_path(partial(steps.run, everything, state), answer)
            apart = [one_path(partial(steps.run, [position], state), answer) for position in everything]
            results = {entry: x for found, _ in apart for entry, x in found.items()}
            if together != results or asked != {x for _, conditions in apart for x in conditions}:
                return False
            state = {entry: twin(x) for entry, x in together.items() if entry.key is not None}
    return True


class _State(dict[str, Any]):
    """A parameter's state. It keeps Python numbers as tensors, and reports each entry's first value."""

    def __init__(self, brancher: Brancher, report: Callable[[str, Any], None]) -> None:
        super().__init__()
        self._brancher, self._report = brancher, report

    def __setitem__(self, key: str, value: Any) -> None:
        if type(value) in (int, float):
            value = self._brancher.number(value)
        if key not in self:
            self._report(key, value)
        super().__setitem__(key, value)


class _Steps:
    """Runs single steps of new optimizers, all on the same values."""

    def __init__(self, make: Make, kinds: Sequence[Kind], scheduled: bool) -> None:
        self._make, self._scheduled, self.brancher = make, scheduled, Brancher()
        self.params = [Value(*kind, CPU) for kind in kinds]
        self.grads = list(map(twin, self.params))
        self.rate = Value((), torch.float64, CPU)
        self.made: dict[Entry, Value] = {}  # the value that each entry of the state was made with
        self._numbers: set[Entry] = set()  # the entries that the class keeps as Python numbers

    def run(self, positions: Sequence[int], state: Mapping[Entry, Value] | None) -> dict[Entry, Value]:
        """Returns these parameters and their state after one step: from `state`, or else the first."""
        brancher, recorder = self.brancher, self.brancher.recorder
        fake_for = recorder.inputs.fake_for
        params = {position: fake_for(self.params[position]).requires_grad_() for position in positions}
        optimizer = self._make(list(params.values()))
        for group in optimizer.param_groups if self._scheduled else ():
            group["lr"] = brancher.number(fake_for(self.rate))
        for position, p in params.items():
            p.grad = fake_for(self.grads[position])
            entries = dict(optimizer.state.get(p, {}))
            if state is not None:
                given = {entry: fake_for(x) for entry, x in state.items() if entry.position == position}
                entries = {e.key: brancher.number(x) if e in self._numbers else x for e, x in given.items()}
            optimizer.state[p] = _State(brancher, partial(self._note, position) if state is None else _ignore)
            for key, item in entries.items():
                optimizer.state[p][key] = item
        held = holdings(optimizer, recorder.value_of)
        optimizer.step()
        now = holdings(optimizer, recorder.value_of)
        if changed := [name for name in held | now if held.get(name) != now.get(name)]:
            raise TraceError(f"Its step changes {changed[0]}, but only state[parameter] is kept.")
        self._require_own_memory(optimizer, list(params.values()))
        results = {Entry(position): recorder.value_of(p) for position, p in params.items()}
        for position, p in params.items():
            for key, item in optimizer.state[p].items():
                results[Entry(position, key)] = recorder.value_of(self._as_tensor(Entry(position, key), item))
        return results

    def _note(self, position: int, key: str, item: object) -> None:
        if isinstance(item, Tensor):
            self.made.setdefault(Entry(position, key), self.brancher.recorder.value_of(item))

    def _as_tensor(self, entry: Entry, item: Any) -> Tensor:
        if type(item) in (int, float):
            item = self.brancher.number(item)
        if not isinstance(item, Tensor) or entry.key is None:
            raise TraceError(
                f"Its state[{entry.key!r}] is a {type(item).__name__}, not a tensor or a number."
            )
        if self.brancher.is_number(item):
            self._numbers.add(entry)
        return item

    def _require_own_memory(self, optimizer: Optimizer, params: Sequence[Tensor]) -> None:
        """Refuses views among the state and the parameters, since the next step gets separate tensors."""
        storages = [p.untyped_storage() for p in params]
        for key, item in (entry for p in params for entry in optimizer.state[p].items()):
            if isinstance(item, Tensor) and not self.brancher.is_number(item):
                if item.untyped_storage() in storages:
                    raise TraceError(
                        f"Its state[{key!r}] shares memory with a parameter or another entry. Keep a clone."
                    )
                storages.append(item.untyped_storage())

    def needed(self, results: Iterable[Value]) -> tuple[list[Op], dict[Value, Tensor]]:
        """Returns the ops that lead to the results, and the contents of the constants that those read."""
        recorder, results = self.brancher.recorder, list(results)
        ops = live_ops([op for op in recorder.builder.ops if op.effect is not Effect.CHECKS], results)
        if impure := [op for op in ops if op.effect is not Effect.PURE]:
            raise TraceError(f"It calls {op_name(impure[0].target)}, whose effects are unknown.")
        read = {*results, *(x for op in ops for x in op.inputs)}
        if recorder.inputs.key in read:
            raise TraceError("It draws random numbers.")
        closed = recorder.inputs.closed.values()
        if any(recorder.value_of(x.fake) is not x.value for x in closed):
            raise TraceError("Its step writes to a tensor that is not in state[parameter].")
        constants = recorder.inputs.literals | {x.value: x.tensor for x in closed}
        return ops, {value: tensor for value, tensor in constants.items() if value in read}


def _ignore(key: str, item: object) -> None:
    pass
