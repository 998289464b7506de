"""What the policy stage decides."""

from dataclasses import dataclass

import torch

from fshard.layout import Layout, Place, Segment
from fshard.policy.decisions import Decision, Policy, Wrap
from fshard.policy.presets import path_policy


@dataclass(frozen=True)
class Unit:
    """Parameters that are gathered together, and whose gradients are reduced together."""

    path: str
    leaves: tuple[str, ...]
    numel: int
    strategy: str
    segments: tuple[Segment, ...]
    remat: bool = False
    reduce_dtype: torch.dtype | None = None

    def summed_in(self, stored: torch.dtype) -> torch.dtype:
        """The dtype in which the ranks sum the gradients of leaves that are stored in this one."""
        return self.reduce_dtype if self.reduce_dtype and stored.is_floating_point else stored


@dataclass(frozen=True)
class Assignment:
    """Where a call's tensors live. Every parameter and mirror has a layout with a slot.

    Attributes:
        inputs: A layout for each leaf.
        roles: For each leaf: "" for a parameter, a name for each tree of mirrors, else None.
        outputs: A layout for each result. None leaves it to propagation.
        successors: For each result, the leaf whose path and shape it has.
        decisions: What made each unit and placed each leaf, by path.
        model_path: Where the parameters lie in a train state that is passed as one tree.
    """

    units: tuple[Unit, ...]
    data_axes: tuple[int, ...]
    inputs: tuple[Layout, ...]
    roles: tuple[str | None, ...]
    outputs: tuple[Layout | None, ...]
    successors: tuple[int | None, ...]
    decisions: tuple[tuple[str, Wrap | Place], ...] = ()
    model_path: str = ""


def as_policy(assignment: Assignment) -> Policy:
    """The assignment's decisions as a policy that needs only paths, and prints as the code for it."""
    decisions: dict[str, Decision] = dict(assignment.decisions)
    return path_policy(decisions)
