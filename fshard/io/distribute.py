"""`distribute`: lays parameters out as a policy says, with values from files, from rank 0 or from `init`."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fshard.compat.hooks import share_hooks
from fshard.errors import ArgumentError, CheckpointError, listed
from fshard.errors.arguments import checks_arguments
from fshard.hf.adapters import restore_constants
from fshard.hf.lookup import remember
from fshard.hf.private import Init
from fshard.hf.weights import kept_dtypes
from fshard.io.init.expressions import InitExpr
from fshard.io.init.initialise import Workspace, assign, has_unset, initialise
from fshard.io.init.sharing import SharedWork, scatter
from fshard.io.matching import Leniency, ModelLeaf, match, untie_as_stored
from fshard.io.safetensors import StoredTensor, ranges_of, read
from fshard.ir import Layout, Run, Segment
from fshard.ir.layout import piece_of
from fshard.ir.trace import Leaf, Modules, PackedWeight
from fshard.policy import Policy, assign_parameters, modules_of
from fshard.runtime.ranks.comm import Communicator, communicator
from fshard.runtime.ranks.control import all_or_none
from fshard.runtime.tensors.buffers import zeroed_buffer
from fshard.runtime.tensors.flat_shard import TensorSpec, make_spec
from fshard.runtime.tensors.relayout import relayout
from fshard.runtime.tensors.values import local_held, local_in, spec_held, wrap, wrap_member
from fshard.trees import flatten_parts, four_bit, refuse_opaque
from fshard.trees.packed import is_packed, rebuilt, wrappers_of

T = TypeVar("T")
_Path = str | os.PathLike[str]

_WHAT = "distribute()"


@dataclass(frozen=True)
class _Destination:
    """A leaf, and the memory for this rank's piece of it, flattened."""

    leaf: ModelLeaf
    spec: TensorSpec
    local: Tensor


