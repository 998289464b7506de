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

from fshard.errors import ArgumentError, CheckpointError
from fshard.io.init.formulas import Formula
from fshard.io.init.initialise import Init, Workspace, assign, has_unset, initialise
from fshard.io.init.sharing import SharedWork, scatter
from fshard.io.matching import Wanted, listed, match
from fshard.io.safetensors import Stored, ranges_of, read
from fshard.ir import Layout, Run, Segment
from fshard.ir.layout import piece_of
from fshard.ir.trace import Leaf, Modules
from fshard.policy import Policy, assign_parameters, modules_of
from fshard.runtime.ranks.comm import Communicator, communicator
from fshard.runtime.ranks.host import all_or_none
from fshard.runtime.tensors.blocks import empty_block, local_in
from fshard.runtime.tensors.flat_shard import Form, form_of
from fshard.runtime.tensors.relayout import relayout
from fshard.runtime.tensors.values import form_held, local_held, wrap, wrap_member
from fshard.trees import flatten, refuse_opaque

WHAT = "distribute()"


@dataclass(frozen=True)
class Target:
    """A leaf, and the memory for this rank's piece of it, flattened."""

    leaf: Wanted
    form: Form
    local: Tensor


def fill_from_files(targets: Sequence[Target], stored: Mapping[int, Stored], comm: Communicator) -> None:
    with all_or_none(comm.host, WHAT):
        for index, source in stored.items():
            form = targets[index].form
            read(targets[index].local, source, ranges_of(form.shape, form.layout, comm.coords))


def fill_from_memory(target: Target) -> None:
    x = target.leaf.tensor
    if form_held(x) is None:
        scatter(target.local, x, target.form, f"{WHAT} of {target.leaf.names[0]}")
    else:
        target.local.copy_(local_in(x, target.form).reshape(-1))


def fill_from_init(
    targets: Sequence[Target],
    blank: Collection[int],
    model: nn.Module | None,
    init: Init | None,
    seed: int,
    comm: Communicator,
) -> None:
    """Buffers that the user's `init` leaves alone get the model's own initialisation."""
    leaves, sharing = [target.leaf for target in targets], SharedWork(comm, WHAT)
    with all_or_none(comm.host, WHAT) as check:

        def store(index: int, whole: Tensor) -> None:
            targets[index].local.copy_(piece_of(whole, targets[index].form.layout, comm.coords))

        def fetch(index: int, formula: Formula | None) -> Tensor | Formula:
            form, local = targets[index].form, targets[index].local
            reading = f"an init that reads {leaves[index].names[0]}"
            if sharing.in_step(f"{reading} as {formula and formula.key}") and formula:
                return formula
            if formula:
                formula.write(local, ranges_of(form.shape, form.layout, comm.coords))
            check()
            comm.host.agree(WHAT, [reading])
            whole = relayout(local, form.shape, form.layout, Layout.whole(comm.shape), comm)
            return whole.to("cpu", copy=True).view(form.shape)

        def unwritten_after(indices: Collection[int], function: Init | None) -> set[int]:
            if model is None or not indices:
                return set(indices)
            workspace = Workspace(indices, store, fetch, sharing.search, shared=comm.host.size > 1)
            with sharing.leaving_on_error():
                initialise(model, leaves, workspace, function, seed)
            formulas = sorted(workspace.formulas.items())
            pieces = [(formula, targets[index].form, targets[index].local) for index, formula in formulas]
            sharing.compute(pieces, check)
            gaps = {index for index, _ in formulas if has_unset(targets[index].local)}
            check()
            if comm.host.agree(WHAT, (), flag=bool(gaps))[0]:
                gaps = gaps.union(*comm.host.share(gaps, WHAT))
            return workspace.unwritten | gaps

        unwritten = unwritten_after(blank, init)
        if init is not None:
            buffers = {index for index in unwritten if targets[index].form.layout.slot is None}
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


T = TypeVar("T")


