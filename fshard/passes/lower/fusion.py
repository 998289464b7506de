"""Groups a rank's elementwise calls and row reductions into fused kernels.

Calls are taken in order, and each joins the recent groups that it shares a tensor with. One of the two moves
to the other's place, if no call in between is in the way. Views belong to no group: each is made when needed.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fshard.compat.ops import aten_op, is_view
from fshard.ir.graph import Graph, Op, Value, find, map_call
from fshard.ir.patterns import match_call
from fshard.ir.random import UNIFORM
from fshard.ir.simplify import TRANSPOSES, dim_order
from fshard.kernels import ATTENTION_BACKWARD, IOTA, Fused, can_fuse
from fshard.kernels.fused import SMALLEST, fits_one_kernel
from fshard.passes.lower.program import Call, Program, Var, sole_makers
from fshard.passes.lower.strides import CONFORMERS
from fshard.passes.lower.trips import is_boundary

aten = torch.ops.aten

_LOOK_BACK, _RECOMPUTE_BACK = 10, 32  # calls or groups: to merge with, and to repeat
_MOST_WAITING = 6  # large operands that may be kept alive for a group that moves to a later place
_FROM_NOTHING = (IOTA, aten.full.default)
_SLOW_ALONE = (UNIFORM, aten_op("_safe_softmax.default"))  # ATen takes several passes for these
_TRANSPOSED_COPY = (aten.clone.default, (TRANSPOSES, "made", ...), {"memory_format": torch.contiguous_format})


@dataclass(eq=False)
class _CallGroup:
    """A group of calls that can be fused, or one other call. `reads` has the sources of views."""

    calls: list[Call]
    fusible: bool
    reads: set[Var]
    opaque: set[Var]  # those of `reads` that it takes through a view that no kernel can follow

    @cached_property
    def makes(self) -> set[Var]:
        return {var for call in self.calls for var in call.outs if var is not None}

    @cached_property
    def memory_read(self) -> set[Var]:
        return {root for var in self.reads for root in var.roots()}

    @cached_property
    def memory_written(self) -> set[Var]:
        """The target that a call with an effect names, or else all that it is given."""
        call = self.calls[0]
        if call.effect in ("pure", "view"):
            return set()
        target = call.args[0] if call.fn is Tensor.copy_ else call.kwargs.get("out")
        return {root for var in find([target], Var) for root in var.roots()} or self.memory_read


def fuse(program: Program, device: torch.device, *, all_draws: bool) -> Program:
    """Returns the program with fused kernels. With `all_draws`, random values get one however few."""
    fuser = _Fuser(device, all_draws)
    for call in program.calls:
        fuser.add(call)
    return fuser.finish(program)


def _numel(var: Var) -> int:
    return var.nbytes // var.dtype.itemsize if var.dtype else 0


class _Fuser:
    """Takes the calls in order, and then gives the fused program."""

    def __init__(self, device: torch.device, all_draws: bool) -> None:
        self._device, self._all_draws = device, all_draws
        self._nodes: list[_CallGroup] = []
        self._views: dict[Var | None, Call] = {}
        self._ops: dict[Call, Op] = {}  # of the calls that a kernel can compute
        self._makers: dict[Var | None, Call] = {}  # likewise
        self._values: dict[Var, Value] = {}
        self._draws: set[Var] = set()  # small random values, and what is made from them

    def add(self, call: Call) -> None:
        op = self._as_op(call)
        if op is not None:
            self._ops[call], self._makers[call.outs[0]] = op, call
        if _is_view(call):
            self._views.update(dict.fromkeys(call.outs, call))
            return
        sources = [pair for var in call.reads for pair in self._sources(var)]
        fusible = op is not None and call.fn not in _FROM_NOTHING
        node = _CallGroup(
            [call], fusible, {var for var, _ in sources}, {var for var, plain in sources if not plain}
        )
        self._nodes.append(node)
        if fusible:
            self._join(len(self._nodes) - 1)

    def _as_op(self, call: Call) -> Op | None:
        out = call.outs[0] if len(call.outs) == 1 else None
        if call.effect not in ("pure", "view") or out is None or not out.nbytes or not out.shape:
            return None
        drawn = self._all_draws and (call.fn in (UNIFORM, IOTA) or not self._draws.isdisjoint(call.reads))
        if not drawn and call.fn not in _FROM_NOTHING and not self._is_large(call, out):
            return None
        args, kwargs = map_call(call.args, call.kwargs, Var, self._value)
        op = Op(call.fn, args, kwargs, (self._value(out),), call.origin)
        if not can_fuse(op) or kwargs.get("device", self._device) != self._device:
            return None
        if drawn:
            self._draws.add(out)
        return op

    def _is_large(self, call: Call, out: Var) -> bool:
        """Returns whether it has a large tensor, or works on one number for each row of one."""
        if max(map(_numel, (out, *call.reads))) >= SMALLEST:
            return True
        return out.shape[-1] == 1 and any(var in self._makers for var in call.reads)

    def _value(self, var: Var) -> Value:
        assert var.dtype is not None
        return self._values.setdefault(var, Value(var.shape, var.dtype, self._device))

    def _sources(self, var: Var, plain: bool = True) -> Iterator[tuple[Var, bool]]:
        """Yields what it is a view of, or itself, and whether a kernel can follow the views in between."""
        if var not in self._views:
            yield var, plain
            return
        view = self._views[var]
        for source in view.reads:
            follows = view in self._ops and source.shape[:-1] == var.shape[:-1]
            yield from self._sources(source, plain and follows)

    def _join(self, place: int) -> None:
        """Merges the group at `place` with those before it, nearest first."""
        nodes = self._nodes
        for other in reversed(range(max(place - _LOOK_BACK, 0), place)):
            early, late, between = nodes[other], nodes[place], nodes[other + 1 : place]
            if is_boundary(early.calls[0]):
                break
            if not early.fusible or (merged := self._merged(early, late)) is None:
                continue
            if all(_commute(node, late) for node in between):
                nodes[other : place + 1], place = [merged, *between], other
            elif all(_commute(early, node) for node in between) and _waiting(merged) <= _MOST_WAITING:
                nodes[other : place + 1], place = [*between, merged], place - 1

    def _merged(self, early: _CallGroup, late: _CallGroup) -> _CallGroup | None:
        first, last = early.calls[0], late.calls[0]
        rows = _result(last).shape[:-1]
        if _result(first).shape[:-1] != rows or _phase(first) != _phase(last):
            return None
        shared = any(_numel(var) >= _numel(_result(last)) > 1 for var in early.reads & late.reads)
        if (early.makes.isdisjoint(late.reads) and not shared) or not early.makes.isdisjoint(late.opaque):
            return None
        calls = [*early.calls, *late.calls]
        if not self._fits(self._with_views(calls)):
            return None
        return _CallGroup(calls, True, (early.reads | late.reads) - early.makes, early.opaque | late.opaque)

    def _fits(self, calls: Sequence[Call]) -> bool:
        return fits_one_kernel(
            [self._ops[call] for call in calls], any_width=_result(calls[0]) in self._draws
        )

    def _with_views(self, calls: Sequence[Call]) -> list[Call]:
        """Returns the calls, with the views by which they read what they make or read anyway."""
        inside = {var for call in calls for var in (*call.outs, *call.reads)}
        ordered: dict[Call, None] = {}

        def follow(var: Var) -> bool:
            view = self._views.get(var)
            if view is None or view not in self._ops or view.reads[0].shape[:-1] != var.shape[:-1]:
                return False
            if follow(view.reads[0]) or view.reads[0] in inside:
                ordered[view] = None
            return view in ordered

        for call in calls:
            for var in call.reads:
                follow(var)
            ordered[call] = None
        return list(ordered)

    def finish(self, program: Program) -> Program:
        """Makes the kernels, from the end, so that each writes only what the calls after it still read."""
        live = {source for var in program.outputs for source, _ in self._sources(var)}
        calls: list[Call] = []
        for place in reversed(range(len(self._nodes))):
            node = self._nodes[place]
            new = (
                self._kernel(node, live, self._nodes[max(place - _RECOMPUTE_BACK, 0) : place])
                if node.fusible
                else None
            )
            for call in [new] if new else reversed(node.calls):
                if call not in self._ops or call.outs[0] in live:
                    calls.append(call)
                    live.update(source for var in call.reads for source, _ in self._sources(var))
        if not any(isinstance(call.fn, Fused) for call in calls):
            return program
        return _without_copies(
            replace(program, calls=tuple(self._with_their_views(calls[::-1], program.outputs)))
        )

    def _kernel(self, node: _CallGroup, live: set[Var], before: Sequence[_CallGroup]) -> Call | None:
        outs = [_result(call) for call in node.calls if _result(call) in live]
        calls = _needed(self._with_views(node.calls), outs)
        for var in sorted(_inputs(calls), key=lambda var: -var.nbytes):
            more = [*self._recomputation(var, calls, before), *calls]
            calls = list(dict.fromkeys(more)) if self._fits(more) else calls
        work = [call for call in calls if call.fn not in _FROM_NOTHING and not _is_view(call)]
        if not _inputs(calls) or not self._fits(calls) or (len(work) < 2 and work[0].fn not in _SLOW_ALONE):
            return None
        inputs = _inputs(calls)
        graph = Graph(
            tuple(map(self._value, inputs)),
            tuple(map(self._ops.__getitem__, calls)),
            tuple(map(self._value, outs)),
        )
        last = node.calls[-1]
        return Call(
            Fused(graph), tuple(inputs), {}, tuple(outs), "pure", False, origin=last.origin, label=last.label
        )

    def _recomputation(self, var: Var, calls: Sequence[Call], before: Sequence[_CallGroup]) -> list[Call]:
        """Returns calls that make an input again inside the kernel, if that halves the bytes read for it."""
        if (maker := self._makers.get(var)) is not None and maker.fn in _FROM_NOTHING:
            return [maker]
        place = next((k for k, node in enumerate(before) if node.fusible and var in node.makes), None)
        if (
            place is None
            or var.shape != _result(calls[-1]).shape
            or _phase(before[place].calls[0]) != _phase(calls[-1])
        ):
            return []
        have = set(_inputs(calls)) - {var}
        again = _needed(self._with_views(before[place].calls), [var], stop=have)
        constants = [c for x in _inputs(again) if (c := self._makers.get(x)) and c.fn in _FROM_NOTHING]
        again = [*constants, *again]
        extra = [x for x in _inputs(again) if x not in have]
        memory = {root for x in _inputs(again) for root in x.roots()}
        elementwise = all(_result(call).shape == var.shape for call in again)
        unchanged = all(memory.isdisjoint(node.memory_written) for node in before[place:])
        ready = not any(_result(call) in extra for call in calls)  # such as a slice that the kernel takes
        return (
            again
            if elementwise
            and ready
            and unchanged
            and 2 * sum(x.nbytes for x in extra if x.shape == var.shape) <= var.nbytes
            else []
        )

    def _with_their_views(self, calls: Sequence[Call], outputs: Sequence[Var]) -> Iterator[Call]:
        made: set[Call] = set()

        def views(variables: Iterable[Var]) -> Iterator[Call]:
            for var in variables:
                if (view := self._views.get(var)) is not None and view not in made:
                    made.add(view)
                    yield from views(view.reads)
                    yield view

        for call in calls:
            yield from views(call.reads)
            yield call
        yield from views(outputs)


def _is_view(call: Call) -> bool:
    aliases = is_view(call.fn) or call.fn in CONFORMERS
    return call.effect == "view" or (
        call.effect == "pure" and aliases and not any(v and v.copies for v in call.outs)
    )


def _result(call: Call) -> Var:
    assert call.outs[0] is not None
    return call.outs[0]


def _phase(call: Call) -> tuple[bool, int, int]:
    """Returns the call's pass. A group stays within one, or it would undo recomputation."""
    return call.origin.backward, call.origin.sweep, call.origin.section


