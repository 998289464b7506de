"""Takes trees apart, matches them by key, partitions them and rebuilds them."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import optree

from fshard.errors import ArgumentError
from fshard.errors.arguments import checks_arguments
from fshard.trees.containers import NAMESPACE, adopt, with_items

T = TypeVar("T")
Path = tuple[str, ...]

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_ABSENT = object()  # in `partition`, a subtree that goes wholly to the other side


@dataclass(frozen=True)
class Structure:
    """A tree without its leaves. Two are equal if their containers' types, keys and key order are."""

    spec: optree.PyTreeSpec

    @property
    def num_leaves(self) -> int:
        return self.spec.num_leaves

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        return self.spec.unflatten(leaves)

    def paths(self) -> list[Path]:
        """Returns each leaf's field names, keys and indices, from the root down."""
        return _paths(self.spec, ())

    def containers(self) -> Iterator[tuple[Path, type, int]]:
        """Yields each container's path, class and length."""
        return _containers(self.spec, ())

    def describe(self) -> str:
        """Returns text that is the same for equal structures in every process."""
        return without_addresses(_describe(self.spec))


def without_addresses(text: str) -> str:
    """Returns a `repr` without the memory addresses, which differ between processes."""
    return _ADDRESS.sub("", text)


def flatten(tree: object, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """Returns the leaves of `tree` in order, and what is needed to rebuild it.

    >>> leaves, structure = flatten({"b": 1, "a": (2, None)})
    >>> leaves, structure.paths()
    ([1, 2, None], [('b',), ('a', '0'), ('a', '1')])
    """
    while True:
        leaves, spec = optree.tree_flatten(cast(Any, tree), is_leaf, none_is_leaf=True, namespace=NAMESPACE)
        if not adopt(leaves if is_leaf is None else [leaf for leaf in leaves if not is_leaf(leaf)]):
            return leaves, Structure(spec)


def one_level(tree: object) -> tuple[dict[Hashable, Any], Structure] | None:
    """Returns the children of a container by key, and the structure that rebuilds it. `None` for a leaf."""
    children, structure = flatten(tree, lambda node: node is not tree)
    if structure.spec.is_leaf():
        return None
    return dict(zip(_keys(structure.spec), children, strict=True)), structure


def tree_leaves(tree: object) -> list[Any]:
    """Returns the leaves that `tree_map` visits: all but `None`.

    >>> tree_leaves({"a": 1, "b": [None, 2]})
    [1, 2]
    """
    return [leaf for leaf in flatten(tree)[0] if leaf is not None]


def tree_map(fn: Callable[..., Any], tree: T, *rest: object) -> T:
    """Applies `fn` to each leaf of `tree`, and what `rest` hold under the same keys. `None` stays `None`.

    >>> tree_map(lambda x, y: x + y, {"a": 1, "b": 2, "c": None}, {"c": 0, "b": 20, "a": 10})
    {'a': 11, 'b': 22, 'c': None}
    """
    leaves, structure = flatten(tree)
    rows = zip(leaves, *(leaves_like(structure, other) for other in rest), strict=True)
    return cast(T, structure.unflatten([None if row[0] is None else fn(*row) for row in rows]))


def leaves_like(structure: Structure, tree: object) -> list[Any]:
    """Returns what `tree` holds at each leaf of `structure`, by key. A `None` covers a whole subtree."""
    leaves, own = flatten(tree)
    return leaves if own == structure else _match(structure.spec, tree, ())


def broadcast_prefix(prefix: object, tree: object, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """Returns, for each leaf of `tree`, the leaf of `prefix` at or above it.

    >>> broadcast_prefix({"a": "x", "b": None}, {"b": 0, "a": [1, 2]})
    [None, 'x', 'x']
    """

    def spread(above: object, spec: optree.PyTreeSpec, path: Path) -> list[Any]:
        level = None if is_leaf is not None and above is not None and is_leaf(above) else one_level(above)
        if level is None:
            return [above] * spec.num_leaves
        if spec.is_leaf():
            raise ArgumentError(f"At {_where(path)}, the prefix has a container where the tree has a leaf.")
        return [
            leaf
            for key, child in _paired(spec, level[0], path, "the prefix")
            for leaf in spread(level[0][key], child, (*path, str(key)))
        ]

    return spread(prefix, flatten(tree)[1].spec, ())


def _keys(spec: optree.PyTreeSpec) -> list[Hashable]:
    if spec.kind == optree.PyTreeKind.NAMEDTUPLE:
        return list(optree.namedtuple_fields(cast(Any, spec.type)))
    if spec.kind == optree.PyTreeKind.STRUCTSEQUENCE:
        return list(optree.structseq_fields(cast(Any, spec.type)))
    return spec.entries()


def _branches(spec: optree.PyTreeSpec) -> Iterable[tuple[Hashable, optree.PyTreeSpec]]:
    return zip(_keys(spec), spec.children(), strict=True)


def _paths(spec: optree.PyTreeSpec, path: Path) -> list[Path]:
    if spec.is_leaf():
        return [path]
    return [found for key, child in _branches(spec) for found in _paths(child, (*path, str(key)))]


def _containers(spec: optree.PyTreeSpec, path: Path) -> Iterator[tuple[Path, type, int]]:
    if spec.type is not None:
        yield path, spec.type, spec.num_children
        for key, child in _branches(spec):
            yield from _containers(child, (*path, str(key)))


def _describe(spec: optree.PyTreeSpec) -> str:
    if spec.type is None:
        return "*"
    inside = ", ".join(f"{key!r}: {_describe(child)}" for key, child in _branches(spec))
    return f"{spec.type.__qualname__}({inside})"


def _match(spec: optree.PyTreeSpec, tree: object, path: Path) -> list[Any]:
    if spec.is_leaf() or tree is None:
        return [tree] * spec.num_leaves
    level = one_level(tree)
    if level is None:
        raise ArgumentError(f"At {_where(path)}, one tree has a container where the other has a leaf.")
    return [
        leaf
        for key, child in _paired(spec, level[0], path, "the other tree")
        for leaf in _match(child, level[0][key], (*path, str(key)))
    ]


def _paired(
    spec: optree.PyTreeSpec, children: dict[Hashable, Any], path: Path, owner: str
) -> list[tuple[Hashable, optree.PyTreeSpec]]:
    """Returns the branches of `spec`, or raises if `children` has other keys."""
    branches = dict(_branches(spec))
    if branches.keys() != children.keys():
        missing = [key for key in branches if key not in children]
        extra = [key for key in children if key not in branches]
        faults = [f"{verb} {keys}" for verb, keys in (("lacks", missing), ("has extra", extra)) if keys]
        raise ArgumentError(f"At {_where(path)}, {owner} {' and '.join(faults)}.")
    return list(branches.items())


def _where(path: Path) -> str:
    return ".".join(path) or "the root"


@checks_arguments()
def partition(tree: T, predicate: Callable[[str, Any], bool]) -> tuple[T, T]:
    """Splits a tree into the leaves for which `predicate(dotted_path, leaf)` holds, and the others.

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


@checks_arguments()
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
        raise ArgumentError(f"The trees can't be combined: they differ at {_where(path)}.")
    joined = {key: _join([children.get(key) for children, _ in levels], (*path, str(key))) for key in keys}
    return _rebuild(nodes[0], levels[0][1], joined)


def _is_open(node: object) -> bool:
    """Returns whether keys can be added and removed."""
    return isinstance(node, Mapping)


def _rebuild(node: Any, structure: Structure, children: dict[Any, Any]) -> object:
    return with_items(node, children) if _is_open(node) else structure.unflatten(children.values())
