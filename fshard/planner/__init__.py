"""What a step will do, for people to read. It needs no devices."""

from fshard.planner.hardware import AbstractMesh, Hardware, Link, abstract_mesh
from fshard.planner.memory import Memory
from fshard.planner.plan import Plan, plan_of
from fshard.planner.prediction import Search

__all__ = ["AbstractMesh", "Hardware", "Link", "Memory", "Plan", "Search", "abstract_mesh", "plan_of"]
