"""Calls that are recorded as other ops. `rewrites` lists those that the dispatcher sees."""
