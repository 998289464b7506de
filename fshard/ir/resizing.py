"""Copies what was made with symbolic sizes, with each at its value for one call.

A `Resizer` walks an object once, and gives a recipe that rebuilds just the parts of it that hold symbolic
numbers. That goes for the closures of a rule's handlers too.
"""

import copy
import dataclasses
import functools
import gc
import operator
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from fshard.ir.graph import Op
from fshard.ir.sizes import SYMBOLIC, Size, hint

T = TypeVar("T")
_DEAD_ENDS = (type(None), int, float, str, bytes, type, types.ModuleType, types.FrameType, Tensor)


class UnsizableError(Exception):
    """A symbolic number has got to where it can't be given another value."""


class Binding:
    """A value for each symbol. It resizes each object once, so that those that were one stay one."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = list(sizes)
        self._scope: dict[str, Any] = {f"s{k}": size for k, size in enumerate(sizes)}
        self._made: dict[Recipe, Any] = {}

    def bind(self, symbol: Size, size: int) -> None:
        """Gives a symbol its value. Nothing that holds it may have been resized yet."""
        self.sizes[int(symbol.formula[1:])] = self._scope[symbol.formula] = size

    def value_of(self, number: Any) -> Any:
        """Returns a symbolic number's value, or a plain one as it is."""
        return self.evaluate(compiled(number.formula)) if type(number) in SYMBOLIC else number

    def evaluate(self, formula: types.CodeType) -> Any:
        return eval(formula, self._scope)

    def meets(self, condition: types.CodeType) -> bool:
        try:
            return bool(self.evaluate(condition))
        except (ArithmeticError, TypeError):  # as where a divisor is zero
            return False

    def make(self, recipe: "Recipe") -> Any:
        if recipe not in self._made:
            self._made[recipe] = recipe(self)
        return self._made[recipe]


Recipe = Callable[[Binding], Any]


@functools.lru_cache(maxsize=1024)
def compiled(formula: str) -> types.CodeType:
    """Returns a formula of the symbols, ready for `Binding.evaluate`."""
    return compile(formula, "<fshard sizes>", "eval")


class Resizer:
    """Keeps the recipe of each object that it has seen."""

    def __init__(self) -> None:
        self._recipes: dict[int, tuple[object, Recipe | None]] = {}  # with the object, which keeps its id

    def resized(self, item: T, binding: Binding) -> T:
        """Returns the item at these sizes: itself, if it holds nothing symbolic."""
        recipe = self.recipe(item)
        made: T = item if recipe is None else binding.make(recipe)
        return made

    def recipe(self, item: Any) -> Recipe | None:
        """Returns how to rebuild the item, if it holds a symbolic number."""
        if type(item) not in SYMBOLIC and isinstance(item, (*_DEAD_ENDS, nn.Module)):
            return None
        if id(item) not in self._recipes:
            self._recipes[id(item)] = item, None  # for a part that leads back to it
            self._recipes[id(item)] = item, self._new_recipe(item)
        return self._recipes[id(item)][1]

    def _new_recipe(self, item: Any) -> Recipe | None:
        if type(item) in SYMBOLIC:
            return functools.partial(Binding.evaluate, formula=compiled(item.formula))
        given, rebuild = _taken_apart(item)
        parts = list(given)
        changing = [(k, found) for k, part in enumerate(parts) if (found := self.recipe(part))]

        def recipe(binding: Binding) -> Any:
            new = parts.copy()
            for position, its_recipe in changing:
                new[position] = binding.make(its_recipe)
            return rebuild(new)

        return recipe if changing else None


def at_hints(item: T) -> T:
    """Returns the item with the hint for each symbolic number, in it or in its tuples and lists."""
    if type(item) in (tuple, list, torch.Size):
        assert isinstance(item, Iterable)
        parts = [*map(at_hints, item)]
        return item if all(map(operator.is_, parts, item)) else cast(Any, type(item))(parts)
    return cast(T, hint(item))


def reaches_symbolic(item: object, skip: Collection[int] = ()) -> bool:
    """Returns whether the item leads to a symbolic number in any way, but through the objects in `skip`."""
    pending, seen = [item], {id(item)}
    for each in pending:
        if type(each) in SYMBOLIC:
            return True
        if id(each) in skip or isinstance(each, _DEAD_ENDS):
            continue
        if type(each) is types.FunctionType:  # its globals are no part of it
            parts = [each.__closure__, each.__defaults__, each.__kwdefaults__]
        else:
            parts = [*each] if isinstance(each, torch.Size) else gc.get_referents(each)
        pending += [part for part in parts if id(part) not in seen]
        seen.update(map(id, parts))
    return False


def check_resizable(item: object, hints: Sequence[int], what: str) -> None:
    """Raises unless a `Resizer` reaches every symbolic number in the item."""
    if reaches_symbolic(Resizer().resized(item, Binding(hints))):
        raise UnsizableError(f"{what} holds a size in an object that can't be copied with another")


def is_sized(item: object) -> bool:
    """Returns whether it holds a symbolic number, at any depth."""
    return Resizer().recipe(item) is not None


def _taken_apart(item: Any) -> tuple[Iterable[Any], Callable[[list[Any]], Any]]:
    """Returns an object's parts, and the function that makes one like it from others."""
    kind = type(item)
    if isinstance(item, (tuple, list, set, frozenset)):
        return item, getattr(kind, "_make", kind)
    if kind is dict:
        return item.items(), dict
    if kind is slice:
        return (item.start, item.stop, item.step), lambda parts: slice(*parts)
    if kind is Op:
        return (item.target, item.args, item.kwargs, item.outputs), lambda parts: Op(
            parts[0], parts[1], parts[2], parts[3], item.origin, item.effect
        )
    if kind is functools.partial:
        return (item.func, item.args, item.keywords), lambda parts: kind(parts[0], *parts[1], **parts[2])
    if kind is types.MethodType:
        return (item.__func__, item.__self__), lambda parts: kind(*parts)
    if kind is types.FunctionType:
        cells = map(_contents, item.__closure__ or ())
        return (item.__defaults__, item.__kwdefaults__, *cells), functools.partial(_function_like, item)
    if kind.__module__.startswith("torch"):  # such as an op
        return (), list
    if kind.__module__.startswith("fshard.") and "__reduce__" in vars(kind):  # it leaves out what it caches
        make, arguments = item.__reduce__()
        return arguments, lambda parts: make(*parts)
    is_record = dataclasses.is_dataclass(kind)
    names = (
        [field.name for field in dataclasses.fields(kind)] if is_record else [*getattr(item, "__dict__", ())]
    )

    def rebuild(parts: list[Any]) -> Any:
        new = object.__new__(kind) if is_record else copy.copy(item)
        for name, part in zip(names, parts, strict=True):
            object.__setattr__(new, name, part)
        return new

    return [getattr(item, name) for name in names], rebuild


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable was never set
        return None


def _function_like(function: types.FunctionType, parts: list[Any]) -> types.FunctionType:
    defaults, keyword_defaults, *contents = parts
    closure = tuple(map(types.CellType, contents))
    new = types.FunctionType(function.__code__, function.__globals__, function.__name__, defaults, closure)
    new.__kwdefaults__ = keyword_defaults
    return new
