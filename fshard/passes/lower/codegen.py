"""Writes a program as Python, with ranges for `torch.profiler` if asked."""

import itertools
import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.profiler import record_function

from fshard.compat.bindings import binding
from fshard.compat.ops import schema_of
from fshard.ir import Segment
from fshard.ir.callers import PROGRAM_FILE
from fshard.ir.graph import leaves_of
from fshard.kernels.experts import EXCHANGE_COUNTS, EXCHANGE_ROWS
from fshard.passes.lower.program import Call, GroupOf, Program, Var
from fshard.passes.lower.trips import MAIL, begin_loop, end_loop, end_turn, is_boundary, loops_of, take_turns
from fshard.passes.schedule.instructions import (
    Compute,
    Exchange,
    FlatUpdate,
    Gather,
    Instruction,
    Post,
    Reduce,
    Reshard,
    Start,
    Wait,
)
from fshard.policy.paths import enclosing


def to_python(
    program: Program, known: Mapping[Var | GroupOf, object] | None = None
) -> Callable[[list[Any]], list[Any]]:
    """Returns a function from the inputs, a list that it empties, to the outputs. `known` has the rest."""
    writer = _Writer(known or {})
    last = _last_reads(program.calls)
    kept = {*program.outputs, *(known or ())}
    lines = [f"[{writer.names(program.inputs)}] = inputs", "inputs.clear()"]
    lines += writer.delete(var for var in program.inputs if var not in last and var not in kept)
    positions = {}  # of the call on each line
    dying: defaultdict[int, list[Var]] = defaultdict(list)
    for var, position in last.items():
        dying[position].append(var)
    indent, ends = "", dict(loops_of(program.calls))
    turns: Call | None = None  # the first call of the pipeline's loop that is being written
    for position, call in enumerate(program.calls):
        positions[len(lines) + 2] = position
        if call.fn is take_turns:
            made = (
                var for inner in program.calls[position + 1 : ends[position]] for var in inner.outs if var
            )
            lines += writer.generator(call, [x for x in made if x in kept or last.get(x, 0) > ends[position]])
            turns = call
        elif call.fn is end_turn:
            lines += [f"{indent}yield"] if turns else []
        elif call.fn is end_loop and turns:
            lines.append(writer.running(turns))
            dying[position] = [var for var in dying[position] if var not in turns.outs]
            turns = None
        else:
            lines.append(indent + writer.statement(call))
        indent = "    " if position in ends else "" if call.fn is end_loop else indent
        unread = (var for var in call.outs if var is not None and var not in last)
        dead = writer.delete(var for var in (*dying.pop(position, ()), *unread) if var not in kept)
        lines += [indent + line for line in dead]
    lines.append(f"return [{writer.names(program.outputs)}]")
    source = "def program(inputs):\n    " + "\n    ".join(lines)
    writer.scope["listing"] = (program.calls, positions)
    exec(compile(source, PROGRAM_FILE, "exec"), writer.scope)
    function: Callable[[list[Any]], list[Any]] = writer.scope.pop("program")
    return function


def _last_reads(calls: Sequence[Call]) -> dict[Var, int]:
    """Returns where each variable is last needed. For one that a loop only reads, that is its end."""
    last = {var: position for position, call in enumerate(calls) for var in call.reads}
    for begin, end in loops_of(calls):
        made = {var for call in calls[begin + 1 : end] for var in call.outs}
        last |= {var: end for var, position in last.items() if begin < position < end and var not in made}
    return last


def failed_call(error: BaseException) -> Call | None:
    """Returns the call that a program was making when it raised."""
    frames = traceback.walk_tb(error.__traceback__)
    found = [(frame.f_globals, line) for frame, line in frames if frame.f_code.co_filename == PROGRAM_FILE]
    if not found:
        return None
    # Its innermost frame may be that of a pipeline's trip. A kernel's program has globals of its own.
    outermost = found[0][0]
    line = [line for scope, line in found if scope is outermost][-1]
    calls, positions = outermost["listing"]
    return calls[positions[line]] if line in positions else None


