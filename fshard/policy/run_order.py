"""Finds the order in which a model's parts run, without running it, from the bytecode of each `forward`.

A *container* is a module that holds some of the given blocks, or a list as long as one beside it that does.
A *part* is any other child of a container: a block, another module, or a parameter.
"""

import enum
import inspect
import itertools
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import NamedTuple

from torch import nn

from fshard.compat.references import SUPER, Reference, references
from fshard.policy.paths import Parts, common_prefix, prefixes

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList)
_METADATA = frozenset(("dtype", "device", "shape", "size", "ndim", "dim", "numel", "requires_grad"))


class Evidence(enum.IntEnum):
    """What says that a part runs at some point. The strongest comes first."""

    USED = enum.auto()
    MENTIONED = enum.auto()
    REGISTERED = enum.auto()


class Visit(NamedTuple):
    """A point at which a part may run. `weight` is the parameter, if only that is read."""

    path: Parts
    evidence: Evidence
    weight: nn.Parameter | None = None


def visits_of(model: nn.Module, blocks: Collection[Parts]) -> list[Visit]:
    """Returns at least one visit to each part that has parameters, in the order of running.

    >>> model = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 1, 8), 1, nn.LayerNorm(8))
    >>> [visit.path for visit in first_visits(visits_of(model, [("layers", "0")]))]
    [('layers', '0'), ('norm',)]
    """
    containers = {path for block in blocks for path in prefixes(block)[:-1]}
    for path in list(containers):
        children = _children(model.get_submodule(".".join(path))).items()
        lists = {(*path, name): len(child) for name, child in children if isinstance(child, _LISTS)}
        lengths = {length for child, length in lists.items() if child in containers}
        containers.update(child for child in lists if lists[child] in lengths and child not in blocks)
    return _Walk(model, containers).run(())


def first_visits(visits: Collection[Visit]) -> list[Visit]:
    """Returns, for each part, the first of its visits that have the strongest evidence."""
    best: dict[Parts, tuple[int, Visit]] = {}
    for position, visit in sorted(enumerate(visits), key=lambda item: item[1].evidence):
        best.setdefault(visit.path, (position, visit))
    return [visit for _, visit in sorted(best.values(), key=lambda item: item[0])]


