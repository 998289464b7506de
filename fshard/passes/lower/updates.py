"""Lowers an elementwise update of a flat buffer, to torch's one-pass AdamW where it is that."""

import math
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fshard.compat.bindings import fused_adamw, takes_out
from fshard.compat.ops import aten_op
from fshard.ir.graph import Value, substitute
from fshard.ir.patterns import Application, Bindings, Named, matches
from fshard.passes.lower.codegen import to_python
from fshard.passes.lower.program import Emitter, Program, Var
from fshard.passes.lower.state import RankState
from fshard.passes.schedule.instructions import (
    Compute,
    FlatUpdate,
    Instruction,
    LocalValue,
    ancestors,
    makers_of,
)

_TILE = 1 << 17  # elements. On a CPU, a chain of ops on one tile stays in the cache
_DEVICE_TILE = 1 << 24  # elsewhere, tiles only bound the temporaries

_PRECISE = (torch.float32, torch.float64)
_KERNEL_DTYPES = {"cpu": _PRECISE, "cuda": (torch.float32, torch.bfloat16)}
_MU = Named("new mu", ("lerp", "mu", "grad", "1-b1"))
_NU = Named("new nu", ("addcmul", ("mul", "nu", "b2"), "grad", "grad", {"value": "1-b2"}))
_ROOT = ("sqrt", ("rsub", ("pow", "b2", "steps"), 1))
_GAIN = ("div", _ROOT, ("rsub", ("pow", "b1", "steps"), 1))
_DIRECTION = ("mul", ("div", _MU, ("add", ("sqrt", _NU), ("mul", _ROOT, "eps"))), _GAIN)
_UPDATES = [
    ("add", "param", ("mul", direction, "-lr"))
    for direction in (("add", _DIRECTION, "param", {"alpha": "weight_decay"}), _DIRECTION)
]


@dataclass(frozen=True)
class _Adam:
    """The part of a flat update that torch's one-pass AdamW can do."""

    instrs: frozenset[Instruction]  # those of the first member that it stands for
    old: tuple[LocalValue, LocalValue, LocalValue]  # the parameter and its two moments
    new: tuple[LocalValue, LocalValue, LocalValue]
    grad: LocalValue
    count: LocalValue
    negative_lr: LocalValue | float
    settings: Mapping[str, float]


def _find_adam(
    chain: Sequence[Instruction], makers: Mapping[LocalValue, Instruction], exported: Collection[LocalValue]
) -> _Adam | None:
    @cache
    def lookup(item: object) -> Application | None:
        """Sees the chain, and the scalars that it reads."""
        if not isinstance(item, LocalValue) or (instr := makers.get(item)) is None:
            return None
        if not isinstance(instr.action, Compute) or (item.layout.slot and instr not in chain):
            return None
        op = instr.action.op
        if op.target is aten_op("_to_copy.default") and not item.layout.slot and item.value.dtype in _PRECISE:
            return lookup(instr.inputs[0])  # a scalar, cast for the parameter's dtype
        return Application(op.target, *substitute(op.args, op.kwargs, Value, instr.inputs))

    for last in chain:
        for pattern in _UPDATES if last.outputs[0] in exported else ():
            for found in matches(pattern, last.outputs[0], lookup):
                if adam := _checked(found, last, chain, exported):
                    return adam
    return None


