"""`gather`, `to_local` and `as_dtensors`: from sharded trees to ordinary ones."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from fshard.compat.tensors import make_dtensor
from fshard.layout import Layout, from_placements, to_placements
from fshard.run.tensors.blocks import is_viewed
from fshard.run.tensors.flat_shard import FlatShard, Form
from fshard.run.tensors.relayout import copied_into
from fshard.run.tensors.values import form_held, local_held
from fshard.trees import flatten, refuse_opaque, tensors_in

T = TypeVar("T")


def _map_sharded(tree: T, what: str, change: Callable[[Tensor, Form], Tensor]) -> T:
    """Apply `change` to the sharded leaves, once the ranks are known to hold the same ones."""
    leaves, structure = flatten(tree)
    forms = {
        i: form for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and (form := form_held(leaf))
    }
    paths = structure.paths()
    for i, leaf in enumerate(leaves):
        if i in forms:
            local_held(leaf)  # a donated leaf raises before anything moves
        elif any(map(form_held, tensors_in(leaf))):
            refuse_opaque(leaf, f"In {what}, {'.'.join(paths[i]) or 'the tree'}")
    for comm in dict.fromkeys(form.comm for form in forms.values()):
        comm.host.agree(
            what, [f"{'.'.join(paths[i])}: {form}" for i, form in forms.items() if form.comm is comm]
        )
    changed = [change(leaf, forms[i]) if i in forms else leaf for i, leaf in enumerate(leaves)]
    result: T = structure.unflatten(changed)
    return result


def _moved(x: Tensor, form: Form, target: Layout) -> Tensor:
    return copied_into(local_held(x), form.shape, form.layout, target, form.comm)


def gather(tree: T) -> T:
    """The tree with whole, plain tensors, on every rank. Every rank must call it.

    Donating `tree` later leaves the result as it is.

    >>> import fshard, torch
    >>> mesh = fshard.make_mesh("cpu", dp=-1)
    >>> params = fshard.distribute({"w": torch.ones(2, 2)}, mesh, lambda node: None)
    >>> gather(params)["w"].tolist()
    [[1.0, 1.0], [1.0, 1.0]]
    """

    def whole(x: Tensor, form: Form) -> Tensor:
        return _moved(x, form, Layout.whole(form.comm.shape))

    leaves, structure = flatten(tree)
    own: T = structure.unflatten([x.detach().clone() if is_viewed(x) else x for x in leaves])
    return _map_sharded(own, "gather()", whole)


def to_local(tree: T) -> T:
    """This rank's pieces, as plain tensors that share their memory. A `FlatShard`'s is 1-D.

    >>> import fshard, torch
    >>> mesh = fshard.make_mesh("cpu", dp=-1)
    >>> params = fshard.distribute({"w": torch.ones(2, 2)}, mesh, lambda node: None)
    >>> to_local(params)
    {'w': tensor([1., 1., 1., 1.])}
    """
    leaves, structure = flatten(tree)
    result: T = structure.unflatten(
        [local_held(x) if isinstance(x, (FlatShard, DTensor)) else x for x in leaves]
    )
    return result


def as_dtensors(tree: T) -> T:
    """The tree with each `FlatShard` as a `DTensor`, split on a dimension by the unit's axes.

    Other leaves are not copied, so donating `tree` gives up their memory too.

    >>> import fshard, torch
    >>> mesh = fshard.make_mesh("cpu", dp=-1)
    >>> params = fshard.distribute({"w": torch.ones(2, 2)}, mesh, lambda node: None)
    >>> as_dtensors(params)["w"].placements
    (Shard(dim=0),)
    """

    def convert(x: Tensor, form: Form) -> Tensor:
        if form.layout.slot is None:
            return x
        placements = list(to_placements(form.layout))
        for axis in form.layout.slot.segment.over if form.shape else ():
            placements[axis] = Shard(0)
        target = from_placements(form.shape, tuple(placements), form.comm.shape)
        result = make_dtensor(_moved(x, form, target), form.comm.mesh, tuple(placements), form.shape)
        return result.requires_grad_(x.requires_grad)

    return _map_sharded(tree, "as_dtensors()", convert)