class _Walk:
    """Follows the references that the containers' methods make, through any method of a container."""

    def __init__(self, model: nn.Module, containers: Collection[Parts]) -> None:
        self._modules = {path: model.get_submodule(".".join(path)) for path in containers}
        self._children = {path: _children(module) for path, module in self._modules.items()}
        self._followed: dict[tuple[Parts, FunctionType], list[Visit]] = {}

    def run(self, path: Parts) -> list[Visit]:
        """Returns the visits of one call of a container or a part."""
        if path not in self._modules:
            return [Visit(path, Evidence.USED)]
        visits = self._follow(path, self._modules[path].forward)
        if not visits:
            return [visit for name in self._children[path] for visit in self.run((*path, name))]
        return self._completed(path, visits)

    def _completed(self, path: Parts, visits: list[Visit]) -> list[Visit]:
        """Adds each child that has no visit, after the sibling that was registered before it."""
        position = next(k for k, visit in enumerate(visits) if visit.path[: len(path)] == path)
        for child in ((*path, name) for name in self._children.get(path, ())):
            if any(visit.path[: len(child)] == child for visit in visits):
                visits = self._completed(child, visits)
            else:
                added = _weakened(self.run(child), Evidence.REGISTERED)
                visits = [*visits[:position], *added, *visits[position:]]
            position = 1 + max(k for k, visit in enumerate(visits) if visit.path[: len(child)] == child)
        return visits

    def _follow(self, path: Parts, method: object) -> list[Visit]:
        """Returns the visits that a method of the container at `path` makes."""
        function = _function_of(method)
        if function is None or not function.__code__.co_argcount:
            return []
        if (path, function) not in self._followed:
            self._followed[path, function] = []  # which ends a recursion
            own = (function.__code__.co_varnames[0], SUPER)
            found = (
                each for each in references(function.__code__) if each.names[0] in own and each.names[1:]
            )
            visits: list[Visit] = []
            for loop, group in itertools.groupby(found, key=lambda each: each.loop):
                body = [(self._resolve(path, function, each), each.optional) for each in group]
                visits += [v for each, _ in body for v in each] if loop is None else self._trips(body)
            self._followed[path, function] = visits
        return self._followed[path, function]

    def _resolve(self, path: Parts, function: FunctionType, reference: Reference) -> list[Visit]:
        """Returns the visits that one reference in `function` stands for."""
        root, *names = reference.names
        if root != SUPER and names[0] == function.__name__:  # a recursion
            return []
        if root == SUPER:
            visits = self._follow(path, _inherited(self._modules[path], function, names[0]))
        else:
            visits = self._reach(path, names)
        return visits if reference.used else _weakened(visits, Evidence.MENTIONED)

    def _reach(self, path: Parts, names: list[str]) -> list[Visit]:
        """Returns the visits of using these attributes of a container."""
        if not names or names[0] in ("forward", "__call__"):
            return self.run(path)
        name, *rest = names
        if name.startswith("-") and isinstance(members := self._modules[path], nn.ModuleList | nn.Sequential):
            name = str(len(members) + int(name))
        if (found := self._children[path].get(name)) is None:
            if isinstance(self._modules[path], nn.ModuleDict) and name in ("values", "items"):
                return self.run(path)
            return self._follow(path, inspect.getattr_static(self._modules[path], name, None))
        if (*path, name) in self._modules:
            return self._reach((*path, name), rest)
        while rest and isinstance(found, nn.Module) and (inner := _children(found).get(rest[0])) is not None:
            found, rest = inner, rest[1:]
        if isinstance(found, nn.Parameter):
            return [] if _METADATA.intersection(rest) else [Visit((*path, name), Evidence.USED, found)]
        if not rest or rest[0] == "forward" or isinstance(found, (*_LISTS, nn.Sequential)):
            return [Visit((*path, name), Evidence.MENTIONED if rest[:1] == ["keys"] else Evidence.USED)]
        is_method = inspect.isfunction(inspect.getattr_static(found, rest[0], None))
        return [Visit((*path, name), Evidence.USED)] if is_method and not hasattr(nn.Module, rest[0]) else []

    def _trips(self, body: list[tuple[list[Visit], bool]]) -> Iterator[Visit]:
        """Yields the visits of a loop, given each reference's, and whether a trip can skip it.

        Each trip takes one member of each of the longest lists. Whatever else can be skipped comes last,
        since it may read any trip's result.
        """
        lists = [self._members(visits) for visits, _ in body]
        trips, late = max(1, *map(len, lists)), list[Visit]()
        for trip in range(trips):
            for (visits, optional), members in zip(body, lists, strict=True):
                if len(members) == trips:
                    yield from members[trip]
                elif trip == 0 and trips > 1 and (optional or len(members) > 1):
                    late += visits
                elif trip == 0:
                    yield from visits
        yield from late

    def _members(self, visits: list[Visit]) -> list[list[Visit]]:
        """Returns the visits to each member of a list, if these are the visits of one."""
        path = common_prefix(visit.path for visit in visits)
        if not visits or not isinstance(self._modules.get(path), _LISTS):
            return []
        return [list(each) for _, each in itertools.groupby(visits, key=lambda visit: visit.path[len(path)])]


def _children(module: nn.Module) -> dict[str, nn.Module | nn.Parameter]:
    """Returns a module's own parameters, then its children that have any, under each of their names."""
    children: dict[str, nn.Module | nn.Parameter] = {}
    children.update(module.named_parameters(recurse=False, remove_duplicate=False))
    for path, _ in module.named_parameters(remove_duplicate=False):
        if (name := path.partition(".")[0]) not in children:
            children[name] = module.get_submodule(name)
    return children


def _weakened(visits: Iterable[Visit], evidence: Evidence) -> list[Visit]:
    return [visit._replace(evidence=max(visit.evidence, evidence)) for visit in visits]


def _function_of(method: object) -> FunctionType | None:
    """Returns the function that was written for a method or a property, from inside its decorators."""
    seen: set[int] = set()
    while id(method) not in seen:
        seen.add(id(method))
        if isinstance(method, MethodType):
            method = method.__func__
        elif isinstance(method, property):
            method = method.fget
        elif isinstance(method, staticmethod | classmethod):
            return None
        elif inspect.getattr_static(method, "__wrapped__", None) is not None:
            method = inspect.getattr_static(method, "__wrapped__")
        elif isinstance(method, partial):
            method = method.func
        elif isinstance(method, FunctionType) and "<locals>" in method.__qualname__:
            method = _decorated(method) or method
    return method if isinstance(method, FunctionType) else None


def _decorated(wrapper: FunctionType) -> object:
    """Returns the `forward` that a decorator's inner function closes over, if it didn't note that itself."""
    for cell in wrapper.__closure__ or ():
        try:
            if isinstance(inner := cell.cell_contents, FunctionType) and inner.__name__ == "forward":
                return inner
        except ValueError:  # an empty cell
            continue
    return None


def _inherited(module: nn.Module, function: FunctionType, name: str) -> object:
    """Returns what `super().name` is in `function`."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    classes = type(module).__mro__
    if "__class__" not in cells or (owner := cells["__class__"].cell_contents) not in classes:
        return None
    return next((vars(cls)[name] for cls in classes[classes.index(owner) + 1 :] if name in vars(cls)), None)
