"""The Python values among a call's arguments, as cache keys and as text that ranks can compare."""

import enum
import types
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from fshard.trees import without_addresses

_ATOMS = (type(None), bool, int, str, bytes, range, torch.dtype, torch.Size)
_BY_IDENTITY = (type, enum.Enum, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


def is_immutable(value: object) -> bool:
    """Whether any value with the same snapshot can stand in for it."""
    return type(value) in (*_ATOMS, float, complex) or isinstance(value, _BY_IDENTITY)


def is_mutable_data(value: object) -> bool:
    """Whether it is a set or an array, of which each call must return a copy of its own."""
    return isinstance(value, (set, bytearray)) or hasattr(value, "__array_interface__")


def snapshot(value: object, depth: int = 6) -> Hashable:
    """A key that differs when the type or the contents do, also after a change in place."""
    kind: Any = type(value)
    if kind in _ATOMS or isinstance(value, _BY_IDENTITY):
        return kind, value
    if kind in (float, complex):
        return kind, repr(value)  # NaN equals itself, and -0.0 differs from 0.0
    if isinstance(value, torch.device):
        return kind, value.type  # its index differs by rank
    if hasattr(value, "__array_interface__") and hasattr(value, "tobytes"):
        return kind, str(getattr(value, "dtype", "")), getattr(value, "shape", ()), value.tobytes()
    if depth and isinstance(value, (set, frozenset)):
        return kind, tuple(sorted((snapshot(item, depth - 1) for item in value), key=repr))
    if depth and isinstance(value, Mapping):
        return kind, tuple(snapshot(item, depth - 1) for item in value.items())
    if depth and isinstance(value, (list, tuple)):
        return kind, tuple(snapshot(item, depth - 1) for item in value)
    slots = [
        name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if hasattr(value, name)
    ]
    state = {name: getattr(value, name) for name in slots} | getattr(value, "__dict__", {})
    if depth and state and not callable(value):
        return kind, snapshot(state, depth - 1)
    if depth and state:  # a callable object also has behaviour that its attributes may not show
        return kind, _hashable(value), snapshot(state, depth - 1)
    return kind, _hashable(value)


def _hashable(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return repr(value)
    return value


def spell_static(value: object) -> str:
    """Text that is the same in every process for equal values."""
    if type(value) in (*_ATOMS, float, complex):
        return repr(value)
    return without_addresses(repr(snapshot(value)))
