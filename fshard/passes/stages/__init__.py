"""Deals a step's instructions out to the stages of a pipeline, and decides when each rank runs its own.

A graph with a choice of layouts for each op goes in, and a schedule for each position on the stages' axis
comes out. driver.py has the order of the passes. It may import passes/schedule/, and what that may.
"""

from fshard.passes.stages.driver import StagedSchedule, schedule_stages, staying_gathered
from fshard.passes.stages.orders import ORDERS, ScheduleName

__all__ = ["ORDERS", "ScheduleName", "StagedSchedule", "schedule_stages", "staying_gathered"]
