"""What guards need to know of Python's own kinds of object: containers, wrappers and iterators."""

import array
import gc
import io
import itertools
import multiprocessing.queues
import queue
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from fshard.capture.closure.guards import ELEMENT, ENTRY
from fshard.capture.closure.holders import ABSENT, ATOMS, CONTAINERS, is_users
from fshard.capture.closure.uses import ANY, LOOKUPS, Use

NAMESPACES = (types.SimpleNamespace, threading.local)
CACHED_FUNCTION = type(lru_cache(print))
_COLLECTIONS = (*CONTAINERS, set, frozenset)

PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
"""The attributes of wrappers that are written in C, and can't change."""


def _in_context(variable: ContextVar[Any]) -> object:
    return variable.get(ABSENT)


def _viewed(view: object) -> object:
    return gc.get_referents(view)[0]


def _behind(proxy: Any) -> object:
    return proxy.__repr__.__self__


GETTERS: dict[type, Callable[[Any], object]] = {
    ContextVar: _in_context,
    threading.Event: threading.Event.is_set,
    weakref.ref: weakref.ref.__call__,
    **dict.fromkeys(weakref.ProxyTypes, _behind),
    **{type(view(PARTS)): _viewed for view in (dict.keys, dict.values, dict.items, types.MappingProxyType)},
}
"""How to get at the one value that an object of each of these classes stands for."""


def is_plain(kind: type) -> bool:
    """Returns whether it is a container whose methods are the usual ones."""
    return issubclass(kind, _COLLECTIONS) and (kind in _COLLECTIONS or not is_users(kind.__module__))


def array_size(item: Any) -> int | None:
    """Returns its size in bytes, if it is an array."""
    if isinstance(item, (bytearray, array.array)):
        return memoryview(item).nbytes
    return getattr(item, "nbytes", None) if hasattr(type(item), "__array_interface__") else None


def is_installed(module_name: str) -> bool:
    """Returns whether a Python module comes with Python, or from an installed package."""
    path = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return not is_users(module_name) or path.startswith(sysconfig.get_path("purelib"))


def has_results(function: Any) -> bool:
    return bool(function.cache_info().currsize)


def cached_results(function: Any) -> Iterator[object]:
    """Yields what a function under `lru_cache` has returned, among other parts of it."""
    for part in gc.get_referents(function):
        if type(part) is not dict:
            yield part
        elif part is not vars(function):
            yield from part.values()


def is_unread(value: Any, use: Use) -> bool:
    """Returns whether the use neither runs the user's code, nor lets anything in the value matter."""
    path = use.path
    if path and is_plain(type(value)):
        attribute, key = path[0]
        if attribute and not (path[0] in LOOKUPS and len(path) > 1):
            return use.is_harmless or (use.only_writes and len(path) == 1)
        if attribute or isinstance(value, (set, frozenset)):
            return is_unread(value, use.rest())
        if key is ANY:
            items = dict.values(value) if isinstance(value, dict) else value
            rest = use.rest()
            return (rest.is_harmless or rest.only_writes) and (
                not rest.path or all(is_unread(x, rest) for x in items)
            )
        if isinstance(value, dict) or isinstance(key, int):
            return is_unread((ENTRY if isinstance(value, dict) else ELEMENT)(value, key), use.rest())
    if value is ABSENT:
        return use.is_harmless or use.only_writes
    kind = type(value)
    return use.is_harmless and (
        is_plain(kind) or issubclass(kind, (*ATOMS, Tensor, io.IOBase, itertools.count))
    )


def is_blind_iterator(kind: type) -> bool:
    """Returns whether it is a kind of iterator whose reads of its own state can't be followed."""
    is_followed = is_users(kind.__module__) and isinstance(
        getattr(kind, "__next__", None), types.FunctionType
    )
    return issubclass(kind, Iterator) and not (is_followed or issubclass(kind, io.IOBase))


def takes_from_queue(item: object, use: Use) -> bool:
    is_get = bool(use.path) and use.path[0].key in ("get", "get_nowait") and not use.is_harmless
    return is_get and isinstance(item, (queue.Queue, multiprocessing.queues.Queue))


def position_of(iterator: Any) -> object:
    """Returns a value that changes with each item that the iterator gives, or None if there is no telling."""
    if isinstance(iterator, itertools.count):
        return repr(iterator)
    if hasattr(type(iterator), "__length_hint__") and not isinstance(iterator, itertools.repeat):
        return iterator.__length_hint__()
    numbers = {key: value for key, value in getattr(iterator, "__dict__", {}).items() if type(value) is int}
    return numbers if type(iterator).__module__.startswith("torch.utils.data.dataloader") else None
