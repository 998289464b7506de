"""Everything about a call that its trace depends on."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fshard.layout import spell
from fshard.staging.options import Argument, Options
from fshard.staging.statics import snapshot, spell_static
from fshard.staging.strides import traced_strides
from fshard.trace import Leaf
from fshard.trees import Structure, refuse_opaque

MODES = "(grad mode, autocast, default dtype, attention kernels)"


def ambient_modes(device: str) -> tuple[Hashable, ...]:
    """The global switches that change what a function traces to."""
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    attention = torch.backends.cuda
    kernels = (
        attention.flash_sdp_enabled(),
        attention.mem_efficient_sdp_enabled(),
        attention.cudnn_sdp_enabled(),
    )
    return torch.is_grad_enabled(), autocast, torch.get_default_dtype(), kernels


@dataclass(frozen=True)
class Signature:
    """A call as `(args, kwargs)`, flattened. Plain and sharded tensors have the same one."""

    structure: Structure
    positions: tuple[int, ...]  # of the tensors among the tree's leaves
    leaves: tuple[Leaf, ...]
    statics: tuple[Hashable, ...]
    modes: tuple[Hashable, ...]
    facts: dict[str, str] = field(compare=False)  # the same in words, by the name of each leaf

    @staticmethod
    def of(
        items: Sequence[Any],
        structure: Structure,
        options: Options,
        device: str,
        written: Collection[int] = (),
    ) -> "Signature":
        """`written` are the leaves that the step is known to change in place."""
        leaves: list[Leaf] = []
        positions, statics, facts = [], [], {}
        for position, (item, (side, key, *keys)) in enumerate(zip(items, structure.paths(), strict=True)):
            argument: Argument = int(key) if side == "0" else options.argument(key)
            name = options.name(argument, tuple(keys))
            if isinstance(item, Tensor):
                positions.append(position)
                # Parameters are stored contiguous, however they first arrive.
                strides = None if argument in options.params else traced_strides(item, len(leaves) in written)
                leaf = Leaf(argument, tuple(keys), tuple(item.shape), item.dtype, item.requires_grad, strides)
                leaves.append(leaf)
                facts[name] = _spell_leaf(leaf)
            else:
                refuse_opaque(item, f"The argument {name}")
                statics.append(snapshot(item))
                facts[name] = spell_static(item)
        modes = ambient_modes(device)
        facts[MODES] = str(modes)
        facts["the containers"] = structure.describe()
        return Signature(structure, tuple(positions), tuple(leaves), tuple(statics), modes, facts)


def _spell_leaf(leaf: Leaf) -> str:
    strides = f" with strides {leaf.strides}" if leaf.strides else ""
    return spell(leaf.shape, leaf.dtype) + strides + " that requires grad" * leaf.requires_grad