class _Writer:
    """Names the variables, and puts each constant in `scope`."""

    def __init__(self, known: Mapping[Var | GroupOf, object]) -> None:
        self._known = known
        self._names: dict[Var, str] = {}
        self._constants: dict[int, str] = {}
        self.scope: dict[str, Any] = {}

    def names(self, variables: Sequence[Var | None]) -> str:
        return ", ".join("_" if var is None else self._spell(var) for var in variables)

    def delete(self, variables: Iterable[Var]) -> list[str]:
        names = self.names(list(dict.fromkeys(variables)))
        return [f"del {names}"] if names else []

    def statement(self, call: Call) -> str:
        arguments = [*map(self._spell, call.args), *(f"{k}={self._spell(v)}" for k, v in call.kwargs.items())]
        expression = f"{self._constant(binding(call.fn, call.args))}({', '.join(arguments)})"
        if not call.outs:
            return expression
        if call.fn is begin_loop:
            return f"for {self.names(call.outs)} in {expression}:"
        if call.single:
            return f"{self.names(call.outs)} = {expression}"
        return f"[{self.names(call.outs)}] = {self._constant(leaves_of)}({expression})"

    def generator(self, begin: Call, outliving: Sequence[Var]) -> list[str]:
        """Returns the first lines of the function that a pipeline's trips run.

        Its variables are each trip's own, but for those that are read after the loop: views of its totals.
        """
        shared = self.names(outliving)
        head = f"def trip({self.names(begin.outs)}, mail):"
        return (
            [f"{shared.replace(',', ' =')} = None", head, f"    nonlocal {shared}"]
            if shared
            else [head, "    pass"]
        )

    def running(self, begin: Call) -> str:
        return f"{self._constant(take_turns)}(trip, {', '.join(map(self._spell, begin.args))})"

    def _constant(self, value: object) -> str:
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self.scope[name] = value
        return name

    def _spell(self, item: object) -> str:
        if isinstance(item, (Var, GroupOf)) and item in self._known:
            return self._constant(self._known[item])
        if item is MAIL:
            return "mail"
        if isinstance(item, Var):
            return self._names.setdefault(item, f"v{len(self._names)}")
        if type(item) in (list, tuple):
            assert isinstance(item, Collection)
            inside = "".join(f"{self._spell(part)}, " for part in item)
            return f"({inside})" if type(item) is tuple else f"[{inside}]"
        if item is None or type(item) in (bool, int) or (type(item) is float and math.isfinite(item)):
            return repr(item)
        return self._constant(item)


def unit_name(path: str | None) -> str:
    return path or "the root"


def label_of(instr: Instruction, paths: Collection[str], owners: Mapping[Segment, str]) -> str:
    """Returns its name in a profile. `paths` are the units', and `owners` has each segment's path."""
    action = instr.action
    if isinstance(action, (Start, Wait)):
        return ("start " if isinstance(action, Start) else "wait for ") + label_of(
            action.instr, paths, owners
        )
    if isinstance(action, (Exchange, Post)):
        return "transfer between stages"
    if isinstance(action, Gather):
        return f"all_gather of {unit_name(action.unit.path)}"
    if isinstance(action, Reduce):
        kind = "all_reduce" if instr.inputs[0].layout.slot else "reduce_scatter"
        return f"{kind} of {unit_name(action.unit.path)}"
    if isinstance(action, FlatUpdate):
        return f"update of {unit_name(owners[instr.outputs[0].slot.segment])}"
    if isinstance(action, Reshard) and not instr.aliases:
        return f"{action.moves[0].kind} {action.reason}"
    if isinstance(action, Compute) and instr.communicates:
        dispatches = action.op.target in (EXCHANGE_COUNTS, EXCHANGE_ROWS)
        return "all_to_all for experts" if dispatches else f"{schema_of(action.op.target).name} in shard_map"
    direction = "backward" if instr.origin.backward else "forward"
    return f"{unit_name(enclosing(instr.origin.module, paths))} {direction}"


def labelled(program: Program) -> Program:
    """Returns the program with a profiler's range around each stretch of calls that share a label."""
    calls: list[Call] = []
    for label, group in itertools.groupby(
        program.calls, lambda call: None if is_boundary(call) else call.label
    ):
        if label is None:
            calls += group
            continue
        handle = Var()
        calls += [Call(_enter, (f"fshard: {label}",), {}, (handle,), "other"), *group]
        calls.append(Call(_leave, (handle,), {}, (), "other"))
    return replace(program, calls=tuple(calls))


def _enter(label: str) -> record_function:
    scope = record_function(label)
    scope.__enter__()
    return scope


def _leave(scope: record_function) -> None:
    scope.__exit__(None, None, None)
