"""Insert the collectives, bucket them, fuse the flat updates, and put it all in order."""

from fshard.passes.schedule.driver import Schedule, schedule

__all__ = ["Schedule", "schedule"]
