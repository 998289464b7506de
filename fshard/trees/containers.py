"""Teaches optree the containers that nobody registered: dataclasses and mappings of any class."""

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from threading import Lock
from typing import Any, cast

import optree

from fshard.compat.registry import Flatten, Unflatten, registered_container
from fshard.trees.mappings import OPAQUE, SCALARS, flatten_mapping, unflatten_mapping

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
    is_mapping, is_dataclass = issubclass(cls, Mapping), dataclasses.is_dataclass(cls)
    # A ModelOutput is both. Its own registration runs __post_init__, which reinterprets some values.
    if not (is_dataclass and issubclass(cls, dict)):
        if (recipe := registered_container(cls)) is not None:
            return recipe
        if (entry := optree.register_pytree_node.get(cls, namespace="torch")) is not None:
            return entry.flatten_func, entry.unflatten_func
    elif is_mapping:
        return flatten_mapping, partial(unflatten_mapping, cls)
    if is_dataclass:
        return _flatten_dataclass, partial(_unflatten_dataclass, cls)
    return (flatten_mapping, partial(unflatten_mapping, cls)) if is_mapping else None


def _flatten_dataclass(value: Any) -> tuple[list[Any], tuple[str, ...], tuple[str, ...]]:
    """Attributes that `__post_init__` added are children too, since it won't run again."""
    declared = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    added = [name for name in getattr(value, "__dict__", ()) if not name.startswith("__")]
    names = tuple(dict.fromkeys(declared + added))
    return [getattr(value, name) for name in names], names, names


def _unflatten_dataclass(cls: type, names: tuple[str, ...], children: Iterable[Any]) -> object:
    value: object = object.__new__(cls)
    for name, child in zip(names, children, strict=True):
        object.__setattr__(value, name, child)
    return value
