"""Which attributes a thread reads, by way of a `__getattribute__` that classes are lent meanwhile."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from types import FrameType, WrapperDescriptorType
from typing import Any

HOOK = "__getattribute__"
Listener = Callable[[Any, str, FrameType], None]


class _Active(threading.local):
    listener: Listener | None = None


_active = _Active()
_lock = threading.Lock()
_borrowers: Counter[type] = Counter()  # how many watches, on any thread, need each class's hook


def _hook_for(kind: type, ignored: Container[str]) -> Callable[[Any, str], Any]:
    def hook(self: Any, name: str) -> Any:
        if name not in ignored and (listener := _active.listener) is not None:
            _active.listener = None  # its own reads don't count
            try:
                listener(self, name, sys._getframe(1))
            finally:
                _active.listener = listener
        parent: Any = super(kind, self)
        return parent.__getattribute__(name)

    return hook


def has_own_lookup(kind: type) -> bool:
    """Returns whether the class defines `__getattribute__` in Python, and so may read anything unseen."""
    owners = (base for base in kind.__mro__ if HOOK in vars(base) and base not in _borrowers)
    return any(not isinstance(vars(base)[HOOK], WrapperDescriptorType) for base in owners)


class AttributeWatch:
    """While `watching`, tells the listener of each read on an instance of the classes that were added."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._kinds = listener, set[type]()

    def add(self, kind: type, ignored: Container[str] = ()) -> bool:
        """Returns False if the class can't be watched, as one that is written in C can't."""
        if not self._kinds.isdisjoint(kind.__mro__):
            return True
        with _lock:
            try:
                if kind not in _borrowers:
                    if HOOK in vars(kind):
                        return False
                    type.__setattr__(kind, HOOK, _hook_for(kind, ignored))
            except TypeError:
                return False
            _borrowers[kind] += 1
        self._kinds.add(kind)
        return True

    @contextmanager
    def watching(self) -> Iterator[None]:
        before, _active.listener = _active.listener, self._listener
        try:
            yield
        finally:
            _active.listener = before
            with _lock:
                while self._kinds:
                    _borrowers[kind := self._kinds.pop()] -= 1
                    if not _borrowers[kind]:
                        del _borrowers[kind]
                        type.__delattr__(kind, HOOK)


class Unheard:
    """A block whose reads are not reported."""

    __slots__ = ("_paused",)

    def __enter__(self) -> None:
        self._paused, _active.listener = _active.listener, None

    def __exit__(self, *error: object) -> None:
        _active.listener = self._paused
