"""Everything about a call that its trace depends on."""

import enum
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fshard.compat.hooks import hooks_of
from fshard.ir import spell
from fshard.ir.sizes import SYMBOLIC
from fshard.ir.trace import Leaf, PackedWeight
from fshard.trees import Structure, refuse_opaque, without_addresses
from fshard.trees.packed import wrappers_of

Strides = tuple[int, ...]
Argument = int | str
"""An argument's position, even if it is passed by name; or the name of one that has no position."""

MODES = "(grad mode, autocast, default dtype, attention kernels)"
_ATOMS = (type(None), bool, int, str, bytes, range, torch.dtype, torch.Size)
_BY_IDENTITY = (type, enum.Enum, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


def is_immutable(value: object) -> bool:
    """Returns whether any value with the same snapshot can stand in for it."""
    return type(value) in (*_ATOMS, float, complex) or isinstance(value, _BY_IDENTITY)


def is_mutable_data(value: object) -> bool:
    """Returns whether it is a set or an array, of which each call must return a copy of its own."""
    return isinstance(value, (set, bytearray)) or hasattr(value, "__array_interface__")


def snapshot(value: object, depth: int = 6) -> Hashable:
    """Returns a key that differs when the type or the contents do, also after a change in place."""
    kind: Any = type(value)
    if kind in _ATOMS or isinstance(value, _BY_IDENTITY):
        return kind, value
    if kind in (float, complex, *SYMBOLIC):
        return kind, repr(value)  # NaN equals itself, and -0.0 differs from 0.0
    if isinstance(value, torch.device):
        return kind, value.type  # its index differs by rank
    if hasattr(value, "__array_interface__") and hasattr(value, "tobytes"):
        return kind, str(getattr(value, "dtype", "")), getattr(value, "shape", ()), value.tobytes()
    if depth and isinstance(value, (set, frozenset)):
        return kind, tuple(sorted((snapshot(item, depth - 1) for item in value), key=repr))
    if depth and isinstance(value, Mapping):
        return kind, tuple(snapshot(item, depth - 1) for item in value.items())
    if depth and isinstance(value, (list, tuple)):
        return kind, tuple(snapshot(item, depth - 1) for item in value)
    state = _state_of(value)
    if depth and state and not callable(value):
        return kind, snapshot(state, depth - 1)
    if depth and state:  # a callable object also has behaviour that its attributes may not show
        return kind, _hashable(value), snapshot(state, depth - 1)
    return kind, _hashable(value)


def compared_by_contents(value: object, depth: int = 6) -> Iterator[object]:
    """Yields the mutable objects in a value whose contents are part of its snapshot."""
    if not depth or is_immutable(value) or isinstance(value, (Tensor, types.MethodType)):
        return
    parts: Collection[object]
    if isinstance(value, (Mapping, list, tuple, set)):
        parts = list(value.values() if isinstance(value, Mapping) else value)
    elif not (parts := _state_of(value).values()) and (callable(value) or not hasattr(value, "__dict__")):
        return
    if not isinstance(value, tuple):
        yield value
    for part in parts:
        yield from compared_by_contents(part, depth - 1)


def _state_of(value: object) -> dict[str, Any]:
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
    own: dict[str, Any] = getattr(value, "__dict__", {})
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | own


def _hashable(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return repr(value)
    return value


def spell_static(value: object) -> str:
    """Returns text that is the same in every process for equal values."""
    if type(value) in (*_ATOMS, float, complex):
        return repr(value)
    return without_addresses(repr(snapshot(value)))


def _as_slice(x: Tensor) -> Strides | None:
    """Returns strides with gaps where a slice has them, whatever their size. None for any other tensor."""
    strides, reach, step = [], 1, 1
    for size, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        if size > 1:
            if stride < reach:
                return None
            step, reach = step + (stride > reach), stride * size
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def traced_strides(x: Tensor, written: bool) -> Strides | None:
    """Returns the strides to trace `x` with. None stands for contiguous, as every sharded tensor counts."""
    if isinstance(x, DTensor) or x.is_contiguous():
        return None
    if (sliced := _as_slice(x)) is None:
        return x.stride()
    return sliced if written else None


@dataclass(frozen=True)
class StepFunction:
    """The user's function, and what `shard` was told about its arguments and results."""

    fn: Callable[..., Any]
    names: tuple[str, ...]  # of the parameters that have positions
    params: frozenset[Argument]
    donated: frozenset[Argument]
    in_specs: Mapping[Argument, Any]
    out_specs: Any

    def argument(self, keyword: str) -> Argument:
        return self.names.index(keyword) if keyword in self.names else keyword

    def name(self, argument: Argument, keys: tuple[str, ...] = ()) -> str:
        """Returns what messages call a leaf: `batch.tokens`."""
        if isinstance(argument, int):
            argument = self.names[argument] if argument < len(self.names) else f"args[{argument}]"
        return ".".join((argument, *keys))


def ambient_modes(device: str) -> tuple[Hashable, ...]:
    """Returns the global switches that change what a function traces to."""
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
        function: StepFunction,
        device: str,
        written: Collection[int] = (),
    ) -> "Signature":
        """Returns the signature of a call.

        `written` are the leaves that the step is known to change in place.
        """
        leaves: list[Leaf] = []
        statics: list[Hashable] = []
        positions, facts, wrappers = [], {}, wrappers_of(items, structure)
        for position, (item, (side, key, *keys)) in enumerate(zip(items, structure.paths(), strict=True)):
            argument: Argument = int(key) if side == "0" else function.argument(key)
            name = function.name(argument, tuple(keys))
            if isinstance(item, Tensor):
                positions.append(position)
                # Parameters are stored contiguous, however they first arrive.
                strides = (
                    None if argument in function.params else traced_strides(item, len(leaves) in written)
                )
                hooks = hooks_of(item) if item.requires_grad else None
                form = tuple(item.shape), item.dtype, item.requires_grad, strides
                wrapper = wrappers[position]
                part_of = PackedWeight(".".join(wrapper[0][2:]), wrapper[1]) if wrapper else None
                leaf = Leaf(argument, tuple(keys), *form, hooks, part_of)
                statics += [hooks] if hooks else []
                leaves.append(leaf)
                facts[name] = spell_leaf(leaf)
            else:
                refuse_opaque(item, f"The argument {name}")
                statics.append(snapshot(item))
                facts[name] = spell_static(item)
        modes = ambient_modes(device)
        facts[MODES] = str(modes)
        facts["the containers"] = structure.describe()
        return Signature(structure, tuple(positions), tuple(leaves), tuple(statics), modes, facts)


def spell_leaf(leaf: Leaf) -> str:
    """Returns what `Signature.facts` says of it."""
    strides = f" with strides {leaf.strides}" if leaf.strides else ""
    hooks = f" and has {len(leaf.hooks.functions)} hooks" if leaf.hooks else ""
    return spell(leaf.shape, leaf.dtype) + strides + " that requires grad" * leaf.requires_grad + hooks
