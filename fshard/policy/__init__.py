"""Policies, and the stage that turns their decisions into units and layouts."""

from fshard.policy.assignment import Assignment, Unit, as_policy, assign, assign_parameters, modules_of
from fshard.policy.decisions import Decision, Node, Policy, Wrap, check_policy
from fshard.policy.presets import (
    ModuleWrapPolicy,
    also_within,
    and_policy,
    or_policy,
    path_policy,
    size_policy,
)

__all__ = [
    "Assignment",
    "Decision",
    "ModuleWrapPolicy",
    "Node",
    "Policy",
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
    "size_policy",
]
