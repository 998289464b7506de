"""Turns a write into part of a tensor back into a write in place.

A trace is functional: `x[i] = v` is a scatter, which copies all of `x`. Where nothing needs the old values,
the program writes into the memory that holds them: a temporary's, or that of an input that it may overwrite.

A write through two views, as in `cache[layer][:, i] = v`, is a scatter into the inner view, and then one that
puts that view back. The second reads the old `cache`, but only outside the view. So the first can still be
made in place, and the second then finds its source where it belongs, and copies nothing.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.compat.attention import with_dim_order
from fshard.compat.ops import packet_of
from fshard.ir.graph import find_in_call, map_call
from fshard.ir.sizes import is_symbolic
from fshard.ir.writes import IN_PLACE, ONE_TO_ONE, REPLACED_VIEWS, SCATTERS
from fshard.passes.lower.program import Call, Emitter, Program, Var
from fshard.passes.lower.strides import CONFORMERS
from fshard.passes.lower.trips import loops_of


def write_in_place(op: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """Returns `x`, after giving it the value of the scatter `op(x, *args)`."""
    if op in REPLACED_VIEWS:
        REPLACED_VIEWS[op](x, *args[1:], **kwargs).copy_(args[0])
    else:
        IN_PLACE[op](x, *args, **kwargs)
    return x


class _Address(NamedTuple):
    """A part of the memory that `owner` was made in: the views that lead to it."""

    owner: Var
    views: tuple[Hashable, ...] = ()

    def through(self, view: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> "_Address":
        return _Address(self.owner, (*self.views, (view, _key((args, tuple(kwargs.items()))))))

    def contains(self, other: "_Address") -> bool:
        return self.owner is other.owner and other.views[: len(self.views)] == self.views


def _key(item: Any) -> Hashable:
    """Returns arguments in a form that compares without setting a condition on symbolic sizes."""
    if isinstance(item, (list, tuple)):
        return tuple(map(_key, item))
    key: Hashable = ("size", id(item)) if is_symbolic(item) else item
    return key


class _Use(NamedTuple):
    """A read of a variable's values. The program's results are read last, by no call."""

    position: float
    call: Call | None


def _is_alias(call: Call) -> bool:
    return call.effect in ("pure", "view") and bool(call.outs) and all(x and x.bases for x in call.outs)


class _Memory:
    """Which values lie where, as the program's scatters are made in place one after another."""

    def __init__(self, program: Program, inputs: Collection[Var], temporaries: bool) -> None:
        self._makers: dict[Var, Call] = {}
        self._uses: defaultdict[Var, list[_Use]] = defaultdict(list)  # by root
        self._made_at = dict.fromkeys(inputs, -1)  # the owners that may be written over
        self._loops = list(loops_of(program.calls))
        self.written: dict[Var, Var] = {}  # each scatter that is in place, by its result: its operand
        self._held: dict[Var, list[Var]] = {}  # the roots in each owner's memory that may still be read
        constants: set[Var | None] = set()  # made once, for all calls
        for position, call in enumerate(program.calls):
            outs = [var for var in call.outs if var is not None]
            if call.effect in ("pure", "view") and constants.issuperset(call.reads):
                constants.update(outs)
            elif temporaries and call.effect == "pure":
                self._made_at.update((var, position) for var in outs if not var.bases)
            if _is_alias(call):
                self._makers.update(dict.fromkeys(outs, call))
            else:
                self._note(call.reads, _Use(position, call))
        self._note(program.outputs, _Use(math.inf, None))

    def _note(self, reads: Sequence[Var], use: _Use) -> None:
        for root in {root for var in reads for root in var.roots()}:
            self._uses[root].append(use)

    def owners(self, var: Var) -> set[Var]:
        """Returns the variables in whose memory this one may lie."""
        return {self.address(root).owner if root in self.written else root for root in var.roots()}

    def address(self, var: Var) -> _Address:
        """Returns where the variable lies. One whose elements may overlap counts as its own owner."""
        steps = []
        while True:
            maker = self._makers.get(var)
            if var in self.written:
                var = self.written[var]
            elif maker and (maker.fn in CONFORMERS or maker.fn is with_dim_order):
                var = maker.args[0]
            elif maker and packet_of(maker.fn) in ONE_TO_ONE:
                steps.append(maker)
                var = maker.args[0]
            else:
                break
        address = _Address(var)
        for maker in reversed(steps):
            address = address.through(maker.fn, maker.args[1:], maker.kwargs)
        return address

    def target(self, scatter: Call) -> _Address:
        """Returns the part of its first operand that a scatter may change."""
        whole, view = self.address(scatter.args[0]), REPLACED_VIEWS.get(scatter.fn)
        return whole if view is None else whole.through(view, scatter.args[2:], scatter.kwargs)

    def puts_back(self, call: Call) -> bool:
        """Returns whether the call is a scatter whose source already lies where it would be copied to."""
        return call.fn in REPLACED_VIEWS and self.address(call.args[1]) == self.target(call)

    def may_write(self, position: int, scatter: Call) -> bool:
        """Returns whether the scatter can write over its first operand."""
        target = self.target(scatter)
        made = self._made_at.get(owner := target.owner)
        if made is None or any(made <= begin < position < end for begin, end in self._loops):
            return False
        held = [root for root in self._held.get(owner, [owner]) if self._uses[root][-1].position >= position]
        self._held[owner] = held
        later = [use.call for root in held for use in self._uses[root] if use.position > position]
        if not later:  # a small part of a tensor would keep the rest alive
            return bool(scatter.args[0].nbytes == owner.nbytes)
        return self.puts_back(scatter) or all(call and self._replaces(call, target) for call in later)

    def _replaces(self, call: Call, part: _Address) -> bool:
        """Returns whether the call reads the part's owner only in order to replace all of that part."""
        if call.fn not in REPLACED_VIEWS or not self.target(call).contains(part):
            return False
        return part.owner not in self.owners(call.args[1])

    def write(self, scatter: Call, result: Var) -> None:
        owner = self.address(scatter.args[0]).owner
        self.written[result] = scatter.args[0]
        self._held[owner] += [result] * bool(self._uses[result])