@overload
def distribute(
    model_or_tree: nn.Module,
    mesh: DeviceMesh,
    policy: Policy,
    *,
    data_axes: str | tuple[str, ...] | None = None,
    weights: str | os.PathLike[str] | None = None,
    init: Callable[[nn.Module], object] | None = None,
    seed: int = 0,
    strict: bool = True,
) -> dict[str, Tensor]: ...
@overload
def distribute(
    model_or_tree: T,
    mesh: DeviceMesh,
    policy: Policy,
    *,
    data_axes: str | tuple[str, ...] | None = None,
    weights: str | os.PathLike[str] | None = None,
    strict: bool = True,
) -> T: ...
def distribute(
    model_or_tree: object,
    mesh: DeviceMesh,
    policy: Policy,
    *,
    data_axes: str | tuple[str, ...] | None = None,
    weights: str | os.PathLike[str] | None = None,
    init: Callable[[nn.Module], object] | None = None,
    seed: int = 0,
    strict: bool = True,
) -> Any:
    """Parameters in new memory, laid out as `shard` wants them under the same policy.

    A module gives a dict by name, and its buffers are filled in, on the mesh's device. A leaf's values
    come from `weights`, else from rank 0's memory, else, if it is on the meta device, from `init`.
    Every rank must call it.

    Args:
        weights: A safetensors file or a Hugging Face folder. Each rank reads only its own pieces. They
            may lack adapters, the head of another architecture, and whatever a given `init` writes.
        init: Fills a module's leaves in place. It is called on each module, children first, as by
            `model.apply`. By default, the model's own initialisation.
        seed: Decides the values that `init` draws, which are the same on every mesh and policy.
        strict: Whether missing and extra weights are errors.

    >>> import fshard
    >>> model, mesh = nn.LayerNorm(2, device="meta"), fshard.make_mesh("cpu", dp=-1)
    >>> params = fshard.gather(distribute(model, mesh, lambda node: None))
    >>> {name: x.tolist() for name, x in params.items()}
    {'weight': [1.0, 1.0], 'bias': [0.0, 0.0]}
    """
    comm = communicator(mesh)
    model = model_or_tree if isinstance(model_or_tree, nn.Module) else None
    with all_or_none(comm.host, WHAT):
        if init is not None and (model is None or not callable(init)):
            raise ArgumentError("distribute's init is a function of one module, and needs the model itself.")
        if not isinstance(weights, str | os.PathLike | None):
            raise ArgumentError("distribute's weights is a path. Load a state dict into the model instead.")
        items, structure = flatten(model_or_tree if model is None else dict(model.named_parameters()))
        paths = _tensor_paths(items, structure.paths())
        leaves = [
            Leaf(0, path, tuple(items[i].shape), items[i].dtype, items[i].requires_grad)
            for i, path in paths.items()
        ]
        modules = Modules() if model is None else modules_of(model)[1]
        assignment = assign_parameters(leaves, modules, comm.shape, policy, data_axes)
        forms = [
            form_of(x.shape, x.dtype, layout, comm)
            for x, layout in zip(leaves, assignment.inputs, strict=True)
        ]
        results = _allocate(forms, assignment.roles, leaves)
        parameters = [
            Target(Wanted((leaf.path, *modules.aliases.get(k, ())), items[i]), form, local_held(new).view(-1))
            for k, (i, leaf, form, new) in enumerate(zip(paths, leaves, forms, results, strict=True))
        ]
        buffers = [] if model is None else _buffers(model, comm)
        targets = [*parameters, *buffers]
        stored = {}
        if weights is not None:
            wanted, lenient = [target.leaf for target in targets], init is not None or not strict
            stored = match(
                Path(weights).expanduser(), wanted, model, allow_missing=lenient, allow_extra=not strict
            )

    lines = [_describe(target, index in stored) for index, target in enumerate(targets)]
    comm.host.agree(WHAT, [*lines, f"seed={seed}", f"{'no' if init is None else 'an'} init"])
    absent = {index for index, target in enumerate(targets) if target.leaf.tensor.is_meta}
    blank = comm.host.share(absent, WHAT)[0] - stored.keys()
    fill_from_files(targets, stored, comm)
    for index, target in enumerate(targets):
        if index not in stored and index not in blank:
            fill_from_memory(target)
    fill_from_init(
        targets, {index for index in blank if targets[index].leaf.tensor.numel()}, model, init, seed, comm
    )

    if model is not None:
        for buffer in buffers:
            assign(model, buffer.leaf.names, buffer.local.view(buffer.form.shape))
    for i, result in zip(paths, results, strict=True):
        items[i] = result
    return structure.unflatten(items)


def _tensor_paths(items: Sequence[object], paths: Sequence[tuple[str, ...]]) -> dict[int, tuple[str, ...]]:
    for item, path in zip(items, paths, strict=True):
        if isinstance(item, Tensor):
            local_held(item)  # a donated leaf raises before anything moves
        else:
            refuse_opaque(item, f"distribute's leaf {'.'.join(path)}".rstrip())
    return {i: path for i, path in enumerate(paths) if isinstance(items[i], Tensor)}


def _allocate(forms: Sequence[Form], roles: Sequence[str | None], leaves: Sequence[Leaf]) -> list[Tensor]:
    """The tensors to fill. Those of one segment and role share a buffer."""
    groups: defaultdict[tuple[Segment, str | None], dict[int, int]] = defaultdict(dict)
    made: dict[int, Tensor] = {}
    for k, (form, role, leaf) in enumerate(zip(forms, roles, leaves, strict=True)):
        if (slot := form.layout.slot) is not None:
            groups[slot.segment, role][k] = slot.index
        else:
            made[k] = wrap(
                torch.zeros(form.shape, dtype=form.dtype, device=form.comm.device), form, leaf.requires_grad
            )
    for (segment, _), members in groups.items():
        run = Run(segment, min(members.values()), max(members.values()) + 1)
        block = empty_block(run, [forms[k] for k in members])
        made |= {k: wrap_member(block, forms[k], leaves[k].requires_grad) for k in members}
    return [made[k] for k in range(len(forms))]


def _buffers(model: nn.Module, comm: Communicator) -> list[Target]:
    names: dict[Tensor, list[str]] = {}
    for name, x in model.named_buffers(remove_duplicate=False):
        names.setdefault(x, []).append(name)
    saved = model.state_dict(keep_vars=True).keys() if names else ()
    return [
        Target(
            Wanted(tuple(aliases), x, any(name in saved for name in aliases)),
            form_of(tuple(x.shape), x.dtype, Layout.whole(comm.shape), comm),
            torch.empty(x.numel(), dtype=x.dtype, device=comm.device),
        )
        for x, aliases in names.items()
    ]


def _describe(target: Target, from_file: bool) -> str:
    """What the ranks must agree on about one leaf."""
    x, slot = target.leaf.tensor, target.form.layout.slot
    source = "the weights" if from_file else form_held(x) or "a plain tensor"
    place = (
        f" in a {slot.segment.kind} buffer that starts with {slot.segment.members[0].path}" if slot else ""
    )
    label = " that requires grad" * x.requires_grad
    return f"{target.leaf.names[0]}: {target.form}{label}{place}, from {source}"
