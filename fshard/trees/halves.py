"""Splitting a tree in two, such as trainable and frozen parameters, and joining it again."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from fshard.errors import ArgumentError
from fshard.trees.mappings import with_items
from fshard.trees.structure import Path, Structure, one_level

T = TypeVar("T")

_ABSENT = object()


def partition(tree: T, predicate: Callable[[str, Any], bool]) -> tuple[T, T]:
    """The leaves for which `predicate(dotted_path, leaf)` holds, and the others.

    A mapping lacks the other side's keys, so that either half can go to `grad`. Containers of a
    fixed size hold `None` in their place.

    >>> partition({"base": 1, "lora": {"a": 2}}, lambda path, leaf: path.startswith("lora."))
    ({'lora': {'a': 2}}, {'base': 1})
    """

    def split(node: object, path: Path) -> tuple[object, object]:
        level = one_level(node)
        if level is None:
            matches = node is not None and predicate(".".join(path), node)
            return (node, _ABSENT) if matches else (_ABSENT, node)
        children, structure = level
        halves = {key: split(child, (*path, str(key))) for key, child in children.items()}

        def side(index: int) -> object:
            kept = {key: pair[index] for key, pair in halves.items() if pair[index] is not _ABSENT}
            if path and not kept and (children or index == 0):
                return _ABSENT
            return _rebuild(node, structure, kept if _is_open(node) else dict.fromkeys(children) | kept)

        return side(0), side(1)

    matching, other = (cast(T, None if half is _ABSENT else half) for half in split(tree, ()))
    return matching, other


def combine(*trees: T) -> T:
    """Undoes `partition`. Where several trees have a leaf, the first that is not `None` wins.

    >>> combine({"lora": {"a": 2}}, {"base": 1})
    {'lora': {'a': 2}, 'base': 1}
    """
    return cast(T, _join(list(trees), ()))


def _join(nodes: list[Any], path: Path) -> object:
    nodes = [node for node in nodes if node is not None]
    if len(nodes) < 2:
        return nodes[0] if nodes else None
    levels = [level for node in nodes if (level := one_level(node)) is not None]
    if not levels:
        return nodes[0]
    keys = dict.fromkeys(key for children, _ in levels for key in children)
    alike = all(map(_is_open, nodes)) or all(children.keys() == keys.keys() for children, _ in levels)
    if len(levels) < len(nodes) or not alike:
        raise ArgumentError(f"The trees can't be combined: they differ at {'.'.join(path) or 'the root'}.")
    joined = {key: _join([children.get(key) for children, _ in levels], (*path, str(key))) for key in keys}
    return _rebuild(nodes[0], levels[0][1], joined)


def _is_open(node: object) -> bool:
    """Whether keys can be added and removed."""
    return isinstance(node, Mapping)


def _rebuild(node: Any, structure: Structure, children: dict[Any, Any]) -> object:
    return with_items(node, children) if _is_open(node) else structure.unflatten(children.values())
