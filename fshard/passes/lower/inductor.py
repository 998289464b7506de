"""Compiles each stretch of compute between collectives with Inductor, for `compile=True`.

Collectives and writes to buffers stay outside, in their order. So Inductor can't reorder them, nor
merge a regather with the first gather. Stretches that are alike, such as two layers', compile once.

What the default program does well also stays outside: fshard's own kernels, and a stretch that has nothing to
fuse. So do the calls whose sizes are symbolic. All these write over their operands as they do by default.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fshard.compat.attention import with_dim_order
from fshard.compat.bindings import compile_function, fused_adamw
from fshard.ir.graph import freeze, map_arguments
from fshard.passes.lower.codegen import to_python
from fshard.passes.lower.memory import overwriting
from fshard.passes.lower.program import Call, Program, Var
from fshard.passes.lower.strides import CONFORMERS, dense_variables
from fshard.passes.lower.updates import Tiled
from fshard.rules import is_elementwise

_SHORTEST, _LONGEST = 4, 200  # calls in a stretch
_TRACEABLE = (*CONFORMERS, with_dim_order, torch.reshape, torch.narrow, torch.sum, torch.neg, Tensor.to)

Cache = dict[Hashable, Callable[..., Sequence[Tensor]]]


class CompiledCalls:
    """Compiles on its first call, when the strides of its inputs are known. They don't change."""

    def __init__(self, program: Program, cache: Cache) -> None:
        self._program, self._cache = program, cache
        self._compiled: Callable[..., Sequence[Tensor]] | None = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self._compiled is None:
            key = (_structure(self._program), tuple((x.shape, x.stride(), x.dtype, x.device) for x in inputs))
            if key not in self._cache:
                run = to_python(self._program)
                self._cache[key] = compile_function(lambda *tensors: run(list(tensors)), inputs)
            self._compiled = self._cache[key]
        return self._compiled(*inputs)


def _structure(program: Program) -> Hashable:
    numbers: dict[Var, tuple[str, int]] = {}
    parts = [
        program.inputs,
        *((c.fn, c.args, tuple(c.kwargs.items()), c.outs) for c in program.calls),
        program.outputs,
    ]
    key: Hashable = freeze(
        map_arguments(parts, Var, lambda var: numbers.setdefault(var, ("var", len(numbers))))
    )
    return key


def compiled(program: Program, cache: Cache) -> Program:
    """Returns the program with one call for each stretch that gains from compilation."""
    groups = _Grouper()
    for call in program.calls:
        groups.add(call)
    outputs = groups.finish(program.outputs)
    later: set[Var | None] = set(outputs)
    calls: list[Call] = []
    for group in reversed(groups.groups):
        made = {var: None for call in group for var in call.outs if var is not None}
        inputs = tuple(dict.fromkeys(var for call in group for var in call.reads if var not in made))
        results = tuple(var for var in made if var in later)
        later.update(inputs)
        if _gains(group):
            stretch = CompiledCalls(Program(inputs, tuple(group), results), cache)
            origin, label = group[0].origin, group[-1].label
            calls.append(Call(stretch, inputs, {}, results, "pure", single=False, origin=origin, label=label))
        else:
            calls += [_kernel(call, cache) for call in reversed(group)]
    result = replace(program, calls=tuple(reversed(calls)), outputs=outputs)
    return overwriting(result, dense_variables(result, dense_variables(program)))[0]


def _gains(group: Sequence[Call]) -> bool:
    """Returns whether the stretch is long enough to repay its call, and has elementwise work to fuse."""
    work = [call for call in group if not _is_view(call)]
    fuses = len(work) >= _SHORTEST and sum(is_elementwise(call.fn) for call in work) > 1
    return fuses and not any(call.is_sized for call in group)


def _kernel(call: Call, cache: Cache) -> Call:
    if isinstance(call.fn, Tiled) and all(inner.fn is not fused_adamw for inner in call.fn.body.calls):
        return call if call.is_sized else replace(call, fn=CompiledCalls(call.fn.body, cache))
    return call


def _compilable(call: Call) -> bool:
    known = getattr(call.fn, "namespace", None) == "aten" or call.fn in _TRACEABLE
    plain = not any(var and var.dtype and var.dtype.is_complex for var in (*call.reads, *call.outs))
    return known and plain and call.effect in ("pure", "view")


def _is_view(call: Call) -> bool:
    out = call.outs[0] if len(call.outs) == 1 else None
    return out is not None and bool(out.bases) and not out.copies and _compilable(call)


class _Grouper:
    """Cuts a program into stretches that can be compiled, and single calls.

    Views are made again wherever they are read, so that no stretch returns one.
    Writes to buffers wait until the end of the open stretch, unless it reads what they write.
    """

    def __init__(self) -> None:
        self.groups: list[list[Call]] = []
        self._views: dict[Var | None, Call] = {}
        self._open: list[Call] = []
        self._made: dict[Var, Var] = {}  # the open stretch's own copies of views
        self._writes: list[Call] = []
        self._written: set[Var] = set()

    def add(self, call: Call) -> None:
        if _is_view(call):
            self._views[call.outs[0]] = call
        elif _compilable(call):
            reads_a_write = any(not self._written.isdisjoint(var.roots()) for var in call.reads)
            if reads_a_write or len(self._open) >= _LONGEST:
                self._close()
            self._open += self._with_views(call, self._made)
        elif call.effect == "view" or call.fn is torch.empty:
            self._writes.append(call)
            self._written.update(root for var in call.outs if var for root in var.roots())
        elif not call.outs and (target := _write_target(call)) is not None:
            self._writes.append(call)
            self._written.update(target.roots())
        else:
            self._writes.append(call)
            self._close()

    def finish(self, outputs: Sequence[Var]) -> tuple[Var, ...]:
        self._close()
        made: dict[Var, Var] = {}
        self.groups += [[call] for call in self._remade(outputs, made)]
        return tuple(made.get(var, var) for var in outputs)

    def _close(self) -> None:
        made: dict[Var, Var] = {}
        self.groups += [self._open] * bool(self._open)
        self.groups += [[call] for write in self._writes for call in self._with_views(write, made)]
        self._open, self._made, self._writes, self._written = [], {}, [], set()

    def _with_views(self, call: Call, made: dict[Var, Var]) -> list[Call]:
        return [*self._remade(call.reads, made), call.renamed(made)]

    def _remade(self, variables: Iterable[Var], made: dict[Var, Var]) -> list[Call]:
        calls: list[Call] = []
        for var in variables:
            if var in self._views and var not in made:
                view = self._views[var]
                calls += self._remade(view.reads, made)
                made[var] = replace(var, bases=tuple(made.get(base, base) for base in var.bases))
                calls.append(view.renamed(made))
        return calls


def _write_target(call: Call) -> Any:
    return call.args[0] if call.fn in (Tensor.copy_, Tensor.zero_) else call.kwargs.get("out")
