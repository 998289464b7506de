"""Traces the user's function over its own trees, and notes its edits to their containers."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fshard.capture.functions import PLACEHOLDER
from fshard.capture.quantized import traceable
from fshard.capture.signature import (
    Argument,
    Signature,
    StepFunction,
    is_immutable,
    is_mutable_data,
    snapshot,
)
from fshard.capture.tracer import trace
from fshard.compat.fakes import geometry_of, is_fake
from fshard.compat.tensors import innermost, storage_id
from fshard.errors import TraceError
from fshard.ir import Place
from fshard.ir.place import spread
from fshard.ir.trace import Trace
from fshard.trees import Structure, flatten_parts, one_level, refuse_opaque, tensors_in
from fshard.trees.packed import for_each_part

Address = tuple[Hashable, ...]


@dataclass(frozen=True)
class Kept:
    """Stands for the object that the caller had at this address."""

    address: Address


def _walk(
    tree: object, address: Address = ()
) -> Iterator[tuple[Address, object, dict[Hashable, Any] | None]]:
    level = one_level(tree)
    yield address, tree, level and level[0]
    for key, child in level[0].items() if level else ():
        yield from _walk(child, (*address, key))


class EditWatcher:
    def __init__(self, tree: object) -> None:
        self._before = list(_walk(tree))

    def edits(self) -> dict[Address, dict[Hashable, Any]]:
        """Returns the new children of each container that has changed."""
        edits = {}
        for address, container, old in self._before:
            level = None if old is None else one_level(container)
            if old is None or level is None:
                continue
            kept = {key for key, child in level[0].items() if key in old and old[key] is child}
            if list(level[0]) != list(old) or len(kept) != len(old):
                edits[address] = {
                    k: Kept((*address, k)) if k in kept else child for k, child in level[0].items()
                }
        return edits


def locate(tree: object, addresses: Sequence[Address]) -> dict[Address, object]:
    """Returns the tree's objects, for `replay`. It refuses to edit a container that the trace saw as two."""
    objects = {address: found for address, found, _ in _walk(tree)}
    counts = Counter(map(id, objects.values()))
    for address in addresses:
        if counts[id(objects[address])] > 1:
            raise TraceError(
                f"The step edits the {type(objects[address]).__name__} in argument "
                f"{'.'.join(map(str, address[1:]))}, which it is also given in another place. Pass a copy."
            )
    return objects


def replay(
    objects: Mapping[Address, object], addresses: Sequence[Address], edits: Sequence[Mapping[Hashable, Any]]
) -> None:
    for address, edit in zip(addresses, edits, strict=True):
        container = objects[address]
        children = {
            key: objects[child.address] if isinstance(child, Kept) else child for key, child in edit.items()
        }
        if isinstance(container, MutableSequence):
            container.clear()
            container.extend(children.values())
        elif dataclasses.is_dataclass(container):
            for key, child in children.items():
                setattr(container, str(key), child)
        elif isinstance(container, MutableMapping):
            container.clear()
            container.update(children)


@dataclass(frozen=True)
class Traced:
    """The results are those of the tree `(what fn returned, its edits to containers)`."""

    signature: Signature
    trace: Trace
    structure: Structure
    template: tuple[Any, ...]  # the tree's leaves, with None for tensors
    positions: tuple[int, ...]  # of the tensors in it
    paths: tuple[tuple[str, ...], ...]  # of each tensor, as its successor in the arguments would have it
    same: tuple[int | None, ...]  # for each tensor, the argument leaf that it is
    echoed: tuple[tuple[int, int], ...]  # a leaf of this tree and one of the call that are one Python object
    copied: tuple[int, ...]  # leaves of the template that the caller could change
    edited: tuple[Address, ...]
    in_specs: tuple[Place | None, ...]
    out_specs: tuple[Place | None, ...]


