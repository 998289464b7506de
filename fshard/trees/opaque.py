"""Finding tensors in objects that are not pytrees."""

from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import islice
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType

import torch

_SEARCH_LIMIT = 10_000


def holds_tensor(obj: object) -> bool:
    """Whether a tensor is among the first few thousand items and attributes that `obj` leads to.

    Classes, modules and plain functions are code, and are not searched.

    >>> holds_tensor(torch.nn.Linear(1, 1)), holds_tensor(torch.nn.ReLU())
    (True, False)
    """
    queue, seen = deque([obj]), {id(obj): obj}
    while queue:
        value = queue.popleft()
        if isinstance(value, torch.Tensor):
            return True
        for part in islice(_parts(value), max(0, _SEARCH_LIMIT - len(seen))):
            if id(part) not in seen:
                seen[id(part)] = part
                queue.append(part)
    return False


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, str | bytes | int | float | type | ModuleType | FunctionType):
        return
    if isinstance(value, Mapping):
        yield from value.values()
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from value
    elif isinstance(value, MethodType):
        yield value.__self__
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    yield from getattr(value, "__dict__", {}).values()
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            slots = (name for name, slot in vars(cls).items() if isinstance(slot, MemberDescriptorType))
            yield from (getattr(value, name, None) for name in slots)
