"""Finds a pattern of ATen ops in a graph.

A pattern is `(op's name, *arguments)`. An argument is another pattern, a name that captures what is there,
or a number, which a tensor filled with it matches too. A last argument of `...` allows any further ones.
"""

from collections.abc import Iterator
from typing import Any

from fshard.compat.ops import is_op, schema_of
from fshard.ir.graph import Op, Value
from fshard.ir.simplify import Producers, constant_of

Pattern = tuple[Any, ...] | str | float
Bindings = dict[str, Any]


def aten_name(op: Op | None) -> str | None:
    """An ATen op's name, without its overload."""
    schema = schema_of(op.target) if op and is_op(op.target) else None
    return schema.name if schema and schema.namespace == "aten" else None


def match(pattern: Pattern, item: Any, producers: Producers) -> Bindings | None:
    """The first way in which a value is made as the pattern says."""
    return next(_arguments(pattern, item, producers, {}), None)


def matches(
    pattern: tuple[Any, ...], op: Op, producers: Producers, found: Bindings | None = None
) -> Iterator[Bindings]:
    """Each way in which an op fits. Sums and products fit in either order."""
    name, *parts = pattern
    if parts[-1:] == [...]:
        parts.pop()
    elif op.kwargs or len(op.args) != len(parts):
        return
    if aten_name(op) != name or len(op.args) < len(parts):
        return
    for args in (op.args, op.args[::-1]) if name in ("add", "mul") else (op.args,):
        partial = [found or {}]
        for part, arg in zip(parts, args, strict=False):
            partial = [more for so_far in partial for more in _arguments(part, arg, producers, so_far)]
        yield from partial


def _arguments(pattern: Pattern, item: Any, producers: Producers, found: Bindings) -> Iterator[Bindings]:
    if isinstance(pattern, str):
        if found.get(pattern, item) == item:
            yield found | {pattern: item}
    elif not isinstance(pattern, tuple):
        if (constant_of(item, producers) if isinstance(item, Value) else item) == pattern:
            yield found
    elif isinstance(item, Value) and item in producers:
        yield from matches(pattern, producers[item], producers, found)
