"""A tree as named leaves, with the names that `torch.distributed.checkpoint` would give them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fshard.checkpoint.index import Item
from fshard.errors import CheckpointError
from fshard.layout import spell
from fshard.run.tensors.flat_shard import FlatShard, Form
from fshard.run.tensors.values import form_held
from fshard.trees import Path, Structure, flatten, holds_tensor, one_level


@dataclass(frozen=True)
class Leaf:
    path: Path
    value: Any
    form: Form | None  # None for a plain tensor, or a Python value

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def item(self) -> Item:
        """Its entry in an index, with no records yet."""
        if isinstance(self.value, Tensor):
            return Item(self.path, self.value.dtype, tuple(self.value.shape))
        return Item(self.path, None, ())

    def __str__(self) -> str:
        return f"{self.name}: {self.form or describe(self.item)}"


def describe(item: Item) -> str:
    return "a Python value" if item.dtype is None else spell(item.shape, item.dtype)


def named_leaves(tree: object) -> tuple[list[Leaf], Structure]:
    values, structure = flatten(tree, _is_plain_sequence)
    leaves: dict[str, Leaf] = {}
    for path, value in zip(structure.paths(), values, strict=True):
        name = ".".join(path)
        if name in leaves:
            raise CheckpointError(f"Two leaves of the tree are both named {name}. Rename one of their keys.")
        if not isinstance(value, Tensor) and holds_tensor(value):
            raise CheckpointError(
                f"{name or 'The tree'} is a {type(value).__name__} that holds tensors. "
                "Use its state_dict(), or a dict."
            )
        leaves[name] = Leaf(path, value, _checked_form(name, value) if isinstance(value, Tensor) else None)
    return list(leaves.values()), structure


def _is_plain_sequence(node: Any) -> bool:
    """A list or tuple of Python values is one leaf, so its length needn't be known before loading it."""
    return type(node) in (list, tuple) and all(
        type(child) in (int, float, str)
        or _is_plain_sequence(child)
        or not (isinstance(child, Tensor) or one_level(child))
        for child in node
    )


def _checked_form(name: str, x: Tensor) -> Form | None:
    if not isinstance(x, FlatShard | DTensor) and type(x) not in (Tensor, torch.nn.Parameter):
        raise CheckpointError(f"{name} is a {type(x).__name__}. Convert it to a plain tensor.")
    if x.layout != torch.strided or x.is_quantized or x.is_nested:
        raise CheckpointError(f"{name} is sparse, quantized or nested. Convert it to a dense tensor.")
    form = form_held(x)
    if form is not None and form.layout.pending_axes:
        raise CheckpointError(f"{name} is {form}, with a reduction pending. Redistribute it first.")
    return form