@overload
def distribute(
    model_or_tree: nn.Module,
    mesh: DeviceMesh,
    policy: Policy,
    *,
    data_axes: str | tuple[str, ...] | None = None,
    weights: _Path | Sequence[_Path] | None = None,
    init: Callable[[nn.Module], object] | None = None,
    seed: int = 0,
    strict: bool = True,
    release: bool = False,
) -> dict[str, Tensor]: ...
@overload
def distribute(
    model_or_tree: T,
    mesh: DeviceMesh,
    policy: Policy,
    *,
    data_axes: str | tuple[str, ...] | None = None,
    weights: _Path | Sequence[_Path] | None = None,
    strict: bool = True,
) -> T: ...
@checks_arguments()
def distribute(
    model_or_tree: object,
    mesh: DeviceMesh,
    policy: Policy,
    *,
    data_axes: str | tuple[str, ...] | None = None,
    weights: _Path | Sequence[_Path] | None = None,
    init: Callable[[nn.Module], object] | None = None,
    seed: int = 0,
    strict: bool = True,
    release: bool = False,
) -> Any:
    """Returns parameters in new memory, laid out as `shard` wants them under the same policy.

    A module gives a dict by name, and its buffers are filled in, on the mesh's device. A leaf's values
    come from `weights`, else from rank 0's memory, else, if it is on the meta device, from `init`.
    A quantized weight comes from memory, and stays packed. Every rank must call it.

    Args:
        weights: A file or a folder as transformers or PEFT saves it, or a list of them in which a later one
            wins. Each rank reads only its own pieces. They may lack adapters, the head of another
            architecture, and whatever a given `init` writes.
        init: Fills a module's leaves in place. It is called on each module, children first, as by
            `model.apply`. By default, the model's own initialisation.
        seed: Decides the values that `init` draws, which are the same on every mesh and policy.
        strict: Whether missing and extra weights are errors. The rows of added tokens count as missing.
        release: Leaves the module's own parameters on the meta device, which frees a model that was loaded
            whole. Its buffers, and the ties between its parameters, stay.

    >>> import fshard
    >>> model, mesh = nn.LayerNorm(2, device="meta"), fshard.make_mesh("cpu", dp=-1)
    >>> params = fshard.gather(distribute(model, mesh, lambda node: None))
    >>> {name: x.tolist() for name, x in params.items()}
    {'weight': [1.0, 1.0], 'bias': [0.0, 0.0]}
    """
    comm = communicator(mesh)
    model = model_or_tree if isinstance(model_or_tree, nn.Module) else None
    with all_or_none(comm.control, _WHAT):
        if init is not None and (model is None or not callable(init)):
            raise ArgumentError("distribute's init is a function of one module, and needs the model itself.")
        if release and model is None:
            raise ArgumentError(
                "distribute's release frees a module's parameters, and needs the model itself."
            )
        files = _paths_in(weights)
        if files and model is not None:
            untie_as_stored(files, model)
        items, structure = flatten_parts(model_or_tree if model is None else dict(model.named_parameters()))
        paths = _tensor_paths(items, structure.paths())
        modules = Modules() if model is None else modules_of(model)[1]
        packed = [x and PackedWeight(".".join(x[0]), x[1]) for x in wrappers_of(items, structure)]
        wanted = [
            ModelLeaf((".".join(path), *modules.aliases.get(k, ())), items[i], part_of=packed[i])
            for k, (i, path) in enumerate(paths.items())
        ]
        if model is not None:
            wanted += _buffers(model)
            restore_constants(model)
        leniency = Leniency(missing=init is not None or not strict, extra=not strict, base=init is not None)
        stored = match(files, wanted, model, leniency, comm.control.index, comm.control.size) if files else {}
        kept = {} if model is None else kept_dtypes(model, {k: wanted[k].names[0] for k in stored})
        dtypes = [kept.get(k, leaf.tensor.dtype) for k, leaf in enumerate(wanted)]
        leaves = [
            Leaf(0, path, tuple(items[i].shape), dtypes[k], items[i].requires_grad, part_of=packed[i])
            for k, (i, path) in enumerate(paths.items())
        ]
        assignment = assign_parameters(leaves, modules, comm.shape, policy, data_axes)
        layouts = [*assignment.inputs, *[Layout.whole(comm.shape)] * (len(wanted) - len(leaves))]
        specs = [
            make_spec(tuple(leaf.tensor.shape), dtype, layout, comm)
            for leaf, dtype, layout in zip(wanted, dtypes, layouts, strict=True)
        ]
        results = _allocate(specs[: len(leaves)], assignment.roles, leaves)
        memory = [*map(local_held, results)]
        memory += [torch.empty(x.shape, dtype=x.dtype, device=comm.device) for x in specs[len(leaves) :]]
        targets = [*map(_Destination, wanted, specs, (x.view(-1) for x in memory))]

    lines = [_describe(target, index in stored) for index, target in enumerate(targets)]
    lines += [item for item, weight in zip(items, packed, strict=True) if weight and isinstance(item, str)]
    comm.control.agree(_WHAT, [*lines, f"seed={seed}", f"{'no' if init is None else 'an'} init"])
    absent = {index for index, target in enumerate(targets) if target.leaf.tensor.is_meta}
    unset = comm.control.share(absent, _WHAT)[0]
    if empty := [weight.path for index in sorted(unset) if (weight := wanted[index].part_of)]:
        raise CheckpointError(
            f"These quantized weights are on the meta device: {listed(list(dict.fromkeys(empty)), 3)}. They "
            "get their values from rank 0's memory, and not from weights= or init. Load the model there."
        )
    grown = {index for index in stored if stored[index].shape != specs[index].shape}
    lacking = {index for index in range(len(targets)) if index not in stored or index in grown}
    for index in sorted(lacking - unset):
        _fill_from_memory(targets[index])
    _fill_from_files(targets, {index: stored[index] for index in stored if index not in grown}, comm)
    if grown:  # a table's stored rows go over its initial values, before `init` reads them for another leaf
        _fill_from_init(targets, grown & unset, model, init, seed, comm)
        _fill_from_files(targets, {index: stored[index] for index in sorted(grown)}, comm)
    unset = {index for index in unset - stored.keys() if wanted[index].tensor.numel()}
    _fill_from_init(targets, unset, model, init, seed, comm)

    if model is not None:
        for buffer in targets[len(leaves) :]:
            assign(model, buffer.leaf.names, buffer.local.view(buffer.spec.shape))
        remember(model)
        if release:
            _release(model)
    for i, result in zip(paths, results, strict=True):
        share_hooks(result, items[i])
        items[i] = result
    return structure.unflatten(items)


