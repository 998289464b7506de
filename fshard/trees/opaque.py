"""Finds tensors in objects that are not pytrees."""

from collections import deque
from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType

from torch import Tensor, nn

from fshard.errors import TraceError

_SEARCH_LIMIT = 10_000


def tensors_in(obj: object, *, closures: bool = False) -> Iterator[Tensor]:
    """Yields the tensors among the first few thousand items and attributes that `obj` leads to.

    Classes and modules are code, and are not searched. Nor are functions, but for their `closures`.
    """
    return (x for x in objects_in(obj, closures=closures) if isinstance(x, Tensor))


def objects_in(obj: object, *, closures: bool = False) -> Iterator[object]:
    """Yields all that `tensors_in` looks at, the nearest first."""
    queue, seen = deque([obj]), {id(obj): obj}
    while queue:
        yield (value := queue.popleft())
        if isinstance(value, Tensor):
            continue
        parts = _enclosed(value) if closures and isinstance(value, FunctionType) else _parts(value)
        for part in islice(parts, max(0, _SEARCH_LIMIT - len(seen))):
            if id(part) not in seen:
                seen[id(part)] = part
                queue.append(part)


def holds_tensor(obj: object) -> bool:
    """Returns whether `tensors_in` finds any.

    >>> holds_tensor(nn.Linear(1, 1)), holds_tensor(nn.ReLU())
    (True, False)
    """
    return next(tensors_in(obj), None) is not None


def refuse_opaque(leaf: object, what: str) -> None:
    """Raises if a leaf that is no tensor may hide some. Errors call it `what`."""
    kind = type(leaf).__name__
    if isinstance(leaf, Iterator):
        raise TraceError(
            f"{what} is a {kind}, which can be read only once. "
            "Use a list, or for a model's parameters, dict(model.named_parameters())."
        )
    if not holds_tensor(leaf):
        return
    if isinstance(leaf, nn.Module):
        advice = "Pass dict(module.named_parameters()) and close over the module."
    elif kind.endswith("Cache"):
        advice = "Call a Hugging Face model with use_cache=False, or return only the fields that you need."
    else:
        advice = "Use a dict, a tuple or a dataclass, or register its class with optree."
    raise TraceError(f"{what} is a {kind} that holds tensors, but is not a pytree. {advice}")


def slots_of(kind: type) -> list[str]:
    """Returns the names of the attributes that its instances keep in `__slots__`."""
    return [
        key
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for key, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]


def _enclosed(function: FunctionType) -> Iterator[object]:
    yield function.__defaults__, function.__kwdefaults__
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            yield cell.cell_contents


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, str | bytes | int | float | type | ModuleType | FunctionType):
        return
    if isinstance(value, Mapping):
        yield from value.values()
    elif isinstance(value, list | tuple | set | frozenset | deque | ValuesView | ItemsView):
        yield from value
    elif isinstance(value, MethodType):
        yield value.__self__
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    yield from getattr(value, "__dict__", {}).values()
    yield from (getattr(value, name, None) for name in slots_of(type(value)))
