"""Trace the user's function over its own trees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fshard.compat.functorch import innermost
from fshard.compat.tensors import storage_id
from fshard.compat.tracing import is_fake
from fshard.errors import TraceError
from fshard.layout import Place
from fshard.manual.specs import spread
from fshard.rewrite import rewritten
from fshard.staging.edits import Address, EditWatcher
from fshard.staging.options import Argument, Options
from fshard.staging.signature import Signature
from fshard.staging.statics import is_immutable, is_mutable_data
from fshard.trace import Trace, trace
from fshard.trace.calls import PLACEHOLDER
from fshard.trace.strided import geometry_of
from fshard.trees import Structure, flatten, refuse_opaque, tensors_in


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


def trace_call(options: Options, signature: Signature, items: Sequence[Any], device: torch.device) -> Traced:
    in_specs = _in_specs(options, signature, signature.structure.unflatten(items))
    found: dict[str, Any] = {}

    def flat(fakes: list[Tensor]) -> list[Tensor]:
        filled = list(items)
        for position, fake in zip(signature.positions, fakes, strict=True):
            filled[position] = fake
        args, kwargs = tree = signature.structure.unflatten(filled)
        watcher = EditWatcher(tree)
        returned = options.fn(*args, **kwargs)
        edits = watcher.edits()
        results, structure = flatten((returned, list(edits.values())))
        positions = [i for i, result in enumerate(results) if isinstance(result, Tensor)]
        paths = [_result_path(path, list(edits)) for path in structure.paths()]
        specs = spread(options.out_specs, returned, "out_specs")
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
    traced = rewritten(trace(flat, signature.leaves, device, [options.fn, *statics]), device)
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
    """An argument that is returned, perhaps detached, passes through. A clone of it must not.

    It passes only once: donating one result must not change another.
    """
    leaves = {(storage_id(fake), geometry_of(fake)): i for i, fake in enumerate(fakes)}
    return tuple(leaves.pop((storage_id(x), geometry_of(x)), None) for x in results)


def _echoed(results: Sequence[object], items: Sequence[object]) -> tuple[tuple[int, int], ...]:
    statics = {id(item): i for i, item in enumerate(items) if not is_immutable(item)}
    return tuple((k, statics[id(result)]) for k, result in enumerate(results) if id(result) in statics)


def _in_specs(options: Options, signature: Signature, tree: Any) -> tuple[Place | None, ...]:
    args, kwargs = tree
    arguments: dict[Argument, Any] = dict(enumerate(args)) | {
        options.argument(k): v for k, v in kwargs.items()
    }
    specs = [
        spec
        for argument, value in arguments.items()
        for spec in spread(options.in_specs.get(argument), value, f"in_specs for {options.name(argument)}")
    ]
    return tuple(specs[position] for position in signature.positions)