def _paths_in(weights: object) -> list[Path]:
    if weights is None:
        return []
    paths: Sequence[Any] = weights if isinstance(weights, list | tuple) else [weights]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise ArgumentError(
            "distribute's weights is a path, or a list of them. Load a state dict into the model instead."
        )
    return [Path(path).expanduser() for path in paths]


def _tensor_paths(items: Sequence[object], paths: Sequence[tuple[str, ...]]) -> dict[int, tuple[str, ...]]:
    for item, path in zip(items, paths, strict=True):
        if isinstance(item, Tensor):
            local_held(item)  # a donated leaf raises before anything moves
        else:
            refuse_opaque(item, f"distribute's leaf {'.'.join(path)}".rstrip())
    return {i: path for i, path in enumerate(paths) if isinstance(items[i], Tensor)}


def _allocate(
    specs: Sequence[TensorSpec], roles: Sequence[str | None], leaves: Sequence[Leaf]
) -> list[Tensor]:
    """Returns the tensors to fill. Those of one segment and role share a buffer."""
    groups: defaultdict[tuple[Segment, str | None], dict[int, int]] = defaultdict(dict)
    made: dict[int, Tensor] = {}
    for k, (spec, role, leaf) in enumerate(zip(specs, roles, leaves, strict=True)):
        if (slot := spec.layout.slot) is not None:
            groups[slot.segment, role][k] = slot.index
        else:
            made[k] = wrap(
                torch.zeros(spec.shape, dtype=spec.dtype, device=spec.comm.device), spec, leaf.requires_grad
            )
    for (segment, _), members in groups.items():
        run = Run(segment, min(members.values()), max(members.values()) + 1)
        buffer = zeroed_buffer(run, [specs[k] for k in members])
        made |= {k: wrap_member(buffer, specs[k], leaves[k].requires_grad) for k in members}
    return [made[k] for k in range(len(specs))]


def _buffers(model: nn.Module) -> list[ModelLeaf]:
    names: dict[Tensor, list[str]] = {}
    for name, x in model.named_buffers(remove_duplicate=False):
        names.setdefault(x, []).append(name)
    saved = model.state_dict(keep_vars=True).keys() if names else ()
    return [ModelLeaf(tuple(each), x, any(name in saved for name in each)) for x, each in names.items()]


def _release(model: nn.Module) -> None:
    """Puts a parameter on the meta device in the place of each of the model's."""
    shells = {id(x): _without_data(x) for x in model.parameters()}
    for module in model.modules():
        for name, x in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, shells[id(x)])
            four_bit.note_weight(module, shells[id(x)])


def _without_data(x: Tensor) -> Tensor:
    def emptied(part: Tensor) -> Tensor:
        is_read = is_packed(x) and not part.ndim  # by bitsandbytes, for the model's `state_dict`
        return part.clone() if is_read else torch.empty(part.shape, dtype=part.dtype, device="meta")

    items, structure = flatten_parts(x)
    shell: Tensor = rebuilt(structure.unflatten([emptied(p) if isinstance(p, Tensor) else p for p in items]))
    return shell if isinstance(shell, nn.Parameter) else nn.Parameter(shell, x.requires_grad)


