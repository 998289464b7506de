"""A `score_mod` or a `mask_mod` as a list of torch calls, which the ops of `flex_attention` name by its text.

A mod is written for one score. Everything that it reads comes as an *operand*: a tensor whose first four
dimensions broadcast to the scores' [batch, heads, queries, keys], and whose others are what one score sees.
The index `q` is the operand `arange(Q).view(1, 1, Q, 1)`, and `documents[b, kv]` is a view of shape
[B, 1, 1, K]. So a tile, or a rank, takes its slice of each operand, and the mod still sees global indices.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fshard.compat.flex import own_transforms

SCORE_DIMS = 4


@dataclass(frozen=True)
class Ref:
    """A tensor in a mod, by its place among the inputs and then the results of each call."""

    index: int

    def __repr__(self) -> str:
        return f"%{self.index}"


class Device:
    """Stands for the device that the mod runs on."""

    def __repr__(self) -> str:
        return "device"


def map_nested(item: Any, change: Callable[[Any], Any]) -> Any:
    """Returns an argument of a torch function with `change` applied to all that is not a container."""
    if isinstance(item, (tuple, list)):
        return (list if isinstance(item, list) else tuple)(map_nested(part, change) for part in item)
    if isinstance(item, dict):
        return {key: map_nested(part, change) for key, part in item.items()}
    if isinstance(item, slice):
        return slice(*map_nested((item.start, item.stop, item.step), change))
    return change(item)


def nested_leaves(item: Any) -> list[Any]:
    """Returns what `map_nested` would change, in order."""
    leaves: list[Any] = []
    map_nested(item, leaves.append)
    return leaves


@dataclass(frozen=True)
class ModCall:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def __str__(self) -> str:
        parts = [*map(repr, self.args), *(f"{name}={item!r}" for name, item in self.kwargs.items())]
        return f"{getattr(self.function, '__name__', type(self.function).__name__)}({', '.join(parts)})"


@dataclass(frozen=True)
class Mod:
    calls: tuple[ModCall, ...]
    result: Ref

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        """Returns the mod's results for a tile of its inputs, with size 1 where none of those varies."""
        function: Callable[..., Tensor] = partial(self._for_one_score, inputs[0].device)
        constant = [[dim for dim in range(SCORE_DIMS) if x.shape[dim] == 1] for x in inputs]
        shape = [max(x.shape[dim] for x in inputs) for dim in range(SCORE_DIMS)]
        for dim in reversed(range(SCORE_DIMS)):
            if shape[dim] > 1:
                function = torch.vmap(function, tuple(None if dim in dims else 0 for dims in constant))
        with own_transforms():
            return function(*map(Tensor.squeeze, inputs, constant)).view(shape)

    def _for_one_score(self, device: torch.device, *inputs: Tensor) -> Tensor:
        held = list(inputs)

        def resolve(item: Any) -> Any:
            return held[item.index] if isinstance(item, Ref) else device if isinstance(item, Device) else item

        for call in self.calls:
            result = call.function(*map_nested(call.args, resolve), **map_nested(call.kwargs, resolve))
            held += [x for x in nested_leaves(result) if isinstance(x, Tensor)]
        return held[self.result.index]


_MODS: dict[str, Mod] = {}


def name_of(mod: Mod) -> str:
    """Returns text that `mod_named` takes. Alike layers get the same, and so do all ranks."""
    name = "; ".join([*map(str, mod.calls), f"return {mod.result}"])
    functions = [call.function for call in mod.calls]
    while [call.function for call in _MODS.setdefault(name, mod).calls] != functions:
        name += "'"  # other functions have the same names
    return name


def mod_named(name: str) -> Mod:
    return _MODS[name]


def look_up(table: Tensor, dims: Sequence[int], *indices: Tensor) -> Tensor:
    """Selects one entry on each of `dims`. Indexing would read its 0-d indices into Python."""
    moved = table.movedim(tuple(dims), tuple(range(len(dims))))
    result: Tensor = torch.ops.aten.index.Tensor(moved, [index.long() for index in indices])
    return result
