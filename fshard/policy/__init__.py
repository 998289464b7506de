"""Policies, and the stage that turns their decisions into units and layouts.

In: a trace, the call's leaves, a mesh and a policy. Out: an `Assignment`, with the units and a layout for
each leaf and for each result that replaces one. Start at `assignment.assign`.
May import: `rules` and the folders before it.
"""

from fshard.policy.assignment import Assignment, Unit, as_policy, assign, assign_parameters, modules_of
from fshard.policy.decisions import Decision, Node, Policy, Stage, Wrap, check_policy
from fshard.policy.presets import (
    ModuleWrapPolicy,
    also_within,
    and_policy,
    or_policy,
    path_policy,
    size_policy,
)
from fshard.policy.stages import pipeline_policy, stage_boundaries

__all__ = [
    "Assignment",
    "Decision",
    "ModuleWrapPolicy",
    "Node",
    "Policy",
    "Stage",
    "Unit",
    "Wrap",
    "also_within",
    "and_policy",
    "as_policy",
    "assign",
    "assign_parameters",
    "check_policy",
    "modules_of",
    "or_policy",
    "path_policy",
    "pipeline_policy",
    "size_policy",
    "stage_boundaries",
]
