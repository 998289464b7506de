"""Predicts what a step will cost, with no devices, and searches for the policy that costs least.

In: a scheduled call and a `Hardware`. Out: a `Plan`, which prints as a table or a page. `tasks`, `flops` and
`memory` price the first rank's program, and `search` is `auto`. It may import `passes` and the folders
before it.
"""

from fshard.planner.hardware import AbstractMesh, Hardware, Link, abstract_mesh
from fshard.planner.memory import Memory
from fshard.planner.plan import Plan, plan_of
from fshard.planner.prediction import Search

__all__ = ["AbstractMesh", "Hardware", "Link", "Memory", "Plan", "Search", "abstract_mesh", "plan_of"]