def with_writes_in_place(program: Program, inputs: Collection[Var], *, temporaries: bool) -> Program:
    """Returns the program with each scatter in place that can be: on one of the `inputs`, or a temporary."""
    if not any(call.fn in SCATTERS for call in program.calls):
        return program
    memory, code = _Memory(program, inputs, temporaries), Emitter()
    for position, call in enumerate(program.calls):
        scatters = call.effect == "pure" and call.fn in SCATTERS
        if scatters and (result := call.outs[0]) and memory.may_write(position, call):
            code.origin, code.label = call.origin, call.label
            _emit_write(code, memory, call)
            memory.write(call, result)
        else:
            code.calls.append(call)
    outputs = _apart(code, memory, program.outputs)
    sharing = {result: [operand] for result, operand in memory.written.items()}
    return replace(program, outputs=outputs).with_calls(code.calls, sharing=sharing)


def _emit_write(code: Emitter, memory: _Memory, scatter: Call) -> None:
    """Emits the write, after a copy of any other operand that it might change before it has read it."""
    x, *others = scatter.args
    owner = memory.address(x).owner
    at_risk = () if memory.puts_back(scatter) else find_in_call(others, scatter.kwargs, Var)
    copies = {var: _copy(code, var) for var in at_risk if owner in memory.owners(var)}
    args, kwargs = map_call(tuple(others), scatter.kwargs, Var, lambda var: copies.get(var, var))
    code.emit(write_in_place, (scatter.fn, x, *args), scatter.outs, kwargs=kwargs)


def _apart(code: Emitter, memory: _Memory, outputs: Sequence[Var]) -> tuple[Var, ...]:
    """Returns the results, with a copy of each that has come to share a larger one's memory."""
    taken: set[Var] = set()
    results = list(outputs)
    for k, var in sorted(enumerate(outputs), key=lambda item: -item[1].nbytes):
        owners = memory.owners(var)
        if any(root in memory.written for root in var.roots()):
            if not taken.isdisjoint(owners) or any(owner.nbytes > 2 * var.nbytes for owner in owners):
                results[k] = _copy(code, var)
            else:
                taken |= owners
    return tuple(results)


def _copy(code: Emitter, var: Var) -> Var:
    return code.make(var.shape, var.dtype, torch.clone, var, memory_format=torch.contiguous_format)