def _describe(target: _Destination, from_file: bool) -> str:
    """Returns what the ranks must agree on about one leaf."""
    x, slot = target.leaf.tensor, target.spec.layout.slot
    source = "the weights" if from_file else spec_held(x) or "a plain tensor"
    place = (
        f" in a {slot.segment.kind} buffer that starts with {slot.segment.members[0].path}" if slot else ""
    )
    label = " that requires grad" * x.requires_grad
    return f"{target.leaf.names[0]}: {target.spec}{label}{place}, from {source}"


def _fill_from_files(
    targets: Sequence[_Destination], stored: Mapping[int, StoredTensor], comm: Communicator
) -> None:
    with all_or_none(comm.control, _WHAT):
        for index, source in stored.items():
            spec, local = targets[index].spec, targets[index].local
            ranges = ranges_of(spec.shape, spec.layout, comm.coords)
            if source.shape != spec.shape:  # the first rows of a table that has grown
                ranges = [(start, min(stop, source.numel)) for start, stop in ranges if start < source.numel]
                local = local[: sum(stop - start for start, stop in ranges)]
            read(local, source, ranges)


def _fill_from_memory(target: _Destination) -> None:
    x = target.leaf.tensor
    if spec_held(x) is None:
        scatter(
            target.local, x.detach().to(target.spec.dtype), target.spec, f"{_WHAT} of {target.leaf.names[0]}"
        )
    else:
        target.local.copy_(local_in(x, target.spec).reshape(-1))


def _fill_from_init(
    targets: Sequence[_Destination],
    unset: Collection[int],
    model: nn.Module | None,
    init: Init | None,
    seed: int,
    comm: Communicator,
) -> None:
    """Initialises the `unset` leaves. Buffers that the user's `init` leaves alone get the model's own."""
    leaves, sharing = [target.leaf for target in targets], SharedWork(comm, _WHAT)
    with all_or_none(comm.control, _WHAT) as check:

        def store(index: int, whole: Tensor) -> None:
            targets[index].local.copy_(piece_of(whole, targets[index].spec.layout, comm.coords))

        def fetch(index: int, expr: InitExpr | None) -> Tensor | InitExpr:
            spec, local = targets[index].spec, targets[index].local
            reading = f"an init that reads {leaves[index].names[0]}"
            if sharing.agreed(f"{reading} as {expr and expr.key}") and expr:
                return expr
            if expr:
                expr.write(local, ranges_of(spec.shape, spec.layout, comm.coords))
            check()
            comm.control.agree(_WHAT, [reading])
            whole = relayout(local, spec.shape, spec.layout, Layout.whole(comm.shape), comm)
            return whole.to("cpu", leaves[index].tensor.dtype, copy=True).view(spec.shape)

        def unwritten_after(indices: Collection[int], function: Init | None) -> set[int]:
            if model is None or not indices:
                return set(indices)
            workspace = Workspace(indices, store, fetch, sharing.search, shared=comm.control.size > 1)
            with sharing.leaving_on_error():
                initialise(model, leaves, workspace, function, seed)
            exprs = sorted(workspace.exprs.items())
            pieces = [(expr, targets[index].spec, targets[index].local) for index, expr in exprs]
            sharing.compute(pieces, check)
            gaps = {index for index, _ in exprs if has_unset(targets[index].local)}
            check()
            if comm.control.agree(_WHAT, (), flag=bool(gaps))[0]:
                gaps = gaps.union(*comm.control.share(gaps, _WHAT))
            return workspace.unwritten | gaps

        unwritten = unwritten_after(unset, init)
        if init is not None:
            buffers = {index for index in unwritten if targets[index].spec.layout.slot is None}
            unwritten = unwritten - buffers | unwritten_after(buffers, None)
        if unwritten:
            advice = (
                "Pass weights= that hold them, or give distribute the module itself."
                if model is None
                else "Pass weights= that hold them, or an init(module) that fills them in place, or give "
                "their modules a reset_parameters()."
            )
            raise CheckpointError(
                "These leaves are on the meta device, and nothing wrote all their values: "
                f"{listed([leaves[index].names[0] for index in sorted(unwritten)])}. {advice}"
            )
