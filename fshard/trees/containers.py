"""Teaches optree the containers that nobody registered: dataclasses and mappings of any class."""

import copy
import dataclasses
import enum
from collections import UserDict, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from threading import Lock
from typing import Any, cast

import optree
import torch
from torch.nn.attention.flex_attention import BlockMask

from fshard.compat.tensors import Flatten, Unflatten, registered_container
from fshard.errors import TraceError
from fshard.trees.flex import flatten_mask, unflatten_mask
from fshard.trees.opaque import holds_tensor

SCALARS = (type(None), bool, int, float, complex, str, bytes)
OPAQUE = (torch.Tensor, torch.Size, torch.nn.Module, enum.Enum, type)
_TOKEN_OFFSETS = ("_encodings", "_n_sequences")  # a `BatchEncoding`'s, which are new in each batch

NAMESPACE = "fshard"

_settled: set[type] = set(SCALARS)
_lock = Lock()

# optree offers insertion order only as a context manager. This one is never left.
_insertion_order = ExitStack()
_insertion_order.enter_context(optree.dict_insertion_ordered(True, namespace=NAMESPACE))


def adopt(leaves: Iterable[object]) -> bool:
    """Registers the types among `leaves` that are containers after all, and says if there were any."""
    found = False
    for cls in set(map(type, leaves)) - _settled:
        if issubclass(cls, OPAQUE):
            _settled.add(cls)
        elif (recipe := _recipe(cls)) is not None:
            found = True
            with _lock:
                if optree.register_pytree_node.get(cls, namespace=NAMESPACE) is None:
                    optree.register_pytree_node(
                        cast(Any, cls), *recipe, path_entry_type=optree.PyTreeEntry, namespace=NAMESPACE
                    )
    return found


def _recipe(cls: type) -> tuple[Flatten, Unflatten] | None:
    if issubclass(cls, BlockMask):
        return flatten_mask, unflatten_mask
    is_mapping, is_dataclass = issubclass(cls, Mapping), dataclasses.is_dataclass(cls)
    # A ModelOutput is both. Its own registration runs __post_init__, which reinterprets some values.
    if not (is_dataclass and issubclass(cls, dict)):
        if (recipe := registered_container(cls)) is not None:
            return recipe
        if (entry := optree.register_pytree_node.get(cls, namespace="torch")) is not None:
            return entry.flatten_func, entry.unflatten_func
    elif is_mapping:
        return _flatten_mapping, partial(_unflatten_mapping, cls)
    if is_dataclass:
        return _flatten_dataclass, partial(_unflatten_dataclass, cls)
    return (_flatten_mapping, partial(_unflatten_mapping, cls)) if is_mapping else None


OPTIONAL = {"fshard": "optional"}
"""The metadata of a field that is no part of a tree while it is None, its default.

A field that is added to one of fshard's own classes needs it, so that earlier checkpoints lack nothing.
"""


def _flatten_dataclass(value: Any) -> tuple[list[Any], tuple[str, ...], tuple[str, ...]]:
    """Returns the fields, and the attributes that `__post_init__` added, since it won't run again."""
    fields = dataclasses.fields(value)
    declared = [field.name for field in fields if hasattr(value, field.name)]
    added = [name for name in getattr(value, "__dict__", ()) if not name.startswith("__")]
    unset = {x.name for x in fields if x.metadata == OPTIONAL and getattr(value, x.name) is None}
    names = tuple(name for name in dict.fromkeys(declared + added) if name not in unset)
    return [getattr(value, name) for name in names], names, names


def _unflatten_dataclass(cls: type, names: tuple[str, ...], children: Iterable[Any]) -> object:
    value: object = object.__new__(cls)
    for name, child in zip(names, children, strict=True):
        object.__setattr__(value, name, child)
    return value


