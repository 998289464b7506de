"""What a policy is asked, and what it may answer."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Literal, TypeGuard, get_args

import torch

from fshard.errors import PolicyError
from fshard.errors.arguments import checks_arguments
from fshard.ir import MeshShape, Place
from fshard.trees.containers import OPTIONAL

WrapStrategy = Literal["full_shard", "shard_grad_op", "no_shard"]
WrapLayout = Literal["flat", "rows"]
MOST_STAGES = 1024


@dataclass(frozen=True)
class Node:
    """One subtree of the parameters: a module or a leaf.

    Attributes:
        path: Its place within its argument, such as "encoder.block.0". The root's is "".
        type: The module's class. None for a leaf, or where no module owns the subtree.
        numel: The elements under it.
        unwrapped_numel: Those of them that are not yet in a unit further down.
        shape: None unless it is a leaf.
        aliases: The other paths of a tied leaf.
    """

    path: str
    type: builtins.type | None
    numel: int
    unwrapped_numel: int
    shape: tuple[int, ...] | None
    aliases: tuple[str, ...] = ()


@checks_arguments()
@dataclass(frozen=True, repr=False)
class Stage:
    """A stage of a pipeline. It lies on the ranks at position `index % size` of a mesh axis.

    >>> Wrap(stage=Stage("pp", 1))
    Wrap(stage=Stage('pp', 1))
    """

    axis: str
    index: int

    def __post_init__(self) -> None:
        if not isinstance(self.axis, str) or type(self.index) is not int or not 0 <= self.index < MOST_STAGES:
            raise PolicyError(
                f"{self!r} is not valid. Give a mesh axis's name, and an index from 0 to {MOST_STAGES - 1}."
            )

    def __repr__(self) -> str:
        return f"Stage({self.axis!r}, {self.index!r})"


@checks_arguments()
@dataclass(frozen=True, repr=False)
class Wrap:
    """Makes a subtree a unit: parameters that are gathered together, and reduced together.

    Attributes:
        strategy: "full_shard" gathers the unit again for the backward pass, "shard_grad_op" keeps it
            gathered until then, and "no_shard" stores it whole on every rank.
        over: The axes to shard over, by default all data axes. It is replicated on the rest.
        layout: "flat" cuts one buffer evenly. "rows" makes each parameter a `Shard(0)` DTensor.
        remat: Recompute the subtree's activations in the backward pass.
        reduce_dtype: The dtype in which gradients are summed, by default the stored one.
        stage: Keeps it, its state and its compute on one stage of a pipeline. By default it has the stage
            of the unit above it, if that has one.

    >>> Wrap("shard_grad_op", over="fsdp")
    Wrap(strategy='shard_grad_op', over='fsdp')
    >>> Wrap(stage=Stage("pp", 1)).stage.index
    1
    """

    strategy: WrapStrategy = "full_shard"
    over: str | tuple[str, ...] | None = None
    layout: WrapLayout = "flat"
    remat: bool = False
    reduce_dtype: torch.dtype | None = None
    stage: Stage | None = field(default=None, metadata=OPTIONAL)

    def __post_init__(self) -> None:
        for name, choices in (("strategy", get_args(WrapStrategy)), ("layout", get_args(WrapLayout))):
            self._require(name, getattr(self, name) in choices, "one of " + ", ".join(map(repr, choices)))
        over: object = self.over
        if isinstance(over, list):
            object.__setattr__(self, "over", tuple(over))
        self._require("over", over is None or _are_names(over), "an axis name, or a tuple of distinct ones")
        self._require("remat", isinstance(self.remat, bool), "True or False")
        dtype = self.reduce_dtype
        floating = isinstance(dtype, torch.dtype) and dtype.is_floating_point
        self._require("reduce_dtype", dtype is None or floating, "a floating dtype, such as torch.float32")
        self._require("stage", isinstance(self.stage, Stage | None), "a Stage, such as Stage('pp', 0)")

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise PolicyError(f"Wrap({name}={getattr(self, name)!r}) is not valid. Use {expected}.")

    def __repr__(self) -> str:
        given = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return "Wrap(" + ", ".join(f"{name}={getattr(self, name)!r}" for name in given) + ")"


Decision = Wrap | Place | bool | None
Policy = Callable[[Node], Decision]
"""Any function of a `Node`. `True` means `Wrap()`; `False` and `None` leave it to the unit above."""

DECISIONS = "a Wrap, a Place, True, False or None"


def is_decision(value: object) -> TypeGuard[Decision]:
    return value is None or isinstance(value, (Wrap, Place, bool))


def check_policy(policy: object) -> None:
    """Raises unless `policy` can be asked about a node."""
    if callable(policy) and not isinstance(policy, (type, torch.nn.Module)):
        return
    if isinstance(policy, (Wrap, Place)):
        remedy = f"path_policy({{pattern: {policy!r}}})"
    elif isinstance(policy, dict):
        remedy = "path_policy({pattern: decision})"
    else:
        remedy = "ModuleWrapPolicy({Block})"
    raise PolicyError(
        f"A policy is a function from a Node to {DECISIONS}, but this is {policy!r}. "
        f"Write such a function, or use a ready-made one such as {remedy}."
    )


def find_axes(names: str | tuple[str, ...], mesh: MeshShape, what: str) -> tuple[int, ...]:
    """Returns the positions of these axes, in mesh order. Errors say that `what` named them."""
    if not _are_names(names):
        raise PolicyError(f"{what} is {names!r}. Give an axis name, or a tuple of distinct ones.")
    listed = (names,) if isinstance(names, str) else names
    for name in listed:
        if name not in mesh.names:
            raise PolicyError(
                f"{what} names the axis {name!r}, but the mesh is {mesh}. Use one of {', '.join(mesh.names)}."
            )
    return tuple(sorted(mesh.names.index(name) for name in listed))


def _are_names(names: object) -> bool:
    if isinstance(names, (tuple, list)):
        return all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return isinstance(names, str)
