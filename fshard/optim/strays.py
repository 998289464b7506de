"""Finds what a `torch.optim` class keeps outside `state[parameter]`, and a pure step would therefore lose."""

import types
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fshard.capture.closure.holders import ATOMS, CONTAINERS, dotted, entries_of, is_users
from fshard.compat.fakes import is_fake

_BY_IDENTITY = (types.ModuleType, types.FunctionType, types.MethodType)


def holdings(optimizer: Optimizer, value_of: Callable[[Tensor], object]) -> dict[str, Any]:
    """Returns, by path, all that an optimizer holds at any depth, other than its parameters and state."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    found: dict[str, Any] = {}
    kept = {id(x) for p in params for x in (p, p.grad, optimizer.state[p]) if x is not None}
    seen: set[int] = set()
    queue: deque[tuple[str, Any]] = deque([("", optimizer)])
    while queue:
        path, item = queue.popleft()
        if id(item) in kept:
            found[path] = None
        elif isinstance(item, ATOMS):
            found[path] = repr(item)
        elif isinstance(item, Tensor):  # the recorder itself notices a write to a real one
            found[path] = value_of(item) if is_fake(item) else id(item)
        elif hasattr(type(item), "tobytes"):
            found[path] = item.tobytes()
        else:
            found[path] = type(item) if isinstance(item, CONTAINERS) else id(item)
            if id(item) not in seen or isinstance(item, tuple):
                seen.add(id(item))
                queue += [(dotted(path, key), x) for key, x in _contents(item).items()]
    for p in params:  # the tracer's own are private
        found |= {f"a parameter's {key}": id(x) for key, x in vars(p).items() if not key.startswith("_")}
    return found


def _contents(item: Any) -> dict[Any, Any]:
    if isinstance(item, type):
        bases = (base for base in reversed(item.__mro__) if is_users(base.__module__))
        return {key: x for base in bases for key, x in vars(base).items() if not key.startswith("__")}
    if isinstance(item, _BY_IDENTITY) or type(item).__module__ == "logging":
        return {}
    entries = dict(enumerate(item)) if isinstance(item, tuple) else entries_of(item)
    named = {key if isinstance(key, str) else i: x for i, (key, x) in enumerate(entries.items())}
    return named | getattr(item, "__dict__", {}) | {"__class__": type(item)}