def with_items(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """Returns a mapping of the same class as `mapping` that holds `items`."""
    return _build_mapping(type(mapping), _settings(mapping), items)


def _settings(mapping: Mapping[Any, Any]) -> dict[str, object]:
    """Returns what to set on a rebuilt mapping: public scalars, and attributes its items don't decide."""
    attributes = {
        name: value
        for name, value in getattr(mapping, "__dict__", {}).items()
        if name not in _TOKEN_OFFSETS and name not in mapping.keys()  # noqa: SIM118
    }
    settings: dict[str, object] = {
        k: v for k, v in attributes.items() if isinstance(v, SCALARS) and not k.startswith("_")
    }
    if isinstance(mapping, defaultdict):
        settings["default_factory"] = mapping.default_factory
    if isinstance(mapping, UserDict):
        attributes.pop("data", None)
    if others := [name for name in attributes if name not in settings]:
        rebuilt = getattr(_construct(type(mapping), dict(mapping)), "__dict__", {})
        for name in others:
            if name not in rebuilt or not _same(attributes[name], rebuilt[name]):
                settings[name] = _setting(mapping, name, attributes[name])
    return settings


def _setting(mapping: Mapping[Any, Any], name: str, value: object) -> object:
    if holds_tensor(value):
        raise TraceError(
            f"A {type(mapping).__name__} keeps a tensor in its attribute {name}, but a mapping is taken "
            "apart by its items. Store it under a key, or use a dataclass."
        )
    # A copy, so that the structure no longer equals a later one once the original has changed.
    return copy.copy(value) if type(value) in (list, dict, set) else value


def _same(first: Any, second: Any, depth: int = 8) -> bool:
    """Returns whether they hold the very same objects, or equal scalars, in the same way."""
    if first is second or type(first) is not type(second) or not depth or isinstance(first, OPAQUE):
        return first is second
    if isinstance(first, (*SCALARS, set, frozenset)):
        return bool(first == second)
    if isinstance(first, Mapping):
        return _same(list(first.items()), list(second.items()), depth)
    if isinstance(first, (list, tuple)):
        return len(first) == len(second) and all(
            _same(a, b, depth - 1) for a, b in zip(first, second, strict=True)
        )
    return hasattr(first, "__dict__") and not callable(first) and _same(vars(first), vars(second), depth)


def _flatten_mapping(mapping: Mapping[Any, Any]) -> tuple[list[Any], object, tuple[Any, ...]]:
    keys = tuple(mapping.keys())
    return list(mapping.values()), (keys, _settings(mapping)), keys


def _unflatten_mapping(
    cls: type, static: tuple[tuple[Any, ...], dict[str, object]], children: Iterable[Any]
) -> object:
    keys, settings = static
    return _build_mapping(cls, settings, dict(zip(keys, children, strict=True)))


def _build_mapping(cls: type, settings: dict[str, object], items: dict[Any, Any]) -> object:
    mapping = _construct(cls, items)
    if isinstance(mapping, cls):
        for name, value in settings.items():
            object.__setattr__(mapping, name, value)
    return mapping


def _construct(cls: Any, items: dict[Any, Any]) -> object:
    """Tries the usual constructors, then fills in a bare instance, then settles for a plain dict."""
    if not dataclasses.is_dataclass(cls):
        for args, kwargs in (((dict(items),), {}), ((), items)):
            with suppress(TypeError, ValueError, AttributeError):
                mapping = cls(*args, **kwargs)
                if len(mapping) == len(items) and all(mapping.get(k) is v for k, v in items.items()):
                    return mapping
    return _fill(cls, items)


def _fill(cls: Any, items: dict[Any, Any]) -> object:
    mapping = cls.__new__(cls)
    if isinstance(mapping, UserDict):
        mapping.data = items
    elif isinstance(mapping, dict):
        for field in getattr(cls, "__dataclass_fields__", ()):
            object.__setattr__(mapping, field, None)
        for key, value in items.items():
            mapping[key] = value
    else:
        return items
    return mapping
