"""Inserts the collectives, buckets them, fuses the flat updates, and puts it all in order.

A graph with a choice of layouts for each op goes in, and one list of instructions for all ranks comes out.
driver.py has the order of the passes. It may import passes/propagate/, and the folders before passes/.
"""

from fshard.passes.schedule.driver import FoldedSchedule, Interface, Schedule, extended, schedule

__all__ = ["FoldedSchedule", "Interface", "Schedule", "extended", "schedule"]