def trace_call(
    function: StepFunction, signature: Signature, items: Sequence[Any], device: torch.device
) -> Traced:
    in_specs = _in_specs(function, signature, signature.structure.unflatten(items))
    found: dict[str, Any] = {}

    def flat(fakes: list[Tensor]) -> list[Tensor]:
        filled = list(items)
        for position, fake in zip(signature.positions, fakes, strict=True):
            filled[position] = fake
        args, kwargs = tree = traceable(signature.structure.unflatten(filled))
        watcher = EditWatcher(tree)
        returned = function.fn(*args, **kwargs)
        edits = watcher.edits()
        results, structure = flatten_parts((returned, list(edits.values())))
        positions = [i for i, result in enumerate(results) if isinstance(result, Tensor)]
        paths = [_result_path(path, list(edits)) for path in structure.paths()]
        specs = _spread(function.out_specs, returned, "out_specs")
        for result, path in zip(results, paths, strict=True):
            if not isinstance(result, Tensor):
                _check_result(result, f"The result {'.'.join(path)}".strip())
        found.update(
            structure=structure,
            template=tuple(None if isinstance(result, Tensor) else result for result in results),
            positions=tuple(positions),
            paths=tuple(paths[i] for i in positions),
            same=_same([innermost(results[i]) for i in positions], fakes),
            echoed=_echoed(results, items),
            copied=tuple(i for i, result in enumerate(results) if is_mutable_data(result)),
            edited=tuple(edits),
            out_specs=tuple(specs[i] if i < len(specs) else None for i in positions),
        )
        return [results[i] for i in positions]

    statics = [item for item in items if not isinstance(item, Tensor)]
    statics += [hook for leaf in signature.leaves if leaf.hooks for hook in leaf.hooks.functions]
    roots = [function.fn, *statics]
    traced = trace(
        flat, signature.leaves, device, roots, lambda: snapshot(found["template"]), lambda: found["paths"]
    )
    return Traced(signature, traced, in_specs=in_specs, **found)


def _check_result(result: object, what: str) -> None:
    refuse_opaque(result, what)
    if isinstance(result, str) and PLACEHOLDER in result:
        raise TraceError(f"{what} is text made from a tensor that has no value yet. Return the tensor.")
    if any(map(is_fake, tensors_in(result, closures=True))):
        raise TraceError(f"{what} is a function that closes over the step's tensors. Return the tensors.")


def _result_path(path: tuple[str, ...], edited: Sequence[Address]) -> tuple[str, ...]:
    return path[1:] if path[0] == "0" else (*map(str, edited[int(path[1])][1:]), *path[2:])


def _same(results: Sequence[Tensor], fakes: Sequence[Tensor]) -> tuple[int | None, ...]:
    """Returns the argument that each result is, perhaps detached, if any. A clone of one is not.

    It passes only once: donating one result must not change another.
    """
    leaves = {(storage_id(fake), geometry_of(fake)): i for i, fake in enumerate(fakes)}
    return tuple(leaves.pop((storage_id(x), geometry_of(x)), None) for x in results)


def _echoed(results: Sequence[object], items: Sequence[object]) -> tuple[tuple[int, int], ...]:
    statics = {id(item): i for i, item in enumerate(items) if not is_immutable(item)}
    return tuple((k, statics[id(result)]) for k, result in enumerate(results) if id(result) in statics)


def _spread(specs: object, tree: object, name: str) -> list[Place | None]:
    return for_each_part(spread(specs, tree, name), tree)


def _in_specs(function: StepFunction, signature: Signature, tree: Any) -> tuple[Place | None, ...]:
    args, kwargs = tree
    arguments: dict[Argument, Any] = dict(enumerate(args)) | {
        function.argument(k): v for k, v in kwargs.items()
    }
    specs = [
        spec
        for argument, value in arguments.items()
        for spec in _spread(function.in_specs.get(argument), value, f"in_specs for {function.name(argument)}")
    ]
    return tuple(specs[position] for position in signature.positions)
