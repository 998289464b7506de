"""Matches patterns against a graph's ops, a schedule's instructions or a program's calls.

A pattern says how a value is made. It is one of these:

    (head, *arguments)    the result of a call whose arguments match. The head is an ATen op's name (any
                          overload), a target, or a tuple of those. The last argument may be a dictionary
                          of patterns for all its keywords, or `...` for any further arguments and keywords
    "name"                anything, which it captures. A name that recurs stands for the same thing
    Named(name, pattern)  what the pattern matches, which it captures too
    a literal             an equal one. A number also matches a tensor that is filled with it

The matcher knows only a `Lookup`. One that hides some makers limits it: to values that are read once, say.

>>> calls = {"y": Application(torch.ops.aten.mul.Tensor, (2, "x"), {})}
>>> match(("mul", "operand", 2), "y", calls.get)
{'operand': 'x'}
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from fshard.compat.ops import Target, schema_of


class Maker(Protocol):
    """What makes a value: an op, a call or an `Application`."""

    @property
    def target(self) -> Target: ...

    @property
    def args(self) -> Sequence[Any]: ...

    @property
    def kwargs(self) -> Mapping[str, Any]: ...


class Application(NamedTuple):
    """A `Maker`, for a stage that keeps its operands apart from its arguments."""

    target: Target
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class Named:
    name: str
    pattern: "Pattern"


Pattern = tuple[Any, ...] | Named | str | float
Bindings = dict[str, Any]
Lookup = Callable[[Any], Maker | None]
"""Returns what makes an argument, or None."""

_COMMUTATIVE = ("add", "mul")


def aten_name(maker: Maker | None) -> str | None:
    """Returns the name of the ATen op that it calls, without the overload."""
    if maker is None or getattr(maker.target, "namespace", None) != "aten":
        return None
    return schema_of(maker.target).name


def match(pattern: Pattern, value: Any, lookup: Lookup) -> Bindings | None:
    """Returns the captures of the first way in which the value matches, or None."""
    ways = _extend([{}], pattern, value, lookup)
    return ways[0] if ways else None


def matches(pattern: Pattern, value: Any, lookup: Lookup) -> list[Bindings]:
    """Returns the captures of each way in which the value matches. Sums and products go in either order."""
    return _extend([{}], pattern, value, lookup)


def match_call(pattern: tuple[Any, ...], call: Maker, lookup: Lookup) -> Bindings | None:
    """Returns what `match` would for the call's result, even if `lookup` hides the call."""
    ways = _extend_by_call([{}], pattern, call, lookup) if _calls(call, pattern[0]) else []
    return ways[0] if ways else None


def _extend(ways: list[Bindings], pattern: Pattern, item: Any, lookup: Lookup) -> list[Bindings]:
    """Returns each way in which to go on from one of `ways`, so that the item matches too."""
    if isinstance(pattern, tuple):
        maker = None if isinstance(item, (list, tuple)) else lookup(item)
        return _extend_by_call(ways, pattern, maker, lookup) if maker and _calls(maker, pattern[0]) else []
    if isinstance(pattern, str):
        return [found | {pattern: item} for found in ways if found.get(pattern, item) == item]
    if isinstance(pattern, Named):
        return _extend(_extend(ways, pattern.pattern, item, lookup), pattern.name, item, lookup)
    maker = None if isinstance(item, (list, tuple)) else lookup(item)
    while maker and maker.target is torch.ops.aten.expand.default:
        maker = lookup(maker.args[0])
    literal = maker.args[1] if maker and maker.target is torch.ops.aten.full.default else item
    return ways if literal == pattern else []


def _extend_by_call(
    ways: list[Bindings], pattern: tuple[Any, ...], maker: Maker, lookup: Lookup
) -> list[Bindings]:
    """Returns what `_extend` does, given that the head matches."""
    parts, args, kwargs = pattern[1:], maker.args, maker.kwargs
    open_ended = pattern[-1] is ...
    keywords: Mapping[str, Pattern] = pattern[-1] if isinstance(pattern[-1], dict) else {}
    if open_ended or keywords:
        parts = parts[:-1]
    if len(args) < len(parts) if open_ended else len(args) != len(parts) or kwargs.keys() != keywords.keys():
        return []
    for keyword, part in keywords.items():
        ways = _extend(ways, part, kwargs[keyword], lookup)
    extended, commutes = [], len(args) == 2 and not kwargs and aten_name(maker) in _COMMUTATIVE
    for ordered in (args, args[::-1]) if commutes else (args,):
        partial = ways
        for part, arg in zip(parts, ordered, strict=False):
            if not (partial := _extend(partial, part, arg, lookup)):
                break
        extended += partial
    return extended


def _calls(maker: Maker, head: object) -> bool:
    if isinstance(head, tuple):
        return any(_calls(maker, each) for each in head)
    return aten_name(maker) == head if isinstance(head, str) else maker.target is head
