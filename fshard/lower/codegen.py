"""A program as straight-line Python, which frees each variable after its last use."""

import math
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from fshard.compat.bindings import binding
from fshard.graph import leaves_of
from fshard.lower.program import Call, GroupOf, Program, Var

_FILE_NAME = "<fshard program>"


def to_python(
    program: Program, known: Mapping[Var | GroupOf, object] | None = None
) -> Callable[[list[Any]], list[Any]]:
    """A function from the list of inputs, which it empties, to the outputs. `known` supplies the rest."""
    writer = _Writer(known or {})
    last = {var: call for call in program.calls for var in call.reads}
    kept = {*program.outputs, *(known or ())}
    lines = [f"[{writer.names(program.inputs)}] = inputs", "inputs.clear()"]
    lines += writer.delete(var for var in program.inputs if var not in last and var not in kept)
    positions = {}  # of the call on each line
    for position, call in enumerate(program.calls):
        positions[len(lines) + 2] = position
        lines.append(writer.statement(call))
        unread = (var for var in call.outs if var is not None and var not in last)
        lines += writer.delete(
            var for var in (*(v for v in call.reads if last[v] is call), *unread) if var not in kept
        )
    lines.append(f"return [{writer.names(program.outputs)}]")
    source = "def program(inputs):\n    " + "\n    ".join(lines)
    writer.scope["listing"] = (program.calls, positions)
    exec(compile(source, _FILE_NAME, "exec"), writer.scope)
    function: Callable[[list[Any]], list[Any]] = writer.scope.pop("program")
    return function


def failed_call(error: BaseException) -> Call | None:
    """The call that a program was making when it raised."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename == _FILE_NAME:
            calls, positions = frame.f_globals["listing"]
            return calls[positions[line]] if line in positions else None
    return None


class _Writer:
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
        if call.single:
            return f"{self.names(call.outs)} = {expression}"
        return f"[{self.names(call.outs)}] = {self._constant(leaves_of)}({expression})"

    def _constant(self, value: object) -> str:
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self.scope[name] = value
        return name

    def _spell(self, item: object) -> str:
        if isinstance(item, (Var, GroupOf)) and item in self._known:
            return self._constant(self._known[item])
        if isinstance(item, Var):
            return self._names.setdefault(item, f"v{len(self._names)}")
        if type(item) in (list, tuple):
            assert isinstance(item, Collection)
            inside = "".join(f"{self._spell(part)}, " for part in item)
            return f"({inside})" if type(item) is tuple else f"[{inside}]"
        if item is None or type(item) in (bool, int) or (type(item) is float and math.isfinite(item)):
            return repr(item)
        return self._constant(item)
