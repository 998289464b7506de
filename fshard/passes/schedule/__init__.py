"""Insert the collectives, bucket them, fuse the flat updates, and put it all in order."""

from fshard.passes.schedule.driver import FoldedSchedule, Interface, Schedule, extended, schedule

__all__ = ["FoldedSchedule", "Interface", "Schedule", "extended", "schedule"]
