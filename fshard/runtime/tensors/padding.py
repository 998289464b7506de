"""`from_local`'s `pad=`: which leaves it names, the lengths that they get, and the padding itself."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fshard.errors import ArgumentError
from fshard.ir import spell
from fshard.runtime.ranks.control import ControlPlane
from fshard.trees import Path

_SEVERAL = 1 << 62  # in place of a rank's one length, and larger than any


@dataclass(frozen=True)
class Padding:
    """How one tensor is lengthened on the right of dim 1."""

    fill: float
    multiple: int

    def __str__(self) -> str:
        return f"pad={self.fill} and multiple={self.multiple}"

    def apply(self, x: Tensor, longest: int) -> Tensor:
        """Returns `x` at the first multiple that is at least `longest`."""
        length = longest + -longest % self.multiple
        if length == x.shape[1]:
            return x
        padded = x.new_full((x.shape[0], length, *x.shape[2:]), self.fill)
        padded[:, : x.shape[1]] = x
        return padded


def paddings(
    leaves: Sequence[object], paths: Sequence[Path], pad: Mapping[Any, Any] | None, multiple: int
) -> dict[int, Padding]:
    """Returns the padding of each tensor that `pad` names, by position. A named `None` is left alone."""
    if not isinstance(multiple, numbers.Integral) or multiple < 1:
        raise ArgumentError(f"from_local's multiple must be a positive integer, but it is {multiple!r}.")
    if pad is not None and not isinstance(pad, Mapping):
        raise ArgumentError(
            "from_local's pad must map the names of leaves to their fills, as in pad={'input_ids': 0}, "
            f"but it is of type {type(pad).__name__}."
        )
    if not pad:
        if multiple != 1:
            raise ArgumentError(
                f"from_local's multiple={multiple} applies to the leaves that pad names, and it names none. "
                "Add them with their fills, as in pad={'input_ids': 0}."
            )
        return {}
    fills = {str(name): fill for name, fill in pad.items()}
    named = [(i, x, path) for i, (x, path) in enumerate(zip(leaves, paths, strict=True)) if path]
    tensors = [(i, x, path) for i, x, path in named if isinstance(x, Tensor)]
    names = dict.fromkeys(path[-1] for _, _, path in tensors)
    absent = {path[-1] for _, x, path in named if x is None}
    if unknown := [name for name in fills if name not in names and name not in absent]:
        known = (
            f"The batch has {', '.join(map(repr, names))}" if names else "Make the batch a dict of tensors"
        )
        raise ArgumentError(
            f"from_local's pad names {unknown[0]!r}, which is not the last key of any tensor's path. {known}."
        )
    return {
        i: Padding(_checked_fill(fills[path[-1]], x, ".".join(path)), int(multiple))
        for i, x, path in tensors
        if path[-1] in fills
    }


def _checked_fill(given: Any, x: Tensor, path: str) -> float:
    """Returns the fill as a Python number of the tensor's kind."""
    subject = f"{path}, which is {spell(tuple(x.shape), x.dtype)}"
    if x.ndim < 2:
        raise ArgumentError(f"from_local's pad names {subject} and so has no dim 1. Leave it out of pad.")
    fill = given.item() if getattr(given, "shape", None) == () else given
    if not isinstance(fill, int | float):
        raise ArgumentError(f"from_local's pad must give a number for {path}, but it gives {given!r}.")
    if not _holds(x.dtype, fill):
        raise ArgumentError(f"from_local's pad gives {fill} for {subject} and can't hold that value.")
    return float(fill) if x.is_floating_point() or x.is_complex() else int(fill)


def _holds(dtype: torch.dtype, value: float) -> bool:
    """Returns whether the dtype has this value. A floating one may round it, but not overflow."""
    if dtype == torch.bool:
        return value in (0, 1)
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)
    if abs(value) == math.inf:
        return torch.tensor(value, device="cpu").to(dtype).item() == value
    return torch.finfo(dtype).min <= value <= torch.finfo(dtype).max or value != value


def longest_lengths(own: list[int], control: ControlPlane, what: str, lines: Sequence[str]) -> list[int]:
    """Returns the largest of each of these lengths among the ranks, which must agree on `lines`.

    If each rank's tensors have one length, the agreement carries it. Otherwise a reduction follows, whose
    messages hold one number for each tensor, however many ranks there are.
    """
    longest, _ = control.agree(what, lines, flag=own[0] if len(set(own)) == 1 else _SEVERAL)
    if longest != _SEVERAL:
        return [longest] * len(own)
    return control.reduce(own, lambda some, more: [*map(max, some, more)], what)