def _checked(
    found: Bindings, last: Instruction, chain: Sequence[Instruction], exported: Collection[LocalValue]
) -> _Adam | None:
    """Returns the match, if the kernel takes its operands and nothing else needs what it would skip."""
    old, new = (found["param"], found["mu"], found["nu"]), (last.outputs[0], found["new mu"], found["new nu"])
    numbers = [found.get(name, 0.0) for name in ("b1", "b2", "1-b1", "1-b2", "eps", "weight_decay")]
    tensors, lr, count = (*old, *new, found["grad"]), found["-lr"], found["steps"]
    if not all(isinstance(n, (int, float)) for n in numbers) or not isinstance(count, LocalValue):
        return None
    if len(set(tensors)) != 7 or not all(isinstance(p, LocalValue) and p.layout.slot for p in tensors):
        return None
    value = last.outputs[0].value
    dtypes = _KERNEL_DTYPES.get(value.device.type, ())
    if value.dtype not in dtypes or any(p.value.dtype != value.dtype for p in tensors):
        return None
    b1, b2, rest1, rest2, eps, weight_decay = numbers
    if not (math.isclose(b1 + rest1, 1, rel_tol=1e-15) and math.isclose(b2 + rest2, 1, rel_tol=1e-15)):
        return None
    instrs = frozenset(ancestors(last.outputs, makers_of(chain), {*old, found["grad"], lr, count}))
    inner = {instr.outputs[0] for instr in instrs}
    position = chain.index(last)
    for k, instr in enumerate(chain):  # it all happens at once, where the parameter is made, and in place
        unavailable = inner if k < position else inner.difference(new).union(old)
        if instr not in instrs and not unavailable.isdisjoint(instr.inputs):
            return None
    if inner.intersection(exported) != set(new):
        return None
    if count.layout.slot or (isinstance(lr, LocalValue) and lr.layout.slot):  # the kernel takes one of each
        return None
    settings = {"beta1": b1, "beta2": b2, "eps": eps, "weight_decay": weight_decay}
    return _Adam(instrs, old, new, found["grad"], count, lr, settings)


class Tiled:
    """Runs `body` on one tile of the buffers after another. The other operands are single values."""

    def __init__(self, body: Program, buffers: int) -> None:
        self.body, self.buffers = body, buffers
        self._run: Callable[[list[Any]], object] = to_python(body)

    def __reduce__(self) -> tuple[object, ...]:
        return Tiled, (self.body, self.buffers)  # leaves out the code

    def __call__(self, *operands: Tensor) -> None:
        buffers, scalars = operands[: self.buffers], operands[self.buffers :]
        tile = _TILE * torch.get_num_threads() if buffers[0].is_cpu else _DEVICE_TILE
        if len(self.body.calls) == 1 or len(buffers[0]) <= 2 * tile:
            self._run(list(operands))
            return
        for tiles in zip(*(buffer.split(tile) for buffer in buffers), strict=True):
            self._run([*tiles, *scalars])


def lower_update(state: RankState, instr: Instruction, update: FlatUpdate) -> None:
    """Emits one call that runs the first member's instructions on the buffers of all the members."""
    chain, exported = update.members[0], set(instr.outputs)
    made = {member.outputs[0] for member in chain}
    columns = {  # an operand of the first member, and the same one of them all
        local: [other[k].inputs[j] for other in update.members]
        for k, member in enumerate(chain)
        for j, local in enumerate(member.inputs)
        if local.layout.slot and local not in made
    }
    sources = {local: state.joined(column) for local, column in columns.items()}
    results = {
        member.outputs[0]: state.destination([other[k].outputs[0] for other in update.members])
        for k, member in enumerate(chain)
        if member.outputs[0] in exported
    }
    if not next(iter(results.values())).nbytes:
        return
    replaces = {new: old for new in results for old in sources if state.blocks[new] == state.blocks.get(old)}
    adam = _find_adam(
        chain, ChainMap({member.outputs[0]: member for member in chain}, state.makers), exported
    )
    if adam and any(replaces.get(new, old) is not old for new, old in zip(adam.new, adam.old, strict=True)):
        adam = None
    rest = [member for member in chain if not (adam and member in adam.instrs)]
    scalars: dict[LocalValue | str, Var] = {
        local: _scalar(state, local)
        for member in rest
        for local in member.inputs
        if local.layout.slot is None
    }
    if adam:
        scalars |= _adam_scalars(state, adam)
    buffers = sources | {local: var for local, var in results.items() if local not in replaces}
    body = _TileWriter(
        {key: Var((), var.dtype) for key, var in (*buffers.items(), *scalars.items())}, results, replaces
    )
    state.code.do(Tiled(body.write(chain, adam), len(buffers)), *buffers.values(), *scalars.values())


