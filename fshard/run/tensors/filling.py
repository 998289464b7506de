"""Giving each leaf of `distribute` its values: from files, from rank 0's memory, or from `init`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from fshard.errors import CheckpointError
from fshard.layout import Layout
from fshard.layout.pieces import piece_of
from fshard.run.ranks.comm import Communicator
from fshard.run.ranks.together import all_or_none
from fshard.run.tensors.blocks import local_in
from fshard.run.tensors.flat_shard import Form
from fshard.run.tensors.relayout import relayout
from fshard.run.tensors.scatter import scatter
from fshard.run.tensors.shared_work import SharedWork
from fshard.run.tensors.values import form_held
from fshard.weights.defaults import Init
from fshard.weights.files import Stored
from fshard.weights.formulas import Formula
from fshard.weights.initialise import initialise
from fshard.weights.lazy import Workspace, has_unset
from fshard.weights.matching import Wanted, listed
from fshard.weights.reading import ranges_of, read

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