def _commute(first: _CallGroup, second: _CallGroup) -> bool:
    """Returns whether two neighbours, of which one is a group, can change places."""
    return (
        first.makes.isdisjoint(second.reads)
        and first.memory_written.isdisjoint(second.memory_read)
        and second.memory_written.isdisjoint(first.memory_read)
    )


def _waiting(node: _CallGroup) -> int:
    return sum(_numel(var) >= _numel(_result(node.calls[-1])) for var in node.reads)


def _inputs(calls: Sequence[Call]) -> list[Var]:
    made = {var for call in calls for var in call.outs}
    return list(dict.fromkeys(var for call in calls for var in call.reads if var not in made))


def _needed(calls: Sequence[Call], outs: Iterable[Var], stop: Iterable[Var] = ()) -> list[Call]:
    """Returns the calls that make `outs`, given the variables in `stop`."""
    live, given, kept = set(outs), set(stop), []
    for call in reversed(calls):
        if _result(call) in live:
            kept.append(call)
            live.update(var for var in call.reads if var not in given)
    return kept[::-1]


def _without_copies(program: Program) -> Program:
    """Has a kernel write an output transposed, where that is only transposed and made contiguous."""
    makers = sole_makers(program)
    changed: dict[Call, Call] = {}
    sharing: dict[Var, Sequence[Var]] = {}
    for call in program.calls:
        found = match_call(_TRANSPOSED_COPY, call, makers.get)
        if not found or (kernel := makers.get(found["made"])) is None:
            continue
        made, view, fn = found["made"], makers[call.args[0]], changed.get(kernel, kernel).fn
        if isinstance(fn, Fused):
            order = tuple(dim_order(view.fn, len(made.shape), view.args[1:]))
            changed[kernel] = replace(
                kernel, fn=Fused(fn.graph, {**fn.orders, kernel.outs.index(made): order})
            )
        if isinstance(fn, Fused) or fn is ATTENTION_BACKWARD:  # whose kernels lay their results out so
            changed[call] = replace(call, fn=Tensor.contiguous, kwargs={})
            sharing[_result(call)] = call.args
    return program.with_calls((changed.get(call, call) for call in program.calls), sharing=sharing)