def _scalar(state: RankState, local: LocalValue) -> Var:
    var = state.var(local)
    return var if len(var.shape) <= 1 else state.code.alias((1,), torch.reshape, var, (1,))


def _adam_scalars(state: RankState, adam: _Adam) -> dict[LocalValue | str, Var]:
    code, device = state.code, adam.grad.value.device
    scalars: dict[LocalValue | str, Var] = {
        "count": code.make((), torch.float32, Tensor.to, state.var(adam.count), device, torch.float32)
    }
    if isinstance(adam.negative_lr, LocalValue):
        dtype = torch.promote_types(adam.grad.value.dtype, torch.float32)
        lr = code.make((), adam.negative_lr.value.dtype, torch.neg, state.var(adam.negative_lr))
        scalars["lr"] = code.make((), dtype, Tensor.to, lr, device, dtype)
    return scalars


class _TileWriter:
    """Writes the program that runs on one tile.

    Each op writes to its result's buffer if that is free, else over a temporary that it reads last.
    """

    def __init__(
        self,
        operands: Mapping[LocalValue | str, Var],
        results: Mapping[LocalValue, Var],
        replaces: Mapping[LocalValue, LocalValue],
    ) -> None:
        self._code, self._operands, self._replaces = Emitter(), operands, replaces
        self._homes = {local: operands[replaces.get(local, local)] for local in results}
        self._held = dict(operands)

    def write(self, chain: Sequence[Instruction], adam: _Adam | None) -> Program:
        last = {local: k for k, member in enumerate(chain) for local in member.inputs}
        if adam:
            position = max(k for k, member in enumerate(chain) if member in adam.instrs)
            last |= {local: max(last[local], position) for local in (*adam.old, adam.grad)}
        for k, member in enumerate(chain):
            if adam and member.outputs[0] is adam.new[0]:
                self._adam(adam)
            elif not (adam and member in adam.instrs):
                self._op(member, {local for local, at in last.items() if at <= k})
        for local, home in self._homes.items():
            self._move(home, self._held[local])
        return Program(tuple(self._operands.values()), tuple(self._code.calls), ())

    def _move(self, target: Var, source: Var) -> None:
        if target is not source:
            self._code.do(Tensor.copy_, target, source)

    def _op(self, member: Instruction, dead: set[LocalValue]) -> None:
        assert isinstance(member.action, Compute)
        op, (out,), held = member.action.op, member.outputs, self._held
        args, kwargs = substitute(op.args, op.kwargs, Value, [held[local] for local in member.inputs])
        if "memory_format" in kwargs:
            kwargs["memory_format"] = torch.contiguous_format
        spare = (
            held[p]
            for p in member.inputs
            if p not in self._operands
            and p not in self._homes
            and p in dead
            and p.value.dtype == out.value.dtype
        )
        free = out in self._homes and (out not in self._replaces or self._replaces[out] in dead)
        target = self._homes[out] if free else next(spare, None)
        if target is not None and takes_out(op.target, args):
            self._code.emit(op.target, args, (), kwargs=kwargs | {"out": target})
        else:
            target = self._code.make((), out.value.dtype, op.target, *args, **kwargs)
        held[out] = target

    def _adam(self, adam: _Adam) -> None:
        for new, old in zip(adam.new, adam.old, strict=True):
            self._move(self._homes[new], self._held[old])
            self._held[new] = self._homes[new]
        lr = self._held["lr"] if isinstance(adam.negative_lr, LocalValue) else -adam.negative_lr
        homes = (self._homes[new] for new in adam.new)
        self._code.do(fused_adamw, *homes, self._held[adam.grad], self._held["count"], lr, **adam.settings)
